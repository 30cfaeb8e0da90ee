/*
 * async_fd blocking|nonblocking|epoll [DEVICE]: waits for events on several contexts of one device.
 * Each round starts with "waiting" and prints, per context, the event and what a query made
 * straight after it says. DEVICE_FATAL ends the program.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/epoll.h>

#include "verbs.h"

enum { CONTEXTS = 3 };

static struct ibv_context *contexts[CONTEXTS];
static bool fatal;

static void report(struct ibv_context *context)
{
	struct ibv_async_event event;

	CHECK_OK(ibv_get_async_event(context, &event));
	fatal = event.event_type == IBV_EVENT_DEVICE_FATAL;
	if (fatal)
		SAY("%s", ibv_event_type_str(event.event_type));
	else
		SAY("%s on port %d, which is %s", ibv_event_type_str(event.event_type),
		    event.element.port_num,
		    port_state(context, event.element.port_num) == IBV_PORT_ACTIVE ? "up" : "down");
	ibv_ack_async_event(&event);
}

static void check_quiet(struct ibv_context *context, bool blocking)
{
	struct pollfd fd = { context->async_fd, POLLIN | POLLOUT, 0 };
	struct ibv_async_event event;

	CHECK_EQ(poll(&fd, 1, 0), 0);
	if (!blocking) {
		CHECK_EQ(ibv_get_async_event(context, &event), -1);
		CHECK_EQ(errno, EAGAIN);
	}
}

int main(int argc, char **argv)
{
	CHECK(argc == 2 || argc == 3);
	bool blocking = !strcmp(argv[1], "blocking"), use_epoll = !strcmp(argv[1], "epoll");
	int epoll = epoll_create1(0);

	for (int i = 0; i < CONTEXTS; i++) {
		int fd = (contexts[i] = open_device(argv[2]))->async_fd;
		struct epoll_event interest = { EPOLLIN | EPOLLET, { .ptr = contexts[i] } };

		CHECK(fcntl(fd, F_GETFD) & FD_CLOEXEC);
		CHECK(!(fcntl(fd, F_GETFL) & O_NONBLOCK));
		if (!blocking)
			CHECK_OK(fcntl(fd, F_SETFL, O_NONBLOCK));
		if (use_epoll)
			CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &interest));
	}
	/* A context that has come and gone must not disturb the others. */
	CHECK_OK(ibv_close_device(open_device(argv[2])));

	while (!fatal) {
		for (int i = 0; i < CONTEXTS; i++)
			check_quiet(contexts[i], blocking);
		SAY("waiting");
		for (int i = 0; i < CONTEXTS; i++) {
			struct ibv_context *context = contexts[i];
			struct pollfd fd = { context->async_fd, POLLIN, 0 };
			struct epoll_event ready;

			if (use_epoll) {
				CHECK_EQ(epoll_wait(epoll, &ready, 1, MAX_WAIT_MS), 1);
				CHECK(ready.events & EPOLLIN);
				context = ready.data.ptr;
			} else if (!blocking) {
				CHECK_EQ(poll(&fd, 1, MAX_WAIT_MS), 1);
			}
			report(context);
			/* A removed device's descriptor also reports that it has hung up. */
			if (fatal && use_epoll)
				CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_DEL, context->async_fd, NULL));
		}
	}
	for (int i = 0; i < CONTEXTS; i++)
		CHECK_OK(ibv_close_device(contexts[i]));
}
