/*
 * One end of a connection with checked traffic in both directions. A key gives each direction's
 * requests and their bytes, so each end knows what must arrive, and in which order.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>

#include "verbs.h"

enum { WINDOW = 8, RECEIVES = 4, LARGEST = 200000, SLACK = 64, GUARD = 0xa5 };

/* A send and a write with immediate are notices: they complete at the peer too. */
enum kind { SEND, WRITE_IMM, WRITE, READ, ADD, SWAP, READ_BACK };

struct request {
	enum kind kind;
	uint32_t size, offset;
	/* Chooses its bytes. */
	uint64_t pattern;
};

typedef uint8_t slot[LARGEST + 2 * SLACK];

struct memory {
	uint64_t counter;
	slot local[WINDOW], inbox[RECEIVES], scratch[WINDOW];
	/* A write may land before it finds a receive, so there are more of these than receives. */
	slot landing[2 * RECEIVES];
};

struct count {
	unsigned long long requests, notices, atomics;
};

struct lane {
	struct endpoint e;
	/* The region names `e.buffer`, which is `memory` until that has been moved. */
	struct memory *memory;
	/* A second region, which holds what the peer reads. */
	struct ibv_mr *source;
	bool is_unmapped;
	uint64_t key, peer_key;
	unsigned long long peer_memory, peer_source;
	uint32_t peer_rkey, peer_source_rkey;
	bool is_posting, is_broken, has_timed_out;
	struct count posted, succeeded;
	/* Completions of any status, and how far the peer's requests have been followed. */
	unsigned long long completed, receives_posted, receives_completed, peer_requests;
	unsigned long long received, bytes;
};

/* The wr_id of a receive has this bit. */
#define RECEIVE (1ULL << 63)

