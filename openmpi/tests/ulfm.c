// Open MPI 5's fault tolerance: revocation, agreement and shrinking, before and after ranks die.
// Run on four ranks, with `--with-ft ulfm`. Two survive.
#include <signal.h>
#include <unistd.h>

#include "test.h"

#include <mpi-ext.h>

#define REVOKED(call) CHECK((call) == MPIX_ERR_REVOKED)
#define FAILED(call) CHECK((call) == MPIX_ERR_PROC_FAILED)

enum { LONG = 1 << 20 };

static char out[LONG], in[LONG];

static MPI_Comm duplicate(MPI_Comm comm) {
    MPI_Comm copy;
    int all = 1;
    OK(MPI_Comm_dup(comm, &copy));
    // Nobody revokes it before all have it.
    OK(MPIX_Comm_agree(copy, &all));
    return copy;
}

// Shrinks a communicator, and checks the new one with messages and a collective.
static MPI_Comm shrink(MPI_Comm comm, int survivors) {
    MPI_Comm rest;
    int me, size, total, flag = ~(1 << rank);
    OK(MPIX_Comm_shrink(comm, &rest) || MPI_Comm_size(rest, &size) || MPI_Comm_rank(rest, &me));
    CHECK(size == survivors && me == rank);
    for (int distance = 1; distance < size; distance++)
        for (int nth = 0; nth < 10; nth++)
            OK(MPI_Sendrecv(out, nth ? 8 : LONG, MPI_BYTE, (me + distance) % size, distance, in,
                            LONG, MPI_BYTE, MPI_ANY_SOURCE, distance, rest, NO_STATUS));
    OK(MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, rest) || MPIX_Comm_agree(rest, &flag));
    CHECK(total == size * (size - 1) / 2 && flag == ~((1 << size) - 1));
    return rest;
}

// Each of these waits for rank 0, which never takes part.
static int wait_in(int kind, MPI_Comm comm) {
    MPI_Request request;
    MPI_Message message;
    int done = 0, error = MPI_SUCCESS;
    switch (kind) {
    case 0: return MPI_Recv(in, 1, MPI_BYTE, 0, 0, comm, NO_STATUS);
    case 1: return MPI_Recv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, 0, comm, NO_STATUS);
    case 2: return MPI_Send(out, LONG, MPI_BYTE, 0, 0, comm);
    case 3: return MPI_Ssend(out, 1, MPI_BYTE, 0, 0, comm);
    case 4: return MPI_Probe(0, 0, comm, NO_STATUS);
    case 5: return MPI_Mprobe(MPI_ANY_SOURCE, 0, comm, &message, NO_STATUS);
    case 6: return MPI_Barrier(comm);
    case 7: return MPI_Bcast(in, LONG, MPI_BYTE, 0, comm);
    case 8: return MPI_Allreduce(out, in, LONG, MPI_BYTE, MPI_BOR, comm);
    case 9: return MPI_Ibarrier(comm, &request) ?: MPI_Wait(&request, NO_STATUS);
    case 10:
        OK(MPI_Irecv(in, 1, MPI_BYTE, 0, 0, comm, &request));
        while (!done && !error) error = MPI_Test(&request, &done, NO_STATUS);
        return error;
    default:
        OK(MPI_Recv_init(in, 1, MPI_BYTE, 0, 0, comm, &request) || MPI_Start(&request));
        return MPI_Wait(&request, NO_STATUS);
    }
}

static void a_revocation_ends_every_kind_of_wait(void) {
    for (int kind = 0; kind < 12; kind++) {
        MPI_Comm comm = duplicate(WORLD);
        if (rank == 0) {
            usleep(10000);
            OK(MPIX_Comm_revoke(comm));
        }
        // The second call begins after the revocation.
        if (rank > 0) REVOKED(wait_in(kind, comm));
        REVOKED(wait_in(kind, comm));
        int flag = 1;
        OK(MPIX_Comm_agree(comm, &flag) || MPI_Comm_free(&comm));
    }
}

