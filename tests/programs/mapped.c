/* Memory that peers map. The child is the target. */
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#if __has_include(<sys/rseq.h>) && defined(__x86_64__)
#include <sys/rseq.h>
#else
#define __rseq_size 0
#endif

#include "operations.h"

#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD
#define READ IBV_WR_RDMA_READ
#define WRITE IBV_WR_RDMA_WRITE

enum { AREA = 1 << 17 };

static struct partner partner;
static struct endpoint e;

static void require_rseq(void)
{
	if (!__rseq_size)
		SAY("no rseq"), exit(0);
}

static void start(void)
{
	require_rseq();
	partner = fork_partner();
	e = open_side();
}

/* Connects, and gives the target's region, for which the parent then has a grant. */
static struct remote granted(struct ibv_mr *mr)
{
	struct remote theirs = remote_at(mr, 0);

	e = connect_partner(partner, e);
	trade(partner, &theirs, sizeof(theirs));
	for (int i = 0; partner.pid && i < 3; i++)
		CHECK_EQ(perform(&e, READ, entry(e.mr, 0, 8), theirs), 0);
	return theirs;
}

static struct remote at(struct remote remote, size_t offset)
{
	return (struct remote){ remote.address + offset, remote.key };
}

static void use_while_stopped(struct remote theirs, size_t size)
{
	const size_t sizes[] = { 1, 7, 8, 9, 100, size };
	uint64_t *word = (uint64_t *)e.buffer;
	struct ibv_sge sge = entry(e.mr, 0, 8);
	struct ibv_send_wr swap = request(IBV_WR_ATOMIC_CMP_AND_SWP, &sge, theirs);

	stop_partner(partner);
	for (size_t i = 0; i < COUNT(sizes); i++) {
		fill(e.buffer, sizes[i], i);
		CHECK_EQ(perform(&e, WRITE, entry(e.mr, 0, sizes[i]), theirs), 0);
		memset(e.buffer, 0, size + 1);
		CHECK_EQ(perform(&e, READ, entry(e.mr, 0, sizes[i]), theirs), 0);
		CHECK(is_filled(e.buffer, sizes[i], i) && !e.buffer[sizes[i]]);
	}
	*word = 0;
	CHECK_EQ(perform(&e, WRITE, sge, theirs), 0);
	swap.wr.atomic.swap = 41;
	/* It compares with 1, which it finds only the second time. */
	for (uint64_t found = 0; found < 2; found++) {
		CHECK_EQ(complete(&e, swap), 0);
		CHECK_EQ(*word, found);
		CHECK_EQ(perform(&e, ADD, sge, theirs), 0);
		CHECK_EQ(*word, 41 * found);
	}
	CHECK_OK(kill(partner.pid, SIGCONT));
}

static void plain(void)
{
	start();
	uint8_t *area = map_private(AREA);
	struct remote theirs = granted(region(e.pd, area + 8, AREA - 16, EVERY_RIGHT));

	if (partner.pid) {
		use_while_stopped(at(theirs, PAGE - 8), AREA - 2 * PAGE);
		/* This reaches into the last page, which is not the region's alone. */
		memset(e.buffer, 9, 16);
		CHECK_EQ(perform(&e, WRITE, entry(e.mr, 0, 16), at(theirs, AREA - PAGE - 16)), 0);
	}
	meet(partner);
	CHECK(partner.pid || *(uint64_t *)(area + PAGE) == 42);
	CHECK(partner.pid || (area[AREA - PAGE - 8] == 9 && area[AREA - PAGE + 7] == 9));
	part(partner);
}

static void device_memory(void)
{
	uint64_t word;

	start();
	struct ibv_dm *dm = ibv_alloc_dm(e.context, &(struct ibv_alloc_dm_attr){ .length = 1000 });
	CHECK(dm);
	struct ibv_mr *mr = ibv_reg_dm_mr(e.pd, dm, 64, 800, EVERY_RIGHT | IBV_ACCESS_ZERO_BASED);
	CHECK(mr);
	struct remote theirs = granted(mr);

	if (partner.pid)
		use_while_stopped(at(theirs, 8), 792);
	meet(partner);
	CHECK_OK(ibv_memcpy_from_dm(&word, dm, 72, sizeof(word)));
	CHECK(partner.pid || word == 42);
	part(partner);
}

