/*
 * bare_copy memcpy|process_vm_writev SIZE COUNT
 *
 * Prints the mean time of one copy, in nanoseconds.
 */
// cc: -O2
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

static char *from, *to;
static size_t size;
static pid_t child;

/* Written to, so that it has pages of its own. */
static char *buffer(int fill)
{
	void *memory;

	CHECK_OK(posix_memalign(&memory, sysconf(_SC_PAGESIZE), size));
	return memset(memory, fill, size);
}

static void copy_here(void)
{
	memcpy(to, from, size);
	/* Keeps the compiler from dropping a copy that nothing reads. */
	__asm__ volatile("" ::: "memory");
}

static void copy_to_child(void)
{
	struct iovec local = { from, size }, remote = { to, size };

	CHECK_EQ(process_vm_writev(child, &local, 1, &remote, 1, 0), size);
}

static double mean_ns(void (*copy)(void), long count)
{
	struct timespec start, end;

	for (long i = 0; i <= count / 10; i++)
		copy();
	clock_gettime(CLOCK_MONOTONIC, &start);
	for (long i = 0; i < count; i++)
		copy();
	clock_gettime(CLOCK_MONOTONIC, &end);
	return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / count;
}

/* The target is a child, which Yama allows. It sleeps until the pipe closes. */
static double mean_ns_to_child(long count)
{
	int done[2], status;
	char byte;

	CHECK_OK(pipe(done));
	CHECK((child = fork()) >= 0);
	if (!child) {
		close(done[1]);
		_exit(read(done[0], &byte, 1) || memcmp(to, from, size));
	}
	double mean = mean_ns(copy_to_child, count);

	close(done[1]);
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
	return mean;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 4);
	long count = atol(argv[3]);

	CHECK(count > 0 && atol(argv[2]) > 0);
	size = atol(argv[2]);
	from = buffer(1);
	to = buffer(2);
	if (!strcmp(argv[1], "memcpy"))
		SAY("nanoseconds: %f", mean_ns(copy_here, count));
	else if (!strcmp(argv[1], "process_vm_writev"))
		SAY("nanoseconds: %f", mean_ns_to_child(count));
	else
		FAIL("no way to copy is called %s", argv[1]);
	return 0;
}
