// Groups and collectives through the C API. Run as a job of four ranks, whose last dies at the end.
#include <malloc.h>
#include <signal.h>

#include "expect.h"

enum { RANKS = 4, LONG = 30000 };

static nw_endpoint ep;
static nw_group world;
static uint32_t rank;
static const nw_reduction SUM = {.type = NW_INT64, .op = NW_SUM};

// Every test runs twice: with blocking calls, and with calls that are started and then waited for.
static nw_request request;
static const nw_start *start;
#define DO(call) (succeed(call), start ? succeed(nw_wait(ep, &request, NW_FOREVER, NULL)) : (void)0)
static void succeed(nw_result result) { OK(result); }

static void reductions_combine_the_right_ranks(void) {
    static int64_t in[RANKS * LONG], out[RANKS * LONG];
    for (size_t count = 1; count <= LONG; count += LONG - 1) {
        int64_t last = count - 1;
        for (size_t n = 0; n < RANKS * count; n++) in[n] = (int64_t)n << rank;
        in[last] = (last + 1) << rank;
        out[last] = 0;
        DO(nw_exclusive_scan(ep, world, in, out, count, &SUM, start));
        CHECK(out[last] == (last + 1) * ((1 << rank) - 1));
        DO(nw_scan(ep, world, in, out, count, &SUM, start));
        CHECK(out[last] == (last + 1) * ((2 << rank) - 1));
        DO(nw_reduce(ep, world, 1, in, rank == 1 ? out : NULL, count, &SUM, start));
        CHECK(rank != 1 || out[last] == (last + 1) * 15);
        DO(nw_reduce_scatter(ep, world, in, out, count, &SUM, start));
        CHECK(out[last] == (rank ? rank * (last + 1) + last : last + 1) * 15);
        DO(nw_allreduce(ep, world, in, in, count, &SUM, start));
        CHECK(in[last] == (last + 1) * 15);
    }
}

static void every_built_in_operation_works(void) {
    const int16_t own = (int16_t[]){-3, 5, 7, 13}[rank], wanted[] = {22, -1365, -3, 13, 5, -1, -14};
    for (uint32_t op = NW_SUM; op <= NW_XOR; op++) {
        int16_t all;
        DO(nw_allreduce(ep, world, &own, &all, 1, &(nw_reduction){.type = NW_INT16, .op = op}, start));
        CHECK(all == wanted[op - NW_SUM]);
    }
    double half = rank / 2.0;
    DO(nw_allreduce(ep, world, &half, &half, 1, &(nw_reduction){.type = NW_DOUBLE, .op = NW_MAX}, start));
    CHECK(half == 1.5);
}

static void means_locations_and_short_floats_are_reduced(void) {
    const nw_reduction mean = {.type = NW_DOUBLE, .op = NW_MEAN};
    double own = 2.0 * rank, out = -1;
    DO(nw_exclusive_scan(ep, world, &own, &out, 1, &mean, start));
    CHECK(out == rank - 1.0);
    DO(nw_scan(ep, world, &own, &out, 1, &mean, start));
    CHECK(out == rank);
    DO(nw_allreduce(ep, world, &own, &own, 1, &mean, start));
    CHECK(own == 3);

    // These are the bits of 1.5, and then of 6.
    uint16_t half = 0x3e00, brain = 0x3fc0;
    DO(nw_allreduce(ep, world, &half, &half, 1, &(nw_reduction){.type = NW_FLOAT16, .op = NW_SUM}, start));
    DO(nw_allreduce(ep, world, &brain, &brain, 1, &(nw_reduction){.type = NW_BFLOAT16, .op = NW_SUM}, start));
    CHECK(half == 0x4600 && brain == 0x40c0);

    struct {
        float value;
        int64_t location;
    } mine = {rank % 2, 10 - rank}, least, most;
    DO(nw_allreduce(ep, world, &mine, &least, 1, &(nw_reduction){.type = NW_FLOAT, .op = NW_MINLOC}, start));
    DO(nw_allreduce(ep, world, &mine, &most, 1, &(nw_reduction){.type = NW_FLOAT, .op = NW_MAXLOC}, start));
    CHECK(least.value == 0 && least.location == 8 && most.value == 1 && most.location == 7);
}

typedef struct {
    _Alignas(16) int64_t digits;
    int64_t scale;
} Number;

static void join(void *base, const void *left, const void *right, void *into, size_t count) {
    CHECK(*(int *)base == 10 && ((uintptr_t)left | (uintptr_t)right | (uintptr_t)into) % 16 == 0);
    for (size_t n = 0; n < count; n++) {
        Number a = ((const Number *)left)[n], b = ((const Number *)right)[n];
        ((Number *)into)[n] = (Number){a.digits * b.scale + b.digits, a.scale * b.scale};
    }
}

static void a_function_gets_aligned_operands_in_rank_order(void) {
    int base = 10;
    Number numbers[40];
    for (size_t n = 0; n < COUNT(numbers); n++) numbers[n] = (Number){rank + 1, base};
    nw_reduction by_joining = {.combine = join, .item = sizeof(Number), .argument = &base};
    DO(nw_allreduce(ep, world, numbers, numbers, COUNT(numbers), &by_joining, start));
    CHECK(numbers[0].digits == 1234 && numbers[39].digits == 1234);
}

