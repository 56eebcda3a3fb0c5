// A rank that dies is an error for the calls that need it, and for no other. Run on four ranks,
// under a launcher that lets the survivors go on.
#include <mpi.h>
#include <signal.h>
#include <unistd.h>

#include "../../tests/c/check.h"

#define OK(call) CHECK((call) == MPI_SUCCESS)
#define FAILS(call) CHECK((call) == MPI_ERR_OTHER)
#define WORLD MPI_COMM_WORLD
#define NO_STATUS MPI_STATUS_IGNORE

enum { VICTIM = 3, LONG = 1 << 20 };

int main(int argc, char **argv) {
    int rank, got;
    MPI_Comm living;
    OK(MPI_Init(&argc, &argv) || MPI_Comm_rank(WORLD, &rank));
    OK(MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN));
    OK(MPI_Comm_split(WORLD, rank == VICTIM, rank, &living));
    if (rank == VICTIM) {
        for (int n = 0; n < VICTIM; n++) OK(MPI_Recv(NULL, 0, MPI_INT, n, 0, WORLD, NO_STATUS));
        raise(SIGKILL);
    }

    MPI_Request anyone, anyone_living, send;
    OK(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &anyone));
    OK(MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 1, living, &anyone_living));
    OK(MPI_Isend(patterned(LONG, 0), LONG, MPI_BYTE, VICTIM, 1, WORLD, &send));
    OK(MPI_Send(NULL, 0, MPI_INT, VICTIM, 0, WORLD));

    FAILS(MPI_Recv(NULL, 0, MPI_INT, VICTIM, 1, WORLD, NO_STATUS));
    FAILS(MPI_Wait(&send, NO_STATUS));
    FAILS(MPI_Wait(&anyone, NO_STATUS));
    FAILS(MPI_Send(NULL, 0, MPI_INT, VICTIM, 1, WORLD));
    FAILS(MPI_Probe(VICTIM, 1, WORLD, NO_STATUS));
    FAILS(MPI_Barrier(WORLD));
    // Open MPI chooses this error.
    CHECK(MPI_Comm_dup(WORLD, &(MPI_Comm){0}) != MPI_SUCCESS);
    FAILS(MPI_Allreduce(&rank, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD));
    FAILS(MPI_Bcast(&(int){0}, 1, MPI_INT, VICTIM, WORLD));
    FAILS(MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, patterned(LONG, 0), LONG / 4, MPI_BYTE, WORLD));
    MPI_Request started;
    OK(MPI_Ibarrier(WORLD, &started));
    FAILS(MPI_Wait(&started, NO_STATUS));
    // No result of these depends on the last rank.
    int value = rank, sum;
    OK(MPI_Bcast(&value, 1, MPI_INT, 1, WORLD) || MPI_Scan(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD));
    CHECK(value == 1 && sum == rank * (rank + 1) / 2);

    OK(MPI_Barrier(living));
    OK(MPI_Send(&rank, 1, MPI_INT, (rank + 1) % VICTIM, 1, living));
    OK(MPI_Wait(&anyone_living, NO_STATUS));
    CHECK((got + 1) % VICTIM == rank);
    CHECK(write(STDOUT_FILENO, "survived\n", 9) == 9);
    // MPI_Finalize would wait for the dead, and leaving early would fail the others.
    OK(MPI_Barrier(living));
    _exit(0);
}
