// What must move while a rank computes, or is blocked in another call.
#include <pthread.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "test.h"

static bool is_one_node;

// The sender makes no MPI call until the receiver has made a file.
static void arrive_while_the_sender_is_away(int messages, int len) {
    uint8_t *bytes = patterned(len, rank);
    MPI_Request requests[8];
    char sign[32];
    snprintf(sign, sizeof sign, "arrived-%d", rank < peer ? rank : peer);
    if (rank < peer) {
        for (int n = 0; n < messages; n++)
            OK(MPI_Isend(bytes, len, MPI_BYTE, peer, n, WORLD, &requests[n]));
        for (int waited = 0; unlink(sign) != 0; waited++) CHECK(waited < 20000 && !usleep(1000));
        OK(MPI_Waitall(messages, requests, NO_STATUSES));
    } else {
        for (int n = 0; n < messages; n++)
            OK(MPI_Recv(bytes, len, MPI_BYTE, peer, n, WORLD, NO_STATUS));
        CHECK(has_pattern(bytes, len, peer) && fclose(fopen(sign, "w")) == 0);
    }
    free(bytes);
}

static void started_sends_arrive_while_their_sender_computes(void) {
    arrive_while_the_sender_is_away(8, 16);
    if (is_one_node) arrive_while_the_sender_is_away(1, 1 << 20);
}

static void the_first_test_of_any_kind_finds_a_message_to_self(void) {
    for (int kind = 0; kind < 4; kind++) {
        int out = 7, in = 0, done = 0, index;
        MPI_Request requests[2];
        OK(MPI_Irecv(&in, 1, MPI_INT, rank, 0, WORLD, &requests[0]));
        OK(MPI_Issend(&out, 1, MPI_INT, rank, 0, WORLD, &requests[1]));
        if (kind == 0) OK(MPI_Test(requests, &done, NO_STATUS));
        if (kind == 1) OK(MPI_Testall(2, requests, &done, NO_STATUSES));
        if (kind == 2) OK(MPI_Testany(1, requests, &index, &done, NO_STATUS));
        if (kind == 3) OK(MPI_Testsome(1, requests, &done, &index, NO_STATUSES));
        CHECK(done && in == out);
        OK(MPI_Waitall(2, requests, NO_STATUSES));
    }
}

// Rank 0 is blocked until the others have finished a collective, whose later steps need rank 0.
static void a_collective_advances_inside_every_blocking_call(void) {
    MPI_Comm others;
    OK(MPI_Comm_split(WORLD, rank > 0, rank, &others));
    // nearwire has only the first of the two operations, and Open MPI's own component the other.
    for (int turn = 0; turn < 12; turn++) {
        int kind = turn % 6, one = 1, sum = 0, index, found = 0;
        MPI_Request collective, request;
        if (rank > 0) usleep(2000);
        OK(MPI_Iallreduce(&one, &sum, 1, MPI_INT, turn < 6 ? MPI_SUM : MPI_LAND, WORLD, &collective));
        if (rank == 0) {
            if (kind == 0) OK(MPI_Ssend(NULL, 0, MPI_INT, 1, 1, WORLD));
            if (kind == 1) OK(MPI_Probe(1, 0, WORLD, NO_STATUS));
            while (kind == 2 && !found) OK(MPI_Iprobe(1, 0, WORLD, &found, NO_STATUS));
            if (kind <= 3) OK(MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, NO_STATUS));
            else OK(MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &request));
            if (kind == 4) OK(MPI_Wait(&request, NO_STATUS));
            if (kind == 5) OK(MPI_Waitany(1, &request, &index, NO_STATUS));
        }
        OK(MPI_Wait(&collective, NO_STATUS) || MPI_Barrier(others));
        if (rank == 1 && kind == 0) OK(MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, NO_STATUS));
        if (rank == 1) OK(MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD));
        CHECK(sum == (turn < 6 ? 4 : 1));
    }
    OK(MPI_Comm_free(&others));
}