static inline uint64_t mix(uint64_t x)
{
	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

/* The bytes `from` to `from + size` of a pattern. They are good until the next call. */
static inline const uint8_t *bytes_of(uint64_t pattern, uint32_t from, uint32_t size)
{
	static uint64_t words[sizeof(slot) / 8 + 1];

	for (uint32_t i = 0; i <= (from + size) / 8; i++)
		words[i] = mix(pattern + i);
	return (uint8_t *)words + from;
}

static inline struct request request_of(uint64_t key, uint64_t number)
{
	/* The edges of a ring slot, a packet, a burst, a loan and a grant. */
	static const uint32_t edges[] = { 1, 32, 64, 1024, 2048, 32768, 65536, 131072 };
	uint64_t draw = mix(key + number), size = draw >> 32;
	struct request r = { .kind = draw % READ_BACK, .offset = (draw >> 8) % SLACK, .pattern = draw };

	if (number % 2 && request_of(key, number - 1).kind == WRITE) {
		r = request_of(key, number - 1);
		r.kind = READ_BACK;
		return r;
	}
	if (number % 2 && r.kind == WRITE)
		r.kind = SEND;
	if (r.kind == ADD || r.kind == SWAP)
		r.size = 8;
	else if ((draw >> 16) % 4 == 0)
		r.size = edges[size % 8] - 1 + size / 8 % 3;
	else
		r.size = size % (LARGEST >> (draw >> 20) % 14);
	return r;
}

static inline bool is_notice(enum kind kind)
{
	return kind == SEND || kind == WRITE_IMM;
}

static inline void add_to(struct count *count, enum kind kind)
{
	count->requests++;
	count->notices += is_notice(kind);
	count->atomics += kind == ADD || kind == SWAP;
}

/* Compares, checks that nothing lies beyond, and leaves guard bytes for the next use. */
static inline void check_bytes(struct lane *l, uint8_t *found, const uint8_t *wanted,
			       struct request r)
{
	if (memcmp(found, wanted, r.size)) {
		uint32_t at = 0;

		while (found[at] == wanted[at])
			at++;
		FAIL("wrong byte: QP %u, kind %d, byte %u of %u is %#x, not %#x", l->e.qp->qp_num,
		     r.kind, at, r.size, found[at], wanted[at]);
	}
	for (int i = 0; i < SLACK; i++)
		CHECK_EQ(found[r.size + i], GUARD);
	memset(found, GUARD, r.size);
}

static inline void replenish(struct lane *l)
{
	uint64_t number = l->receives_posted++;

	post_recv(&l->e, RECEIVE | number, offsetof(struct memory, inbox[number % RECEIVES]), LARGEST);
}

static inline void post_next(struct lane *l)
{
	static const enum ibv_wr_opcode opcodes[] = {
		[SEND] = IBV_WR_SEND,	     [WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
		[WRITE] = IBV_WR_RDMA_WRITE, [ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
		[READ] = IBV_WR_RDMA_READ,   [SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
		[READ_BACK] = IBV_WR_RDMA_READ,
	};
	uint64_t number = l->posted.requests, atomics = l->posted.atomics;
	struct request r = request_of(l->key, number);
	uint8_t *local = l->memory->local[number % WINDOW];
	struct ibv_sge sge = { (uintptr_t)l->e.buffer + (local - (uint8_t *)l->memory), r.size,
			       l->e.mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = number,
		.sg_list = &sge,
		.num_sge = r.size > 0,
		.opcode = opcodes[r.kind],
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = number,
		.wr.rdma = { l->peer_memory + r.offset, l->peer_rkey },
	};

	if (is_notice(r.kind) || r.kind == WRITE)
		memcpy(local, bytes_of(r.pattern, 0, r.size), r.size);
	if (r.kind == WRITE_IMM)
		wr.wr.rdma.remote_addr +=
			offsetof(struct memory, landing[l->posted.notices % (2 * RECEIVES)]);
	if (r.kind == WRITE || r.kind == READ_BACK)
		wr.wr.rdma.remote_addr += offsetof(struct memory, scratch[number / 2 % WINDOW]);
	if (r.kind == READ) {
		wr.wr.rdma.remote_addr = l->peer_source + r.offset;
		wr.wr.rdma.rkey = l->peer_source_rkey;
	}
	if (r.kind == ADD || r.kind == SWAP) {
		wr.wr.atomic.remote_addr = l->peer_memory + offsetof(struct memory, counter);
		wr.wr.atomic.compare_add = r.kind == ADD ? 1 : atomics;
		wr.wr.atomic.swap = atomics + 1;
		wr.wr.atomic.rkey = l->peer_rkey;
	}
	CHECK_OK(ibv_post_send(l->e.qp, &wr, &bad));
	add_to(&l->posted, r.kind);
}

static inline void fill_window(struct lane *l)
{
	while (l->is_posting && !l->is_broken && l->posted.requests - l->completed < WINDOW)
		post_next(l);
}

static inline void check_request(struct lane *l, const struct ibv_wc *wc)
{
	static const enum ibv_wc_opcode opcodes[] = {
		[SEND] = IBV_WC_SEND,	   [WRITE_IMM] = IBV_WC_RDMA_WRITE, [WRITE] = IBV_WC_RDMA_WRITE,
		[READ] = IBV_WC_RDMA_READ, [READ_BACK] = IBV_WC_RDMA_READ,  [ADD] = IBV_WC_FETCH_ADD,
		[SWAP] = IBV_WC_COMP_SWAP,
	};
	struct request r = request_of(l->key, wc->wr_id);
	uint8_t *local = l->memory->local[wc->wr_id % WINDOW];

	/* No request succeeds behind one that failed. */
	CHECK_EQ(wc->wr_id, l->succeeded.requests);
	CHECK_EQ(wc->opcode, opcodes[r.kind]);
	if (r.kind == ADD || r.kind == SWAP)
		check_bytes(l, local, (uint8_t *)&l->succeeded.atomics, r);
	else if (r.kind == READ)
		check_bytes(l, local, bytes_of(l->peer_key, r.offset, r.size), r);
	else
		check_bytes(l, local, bytes_of(r.pattern, 0, r.size), r);
	add_to(&l->succeeded, r.kind);
	l->bytes += r.size;
}

static inline void check_notice(struct lane *l, const struct ibv_wc *wc)
{
	uint8_t *found = l->memory->inbox[l->received % RECEIVES];
	struct request r;

	CHECK_EQ(wc->wr_id & ~RECEIVE, l->received);
	do
		r = request_of(l->peer_key, l->peer_requests++);
	while (!is_notice(r.kind));
	CHECK_EQ(wc->opcode, r.kind == SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	CHECK_EQ(wc->byte_len, r.size);
	if (r.kind == WRITE_IMM) {
		CHECK_EQ(wc->imm_data, (uint32_t)(l->peer_requests - 1));
		found = l->memory->landing[l->received % (2 * RECEIVES)] + r.offset;
	}
	check_bytes(l, found, bytes_of(r.pattern, 0, r.size), r);
	l->received++;
	if (!l->is_broken)
		replenish(l);
}

/* Each queue completes every request once and in order. The only cause of failure is silence. */
static inline void complete(struct lane *l, const struct ibv_wc *wc)
{
	bool is_receive = wc->wr_id & RECEIVE;

	if (is_receive) {
		CHECK(l->receives_completed < l->receives_posted);
		CHECK_EQ(wc->wr_id & ~RECEIVE, l->receives_completed++);
	} else {
		CHECK(l->completed < l->posted.requests);
		CHECK_EQ(wc->wr_id, l->completed++);
	}
	if (wc->status == IBV_WC_SUCCESS)
		(is_receive ? check_notice : check_request)(l, wc);
	else if (wc->status == IBV_WC_RETRY_EXC_ERR && !is_receive && !l->has_timed_out)
		l->is_broken = l->has_timed_out = true;
	else if (wc->status != IBV_WC_WR_FLUSH_ERR || !l->is_broken)
		FAIL("QP %u, request %#lx: %s", wc->qp_num, wc->wr_id, ibv_wc_status_str(wc->status));
}

static inline void *map_at(void *address, size_t size, int protection)
{
	void *memory = mmap(address, size, protection,
			    MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline void open_lane(struct lane *l, struct ibv_pd *pd, struct ibv_cq *cq, uint64_t key)
{
	const int access = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_qp_init_attr init = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { WINDOW, RECEIVES, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access };
	struct memory *memory = map_at(NULL, sizeof(*memory), PROT_READ | PROT_WRITE);
	uint8_t *source = map_at(NULL, sizeof(slot), PROT_READ | PROT_WRITE);

	memset(memory, GUARD, sizeof(*memory));
	memory->counter = 0;
	memcpy(source, bytes_of(key, 0, sizeof(slot)), sizeof(slot));
	*l = (struct lane){ .e = { .context = pd->context, .buffer = (uint8_t *)memory },
			    .memory = memory,
			    .key = key };
	CHECK(l->e.mr = ibv_reg_mr(pd, memory, sizeof(*memory), access));
	CHECK(l->source = ibv_reg_mr(pd, source, sizeof(slot), access));
	CHECK(l->e.qp = ibv_create_qp(pd, &init));
	CHECK_OK(ibv_modify_qp(l->e.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
						       IBV_QP_ACCESS_FLAGS));
	for (int i = 0; i < RECEIVES; i++)
		replenish(l);
}

/* The regions keep their pages, and any access to what is now at their addresses faults. */
static inline void unmap_lane(struct lane *l)
{
	const size_t size = sizeof(*l->memory);

	if (l->is_unmapped)
		return;
	l->is_unmapped = true;
	map_at(l->source->addr, sizeof(slot), PROT_NONE);
	l->memory = mremap(l->memory, size, size, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
			   map_at(NULL, size, PROT_NONE));
	CHECK(l->memory != MAP_FAILED);
	map_at(l->e.buffer, size, PROT_NONE);
}

/* A late access to the memory faults. */
static inline void close_lane(struct lane *l)
{
	CHECK_OK(ibv_destroy_qp(l->e.qp));
	CHECK_OK(munmap(l->source->addr, sizeof(slot)));
	CHECK_OK(ibv_dereg_mr(l->source));
	CHECK_OK(ibv_dereg_mr(l->e.mr));
	if (l->is_unmapped)
		CHECK_OK(munmap(l->e.buffer, sizeof(*l->memory)));
	CHECK_OK(munmap(l->memory, sizeof(*l->memory)));
	*l = (struct lane){ 0 };
}
