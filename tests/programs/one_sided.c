/* MPI's put, get and accumulate of that many elements on the next rank, with every result checked. */
#include <mpi.h>
#include <stdint.h>

#include "check.h"

#define CHECK_MPI(call) CHECK_EQ(call, MPI_SUCCESS)

/* Differs by rank and place, so that lost or misplaced data shows. */
static int64_t term(int rank, int index)
{
	return (rank + 1LL) * 1000003 * (index + 1);
}

int main(int argc, char **argv)
{
	int64_t *terms, *fetched, *exposed;
	int rank, ranks, next, count;
	MPI_Win window;

	CHECK_MPI(MPI_Init(&argc, &argv));
	CHECK(argc == 2 && (count = atoi(argv[1])) > 0 && count < 1 << 28);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	next = (rank + 1) % ranks;
	CHECK(terms = calloc(count, sizeof(*terms)));
	CHECK(fetched = calloc(count, sizeof(*fetched)));
	CHECK(exposed = calloc(count, sizeof(*exposed)));
	for (int i = 0; i < count; i++)
		terms[i] = term(rank, i);
	CHECK_MPI(MPI_Win_create(exposed, count * sizeof(*exposed), sizeof(*exposed), MPI_INFO_NULL,
				 MPI_COMM_WORLD, &window));

	CHECK_MPI(MPI_Win_fence(0, window));
	CHECK_MPI(MPI_Put(terms, count, MPI_INT64_T, next, 0, count, MPI_INT64_T, window));
	CHECK_MPI(MPI_Win_fence(0, window));
	CHECK_MPI(MPI_Accumulate(terms, count, MPI_INT64_T, next, 0, count, MPI_INT64_T, MPI_SUM, window));
	CHECK_MPI(MPI_Win_fence(0, window));
	CHECK_MPI(MPI_Get(fetched, count, MPI_INT64_T, next, 0, count, MPI_INT64_T, window));
	CHECK_MPI(MPI_Win_fence(0, window));

	for (int i = 0; i < count; i++) {
		CHECK_EQ(fetched[i], 2 * term(rank, i));
		CHECK_EQ(exposed[i], 2 * term((rank + ranks - 1) % ranks, i));
	}
	CHECK_MPI(MPI_Win_free(&window));
	SAY("rank %d of %d: all elements are right", rank, ranks);
	return MPI_Finalize();
}
