// Three ranks wait for the last, which is late, and so report a stall.
#include <unistd.h>

#include "test.h"

int main(int argc, char **argv) {
    MPI_Comm backwards;
    MPI_Request request;
    join(argc, argv);
    OK(MPI_Comm_split(WORLD, 0, -rank, &backwards) || MPI_Comm_set_name(backwards, "backwards"));
    if (rank == 0) {
        OK(MPI_Recv(NULL, 0, MPI_INT, 0, 7, backwards, NO_STATUS));
        OK(MPI_Recv(&peer, 1, MPI_INT, 1, 8, backwards, NO_STATUS));
    } else if (rank == 1) {
        OK(MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request));
        OK(MPI_Wait(&request, NO_STATUS));
    } else if (rank == 2) {
        OK(MPI_Send(&rank, 1, MPI_INT, 3, 8, backwards));
    } else {
        usleep(1500000);
        OK(MPI_Send(NULL, 0, MPI_INT, 3, 7, backwards) || MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD));
    }
    meet();
    return leave();
}
