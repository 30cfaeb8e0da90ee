/* tap NAME [tun]: holds a tap or a tun open, and sets its carrier for each line "on" or "off". */
#include <fcntl.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <linux/if_tun.h>

#include "check.h"

int main(int argc, char **argv)
{
	struct ifreq request = { .ifr_flags = (argc > 2 ? IFF_TUN : IFF_TAP) | IFF_NO_PI };
	int fd = open("/dev/net/tun", O_RDWR);

	CHECK(argc >= 2 && fd >= 0);
	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", argv[1]);
	CHECK_OK(ioctl(fd, TUNSETIFF, &request));
	SAY("ready");
	for (const char *line; (line = next_line());) {
		int on = !strcmp(line, "on");

		CHECK_OK(ioctl(fd, TUNSETCARRIER, &on));
		SAY("done");
	}
}
