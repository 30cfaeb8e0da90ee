/* Preloaded, this is a kernel without the verbs ioctl: libibverbs then falls back to write(). */
// cc: -shared -fPIC
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rdma/rdma_user_ioctl.h>

#include "check.h"

int ioctl(int fd, unsigned long request, ...)
{
	static int refused;
	va_list arguments;

	if (request == RDMA_VERBS_IOCTL) {
		if (!refused++)
			SAY("refused the verbs ioctl");
		errno = ENOTTY;
		return -1;
	}
	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	return syscall(SYS_ioctl, fd, request, argument);
}
