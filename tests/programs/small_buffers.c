/* Preloaded, this passes for a host whose net.core.rmem_max is RMEM_MAX, or else 32 KiB. */
// cc: -shared -fPIC
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int fd, int level, int name, const void *value, socklen_t len)
{
	const int most = getenv("RMEM_MAX") ? atoi(getenv("RMEM_MAX")) : 32 << 10;

	if (level == SOL_SOCKET && name == SO_RCVBUF && *(const int *)value > most)
		value = &most;
	return syscall(SYS_setsockopt, fd, level, name, value, len);
}
