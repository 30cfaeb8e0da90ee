/* Servers and clients for a test to disturb, to load or to time. */
// cc: -lrdmacm
#include <sys/epoll.h>
#include <time.h>

#include "cm.h"

#define CROWD 50

/* Takes the step that an event calls for, and returns what the event was. */
static struct rdma_cm_event advance(struct rdma_cm_event *event)
{
	struct rdma_cm_event copy = *event;

	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED)
		CHECK_OK(rdma_resolve_route(event->id, TIMEOUT_MS));
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		CHECK_OK(rdma_connect(given_qp(event->id), NULL));
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		CHECK_OK(rdma_accept(given_qp(event->id), NULL));
	rdma_ack_cm_event(event);
	return copy;
}

static struct rdma_cm_event step(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;

	CHECK_OK(rdma_get_cm_event(channel, &event));
	return advance(event);
}

static struct rdma_event_channel *listening(const char *ip)
{
	struct rdma_event_channel *channel = listener(RDMA_PS_TCP, ip, 0)->channel;

	SAY("listening");
	return channel;
}

static struct rdma_event_channel *calling(struct rdma_event_channel *channel, const char *ip)
{
	CHECK_OK(rdma_resolve_addr(new_id(channel, RDMA_PS_TCP), NULL, address(ip, PORT), TIMEOUT_MS / 2));
	return channel;
}

/* Prints each event and its status, until it is killed. */
static void report(struct rdma_event_channel *channel)
{
	for (;;) {
		struct rdma_cm_event event = step(channel);

		if (event.event == RDMA_CM_EVENT_DISCONNECTED || event.event == RDMA_CM_EVENT_DEVICE_REMOVAL)
			destroy(event.id);
		SAY("%s %d", rdma_event_str(event.event) + strlen("RDMA_CM_EVENT_"), event.status);
	}
}

static void serve(const char *ip)
{
	report(listening(ip));
}

static void call(const char *ip)
{
	report(calling(new_channel(), ip));
}

/* Many connections at once on a channel that does not block. The server ends them when it has all. */
static void crowd(struct rdma_event_channel *channel, bool is_server)
{
	struct epoll_event ready = { .events = EPOLLIN | EPOLLET };
	struct rdma_cm_id *ids[CROWD];
	struct rdma_cm_event *next;
	int epoll = epoll_create1(0), established = 0, ended = 0;

	CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &ready));
	while (ended < CROWD) {
		if (rdma_get_cm_event(channel, &next)) {
			CHECK_EQ(errno, EAGAIN);
			CHECK_EQ(epoll_wait(epoll, &ready, 1, -1), 1);
			continue;
		}
		struct rdma_cm_event event = advance(next);
		CHECK_EQ(event.status, 0);
		if (event.event == RDMA_CM_EVENT_ESTABLISHED) {
			CHECK(established < CROWD);
			ids[established++] = event.id;
			for (int i = 0; is_server && established == CROWD && i < CROWD; i++)
				CHECK_OK(rdma_disconnect(ids[i]));
		} else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
			destroy(event.id);
			ended++;
		}
	}
	CHECK_EQ(established, CROWD);
	REFUSED(rdma_get_cm_event(channel, &next), EAGAIN);
	pause_at("done");
}

static void serve_crowd(const char *ip)
{
	crowd(listening(ip), true);
}

static void call_crowd(const char *ip)
{
	struct rdma_event_channel *channel = new_channel();

	for (int i = 0; i < CROWD; i++)
		calling(channel, ip);
	crowd(channel, false);
}

/* It destroys a connection before that lets the client go on, and serves until it is killed. */
static void serve_cycles(const char *ip)
{
	struct rdma_event_channel *channel = listening(ip);

	for (;;) {
		struct rdma_cm_event event = step(channel);

		CHECK_EQ(event.status, 0);
		if (event.event == RDMA_CM_EVENT_DISCONNECTED)
			destroy(event.id);
	}
}

static struct rdma_cm_id *cycle(struct rdma_event_channel *channel, const char *ip)
{
	struct rdma_cm_id *id = given_qp(resolve(new_id(channel, RDMA_PS_TCP), ip));

	CHECK_OK(rdma_connect(id, NULL));
	EXPECT(channel, ESTABLISHED);
	CHECK_OK(rdma_disconnect(id));
	EXPECT(channel, DISCONNECTED);
	return id;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* A line is a number of cycles to time, or "settle" to wait until all have left time-wait. */
static void call_cycles(const char *ip)
{
	struct rdma_event_channel *channel = new_channel();

	for (const char *line; (line = next_line());) {
		double start = now();

		if (!strcmp(line, "settle")) {
			struct rdma_cm_id *last = cycle(channel, ip);

			EXPECT(channel, TIMEWAIT_EXIT);
			destroy(last);
		}
		for (int left = atoi(line); left > 0; left--)
			destroy(cycle(channel, ip));
		SAY("seconds %f", now() - start);
	}
}

static const struct scene scenes[] = {
	{ "serve", serve },
	{ "call", call },
	{ "serve-crowd", serve_crowd },
	{ "call-crowd", call_crowd },
	{ "serve-cycles", serve_cycles },
	{ "call-cycles", call_cycles },
};
PLAY(scenes)
