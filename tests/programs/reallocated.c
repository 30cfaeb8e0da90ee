/*
 * Two MPI ranks exchange buffers that are freed and allocated again for every message. The
 * registration cache keeps its regions meanwhile, and must find them as hardware leaves them.
 */
#include <malloc.h>
#include <mpi.h>
#include <stdint.h>

#include "check.h"

int main(int argc, char **argv)
{
	/* Chunks of the heap, and chunks with a mapping of their own. */
	static const int counts[] = { 12 << 10, 12 << 10, 100 << 10, 25 << 10, 5 << 20, 100 << 10 };
	int rank;

	CHECK_EQ(MPI_Init(&argc, &argv), MPI_SUCCESS);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int round = 0; round < 36; round++) {
		int count = counts[round % 6] / (round < 18 ? 1 : 2), peer = 1 - rank;
		int64_t *out = malloc(count * sizeof(*out)), *in = malloc(count * sizeof(*in));

		/* The second buffer is registered where it is, and may then move. */
		for (int pass = 0; pass < 2; pass++) {
			CHECK(out && in);
			for (int i = 0; i < count; i++)
				out[i] = (int64_t)i << 16 | round << 2 | pass << 1 | rank;
			CHECK_EQ(MPI_Sendrecv(out, count, MPI_INT64_T, peer, 0, in, count, MPI_INT64_T,
					      peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), MPI_SUCCESS);
			for (int i = 0; i < count; i++)
				CHECK_EQ(in[i], (int64_t)i << 16 | round << 2 | pass << 1 | peer);
			in = realloc(in, 2 * count * sizeof(*in));
		}
		free(in);
		free(out);
		if (round % 4 == 3)
			malloc_trim(0);
	}
	SAY("rank %d: all messages are right", rank);
	return MPI_Finalize();
}
