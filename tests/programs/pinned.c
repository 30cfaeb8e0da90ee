/* A region keeps its pages, whatever its owner does to their addresses. The child is the owner. */
#include <fcntl.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "operations.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD

/* The area is large enough for a loan whose copying is shared. */
enum { AREA = 1 << 18, BIG_CHUNK = 40 << 20, HEAP_CHUNK = 100 << 10, STRANGER = 0x5a };

static struct partner partner;
static struct endpoint side, e;
static uint8_t *area;
static size_t length;
/* After a change: new memory at the old addresses, and where the program still has the pages. */
static uint8_t *stranger, *sharer;
static size_t stranger_length;

static void put_stranger(uint8_t *at, size_t size)
{
	stranger = memset(at, STRANGER, stranger_length = size);
}

static void map_stranger(uint8_t *at, size_t size, int flags)
{
	CHECK(mmap(at, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0) == at);
	put_stranger(at, size);
}

static void private_area(void) { area = map_private(length = AREA); }
static void shared_area(void) { area = map(length = AREA, READ_WRITE, MAP_SHARED); }
static void big_chunk(void) { CHECK(area = malloc(BIG_CHUNK)); length = AREA; }

static void locked_area(void)
{
	private_area();
	CHECK_OK(mlock(area, 2 * PAGE));
}

/* Every other page is a mapping of its own. */
static void patchwork(void)
{
	private_area();
	for (size_t offset = 0; offset < AREA; offset += 2 * PAGE)
		CHECK_OK(madvise(area + offset, PAGE, MADV_DONTFORK));
}

static void segment(void)
{
	int id = shmget(IPC_PRIVATE, length = AREA, 0600);

	CHECK((area = shmat(id, NULL, 0)) != MAP_FAILED);
	CHECK_OK(shmctl(id, IPC_RMID, NULL));
}

static void unmap(void)
{
	CHECK_OK(munmap(area, AREA));
	map_stranger(area, AREA, MAP_FIXED_NOREPLACE);
}

static void unmap_in_parts(void)
{
	CHECK_OK(munmap(area + PAGE, PAGE));
	CHECK_OK(munmap(area + AREA / 2, AREA / 4));
	unmap();
}

static void unmap_middle(void)
{
	CHECK_OK(munmap(area + PAGE, 3 * PAGE));
	map_stranger(area + PAGE, 3 * PAGE, MAP_FIXED_NOREPLACE);
}

static void map_over(void) { map_stranger(area, AREA, MAP_FIXED); }

