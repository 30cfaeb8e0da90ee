/* Times that many MPI all-reduces of one number, or all-to-alls of 16 KiB, and checks the last. */
#include <mpi.h>

#include "check.h"

enum { BLOCK = 16 << 10 };

int main(int argc, char **argv)
{
	int rank, ranks, count, sum = 0;
	char *sent, *received;
	double start = 0;

	CHECK_EQ(MPI_Init(&argc, &argv), MPI_SUCCESS);
	CHECK(argc == 3 && (count = atoi(argv[2])) > 0);
	const int reduces = !strcmp(argv[1], "allreduce");

	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	CHECK((sent = malloc(ranks * BLOCK)) && (received = calloc(ranks, BLOCK)));
	memset(sent, rank + 1, ranks * BLOCK);
	/* The first rounds make the connections. */
	for (int round = -20; round < count; round++) {
		if (!round) {
			MPI_Barrier(MPI_COMM_WORLD);
			start = MPI_Wtime();
		}
		if (reduces)
			MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		else
			MPI_Alltoall(sent, BLOCK, MPI_CHAR, received, BLOCK, MPI_CHAR, MPI_COMM_WORLD);
	}
	const double seconds = (MPI_Wtime() - start) / count;

	for (int i = 0; !reduces && i < ranks * BLOCK; i++)
		CHECK_EQ(received[i], i / BLOCK + 1);
	CHECK(!reduces || sum == ranks * (ranks - 1) / 2);
	if (!rank)
		SAY("nanoseconds: %.0f", seconds * 1e9);
	return MPI_Finalize();
}
