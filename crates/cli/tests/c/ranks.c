/* A two-rank MPI job that checks what it receives, from one byte to beyond the eager limit. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define LARGEST (1 << 20)

static unsigned char pattern(int rank, int size, int offset)
{
	return rank * 101 + size + offset * 7 + (offset >> 8);
}

static int exchange(int rank, int size)
{
	static unsigned char sent[LARGEST], received[LARGEST];
	int peer = 1 - rank, wrong = 0;

	for (int offset = 0; offset < size; offset++)
		sent[offset] = pattern(rank, size, offset);
	MPI_Sendrecv(sent, size, MPI_BYTE, peer, 0, received, size, MPI_BYTE, peer, 0,
		     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int offset = 0; offset < size; offset++)
		wrong += received[offset] != pattern(peer, size, offset);
	return wrong;
}

int main(int argc, char **argv)
{
	int rank, term, sum, wrong = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int size = 1; size <= LARGEST; size *= 4)
		wrong += exchange(rank, size);
	term = rank + 20;
	MPI_Allreduce(&term, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	printf("rank %d: sum %d, %d wrong bytes\n", rank, sum, wrong);
	MPI_Finalize();
	return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
