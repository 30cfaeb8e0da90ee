/* Preloaded, this passes for a host whose net.core.rmem_max is 32 KiB. */
// cc: -shared -fPIC
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t len)
{
	static const int most = 32 << 10;

	if (level == SOL_SOCKET && name == SO_RCVBUF && *(const int *)value > most)
		value = &most;
	return syscall(SYS_setsockopt, fd, level, name, value, len);
}
