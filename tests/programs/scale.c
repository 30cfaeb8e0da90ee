/*
 * What many QPs and threads cost. tests/benches/README.md has the method.
 *
 *   scale latency IDLE_QPS   half a round trip, in microseconds
 *   scale rate QPS           messages a second
 *   scale threads N          messages a second, then the threads' sleeps per million messages
 *   scale sharing N          the same, with one CQ for all threads
 *
 * Each prints "figures PID ...", and keeps its QPs until a line of input comes.
 */
// cc: -O2
#include <sys/resource.h>

#include "operations.h"

enum {
	LENGTH = 8,
	/* Where in the buffer messages arrive. */
	INBOX = 4096,
	/* Sends in flight, over all the QPs of a sender. */
	WINDOW = 64,
	RECEIVES = 2 * WINDOW,
	/* Round trips between two looks at the clock. */
	BATCH = 100,
	MAX_BATCHES = 1 << 14,
	MAX_THREADS = 2,
	/* It has room for every receive of 1,000 QPs, since the receiver may be kept from polling. */
	CQ_SIZE = 1000 * RECEIVES + WINDOW,
};

static const double WARM_UP = 0.05, PERIOD = 0.3;

static cpu_set_t allowed;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Keeps this thread, and those that it starts, to the nth of the allowed CPUs. */
static void pin(int nth)
{
	cpu_set_t one;
	int cpu = 0;

	CHECK(nth < CPU_COUNT(&allowed));
	while (!CPU_ISSET(cpu, &allowed) || nth--)
		cpu++;
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	CHECK_OK(sched_setaffinity(0, sizeof(one), &one));
}

static struct endpoint with_cq(struct endpoint e)
{
	CHECK(e.cq = ibv_create_cq(e.context, CQ_SIZE, NULL, NULL, 0));
	return e;
}

/* A request's id is its endpoint, so a completion leads back to it. */
static void receive_on(struct endpoint *e)
{
	post_recv(e, (uintptr_t)e, INBOX, LENGTH);
}

static void send_on(struct endpoint *e, uint32_t length)
{
	post_send(e, (uintptr_t)e, 0, length);
}

static struct endpoint *owner(struct ibv_wc *wc)
{
	return (struct endpoint *)(uintptr_t)wc->wr_id;
}

/* `count` QPs in INIT on the CQ of `base`, each with all its receives posted. */
static struct endpoint *create_qps(struct endpoint base, int count, uint32_t sends, uint32_t receives)
{
	struct endpoint *all = calloc(count + 1, sizeof(*all));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	CHECK(all);
	for (struct endpoint *e = all; e < all + count; e++) {
		struct ibv_qp_init_attr init = {
			.send_cq = base.cq,
			.recv_cq = base.cq,
			.cap = { sends, receives, 1, 1, 0 },
			.qp_type = IBV_QPT_RC,
		};

		*e = base;
		CHECK(e->qp = ibv_create_qp(e->pd, &init));
		CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
							     IBV_QP_ACCESS_FLAGS));
		for (uint32_t i = 0; i < receives; i++)
			receive_on(e);
	}
	return all;
}

static void connect_all(struct partner partner, struct endpoint *all, int count)
{
	enum { CHUNK = 500 };

	for (int first = 0; first < count; first += CHUNK) {
		struct address addresses[CHUNK] = { 0 };
		int size = count - first < CHUNK ? count - first : CHUNK;

		for (int i = 0; i < size; i++)
			addresses[i] = address_of(&all[first + i]);
		trade(partner, addresses, sizeof(addresses));
		for (int i = 0; i < size; i++)
			connect_to(&all[first + i], addresses[i]);
	}
	meet(partner);
}

struct tally {
	long sent, received;
	/* An empty message has come, which ends a run. */
	int ended;
};

/* Polls once, and replaces each receive that was used. */
static void reap(struct ibv_cq *cq, struct tally *tally)
{
	struct ibv_wc wcs[WINDOW];
	int count = ibv_poll_cq(cq, WINDOW, wcs);

	CHECK(count >= 0);
	for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
		CHECK_EQ(wc->status, IBV_WC_SUCCESS);
		if (wc->opcode == IBV_WC_SEND) {
			tally->sent++;
			continue;
		}
		tally->received++;
		tally->ended |= !wc->byte_len;
		receive_on(owner(wc));
	}
}

/* Sends one message on each QP and receives one, so that nothing is left to set up lazily. */
static void use_once(struct partner partner, struct endpoint *all, int count)
{
	struct tally tally = { 0 };

	for (int next = 0; tally.sent < count || tally.received < count;) {
		while (next < count && next - tally.sent < WINDOW)
			send_on(&all[next++], LENGTH);
		reap(all->cq, &tally);
	}
	meet(partner);
}

static struct endpoint *open_qps(struct partner partner, struct endpoint base, int count,
				 uint32_t sends, uint32_t receives)
{
	struct endpoint *all = create_qps(base, count, sends, receives);

	connect_all(partner, all, count);
	use_once(partner, all, count);
	return all;
}

/* Tells the partner to stop, and waits for this and the `posted` sends before it. */
static void end_run(struct endpoint *e, struct tally *tally, long posted)
{
	while (tally->sent < posted)
		reap(e->cq, tally);
	send_on(e, 0);
	while (tally->sent <= posted)
		reap(e->cq, tally);
}

