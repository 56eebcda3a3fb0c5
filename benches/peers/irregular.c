/* Traffic in which no two turns are alike or the caches are cold, and the calls that patterns.c leaves
 * out. PATTERNS_SCALE multiplies the sizes. cli/src/bench/irregular.rs does the same work and makes
 * the same checks, so change the two together.
 *
 *   jitter_N     half a round trip, each message of a random length up to N
 *   farm_N       a request found by a wildcard probe, and an answer of a random length
 *   waitany_N    a message, with 16 receives posted, one awaited at a time and posted again
 *   testsome_N   a message each way, among receives that are polled with Testsome
 *   sweep_N      a step of a wavefront: two faces forward, turning round every five steps
 *   cold_N       three faces each way and a sum, after each rank has swept 2 MiB; the sweep is not timed
 *   overlap_N    an exchange that is started before a pass over other data, and awaited after
 *   indexed_N    an exchange of N bytes in runs of 8 to 200, at random places
 *   buffered_N   half a round trip with Bsend
 *   bulk_N       an exchange of a large array
 *   alltoallv_N, allgatherv_N, iallreduce_N, neighbor_N, maxloc_N, inplace_N, reduce_N
 *   split_0      a communicator is split off, used once and freed
 */
#define ROUND_SECONDS 0.005
#include "harness.h"

#define NO MPI_STATUS_IGNORE
enum { POSTED = 16, SWEPT = 2 << 20 };

static size_t draw(uint64_t *seed, size_t most) {
    *seed = *seed * 6364136223846793005 + 1442695040888963407;
    return 8 + (((*seed >> 20) % (most - 7) >> (*seed >> 60) % 6) & ~(size_t)7);
}

static double bounce(size_t bytes, int reps, int buffered) {
    uint64_t *out = buffer(bytes), *in = buffer(bytes), seed = 7;
    double start = begin();
    for (int i = 1; i <= reps; i++)
        for (int sender = 0; sender < 2; sender++) {
            size_t len = buffered ? bytes : draw(&seed, bytes);
            if (rank == sender) stamp(out, len, i), (buffered ? MPI_Bsend : MPI_Send)(out, len, MPI_BYTE, peer, i & 63, WORLD);
            else MPI_Recv(in, bytes, MPI_BYTE, peer, i & 63, WORLD, NO), require(stamped(in, len, i), "bounce");
        }
    return end(start, out, in) / reps / 2;
}
static double jitter(size_t bytes, int reps) { return bounce(bytes, reps, 0); }
static double buffered(size_t bytes, int reps) { return bounce(bytes, reps, 1); }

static double farm(size_t bytes, int reps) {
    uint64_t *data = buffer(bytes), seed = 3;
    MPI_Status status;
    double start = begin();
    for (int i = 1; i <= reps; i++)
        for (int sender = 1; sender >= 0; sender--) {
            int len = draw(&seed, sender ? 64 : bytes);
            if (rank == sender) {
                stamp(data, len, i), MPI_Send(data, len, MPI_BYTE, peer, i & 7, WORLD);
                continue;
            }
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status), MPI_Get_count(&status, MPI_BYTE, &len);
            MPI_Recv(data, len, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, WORLD, NO), require(stamped(data, len, i), "farm");
        }
    return end(start, data, NULL) / reps;
}

static double polled(size_t bytes, int reps, int both_ways) {
    size_t words = (bytes + 63) / 64 * LINE_WORDS;
    uint64_t *in = buffer(POSTED * words * 8), *out = buffer(bytes), seed = 5;
    int receives = both_ways || rank, sends = both_ways || !rank, posted = 0, got = 0, sent = 0, done[POSTED], count;
    MPI_Request requests[POSTED];
    double start = begin();
    for (int r = 0; r < POSTED; r++) requests[r] = MPI_REQUEST_NULL;
    for (; receives && posted < POSTED && posted < reps; posted++)
        MPI_Irecv(in + posted * words, bytes, MPI_BYTE, MPI_ANY_SOURCE, 2, WORLD, &requests[posted]);
    while ((sends && sent < reps) || (receives && got < reps)) {
        if (sends && sent < reps && (!both_ways || sent - got < 8)) {
            size_t len = draw(&seed, bytes);
            stamp(out, len, len), MPI_Send(out, len, MPI_BYTE, peer, 2, WORLD), sent++;
        }
        if (!receives || got == reps) continue;
        if (both_ways) MPI_Testsome(POSTED, requests, &count, done, MPI_STATUSES_IGNORE);
        else count = 1, MPI_Waitany(POSTED, requests, done, NO);
        for (int d = 0; d < count; d++, got++) {
            uint64_t *data = in + done[d] * words;
            require(data[0] >= 8 && stamped(data, data[0], data[0]), "polled"), data[0] = 0;
            if (posted < reps) MPI_Irecv(data, bytes, MPI_BYTE, MPI_ANY_SOURCE, 2, WORLD, &requests[done[d]]), posted++;
        }
    }
    ack(1);
    return end(start, out, in) / reps;
}
static double waitany(size_t bytes, int reps) { return polled(bytes, reps, 0); }
static double testsome(size_t bytes, int reps) { return polled(bytes, reps, 1); }