static void checked(void)
{
	const unsigned read_only = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
	const struct {
		unsigned access;
		enum ibv_wr_opcode opcode;
		long offset;
		uint32_t key_change;
		enum ibv_wc_status status;
	} mistakes[] = {
		{ read_only, WRITE, 0, 0, IBV_WC_REM_ACCESS_ERR },
		{ ALL_ACCESS, ADD, 0, 0, IBV_WC_REM_ACCESS_ERR },
		{ EVERY_RIGHT, ADD, 4, 0, IBV_WC_REM_INV_REQ_ERR },
		{ EVERY_RIGHT, WRITE, -1, 0, IBV_WC_REM_ACCESS_ERR },
		{ EVERY_RIGHT, WRITE, PAGE - 7, 0, IBV_WC_REM_ACCESS_ERR },
		{ EVERY_RIGHT, READ, PAGE, 0, IBV_WC_REM_ACCESS_ERR },
		{ EVERY_RIGHT, WRITE, 0, 1, IBV_WC_REM_ACCESS_ERR },
	};

	start();
	/* The neighbours of each region lie in the same file. */
	uint8_t *area = map_private(3 * PAGE);
	fill(area, 3 * PAGE, 1);
	region(e.pd, area, 3 * PAGE, EVERY_RIGHT);
	for (size_t i = 0; i < COUNT(mistakes); i++) {
		struct remote theirs = granted(region(e.pd, area + PAGE, PAGE, mistakes[i].access));

		theirs.key ^= mistakes[i].key_change;
		if (partner.pid)
			CHECK_EQ(perform(&e, mistakes[i].opcode, entry(e.mr, 64, 8), at(theirs, mistakes[i].offset)),
				 mistakes[i].status);
		meet(partner);
		CHECK(is_filled(area, 3 * PAGE, 1));
	}
	part(partner);
}

static void dead(void)
{
	start();
	struct remote theirs = granted(e.mr);

	while (!partner.pid)
		pause();
	CHECK_OK(kill(partner.pid, SIGKILL));
	CHECK_EQ(waitpid(partner.pid, NULL, 0), partner.pid);
	CHECK_EQ(perform(&e, WRITE, entry(e.mr, 0, 8), theirs), IBV_WC_RETRY_EXC_ERR);
}

static void counter(void)
{
	enum { ADDS = 20000 };
	atomic_bool *is_over = map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
	uint64_t own = 0;

	start();
	struct remote theirs = granted(e.mr);

	for (int i = 0; partner.pid && i < ADDS; i++)
		CHECK_EQ(perform(&e, ADD, entry(e.mr, 0, 8), theirs), 0);
	for (; !partner.pid && !*is_over; own++)
		__atomic_fetch_add((uint64_t *)e.buffer, 1, __ATOMIC_RELAXED);
	*is_over = true;
	CHECK(partner.pid || *(uint64_t *)e.buffer == own + ADDS);
	part(partner);
}

/* The pages of `size` bytes at `start` that peers could map. */
static size_t shared_pages(void *start, size_t size)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	uintptr_t from, to;
	size_t pages = 0;
	char line[512];

	CHECK(maps);
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, "uhca-registered") && sscanf(line, "%lx-%lx", &from, &to) == 2)
			for (; from < to; from += PAGE)
				pages += from - (uintptr_t)start < size;
	fclose(maps);
	return pages;
}

static int lowest_free_fd(void)
{
	int fd = dup(0);

	close(fd);
	return fd;
}