static void fail_to_map_over(void)
{
	CHECK(mmap(area, AREA, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
	CHECK_EQ(errno, EBADF);
	sharer = area;
}

static void move(void)
{
	CHECK((sharer = mremap(area, AREA, 2 * AREA, MREMAP_MAYMOVE | MREMAP_FIXED,
			       map_private(2 * AREA))) != MAP_FAILED);
	map_stranger(area, AREA, MAP_FIXED_NOREPLACE);
}

static void move_over(void)
{
	CHECK(mremap(map_private(AREA), AREA, AREA, MREMAP_MAYMOVE | MREMAP_FIXED, area) == area);
	put_stranger(area, AREA);
}

static void shrink(void)
{
	CHECK(mremap(area, AREA, PAGE, 0) == area);
	map_stranger(area + PAGE, AREA - PAGE, MAP_FIXED_NOREPLACE);
}

static void advise(int advice)
{
	CHECK_OK(madvise(area, AREA, advice));
	CHECK_EQ(area[0] | area[AREA - 1], 0);
	put_stranger(area, AREA);
}

static void discard(void) { advise(MADV_DONTNEED); }
static void punch_hole(void) { advise(MADV_REMOVE); }

static void free_lazily(void)
{
	CHECK_OK(madvise(area, AREA, MADV_FREE));
	/* Where the kernel has this, it stands for a lack of memory. */
	madvise(area, AREA, MADV_PAGEOUT);
	sharer = area;
}

static void forbid_writing(void) { CHECK_OK(mprotect(sharer = area, AREA, PROT_READ)); }
static void forbid_all(void) { CHECK_OK(mprotect(sharer = area, AREA, PROT_NONE)); }

static void forbid_and_unmap(void)
{
	CHECK_OK(mprotect(area, AREA, PROT_NONE));
	unmap();
}

static void detach(void)
{
	CHECK_OK(shmdt(area));
	map_stranger(area, AREA, MAP_FIXED_NOREPLACE);
}

static void free_big_chunk(void)
{
	uint8_t *again;

	free(area);
	CHECK(again = malloc(BIG_CHUNK));
	put_stranger(again, AREA);
}

static void grow_big_chunk(void)
{
	CHECK(sharer = realloc(area, 4 * BIG_CHUNK));
	/* Mapped memory has split the chunk's mapping, so glibc copies it. */
	if (getenv("UHCA_MAP_MEMORY")) {
		CHECK(is_filled(sharer, length, 1));
		sharer = NULL;
	}
}

/* These need glibc's allocator. The chunk above the area keeps it until both are free. */
static void *volatile roof, *volatile fence;

static void top_of_heap(void)
{
	uint8_t *chunk;
	void *volatile room;

	CHECK(mallopt(M_TOP_PAD, 0) && mallopt(M_TRIM_THRESHOLD, 1) && mallopt(M_MMAP_THRESHOLD, 8 << 20));
	/* The small allocations of the verbs go into the room, and not on top. */
	CHECK((room = malloc(1 << 20)) && (fence = malloc(1 << 20)));
	CHECK((chunk = malloc(2 << 20)) && (roof = malloc(2 << 20)));
	free(room);
	area = chunk + (1 << 20);
	length = HEAP_CHUNK;
}

static void refill_heap(void)
{
	uint8_t *again = malloc(2 << 20);

	CHECK(again < area && area + length < again + (2 << 20));
	put_stranger(area, length);
}

static void check_trimmed(void)
{
	unsigned char resident;

	CHECK(mincore(area - (uintptr_t)area % PAGE, PAGE, &resident) || !(resident & 1));
}

static void trim_by_another_free(void)
{
	free(area - (1 << 20));
	free(roof);
	check_trimmed();
	refill_heap();
}

static void trim_on_request(void)
{
	free(area - (1 << 20));
	CHECK(malloc_trim(0));
	check_trimmed();
	refill_heap();
}

static void keep_in_heap(void)
{
	free(area - (1 << 20));
	refill_heap();
	/* The pages have never left, so a registration cache is right to use the region again. */
	fill(sharer = area, length, 1);
	stranger = NULL;
}

static void start(void)
{
	partner = fork_partner();
	/* Yama admits only a parent unasked. Without Yama the call fails, and is not needed. */
	if (partner.pid)
		prctl(PR_SET_PTRACER, partner.pid);
	side = open_side();
}

/* The peer's part: it reaches `size` bytes at the region's start, or at its end. */
static void use_remotely(struct remote remote, size_t size, uint32_t seed)
{
	uint64_t *words = (uint64_t *)e.buffer;

	fill(e.buffer, size, seed);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, entry(e.mr, 0, size), remote), 0);
	uint64_t first = words[0];
	CHECK_EQ(perform(&e, ADD, entry(e.mr, 0, 8), remote), 0);
	CHECK_EQ(words[0], first);
	memset(e.buffer, 0, size);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, entry(e.mr, 0, size), remote), 0);
	words[0]--;
	CHECK(is_filled(e.buffer, size, seed));
}

static void be_peer(void)
{
	struct remote remote = remote_at(e.mr, 0);

	length = 0;
	trade(partner, &remote, sizeof(remote));
	trade(partner, &length, sizeof(length));
	/* These get it a grant, where there are grants. */
	for (int i = 0; i < 3; i++)
		CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, entry(e.mr, 0, 8), remote), 0);
	meet(partner);
	meet(partner);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, entry(e.mr, 0, length), remote), 0);
	CHECK(is_filled(e.buffer, length, 1));
	use_remotely(remote, 64, 2);
	use_remotely((struct remote){ remote.address + length - 5 * PAGE, remote.key }, 5 * PAGE, 3);
	use_remotely(remote, length, 4);

	fill(e.buffer, length, 5);
	CHECK_EQ(perform(&e, IBV_WR_SEND, entry(e.mr, 0, length), remote), 0);
	memset(e.buffer, 0, length);
	post_recv(&e, 0, 0, length);
	received(&e, length);
	CHECK(is_filled(e.buffer, length, 5));
	fill(e.buffer, length, 6);
	meet(partner);
	meet(partner);
	CHECK(is_filled(e.buffer, length, 6));
}

