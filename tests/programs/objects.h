/* What the programs that test objects and their events share. */
#pragma once

#include <poll.h>
#include <stdbool.h>

#include "verbs.h"

enum { SIZE = 4096, LENGTH = 8, QKEY = 0x11 };

/* For the verbs that return an object. */
#define CHECK_REFUSED(call, error)      \
	do {                            \
		errno = 0;              \
		CHECK(!(call));         \
		CHECK_EQ(errno, error); \
	} while (0)

struct named_case {
	const char *name;
	void (*run)(void);
};
#define CASE(name) { #name, name }

static struct ibv_context *context;
/* Every case starts with these two, in INIT. */
static struct endpoint a, b;

/* Runs the case that the argument names. The list ends with an empty one. */
static inline int run_named(int argc, char **argv, const struct named_case *cases)
{
	CHECK_EQ(argc, 2);
	for (; cases->name; cases++) {
		if (strcmp(cases->name, argv[1]))
			continue;
		context = open_device(NULL);
		a = create_endpoint(context, SIZE, NULL);
		b = create_endpoint(context, SIZE, NULL);
		cases->run();
		return 0;
	}
	FAIL("no case %s", argv[1]);
}

static inline void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY,
				    .qp_access_flags = ALL_ACCESS };
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			(qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	CHECK_OK(ibv_modify_qp(qp, &attr, mask));
}

static inline enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

/* Gives the endpoint a new QP in INIT. What `init` leaves out is as in create_endpoint. */
static inline void replace_qp(struct endpoint *e, struct ibv_qp_init_attr_ex init)
{
	CHECK_OK(ibv_destroy_qp(e->qp));
	init.send_cq = init.recv_cq = e->cq;
	init.pd = e->pd;
	init.comp_mask |= IBV_QP_INIT_ATTR_PD;
	init.qp_type = init.qp_type ?: IBV_QPT_RC;
	if (!init.cap.max_send_wr)
		init.cap = (struct ibv_qp_cap){ QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 };
	CHECK(e->qp = ibv_create_qp_ex(context, &init));
	move_to(e->qp, IBV_QPS_INIT);
}
#define REPLACE_QP(e, ...) replace_qp(e, (struct ibv_qp_init_attr_ex){ __VA_ARGS__ })

static inline void replace_cq(struct endpoint *e, struct ibv_cq *cq)
{
	CHECK(e->cq = cq);
	REPLACE_QP(e, .srq = NULL);
}

/* Takes an RC QP to RTR, where it serves so many reads at once. */
static inline void ready_to_receive(struct endpoint *e, struct address peer, uint8_t reads)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qpn,
		.max_dest_rd_atomic = reads,
		.ah_attr = { .is_global = 1, .grh = { .dgid = peer.gid, .hop_limit = 1 }, .port_num = 1 },
	};

	CHECK_OK(ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
		IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
}

/* Takes a UD QP from INIT to RTS. */
static inline void start_datagrams(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS };

	move_to(qp, IBV_QPS_RTR);
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* Posts a signalled request for the first LENGTH bytes of the buffer. */
static inline void post(struct endpoint *e, struct ibv_send_wr wr)
{
	struct ibv_sge sge = { (uintptr_t)e->buffer, LENGTH, e->mr->lkey };
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = 1;
	wr.send_flags |= IBV_SEND_SIGNALED;
	CHECK_OK(ibv_post_send(e->qp, &wr, &bad));
}
#define POST(e, ...) post(e, (struct ibv_send_wr){ __VA_ARGS__ })

/* Sends from `a` to a receive that is already posted, and leaves the receiver's completion. */
static inline void deliver(uint64_t id)
{
	post_send(&a, id, 0, LENGTH);
	CHECK_COMPLETION(a.cq, id, IBV_WC_SUCCESS);
}

/* A message must get from `a` to `b`, and be the next completion of both. */
static inline void exchange(uint64_t id)
{
	memset(a.buffer, id, LENGTH);
	post_recv(&b, id, 0, LENGTH);
	deliver(id);
	CHECK_COMPLETION(b.cq, id, IBV_WC_SUCCESS);
	CHECK(!memcmp(a.buffer, b.buffer, LENGTH));
}

static inline struct ibv_srq *create_srq(struct ibv_pd *pd, uint32_t requests)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = requests, .max_sge = 1 } };
	struct ibv_srq *srq = ibv_create_srq(pd, &init);

	CHECK(srq);
	return srq;
}

/* Posts a receive into `b`'s buffer. */
static inline int post_shared(struct ibv_srq *srq, uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)b.buffer, LENGTH, b.mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	return ibv_post_srq_recv(srq, &wr, &bad);
}

static inline bool readable(int fd, int wait_ms)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, wait_ms) == 1;
}

static inline bool is_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	return ibv_poll_cq(cq, 1, &wc) == 0;
}
