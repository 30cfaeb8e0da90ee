/* MPI all-reduces from one element up to the number given, with every result checked. */
#include <mpi.h>
#include <stdint.h>

#include "check.h"

/* Differs by rank, place and round, so that lost, misplaced or stale data changes a sum. */
static int64_t term(int rank, int index, int count)
{
	return (rank + 1LL) * 1000003 * (index + 1) + count;
}

static void reduce(int rank, int ranks, int count)
{
	int64_t *terms = calloc(count, sizeof(*terms)), *sums = calloc(count, sizeof(*sums));

	CHECK(terms && sums);
	for (int i = 0; i < count; i++)
		terms[i] = term(rank, i, count);
	CHECK_EQ(MPI_Allreduce(terms, sums, count, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD), MPI_SUCCESS);
	for (int i = 0; i < count; i++) {
		int64_t sum = 0;

		for (int other = 0; other < ranks; other++)
			sum += term(other, i, count);
		CHECK_EQ(sums[i], sum);
	}
	free(terms);
	free(sums);
}

int main(int argc, char **argv)
{
	int rank, ranks, most;

	CHECK_EQ(MPI_Init(&argc, &argv), MPI_SUCCESS);
	CHECK(argc == 2 && (most = atoi(argv[1])) > 0 && most < 1 << 28);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= most; count *= 4)
		reduce(rank, ranks, count);
	SAY("rank %d of %d: all sums are right", rank, ranks);
	return MPI_Finalize();
}
