// Collectives give what a sequential program would, whatever datatypes the ranks describe their
// data with. Run on four ranks. With --stock, the algorithms are Open MPI's own.
#include <complex.h>
#include <pthread.h>

#include "test.h"

enum { GAP = -1, THREADS = 3 };

// One rank's part in a round of calls.
typedef struct {
    MPI_Comm comm;
    int me, size, root;
    // The ints in a block.
    int n;
    bool in_place, is_started;
    // The distance between two ints in this rank's input, and in its output.
    int steps[2];
} case_t;

typedef struct {
    int *ints, len, step;
    MPI_Datatype type;
} array_t;

// An int, and an int with a gap after it, by their steps.
static MPI_Datatype spaced[3];

static int value(int from, int nth) { return from * 1000003 + nth % 9973; }

static int sum(int ranks, int nth) { return ranks ? value(ranks - 1, nth) + sum(ranks - 1, nth) : 0; }

static array_t array(int len, int step) {
    array_t it = {malloc((len * step + 1) * sizeof(int)), len, step, spaced[step]};
    for (int at = 0; at <= len * step; at++) it.ints[at] = GAP;
    return it;
}

// Gives `count` items from number `first` on this rank's values.
static array_t filled(array_t it, const case_t *c, int first, int count) {
    for (int nth = 0; nth < count; nth++) it.ints[(first + nth) * it.step] = value(c->me, nth);
    return it;
}

// Checks each item `nth` of an array, and that nothing between or after them is touched. Frees it.
#define EXPECT(it, expected)                                                 \
    do {                                                                     \
        for (int at = 0; at <= it.len * it.step; at++) {                     \
            int nth = at / it.step;                                          \
            CHECK(it.ints[at] == (at % it.step || nth == it.len ? GAP : (expected))); \
        }                                                                    \
        free(it.ints);                                                       \
    } while (0)

