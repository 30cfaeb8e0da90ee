/* Opening a device, and RC queue pairs, on the stock libibverbs. */
#pragma once

#include <infiniband/verbs.h>
#include <sched.h>
#include <stdint.h>
#include <time.h>

#include "check.h"

enum {
	QUEUE_DEPTH = 64,
	/* As the harness's deadline, but sooner, so that the program reports the place. */
	MAX_WAIT_MS = 30000,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
};

/* Opens the device of that name or, for NULL, the first of uhca's: the kernel may list others. */
static inline struct ibv_context *open_device(const char *name)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	CHECK(list);
	for (struct ibv_device **device = list; *device; device++) {
		const char *found = ibv_get_device_name(*device);

		if (name ? strcmp(found, name) : strncmp(found, "uhca", 4))
			continue;
		struct ibv_context *context = ibv_open_device(*device);
		CHECK(context);
		ibv_free_device_list(list);
		return context;
	}
	FAIL("no device %s", name ? name : "of uhca");
}

static inline enum ibv_port_state port_state(struct ibv_context *context, uint8_t port)
{
	struct ibv_port_attr attr;

	CHECK_OK(ibv_query_port(context, port, &attr));
	return attr.state;
}

/* An RC QP on port 1, with a domain, a CQ and a registered buffer of its own. */
struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buffer;
	/* These may be set before it connects; 0 is the default. */
	uint8_t gid_index, ack_timeout, reads_at_once;
	uint32_t first_psn;
};

/* What a peer must know to connect to an endpoint. */
struct address {
	union ibv_gid gid;
	uint32_t qpn;
	/* 0 on Ethernet. A peer that has one is addressed by it alone. */
	uint16_t lid;
};

/* `channel` may be NULL. The QP is left in INIT. */
static inline struct endpoint create_endpoint(struct ibv_context *context, size_t size,
					      struct ibv_comp_channel *channel)
{
	struct endpoint e = { .context = context };

	CHECK(e.buffer = calloc(1, size));
	CHECK(e.pd = ibv_alloc_pd(context));
	CHECK(e.mr = ibv_reg_mr(e.pd, e.buffer, size, ALL_ACCESS));
	CHECK(e.cq = ibv_create_cq(context, 2 * QUEUE_DEPTH, NULL, channel, 0));

	struct ibv_qp_init_attr init = {
		.send_cq = e.cq,
		.recv_cq = e.cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
	};
	CHECK(e.qp = ibv_create_qp(e.pd, &init));

	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ALL_ACCESS,
	};
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
						    IBV_QP_ACCESS_FLAGS));
	return e;
}

static inline void destroy_endpoint(struct endpoint *e)
{
	CHECK_OK(ibv_destroy_qp(e->qp));
	CHECK_OK(ibv_destroy_cq(e->cq));
	CHECK_OK(ibv_dereg_mr(e->mr));
	CHECK_OK(ibv_dealloc_pd(e->pd));
	free(e->buffer);
}

static inline struct address address_of(struct endpoint *e)
{
	struct address address = { .qpn = e->qp->qp_num };
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(e->context, 1, &port));
	address.lid = port.lid;
	CHECK_OK(ibv_query_gid(e->context, 1, e->gid_index, &address.gid));
	return address;
}

/* Takes the QP to RTS. A send is tried 8 times, 67 ms apart, and waits for a receive for ever. */
static inline int try_connect_to(struct endpoint *e, struct address peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qpn,
		.rq_psn = e->first_psn,
		.sq_psn = e->first_psn,
		.max_dest_rd_atomic = e->reads_at_once ? e->reads_at_once : 1,
		.min_rnr_timer = 12,
		.ah_attr = { .dlid = peer.lid, .grh = { .dgid = peer.gid, .hop_limit = 1 }, .port_num = 1 },
		.timeout = e->ack_timeout ? e->ack_timeout : 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.max_rd_atomic = e->reads_at_once ? e->reads_at_once : 1,
	};

	attr.ah_attr.is_global = !peer.lid;
	attr.ah_attr.grh.sgid_index = e->gid_index;
	int error = ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
		IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	attr.qp_state = IBV_QPS_RTS;
	return error ?: ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

static inline void connect_to(struct endpoint *e, struct address peer)
{
	CHECK_OK(try_connect_to(e, peer));
}

/* Connects two endpoints of this process. */
static inline void connect_pair(struct endpoint *a, struct endpoint *b)
{
	connect_to(a, address_of(b));
	connect_to(b, address_of(a));
}

/* Connects to another process that does the same: the test hands each the other's line. */
static inline void connect_through_test(struct endpoint *e)
{
	struct address address = address_of(e);
	unsigned long long prefix = address.gid.global.subnet_prefix;
	unsigned long long id = address.gid.global.interface_id;
	const char *line;

	SAY("address %llx %llx %x %x", prefix, id, address.qpn, address.lid);
	CHECK(line = next_line());
	CHECK_EQ(sscanf(line, "address %llx %llx %x %hx", &prefix, &id, &address.qpn, &address.lid), 4);
	address.gid.global.subnet_prefix = prefix;
	address.gid.global.interface_id = id;
	connect_to(e, address);
}

static inline void post_recv(struct endpoint *e, uint64_t id, size_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)e->buffer + offset, length, e->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK_OK(ibv_post_recv(e->qp, &wr, &bad));
}

static inline void post_send(struct endpoint *e, uint64_t id, size_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)e->buffer + offset, length, e->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = id,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};

	CHECK_OK(ibv_post_send(e->qp, &wr, &bad));
}

static inline long long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Polls for the next completion, whatever its status. */
static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
	long long end = now_ms() + MAX_WAIT_MS;
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc))) {
		CHECK(now_ms() < end);
		sched_yield();
	}
	CHECK_EQ(count, 1);
	return wc;
}

/* The next completion must be of this request, with this status. */
#define CHECK_COMPLETION(cq, id, wanted)             \
	do {                                         \
		struct ibv_wc wc_ = next_completion(cq); \
		CHECK_EQ(wc_.status, wanted);        \
		CHECK_EQ(wc_.wr_id, id);             \
	} while (0)
