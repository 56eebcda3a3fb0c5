// MPI's point-to-point rules, as the plug-in must keep them. Run on four ranks. Each test runs
// once for each partner, so on two nodes it covers shared memory, the fabric and the rank itself.
#include <limits.h>
#include <pthread.h>

#include "test.h"

typedef int start_send_t(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
typedef int send_t(const void *, int, MPI_Datatype, int, int, MPI_Comm);

static bool is_message(const MPI_Status *status, int source, int tag, size_t len) {
    int count;
    OK(MPI_Get_count(status, MPI_BYTE, &count));
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && (size_t)count == len;
}

static void all_four_modes_carry_every_length(void) {
    send_t *sends[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    start_send_t *starts[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    for (size_t nth = 0; nth < COUNT(LENGTHS) * 8; nth++) {
        size_t len = LENGTHS[nth / 8];
        uint8_t *out = patterned(len, rank + nth), *in = patterned(len, 99);
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Status statuses[2];
        OK(MPI_Irecv(in, len + 1, MPI_BYTE, peer, 1, WORLD, &requests[0]));
        meet();
        if (nth % 8 < 4) OK(sends[nth % 4](out, len, MPI_BYTE, peer, 1, WORLD));
        else OK(starts[nth % 4](out, len, MPI_BYTE, peer, 1, WORLD, &requests[1]));
        OK(MPI_Waitall(2, requests, statuses));
        CHECK(is_message(statuses, peer, 1, len) && has_pattern(in, len, peer + nth));
        CHECK(in[len] == pattern_at(len, 99));
        free(out), free(in);
    }
}

static void a_synchronous_send_waits_and_a_buffered_one_does_not(void) {
    enum { LEN = 1 << 20 };
    uint8_t *bytes = patterned(LEN, rank);
    MPI_Request request;
    int done;
    OK(MPI_Issend(NULL, 0, MPI_BYTE, peer, 1, WORLD, &request));
    OK(MPI_Bsend(bytes, LEN, MPI_BYTE, peer, 2, WORLD));
    memset(bytes, 0, LEN);
    OK(MPI_Recv(bytes, LEN, MPI_BYTE, peer, 2, WORLD, NO_STATUS));
    OK(MPI_Test(&request, &done, NO_STATUS));
    CHECK(!done && has_pattern(bytes, LEN, peer));
    meet();
    OK(MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, WORLD, NO_STATUS));
    OK(MPI_Wait(&request, NO_STATUS));
    free(bytes);
}

static void a_column_lands_in_another_and_a_short_one_leaves_the_rest(void) {
    enum { ROWS = 40000 };
    static int out[ROWS][3], in[ROWS][3];
    for (int rows = 4; rows <= ROWS; rows *= 100) {
        MPI_Datatype most, column;
        OK(MPI_Type_vector(rows - 1, 1, 3, MPI_INT, &most) || MPI_Type_commit(&most));
        OK(MPI_Type_vector(rows, 1, 3, MPI_INT, &column) || MPI_Type_commit(&column));
        memset(in, 0, sizeof in);
        for (int row = 0; row < rows; row++) out[row][0] = row * 7 + rank;
        OK(MPI_Sendrecv(out, 1, most, peer, 1, &in[0][2], 1, column, peer, 1, WORLD, NO_STATUS));
        for (int row = 0; row < rows; row++)
            CHECK(!in[row][0] && !in[row][1] && in[row][2] == (row < rows - 1) * (row * 7 + peer));
        OK(MPI_Type_free(&most) || MPI_Type_free(&column));
    }
}

// The middle two of four items, or the last and then the second.
static MPI_Datatype two_of_four(bool contiguous) {
    MPI_Datatype type;
    int places[] = {contiguous ? 1 : 3, contiguous ? 2 : 1};
    OK(MPI_Type_create_indexed_block(2, 1, places, MPI_INT, &type) || MPI_Type_commit(&type));
    return type;
}

static void a_type_starts_at_its_lower_bound(void) {
    MPI_Datatype type = two_of_four(true);
    int out[] = {1, 2, 3, 4}, in[2][4] = {0};
    MPI_Request requests[3];
    OK(MPI_Irecv(in[0], 1, type, peer, 1, WORLD, &requests[0]));
    OK(MPI_Irecv(in[1], 2, MPI_INT, peer, 1, WORLD, &requests[1]));
    OK(MPI_Send(out, 1, type, peer, 1, WORLD));
    OK(MPI_Isend(out, 1, type, peer, 1, WORLD, &requests[2]));
    OK(MPI_Waitall(3, requests, MPI_STATUSES_IGNORE));
    CHECK(!memcmp(in, (int[]){0, 2, 3, 0, 2, 3, 0, 0}, sizeof in));
    OK(MPI_Type_free(&type));
}

static void persistent_requests_carry_new_data_each_time(void) {
    start_send_t *inits[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    for (size_t nth = 0; nth < 2 * COUNT(inits); nth++) {
        MPI_Datatype type = two_of_four(nth % 2);
        int out[4], in[4] = {0};
        MPI_Request requests[2];
        OK(MPI_Recv_init(in, 1, type, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &requests[0]));
        OK(inits[nth / 2](out, 1, type, peer, 1, WORLD, &requests[1]));
        for (int round = 1; round < 4; round++) {
            for (int n = 0; n < 4; n++) out[n] = 10 * round + n;
            OK(MPI_Startall(2, requests));
            OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
            CHECK(in[0] == 0 && in[1] == out[1] && in[nth % 2 ? 2 : 3] == out[nth % 2 ? 2 : 3]);
        }
        OK(MPI_Request_free(&requests[0]) || MPI_Request_free(&requests[1]));
        OK(MPI_Type_free(&type));
    }
}

static void a_buffered_send_restarts_before_it_is_received(void) {
    enum { ITEMS = 100000, ROUNDS = 3 };
    static int items[ITEMS];
    MPI_Request request;
    MPI_Status status;
    OK(MPI_Bsend_init(items, ITEMS, MPI_INT, peer, 1, WORLD, &request));
    for (int round = 1; round <= ROUNDS; round++) {
        items[ITEMS - 1] = round;
        OK(MPI_Start(&request) || MPI_Wait(&request, NO_STATUS));
    }
    meet();
    for (int round = 1; round <= ROUNDS; round++) {
        OK(MPI_Recv(items, ITEMS, MPI_INT, peer, 1, WORLD, &status));
        CHECK(items[ITEMS - 1] == round && is_message(&status, peer, 1, sizeof items));
    }
    OK(MPI_Request_free(&request));
}

static void long_and_short_messages_keep_their_order_and_the_largest_tag(void) {
    int *bound, found;
    OK(MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &found));
    CHECK(found && *bound == INT_MAX);
    enum { MESSAGES = 2 * COUNT(LENGTHS), ROOM = 4 << 20 };
    uint8_t *out = patterned(ROOM, 0), *in = patterned(ROOM, 1);
    MPI_Request requests[MESSAGES];
    MPI_Status status;
    for (size_t n = 0; n < MESSAGES; n++)
        OK(MPI_Isend(out, LENGTHS[n % COUNT(LENGTHS)], MPI_BYTE, peer, INT_MAX, WORLD,
                     &requests[n]));
    for (size_t n = 0; n < MESSAGES; n++) {
        int source = n % 2 ? peer : MPI_ANY_SOURCE, tag = n % 3 ? INT_MAX : MPI_ANY_TAG;
        OK(MPI_Recv(in, ROOM, MPI_BYTE, source, tag, WORLD, &status));
        CHECK(is_message(&status, peer, INT_MAX, LENGTHS[n % COUNT(LENGTHS)]));
    }
    OK(MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE));
    free(out), free(in);
}

static void receives_match_in_the_order_posted(void) {
    enum { MESSAGES = 700, ROOMY = 1000 };
    static int got[MESSAGES][ROOMY];
    MPI_Request requests[MESSAGES];
    int found;
    for (int n = 0; n < MESSAGES; n++) {
        int source = n == 5 ? MPI_ANY_SOURCE : peer, room = n == 10 ? ROOMY : 1;
        OK(MPI_Irecv(got[n], room, MPI_INT, source, 1, WORLD, &requests[n]));
    }
    for (int n = 0; n < MESSAGES; n++) OK(MPI_Send(&n, 1, MPI_INT, peer, 1, WORLD));
    OK(MPI_Iprobe(peer, 1, WORLD, &found, NO_STATUS));
    OK(MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE));
    for (int n = 0; n < MESSAGES; n++) CHECK(!found && got[n][0] == n);
}