static void be_owner(void (*prepare)(void), void (*change)(void))
{
	stranger = sharer = NULL;
	prepare();
	fill(area, length, 1);
	struct ibv_mr *mr = region(e.pd, area, length, EVERY_RIGHT);
	/* A second region has the same pages, and goes first. */
	struct ibv_mr *twin = region(e.pd, area + PAGE, 2 * PAGE, EVERY_RIGHT);
	struct ibv_sge whole = entry(mr, 0, length), parts[2] = { entry(mr, 0, 7), entry(mr, 7, length - 7) };
	struct remote remote = remote_at(mr, 0);

	trade(partner, &remote, sizeof(remote));
	trade(partner, &(size_t){ length }, sizeof(length));
	post_scatter(&e, parts, 2);
	meet(partner);
	change();
	CHECK_OK(ibv_dereg_mr(twin));
	meet(partner);

	received(&e, length);
	CHECK_EQ(perform(&e, IBV_WR_SEND, whole, remote), 0);
	meet(partner);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_READ, whole, remote), 0);
	/* The addition changes the peer's first word, which the write puts back. */
	CHECK_EQ(perform(&e, ADD, entry(mr, 0, 8), remote), 0);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, entry(mr, 0, 64), remote), 0);
	CHECK_EQ(perform(&e, IBV_WR_RDMA_WRITE, whole, remote), 0);
	meet(partner);

	CHECK_OK(ibv_dereg_mr(mr));
	for (size_t i = 0; stranger && i < stranger_length; i++)
		CHECK_EQ(stranger[i], STRANGER);
	if (change == forbid_all) {
		/* The program itself is still kept out. */
		CHECK(write(partner.socket, area, 1) < 0 && errno == EFAULT);
		CHECK_OK(mprotect(area, AREA, PROT_READ));
	}
	CHECK(!sharer || is_filled(sharer, length, 6));
}

static void try(const char *name, void (*prepare)(void), void (*change)(void))
{
	e = connect_partner(partner, side);
	if (partner.pid)
		SAY("%s", name), be_peer();
	else
		be_owner(prepare, change);
}

#define TRY(prepare, change) try(#prepare ", " #change, prepare, change)

static void mappings(void)
{
	start();
	TRY(private_area, unmap);
	TRY(private_area, unmap_in_parts);
	TRY(private_area, unmap_middle);
	TRY(private_area, map_over);
	TRY(private_area, fail_to_map_over);
	TRY(private_area, move);
	TRY(private_area, move_over);
	TRY(private_area, shrink);
	TRY(private_area, discard);
	TRY(private_area, free_lazily);
	TRY(private_area, forbid_writing);
	TRY(private_area, forbid_all);
	TRY(private_area, forbid_and_unmap);
	TRY(patchwork, unmap);
	TRY(patchwork, fail_to_map_over);
	TRY(locked_area, unmap);
	TRY(locked_area, forbid_and_unmap);
	TRY(shared_area, unmap);
	TRY(shared_area, punch_hole);
	TRY(shared_area, forbid_all);
	TRY(segment, detach);
	part(partner);
}

/* This holds under any allocator. */
static void freed(void)
{
	start();
	TRY(big_chunk, free_big_chunk);
	TRY(private_area, unmap);
	part(partner);
}

static void *use_glibcs_heap(void *unused)
{
	TRY(top_of_heap, keep_in_heap);
	TRY(top_of_heap, trim_on_request);
	TRY(top_of_heap, trim_by_another_free);
	return unused;
}

static void heaps(void)
{
	pthread_t thread;

	start();
	TRY(big_chunk, grow_big_chunk);
	use_glibcs_heap(NULL);
	/* Another thread has an arena of its own, which is trimmed in another way. */
	CHECK_OK(pthread_create(&thread, NULL, use_glibcs_heap, NULL));
	CHECK_OK(pthread_join(thread, NULL));
	part(partner);
}

static long resident_mib(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	long pages;

	CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
	fclose(file);
	return pages * PAGE >> 20;
}