static void blocks_reach_their_places(void) {
    char own[] = {'a' + rank, 'a' + rank, 'a' + rank, 'a' + rank}, all[16] = {0}, back[16] = {0};
    DO(nw_gather(ep, world, 2, own, rank == 2 ? all : NULL, 2, start));
    DO(nw_scatter(ep, world, 2, rank == 2 ? all : NULL, back, 2, start));
    DO(nw_broadcast(ep, world, 2, all, 8, start));
    CHECK(!memcmp(all, "aabbccdd", 8) && !memcmp(back, own, 2));
    DO(nw_allgather_into(ep, world, own, all, 1, start));
    DO(nw_alltoall(ep, world, own, back, 1, start));
    CHECK(!memcmp(all, "abcd", 4) && !memcmp(back, "abcd", 4));

    const size_t lens[] = {0, 1, 2, 3}, *at_root = rank == 0 ? lens : NULL;
    DO(nw_gatherv(ep, world, 0, own, rank, all, at_root, start));
    DO(nw_scatterv(ep, world, 0, all, at_root, back, rank, start));
    CHECK(!memcmp(back, own, rank));
    DO(nw_allgatherv(ep, world, own, rank, all, lens, start));
    DO(nw_alltoallv(ep, world, all, lens, back, (size_t[]){rank, rank, rank, rank}, start));
    CHECK(!memcmp(all, "bccddd", 6) && !memcmp(back + 3 * rank, own, rank));
    DO(nw_barrier(ep, world, start));
}

static void a_sparse_exchange_names_the_senders(void) {
    nw_parcel parcel = {.rank = 1, .data = "abc", .len = rank};
    nw_inbox *inbox;
    DO(nw_sparse_exchange(ep, world, &parcel, rank != 2, &inbox, start));
    size_t nth = 0;
    for (; nw_inbox_parcel(inbox, nth, &parcel); nth++)
        CHECK(parcel.rank == nth + nth / 2 && parcel.len == parcel.rank && !memcmp(parcel.data, "abc", parcel.len));
    CHECK(nth == (rank == 1 ? 3 : 0));
    nw_free_inbox(inbox);
}

static void groups_are_made_and_a_freed_one_is_refused(void) {
    nw_group half, copy, node;
    uint32_t place, size, members[2];
    OK(nw_split(ep, world, rank % 2, RANKS - rank, &half));
    OK(nw_duplicate(ep, half, &copy));
    OK(nw_free_group(ep, half));
    EXPECT(NW_ERR_HANDLE, nw_barrier(ep, half, NULL));
    EXPECT(NW_ERR_HANDLE, nw_free_group(ep, (nw_group){0}));
    OK(nw_group_place(ep, copy, &place, &size));
    OK(nw_group_members(ep, copy, members, 2));
    CHECK(place == 1 - rank / 2 && size == 2 && members[0] == rank % 2 + 2 && members[1] == rank % 2);

    nw_completion done;
    OK(nw_barrier(ep, copy, &(nw_start){.user = &copy}));
    OK(nw_free_group(ep, copy));
    for (size_t count = 0; count == 0;) OK(nw_poll(ep, &done, 1, &count));
    CHECK(done.user == &copy && done.result == NW_OK);
    OK(nw_node(ep, &node));
    OK(nw_group_place(ep, node, NULL, &size));
    CHECK(size == 2);
}

// The late member is asked about a group that it has yet to make.
static void a_runtime_makes_groups_without_messages(void) {
    nw_group group;
    EXPECT(NW_ERR_INVALID, nw_make_group(ep, 7, 0, (uint32_t[]){rank, rank}, 2, &group));
    EXPECT(NW_ERR_INVALID, nw_make_group(ep, 7, 0, (uint32_t[]){rank ^ 1}, 1, &group));
    EXPECT(NW_ERR_INVALID, nw_make_group(ep, 7, 0, (uint32_t[]){rank, RANKS}, 2, &group));
    if (rank == 0) EXPECT(NW_AGAIN, nw_probe(ep, &(nw_match){.source = 1, .tag = 99}, 500000000, NULL));

    uint32_t backwards[RANKS] = {3, 2, 1, 0}, all[RANKS];
    OK(nw_make_group(ep, 7, 1, backwards, RANKS, &group));
    OK(nw_allgather_into(ep, group, &rank, all, sizeof rank, NULL));
    CHECK(!memcmp(all, backwards, sizeof all));
    OK(nw_free_group(ep, group));
}

