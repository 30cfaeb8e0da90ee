/* The operations and request flags of RC. */
#include "operations.h"

static const struct remote NOWHERE;

static void passive_target(void)
{
	enum { SIZE = 100000, WORD = 2 * SIZE };
	struct partner partner = fork_partner();
	struct endpoint e = connect_partner(partner, open_side());
	struct remote target = remote_at(e.mr, 0);
	uint64_t *word = (uint64_t *)(e.buffer + WORD);

	fill(e.buffer + (partner.pid ? 0 : SIZE), SIZE, partner.pid ? 1 : 2);
	*word = partner.pid ? 0 : 40;
	trade(partner, &target, sizeof(target));
	if (partner.pid) {
		struct remote second = { target.address + SIZE, target.key };
		struct remote counter = { target.address + WORD, target.key };
		struct ibv_sge result = entry(e.mr, WORD, 8);

		CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, entry(e.mr, 0, SIZE), target), 0);
		CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, entry(e.mr, SIZE, SIZE), second), 0);
		CHECK_EQ(perform(&e, IBV_WR_ATOMIC_FETCH_AND_ADD, result, counter), 0);
		CHECK_EQ(*word, 40);

		struct ibv_send_wr wr = request(IBV_WR_ATOMIC_CMP_AND_SWP, &result, counter);
		wr.wr.atomic.swap = 99;
		for (int expected = 40; expected <= 41; expected++) {
			wr.wr.atomic.compare_add = expected;
			CHECK_EQ(complete(&e, wr), 0);
			CHECK_EQ(*word, 41);
		}
	}
	meet(partner);
	CHECK(is_filled(e.buffer, SIZE, 1) && is_filled(e.buffer + SIZE, SIZE, 2));
	CHECK_EQ(*word, partner.pid ? 41 : 99);
	part(partner);
}

static void atomic_write(void)
{
	const uint64_t value = 0x0102030405060708;
	struct endpoint a, b;

	open_pair(&a, &b);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	for (int misaligned = 0; misaligned < 2; misaligned++) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_atomic_write(qp, b.mr->rkey, (uintptr_t)b.buffer + 8 + misaligned, &value);
		CHECK_OK(ibv_wr_complete(qp));
		struct ibv_wc wc = next_completion(a.cq);
		CHECK_EQ(wc.status, misaligned ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS);
		CHECK(misaligned || wc.opcode == IBV_WC_ATOMIC_WRITE);
		CHECK(!memcmp(b.buffer, (uint64_t[]){ 0, value, 0 }, 24));
	}
}

static void send_with_invalidate(void)
{
	struct endpoint a, b;
	struct ibv_mw *window;

	open_pair(&a, &b);
	struct ibv_mr *mr = region(b.pd, b.buffer, 64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	CHECK(window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2));
	struct remote target = { (uintptr_t)b.buffer, ibv_inc_rkey(window->rkey) };
	struct ibv_send_wr bind = {
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { window, target.key, { mr, target.address, 64, IBV_ACCESS_REMOTE_WRITE } },
	};
	CHECK_EQ(complete(&b, bind), 0);
	struct ibv_sge sge = entry(a.mr, 0, 64);
	fill(a.buffer, 64, 1);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, sge, target), 0);

	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_INV, &sge, NOWHERE);
	wr.invalidate_rkey = target.key;
	post_recv(&b, 0, 64, 64);
	CHECK_EQ(complete(&a, wr), 0);
	struct ibv_wc wc = received(&b, 64);
	CHECK_EQ(wc.wc_flags, IBV_WC_WITH_INV);
	CHECK_EQ(wc.invalidated_rkey, target.key);

	fill(a.buffer, 64, 2);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, sge, target), IBV_WC_REM_ACCESS_ERR);
	CHECK(is_filled(b.buffer, 64, 1) && is_filled(b.buffer + 64, 64, 1));
}

/* The send takes its data from where the read before it puts them. */
static void fence(void)
{
	enum { SIZE = BUFFER / 2 };
	struct endpoint a, b;

	open_pair(&a, &b);
	for (int round = 0; round < 20; round++) {
		struct ibv_sge sge = entry(a.mr, 0, SIZE);
		struct ibv_send_wr read = request(IBV_WR_RDMA_READ, &sge, remote_at(b.mr, 0));
		struct ibv_send_wr send = request(IBV_WR_SEND, &sge, NOWHERE);

		fill(b.buffer, SIZE, round);
		post_recv(&b, 0, SIZE, SIZE);
		read.next = &send;
		read.send_flags = 0;
		send.send_flags |= IBV_SEND_FENCE;
		CHECK_EQ(complete(&a, read), 0);
		received(&b, SIZE);
		CHECK(is_filled(b.buffer + SIZE, SIZE, round));
	}
}

