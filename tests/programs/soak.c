/*
 * A peer of the soak: `soak poll` or `soak wait`, for how it learns of completions. It keeps its
 * lanes busy, and answers each of these lines with one of JSON, once that is done:
 *
 *   open LANE KEY       makes a QP, and gives its address
 *   connect LANE TIMEOUT READS PSN ADDRESS
 *   start LANE
 *   advance LANE        a request that is posted after this line succeeds, or the lane breaks
 *   break LANE          the lane breaks, with no help from this end
 *   unmap LANE          takes the memory of its regions away from their addresses
 *   leave LANE HOW      ends the process, by way number HOW, the moment that a message comes
 *   notices LANE COUNT  so many sends and writes with immediate succeed, or the lane breaks
 *   drain LANE          posts no more, and all requests complete
 *   close LANE          flushes and destroys the QP, and gives its counts
 *   events COUNT        exactly so many port events have come
 */
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "soak_lane.h"

enum { LANES = 8, SPINS = 100 };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct lane lanes[LANES];
static bool polls;
static int port_events;

static void take_port_event(void)
{
	struct ibv_async_event event;

	CHECK_OK(ibv_get_async_event(context, &event));
	if (event.event_type != (port_events++ % 2 ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR))
		FAIL("wrong event: number %d is \"%s\"", port_events,
		     ibv_event_type_str(event.event_type));
	CHECK_EQ(event.element.port_num, 1);
	ibv_ack_async_event(&event);
}

static struct lane *lane_of(uint32_t qpn)
{
	for (struct lane *l = lanes; l < lanes + LANES; l++)
		if (l->e.qp && l->e.qp->qp_num == qpn)
			return l;
	FAIL("a completion of QP %u, which does not exist", qpn);
}

/* The way in which the process ends on the next message of `last_lane`. */
static struct lane *last_lane;
static int ending;

/* It says how many messages it has seen there. The sender must get success for each. */
static void leave(void)
{
	SAY("{\"seen\": %llu}", last_lane->received);
	if (ending == 0)
		execlp("true", "true", NULL);
	if (ending == 1)
		raise(SIGKILL);
	_exit(0);
}

static int take_completions(void)
{
	struct ibv_wc wc[16];
	int count = ibv_poll_cq(cq, 16, wc);

	CHECK(count >= 0);
	for (int i = 0; i < count; i++) {
		complete(lane_of(wc[i].qp_num), &wc[i]);
		if (lane_of(wc[i].qp_num) == last_lane && wc[i].wr_id & RECEIVE)
			leave();
	}
	for (struct lane *l = lanes; l < lanes + LANES; l++)
		fill_window(l);
	return count;
}

/*
 * Does some work, or sleeps until there is some. It never polls the CQ on a mere timeout, so a lost
 * notification is a stall. Returns whether a line waits, if `wants_line`.
 */
static bool turn(bool wants_line)
{
	static bool is_armed;
	static unsigned idle;
	struct pollfd fds[] = { { context->async_fd, POLLIN, 0 },
				{ channel->fd, POLLIN, 0 },
				{ wants_line ? 0 : -1, POLLIN, 0 } };

	if (polls) {
		/* A nap, unlike a yield, does not cost a whole time slice on a busy machine. */
		idle = take_completions() ? 0 : idle + 1;
		if (idle % SPINS == SPINS - 1)
			usleep(200);
	} else if (!is_armed && !take_completions()) {
		CHECK_OK(ibv_req_notify_cq(cq, 0));
		is_armed = !take_completions();
	}
	CHECK(poll(fds, 3, is_armed ? 1000 : 0) >= 0 || errno == EINTR);
	if (fds[0].revents)
		take_port_event();
	if (fds[1].revents) {
		void *unused;

		CHECK_OK(ibv_get_cq_event(channel, &cq, &unused));
		ibv_ack_cq_events(cq, 1);
		is_armed = false;
	}
	return fds[2].revents;
}

/*
 * A lossy lane on a busy machine is slow, so the time counts anew with each completion of a request
 * that was outstanding at first.
 */
#define AWAIT(condition)                                                                    \
	for (long long end_ = 0, last_ = -1; !(condition); turn(false)) {                   \
		if ((long long)l->completed > last_ && l->completed <= before) {            \
			last_ = l->completed;                                               \
			end_ = now_ms() + MAX_WAIT_MS;                                      \
		}                                                                           \
		if (now_ms() > end_)                                                        \
			FAIL("stall in \"%s\": %llu of %llu requests completed, %d events", \
			     line, l->completed, l->posted.requests, port_events);          \
	}