static void bad_arguments_are_refused(void) {
    int64_t data[RANKS] = {0};
    EXPECT(NW_ERR_INVALID, nw_scan(ep, world, data, data + 1, 2, &SUM, NULL));
    MESSAGE_HAS("overlap");
    EXPECT(NW_ERR_INVALID, nw_allreduce(ep, world, data, data, 1, &(nw_reduction){.type = NW_FLOAT, .op = NW_XOR}, NULL));
    EXPECT(NW_ERR_INVALID, nw_allreduce(ep, world, data, data, SIZE_MAX, &SUM, NULL));
    EXPECT(NW_ERR_INVALID, nw_allgatherv(ep, world, data, 1, data + 1, NULL, NULL));
    EXPECT(NW_ERR_INVALID, nw_broadcast(ep, world, RANKS, data, 8, NULL));
    EXPECT(NW_ERR_INVALID, nw_allreduce(ep, world, data, data, 1 + rank / 3, &SUM, NULL));
    MESSAGE_HAS("disagree");
}

static void a_call_that_one_member_refuses_fails_on_all_and_counts(void) {
    nw_group group, *out = rank == 1 ? NULL : &group;
    int64_t count = 1;
    EXPECT(NW_ERR_INVALID, nw_duplicate(ep, world, out));
    EXPECT(NW_ERR_INVALID, nw_split(ep, world, 0, 0, out));
    EXPECT(NW_ERR_INVALID, nw_allreduce(ep, world, &count, &count, 1, rank == 1 ? NULL : &SUM, NULL));
    count = 10;
    OK(nw_allreduce(ep, world, &count, &count, 1, &SUM, NULL));
    CHECK(count == 10 * RANKS);
}

static void add(void *unused, const void *left, const void *right, void *into, size_t count) {
    (void)unused;
    for (size_t n = 0; n < count; n++) ((int64_t *)into)[n] = ((const int64_t *)left)[n] + ((const int64_t *)right)[n];
}

static void built_in_reductions_must_agree_and_a_function_agrees_with_any(void) {
    const nw_reduction others[] = {{.type = NW_DOUBLE, .op = NW_SUM}, {.type = NW_INT64, .op = NW_MAX}};
    int64_t own = 1, all;
    for (size_t n = 0; n < COUNT(others); n++)
        EXPECT(NW_ERR_INVALID, nw_allreduce(ep, world, &own, &all, 1, rank == 2 ? &others[n] : &SUM, NULL));
    OK(nw_allreduce(ep, world, &own, &all, 1, rank == 2 ? &(nw_reduction){.combine = add, .item = 8} : &SUM, NULL));
    CHECK(all == RANKS);
}

static void a_revocation_ends_receives_until_the_shrink(void) {
    nw_group same;
    nw_status status;
    OK(nw_shrink(ep, world, &same));
    if (rank == 0) OK(nw_revoke(ep, world));
    const nw_match from_first = {.source = 0, .tag = 1};
    EXPECT(NW_ERR_REVOKED, nw_recv(ep, &from_first, NULL, 0, &status));
    CHECK(status.source == 0);
    OK(nw_shrink(ep, world, &same));
    if (rank == 0) OK(nw_send(ep, (nw_address){.rank = 1, .tag = 1}, NULL, 0, 0));
    if (rank == 1) OK(nw_recv(ep, &from_first, NULL, 0, NULL));
}

static void revoked_groups_that_are_freed_leave_nothing(void) {
    size_t before = mallinfo2().uordblks;
    for (uint32_t generation = 0; generation < 5000; generation++) {
        nw_group own;
        OK(nw_make_group(ep, 900, generation, &rank, 1, &own));
        OK(nw_revoke(ep, own));
        OK(nw_free_group(ep, own));
    }
    CHECK(mallinfo2().uordblks < before + (256 << 10));
}

static void the_survivors_go_on(void) {
    if (rank == RANKS - 1) raise(SIGKILL);
    EXPECT(NW_ERR_PEER_FAILED, nw_barrier(ep, world, NULL));
    nw_group rest;
    int64_t count = 1;
    OK(nw_shrink(ep, world, &rest));
    OK(nw_allreduce(ep, rest, &count, &count, 1, &SUM, NULL));
    CHECK(count == RANKS - 1);
}

int main(void) {
    OK(nw_open(NULL, &ep));
    OK(nw_world(ep, &world));
    OK(nw_group_place(ep, world, &rank, NULL));
    const nw_start *ways[] = {NULL, &(nw_start){.request = &request}};
    for (size_t way = 0; way < COUNT(ways); way++) {
        start = ways[way];
        reductions_combine_the_right_ranks();
        every_built_in_operation_works();
        means_locations_and_short_floats_are_reduced();
        a_function_gets_aligned_operands_in_rank_order();
        blocks_reach_their_places();
        a_sparse_exchange_names_the_senders();
    }
    groups_are_made_and_a_freed_one_is_refused();
    a_runtime_makes_groups_without_messages();
    bad_arguments_are_refused();
    built_in_reductions_must_agree_and_a_function_agrees_with_any();
    a_call_that_one_member_refuses_fails_on_all_and_counts();
    a_revocation_ends_receives_until_the_shrink();
    revoked_groups_that_are_freed_leave_nothing();
    OK(nw_barrier(ep, world, NULL));
    the_survivors_go_on();
    OK(nw_close(ep));
    if (rank == 0) puts("passed");
}
