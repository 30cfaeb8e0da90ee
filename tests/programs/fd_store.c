/*
 * A service manager with a store of file descriptors. Each line starts uhca-eventd, after the end
 * of the last, with those that have been stored.
 */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { FIRST = 3, NOTIFY = 100 };

static void set_number(const char *name, int value)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", value);
	CHECK_OK(setenv(name, text, 1));
}

int main(void)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int first = socket(AF_UNIX, SOCK_DGRAM, 0), stored = 0;

	snprintf(name.sun_path, sizeof(name.sun_path), "%s/notify", getenv("HOME"));
	CHECK_OK(bind(first, (void *)&name, sizeof(name)));
	CHECK_OK(setenv("NOTIFY_SOCKET", name.sun_path, 1));
	CHECK_EQ(fcntl(first, F_DUPFD_CLOEXEC, NOTIFY), NOTIFY);
	for (int fd = FIRST; fd < NOTIFY; fd++)
		close(fd);
	while (next_line()) {
		wait(NULL);
		for (;;) {
			char text[256] = "", control[CMSG_SPACE(sizeof(int))];
			struct msghdr message = { .msg_iov = &(struct iovec){ text, sizeof(text) - 1 },
				.msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control) };

			if (recvmsg(NOTIFY, &message, MSG_DONTWAIT) < 0)
				break;
			if (strstr(text, "FDSTORE=1"))
				CHECK_EQ(*(int *)CMSG_DATA(CMSG_FIRSTHDR(&message)), FIRST + stored++);
		}
		if (!fork()) {
			set_number("LISTEN_FDS", stored);
			set_number("LISTEN_PID", getpid());
			CHECK_OK(execlp("uhca-eventd", "uhca-eventd", NULL));
		}
	}
}