static void say_address(struct lane *l)
{
	struct address a = address_of(&l->e);

	SAY("{\"address\": \"%llx %llx %x %lx %lx %x %lx %x\"}", a.gid.global.subnet_prefix,
	    a.gid.global.interface_id, a.qpn, l->key, (uintptr_t)l->memory, l->e.mr->rkey,
	    (uintptr_t)l->source->addr, l->source->rkey);
}

static void connect_lane(struct lane *l, const char *text)
{
	struct address a = { 0 };

	CHECK_EQ(sscanf(text, "%hhu %hhu %u %llx %llx %x %lx %llx %x %llx %x", &l->e.ack_timeout,
			&l->e.reads_at_once, &l->e.first_psn, &a.gid.global.subnet_prefix,
			&a.gid.global.interface_id, &a.qpn, &l->peer_key, &l->peer_memory,
			&l->peer_rkey, &l->peer_source, &l->peer_source_rkey),
		 11);
	connect_to(&l->e, a);
}

static void say_counts(struct lane *l)
{
	SAY("{\"timed_out\": %s, \"bytes\": %llu, \"requests\": [%llu, %llu], "
	    "\"notices\": [%llu, %llu], \"atomics\": [%llu, %llu], "
	    "\"seen\": {\"notices\": %llu, \"atomics\": %lu}}",
	    l->has_timed_out ? "true" : "false", l->bytes, l->succeeded.requests, l->posted.requests,
	    l->succeeded.notices, l->posted.notices, l->succeeded.atomics, l->posted.atomics,
	    l->received, l->memory->counter);
}

static void obey(const char *line)
{
	char verb[16];
	int number, length;

	CHECK_EQ(sscanf(line, "%15s %d%n", verb, &number, &length), 2);
	struct lane *l = &lanes[number % LANES];
	unsigned long long before = l->posted.requests;

	if (!strcmp(verb, "open")) {
		open_lane(l, pd, cq, strtoull(line + length, NULL, 10));
		say_address(l);
		return;
	} else if (!strcmp(verb, "connect")) {
		connect_lane(l, line + length);
	} else if (!strcmp(verb, "start")) {
		l->is_posting = true;
		fill_window(l);
	} else if (!strcmp(verb, "advance")) {
		AWAIT(l->is_broken || l->succeeded.requests > before);
	} else if (!strcmp(verb, "break")) {
		AWAIT(l->is_broken);
	} else if (!strcmp(verb, "unmap")) {
		unmap_lane(l);
	} else if (!strcmp(verb, "leave")) {
		last_lane = l;
		ending = atoi(line + length);
		AWAIT(false);
	} else if (!strcmp(verb, "notices")) {
		AWAIT(l->is_broken || l->succeeded.notices >= strtoull(line + length, NULL, 10));
	} else if (!strcmp(verb, "drain")) {
		l->is_posting = false;
		AWAIT(l->completed == l->posted.requests);
	} else if (!strcmp(verb, "close")) {
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

		CHECK_OK(ibv_modify_qp(l->e.qp, &attr, IBV_QP_STATE));
		l->is_broken = true;
		AWAIT(l->completed == l->posted.requests &&
		      l->receives_completed == l->receives_posted);
		say_counts(l);
		close_lane(l);
		return;
	} else if (!strcmp(verb, "events")) {
		AWAIT(port_events >= number);
		CHECK_EQ(port_events, number);
	} else {
		FAIL("unknown line \"%s\"", line);
	}
	SAY("{\"timed_out\": %s}", l->has_timed_out ? "true" : "false");
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	polls = !strcmp(argv[1], "poll");
	/* Or poll would miss a line in the buffer. */
	setvbuf(stdin, NULL, _IONBF, 0);
	context = open_device(NULL);
	CHECK(channel = ibv_create_comp_channel(context));
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(cq = ibv_create_cq(context, LANES * (WINDOW + RECEIVES), NULL, channel, 0));
	SAY("{}");

	for (const char *line;; obey(line)) {
		while (!turn(true))
			;
		if (!(line = next_line()))
			break;
	}
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK_OK(ibv_dealloc_pd(pd));
	CHECK_OK(ibv_destroy_comp_channel(channel));
	CHECK_OK(ibv_close_device(context));
	return 0;
}
