// What a program has finished with takes no memory, and is never seen again.
#include <malloc.h>
#include <sys/resource.h>

#include "test.h"

enum { MIB = 1 << 20 };

static long heap(void) {
    struct mallinfo2 now = mallinfo2();
    return now.uordblks + now.hblkhd;
}

static long peak(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

static void a_freed_type_is_gone_however_it_was_sent(void) {
    enum { STEPS = 200, BLOCKS = 1000 };
    static int places[BLOCKS], out[4 * BLOCKS], in[4 * BLOCKS];
    for (int n = 0; n < BLOCKS; n++) places[n] = 4 * n + n * n % 7 % 3;
    long before = 0;
    for (int step = -20; step < STEPS; step++) {
        if (step == 0) before = heap();
        MPI_Datatype type;
        MPI_Request request;
        OK(MPI_Type_create_indexed_block(BLOCKS, 1, places, MPI_INT, &type) ||
           MPI_Type_commit(&type));
        OK(MPI_Sendrecv(out, 1, type, peer, 0, in, 1, type, peer, 0, WORLD, NO_STATUS));
        OK(MPI_Ssend_init(out, 1, type, peer, 0, WORLD, &request) || MPI_Start(&request));
        OK(MPI_Request_free(&request) || MPI_Recv(in, 1, type, peer, 0, WORLD, NO_STATUS));
        OK(MPI_Irecv(in, 1, type, peer, 1, WORLD, &request) || MPI_Cancel(&request));
        OK(MPI_Wait(&request, NO_STATUS) || MPI_Type_free(&type));
    }
    CHECK(heap() - before < 2 * MIB);
}

// The sender frees its communicator after the receiver has, or before.
static void a_freed_communicators_messages_are_dropped(void) {
    enum { ROUNDS = 40, LEFT = 8 };
    static char stale[60000];
    long before = 0;
    for (int round = -2; round < ROUNDS; round++) {
        if (round == 0) before = heap();
        MPI_Comm comm;
        int got = -1, found;
        // Some rounds have other members, under the same id.
        OK(MPI_Comm_split(WORLD, round % 3 ? 0 : rank < peer ? rank : peer, 0, &comm));
        int to = round % 3 ? peer : peer > rank;
        OK(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, NO_STATUS));
        meet();
        OK(MPI_Sendrecv(&round, 1, MPI_INT, to, 0, &got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG,
                        comm, NO_STATUS));
        CHECK(!found && got == round);
        bool is_late = round % 2 && rank > peer;
        if (is_late) meet();
        for (int n = 0; n < LEFT; n++) OK(MPI_Send(stale, sizeof stale, MPI_BYTE, to, 0, comm));
        if (round % 2 == 0) meet();
        OK(MPI_Comm_free(&comm));
        if (round % 2 && !is_late) meet();
    }
    CHECK(heap() - before < 4 * MIB);
}

static void a_send_that_a_freed_communicator_strands_fails(void) {
    MPI_Comm comm;
    OK(MPI_Comm_dup(WORLD, &comm));
    if (rank < peer) CHECK(MPI_Ssend(NULL, 0, MPI_BYTE, peer, 0, comm) == MPI_ERR_OTHER);
    OK(MPI_Comm_free(&comm));
}

static void a_long_message_with_gaps_takes_no_copy(void) {
    enum { ROWS = 1 << 13, ROW = 1 << 12, PITCH = ROW + 64 };
    static int places[ROWS];
    uint8_t *grid = malloc(ROWS * PITCH);
    for (int row = 0; row < ROWS; row++) places[row] = row * PITCH + row * row % 7;
    MPI_Datatype types[2];
    OK(MPI_Type_vector(ROWS, ROW, PITCH, MPI_BYTE, &types[0]));
    OK(MPI_Type_create_indexed_block(ROWS, ROW, places, MPI_BYTE, &types[1]));
    for (int n = 0; n < 2; n++) {
        memset(grid, rank + 1, ROWS * PITCH);
        long before = peak();
        OK(MPI_Type_commit(&types[n]));
        if (rank < peer) OK(MPI_Send(grid, 1, types[n], peer, 0, WORLD));
        else OK(MPI_Recv(grid, 1, types[n], peer, 0, WORLD, NO_STATUS));
        CHECK(grid[ROWS * PITCH - 100] == (rank < peer ? rank : peer) + 1);
        CHECK(grid[ROWS * PITCH - 1] == rank + 1 && peak() - before < ROWS * ROW / 2);
        OK(MPI_Type_free(&types[n]));
    }
    free(grid);
}

enum { LEN = 4000 };

static int drain(void) {
    static char into[LEN];
    for (int got = 0, found;; got++) {
        OK(MPI_Iprobe(peer, 0, WORLD, &found, NO_STATUS));
        if (!found) return got;
        OK(MPI_Recv(into, LEN, MPI_BYTE, peer, 0, WORLD, NO_STATUS));
    }
}

static void ranks_that_send_and_receive_in_turn_pile_nothing_up(void) {
    enum { MESSAGES = 15000, SLOTS = 64 };
    static char out[LEN];
    MPI_Request requests[SLOTS];
    int got = 0, done;
    for (int n = 0; n < SLOTS; n++) requests[n] = MPI_REQUEST_NULL;
    long before = heap(), most = before;
    for (int n = 0; n < MESSAGES; n++) {
        while (MPI_Test(&requests[n % SLOTS], &done, NO_STATUS), !done) got += drain();
        OK(MPI_Isend(out, LEN, MPI_BYTE, peer, 0, WORLD, &requests[n % SLOTS]));
        if (n % 64 == 0 && heap() > most) most = heap();
        got += drain();
    }
    while (got < MESSAGES) got += drain();
    OK(MPI_Waitall(SLOTS, requests, NO_STATUSES));
    CHECK(most - before < 16 * MIB);
}

// Each rank has been in other communicators than its partner, under this id and under others.
static void members_agree_on_a_communicator_whatever_came_before(void) {
    MPI_Comm held[4], comm;
    for (size_t n = 0; n < COUNT(held); n++) {
        for (int flip = 1; flip < 4; flip++) {
            int partner = rank ^ flip, got = -1;
            OK(MPI_Comm_split(WORLD, rank < partner ? rank : partner, 0, &comm));
            OK(MPI_Sendrecv(&rank, 1, MPI_INT, partner > rank, 0, &got, 1, MPI_INT, partner > rank,
                            0, comm, NO_STATUS));
            CHECK(got == partner);
            OK(MPI_Comm_free(&comm));
        }
        OK(MPI_Comm_dup(WORLD, &held[n]));
    }
    for (size_t n = 0; n < COUNT(held); n++) OK(MPI_Comm_free(&held[n]));
}

int main(int argc, char **argv) {
    join(argc, argv);
    test_t *const tests[] = {
        a_long_message_with_gaps_takes_no_copy,
        a_freed_type_is_gone_however_it_was_sent,
        a_freed_communicators_messages_are_dropped,
        a_send_that_a_freed_communicator_strands_fails,
        ranks_that_send_and_receive_in_turn_pile_nothing_up,
    };
    // On two nodes the second partner is remote, and on one it is like the first.
    run_at(2, tests, COUNT(tests));
    members_agree_on_a_communicator_whatever_came_before();
    return leave();
}
