/*
 * link_latency veth|tap NETDEV LISTENER CONTEXTS: changes a link, and times a blocked listener.
 *
 * LISTENER is "netlink" (a bare rtnetlink socket), "oldest" or "newest" (ibv_get_async_event on that
 * one of CONTEXTS contexts; the rest never read), or "epoll" (one thread reads all of them).
 *
 * Each line "NAME FLAPS GAP JITTER" takes the link NAME down and up FLAPS times, with a pause of GAP
 * plus a random part of JITTER microseconds before each change. A tap loses its carrier instead.
 * The answer is one line: "delays", then for each change the nanoseconds until the first and until
 * the last context knew.
 */
#include <fcntl.h>
#include <net/if.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/rtnetlink.h>

#include "verbs.h"

struct delay {
	long long first, last;
};

struct reader {
	struct ibv_context *context;
	bool down;
};

static struct reader *readers;
static int contexts, watched_index, netlink, epoll, control, tap = -1;

/* What the listener last heard, and when. The semaphore hands it to the main thread. */
static struct {
	bool down;
	struct delay at;
	sem_t ready;
} heard;

static long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void announce(bool down, long long first, long long last)
{
	heard.down = down;
	heard.at = (struct delay){ first, last };
	CHECK_OK(sem_post(&heard.ready));
}

static void *listen_netlink(void *unused)
{
	static struct nlmsghdr buffer[2048];

	for (bool down = false;;) {
		int length = recv(netlink, buffer, sizeof(buffer), 0);
		long long at = now_ns();

		CHECK(length > 0);
		for (struct nlmsghdr *m = buffer; NLMSG_OK(m, length); m = NLMSG_NEXT(m, length)) {
			struct ifinfomsg *link = NLMSG_DATA(m);

			if (m->nlmsg_type == RTM_NEWLINK && link->ifi_index == watched_index &&
			    down != !(link->ifi_flags & IFF_LOWER_UP))
				announce(down = !down, at, at);
		}
	}
	return unused;
}

/* Reads one event. Returns its time if it changes the port's state, else 0. */
static long long read_change(struct reader *reader)
{
	struct ibv_async_event event;

	CHECK_OK(ibv_get_async_event(reader->context, &event));
	long long at = now_ns();

	ibv_ack_async_event(&event);
	CHECK(event.event_type != IBV_EVENT_DEVICE_FATAL);
	if (event.event_type != (reader->down ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR))
		return 0;
	reader->down = !reader->down;
	return at;
}

static void *listen_verbs(void *argument)
{
	for (struct reader *reader = argument;;) {
		long long at = read_change(reader);

		if (at)
			announce(reader->down, at, at);
	}
	return NULL;
}

static void *listen_epoll(void *unused)
{
	long long first = 0;

	for (int told = 0;;) {
		struct epoll_event ready[64];
		int count = epoll_wait(epoll, ready, 64, -1);

		CHECK(count > 0 || errno == EINTR);
		for (int i = 0; i < count; i++) {
			struct reader *reader = ready[i].data.ptr;
			long long at = read_change(reader);

			if (at && !told++)
				first = at;
			if (told == contexts) {
				announce(reader->down, first, at);
				told = 0;
			}
		}
	}
	return unused;
}

static void open_contexts(void)
{
	long long end = now_ms() + MAX_WAIT_MS;
	struct rlimit files;

	CHECK_OK(getrlimit(RLIMIT_NOFILE, &files));
	files.rlim_cur = files.rlim_max;
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &files));
	CHECK(contexts > 0 && (readers = calloc(contexts, sizeof(*readers))));
	for (int i = 0; i < contexts; i++)
		readers[i].context = open_device(NULL);
	/* A tap has had its carrier only since this program attached to it. */
	while (port_state(readers->context, 1) != IBV_PORT_ACTIVE) {
		CHECK(now_ms() < end);
		usleep(1000);
	}
}

static void start_listener(const char *kind)
{
	pthread_t thread;

	if (!strcmp(kind, "netlink")) {
		struct sockaddr_nl group = { .nl_family = AF_NETLINK, .nl_groups = RTMGRP_LINK };

		CHECK((netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE)) >= 0);
		CHECK_OK(bind(netlink, (struct sockaddr *)&group, sizeof(group)));
		CHECK_OK(pthread_create(&thread, NULL, listen_netlink, NULL));
		return;
	}
	open_contexts();
	if (!strcmp(kind, "epoll")) {
		CHECK((epoll = epoll_create1(0)) >= 0);
		for (struct reader *reader = readers; reader < readers + contexts; reader++) {
			struct epoll_event interest = { EPOLLIN, { .ptr = reader } };

			CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, reader->context->async_fd, &interest));
		}
		CHECK_OK(pthread_create(&thread, NULL, listen_epoll, NULL));
	} else {
		bool oldest = !strcmp(kind, "oldest");

		CHECK(oldest || !strcmp(kind, "newest"));
		CHECK_OK(pthread_create(&thread, NULL, listen_verbs, &readers[oldest ? 0 : contexts - 1]));
	}
}

static struct delay time_change(const char *name, bool down)
{
	struct ifreq request = { 0 };
	struct timespec end;
	int carrier = !down;

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
	request.ifr_flags = IFF_BROADCAST | IFF_MULTICAST | (down ? 0 : IFF_UP);
	clock_gettime(CLOCK_REALTIME, &end);
	end.tv_sec += MAX_WAIT_MS / 1000;

	long long start = now_ns();

	CHECK_OK(tap < 0 ? ioctl(control, SIOCSIFFLAGS, &request) : ioctl(tap, TUNSETCARRIER, &carrier));
	CHECK_OK(sem_timedwait(&heard.ready, &end));
	CHECK_EQ(heard.down, down);
	CHECK(heard.at.first > start);
	return (struct delay){ heard.at.first - start, heard.at.last - start };
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 5);
	CHECK(watched_index = if_nametoindex(argv[2]));
	CHECK((control = socket(AF_INET, SOCK_DGRAM, 0)) >= 0);
	CHECK_OK(sem_init(&heard.ready, 0, 0));
	if (!strcmp(argv[1], "tap")) {
		struct ifreq request = { .ifr_flags = IFF_TAP | IFF_NO_PI };

		snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", argv[2]);
		CHECK((tap = open("/dev/net/tun", O_RDWR)) >= 0);
		CHECK_OK(ioctl(tap, TUNSETIFF, &request));
	}
	contexts = atoi(argv[4]);
	start_listener(argv[3]);
	SAY("ready");

	for (const char *line; (line = next_line());) {
		char name[IFNAMSIZ];
		unsigned flaps, gap, jitter;

		CHECK_EQ(sscanf(line, "%15s %u %u %u", name, &flaps, &gap, &jitter), 4);
		struct delay *delays = calloc(2 * flaps, sizeof(*delays));

		CHECK(delays);
		for (unsigned i = 0; i < 2 * flaps; i++) {
			bool down = i % 2 == 0;

			/* Only a tap's loss is of interest, so its return need not wait for a phase. */
			usleep(gap + (down || tap < 0 ? random() % (jitter + 1) : 0));
			delays[i] = time_change(name, down);
		}
		/* Printing wakes the caller, so it waits until nothing is being timed. */
		usleep(gap);
		printf("delays");
		for (unsigned i = 0; i < 2 * flaps; i++)
			printf(" %lld %lld", delays[i].first, delays[i].last);
		SAY("%s", "");
		free(delays);
	}
}
