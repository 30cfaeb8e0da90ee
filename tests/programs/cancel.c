/*
 * A thread with a cancellation pending moves data. The verbs for that are no cancellation points,
 * whatever system calls they make, so it ends only where it asks to.
 */
#include <pthread.h>

#include "verbs.h"

enum { LARGEST = 1 << 20 };

static struct endpoint a, b;
static int finished;

static void *talk(void *unused)
{
	pthread_cancel(pthread_self());
	for (uint32_t size = 1; size <= LARGEST; size *= 2) {
		struct ibv_sge sge = { (uintptr_t)a.buffer, size, a.mr->lkey };
		struct ibv_send_wr *bad, write = {
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE,
			.wr.rdma = { (uintptr_t)b.buffer, b.mr->rkey },
		};

		post_recv(&b, size, 0, size);
		CHECK_OK(ibv_post_send(a.qp, &write, &bad));
		post_send(&a, size, 0, size);
		CHECK_COMPLETION(b.cq, size, IBV_WC_SUCCESS);
		CHECK_COMPLETION(a.cq, size, IBV_WC_SUCCESS);
	}
	finished = 1;
	pthread_testcancel();
	return unused;
}

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	pthread_t thread;
	void *result;

	a = create_endpoint(context, LARGEST, NULL);
	b = create_endpoint(context, LARGEST, NULL);
	connect_pair(&a, &b);
	CHECK_OK(pthread_create(&thread, NULL, talk, NULL));
	CHECK_OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED && finished);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
}