static void a_wildcard_sees_no_collective_and_no_other_communicator(void) {
    MPI_Comm backwards;
    MPI_Request request;
    MPI_Status status;
    int stray, got, sum, done;
    OK(MPI_Irecv(&stray, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request));
    OK(MPI_Comm_split(WORLD, 0, -rank, &backwards));
    OK(MPI_Sendrecv(&rank, 1, MPI_INT, 3 - peer, 1, &got, 1, MPI_INT, MPI_ANY_SOURCE, 1, backwards,
                    &status));
    OK(MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD));
    OK(MPI_Test(&request, &done, NO_STATUS));
    CHECK(!done && sum == 6 && got == peer && status.MPI_SOURCE == 3 - peer);
    OK(MPI_Cancel(&request) || MPI_Wait(&request, NO_STATUS) || MPI_Comm_free(&backwards));
}

static void an_intercommunicator_names_ranks_of_the_other_side(void) {
    MPI_Comm side, bridge;
    MPI_Status status;
    int got, there = peer / 2;
    OK(MPI_Comm_split(WORLD, rank % 2, rank, &side));
    OK(MPI_Intercomm_create(side, 0, WORLD, 1 - rank % 2, 1, &bridge));
    for (int source = MPI_ANY_SOURCE, nth = 0; nth < 2; nth++, source = there) {
        OK(MPI_Sendrecv(&rank, 1, MPI_INT, there, 1, &got, 1, MPI_INT, source, 1, bridge, &status));
        CHECK(status.MPI_SOURCE == there && got == 2 * there + 1 - rank % 2);
    }
    OK(MPI_Comm_free(&bridge) || MPI_Comm_free(&side));
}

