/* More ranks than CPUs, under any MPI: the time of a halo exchange round a ring, and of an
 * allreduce. Each line is a row's name, its median over the rounds, and the unit. Every payload is
 * checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 7, STEPS = 1000, WORDS = 512 };
static int rank, size;

static int halo(long step) {
    static long out[WORDS], in[2][WORDS];
    int sides[] = {(rank + size - 1) % size, (rank + 1) % size};
    MPI_Request requests[4];
    out[WORDS - 1] = step + rank;
    for (int n = 0; n < 2; n++)
        MPI_Irecv(in[n], WORDS, MPI_LONG, sides[n], n, MPI_COMM_WORLD, &requests[n]);
    for (int n = 0; n < 2; n++)
        MPI_Isend(out, WORDS, MPI_LONG, sides[n], !n, MPI_COMM_WORLD, &requests[2 + n]);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    return in[0][WORDS - 1] == step + sides[0] && in[1][WORDS - 1] == step + sides[1];
}

static int allreduce(long step) {
    long sum;
    MPI_Allreduce(&step, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return sum == step * size;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void row(const char *name, int (*take_step)(long)) {
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (long step = 0; step < STEPS; step++)
            if (!take_step(step))
                fprintf(stderr, "wrong payload in %s\n", name), MPI_Abort(MPI_COMM_WORLD, 1);
        seconds[round] = MPI_Wtime() - start;
    }
    qsort(seconds, ROUNDS, sizeof *seconds, ascending);
    if (rank == 0) printf("%s\t%.1f\tus\n", name, seconds[ROUNDS / 2] / STEPS * 1e6);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    row("halo_4096", halo);
    row("allreduce_8", allreduce);
    return MPI_Finalize();
}