static int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double latency(struct partner partner, struct endpoint base, int idle)
{
	static double times[MAX_BATCHES];
	struct endpoint *busy = open_qps(partner, base, 1, WINDOW, RECEIVES);
	struct tally tally = { 0 };
	long posted = 0;
	int batches = 0;

	open_qps(partner, base, idle, 1, 1);
	if (!partner.pid) {
		while (!tally.ended || tally.sent < posted) {
			reap(base.cq, &tally);
			if (!tally.ended && posted < tally.received && posted - tally.sent < WINDOW)
				send_on(busy, LENGTH), posted++;
		}
		return 0;
	}
	for (double start = now(), last = start; last < start + WARM_UP + PERIOD || !batches;) {
		for (int i = 0; i < BATCH; i++) {
			send_on(busy, LENGTH), posted++;
			while (tally.received < posted || posted - tally.sent >= WINDOW)
				reap(base.cq, &tally);
		}
		double time = now();

		if (last > start + WARM_UP && batches < MAX_BATCHES)
			times[batches++] = time - last;
		last = time;
	}
	end_run(busy, &tally, posted);
	qsort(times, batches, sizeof(*times), ascending);
	return times[batches / 2] * 1e6 / (2 * BATCH);
}

static double rate(struct partner partner, struct endpoint base, int count)
{
	struct endpoint *all = open_qps(partner, base, count, WINDOW, RECEIVES);
	struct tally tally = { 0 };
	long posted = 0;
	double figure = 0;

	if (!partner.pid) {
		while (!tally.ended)
			reap(base.cq, &tally);
		return 0;
	}
	for (int timed = 0; timed < 2; timed++) {
		double start = now();
		long before = tally.sent;

		while (now() < start + (timed ? PERIOD : WARM_UP)) {
			while (posted - tally.sent < WINDOW)
				send_on(&all[posted++ % count], LENGTH);
			reap(base.cq, &tally);
		}
		figure = (tally.sent - before) / (now() - start);
	}
	end_run(all, &tally, posted);
	return figure;
}

static void between_processes(double (*measure)(struct partner, struct endpoint, int), int count)
{
	struct partner partner = fork_partner();

	pin(!partner.pid);
	double figure = measure(partner, with_cq(open_side()), count);

	meet(partner);
	if (partner.pid) {
		SAY("figures %d %f", getpid(), figure);
		next_line();
	}
	part(partner);
}

struct worker {
	pthread_t thread;
	int index;
	/* It sends from the first to the second. */
	struct endpoint *ends;
	double rate;
	long messages, sleeps;
};

static pthread_barrier_t barrier;

static long sleeps(void)
{
	struct rusage usage;

	CHECK_OK(getrusage(RUSAGE_THREAD, &usage));
	return usage.ru_nvcsw;
}

/* Replaces each request that completes, whichever thread's it is. Returns the messages received. */
static long circulate(struct ibv_cq *cq, double end)
{
	struct ibv_wc wcs[WINDOW];
	long messages = 0;

	while (now() < end) {
		int count = ibv_poll_cq(cq, WINDOW, wcs);

		CHECK(count >= 0);
		for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
			CHECK_EQ(wc->status, IBV_WC_SUCCESS);
			if (wc->opcode == IBV_WC_SEND)
				send_on(owner(wc), LENGTH);
			else
				receive_on(owner(wc)), messages++;
		}
	}
	return messages;
}

static void *work(void *argument)
{
	struct worker *worker = argument;

	pin(worker->index);
	for (int i = 0; i < WINDOW; i++)
		send_on(worker->ends, LENGTH);
	pthread_barrier_wait(&barrier);
	circulate(worker->ends->cq, now() + WARM_UP);

	long before = sleeps();
	double start = now();

	worker->messages = circulate(worker->ends->cq, start + PERIOD);
	worker->rate = worker->messages / (now() - start);
	worker->sleeps = sleeps() - before;
	return NULL;
}

static void between_threads(int count, int share_cq)
{
	struct worker workers[MAX_THREADS];
	struct endpoint base = open_side();
	double total = 0, messages = 0, slept = 0;

	CHECK(count >= 1 && count <= MAX_THREADS);
	CHECK_OK(pthread_barrier_init(&barrier, NULL, count));
	for (int i = 0; i < count; i++) {
		if (!i || !share_cq)
			base = with_cq(base);
		workers[i] = (struct worker){ .index = i, .ends = create_qps(base, 2, WINDOW, 2 * RECEIVES) };
		connect_pair(&workers[i].ends[0], &workers[i].ends[1]);
		/* The threads share the region, but none of its cache lines. */
		base.buffer += 2 * INBOX;
	}
	for (int i = 0; i < count; i++)
		CHECK_OK(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	for (int i = 0; i < count; i++) {
		CHECK_OK(pthread_join(workers[i].thread, NULL));
		total += workers[i].rate;
		messages += workers[i].messages;
		slept += workers[i].sleeps;
	}
	CHECK(messages > 0);
	SAY("figures %d %f %f", getpid(), total, 1e6 * slept / messages);
	next_line();
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	CHECK_OK(sched_getaffinity(0, sizeof(allowed), &allowed));
	int count = atoi(argv[2]);

	if (!strcmp(argv[1], "latency"))
		between_processes(latency, count);
	else if (!strcmp(argv[1], "rate"))
		between_processes(rate, count);
	else if (!strcmp(argv[1], "threads"))
		between_threads(count, 0);
	else if (!strcmp(argv[1], "sharing"))
		between_threads(count, 1);
	else
		FAIL("no measure %s", argv[1]);
	return 0;
}
