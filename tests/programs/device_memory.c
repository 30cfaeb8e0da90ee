/* Device memory, null regions and regions on descriptors. The argument names a case. */
#include "regions.h"

/* Both sizes matter: a peer copies the smaller under a grant, and borrows the larger. */
enum { SMALL = 1000, LARGE = 128 * 1024 };
static const uint32_t lengths[] = { SMALL, LARGE };

static void fill(uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = 1 + rand() % 255;
}

static bool is_zero(const uint8_t *bytes, size_t length)
{
	return !bytes[0] && !memcmp(bytes, bytes + 1, length - 1);
}

static void receive_into(struct endpoint *e, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr *bad, wr = { .sg_list = list, .num_sge = count };

	CHECK_OK(ibv_post_recv(e->qp, &wr, &bad));
}

/* Gives `a` and `b` larger buffers and lists, and connects them. */
static void start(void)
{
	for (struct endpoint *e = &a; e; e = e == &a ? &b : NULL) {
		destroy_endpoint(e);
		*e = create_endpoint(context, LARGE, NULL);
		REPLACE_QP(e, .cap = { QUEUE_DEPTH, QUEUE_DEPTH, 3, 3, 0 });
	}
	connect_with_atomics(&a, &b);
}

/*
 * Uses LARGE bytes of a region of `b` from `iova` on, in every role. `view` is the program's own
 * mapping of them; device memory is copied instead.
 */
static void use_region(struct ibv_mr *mr, uint64_t iova, uint8_t *view, struct ibv_dm *dm, size_t offset)
{
	static uint8_t copy[LARGE];
	uint8_t *seen = view ?: copy;
	uint64_t before, after;

	for (int round = 0; round < 4; round++) {
		uint32_t length = lengths[round % 2];
		struct ibv_sge local = entry(mr, iova, length);

		fill(a.buffer, length);
		CHECK_REQUEST(&a, IBV_WR_RDMA_WRITE, in_buffer(&a, 0, length), iova, mr->rkey);
		if (dm)
			CHECK_OK(ibv_memcpy_from_dm(copy, dm, offset, length));
		CHECK(!memcmp(seen, a.buffer, length));

		fill(seen, length);
		if (dm)
			CHECK_OK(ibv_memcpy_to_dm(dm, offset, copy, length));
		CHECK_REQUEST(&a, IBV_WR_RDMA_READ, in_buffer(&a, 0, length), iova, mr->rkey);
		CHECK(!memcmp(seen, a.buffer, length));

		/* A message goes into the region, and comes back from it. */
		fill(b.buffer, length);
		memcpy(a.buffer, b.buffer, length);
		receive_into(&b, &local, 1);
		CHECK_REQUEST(&a, IBV_WR_SEND, in_buffer(&a, 0, length), 0, 0);
		CHECK_COMPLETION(b.cq, 0, IBV_WC_SUCCESS);
		memset(a.buffer, 0, length);
		post_recv(&a, 0, 0, length);
		CHECK_REQUEST(&b, IBV_WR_SEND, local, 0, 0);
		CHECK_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
		CHECK(!memcmp(a.buffer, b.buffer, length));
	}
	memcpy(&before, b.buffer + 8, 8);
	CHECK_REQUEST(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, in_buffer(&a, 0, 8), iova + 8, mr->rkey);
	CHECK(!memcmp(a.buffer, &before, 8));
	after = dm ? dm_word(dm, offset + 8) : *(uint64_t *)(view + 8);
	CHECK_EQ(after, before + 1);
}

static void dm_traffic(void)
{
	struct ibv_dm *dm = try_alloc_dm(context, LARGE + 128);
	struct ibv_mr *mr;

	start();
	CHECK(dm && (mr = ibv_reg_dm_mr(b.pd, dm, 64, LARGE, DM_ACCESS)));
	CHECK(!mr->addr && mr->length == LARGE && mr->pd == b.pd);
	use_region(mr, 0, NULL, dm, 64);
	CHECK_EQ(request(&a, IBV_WR_RDMA_WRITE, in_buffer(&a, 0, 8), LARGE - 4, mr->rkey), IBV_WC_REM_ACCESS_ERR);
	CHECK(!dm_word(dm, 56) && !dm_word(dm, 64 + LARGE));
}