static double sweep(size_t bytes, int reps) {
    uint64_t *x = buffer(bytes), *y = buffer(bytes);
    double start = begin();
    for (int i = 0; i < reps; i++)
        for (int face = 0; face < 2; face++) {
            uint64_t *data = face ? y : x;
            size_t len = face ? bytes / 24 * 8 : bytes;
            if (rank == i / 5 % 2) stamp(data, len, i + 1), MPI_Send(data, len, MPI_BYTE, peer, face, WORLD);
            else MPI_Recv(data, len, MPI_BYTE, peer, face, WORLD, NO), require(stamped(data, len, i + 1), "sweep");
        }
    return end(start, x, y) / reps;
}

static uint64_t *field;
static void pass(size_t bytes) {
    for (size_t w = 0; w < bytes / 8; w += LINE_WORDS) field[w] += w;
}

/* Meets the peer through the floor's lines, so that no rank's clock counts the other's sweep. */
static void meet(void) {
    static uint64_t turn;
    atomic_store(&floor_lines[rank][0][4], ++turn);
    while (atomic_load(&floor_lines[peer][0][4]) < turn) {}
}

static double faces(size_t bytes, int reps, int count, int cold, int overlap) {
    size_t words = (bytes + 63) / 64 * LINE_WORDS;
    uint64_t *out = buffer(count * words * 8), *in = buffer(count * words * 8), sum;
    MPI_Request requests[6];
    double took = 0;
    begin();
    for (int i = 1; i <= reps; i++) {
        if (cold) pass(SWEPT), meet();
        double start = MPI_Wtime();
        for (int f = 0; f < count; f++) MPI_Irecv(in + f * words, bytes, MPI_BYTE, peer, f, WORLD, &requests[f]);
        for (int f = 0; f < count; f++)
            stamp(out + f * words, bytes, i + f), MPI_Isend(out + f * words, bytes, MPI_BYTE, peer, f, WORLD, &requests[count + f]);
        if (overlap) pass(bytes * (1 + (i + rank) % 2));
        MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
        for (int f = 0; f < count; f++) require(stamped(in + f * words, bytes, i + f), "faces");
        if (cold) MPI_Allreduce(in, &sum, 1, MPI_UINT64_T, MPI_SUM, WORLD), require(sum == 2ul * i, "sum");
        took += MPI_Wtime() - start;
    }
    free(out), free(in);
    return took / reps;
}
static double cold(size_t bytes, int reps) { return faces(bytes, reps, 3, 1, 0); }
static double overlap(size_t bytes, int reps) { return faces(bytes, reps, 1, 0, 1); }
static double bulk(size_t bytes, int reps) { return faces(bytes, reps, 1, 0, 0); }

static double indexed(size_t bytes, int reps) {
    int *lens = malloc(bytes), *at = malloc(bytes), runs = 0, extent = 0;
    uint64_t seed = 11;
    for (size_t total = 0; total < bytes; total += 8 * lens[runs++])
        at[runs] = extent + draw(&seed, 800) / 8, lens[runs] = draw(&seed, 200) / 8, extent = at[runs] + lens[runs];
    uint64_t *out = buffer(extent * 8), *in = buffer(extent * 8);
    MPI_Datatype type;
    MPI_Type_indexed(runs, lens, at, MPI_UINT64_T, &type), MPI_Type_commit(&type);
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        for (int r = 0; r < runs; r++) out[at[r]] = i;
        MPI_Sendrecv(out, 1, type, peer, 1, in, 1, type, peer, 1, WORLD, NO);
        for (int r = 0; r < runs; r++) require(in[at[r]] == (uint64_t)i, "indexed");
    }
    MPI_Type_free(&type), free(lens), free(at);
    return end(start, out, in) / reps;
}

