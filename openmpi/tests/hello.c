// The least program that needs a working transport.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int one = 1, ranks;
    MPI_Init(&argc, &argv);
    MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d ranks\n", ranks);
    return MPI_Finalize();
}