static void dm_checks(void)
{
	size_t most = max_dm_size();
	int files = open_files();
	struct ibv_dm *dm, *rest;
	struct ibv_mr *mr;
	char bytes[128];

	CHECK_REFUSED(try_alloc_dm(context, 0), EINVAL);
	CHECK_REFUSED(try_alloc_dm(context, most + 1), EINVAL);
	CHECK_REFUSED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ 64, 13, 0 }), EINVAL);
	CHECK_REFUSED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ 64, 0, 1 }), EINVAL);
	CHECK(dm = try_alloc_dm(context, 100));
	CHECK_REFUSED(try_alloc_dm(context, most - 100), ENOMEM);
	CHECK(rest = try_alloc_dm(context, most - 128));
	CHECK_REFUSED(try_alloc_dm(context, 1), ENOMEM);
	CHECK_OK(ibv_free_dm(rest));

	CHECK_OK(ibv_memcpy_to_dm(dm, 92, "+12345678" + 1, 8));
	CHECK_OK(ibv_memcpy_from_dm(bytes + 1, dm, 96, 4));
	CHECK(!memcmp(bytes + 1, "5678", 4));
	CHECK_EQ(ibv_memcpy_to_dm(dm, 2, bytes, 4), EINVAL);
	CHECK_EQ(ibv_memcpy_from_dm(bytes, dm, 0, 6), EINVAL);
	CHECK_EQ(ibv_memcpy_to_dm(dm, 96, bytes, 8), EFAULT);
	CHECK_EQ(ibv_memcpy_from_dm(bytes, dm, -4, 8), EFAULT);

	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 0, 100, ALL_ACCESS), EINVAL);
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 0, 100, DM_ACCESS | IBV_ACCESS_MW_BIND), EINVAL);
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 0, 100, DM_ACCESS & ~IBV_ACCESS_LOCAL_WRITE), EINVAL);
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 4, 100, DM_ACCESS), EINVAL);
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, -4, 8, DM_ACCESS), EINVAL);
	CHECK(mr = ibv_reg_dm_mr(a.pd, dm, 0, 100, DM_ACCESS));
	CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(dm));

	/* Closing a context gives its memory back. */
	struct ibv_context *other = open_device(NULL);

	CHECK(dm = try_alloc_dm(other, most));
	CHECK_REFUSED(try_alloc_dm(context, 1), ENOMEM);
	CHECK_REFUSED(ibv_reg_dm_mr(a.pd, dm, 0, 100, DM_ACCESS), EINVAL);
	CHECK_OK(ibv_close_device(other));
	CHECK_EQ(open_files(), files);
	CHECK(try_alloc_dm(context, most));
}

