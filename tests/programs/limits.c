/* What the device reports as its limits can be had, and no more. */
#include "objects.h"

static struct ibv_device_attr query(void)
{
	struct ibv_device_attr device;

	CHECK_OK(ibv_query_device(context, &device));
	return device;
}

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

#define QP_FITS(...) qp_fits(&a, (struct ibv_qp_cap){ __VA_ARGS__, 0 })

static void queues(void)
{
	struct ibv_device_attr device = query();
	struct ibv_cq *cq;
	uint32_t requests = device.max_qp_wr, entries = device.max_sge;

	/* Soft-RoCE's figures. */
	CHECK(entries >= 32 && device.max_sge_rd >= 32 && device.max_cqe >= 32767);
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

static struct ibv_qp *small_qp(enum ibv_qp_type type)
{
	return ibv_create_qp(a.pd, &(struct ibv_qp_init_attr){
		.send_cq = a.cq, .recv_cq = a.cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = type });
}

/* In this case and the next, `a` and `b` have two of the objects already. */
static void qps(void)
{
	int most = query().max_qp;

	CHECK(most >= 65536);
	for (int i = 2; i < most; i++)
		CHECK(a.qp = small_qp(IBV_QPT_RC));
	CHECK_REFUSED(small_qp(IBV_QPT_RC), ENOMEM);
	REPLACE_QP(&a, .srq = NULL);
	connect_pair(&a, &b);
	exchange(1);
}

static void keys(void)
{
	struct ibv_device_attr device = query();
	struct ibv_mw *mw = NULL;

	/* On-demand regions count the same, and spare a million looks at the process's mappings. */
	for (int i = 2; i < device.max_mr - 1; i++)
		CHECK(ibv_reg_mr(b.pd, b.buffer, LENGTH, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
	CHECK(b.mr = ibv_reg_mr(b.pd, b.buffer, LENGTH, ALL_ACCESS));
	CHECK_REFUSED(ibv_reg_mr(b.pd, b.buffer, LENGTH, ALL_ACCESS), ENOMEM);
	for (int i = 0; i < device.max_mw; i++)
		CHECK(mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1));
	CHECK_REFUSED(ibv_alloc_mw(b.pd, IBV_MW_TYPE_1), ENOMEM);
	CHECK_OK(ibv_dealloc_mw(mw));
	CHECK(ibv_alloc_mw(b.pd, IBV_MW_TYPE_1));
	connect_pair(&a, &b);
	exchange(1);
}

static void shared_queue(void)
{
	struct ibv_device_attr device = query();
	struct ibv_srq_init_attr init = { .attr = { device.max_srq_wr + 1, 1, 0 } };
	struct ibv_srq *srq;

	CHECK(device.max_srq_sge >= 27);
	CHECK_REFUSED(ibv_create_srq(b.pd, &init), EINVAL);
	init.attr = (struct ibv_srq_attr){ 1, device.max_srq_sge + 1, 0 };
	CHECK_REFUSED(ibv_create_srq(b.pd, &init), EINVAL);
	init.attr = (struct ibv_srq_attr){ device.max_srq_wr, device.max_srq_sge, 0 };
	CHECK(srq = ibv_create_srq(b.pd, &init));
	for (int id = 0; id < device.max_srq_wr; id++)
		CHECK_OK(post_shared(srq, id));
	CHECK_EQ(post_shared(srq, 0), ENOMEM);
}

static int attach(struct ibv_qp *qp, int group)
{
	union ibv_gid gid = { .raw = { 0xff, 0x0e, [14] = (group + 1) >> 8, group + 1 } };

	return ibv_attach_mcast(qp, &gid, 0);
}

static void multicast(void)
{
	struct ibv_device_attr device = query();
	struct ibv_qp *qp = NULL;

	CHECK_EQ(device.max_total_mcast_qp_attach, device.max_mcast_grp * device.max_mcast_qp_attach);
	for (int member = 0; member < device.max_mcast_qp_attach; member++) {
		CHECK(qp = small_qp(IBV_QPT_UD));
		for (int group = 0; group < device.max_mcast_grp; group++)
			CHECK_OK(attach(qp, group));
	}
	CHECK_EQ(attach(qp, device.max_mcast_grp), ENOMEM);
	CHECK_EQ(ibv_destroy_qp(qp), EBUSY);
	CHECK(qp = small_qp(IBV_QPT_UD));
	CHECK_EQ(attach(qp, 0), ENOMEM);
}

static void reads(void)
{
	struct ibv_device_attr device = query();
	int most = device.max_qp_init_rd_atom;
	int mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		   IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 7,
				    .max_rd_atomic = most + 1 };

	CHECK(most >= 128 && device.max_qp_rd_atom >= most);
	REPLACE_QP(&a, .cap = { most, 1, 1, 1, 0 });
	CHECK_OK(ibv_resize_cq(a.cq, most));
	ready_to_receive(&a, address_of(&b), 1);
	ready_to_receive(&b, address_of(&a), device.max_qp_rd_atom);
	CHECK_EQ(ibv_modify_qp(a.qp, &attr, mask), EINVAL);
	attr.max_rd_atomic = most;
	CHECK_OK(ibv_modify_qp(a.qp, &attr, mask));

	/* SQD holds the reads back, so that all start together. */
	move_to(a.qp, IBV_QPS_SQD);
	for (int id = 0; id < most; id++) {
		struct endpoint into = a;

		into.buffer += id * LENGTH;
		memset(b.buffer + id * LENGTH, id + 1, LENGTH);
		POST(&into, .wr_id = id, .opcode = IBV_WR_RDMA_READ,
		     .wr.rdma = { (uintptr_t)b.buffer + id * LENGTH, b.mr->rkey });
	}
	move_to(a.qp, IBV_QPS_RTS);
	for (int id = 0; id < most; id++)
		CHECK_COMPLETION(a.cq, id, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.buffer, b.buffer, SIZE));
}

static void inline_data(void)
{
	uint8_t data[512];
	struct ibv_sge sge = { (uintptr_t)data, sizeof(data), 0 };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
					.send_flags = IBV_SEND_INLINE };

	REPLACE_QP(&a, .cap = { 1, 1, 1, 1, sizeof(data) });
	connect_pair(&a, &b);
	memset(data, 0x5a, sizeof(data));
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad));
	memset(data, 0, sizeof(data));
	post_recv(&b, 1, 0, SIZE);
	CHECK_COMPLETION(b.cq, 1, IBV_WC_SUCCESS);
	for (size_t i = 0; i <= sizeof(data); i++)
		CHECK_EQ(b.buffer[i], i < sizeof(data) ? 0x5a : 0);
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){
		CASE(queues), CASE(qps), CASE(keys), CASE(shared_queue), CASE(multicast),
		CASE(reads), CASE(inline_data), {} });
}
