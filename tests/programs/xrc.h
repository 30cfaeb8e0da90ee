/* XRC objects on port 1. */
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "verbs.h"

enum { XRC_ACCESS = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC };

static inline struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int oflags)
{
	struct ibv_xrcd_init_attr attr = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, oflags };

	return ibv_open_xrcd(context, &attr);
}

static inline struct ibv_srq *create_xrc_srq(struct ibv_xrcd *xrcd, struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_srq_init_attr_ex attr = {
		.attr = { QUEUE_DEPTH, 1, 0 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
			     IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = pd,
		.xrcd = xrcd,
		.cq = cq,
	};

	return ibv_create_srq_ex(pd->context, &attr);
}

static inline uint32_t srq_number(struct ibv_srq *srq)
{
	uint32_t number;

	CHECK_OK(ibv_get_srq_num(srq, &number));
	return number;
}

static inline struct ibv_qp *to_init(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = XRC_ACCESS };

	CHECK(qp);
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static inline struct ibv_qp *create_receive_qp(struct ibv_xrcd *xrcd)
{
	struct ibv_qp_init_attr_ex init = { .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD,
					    .xrcd = xrcd };

	return ibv_create_qp_ex(xrcd->context, &init);
}

static inline struct ibv_qp *open_receive_qp(struct ibv_xrcd *xrcd, uint32_t number)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = number,
		.xrcd = xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};

	return ibv_open_qp(xrcd->context, &attr);
}

static inline struct ibv_qp *create_send_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq,
		.cap = { .max_send_wr = QUEUE_DEPTH, .max_send_sge = 1 },
		.qp_type = IBV_QPT_XRC_SEND,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ,
	};

	return ibv_create_qp_ex(pd->context, &init);
}

static inline struct ibv_qp_attr query(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, &init));
	return attr;
}

/* As most programs do, this gives both types of QP the attributes of RC. */
static inline void connect_xrc(struct ibv_qp *qp, struct address peer)
{
	connect_to(&(struct endpoint){ .qp = qp, .reads_at_once = 16, .first_psn = 0xffffe0 }, peer);
}

static inline struct address xrc_address(struct ibv_qp *qp)
{
	return address_of(&(struct endpoint){ .context = qp->context, .qp = qp });
}

/* Posts a request and gives its status. */
static inline enum ibv_wc_status outcome_of(struct ibv_qp *qp, uint32_t srqn, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	wr.qp_type.xrc.remote_srqn = srqn;
	CHECK_OK(ibv_post_send(qp, &wr, &bad));
	return next_completion(qp->send_cq).status;
}
