/* Memory regions, and what becomes of accesses that miss them. */
#include <sys/syscall.h>

#include "operations.h"

static const enum ibv_wr_opcode ONE_SIDED[] = {
	IBV_WR_RDMA_WRITE,
	IBV_WR_RDMA_READ,
	IBV_WR_ATOMIC_FETCH_AND_ADD,
	IBV_WR_ATOMIC_CMP_AND_SWP,
};

/* Two pages, of which a case unmaps the second. They lie far from where mmap would refill a hole. */
static uint8_t *lonely_pages(void)
{
	void *wanted = (void *)(64 * GIB);

	CHECK(wanted == mmap(wanted, 2 * PAGE, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
	return wanted;
}

static void check_remote_refusal(struct endpoint *a, struct endpoint *b, struct remote target)
{
	for (size_t i = 0; i < COUNT(ONE_SIDED); i++) {
		reconnect(a, b);
		CHECK_EQ(perform(a, ONE_SIDED[i], entry(a->mr, 0, 8), target), IBV_WC_REM_ACCESS_ERR);
	}
}

/* As the source of a write, the sink of a read, and the buffer of a receive. */
static void check_local_refusal(struct endpoint *a, struct endpoint *b, struct ibv_sge sge)
{
	reconnect(a, b);
	CHECK_EQ(perform(a, IBV_WR_RDMA_WRITE, sge, remote_at(b->mr, 0)), IBV_WC_LOC_PROT_ERR);
	reconnect(a, b);
	CHECK_EQ(perform(a, IBV_WR_RDMA_READ, sge, remote_at(b->mr, 0)), IBV_WC_LOC_PROT_ERR);
	reconnect(a, b);
	post_scatter(a, &sge, 1);
	CHECK_EQ(perform(b, IBV_WR_SEND, entry(b->mr, 0, sge.length), (struct remote){ 0 }),
		 IBV_WC_REM_OP_ERR);
	CHECK_COMPLETION(a->cq, 0, IBV_WC_LOC_PROT_ERR);
}

static void chosen_iova(void)
{
	const uint64_t iova = 0xabcd00000000;
	struct endpoint a, b;
	struct ibv_mr *local, *remote;

	open_pair(&a, &b);
	CHECK(local = ibv_reg_mr_iova(a.pd, a.buffer, 4096, 0, EVERY_RIGHT));
	CHECK(remote = ibv_reg_mr_iova(b.pd, b.buffer, 4096, iova, EVERY_RIGHT));
	fill(a.buffer + 16, 96, 1);
	struct ibv_sge sge = { 16, 96, local->lkey };
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, sge, (struct remote){ iova + 4000, remote->rkey }), 0);
	CHECK(is_filled(b.buffer + 4000, 96, 1));

	check_local_refusal(&a, &b, entry(local, 0, 8));
	check_remote_refusal(&a, &b, remote_at(remote, 0));
	check_remote_refusal(&a, &b, (struct remote){ iova - 8, remote->rkey });
	check_remote_refusal(&a, &b, (struct remote){ iova + 4096, remote->rkey });
	check_remote_refusal(&a, &b, (struct remote){ -8ULL, remote->rkey });
}

static void on_demand_over(int implicit)
{
	const unsigned access = EVERY_RIGHT | IBV_ACCESS_ON_DEMAND;
	const enum ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	uint8_t *pages = lonely_pages(), *hole = pages + PAGE, resident;
	struct endpoint a, b;

	open_pair(&a, &b);
	CHECK_OK(munmap(hole, PAGE));
	struct ibv_mr *mr = region(b.pd, implicit ? NULL : pages, implicit ? SIZE_MAX : 2 * PAGE, access);
	struct ibv_sge present = { (uintptr_t)pages, 64, mr->lkey };
	struct ibv_sge absent = { (uintptr_t)hole, 64, mr->lkey };

	CHECK(!mincore(pages, PAGE, &resident) && !(resident & 1));
	CHECK_OK(ibv_advise_mr(b.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &present, 1));
	CHECK(!mincore(pages, PAGE, &resident) && resident & 1);
	CHECK_EQ(ibv_advise_mr(b.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &absent, 1), EFAULT);

	check_remote_refusal(&a, &b, (struct remote){ absent.addr, mr->rkey });
	check_local_refusal(&b, &a, absent);

	/* The same key reaches memory that is mapped later. */
	CHECK_OK(munmap(pages, PAGE));
	lonely_pages();
	reconnect(&a, &b);
	fill(a.buffer, 64, 1);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 64), (struct remote){ absent.addr, mr->rkey }), 0);
	CHECK_EQ(perform(&b, IBV_WR_RDMA_WRITE, absent, remote_at(a.mr, 64)), 0);
	CHECK(is_filled(hole, 64, 1) && is_filled(a.buffer + 64, 64, 1));
}

static void on_demand(void)
{
	on_demand_over(0);
}

static void implicit(void)
{
	on_demand_over(1);
}

