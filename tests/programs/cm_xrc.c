/*
 * One XRC connection that leads to two SRQs. The first one's number is the private data of the
 * acceptance, and the second one's is looked up as a datagram service.
 *   serve ADDRESS, call ADDRESS
 */
// cc: -lrdmacm
#include <sched.h>

#include "cm.h"

#define LEN 20000

struct offer {
	uint64_t address;
	uint32_t rkey, srqn;
};

static uint8_t buffers[3][LEN];

/* Only rdma_create_ep lets a program choose the type of QP. */
static struct rdma_cm_id *endpoint(const char *ip, int flags, enum ibv_qp_type type)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_qp_type = type, .ai_port_space = RDMA_PS_IB };
	struct rdma_addrinfo *found;
	struct rdma_cm_id *id;

	CHECK_OK(rdma_getaddrinfo(ip, type == IBV_QPT_UD ? "7472" : "7471", &hints, &found));
	CHECK_OK(rdma_create_ep(&id, found, NULL, NULL));
	rdma_freeaddrinfo(found);
	if (flags & RAI_PASSIVE)
		CHECK_OK(rdma_listen(id, 0));
	return id;
}

static void fill(uint8_t *buffer, int key)
{
	for (int i = 0; i < LEN; i++)
		buffer[i] = i % 251 + key;
}

static void check_filled(const uint8_t *buffer, int key)
{
	for (int i = 0; i < LEN; i++)
		CHECK_EQ(buffer[i], (uint8_t)(i % 251 + key));
}

static void check_mask(struct rdma_cm_id *id, enum ibv_qp_state state, int wanted)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	CHECK_OK(rdma_init_qp_attr(id, &attr, &mask));
	CHECK_EQ(mask, IBV_QP_STATE | wanted);
}

#define PATH (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)

static uint64_t completed(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	while (!ibv_poll_cq(cq, 1, &wc))
		sched_yield();
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	return wc.wr_id;
}

static void serve(const char *ip)
{
	struct rdma_cm_id *listening = endpoint(ip, RAI_PASSIVE, IBV_QPT_XRC_RECV), *id, *asking;
	struct rdma_cm_id *directory = endpoint(ip, RAI_PASSIVE, IBV_QPT_UD);
	struct ibv_srq *srqs[2];
	uint32_t numbers[2];

	SAY("listening");
	CHECK_OK(rdma_get_request(listening, &id));
	check_mask(id, IBV_QPS_RTR, PATH | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	check_mask(id, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT);
	struct ibv_pd *pd = id->pd;
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, buffers, sizeof(buffers),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
	struct ibv_qp_init_attr_ex wishes = { .qp_type = IBV_QPT_XRC_RECV };

	CHECK(cq && mr);
	CHECK_OK(rdma_create_qp_ex(id, &wishes));
	for (int i = 0; i < 2; i++) {
		struct ibv_srq_init_attr_ex attr = {
			.attr = { .max_wr = 1, .max_sge = 1 },
			.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
				     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
			.srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = wishes.xrcd, .cq = cq,
		};
		struct ibv_sge sge = { (uintptr_t)buffers[i], LEN, mr->lkey };
		struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &sge, .num_sge = 1 }, *bad;

		CHECK((srqs[i] = ibv_create_srq_ex(id->verbs, &attr)));
		CHECK_OK(ibv_get_srq_num(srqs[i], &numbers[i]));
		CHECK_OK(ibv_post_srq_recv(srqs[i], &wr, &bad));
	}
	const struct offer offer = { (uintptr_t)buffers[2], mr->rkey, numbers[0] };

	CHECK_OK(rdma_accept(id, &(struct rdma_conn_param){ .private_data = &offer,
		.private_data_len = sizeof(offer), .responder_resources = 1, .rnr_retry_count = 7 }));
	CHECK_OK(rdma_get_request(directory, &asking));
	CHECK_OK(rdma_accept(asking, &(struct rdma_conn_param){ .qp_num = numbers[1] }));

	/* The caller sends to the second SRQ first. */
	for (int i = 1; i >= 0; i--) {
		CHECK_EQ(completed(cq), i);
		check_filled(buffers[i], i);
	}
	EXPECT(id->channel, DISCONNECTED);
	check_filled(buffers[2], 1);
	rdma_destroy_ep(id);
}

static void post(struct rdma_cm_id *id, struct ibv_mr *mr, enum ibv_wr_opcode opcode, int buffer,
		 const struct offer *to)
{
	struct ibv_sge sge = { (uintptr_t)buffers[buffer], LEN, mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = opcode,
				  .send_flags = IBV_SEND_SIGNALED, .wr.rdma = { to->address, to->rkey },
				  .qp_type.xrc.remote_srqn = to->srqn }, *bad;

	CHECK_OK(ibv_post_send(id->qp, &wr, &bad));
	completed(id->send_cq);
}

static void call(const char *ip)
{
	struct rdma_cm_id *id = endpoint(ip, 0, IBV_QPT_XRC_SEND), *lookup = endpoint(ip, 0, IBV_QPT_UD);
	struct ibv_qp_init_attr wishes = { .qp_type = IBV_QPT_XRC_SEND, .cap = { 1, 0, 1, 0, 0 } };
	struct ibv_mr *mr = rdma_reg_msgs(id, buffers, sizeof(buffers));
	struct offer first, second;

	CHECK(mr);
	CHECK_OK(rdma_create_qp(id, NULL, &wishes));
	CHECK_OK(rdma_connect(id, NULL));
	memcpy(&first, id->event->param.conn.private_data, sizeof(first));
	check_mask(id, IBV_QPS_RTR, PATH);
	check_mask(id, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
	CHECK_OK(rdma_connect(lookup, NULL));
	second = first;
	second.srqn = lookup->event->param.ud.qp_num;

	fill(buffers[0], 0);
	fill(buffers[1], 1);
	post(id, mr, IBV_WR_SEND, 1, &second);
	post(id, mr, IBV_WR_SEND, 0, &first);
	post(id, mr, IBV_WR_RDMA_WRITE, 1, &first);
	post(id, mr, IBV_WR_RDMA_READ, 2, &second);
	check_filled(buffers[2], 1);
	CHECK_OK(rdma_disconnect(id));
}

static const struct scene scenes[] = {
	{ "serve", serve }, { "call", call },
};
PLAY(scenes)