static void a_wait_for_any_takes_requests_of_all_kinds(void) {
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    int index, found = 0, indices[3];
    OK(MPI_Irecv(NULL, 0, MPI_INT, peer, 0, WORLD, &requests[1]) ||
       MPI_Ibcast(&found, 1, MPI_INT, 0, WORLD, &requests[2]));
    OK(MPI_Waitany(3, requests, &index, NO_STATUS));
    meet();
    OK(MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD));
    OK(MPI_Waitsome(3, requests, &found, indices, NO_STATUSES));
    CHECK(index == 2 && found == 1 && indices[0] == 1);
    OK(MPI_Waitany(3, requests, &index, NO_STATUS));
    CHECK(index == MPI_UNDEFINED);
}

// Behind a null request and an inactive one, a message fits, one is too long, and one never comes.
static void the_calls_for_several_give_indices_statuses_and_errors(void) {
    enum { WAITANY, TESTANY, WAITSOME, TESTSOME };
    for (int kind = WAITANY; kind <= TESTSOME; kind++) {
        MPI_Request requests[5] = {MPI_REQUEST_NULL};
        MPI_Status statuses[5];
        int in[3], indices[5], count = -1, error;
        OK(MPI_Recv_init(in, 1, MPI_INT, peer, 9, WORLD, &requests[1]));
        for (int nth = 0; nth < 3; nth++) OK(MPI_Irecv(&in[nth], 1, MPI_INT, peer, nth, WORLD, &requests[2 + nth]));
        for (int tag = 0; tag < 2; tag++) OK(MPI_Ssend((int[2]){7}, 1 + tag, MPI_INT, peer, tag, WORLD));
        OK(MPI_Sendrecv(NULL, 0, MPI_INT, peer, 5, NULL, 0, MPI_INT, peer, 5, WORLD, NO_STATUS));
        if (kind <= TESTANY) {
            for (int nth = 0; nth < 2; nth++) {
                error = kind == WAITANY ? MPI_Waitany(5, requests, &indices[nth], &statuses[nth])
                                        : MPI_Testany(5, requests, &indices[nth], &count, &statuses[nth]);
                CHECK(error == (nth ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && count);
            }
        } else {
            error = (kind == WAITSOME ? MPI_Waitsome : MPI_Testsome)(5, requests, &count, indices, statuses);
            CHECK(error == MPI_ERR_IN_STATUS && count == 2);
            CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE);
        }
        CHECK(indices[0] == 2 && indices[1] == 3 && in[0] == 7 && requests[2] == MPI_REQUEST_NULL);
        CHECK(statuses[0].MPI_SOURCE == peer && statuses[0].MPI_TAG == 0 && statuses[1].MPI_TAG == 1);
        OK(MPI_Testany(5, requests, indices, &count, statuses));
        CHECK(!count && indices[0] == MPI_UNDEFINED);
        OK(MPI_Testsome(5, requests, &count, indices, statuses));
        CHECK(count == 0);

        OK(MPI_Cancel(&requests[4]) || MPI_Wait(&requests[4], NO_STATUS));
        OK(MPI_Testany(5, requests, indices, &count, statuses));
        CHECK(count && indices[0] == MPI_UNDEFINED && statuses[0].MPI_SOURCE == MPI_ANY_SOURCE);
        OK((kind % 2 ? MPI_Waitsome : MPI_Testsome)(5, requests, &count, indices, statuses));
        CHECK(count == MPI_UNDEFINED);
        OK(MPI_Request_free(&requests[1]));
    }
}

static void a_wait_for_all_ends_at_an_error(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    OK(MPI_Irecv(NULL, 0, MPI_INT, peer, 0, WORLD, &requests[0]));
    OK(MPI_Irecv(NULL, 0, MPI_INT, peer, 1, WORLD, &requests[1]));
    OK(MPI_Send(&rank, 1, MPI_INT, peer, 0, WORLD));
    CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS);
    CHECK(statuses[0].MPI_ERROR == MPI_ERR_TRUNCATE && statuses[1].MPI_ERROR == MPI_ERR_PENDING);
    OK(MPI_Cancel(&requests[1]) || MPI_Wait(&requests[1], NO_STATUS));
}