/* Prints the parts that the warning must have. */
static void unregistered_header(void)
{
	uint8_t header[42] = { 0 };
	struct endpoint a, b;
	struct ibv_wc wc;

	open_pair(&a, &b);
	struct ibv_sge sges[] = { entry(a.mr, 0, 64), { (uintptr_t)header, sizeof(header), a.mr->lkey } };
	struct ibv_send_wr wr = request(IBV_WR_SEND, sges, (struct remote){ 0 });
	wr.num_sge = 2;
	post_recv(&b, 0, 0, BUFFER);
	CHECK_EQ(complete(&a, wr), IBV_WC_LOC_PROT_ERR);
	CHECK_EQ(ibv_poll_cq(b.cq, 1, &wc), 0);
	post_send(&a, 1, 0, 64);
	CHECK_COMPLETION(a.cq, 1, IBV_WC_WR_FLUSH_ERR);

	SAY("%x, request 0x77, entry 1", a.qp->qp_num);
	SAY("%p..%p", header, header + sizeof(header));
	SAY("region %#x (%p..%p", a.mr->lkey, a.buffer, a.buffer + BUFFER);
}

static void stale_keys(void)
{
	struct endpoint a, b;

	open_pair(&a, &b);
	struct ibv_mr *mr = region(b.pd, b.buffer, 64, EVERY_RIGHT), old = *mr;
	/* Use puts the key in whatever caches there are. */
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 8), remote_at(mr, 0)), 0);
	CHECK_EQ(perform(&b, IBV_WR_RDMA_WRITE, entry(mr, 0, 8), remote_at(a.mr, 0)), 0);
	/* More registrations than the key's low byte can tell apart. */
	for (int i = 0; i < 1000; i++) {
		CHECK_OK(ibv_dereg_mr(mr));
		mr = region(b.pd, b.buffer, 64, EVERY_RIGHT);
		CHECK(mr->lkey != old.lkey && mr->rkey != old.rkey);
	}
	fill(b.buffer, 64, 1);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 8), remote_at(&old, 0)), IBV_WC_REM_ACCESS_ERR);
	check_remote_refusal(&a, &b, remote_at(&old, 0));
	check_local_refusal(&b, &a, entry(&old, 0, 8));
	CHECK(is_filled(b.buffer, 64, 1));
}

#define CHECK_REFUSED(pd, memory, size, access) \
	CHECK(!ibv_reg_mr(pd, memory, size, access) && errno == EFAULT)

static void refused_registration(void)
{
	struct ibv_pd *pd = open_side().pd;
	uint8_t *pages = lonely_pages(), *second = pages + PAGE;

	CHECK_OK(mprotect(second, PAGE, PROT_READ));
	CHECK_REFUSED(pd, pages, PAGE + 1, IBV_ACCESS_LOCAL_WRITE);
	CHECK_OK(ibv_dereg_mr(region(pd, pages, 2 * PAGE, IBV_ACCESS_REMOTE_READ)));
	CHECK_OK(mprotect(second, PAGE, PROT_NONE));
	CHECK_REFUSED(pd, pages, PAGE + 1, 0);
	CHECK_OK(munmap(second, PAGE));
	CHECK_REFUSED(pd, pages, PAGE + 1, 0);
	CHECK_REFUSED(pd, second, 1, 0);
	CHECK_REFUSED(pd, NULL, 1, 0);
	CHECK_OK(ibv_dereg_mr(region(pd, pages, PAGE, EVERY_RIGHT)));
}

static void huge_region(void)
{
	const size_t size = 64 * GIB;
	uint8_t *memory = map_private(size), resident;
	struct endpoint a, b;

	open_pair(&a, &b);
	struct ibv_mr *mr = region(b.pd, memory, size, EVERY_RIGHT);
	CHECK(!mincore(memory + size / 2, PAGE, &resident) && !(resident & 1));
	fill(a.buffer, 64, 1);
	CHECK_EQ(perform(&a, IBV_WR_RDMA_WRITE, entry(a.mr, 0, 64), remote_at(mr, size - 64)), 0);
	CHECK(is_filled(memory + size - 64, 64, 1));
	check_remote_refusal(&a, &b, remote_at(mr, size));
}

/* No hook sees a raw system call, so the region loses its page. */
static void unmapped_by_owner(void)
{
	struct partner partner = fork_partner();
	struct endpoint side = open_side();
	uint8_t *pages = lonely_pages();
	struct remote hole = remote_at(region(side.pd, pages, 2 * PAGE, EVERY_RIGHT), PAGE);

	if (!partner.pid)
		CHECK_OK(syscall(SYS_munmap, pages + PAGE, PAGE));
	trade(partner, &hole, sizeof(hole));
	struct remote before = { hole.address - PAGE, hole.key };
	for (size_t i = 0; i < COUNT(ONE_SIDED) + 2; i++) {
		struct endpoint e = connect_partner(partner, side);
		enum ibv_wr_opcode opcode = ONE_SIDED[i % COUNT(ONE_SIDED)];
		/* The last write and read begin in memory that is there. */
		int across = i >= COUNT(ONE_SIDED);

		if (!partner.pid)
			continue;
		CHECK_EQ(perform(&e, opcode, entry(e.mr, 0, 8), before), 0);
		CHECK_EQ(perform(&e, opcode, entry(e.mr, 0, across ? PAGE + 8 : 8), across ? before : hole),
			 IBV_WC_REM_ACCESS_ERR);
	}
	part(partner);
}

CASES(CASE(chosen_iova), CASE(on_demand), CASE(implicit), CASE(unregistered_header),
      CASE(stale_keys), CASE(refused_registration), CASE(huge_region), CASE(unmapped_by_owner))