static void released(void)
{
	const size_t size = 64 << 20;
	struct endpoint first = open_side(), second = open_side();
	long before = resident_mib();
	uint8_t *memory = memset(map_private(size), 1, size);
	struct ibv_mr *whole = region(first.pd, memory, size, EVERY_RIGHT);

	region(second.pd, memory, size / 2, EVERY_RIGHT);
	CHECK_OK(munmap(memory, size));
	CHECK_EQ((resident_mib() - before + 8) / 16, 4);
	CHECK_OK(ibv_dereg_mr(whole));
	CHECK_EQ((resident_mib() - before + 8) / 16, 2);
	CHECK_OK(ibv_close_device(second.context));
	CHECK_EQ((resident_mib() - before + 8) / 16, 0);
}

static atomic_bool is_over;

/* Its frees trim its arena while it holds that arena's lock, and meet pinned pages there. */
static void *churn_heap(void *unused)
{
	while (!is_over) {
		uint8_t *chunk = malloc(1 << 20);
		struct ibv_mr *mr = region(side.pd, chunk, 1 << 20, EVERY_RIGHT);

		free(chunk);
		CHECK_OK(ibv_dereg_mr(mr));
	}
	return unused;
}

/* The region moves, loses its rights and is unmapped while requests of all sizes are under way. */
static void under_load(void)
{
	atomic_int *rounds = map(PAGE, READ_WRITE, MAP_SHARED);
	pthread_t thread;

	CHECK(mallopt(M_ARENA_MAX, 1) && mallopt(M_TRIM_THRESHOLD, 1) && mallopt(M_MMAP_THRESHOLD, 8 << 20));
	start();
	e = connect_partner(partner, side);
	CHECK_OK(pthread_create(&thread, NULL, churn_heap, NULL));
	for (int pass = 1; pass <= 10; pass++) {
		private_area();
		struct remote remote = remote_at(region(e.pd, area, AREA, EVERY_RIGHT), 0);

		trade(partner, &remote, sizeof(remote));
		for (int i = 0; partner.pid && i < 30; i++, ++*rounds)
			use_remotely(remote, AREA >> i % 3 * 4, *rounds);
		while (!partner.pid && *rounds < 30 * pass - 10) {
			CHECK_OK(mprotect(area, AREA, PROT_NONE));
			CHECK((area = mremap(area, AREA, AREA, MREMAP_MAYMOVE | MREMAP_FIXED,
					     map_private(AREA))) != MAP_FAILED);
			CHECK_OK(mprotect(area, AREA, READ_WRITE));
			sched_yield();
		}
		if (!partner.pid)
			map_over();
		meet(partner);
		for (size_t i = 0; !partner.pid && i < AREA; i++)
			CHECK_EQ(stranger[i], STRANGER);
	}
	is_over = true;
	CHECK_OK(pthread_join(thread, NULL));
	part(partner);
}

/* The pages go where no hook can see it. Each request fails, and nothing crashes. */
static void lose_pages(bool by_truncation)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, ADD, IBV_WR_SEND };

	start();
	for (size_t i = 0; i < 2 * COUNT(opcodes); i++) {
		enum ibv_wr_opcode opcode = opcodes[i / 2];
		int file = memfd_create("pinned", 0);

		CHECK_OK(ftruncate(file, AREA));
		area = by_truncation ? mmap(NULL, AREA, READ_WRITE, MAP_SHARED, file, 0) : map_private(AREA);
		e = connect_partner(partner, side);
		struct ibv_mr *mr = region(e.pd, area, AREA, EVERY_RIGHT);
		struct ibv_sge whole = entry(mr, 0, AREA);
		struct remote remote = remote_at(mr, 0);

		post_scatter(&e, &whole, 1);
		if (!partner.pid)
			CHECK_OK(by_truncation ? ftruncate(file, 0) : munmap(area, AREA));
		trade(partner, &remote, sizeof(remote));
		if (partner.pid)
			CHECK_EQ(perform(&e, opcode, entry(mr, 0, opcode == ADD || i % 2 ? 8 : AREA), remote),
				 opcode == IBV_WR_SEND ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR);
		meet(partner);
	}
	part(partner);
}

static void truncated(void) { lose_pages(true); }
static void not_preloaded(void) { lose_pages(false); }

CASES(CASE(mappings), CASE(freed), CASE(heaps), CASE(released), CASE(under_load), CASE(truncated),
      CASE(not_preloaded))
