/* What sweep.rs measures, under any MPI. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    BARRIER, BROADCAST, REDUCE, ALLREDUCE, REDUCE_SCATTER, SCAN, EXCLUSIVE_SCAN, GATHER,
    SCATTER, ALLGATHER, ALLTOALL, GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, CALLS
} Call;
static const char *const NAMES[] = {
    "Barrier", "Broadcast", "Reduce", "Allreduce", "ReduceScatter", "Scan", "ExclusiveScan", "Gather",
    "Scatter", "Allgather", "Alltoall", "Gatherv", "Scatterv", "Allgatherv", "Alltoallv",
};
static const int SIZES[] = {8, 256, 8 << 10, 128 << 10, 2 << 20, 16 << 20};
enum { ROUNDS = 5 };
#define ROUND_SECONDS 0.004
#define WORD MPI_UINT64_T
#define WORLD MPI_COMM_WORLD

static int me, size;
static uint64_t *in, *out;

static uint64_t sum(uint64_t ranks, uint64_t turn) { return ranks * turn + ranks * (ranks - 1) / 2; }

static double time_calls(Call call, int bytes, uint64_t repeats) {
    int is_whole = call <= EXCLUSIVE_SCAN && call != REDUCE_SCATTER;
    int n = is_whole ? bytes / 8 : bytes / 8 < size ? 1 : bytes / 8 / size, counts[size], starts[size];
    for (int rank = 0; rank < size; rank++) counts[rank] = n, starts[rank] = rank * n;
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    for (uint64_t turn = 0; turn < repeats; turn++) {
        int root = turn % size, is_root = root == me, sent = 1, got = 1;
        switch (call) {
        case BARRIER: sent = got = 0; break;
        case BROADCAST: sent = is_root; break;
        case REDUCE: got = is_root; break;
        case REDUCE_SCATTER: sent = size; break;
        case GATHER: case GATHERV: got = is_root * size; break;
        case SCATTER: case SCATTERV: sent = is_root * size; break;
        case ALLGATHER: case ALLGATHERV: got = size; break;
        case ALLTOALL: case ALLTOALLV: sent = got = size; break;
        default: break;
        }
        uint64_t *written = call == BROADCAST ? out : in;
        for (int block = 0; block < sent; block++)
            for (int at = 0; at < n; at += 8) written[block * n + at] = turn + me;
        switch (call) {
        case BARRIER: MPI_Barrier(WORLD); break;
        case BROADCAST: MPI_Bcast(out, n, WORD, root, WORLD); break;
        case REDUCE: MPI_Reduce(in, out, n, WORD, MPI_SUM, root, WORLD); break;
        case ALLREDUCE: MPI_Allreduce(in, out, n, WORD, MPI_SUM, WORLD); break;
        case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n, WORD, MPI_SUM, WORLD); break;
        case SCAN: MPI_Scan(in, out, n, WORD, MPI_SUM, WORLD); break;
        case EXCLUSIVE_SCAN: MPI_Exscan(in, out, n, WORD, MPI_SUM, WORLD); break;
        case GATHER: MPI_Gather(in, n, WORD, out, n, WORD, root, WORLD); break;
        case SCATTER: MPI_Scatter(in, n, WORD, out, n, WORD, root, WORLD); break;
        case ALLGATHER: MPI_Allgather(in, n, WORD, out, n, WORD, WORLD); break;
        case ALLTOALL: MPI_Alltoall(in, n, WORD, out, n, WORD, WORLD); break;
        case GATHERV: MPI_Gatherv(in, n, WORD, out, counts, starts, WORD, root, WORLD); break;
        case SCATTERV: MPI_Scatterv(in, counts, starts, WORD, out, n, WORD, root, WORLD); break;
        case ALLGATHERV: MPI_Allgatherv(in, n, WORD, out, counts, starts, WORD, WORLD); break;
        default: MPI_Alltoallv(in, counts, starts, WORD, out, counts, starts, WORD, WORLD);
        }
        for (int from = 0; from < got && (call != EXCLUSIVE_SCAN || me > 0); from++) {
            uint64_t wrong = 0, expected = turn + from;
            if (call == BROADCAST || call == SCATTER || call == SCATTERV) expected = turn + root;
            if (call >= REDUCE && call <= REDUCE_SCATTER) expected = sum(size, turn);
            if (call == SCAN || call == EXCLUSIVE_SCAN) expected = sum(me + (call == SCAN), turn);
            for (int at = 0; at < n; at += 8) wrong |= out[from * n + at] ^ expected;
            if (wrong) fprintf(stderr, "wrong payload in %s\n", NAMES[call]), MPI_Abort(WORLD, 1);
        }
    }
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &size);
    size_t room = SIZES[5] + 8 * size;
    in = memset(malloc(room), 1, room), out = memset(malloc(room), 1, room);
    for (Call call = 0; call < CALLS; call++) {
        int wanted = argc == 1;
        for (int nth = 1; nth < argc; nth++) wanted |= !strcmp(argv[nth], NAMES[call]);
        for (int nth = 0; wanted && nth < (call == BARRIER ? 1 : 6); nth++) {
            uint64_t repeats = 1;
            while (time_calls(call, SIZES[nth], repeats) < ROUND_SECONDS ||
                   time_calls(call, SIZES[nth], repeats) < ROUND_SECONDS)
                repeats *= 2;
            double rounds[ROUNDS];
            for (int round = 0; round < ROUNDS; round++) rounds[round] = time_calls(call, SIZES[nth], repeats);
            qsort(rounds, ROUNDS, sizeof *rounds, by_value);
            if (me == 0) printf("%s\t%d\t%.0f\n", NAMES[call], SIZES[nth], rounds[ROUNDS / 2] * 1e9 / repeats);
        }
    }
    return MPI_Finalize();
}