static void a_revoked_communicator_delivers_nothing_and_can_be_shrunk(void) {
    static char room[LONG + MPI_BSEND_OVERHEAD];
    MPI_Comm comm = duplicate(WORLD);
    MPI_Request request;
    int found = 0;
    OK(MPI_Buffer_attach(room, sizeof room) || MPI_Bsend(out, LONG, MPI_BYTE, rank ^ 2, 1, comm));
    OK(MPI_Send(out, 1, MPI_BYTE, rank ^ 2, 0, comm) || MPI_Probe(rank ^ 2, 0, comm, NO_STATUS));
    meet();
    if (rank == 3) OK(MPIX_Comm_revoke(comm));
    // This waits until the buffered send has ended.
    OK(MPI_Buffer_detach(&(void *){0}, &(int){0}));
    while (!found) OK(MPI_Iprobe(0, 0, WORLD, &found, NO_STATUS) || MPIX_Comm_is_revoked(comm, &found));
    REVOKED(MPI_Iprobe(rank ^ 2, 0, comm, &found, NO_STATUS));
    OK(MPI_Irecv(in, 1, MPI_BYTE, rank ^ 2, 0, comm, &request));
    REVOKED(MPI_Wait(&request, NO_STATUS));
    OK(MPI_Isend(out, 1, MPI_BYTE, rank ^ 2, 0, comm, &request));
    REVOKED(MPI_Wait(&request, NO_STATUS));
    MPI_Comm rest = shrink(comm, 4);
    OK(MPI_Comm_free(&rest) || MPI_Comm_free(&comm));
}

// The ranks hear of the revocation at different points, often in the middle of a message.
static void a_revocation_in_the_middle_of_traffic_is_the_only_error(void) {
    for (int turn = 0; turn < 12; turn++) {
        MPI_Comm comm = duplicate(WORLD), copy;
        int error = MPI_SUCCESS;
        for (int step = 0; !error; step++) {
            if (rank == turn % 4 && step == turn / 2) OK(MPIX_Comm_revoke(comm));
            if (step % 3 == 0) error = MPI_Alltoall(out, LONG / 4, MPI_BYTE, in, LONG / 4, MPI_BYTE, comm);
            else if (step % 3 == 1)
                error = MPI_Sendrecv(out, LONG, MPI_BYTE, (rank + 1) % 4, 0, in, LONG, MPI_BYTE,
                                     (rank + 3) % 4, 0, comm, NO_STATUS);
            else error = MPI_Bcast(in, LONG, MPI_BYTE, turn % 3, comm);
        }
        REVOKED(error);
        copy = shrink(comm, 4);
        OK(MPI_Comm_free(&copy) || MPI_Comm_free(&comm));
    }
}

// Some ranks may have got further with a duplicate than others. The next communicator has the same
// id and members.
static void a_revocation_may_interrupt_the_making_of_a_communicator(void) {
    for (int turn = 0; turn < 40; turn++) {
        MPI_Comm comm = duplicate(WORLD), copy;
        int error = MPI_SUCCESS;
        for (int step = 0; !error; step++) {
            if (rank == turn % 4 && step == turn % 3) OK(MPIX_Comm_revoke(comm));
            error = MPI_Comm_dup(comm, &copy) ?: MPI_Comm_free(&copy);
        }
        // Open MPI sometimes loses the cause, over its own PML too.
        CHECK(error == MPIX_ERR_REVOKED || error == MPI_ERR_OTHER);
        copy = shrink(comm, 4);
        OK(MPI_Comm_free(&copy) || MPI_Comm_free(&comm));
    }
}

static void an_intercommunicator_can_be_revoked(void) {
    MPI_Comm half, both;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    OK(MPI_Comm_split(WORLD, rank / 2, rank, &half));
    OK(MPI_Intercomm_create(half, 0, WORLD, rank < 2 ? 2 : 0, 0, &both));
    OK(MPI_Irecv(in, 1, MPI_BYTE, 0, 0, both, &requests[0]));
    OK(MPI_Isend(out, LONG, MPI_BYTE, 1, 1, both, &requests[1]));
    meet();
    if (rank == 1) OK(MPIX_Comm_revoke(both));
    REVOKED(MPI_Barrier(both));
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
    for (int nth = 0; nth < 2; nth++) REVOKED(statuses[nth].MPI_ERROR);
    OK(MPI_Barrier(half) || MPI_Comm_free(&both) || MPI_Comm_free(&half));
}

