/* The largest queues that the device reports can be had, and none larger. */
#include <stdbool.h>

#include "verbs.h"

static bool qp_fits(struct endpoint *e, struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr init = {
		.send_cq = e->cq,
		.recv_cq = e->cq,
		.cap = cap,
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(e->pd, &init);

	if (!qp) {
		CHECK_EQ(errno, EINVAL);
		return false;
	}
	CHECK(init.cap.max_send_wr >= cap.max_send_wr && init.cap.max_recv_wr >= cap.max_recv_wr);
	CHECK(init.cap.max_send_sge >= cap.max_send_sge && init.cap.max_recv_sge >= cap.max_recv_sge);
	CHECK_OK(ibv_destroy_qp(qp));
	return true;
}

#define QP_FITS(...) qp_fits(&e, (struct ibv_qp_cap){ __VA_ARGS__, 0 })

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	struct endpoint e = create_endpoint(context, 64, NULL);
	struct ibv_device_attr device;
	struct ibv_cq *cq;

	CHECK_OK(ibv_query_device(context, &device));
	uint32_t requests = device.max_qp_wr, entries = device.max_sge;

	CHECK(QP_FITS(requests, requests, entries, entries));
	CHECK(!QP_FITS(requests + 1, 1, 1, 1));
	CHECK(!QP_FITS(1, requests + 1, 1, 1));
	CHECK(!QP_FITS(1, 1, entries + 1, 1));
	CHECK(!QP_FITS(1, 1, 1, entries + 1));

	CHECK(cq = ibv_create_cq(context, device.max_cqe, NULL, NULL, 0));
	CHECK(cq->cqe >= device.max_cqe);
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK(!ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0));
	CHECK_EQ(errno, EINVAL);
}
