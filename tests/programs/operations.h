/* What the programs of tests/e2e/verbs/operations.rs share: cases, a second process and requests. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "verbs.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define GIB (1ULL << 30)
#define PAGE ((size_t)getpagesize())

enum {
	EVERY_RIGHT = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC,
	MAX_SGES = 32,
	MAX_INLINE = 512,
	BUFFER = 1 << 18,
	QKEY = 0x1234,
};

struct named_case {
	const char *name;
	void (*run)(void);
};

#define CASE(function) { #function, function }

/* Defines main(), which runs the case that its argument names. */
#define CASES(...)                                                 \
	int main(int argc, char **argv)                            \
	{                                                          \
		const struct named_case cases[] = { __VA_ARGS__ }; \
		CHECK_EQ(argc, 2);                                 \
		for (size_t i = 0; i < COUNT(cases); i++)          \
			if (!strcmp(cases[i].name, argv[1]))       \
				return cases[i].run(), 0;          \
		FAIL("no case %s", argv[1]);                       \
	}

static inline void *map(size_t size, int protection, int flags)
{
	void *memory = mmap(NULL, size, protection, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline void *map_private(size_t size)
{
	return map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE);
}

static inline void fill(uint8_t *bytes, size_t size, uint32_t seed)
{
	for (size_t i = 0; i < size; i++)
		bytes[i] = (seed = seed * 1664525 + 1013904223) >> 24;
}

static inline int is_filled(const uint8_t *bytes, size_t size, uint32_t seed)
{
	for (size_t i = 0; i < size; i++)
		if (bytes[i] != (seed = seed * 1664525 + 1013904223) >> 24)
			return 0;
	return 1;
}

static inline struct ibv_mr *region(struct ibv_pd *pd, void *memory, size_t size, unsigned access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, access);

	CHECK(mr);
	return mr;
}

/* `base` with a new RC or UD QP in INIT, which takes every operation. A NULL `cq` is a new one. */
static inline struct endpoint with_qp(struct endpoint base, enum ibv_qp_type type, struct ibv_cq *cq)
{
	const int rc = type == IBV_QPT_RC;

	CHECK(base.cq = cq ? cq : ibv_create_cq(base.context, 1024, NULL, NULL, 0));
	struct ibv_qp_init_attr_ex init = {
		.send_cq = base.cq,
		.recv_cq = base.cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, MAX_SGES, MAX_SGES, MAX_INLINE },
		.qp_type = type,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (rc ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = base.pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
				  IBV_QP_EX_WITH_ATOMIC_WRITE,
	};
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = EVERY_RIGHT,
		.qkey = QKEY,
	};
	CHECK(base.qp = ibv_create_qp_ex(base.context, &init));
	CHECK_OK(ibv_modify_qp(base.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
						       (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)));
	return base;
}

static inline struct endpoint ready_for_datagrams(struct endpoint base)
{
	struct endpoint e = with_qp(base, IBV_QPT_UD, NULL);

	CHECK_OK(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE));
	CHECK_OK(ibv_modify_qp(e.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS },
			       IBV_QP_STATE | IBV_QP_SQ_PSN));
	return e;
}

/* A context, a domain and a registered buffer, with no QP yet. */
static inline struct endpoint open_side(void)
{
	struct endpoint e = { .context = open_device(NULL), .buffer = map_private(BUFFER) };

	CHECK(e.pd = ibv_alloc_pd(e.context));
	e.mr = region(e.pd, e.buffer, BUFFER, EVERY_RIGHT);
	return e;
}

/* Gives both sides a new QP and CQ, and connects them. */
static inline void reconnect(struct endpoint *a, struct endpoint *b)
{
	*a = with_qp(*a, IBV_QPT_RC, NULL);
	*b = with_qp(*b, IBV_QPT_RC, NULL);
	connect_pair(a, b);
}

static inline void open_pair(struct endpoint *a, struct endpoint *b)
{
	*a = open_side();
	*b = open_side();
	reconnect(a, b);
}

