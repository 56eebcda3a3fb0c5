// A broadcast fills the start of a buffer that is longer than the root's, and a buffer that is
// shorter gets MPI_ERR_TRUNCATE without harm to the other ranks. Run on any number of ranks.
#include <mpi.h>
#include <stdbool.h>

#include "../../tests/c/check.h"

#define OK(call) CHECK((call) == MPI_SUCCESS)

// On both sides of the lengths at which something changes: an announcement's own length, and the
// longest message that needs none, on one node and on several.
static const int LENS[] = {1, 7, 8, 9, 8192, 8193, 262144, 262145};

enum { KINDS = COUNT(LENS) };

static MPI_Datatype with_gap;

static void broadcast(MPI_Comm comm, int root, int len, int room, int step) {
    static unsigned seed;
    int me;
    OK(MPI_Comm_rank(comm, &me));
    if (me == root) room = len;
    unsigned own = seed + 1 + me % 100;
    uint8_t *bytes = patterned(room * step, own);
    for (int nth = 0; me == root && nth < len; nth++) bytes[nth * step] = pattern_at(nth, seed);
    int error = MPI_Bcast(bytes, room, step == 1 ? MPI_BYTE : with_gap, root, comm);
    CHECK(error == (room < len ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    for (int at = 0; at <= room * step; at++) {
        bool is_filled = at % step == 0 && at / step < len && at / step < room;
        CHECK(bytes[at] == (is_filled ? pattern_at(at / step, seed) : pattern_at(at, own)));
    }
    free(bytes);
    seed = (seed + 1) % KINDS;
}

// Every rank, and so every relay, has each length of buffer for each length of data.
static void any_lengths(MPI_Comm comm) {
    int me, size;
    OK(MPI_Comm_rank(comm, &me) || MPI_Comm_size(comm, &size));
    for (int sent = 0; sent < KINDS; sent++)
        for (int turn = 0; turn < KINDS; turn++)
            broadcast(comm, sent % size, LENS[sent], LENS[(turn + me) % KINDS], 1 + (turn + me / 2) % 3 / 2);
}

// The last rank takes another for the root, and can tell. Whether the root's data was short or
// long, the next call is the same one on all ranks.
static void ranks_that_disagree_on_the_root_can_go_on(int rank, int size) {
    static char bytes[300000];
    for (size_t len = 1; len <= sizeof bytes; len *= sizeof bytes) {
        int error = MPI_Bcast(bytes, len, MPI_BYTE, rank == size - 1, MPI_COMM_WORLD);
        CHECK(error == MPI_ERR_OTHER || (rank < size - 1 && error == MPI_SUCCESS));
        broadcast(MPI_COMM_WORLD, 0, 9, 9, 1);
    }
}

int main(int argc, char **argv) {
    int rank, size;
    OK(MPI_Init(&argc, &argv) || MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    OK(MPI_Comm_rank(MPI_COMM_WORLD, &rank) || MPI_Comm_size(MPI_COMM_WORLD, &size));
    OK(MPI_Type_create_resized(MPI_BYTE, 0, 2, &with_gap) || MPI_Type_commit(&with_gap));
    any_lengths(MPI_COMM_WORLD);
    // Two ranks and three, from all over the job, and the rest.
    MPI_Comm part;
    int colour = rank == 0 || rank == size - 1 ? 0 : rank == 1 || rank >= size - 3 ? 1 : 2;
    OK(MPI_Comm_split(MPI_COMM_WORLD, colour, rank, &part));
    any_lengths(part);
    ranks_that_disagree_on_the_root_can_go_on(rank, size);
    OK(MPI_Comm_free(&part) || MPI_Finalize());
    if (rank == 0) puts("passed");
}