static MPI_Comm a_death_fails_what_needs_the_dead(void) {
    enum { VICTIM = 3 };
    MPI_Comm comm = duplicate(WORLD);
    if (rank == VICTIM) {
        for (int from = 0; from < VICTIM; from++) OK(MPI_Recv(NULL, 0, MPI_INT, from, 0, comm, NO_STATUS));
        raise(SIGKILL);
    }
    MPI_Request anyone, send;
    MPI_Group dead;
    int got = -1, flag = 1, count, found;
    OK(MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 2, comm, &anyone));
    OK(MPI_Isend(out, LONG, MPI_BYTE, VICTIM, 1, comm, &send));
    OK(MPI_Send(NULL, 0, MPI_INT, VICTIM, 0, comm));
    FAILED(rank == 0   ? MPI_Recv(NULL, 0, MPI_INT, VICTIM, 1, comm, NO_STATUS)
           : rank == 1 ? MPI_Probe(VICTIM, 1, comm, NO_STATUS)
                       : MPI_Barrier(comm));
    OK(MPIX_Comm_get_failed(comm, &dead) || MPI_Group_size(dead, &count) || MPI_Group_free(&dead));
    CHECK(count == 1);
    FAILED(MPI_Wait(&send, NO_STATUS));
    FAILED(MPI_Send(NULL, 0, MPI_INT, VICTIM, 1, comm));
    FAILED(MPI_Allreduce(&rank, &count, 1, MPI_INT, MPI_SUM, comm));
    FAILED(MPI_Probe(MPI_ANY_SOURCE, 1, comm, NO_STATUS));
    CHECK(MPI_Wait(&anyone, NO_STATUS) == MPIX_ERR_PROC_FAILED_PENDING);
    FAILED(MPIX_Comm_agree(comm, &flag));

    // Once the failure is acknowledged, the receive from any source goes on.
    OK(MPIX_Comm_ack_failed(comm, 4, &count) || MPIX_Comm_agree(comm, &flag));
    OK(MPI_Iprobe(MPI_ANY_SOURCE, 1, comm, &found, NO_STATUS));
    OK(MPI_Ssend(&rank, 1, MPI_INT, (rank + 1) % VICTIM, 2, comm) || MPI_Wait(&anyone, NO_STATUS));
    CHECK((got + 1) % VICTIM == rank && !found);
    MPI_Comm rest = shrink(comm, VICTIM);
    OK(MPI_Comm_free(&comm));
    return rest;
}

// What programs do: whoever meets an error revokes, and all go on in a smaller communicator.
static void survivors_recover_from_a_death_in_a_collective(MPI_Comm comm) {
    int error = MPI_SUCCESS;
    for (int step = 0; !error; step++) {
        if (rank == 2 && step == 3) raise(SIGKILL);
        error = MPI_Allreduce(out, in, LONG, MPI_BYTE, MPI_BOR, comm);
    }
    CHECK(error == MPIX_ERR_PROC_FAILED || error == MPIX_ERR_REVOKED);
    OK(MPIX_Comm_revoke(comm));
    MPI_Comm rest = shrink(comm, 2);
    OK(MPI_Comm_free(&rest) || MPI_Comm_free(&comm));
}

int main(int argc, char **argv) {
    join(argc, argv);
    a_revocation_ends_every_kind_of_wait();
    a_revoked_communicator_delivers_nothing_and_can_be_shrunk();
    a_revocation_in_the_middle_of_traffic_is_the_only_error();
    a_revocation_may_interrupt_the_making_of_a_communicator();
    an_intercommunicator_can_be_revoked();
    survivors_recover_from_a_death_in_a_collective(a_death_fails_what_needs_the_dead());
    OK(MPI_Finalize());
    puts("survived");
    return 0;
}