static void null_region(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *null = ibv_alloc_null_mr(pd);

	start();
	CHECK(null && !null->addr && null->length == SIZE_MAX);
	for (int round = 0; round < 4; round++) {
		uint32_t length = lengths[round % 2];
		/* Its addresses mean nothing, even where they are those of a buffer. */
		struct ibv_sge nothing = entry(null, (uintptr_t)a.buffer, length);
		struct ibv_sge parts[] = { in_buffer(&b, 0, 3), entry(null, 0, length - 8), in_buffer(&b, 3, 5) };

		fill(a.buffer, length);
		fill(b.buffer, length);
		CHECK_REQUEST(&a, IBV_WR_RDMA_WRITE, nothing, (uintptr_t)b.buffer, b.mr->rkey);
		CHECK(is_zero(b.buffer, length));
		CHECK_REQUEST(&a, IBV_WR_RDMA_READ, nothing, (uintptr_t)b.buffer, b.mr->rkey);
		CHECK(!memchr(a.buffer, 0, length));

		receive_into(&b, parts, 3);
		CHECK_REQUEST(&a, IBV_WR_SEND, in_buffer(&a, 0, length), 0, 0);
		CHECK_EQ(next_completion(b.cq).byte_len, length);
		CHECK(!memcmp(b.buffer, a.buffer, 3) && !memcmp(b.buffer + 3, a.buffer + length - 5, 5));
		CHECK(is_zero(b.buffer + 8, length - 8));
	}
	CHECK_EQ(ibv_rereg_mr(null, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
	CHECK_OK(ibv_dereg_mr(null));
	CHECK(null = ibv_alloc_null_mr(b.pd));
	CHECK_EQ(request(&a, IBV_WR_RDMA_READ, in_buffer(&a, 0, 8), 0, null->lkey), IBV_WC_REM_ACCESS_ERR);
}

static int new_file(size_t size, int seals)
{
	int fd = memfd_create("buffer", MFD_ALLOW_SEALING);

	CHECK_OK(ftruncate(fd, size));
	CHECK_OK(fcntl(fd, F_ADD_SEALS, seals));
	return fd;
}

static void dmabuf_traffic(void)
{
	const size_t offset = 65536 + 24, size = offset + LARGE;
	const uint64_t iova = (1ULL << 50) + 24;
	FILE *file = tmpfile();

	start();
	CHECK(file && !ftruncate(fileno(file), size));
	int fds[] = { new_file(size, F_SEAL_SHRINK), new_file(size, 0), fileno(file) };

	for (int i = 0; i < 3; i++) {
		uint8_t *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fds[i], 0);
		struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, offset, LARGE, iova, fds[i],
						      ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);

		CHECK(view != MAP_FAILED && mr);
		CHECK_OK(close(fds[i]));
		use_region(mr, iova, view + offset, NULL, 0);
		CHECK(is_zero(view, offset));
		CHECK_OK(munmap(view, size));
		CHECK_REQUEST(&a, IBV_WR_RDMA_READ, in_buffer(&a, 0, 8), iova, mr->rkey);
		CHECK(!memcmp(a.buffer, b.buffer, 8));
		CHECK_OK(ibv_dereg_mr(mr));
	}
}

static void dmabuf_checks(void)
{
	int fd = new_file(SIZE, F_SEAL_SHRINK), read_only = open("/proc/self/exe", O_RDONLY), ends[2];
	struct ibv_mr *mr;

	CHECK_OK(pipe(ends));
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 8, 8, 0, fd, 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 8, SIZE, 8, fd, 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, -8, 16, -8, fd, 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 0, 0, fd, 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, fd, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, fd, IBV_ACCESS_ON_DEMAND), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, ends[0], 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, -1, 0), EBADF);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, 1 << 30, 0), EBADF);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(a.pd, 0, 8, 0, read_only, ALL_ACCESS), EACCES);
	CHECK(mr = ibv_reg_dmabuf_mr(b.pd, 0, 8, 0, read_only, IBV_ACCESS_REMOTE_READ));
	CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, a.pd, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
	connect_pair(&a, &b);
	CHECK_REQUEST(&a, IBV_WR_RDMA_READ, in_buffer(&a, 0, 3), 1, mr->rkey);
	CHECK(!memcmp(a.buffer, "ELF", 3));
}

/* The pages of a file that was cut short fail the request, in each role. */
static void truncated(void)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };

	for (int round = 0; round < 12; round++) {
		enum ibv_wr_opcode opcode = opcodes[round % 3];
		uint32_t length = round % 3 == 2 ? 8 : lengths[round / 3 % 2];
		bool is_local = round >= 6;
		int fd = new_file(LARGE, 0);

		start();
		struct ibv_mr *mr = ibv_reg_dmabuf_mr(is_local ? a.pd : b.pd, 0, LARGE, 0, fd,
						      ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);
		struct ibv_mr *whole = ibv_reg_mr(b.pd, b.buffer, LARGE, ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC);

		CHECK(mr && whole && !ftruncate(fd, 0) && !close(fd));
		if (is_local)
			CHECK_EQ(request(&a, opcode, entry(mr, 0, length), (uintptr_t)b.buffer, whole->rkey),
				 IBV_WC_LOC_PROT_ERR);
		else
			CHECK(request(&a, opcode, in_buffer(&a, 0, length), 0, mr->rkey) != IBV_WC_SUCCESS);
		CHECK(!ibv_dereg_mr(mr) && !ibv_dereg_mr(whole));
	}
}

