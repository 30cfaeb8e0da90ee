/* UD QPs on any port, which share the domain and the buffer of an endpoint. */
#pragma once

#include <arpa/inet.h>

#include "verbs.h"

enum { UD_QKEY = 0x1111, UD_MESSAGE = 8, UD_ROOM = 64 };

static inline union ibv_gid gid_of(const char *text)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, [11] = 0xff } };

	CHECK(inet_pton(AF_INET, text, gid.raw + 12) == 1 || inet_pton(AF_INET6, text, &gid) == 1);
	return gid;
}

/* The QP is left in RESET. */
static inline struct endpoint with_ud_qp(struct endpoint e)
{
	struct ibv_qp_init_attr init = {
		.send_cq = e.cq,
		.recv_cq = e.cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 },
		.qp_type = IBV_QPT_UD,
	};

	CHECK(e.qp = ibv_create_qp(e.pd, &init));
	return e;
}

static inline void start_ud_qp(struct endpoint *e, uint8_t port)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = port, .qkey = UD_QKEY };

	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* It waits until the port is active and has the source address. */
static inline struct ibv_ah *ah_between(struct endpoint *e, uint8_t port, union ibv_gid from,
					union ibv_gid to)
{
	struct ibv_ah_attr attr = { .grh = { .dgid = to, .hop_limit = 1 }, .is_global = 1, .port_num = port };
	long long end = now_ms() + MAX_WAIT_MS;
	union ibv_gid found;
	struct ibv_ah *ah;

	while (ibv_query_gid(e->context, port, attr.grh.sgid_index, &found) || memcmp(&found, &from, 16) ||
	       port_state(e->context, port) != IBV_PORT_ACTIVE) {
		CHECK(now_ms() < end);
		attr.grh.sgid_index = (attr.grh.sgid_index + 1) % 8;
		sched_yield();
	}
	CHECK(ah = ibv_create_ah(e->pd, &attr));
	return ah;
}

/* `mark` travels as immediate data. The request is not signalled. */
static inline void post_datagram(struct endpoint *e, struct ibv_ah *ah, uint32_t qpn, uint32_t mark)
{
	struct ibv_sge sge = { (uintptr_t)e->buffer, UD_MESSAGE, e->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND_WITH_IMM,
		.imm_data = mark,
		.wr.ud = { ah, qpn, UD_QKEY },
	};

	CHECK_OK(ibv_post_send(e->qp, &wr, &bad));
}

/* The next completion must be that of the datagram with this mark, on the endpoint's QP. */
static inline void expect_datagram(struct endpoint *e, uint32_t mark)
{
	struct ibv_wc wc = next_completion(e->cq);

	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.imm_data, mark);
	CHECK_EQ(wc.qp_num, e->qp->qp_num);
}
