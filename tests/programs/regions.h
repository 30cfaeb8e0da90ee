/* What the programs that test device memory, dma-bufs and imports share. */
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "objects.h"

enum { DM_ACCESS = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_ZERO_BASED };

static inline struct ibv_dm *try_alloc_dm(struct ibv_context *on, size_t length)
{
	return ibv_alloc_dm(on, &(struct ibv_alloc_dm_attr){ .length = length });
}

static inline size_t max_dm_size(void)
{
	struct ibv_device_attr_ex attr;

	CHECK_OK(ibv_query_device_ex(context, NULL, &attr));
	return attr.max_dm_size;
}

static inline uint64_t dm_word(struct ibv_dm *dm, uint64_t offset)
{
	uint64_t word;

	CHECK_OK(ibv_memcpy_from_dm(&word, dm, offset, sizeof(word)));
	return word;
}

static inline int open_files(void)
{
	DIR *fds = opendir("/proc/self/fd");
	int count = 0;

	CHECK(fds);
	while (readdir(fds))
		count++;
	closedir(fds);
	return count;
}

/* Connects two endpoints of this process, and lets `target` serve atomics too. */
static inline void connect_with_atomics(struct endpoint *e, struct endpoint *target)
{
	struct ibv_qp_attr attr = { .qp_access_flags = ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC };

	connect_pair(e, target);
	CHECK_OK(ibv_modify_qp(target->qp, &attr, IBV_QP_ACCESS_FLAGS));
}

static inline struct ibv_sge entry(struct ibv_mr *mr, uint64_t address, uint32_t length)
{
	return (struct ibv_sge){ address, length, mr->lkey };
}

static inline struct ibv_sge in_buffer(struct endpoint *e, size_t offset, uint32_t length)
{
	return entry(e->mr, (uintptr_t)e->buffer + offset, length);
}

/* Carries out one request, and gives its status. An atomic adds 1. */
static inline int request(struct endpoint *e, enum ibv_wr_opcode opcode, struct ibv_sge local,
			  uint64_t address, uint32_t rkey)
{
	struct ibv_send_wr *bad, wr = { .sg_list = &local, .num_sge = 1, .opcode = opcode,
					.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { address, rkey } };

	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = rkey;
	}
	CHECK_OK(ibv_post_send(e->qp, &wr, &bad));
	return next_completion(e->cq).status;
}
#define CHECK_REQUEST(...) CHECK_EQ(request(__VA_ARGS__), IBV_WC_SUCCESS)
