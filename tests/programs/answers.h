/* What the programs share whose lines must be the same on uhca and on Soft-RoCE. */
#pragma once

#include <arpa/inet.h>

#include "operations.h"

/* An address of the link that no host has. */
#define NOBODY "192.0.2.77"

#define ANSWER(answer, format, ...) SAY(format ": %s", ##__VA_ARGS__, answer)
/* For calls that return 0, an error number, or -1 and errno. */
#define STATUS(call, ...) ANSWER((errno = 0, status_name(call)), __VA_ARGS__)
/* For calls that make an object, which `destroy` then ends. */
#define MADE(call, destroy, ...)                                          \
	do {                                                              \
		errno = 0;                                                \
		typeof(call) made_ = (call);                              \
		ANSWER(made_ ? "ok" : error_name(errno), __VA_ARGS__);    \
		if (made_)                                                \
			CHECK_OK(destroy(made_));                         \
	} while (0)

static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_ah_attr to_self;

static inline const char *error_name(int number)
{
	return strerrorname_np(number) ?: "no error number";
}

static inline const char *status_name(int status)
{
	return !status ? "ok" : error_name(status == -1 ? errno : abs(status));
}

static inline struct ibv_ah_attr toward(const char *ip)
{
	struct ibv_ah_attr attr = to_self;

	attr.grh.dgid = (union ibv_gid){ .raw = { [10] = 0xff, 0xff } };
	CHECK_EQ(inet_pton(AF_INET, ip, attr.grh.dgid.raw + 12), 1);
	return attr;
}

/* Opens the device, whose port has the IPv4 address `own`. */
static inline void open_at(const char *device, const char *own)
{
	union ibv_gid gid;

	context = open_device(device);
	CHECK_OK(ibv_query_device(context, &limits));
	to_self = (struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	to_self = toward(own);
	for (;; to_self.grh.sgid_index++) {
		CHECK_OK(ibv_query_gid(context, 1, to_self.grh.sgid_index, &gid));
		if (!memcmp(&gid, &to_self.grh.dgid, sizeof(gid)))
			return;
	}
}

/* Valid values for every attribute. */
static inline struct ibv_qp_attr attributes(enum ibv_qp_state state, uint32_t peer)
{
	return (struct ibv_qp_attr){
		.qp_state = state,
		.path_mtu = IBV_MTU_1024,
		.qkey = QKEY,
		.dest_qp_num = peer,
		.qp_access_flags = EVERY_RIGHT,
		.ah_attr = to_self,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 1,
		.port_num = 1,
		.timeout = 16,
		.retry_cnt = 7,
	};
}

/* The attributes that the usual way into a state needs. */
static inline int needed(enum ibv_qp_type type, enum ibv_qp_state state)
{
	const int rc = type == IBV_QPT_RC, ud = type == IBV_QPT_UD;

	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	case IBV_QPS_RTR:
		return IBV_QP_STATE | (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
		       (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	case IBV_QPS_RTS:
		return IBV_QP_STATE | IBV_QP_SQ_PSN |
		       (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
	default:
		return IBV_QP_STATE;
	}
}

static inline struct ibv_qp_init_attr plain_qp(enum ibv_qp_type type, struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = { 8, 8, 2, 2, 64 }, .qp_type = type };
}

static inline enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	return attr.qp_state;
}
