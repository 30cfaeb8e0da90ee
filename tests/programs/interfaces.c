/* Times that many sends between two QPs of one thread: by the `old` calls, or by ibv_wr_* and an extended CQ. */
#include "operations.h"

enum { BATCH = 16 };

static void post_new(struct endpoint *e, struct ibv_qp_ex *qp)
{
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	ibv_wr_set_sge(qp, e->mr->lkey, (uintptr_t)e->buffer, 8);
	CHECK_OK(ibv_wr_complete(qp));
}

static int poll_new(struct ibv_cq_ex *cq)
{
	int count = 0;

	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }))
		return 0;
	do
		CHECK_EQ(cq->status, IBV_WC_SUCCESS);
	while (++count < BATCH && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	return count;
}

static int poll_old(struct ibv_cq *cq)
{
	struct ibv_wc wcs[BATCH];
	int count = ibv_poll_cq(cq, BATCH, wcs);

	CHECK(count >= 0);
	for (int i = 0; i < count; i++)
		CHECK_EQ(wcs[i].status, IBV_WC_SUCCESS);
	return count;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	const int is_old = !strcmp(argv[1], "old"), batches = atoi(argv[2]) / BATCH + 1;
	struct endpoint side = open_side();
	struct ibv_cq_ex *cq = ibv_create_cq_ex(side.context, &(struct ibv_cq_init_attr_ex){ .cqe = 2 * BATCH });
	struct timespec start, end;

	CHECK(cq);
	struct endpoint a = with_qp(side, IBV_QPT_RC, ibv_cq_ex_to_cq(cq)), b = with_qp(side, IBV_QPT_RC, a.cq);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	connect_pair(&a, &b);
	/* The first batches wait for the link, and for the progress thread to stand back. */
	for (int batch = -1000; batch < batches; batch++) {
		if (!batch)
			clock_gettime(CLOCK_MONOTONIC, &start);
		for (int i = 0; i < BATCH; i++) {
			post_recv(&b, 0, 64, 8);
			is_old ? post_send(&a, 0, 0, 8) : post_new(&a, qp);
		}
		for (int done = 0; done < 2 * BATCH;)
			done += is_old ? poll_old(a.cq) : poll_new(cq);
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	SAY("nanoseconds: %.1f", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / batches / BATCH);
}