static void a_probe_looks_and_a_matched_probe_takes(void) {
    for (size_t nth = 0; nth < COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth];
        uint8_t *out = patterned(len, rank), *in = patterned(len, 99);
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Message message;
        MPI_Status status;
        int found = 0;
        OK(MPI_Isend(out, len, MPI_BYTE, peer, 5, WORLD, &requests[0]));
        while (!found) OK(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status));
        CHECK(is_message(&status, peer, 5, len));
        OK(MPI_Probe(peer, 5, WORLD, NO_STATUS));
        OK(MPI_Mprobe(MPI_ANY_SOURCE, 5, WORLD, &message, nth % 2 ? &status : NO_STATUS));
        OK(MPI_Improbe(peer, 5, WORLD, &found, &(MPI_Message){0}, NO_STATUS));
        CHECK(!found && is_message(&status, peer, 5, len));
        if (nth % 2) OK(MPI_Mrecv(in, len, MPI_BYTE, &message, NO_STATUS));
        else OK(MPI_Imrecv(in, len, MPI_BYTE, &message, &requests[1]));
        OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
        CHECK(message == MPI_MESSAGE_NULL && has_pattern(in, len, peer));
        free(out), free(in);
        meet();
    }
}

static bool cancels(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    OK(MPI_Cancel(request) || MPI_Wait(request, &status));
    OK(MPI_Test_cancelled(&status, &cancelled));
    return cancelled;
}

