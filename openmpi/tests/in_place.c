// An alltoall or alltoallv with MPI_IN_PLACE needs little memory besides its buffer. Run on four
// ranks. With --stock, it only measures, which works over any PML.
#include <malloc.h>

#include "test.h"

enum { KIB = 1 << 10, BLOCK = 4 << 20 };

// The most memory that the process has had since the last call, in KiB.
static long peak(void) {
    char line[128];
    long most = 0;
    FILE *file = fopen("/proc/self/status", "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, "VmHWM: %ld", &most);
    CHECK(most > 0 && !fclose(file));
    CHECK((file = fopen("/proc/self/clear_refs", "w")) && fputs("5", file) >= 0 && !fclose(file));
    return most;
}

// An item is a byte and a double, so the end of a piece falls inside a number. With gaps, the
// double is at 8 and the next item at 16.
static MPI_Datatype item_type(bool has_gaps) {
    MPI_Datatype parts, type;
    OK(MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, has_gaps ? 8 : 1},
                              (MPI_Datatype[]){MPI_BYTE, MPI_DOUBLE}, &parts));
    OK(MPI_Type_create_resized(parts, 0, has_gaps ? 16 : 9, &type));
    OK(MPI_Type_commit(&type) || MPI_Type_free(&parts));
    return type;
}

// Writes the block that one rank has for another, or checks it. A gap holds this rank's number.
static void visit(uint8_t *block, size_t len, bool has_gaps, int from, int to, bool writes) {
    for (size_t at = 0, packed = 0; at < len; at++) {
        bool is_gap = has_gaps && at % 16 > 0 && at % 16 < 8;
        uint8_t value = is_gap ? rank : pattern_at(packed++, 4 * from + to);
        if (writes) block[at] = value;
        CHECK(block[at] == value);
    }
}

// Swaps blocks of `count` items, and gives the KiB by which that has raised the process's memory.
static long swap(MPI_Comm comm, int count, bool has_gaps, bool with_counts) {
    int me, size, counts[4] = {count, count, count, count}, places[4] = {0, count, 2 * count, 3 * count};
    OK(MPI_Comm_rank(comm, &me) || MPI_Comm_size(comm, &size));
    MPI_Datatype type = item_type(has_gaps);
    size_t len = (size_t)count * (has_gaps ? 16 : 9);
    uint8_t *bytes = malloc(len * size);
    for (int to = 0; to < size; to++) visit(bytes + to * len, len, has_gaps, me, to, true);
    OK(MPI_Barrier(comm));
    peak();
    long before = peak();
    OK(with_counts ? MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, type, bytes, counts, places, type, comm)
                   : MPI_Alltoall(MPI_IN_PLACE, 0, type, bytes, count, type, comm));
    long growth = peak() - before;
    for (int from = 0; from < size; from++) visit(bytes + from * len, len, has_gaps, from, me, false);
    free(bytes);
    OK(MPI_Type_free(&type));
    return growth;
}

// Open MPI takes one block.
static void takes_less_than_a_block(bool is_stock) {
    // The transports take their own memory the first time.
    swap(WORLD, BLOCK / 9, false, false);
    for (int variant = 0; variant < 4; variant++) {
        bool has_gaps = variant & 1, with_counts = variant & 2;
        long growth = swap(WORLD, BLOCK / 9, has_gaps, with_counts);
        OK(MPI_Allreduce(MPI_IN_PLACE, &growth, 1, MPI_LONG, MPI_MAX, WORLD));
        if (rank == 0)
            printf("alltoall%s%s: %ld KiB\n", with_counts ? "v" : "", has_gaps ? " with gaps" : "", growth);
        CHECK(is_stock || growth < BLOCK / 2 / KIB);
    }
}

static void any_ranks_lengths_and_layouts(void) {
    static const int counts[] = {1, 3640, 3641, 4855, 14563, 14564, 40001};
    MPI_Comm three;
    OK(MPI_Comm_split(WORLD, rank == 1, -rank, &three));
    for (size_t nth = 0; nth < COUNT(counts); nth++) {
        swap(WORLD, counts[nth], rank % 3, false);
        swap(three, counts[nth], rank == 0, false);
    }
    OK(MPI_Comm_free(&three));
}

// The blocks lie backwards, with a byte after each. Some are empty, and some a whole number of pieces.
static void blocks_may_differ(bool in_place) {
    static const int lens[7] = {5, 0, 128 * KIB, 1, 256 * KIB, 300001, 9};
    int counts[4], places[4], total = 0;
    for (int other = 3; other >= 0; total += counts[other--] + 1)
        counts[other] = lens[rank + other], places[other] = total;
    uint8_t *in = calloc(total, 1), *out = in_place ? in : calloc(total, 1);
    for (int to = 0; to < 4; to++) visit(in + places[to], counts[to], false, rank, to, true);
    OK(MPI_Alltoallv(in_place ? MPI_IN_PLACE : in, counts, places, MPI_BYTE, out, counts, places,
                     MPI_BYTE, WORLD));
    for (int from = 0; from < 4; from++) {
        visit(out + places[from], counts[from], false, from, rank, false);
        CHECK(out[places[from] + counts[from]] == 0);
    }
    free(in);
    if (!in_place) free(out);
}

static void ranks_that_disagree_get_errors_and_can_go_on(void) {
    enum { LONG = 1 << 18 };
    static char bytes[4 * 2 * LONG];
    for (int odd = 1; odd <= 2 * LONG; odd += 2 * LONG - 1)
        CHECK(MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, bytes, rank == 2 ? odd : LONG, MPI_BYTE, WORLD) ==
              MPI_ERR_OTHER);
    swap(WORLD, LONG, false, false);
}

int main(int argc, char **argv) {
    // Long blocks then go back to the system when they are freed, so each call's peak is its own.
    CHECK(mallopt(M_MMAP_THRESHOLD, 128 * KIB));
    join(argc, argv);
    bool is_stock = argc > 1 && !strcmp(argv[1], "--stock");
    takes_less_than_a_block(is_stock);
    if (is_stock) return leave();
    any_ranks_lengths_and_layouts();
    blocks_may_differ(true);
    blocks_may_differ(false);
    ranks_that_disagree_get_errors_and_can_go_on();
    return leave();
}
