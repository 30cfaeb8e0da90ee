/*
 * interop DEVICE GID_INDEX request|respond: one end of an RC connection, on any RoCE device. Both
 * ends check every byte and value. The test hands each end the other's lines, up to "done".
 */
#include <arpa/inet.h>

#include "verbs.h"

/* The buffer holds the word for atomics, then data at an odd address. */
enum { DATA = 13, SIZE = 128 << 10, GUARD = 0xa5, IMMEDIATE = 0x01020304 };

/* Every amount of padding, either side of a packet's end, and more than one batch of packets. */
static const uint32_t lengths[] = { 0, 1, 1022, 1024, 1025, 2048, 3503, 100001 };

/* No two bytes are alike, so that a wrong byte order shows. The sum carries into the upper half. */
static const uint64_t FIRST = 0x01020304f5060708, ADDEND = 0x1020304050607080,
		      SWAPPED = 0xf1e2d3c4b5a69788;

static struct endpoint e;
static unsigned long long remote_buffer;
static uint32_t rkey;

static uint8_t pattern(uint32_t seed, uint32_t offset)
{
	return (offset + seed * 7919) * 2654435761u >> 24;
}

static void clear(void)
{
	memset(e.buffer, GUARD, SIZE);
}

static void fill(uint32_t seed, uint32_t length)
{
	for (uint32_t i = 0; i < length; i++)
		e.buffer[DATA + i] = pattern(seed, i);
}

static void verify(uint32_t seed, uint32_t length)
{
	for (uint32_t i = 0; i < SIZE; i++)
		if (e.buffer[i] != (i - DATA < length ? pattern(seed, i - DATA) : GUARD))
			FAIL("byte %d of %u is wrong (seed %u)", (int)i - DATA, length, seed);
}

static void complete(struct ibv_send_wr wr, size_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)e.buffer + offset, length, e.mr->lkey };
	struct ibv_send_wr *bad;

	wr.wr_id = wr.opcode;
	wr.sg_list = &sge;
	wr.num_sge = length > 0;
	wr.send_flags = IBV_SEND_SIGNALED;
	CHECK_OK(ibv_post_send(e.qp, &wr, &bad));
	CHECK_COMPLETION(e.cq, wr.opcode, IBV_WC_SUCCESS);
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t length)
{
	complete((struct ibv_send_wr){ .opcode = opcode,
				       .imm_data = htonl(IMMEDIATE),
				       .wr.rdma = { remote_buffer + DATA, rkey } },
		 DATA, length);
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	clear();
	complete((struct ibv_send_wr){ .opcode = opcode,
				       .wr.atomic = { remote_buffer, compare_add, swap, rkey } },
		 0, 8);
	return *(uint64_t *)e.buffer;
}

/* Waits for the other end to get as far. It uses no RDMA, so no receive is ever posted late. */
static void meet(void)
{
	pause_at("meet");
}

static void check_arrival(enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_wc wc = next_completion(e.cq);

	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_EQ(wc.opcode,
		 opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, length);
	CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), opcode != IBV_WR_SEND);
	if (opcode != IBV_WR_SEND)
		CHECK_EQ(ntohl(wc.imm_data), IMMEDIATE);
}

static void request(enum ibv_wr_opcode opcode, uint32_t seed, uint32_t length)
{
	clear();
	if (opcode != IBV_WR_RDMA_READ)
		fill(seed, length);
	meet();
	transfer(opcode, length);
	verify(seed, length);
	meet();
}

static void respond(enum ibv_wr_opcode opcode, uint32_t seed, uint32_t length)
{
	int receives = opcode != IBV_WR_RDMA_READ && opcode != IBV_WR_RDMA_WRITE;

	clear();
	if (opcode == IBV_WR_RDMA_READ)
		fill(seed, length);
	if (receives)
		post_recv(&e, 0, DATA, SIZE - DATA);
	meet();
	meet();
	if (receives)
		check_arrival(opcode, length);
	verify(seed, length);
}

static void request_atomics(void)
{
	meet();
	CHECK_EQ(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, ADDEND, 0), FIRST);
	CHECK_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, FIRST, 0), FIRST + ADDEND);
	CHECK_EQ(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, FIRST + ADDEND, SWAPPED), FIRST + ADDEND);
	CHECK_EQ(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, -1, 0), SWAPPED);
	meet();
}

static void respond_to_atomics(void)
{
	*(uint64_t *)e.buffer = FIRST;
	meet();
	meet();
	CHECK_EQ(*(uint64_t *)e.buffer, SWAPPED - 1);
}

int main(int argc, char **argv)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
		IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT,
				    .qp_access_flags = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC };
	const char *line;
	uint32_t seed = 0;

	CHECK_EQ(argc, 4);
	int requests = !strcmp(argv[3], "request");

	e = create_endpoint(open_device(argv[1]), SIZE, NULL);
	e.gid_index = atoi(argv[2]);
	/* 4 s: an emulated CPU can stall for long, and a retransmission should mean a fault. */
	e.ack_timeout = 20;
	CHECK_OK(ibv_dereg_mr(e.mr));
	CHECK(e.mr = ibv_reg_mr(e.pd, e.buffer, SIZE, attr.qp_access_flags));
	CHECK_OK(ibv_modify_qp(e.qp, &attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
	connect_through_test(&e);
	SAY("memory %llx %x", (unsigned long long)(uintptr_t)e.buffer, e.mr->rkey);
	CHECK(line = next_line());
	CHECK_EQ(sscanf(line, "memory %llx %x", &remote_buffer, &rkey), 2);

	for (size_t i = 0; i < sizeof(opcodes) / sizeof(*opcodes); i++)
		for (size_t j = 0; j < sizeof(lengths) / sizeof(*lengths); j++)
			(requests ? request : respond)(opcodes[i], seed++, lengths[j]);
	(requests ? request_atomics : respond_to_atomics)();
	SAY("done");
	destroy_endpoint(&e);
	CHECK_OK(ibv_close_device(e.context));
}
