/* Verbs from many threads at once. */
#include <stdatomic.h>

#include "operations.h"

enum { THREADS = 4, ROUNDS = 1000, ADDS = 2 * THREADS * ROUNDS };

struct worker {
	struct endpoint e;
	struct remote target;
	atomic_int completed;
};

static struct worker workers[THREADS];

static void run_workers(void *(*work)(void *))
{
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		CHECK_OK(pthread_create(&threads[i], NULL, work, &workers[i]));
	for (int i = 0; i < THREADS; i++)
		CHECK_OK(pthread_join(threads[i], NULL));
}

/* Both processes map and register this. */
static struct {
	uint64_t sum;
	atomic_bool fetched[ADDS];
} *shared;

static void *add(void *argument)
{
	struct worker *w = argument;
	size_t offset = 8 * (w - workers);

	for (int i = 0; i < ROUNDS; i++) {
		CHECK_EQ(perform(&w->e, IBV_WR_ATOMIC_FETCH_AND_ADD, entry(w->e.mr, offset, 8), w->target), 0);
		uint64_t old = *(uint64_t *)(w->e.buffer + offset);
		CHECK(old < ADDS && !atomic_exchange(&shared->fetched[old], 1));
	}
	return NULL;
}

/* Each process adds through the other, so two responders work on the one word. */
static void shared_counter(void)
{
	shared = map(sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED);
	struct partner partner = fork_partner();
	struct endpoint side = open_side();
	struct remote target = remote_at(region(side.pd, &shared->sum, 8, EVERY_RIGHT), 0);

	trade(partner, &target, sizeof(target));
	for (int i = 0; i < THREADS; i++) {
		workers[i].e = connect_partner(partner, side);
		workers[i].target = target;
	}
	run_workers(add);
	part(partner);
	CHECK_EQ(shared->sum, ADDS);
}

/* Polls once, and credits each completion to the worker that posted it. */
static void reap(struct ibv_cq *cq)
{
	struct ibv_wc wcs[4];
	int count = ibv_poll_cq(cq, COUNT(wcs), wcs);

	CHECK(count >= 0);
	for (int i = 0; i < count; i++) {
		CHECK_EQ(wcs[i].status, IBV_WC_SUCCESS);
		CHECK(wcs[i].wr_id < THREADS);
		workers[wcs[i].wr_id].completed++;
	}
	if (!count)
		sched_yield();
}

/* Writes each slot of its share once, through the two interfaces in turn. */
static void *write_slots(void *argument)
{
	enum { SLOT = 64, WINDOW = QUEUE_DEPTH / THREADS };
	struct worker *w = argument;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(w->e.qp);
	long long end = now_ms() + MAX_WAIT_MS;

	for (int posted = 0; w->completed < ROUNDS; reap(w->e.cq)) {
		CHECK(now_ms() < end);
		if (posted == ROUNDS || posted - w->completed == WINDOW)
			continue;
		size_t offset = ((w - workers) * ROUNDS + posted) * SLOT;
		struct ibv_sge sge = entry(w->e.mr, offset, SLOT);
		struct remote slot = { w->target.address + offset, w->target.key };

		if (posted++ % 2) {
			ibv_wr_start(qp);
			qp->wr_id = w - workers;
			qp->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_rdma_write(qp, slot.key, slot.address);
			ibv_wr_set_sge_list(qp, 1, &sge);
			CHECK_OK(ibv_wr_complete(qp));
		} else {
			struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, slot);
			wr.wr_id = w - workers;
			post(&w->e, &wr);
		}
	}
	return NULL;
}

static atomic_bool done;

static void *churn_regions(void *argument)
{
	const struct endpoint *e = argument;

	do
		CHECK_OK(ibv_dereg_mr(region(e->pd, e->buffer, BUFFER, EVERY_RIGHT)));
	while (!done);
	return NULL;
}

static void write_together(int share_qp, int share_cq)
{
	struct endpoint sides[2] = { open_side(), open_side() }, a = sides[0], b = sides[1];
	pthread_t churners[2];

	fill(a.buffer, THREADS * ROUNDS * 64, 1);
	for (int i = 0; i < THREADS; i++) {
		if (!i || !share_qp) {
			a = with_qp(a, IBV_QPT_RC, share_cq ? a.cq : NULL);
			b = with_qp(b, IBV_QPT_RC, NULL);
			connect_pair(&a, &b);
		}
		workers[i].e = a;
		workers[i].target = remote_at(b.mr, 0);
	}
	for (int i = 0; i < 2; i++)
		CHECK_OK(pthread_create(&churners[i], NULL, churn_regions, &sides[i]));
	run_workers(write_slots);
	done = 1;
	for (int i = 0; i < 2; i++)
		CHECK_OK(pthread_join(churners[i], NULL));
	for (int i = 0; i < THREADS; i++) {
		reap(workers[i].e.cq);
		CHECK_EQ(workers[i].completed, ROUNDS);
	}
	CHECK(!memcmp(a.buffer, b.buffer, BUFFER));
}

static void one_qp(void)
{
	write_together(1, 1);
}

static void one_cq(void)
{
	write_together(0, 1);
}

static void separate_queues(void)
{
	write_together(0, 0);
}

CASES(CASE(shared_counter), CASE(one_qp), CASE(one_cq), CASE(separate_queues))