// Makes a call in its blocking form, or else starts it and waits.
#define MAKE(c, Blocking, Started, ...)                                                       \
    ((c)->is_started ? MPI_##Started(__VA_ARGS__, &request) || MPI_Wait(&request, NO_STATUS) \
                     : MPI_##Blocking(__VA_ARGS__))

static _Thread_local MPI_Request request;

static array_t input_of(const case_t *c, int len, int step) { return filled(array(len, step), c, 0, len); }

static void broadcast(const case_t *c) {
    array_t data = input_of(c, c->n, c->steps[0]);
    OK(MAKE(c, Bcast, Ibcast, data.ints, c->n, data.type, c->root, c->comm));
    EXPECT(data, value(c->root, nth));
}

static void gather(const case_t *c, bool to_all) {
    bool gets = to_all || c->me == c->root, in_place = c->in_place && gets;
    array_t in = input_of(c, c->n, c->steps[0]), out = array(gets ? c->n * c->size : 0, c->steps[1]);
    if (in_place) filled(out, c, c->me * c->n, c->n);
    const void *from = in_place ? MPI_IN_PLACE : in.ints;
    int sent = in_place ? 0 : c->n;
    MPI_Datatype type = in_place ? MPI_DATATYPE_NULL : in.type;
    OK(to_all ? MAKE(c, Allgather, Iallgather, from, sent, type, out.ints, c->n, out.type, c->comm)
              : MAKE(c, Gather, Igather, from, sent, type, gets ? out.ints : NULL, gets ? c->n : 0,
                           gets ? out.type : MPI_DATATYPE_NULL, c->root, c->comm));
    EXPECT(in, value(c->me, nth));
    EXPECT(out, value(nth / c->n, nth % c->n));
}

static void scatter(const case_t *c) {
    bool is_root = c->me == c->root, in_place = c->in_place && is_root;
    array_t in = input_of(c, is_root ? c->n * c->size : 0, c->steps[0]);
    array_t out = array(in_place ? 0 : c->n, c->steps[1]);
    OK(MAKE(c, Scatter, Iscatter, is_root ? in.ints : NULL, is_root ? c->n : 0, is_root ? in.type : MPI_DATATYPE_NULL,
                   in_place ? MPI_IN_PLACE : out.ints, out.len, out.type, c->root, c->comm));
    EXPECT(in, value(c->me, nth));
    EXPECT(out, value(c->root, c->me * c->n + nth));
}

static void alltoall(const case_t *c) {
    array_t in = input_of(c, c->n * c->size, c->steps[0]), out = array(in.len, c->steps[1]);
    if (c->in_place) filled(out, c, 0, out.len);
    OK(MAKE(c, Alltoall, Ialltoall, c->in_place ? MPI_IN_PLACE : in.ints, c->n, in.type, out.ints, c->n, out.type, c->comm));
    EXPECT(in, value(c->me, nth));
    EXPECT(out, value(nth / c->n, c->me * c->n + nth % c->n));
}

static void reductions(const case_t *c, MPI_Op add) {
    enum { REDUCE, ALLREDUCE, SCATTERED, SCAN, EXSCAN };
    for (int kind = REDUCE; kind <= EXSCAN; kind++) {
        bool gets = kind == REDUCE ? c->me == c->root : kind != EXSCAN || c->me > 0;
        bool in_place = c->in_place && (gets || kind == EXSCAN);
        array_t in = input_of(c, kind == SCATTERED ? c->n * c->size : c->n, 1);
        array_t out = in_place ? input_of(c, in.len, 1) : array(c->n, 1);
        const void *from = in_place ? MPI_IN_PLACE : in.ints;
        if (kind == REDUCE) OK(MAKE(c, Reduce, Ireduce, from, gets ? out.ints : NULL, c->n, MPI_INT, add, c->root, c->comm));
        if (kind == ALLREDUCE) OK(MAKE(c, Allreduce, Iallreduce, from, out.ints, c->n, MPI_INT, add, c->comm));
        if (kind == SCATTERED) OK(MAKE(c, Reduce_scatter_block, Ireduce_scatter_block, from, out.ints, c->n, MPI_INT, add, c->comm));
        if (kind == SCAN) OK(MAKE(c, Scan, Iscan, from, out.ints, c->n, MPI_INT, add, c->comm));
        if (kind == EXSCAN) OK(MAKE(c, Exscan, Iexscan, from, out.ints, c->n, MPI_INT, add, c->comm));
        int ranks = kind == SCAN ? c->me + 1 : kind == EXSCAN ? c->me : c->size;
        for (int nth = 0; gets && nth < c->n; nth++)
            CHECK(out.ints[nth] == sum(ranks, nth + (kind == SCATTERED ? c->me * c->n : 0)));
        CHECK(out.ints[out.len] == GAP);
        free(out.ints);
        EXPECT(in, value(c->me, nth));
    }
}

static void add_ints(void *in, void *into, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (int nth = 0; nth < *count; nth++) ((int *)into)[nth] += ((int *)in)[nth];
}

// Bit 0 of a variant is for MPI_IN_PLACE. The others give gaps to no rank, to some, or to all.
static void every_call(MPI_Comm comm, int n, int variant) {
    case_t c = {.comm = comm, .n = n, .in_place = variant & 1};
    OK(MPI_Comm_rank(comm, &c.me) || MPI_Comm_size(comm, &c.size));
    c.root = (variant + n) % c.size;
    for (int side = 0; side < 2; side++)
        c.steps[side] = 1 + (variant / 2 == 1 ? c.me >> side & 1 : variant / 2 == 2);
    MPI_Op own;
    OK(MPI_Op_create(add_ints, true, &own));
    for (int form = 0; form < 2; form++) {
        c.is_started = form;
        broadcast(&c);
        gather(&c, false);
        gather(&c, true);
        scatter(&c);
        alltoall(&c);
        reductions(&c, variant / 2 == 1 ? own : MPI_SUM);
        OK(MAKE(&c, Barrier, Ibarrier, comm));
    }
    OK(MPI_Op_free(&own));
}

static void every_length_and_layout(void) {
    static const int lengths[] = {0, 1, 301, 40001};
    MPI_Comm comms[2] = {WORLD};
    // Three ranks backwards, and one alone.
    OK(MPI_Comm_split(WORLD, rank == 1, -rank, &comms[1]));
    for (size_t which = 0; which < COUNT(comms); which++)
        for (size_t nth = 0; nth < COUNT(lengths); nth++)
            for (int variant = 0; variant < 6; variant++) every_call(comms[which], lengths[nth], variant);
    OK(MPI_Comm_free(&comms[1]));
}

// Open MPI's own reduction of two buffers is the reference. The values have both signs.
#define REDUCES(T, type, ...)                                                        \
    for (MPI_Op ops[] = {__VA_ARGS__}, *op = ops; op < ops + COUNT(ops); op++) {     \
        T all[4] = {(T)3, (T)-2, (T)1, (T)5}, got;                                   \
        OK(MPI_Allreduce(&all[rank], &got, 1, type, *op, WORLD));                    \
        for (int from = 1; from < 4; from++) OK(MPI_Reduce_local(&all[from], all, 1, type, *op)); \
        CHECK(got == all[0]);                                                        \
    }
#define ORDERED MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX
#define INTEGRAL ORDERED, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LXOR

static void every_type_and_operation(void) {
    REDUCES(int8_t, MPI_INT8_T, INTEGRAL)
    REDUCES(uint8_t, MPI_UINT8_T, INTEGRAL)
    REDUCES(short, MPI_SHORT, INTEGRAL)
    REDUCES(uint16_t, MPI_UINT16_T, INTEGRAL)
    REDUCES(int, MPI_INT, INTEGRAL)
    REDUCES(unsigned, MPI_UNSIGNED, INTEGRAL)
    REDUCES(long, MPI_LONG, INTEGRAL)
    REDUCES(uint64_t, MPI_UINT64_T, INTEGRAL)
    REDUCES(uint8_t, MPI_BYTE, MPI_BAND, MPI_BOR, MPI_BXOR)
    REDUCES(float, MPI_FLOAT, ORDERED)
    REDUCES(double, MPI_DOUBLE, ORDERED)
    REDUCES(double, MPI_DOUBLE_PRECISION, ORDERED)
    REDUCES(long double, MPI_LONG_DOUBLE, ORDERED)

    float complex turn = I;
    struct { double value; int rank; } best = {rank % 3, rank};
    OK(MPI_Allreduce(MPI_IN_PLACE, &turn, 1, MPI_COMPLEX, MPI_PROD, WORLD));
    MPI_Offset offset = rank == 0 ? -1 : rank;
    OK(MPI_Allreduce(MPI_IN_PLACE, &offset, 1, MPI_OFFSET, MPI_MAX, WORLD));
    CHECK(offset == 3);
    OK(MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD));
    CHECK(turn == 1 && best.value == 2 && best.rank == 2);
}

