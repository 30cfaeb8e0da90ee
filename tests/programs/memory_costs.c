/*
 * memory_costs MEASURE: prints the nanoseconds that one round of it takes.
 *   malloc, mmap            a small allocation and its release; a page mapped and unmapped
 *   malloc+mr, mmap+mr      the same, in a process that has a region elsewhere
 *   register, register-huge a region of 4 KiB or 64 GiB, registered and deregistered
 *   unmap, unmap-large      munmap of a region of 8 KiB or 64 MiB whose pages are all there
 */
#include "operations.h"

static struct ibv_pd *pd;

static long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static double time_allocations(int is_mapping)
{
	const int rounds = is_mapping ? 50000 : 10000000;
	long long start = now_ns();

	for (int i = 0; i < rounds; i++) {
		void *volatile block = is_mapping ? map_private(PAGE) : malloc(64);

		is_mapping ? (void)munmap(block, PAGE) : free(block);
	}
	return (double)(now_ns() - start) / rounds;
}

static double time_registration(size_t size)
{
	enum { ROUNDS = 5000 };
	void *memory = map_private(size);
	long long start = now_ns();

	for (int i = 0; i < ROUNDS; i++)
		CHECK_OK(ibv_dereg_mr(region(pd, memory, size, EVERY_RIGHT)));
	return (double)(now_ns() - start) / ROUNDS;
}

static double time_unmapping(size_t size, int rounds)
{
	long long total = 0;

	for (int i = 0; i < rounds; i++) {
		struct ibv_mr *mr = region(pd, memset(map_private(size), 1, size), size, EVERY_RIGHT);
		long long start = now_ns();

		CHECK_OK(munmap(mr->addr, size));
		total += now_ns() - start;
		CHECK_OK(ibv_dereg_mr(mr));
	}
	return (double)total / rounds;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 2);
	const char *measure = argv[1];
	double time;

	if (strcmp(measure, "malloc") && strcmp(measure, "mmap"))
		pd = open_side().pd;
	if (strstr(measure, "register"))
		time = time_registration(strstr(measure, "huge") ? 64 * GIB : PAGE);
	else if (strstr(measure, "unmap"))
		time = strstr(measure, "large") ? time_unmapping(64 << 20, 5) : time_unmapping(8192, 2000);
	else
		time = time_allocations(!!strstr(measure, "mmap"));
	SAY("nanoseconds: %f", time);
	return 0;
}