static void private_again(void)
{
	uint8_t *area = map_private(8 * PAGE), on_stack[3 * PAGE];

	require_rseq();
	e = open_side();
	CHECK_OK(ibv_dereg_mr(e.mr));
	const int free_fd = lowest_free_fd();

	fill(area, 7 * PAGE, 1);
	region(e.pd, area, 8 * PAGE, IBV_ACCESS_LOCAL_WRITE);
	region(e.pd, on_stack, sizeof(on_stack), EVERY_RIGHT);
	CHECK_EQ(shared_pages(NULL, SIZE_MAX), 0);
	struct ibv_mr *inner = region(e.pd, area + 1, 4 * PAGE, EVERY_RIGHT);
	CHECK_EQ(shared_pages(area + PAGE, 3 * PAGE), 3);
	CHECK_EQ(shared_pages(NULL, SIZE_MAX), 3);
	CHECK_OK(ibv_dereg_mr(inner));
	CHECK_OK(mprotect(area, 8 * PAGE, PROT_READ | PROT_WRITE));
	CHECK_EQ(shared_pages(NULL, SIZE_MAX), 0);
	CHECK(is_filled(area, 7 * PAGE, 1));

	fill(area = map_private(8 * PAGE), 7 * PAGE, 2);
	inner = region(e.pd, area + PAGE, PAGE, EVERY_RIGHT);
	struct ibv_mr *outer = region(e.pd, area, 8 * PAGE, EVERY_RIGHT);
	CHECK_EQ(shared_pages(area, 8 * PAGE), 8);
	CHECK_OK(ibv_dereg_mr(outer));
	CHECK_EQ(shared_pages(area, 8 * PAGE), 1);
	CHECK_OK(ibv_dereg_mr(inner));
	CHECK_EQ(shared_pages(NULL, SIZE_MAX), 0);
	CHECK(is_filled(area, 7 * PAGE, 2) && !area[7 * PAGE]);
	CHECK_EQ(lowest_free_fd(), free_fd);

	/* What the file held does not come back with the next region. */
	region(e.pd, map_private(PAGE), PAGE, EVERY_RIGHT);
	CHECK_OK(ibv_dereg_mr(region(e.pd, area, 8 * PAGE, EVERY_RIGHT)));
	CHECK_OK(madvise(area, 8 * PAGE, MADV_DONTNEED));
	region(e.pd, area, 8 * PAGE, EVERY_RIGHT);
	CHECK(shared_pages(area, 8 * PAGE) == 8 && !area[0] && !memcmp(area, area + 1, 8 * PAGE - 1));
}

static void forked(void)
{
	require_rseq();
	e = open_side();
	fill(e.buffer, BUFFER, 1);
	partner = fork_partner();
	CHECK_EQ(shared_pages(NULL, SIZE_MAX), partner.pid ? BUFFER / PAGE : 0);
	if (partner.pid)
		fill(e.buffer, BUFFER, 2);
	meet(partner);
	if (!partner.pid) {
		CHECK(is_filled(e.buffer, BUFFER, 1));
		fill(e.buffer, BUFFER, 3);
	}
	part(partner);
	CHECK(is_filled(e.buffer, BUFFER, 2));
}

static atomic_bool has_to_end;
static uint64_t passes;

static void *count_in_each_page(void *area)
{
	for (; !has_to_end; passes++)
		for (size_t offset = 0; offset < AREA; offset += PAGE)
			++*(volatile uint64_t *)((uint8_t *)area + offset);
	return NULL;
}

static void busy(void)
{
	uint8_t *area = map_private(AREA);
	pthread_t thread;

	require_rseq();
	if (syscall(SYS_userfaultfd, 1) < 0)
		SAY("no userfaultfd"), exit(0);
	e = open_side();
	CHECK_OK(pthread_create(&thread, NULL, count_in_each_page, area));
	for (int i = 0; i < 200; i++) {
		struct ibv_mr *mr = region(e.pd, area, AREA, EVERY_RIGHT);

		CHECK_EQ(shared_pages(area, AREA), AREA / PAGE);
		CHECK_OK(ibv_dereg_mr(mr));
	}
	has_to_end = true;
	CHECK_OK(pthread_join(thread, NULL));
	for (size_t offset = 0; offset < AREA; offset += PAGE)
		CHECK_EQ(*(uint64_t *)(area + offset), passes);
}

CASES(CASE(plain), CASE(device_memory), CASE(checked), CASE(dead), CASE(counter), CASE(private_again),
      CASE(forked), CASE(busy))