static void nothing_can_be_said_in_two_ways(void) {
    MPI_Datatype empty;
    int unused[2], count = rank % 2;
    OK(MPI_Type_contiguous(0, MPI_INT, &empty) || MPI_Type_commit(&empty));
    OK(MPI_Bcast(unused, count, empty, 1, WORLD));
    OK(MPI_Allgather(unused, count, empty, unused + 1, count, empty, WORLD));
    OK(MPI_Type_free(&empty));
    every_call(WORLD, 1, 0);
}

// Each has the id of the last, and often other members.
static void communicators_come_and_go(void) {
    for (int turn = 0; turn < 60; turn++) {
        MPI_Comm comm;
        int all[2], partner = rank ^ (1 + turn % 3), lower = rank < partner ? rank : partner;
        OK(MPI_Comm_split(WORLD, lower, rank, &comm));
        OK(MPI_Allgather(&rank, 1, MPI_INT, all, 1, MPI_INT, comm) || MPI_Comm_free(&comm));
        CHECK(all[0] == lower && all[1] == rank + partner - lower);
    }
}

static void an_intercommunicator_reduces_the_other_side(void) {
    MPI_Comm half, both;
    int total;
    OK(MPI_Comm_split(WORLD, rank / 2, rank, &half));
    OK(MPI_Intercomm_create(half, 0, WORLD, rank < 2 ? 2 : 0, 0, &both));
    OK(MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, both));
    CHECK(total == (rank < 2 ? 5 : 1));
    OK(MPI_Comm_free(&both) || MPI_Comm_free(&half));
}

// Rank 0 can only reach the barrier once rank 1, which waits in it, has advanced both requests.
static void requests_advance_inside_a_collective(void) {
    MPI_Request requests[2];
    int total, got = 0;
    OK(MPI_Iallreduce(&rank, &total, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]));
    requests[1] = MPI_REQUEST_NULL;
    if (rank == 1) OK(MPI_Irecv(&got, 1, MPI_INT, 0, 0, WORLD, &requests[1]));
    if (rank == 0) OK(MPI_Ssend(&(int){7}, 1, MPI_INT, 1, 0, WORLD) || MPI_Wait(requests, NO_STATUS));
    meet();
    OK(MPI_Waitall(2, requests, NO_STATUSES));
    CHECK(total == 6 && got == (rank == 1 ? 7 : 0));
}

