// The reductions that nearwire lacks work through whichever of Open MPI's components is below it.
// Run on four ranks.
#include "test.h"

enum { REDUCE, ALLREDUCE, SCATTERED_EVENLY, SCATTERED, SCAN, EXSCAN, KINDS };

// Whether a value of the ranks below `end` is true. Rank 0's alone is not.
static int any_below(int end) { return end > 1; }

static void reduce(int kind, MPI_Comm comm) {
    int me, size, got = -1, total;
    OK(MPI_Comm_rank(comm, &me) || MPI_Comm_size(comm, &size));
    const int in[4] = {me > 0, me > 0, me > 0, me > 0}, counts[4] = {1, 1, 1, 1};
    if (kind == REDUCE) OK(MPI_Reduce(in, &got, 1, MPI_INT, MPI_LOR, 1, comm));
    if (kind == ALLREDUCE) OK(MPI_Allreduce(in, &got, 1, MPI_INT, MPI_LOR, comm));
    if (kind == SCATTERED_EVENLY) OK(MPI_Reduce_scatter_block(in, &got, 1, MPI_INT, MPI_LOR, comm));
    if (kind == SCATTERED) OK(MPI_Reduce_scatter(in, &got, counts, MPI_INT, MPI_LOR, comm));
    if (kind == SCAN) OK(MPI_Scan(in, &got, 1, MPI_INT, MPI_LOR, comm));
    if (kind == EXSCAN) OK(MPI_Exscan(in, &got, 1, MPI_INT, MPI_LOR, comm));
    if (kind == REDUCE ? me == 1 : kind != EXSCAN || me > 0)
        CHECK(got == any_below(kind == SCAN ? me + 1 : kind == EXSCAN ? me : size));
    OK(MPI_Allreduce(&me, &total, 1, MPI_INT, MPI_SUM, comm));
    CHECK(total == size * (size - 1) / 2);
}

// Open MPI's `han` decides at its first call whether it suits a communicator, so each kind of call
// is the first on one. It suits neither one rank a host, nor hosts with different numbers of ranks.
static void each_kind_comes_first(int colour) {
    for (int first = 0; first < KINDS; first++) {
        MPI_Comm comm;
        int size;
        OK(MPI_Comm_split(WORLD, colour, rank, &comm) || MPI_Comm_size(comm, &size));
        for (int nth = 0; size > 1 && nth <= KINDS; nth++) reduce((first + nth) % KINDS, comm);
        OK(MPI_Comm_free(&comm));
    }
}

// Open MPI's own algorithms do not notice this.
static void nearwire_still_makes_the_others(void) {
    int in[2] = {0}, out[2];
    for (int kind = 0; kind < KINDS; kind++) reduce(kind, WORLD);
    CHECK(MPI_Allreduce(in, out, 1 + rank / 3, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_OTHER);
}

int main(int argc, char **argv) {
    join(argc, argv);
    MPI_Comm host;
    int neighbours;
    OK(MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    OK(MPI_Comm_size(host, &neighbours) || MPI_Comm_free(&host));
    if (rank == 0) printf("%d ranks a host\n", neighbours);
    each_kind_comes_first(0);
    each_kind_comes_first(rank % 2);
    each_kind_comes_first(rank == 3);
    nearwire_still_makes_the_others();
    return leave();
}
