/*
 * The verbs of rdma-core 59 and later. tests/packages/one-release compiles this with each release's
 * headers, and defines HAS_DM_EXPORT if those have ibv_dm_export_dmabuf_fd.
 */
#include "regions.h"

enum { BY_FD = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA };

#define REG_MR_EX(...) \
	ibv_reg_mr_ex(b.pd, &(struct ibv_mr_init_attr){ .length = 8, .access = ALL_ACCESS, __VA_ARGS__ })

static void write_to(struct ibv_mr *mr, uint64_t address)
{
	CHECK(mr);
	++*(uint64_t *)a.buffer;
	CHECK_REQUEST(&a, IBV_WR_RDMA_WRITE, in_buffer(&a, 0, 8), address, mr->rkey);
	CHECK_OK(ibv_dereg_mr(mr));
}

static void all(void)
{
	static _Alignas(SIZE) uint64_t word;
	int fd = memfd_create("buffer", 0);

	connect_pair(&a, &b);
	write_to(REG_MR_EX(.comp_mask = IBV_REG_MR_MASK_ADDR, .addr = &word, .iova = 1), (uintptr_t)&word);
	CHECK_EQ(word, 1);
	write_to(REG_MR_EX(.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA, .addr = &word), 0);
	CHECK_EQ(word, 2);
	CHECK_OK(ftruncate(fd, SIZE));
	write_to(REG_MR_EX(.comp_mask = BY_FD, .fd = fd, .fd_offset = 16, .iova = 0x10010), 0x10010);
	CHECK(pread(fd, &word, 8, 16) == 8 && word == 3);

	CHECK_REFUSED(REG_MR_EX(.comp_mask = 0), EINVAL);
	CHECK_REFUSED(REG_MR_EX(.comp_mask = BY_FD | IBV_REG_MR_MASK_ADDR, .fd = fd, .addr = &word), EINVAL);
	CHECK_REFUSED(REG_MR_EX(.comp_mask = BY_FD & ~IBV_REG_MR_MASK_IOVA, .fd = fd), EINVAL);
	CHECK_REFUSED(REG_MR_EX(.comp_mask = BY_FD, .fd = -1), EBADF);
	CHECK_REFUSED(REG_MR_EX(.comp_mask = BY_FD | IBV_REG_MR_MASK_DMAH, .fd = fd), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_dmah(context, &(struct ibv_dmah_init_attr){ 0 }), EOPNOTSUPP);

#ifdef HAS_DM_EXPORT
	struct ibv_dm *dm = try_alloc_dm(context, 64);

	CHECK(dm && (fd = ibv_dm_export_dmabuf_fd(dm)) >= 0);
	write_to(ibv_reg_dmabuf_mr(b.pd, 8, 8, 8, fd, ALL_ACCESS), 8);
	CHECK_EQ(dm_word(dm, 8), 4);
#endif
}

int main(int argc, char **argv)
{
	return run_named(argc, argv, (struct named_case[]){ CASE(all), {} });
}
