/*
 * What an InfiniBand port says of itself and of the datagrams that it sends to itself, under an LMC
 * of 2. They are IPoIB, for a capture.
 */
#include <errno.h>

#include "verbs.h"

enum { Q_KEY = 0x0b1b, GRH = sizeof(struct ibv_grh), SL = 5 };

/* IPoIB's header, and an echo request from 192.0.2.1 to 192.0.2.2. */
static const uint8_t echo[] = {
	8, 0, 0, 0, 0x45, 0, 0, 28, 0, 0, 0x40, 0, 64, 1, 0xb6, 0xdd,
	192, 0, 2, 1, 192, 0, 2, 2, 8, 0, 0xf7, 0xff, 0, 0, 0, 0,
};
static _Alignas(struct ibv_grh) uint8_t buffer[GRH + sizeof(echo)];
static struct ibv_mr *mr;
static struct ibv_qp *qp;

static void send_through(struct ibv_ah *ah, uint32_t qkey)
{
	struct ibv_sge sge = { (uintptr_t)echo, sizeof(echo), 0 };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
		.wr.ud = { ah, qp->qp_num, qkey },
	};

	CHECK_OK(ibv_post_send(qp, &wr, &bad));
	CHECK_COMPLETION(qp->send_cq, 0, IBV_WC_SUCCESS);
}

/* Sends a datagram with a wrong Q_Key and one with the right one, and takes the second. */
static struct ibv_wc exchange(struct ibv_ah *ah)
{
	struct ibv_sge sge = { (uintptr_t)buffer, sizeof(buffer), mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	struct ibv_wc wc;

	CHECK(ah);
	CHECK_OK(ibv_post_recv(qp, &wr, &bad));
	send_through(ah, Q_KEY + 1);
	send_through(ah, Q_KEY);
	wc = next_completion(qp->recv_cq);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.byte_len, sizeof(buffer));
	CHECK_EQ(wc.sl, SL);
	CHECK(!memcmp(buffer + GRH, echo, sizeof(echo)));
	return wc;
}

int main(void)
{
	struct ibv_context *context = open_device(NULL);
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, sizeof(echo) }, .qp_type = IBV_QPT_UD };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = Q_KEY };
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	struct ibv_pd *pd;

	CHECK_OK(ibv_query_port(context, 1, &port));
	CHECK_EQ(port.link_layer, IBV_LINK_LAYER_INFINIBAND);
	CHECK_EQ(port.lmc, 2);
	CHECK_OK(ibv_query_gid_ex(context, 1, 0, &entry, 0));
	CHECK_EQ(entry.gid_type, IBV_GID_TYPE_IB);
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE));
	CHECK(init.send_cq = ibv_create_cq(context, 1, NULL, NULL, 0));
	CHECK(init.recv_cq = ibv_create_cq(context, 1, NULL, NULL, 0));
	CHECK(qp = ibv_create_qp(pd, &init));
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));

	for (int is_global = 0; is_global < 2; is_global++) {
		struct ibv_ah_attr to = {
			.grh.dgid = entry.gid,
			.dlid = port.lid + 3,
			.sl = SL,
			.src_path_bits = 1,
			.is_global = is_global,
			.port_num = 1,
		};
		struct ibv_wc wc = exchange(ibv_create_ah(pd, &to));

		CHECK_EQ(wc.slid, port.lid + 1);
		CHECK_EQ(wc.dlid_path_bits, 3);
		wc = exchange(ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)buffer, 1));
		CHECK_EQ(wc.slid, port.lid + 3);
		CHECK_EQ(wc.dlid_path_bits, 1);
		CHECK_EQ(!!(wc.wc_flags & IBV_WC_GRH), is_global);
	}
	CHECK_OK(ibv_query_port(context, 1, &port));
	CHECK_EQ(port.qkey_viol_cntr, 4);
	CHECK_EQ(port.bad_pkey_cntr, 0);

	CHECK(!ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = 0xc000, .port_num = 1 }));
	CHECK_EQ(ibv_attach_mcast(qp, &(union ibv_gid){ .raw = { 0xff, 0x12 } }, port.lid), EINVAL);
	SAY("lid: %u", port.lid);
}