typedef enum { ALLTOALLV, ALLGATHERV, IALLREDUCE, NEIGHBOR, MAXLOC, INPLACE, REDUCE, SPLIT } Call;
static MPI_Comm ring;

static double call(size_t bytes, int reps, Call which) {
    uint64_t *out = buffer(2 * bytes + 64), *in = buffer(2 * bytes + 64), seed = 13;
    int words = bytes / 8;
    MPI_Request request;
    MPI_Comm comm;
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        int at[2] = {0, words}, counts[2] = {words, words};
        if (which <= ALLGATHERV) counts[0] = draw(&seed, bytes) / 8, counts[1] = draw(&seed, bytes) / 8;
        stamp(out, counts[rank] * 8, i + rank);
        if (which == ALLTOALLV || which == NEIGHBOR) stamp(out + words, counts[rank] * 8, i + rank);
        if (which == ALLTOALLV) MPI_Alltoallv(out, (int[]){counts[rank], counts[rank]}, at, MPI_UINT64_T, in, counts, at, MPI_UINT64_T, WORLD);
        if (which == ALLGATHERV) MPI_Allgatherv(out, counts[rank], MPI_UINT64_T, in, counts, at, MPI_UINT64_T, WORLD);
        if (which == NEIGHBOR) MPI_Neighbor_alltoall(out, words, MPI_UINT64_T, in, words, MPI_UINT64_T, ring);
        if (which <= ALLGATHERV || which == NEIGHBOR) require(stamped(in + at[peer], counts[peer] * 8, i + peer), "gather");
        if (which == IALLREDUCE) MPI_Iallreduce(out, in, words, MPI_UINT64_T, MPI_SUM, WORLD, &request), MPI_Wait(&request, NO);
        if (which == REDUCE) MPI_Reduce(out, in, words, MPI_UINT64_T, MPI_SUM, i % 2, WORLD);
        if (which == IALLREDUCE || (which == REDUCE && rank == i % 2)) require(stamped(in, bytes, 2 * i + 1), "reduce");
        if (which == INPLACE) MPI_Allreduce(MPI_IN_PLACE, out, words, MPI_UINT64_T, MPI_SUM, WORLD), require(stamped(out, bytes, 2 * i + 1), "in place");
        if (which == MAXLOC) {
            struct { double value; int at; } mine = {(i + rank) % 2, rank}, best;
            MPI_Allreduce(&mine, &best, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD), require(best.at == (i + 1) % 2, "maxloc");
        }
        if (which == SPLIT) MPI_Comm_split(WORLD, 0, peer, &comm), MPI_Barrier(comm), MPI_Comm_free(&comm);
    }
    return end(start, out, in) / reps;
}
#define CALL(name, WHICH) static double name(size_t bytes, int reps) { return call(bytes, reps, WHICH); }
CALL(alltoallv, ALLTOALLV) CALL(allgatherv, ALLGATHERV) CALL(iallreduce, IALLREDUCE) CALL(neighbor, NEIGHBOR)
CALL(maxloc, MAXLOC) CALL(inplace, INPLACE) CALL(reduce, REDUCE) CALL(split, SPLIT)

#define ROW(name, size) {#name, name, size, TIME}
static const Row ROWS[] = {
    ROW(jitter, 600), ROW(jitter, 50000), ROW(farm, 3000), ROW(waitany, 400), ROW(testsome, 400), ROW(sweep, 2400),
    ROW(cold, 240), ROW(cold, 12000), ROW(overlap, 150000), ROW(indexed, 30000), ROW(buffered, 320), ROW(bulk, 6000000),
    ROW(alltoallv, 2000), ROW(alltoallv, 900000), ROW(allgatherv, 700), ROW(iallreduce, 24), ROW(neighbor, 1600),
    ROW(maxloc, 16), ROW(inplace, 480000), ROW(reduce, 56000), ROW(split, 0), {0},
};

int main(int argc, char **argv) {
    join(argc, argv);
    field = buffer(SWEPT);
    MPI_Buffer_attach(buffer(1 << 20), 1 << 20);
    MPI_Cart_create(WORLD, 1, (int[]){2}, (int[]){1}, 0, &ring);
    const char *scale = getenv("PATTERNS_SCALE");
    return run(argc, argv, ROWS, scale ? atof(scale) : 1);
}
