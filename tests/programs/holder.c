/* Holds objects for `uhca resource` to list: a connected pair that has moved one message of 100
 * bytes, and as many more QPs in RESET as the first argument says. The second is its name.
 * With IN_CHILD set, a forked child makes them on the context that it has inherited. */
#include <sys/prctl.h>
#include <sys/wait.h>

#include "verbs.h"

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	CHECK_OK(prctl(PR_SET_NAME, argv[2]));

	struct ibv_context *context = open_device(NULL);
	int status;

	if (getenv("IN_CHILD") && fork())
		return wait(&status) < 0 || status;

	struct endpoint a = create_endpoint(context, 4096, NULL);
	struct endpoint b = create_endpoint(context, 8192, NULL);
	struct ibv_qp_init_attr init = {
		.send_cq = a.cq,
		.recv_cq = a.cq,
		.cap = { 1, 1, 1, 1, 0 },
		.qp_type = IBV_QPT_UD,
	};

	connect_pair(&a, &b);
	post_recv(&b, 1, 0, 100);
	post_send(&a, 2, 0, 100);
	/* The receive's completion is left waiting. */
	CHECK_COMPLETION(a.cq, 2, IBV_WC_SUCCESS);
	for (int more = atoi(argv[1]); more > 0; more--)
		CHECK(ibv_create_qp(a.pd, &init));
	SAY("{\"a\": %u, \"b\": %u, \"pd\": %u, \"cqe\": %d, \"key\": %u, \"address\": \"%p\"}",
	    a.qp->qp_num, b.qp->qp_num, a.pd->handle, a.cq->cqe, a.mr->lkey, (void *)a.buffer);
	while (next_line())
		;
	return 0;
}