static void one_sided_calls_reach_a_target_that_is_blocked(void) {
    long counter = 0, one = 1, old;
    MPI_Win window;
    OK(MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, WORLD, &window));
    if (rank == 1) usleep(20000);
    for (int n = 0; rank > 0 && n < 20; n++) {
        OK(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window));
        OK(MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window) ||
           MPI_Win_unlock(0, window));
    }
    meet();
    OK(MPI_Win_free(&window));
    CHECK(counter == (rank == 0 ? 60 : 0));
}

static void a_file_is_written_together_and_read_in_the_background(void) {
    MPI_File file;
    MPI_Request request;
    int got[4];
    OK(MPI_File_open(WORLD, "file", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE,
                     MPI_INFO_NULL, &file));
    OK(MPI_File_write_at_all(file, rank * sizeof rank, &rank, 1, MPI_INT, NO_STATUS));
    meet();
    OK(MPI_File_iread_at(file, 0, got, 4, MPI_INT, &request) || MPI_Wait(&request, NO_STATUS));
    OK(MPI_File_close(&file));
    CHECK(!memcmp(got, (int[]){0, 1, 2, 3}, sizeof got));
}

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static long sleeps(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

static void *wait_for_rank_0(void *argument) {
    int tag = (intptr_t)argument, index;
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    OK(MPI_Irecv(NULL, 0, MPI_INT, 0, tag, WORLD, &requests[1]));
    OK(tag % 2 ? MPI_Wait(&requests[1], NO_STATUS) : MPI_Waitany(2, requests, &index, NO_STATUS));
    return NULL;
}

static int threads;

static void a_long_wait_leaves_the_cpu_free(void) {
    pthread_t others[4];
    double before = cpu_seconds();
    long slept = sleeps();
    if (rank == 0) {
        usleep(600000);
        for (int n = 0; n < 3 * (threads + 1); n++)
            OK(MPI_Send(NULL, 0, MPI_INT, n % 3 + 1, n / 3, WORLD));
        return;
    }
    for (intptr_t n = 0; n < threads; n++)
        CHECK(pthread_create(&others[n], NULL, wait_for_rank_0, (void *)(n + 1)) == 0);
    if (rank == 1) OK(MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, NO_STATUS));
    else wait_for_rank_0(NULL);
    for (int n = 0; n < threads; n++) CHECK(pthread_join(others[n], NULL) == 0);
    CHECK(cpu_seconds() - before < 0.2 && sleeps() - slept > 5);
}

int main(int argc, char **argv) {
    threads = join(argc, argv) ? 4 : 0;
    int node = atoi(getenv("NEARWIRE_NODE")), last;
    OK(MPI_Allreduce(&node, &last, 1, MPI_INT, MPI_MAX, WORLD));
    is_one_node = last == 0;
    test_t *const tests[] = {
        the_first_test_of_any_kind_finds_a_message_to_self,
        a_collective_advances_inside_every_blocking_call,
        a_wait_for_any_takes_requests_of_all_kinds,
        the_calls_for_several_give_indices_statuses_and_errors,
        a_wait_for_all_ends_at_an_error,
        started_sends_arrive_while_their_sender_computes,
        one_sided_calls_reach_a_target_that_is_blocked,
        a_file_is_written_together_and_read_in_the_background,
        a_long_wait_leaves_the_cpu_free,
    };
    run_at(2, tests, COUNT(tests));
    // Collectives cross between nodes only at their leaders, and every rank should be seen to.
    for (int nth = 0; nth < 10; nth++)
        OK(MPI_Sendrecv(NULL, 0, MPI_INT, peer, 0, NULL, 0, MPI_INT, peer, 0, WORLD, NO_STATUS));
    return leave();
}