/* The other process. Its pid is 0 in the child. */
struct partner {
	pid_t pid;
	int socket;
};

/* Call this before any verb. */
static inline struct partner fork_partner(void)
{
	int ends[2];

	CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	pid_t pid = fork();
	CHECK(pid >= 0);
	if (!pid)
		CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	close(ends[!pid]);
	return (struct partner){ pid, ends[!!pid] };
}

/* Replaces the bytes with those that the partner passes to the same call. */
static inline void trade(struct partner partner, void *bytes, size_t size)
{
	CHECK_EQ(write(partner.socket, bytes, size), size);
	CHECK_EQ(read(partner.socket, bytes, size), size);
}

/* Blocks, outside libibverbs, until the partner has come as far. */
static inline void meet(struct partner partner)
{
	trade(partner, &(char){ 0 }, 1);
}

static inline void stop_partner(struct partner partner)
{
	int status;

	CHECK_OK(kill(partner.pid, SIGSTOP));
	CHECK_EQ(waitpid(partner.pid, &status, WUNTRACED), partner.pid);
	CHECK(WIFSTOPPED(status));
}

/* Ends the child, which must have passed its own checks. */
static inline void part(struct partner partner)
{
	int status;

	meet(partner);
	if (!partner.pid)
		exit(0);
	CHECK_EQ(waitpid(partner.pid, &status, 0), partner.pid);
	CHECK_EQ(status, 0);
}

static inline struct endpoint connect_partner(struct partner partner, struct endpoint base)
{
	struct endpoint e = with_qp(base, IBV_QPT_RC, NULL);
	struct address address = address_of(&e);

	trade(partner, &address, sizeof(address));
	connect_to(&e, address);
	meet(partner);
	return e;
}

struct remote {
	uint64_t address;
	uint32_t key;
};

static inline struct remote remote_at(struct ibv_mr *mr, size_t offset)
{
	return (struct remote){ (uintptr_t)mr->addr + offset, mr->rkey };
}

static inline struct ibv_sge entry(struct ibv_mr *mr, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

/* A signalled request. Fetch-and-add adds 1. */
static inline struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *sge,
					 struct remote remote)
{
	struct ibv_send_wr wr = {
		.wr_id = 0x77,
		.sg_list = sge,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
	};

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		wr.wr.atomic.remote_addr = remote.address;
		wr.wr.atomic.rkey = remote.key;
		wr.wr.atomic.compare_add = 1;
	} else {
		wr.wr.rdma.remote_addr = remote.address;
		wr.wr.rdma.rkey = remote.key;
	}
	return wr;
}

static inline void post(struct endpoint *e, struct ibv_send_wr *wr)
{
	struct ibv_send_wr *bad;

	CHECK_OK(ibv_post_send(e->qp, wr, &bad));
}

static inline void post_scatter(struct endpoint *e, struct ibv_sge *sges, int count)
{
	struct ibv_recv_wr wr = { .sg_list = sges, .num_sge = count }, *bad;

	CHECK_OK(ibv_post_recv(e->qp, &wr, &bad));
}

/* Posts a request and returns the status of its completion. */
static inline enum ibv_wc_status complete(struct endpoint *e, struct ibv_send_wr wr)
{
	post(e, &wr);
	struct ibv_wc wc = next_completion(e->cq);
	CHECK_EQ(wc.wr_id, wr.wr_id);
	return wc.status;
}

static inline enum ibv_wc_status perform(struct endpoint *e, enum ibv_wr_opcode opcode,
					 struct ibv_sge sge, struct remote remote)
{
	return complete(e, request(opcode, &sge, remote));
}

/* The next completion, which must be a successful receive of that length. */
static inline struct ibv_wc received(struct endpoint *e, uint32_t length)
{
	struct ibv_wc wc = next_completion(e->cq);

	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.opcode, IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, length);
	return wc;
}