// The communicator and the datatype are freed first, and the requests end in any order.
static void started_calls_overlap_and_outlive_their_arguments(void) {
    enum { CALLS = 40 };
    MPI_Comm comm, copy;
    MPI_Datatype type;
    MPI_Request requests[CALLS], copying;
    int sums[CALLS], all[CALLS][8], total;
    OK(MPI_Comm_dup(WORLD, &comm) || MPI_Type_dup(spaced[2], &type));
    for (int nth = 0; nth < CALLS; nth++) {
        sums[nth] = nth + rank;
        OK(nth % 2 ? MPI_Iallreduce(MPI_IN_PLACE, &sums[nth], 1, MPI_INT, MPI_SUM, comm, &requests[nth])
                   : MPI_Iallgather(&sums[nth], 1, MPI_INT, all[nth], 1, type, comm, &requests[nth]));
    }
    OK(MPI_Type_free(&type) || MPI_Comm_free(&comm));
    // Open MPI starts calls of its own for this, which some ranks do before the blocking one.
    OK(MPI_Comm_idup(WORLD, &copy, &copying));
    for (int nth = 0, done; rank % 2 && nth < 100; nth++) OK(MPI_Request_get_status(copying, &done, NO_STATUS));
    OK(MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, WORLD));
    OK(MPI_Wait(&copying, NO_STATUS) || MPI_Comm_free(&copy));
    for (int left = CALLS, nth; left > 0; left--) {
        OK(rank < 2 ? MPI_Waitany(CALLS, requests, &nth, NO_STATUS) : MPI_Wait(&requests[nth = left - 1], NO_STATUS));
        CHECK(nth % 2 ? sums[nth] == 4 * nth + 6 : all[nth][0] == nth && all[nth][6] == nth + 3);
    }
    CHECK(total == 6);
}

// Open MPI's own algorithms might hang here, so this also shows that they are not in use.
static void ranks_that_disagree_get_errors_and_can_go_on(void) {
    int in[2] = {0}, out[8];
    CHECK(MPI_Allreduce(in, out, 1 + rank / 3, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_OTHER);
    CHECK(MPI_Scatter(out, 1, MPI_INT, in, rank == 3 ? 2 : 1, MPI_INT, 0, WORLD) == MPI_ERR_OTHER || rank < 3);
    int error = MPI_Allgather(in, rank == 2 ? 2 : 1, MPI_INT, out, 1, MPI_INT, WORLD);
    CHECK(error == (rank == 2 ? MPI_ERR_TRUNCATE : MPI_ERR_OTHER));
    // The error is for the handler of the call's own communicator.
    MPI_Comm comm;
    OK(MPI_Comm_dup(WORLD, &comm) || MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL));
    OK(MPI_Iallgather(in, rank == 2 ? 2 : 1, MPI_INT, out, 1, MPI_INT, comm, &request));
    CHECK(MPI_Wait(&request, NO_STATUS) == error);
    OK(MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN) || MPI_Comm_free(&comm));
    every_call(WORLD, 1, 0);
}

static void *in_a_thread(void *comm) {
    for (int variant = 0; variant < 6; variant++) every_call(*(MPI_Comm *)comm, 1 + variant * 700, variant);
    return NULL;
}

static void threads_call_at_once(void) {
    MPI_Comm comms[THREADS];
    pthread_t threads[THREADS];
    for (int nth = 0; nth < THREADS; nth++) OK(MPI_Comm_dup(WORLD, &comms[nth]));
    for (int nth = 0; nth < THREADS; nth++) CHECK(!pthread_create(&threads[nth], NULL, in_a_thread, &comms[nth]));
    for (int nth = 0; nth < THREADS; nth++) CHECK(!pthread_join(threads[nth], NULL));
    for (int nth = 0; nth < THREADS; nth++) OK(MPI_Comm_free(&comms[nth]));
}

int main(int argc, char **argv) {
    bool threaded = join(argc, argv), is_stock = argc > 1 && !strcmp(argv[1], "--stock");
    spaced[1] = MPI_INT;
    OK(MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced[2]) || MPI_Type_commit(&spaced[2]));
    // Not every collective has every rank talk to the other node.
    for (int nth = 0; nth < 10; nth++)
        OK(MPI_Sendrecv(NULL, 0, MPI_INT, rank ^ 2, 0, NULL, 0, MPI_INT, rank ^ 2, 0, WORLD, NO_STATUS));
    if (is_stock) {
        every_call(WORLD, 301, 0);
        every_call(WORLD, 301, 5);
        // MPI forbids lengths that differ, and only nearwire's algorithms refuse these.
        OK(MPI_Scatter((int[4]){0}, 1, MPI_INT, (int[2]){0}, rank == 3 ? 2 : 1, MPI_INT, 0, WORLD));
        return leave();
    }
    every_length_and_layout();
    every_type_and_operation();
    nothing_can_be_said_in_two_ways();
    communicators_come_and_go();
    an_intercommunicator_reduces_the_other_side();
    requests_advance_inside_a_collective();
    started_calls_overlap_and_outlive_their_arguments();
    ranks_that_disagree_get_errors_and_can_go_on();
    if (threaded) threads_call_at_once();
    return leave();
}