/* With no receive posted yet, the sends are repeated after their buffer has been reused. */
static void inline_data(void)
{
	enum { MESSAGES = 8 };
	uint8_t scratch[MAX_INLINE];
	struct ibv_sge sge = { (uintptr_t)scratch, sizeof(scratch), 0 };
	struct endpoint a, b;

	open_pair(&a, &b);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	for (int i = 0; i < MESSAGES; i++) {
		fill(scratch, sizeof(scratch), i);
		if (i % 2) {
			ibv_wr_start(qp);
			qp->wr_id = i;
			qp->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_send(qp);
			ibv_wr_set_inline_data(qp, scratch, sizeof(scratch));
			fill(scratch, sizeof(scratch), -1);
			CHECK_OK(ibv_wr_complete(qp));
		} else {
			struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, NOWHERE);
			wr.wr_id = i;
			wr.send_flags |= IBV_SEND_INLINE;
			post(&a, &wr);
		}
	}
	for (int i = 0; i < MESSAGES; i++) {
		post_recv(&b, i, 0, MAX_INLINE);
		received(&b, MAX_INLINE);
		CHECK(is_filled(b.buffer, MAX_INLINE, i));
		CHECK_COMPLETION(a.cq, i, IBV_WC_SUCCESS);
	}
}

static uint32_t gather(uint8_t *out, const struct ibv_sge *sges)
{
	uint32_t size = 0;

	for (int i = 0; i < MAX_SGES; size += sges[i++].length)
		memcpy(out + size, (void *)(uintptr_t)sges[i].addr, sges[i].length);
	return size;
}

/* The two lists split the message at different places, none of them a packet's end. */
static void long_lists(void)
{
	static uint8_t sent[BUFFER], found[BUFFER];
	struct ibv_sge from[MAX_SGES], to[MAX_SGES];
	struct endpoint a, b;

	open_pair(&a, &b);
	for (int i = 0; i < MAX_SGES; i++) {
		from[i] = entry(a.mr, (MAX_SGES - i) * 4001, 1 + 97 * i);
		to[MAX_SGES - 1 - i] = entry(b.mr, i * 4003, 1 + 97 * i);
	}
	fill(a.buffer, BUFFER, 1);
	uint32_t size = gather(sent, from);
	struct ibv_send_wr wr = request(IBV_WR_SEND, from, remote_at(b.mr, BUFFER / 2));
	wr.num_sge = MAX_SGES;

	post_scatter(&b, to, MAX_SGES);
	CHECK_EQ(complete(&a, wr), 0);
	received(&b, size);
	CHECK(!memcmp(sent, found, gather(found, to)));

	wr.opcode = IBV_WR_RDMA_WRITE;
	CHECK_EQ(complete(&a, wr), 0);
	CHECK(!memcmp(sent, b.buffer + BUFFER / 2, size));

	memset(a.buffer, 0, BUFFER);
	wr.opcode = IBV_WR_RDMA_READ;
	CHECK_EQ(complete(&a, wr), 0);
	CHECK(!memcmp(sent, found, gather(found, from)));
}

static void largest_message(void)
{
	const size_t size = 2 * GIB, stride = size / 61;
	uint8_t *from = map_private(size + 1), *to = map_private(size + 1);
	struct endpoint a, b;

	/* Only a hint: it saves a million page faults. */
	madvise(from, size, MADV_HUGEPAGE);
	madvise(to, size, MADV_HUGEPAGE);
	open_pair(&a, &b);
	struct ibv_sge source = entry(region(a.pd, from, size + 1, 0), 0, size);
	struct ibv_sge sink = entry(region(b.pd, to, size + 1, EVERY_RIGHT), 0, size + 1);
	for (size_t at = 0; at + stride <= size; at += stride)
		fill(from + at, 64, at);
	fill(from + size - 64, 65, 1);

	post_scatter(&b, &sink, 1);
	CHECK_EQ(perform(&a, IBV_WR_SEND, source, NOWHERE), 0);
	received(&b, size);
	for (size_t at = 0; at + stride <= size; at += stride)
		CHECK(is_filled(to + at, 64, at));
	CHECK(is_filled(to + size - 64, 64, 1) && from[size] && !to[size]);

	source.length++;
	post_scatter(&b, &sink, 1);
	CHECK_EQ(perform(&a, IBV_WR_SEND, source, NOWHERE), IBV_WC_LOC_LEN_ERR);
}

CASES(CASE(passive_target), CASE(atomic_write), CASE(send_with_invalidate), CASE(fence),
      CASE(inline_data), CASE(long_lists), CASE(largest_message))