static void only_what_is_unmatched_is_cancelled(void) {
    MPI_Request request;
    int got = -1, found;
    OK(MPI_Irecv(&got, 1, MPI_INT, peer, 1, WORLD, &request));
    CHECK(cancels(&request));
    meet();
    OK(MPI_Isend(&rank, 1, MPI_INT, peer, 1, WORLD, &request));
    OK(MPI_Probe(peer, 1, WORLD, NO_STATUS));
    meet();
    CHECK(!cancels(&request) && got == -1);
    OK(MPI_Irecv(&got, 1, MPI_INT, peer, 1, WORLD, &request));
    CHECK(!cancels(&request) && got == peer);

    OK(MPI_Issend(&rank, 1, MPI_INT, rank, 2, WORLD, &request));
    CHECK(cancels(&request));
    OK(MPI_Iprobe(rank, 2, WORLD, &found, NO_STATUS));
    CHECK(!found);
}

static void a_message_that_is_too_long_is_cut(void) {
    for (size_t nth = 1; nth < COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth], room = len / 2;
        uint8_t *out = patterned(len, rank), *in = patterned(room, 99);
        MPI_Request request;
        MPI_Status status;
        OK(MPI_Isend(out, len, MPI_BYTE, peer, 1, WORLD, &request));
        CHECK(MPI_Recv(in, room, MPI_BYTE, peer, 1, WORLD, &status) == MPI_ERR_TRUNCATE);
        CHECK(is_message(&status, peer, 1, room) && has_pattern(in, room, peer));
        CHECK(in[room] == pattern_at(room, 99));
        OK(MPI_Wait(&request, NO_STATUS));
        free(out), free(in);
    }
}

static void *converse(void *argument) {
    int tag = (intptr_t)argument;
    for (int round = 0; round < 200; round++) {
        size_t len = round % 50 ? 8 : 200000;
        uint8_t *out = patterned(len, tag + round), *in = patterned(len, tag + round + 1);
        MPI_Request request;
        OK(MPI_Irecv(in, len, MPI_BYTE, peer, tag, WORLD, &request));
        OK(MPI_Send(out, len, MPI_BYTE, peer, tag, WORLD));
        OK(MPI_Wait(&request, NO_STATUS));
        CHECK(has_pattern(in, len, tag + round));
        free(out), free(in);
    }
    return NULL;
}

static void threads_converse_at_once(void) {
    pthread_t threads[4];
    for (size_t n = 0; n < COUNT(threads); n++)
        CHECK(pthread_create(&threads[n], NULL, converse, (void *)n) == 0);
    for (size_t n = 0; n < COUNT(threads); n++) CHECK(pthread_join(threads[n], NULL) == 0);
}

static void spawning_is_refused(void) {
    MPI_Comm children;
    int error = MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, WORLD, &children,
                               MPI_ERRCODES_IGNORE);
    CHECK(error != MPI_SUCCESS);
}

int main(int argc, char **argv) {
    bool threaded = join(argc, argv);
    static char attached[32 << 20];
    OK(MPI_Buffer_attach(attached, sizeof attached));

    test_t *const tests[] = {
        all_four_modes_carry_every_length,
        a_synchronous_send_waits_and_a_buffered_one_does_not,
        a_column_lands_in_another_and_a_short_one_leaves_the_rest,
        a_type_starts_at_its_lower_bound,
        persistent_requests_carry_new_data_each_time,
        a_buffered_send_restarts_before_it_is_received,
        long_and_short_messages_keep_their_order_and_the_largest_tag,
        receives_match_in_the_order_posted,
        a_wildcard_sees_no_collective_and_no_other_communicator,
        an_intercommunicator_names_ranks_of_the_other_side,
        a_probe_looks_and_a_matched_probe_takes,
        only_what_is_unmatched_is_cancelled,
        a_message_that_is_too_long_is_cut,
    };
    for (int distance = 0; distance < 3; distance++) {
        run_at(distance, tests, COUNT(tests));
        if (threaded) threads_converse_at_once();
        meet();
    }
    spawning_is_refused();
    OK(MPI_Buffer_detach(&(void *){0}, &(int){0}));
    return leave();
}