/* Leaves one region of each kind for the test to look at, and uses one afterwards. */
static void held(void)
{
	struct ibv_dm *dm = try_alloc_dm(context, 64);
	struct ibv_mr *mr;

	CHECK(dm && (mr = ibv_reg_dm_mr(b.pd, dm, 0, 40, DM_ACCESS)));
	CHECK(ibv_reg_dmabuf_mr(b.pd, 0, 1 << 26, 0x7000000, new_file(1 << 26, 0), 0));
	CHECK(ibv_alloc_null_mr(b.pd));
	connect_with_atomics(&a, &b);
	pause_at("registered");
	CHECK_REQUEST(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, in_buffer(&a, 0, 8), 0, mr->rkey);
	struct ibv_context *imported = ibv_import_device(dup(context->cmd_fd));

	CHECK(imported && (dm = ibv_import_dm(imported, dm->handle)));
	CHECK_EQ(dm_word(dm, 0), 1);
	ibv_unimport_dm(dm);
	CHECK_OK(ibv_close_device(imported));
}

/* The device may still read what is overwritten here. */
static void overwritten(void)
{
	struct ibv_dm *dm = try_alloc_dm(context, 64);
	struct ibv_mr *mr = ibv_reg_dm_mr(a.pd, dm, 0, 64, DM_ACCESS);
	struct ibv_sge sge = entry(mr, 0, 8);
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
					.send_flags = IBV_SEND_SIGNALED };

	connect_pair(&a, &b);
	post_recv(&b, 0, 0, 8);
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad));
	CHECK_OK(ibv_memcpy_to_dm(dm, 0, "too soon", 8));
	CHECK_COMPLETION(a.cq, 0, IBV_WC_SUCCESS);
}

#define FAILS_ONCE(call)                     \
	do {                                 \
		CHECK_REFUSED(call, ENOMEM); \
		CHECK(call);                 \
	} while (0)

/* The first of each call is to fail. */
static void failing(void)
{
	int fd = new_file(SIZE, 0), cmd_fd = dup(context->cmd_fd);
	struct ibv_context *imported;
	struct ibv_dm *dm;
	struct ibv_mr *mr;
	struct ibv_pd *pd;

	FAILS_ONCE(dm = try_alloc_dm(context, 64));
	FAILS_ONCE(mr = ibv_reg_dm_mr(a.pd, dm, 0, 64, DM_ACCESS));
	FAILS_ONCE(ibv_reg_dmabuf_mr(a.pd, 0, SIZE, 0, fd, 0));
	FAILS_ONCE(ibv_alloc_null_mr(a.pd));
	FAILS_ONCE(imported = ibv_import_device(cmd_fd));
	FAILS_ONCE(pd = ibv_import_pd(imported, a.pd->handle));
	FAILS_ONCE(ibv_import_mr(pd, mr->handle));
	FAILS_ONCE(ibv_import_dm(imported, dm->handle));
	CHECK_EQ(ibv_memcpy_to_dm(dm, 0, "refused.", 8), EINVAL);
	CHECK_EQ(ibv_memcpy_from_dm(a.buffer, dm, 0, 8), EINVAL);
	CHECK_EQ(dm_word(dm, 0), 0);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_free_dm(dm));
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){
		CASE(dm_traffic), CASE(dm_checks), CASE(null_region), CASE(dmabuf_traffic),
		CASE(dmabuf_checks), CASE(truncated), CASE(held), CASE(overwritten), CASE(failing), {} });
}
