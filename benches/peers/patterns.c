/* What `nearwire bench --patterns` measures, for any MPI: what programs do besides ping-pongs.
 *
 *   posted_ping_N  half a round trip, with the receive posted first and then waited for
 *   any_ping_N     the same with a blocking receive from any source, of any tag
 *   sync_ping_N    the same with synchronous sends
 *   probe_ping_N   the same with a matched probe, for a message of unknown length
 *   reply_N        a round trip: 16 bytes ask, and N bytes answer
 *   exchange_N     both ranks post a receive, start a send, and wait for both
 *   halo_N         six faces of N/4 to N bytes each way, on six tags, and one wait for all
 *   persistent_N   the same through persistent requests
 *   column_N       an exchange of N bytes that lie 8 at a time, 1 KiB apart
 *   face_N         an exchange of N bytes that lie 512 at a time, 4 KiB apart
 *   oneway_N       time a message in a one-way stream of blocking calls
 *   mixed_N        the same for non-blocking calls, with sizes spread from 8 to N bytes
 *   wildcard_N     time a message with N receives from any source posted, arriving in reverse order
 *   idle_test_N    a test that finds nothing, with N receives posted
 *   idle_probe_N   a probe that finds nothing
 *   self_N         a send and receive within one rank
 *   barrier_N, allreduce_N, bcast_N, allgather_N, alltoall_N
 *                  one collective of N bytes a rank; the broadcast's root alternates
 *
 * harness.h says how to run it. PATTERNS_SCALE in the environment multiplies the sizes, to show that
 * nothing is tuned to them.
 */
#define ROUND_SECONDS 0.005
#include "harness.h"

enum { FACES = 6, WINDOW = 32 };

typedef enum { POSTED, ANY, SYNC, PROBE } Ping;

static double ping(size_t bytes, int reps, Ping how) {
    uint64_t *out = buffer(bytes), *in = buffer(bytes);
    MPI_Request request;
    MPI_Message message;
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        if (how == POSTED) MPI_Irecv(in, bytes, MPI_BYTE, peer, 1, WORLD, &request);
        for (int sender = 0; sender < 2; sender++) {
            if (rank == sender) {
                stamp(out, bytes, i);
                if (how == SYNC) MPI_Ssend(out, bytes, MPI_BYTE, peer, 1, WORLD);
                else MPI_Send(out, bytes, MPI_BYTE, peer, 1, WORLD);
                continue;
            }
            if (how == POSTED) MPI_Wait(&request, MPI_STATUS_IGNORE);
            if (how == ANY) MPI_Recv(in, bytes, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
            if (how == SYNC) MPI_Recv(in, bytes, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
            if (how == PROBE) {
                MPI_Mprobe(peer, 1, WORLD, &message, MPI_STATUS_IGNORE);
                MPI_Mrecv(in, bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
            }
            require(stamped(in, bytes, i), "ping");
        }
    }
    return end(start, out, in) / reps / 2;
}

static double posted_ping(size_t bytes, int reps) { return ping(bytes, reps, POSTED); }
static double any_ping(size_t bytes, int reps) { return ping(bytes, reps, ANY); }
static double sync_ping(size_t bytes, int reps) { return ping(bytes, reps, SYNC); }
static double probe_ping(size_t bytes, int reps) { return ping(bytes, reps, PROBE); }

static double reply(size_t bytes, int reps) {
    uint64_t *out = buffer(bytes), *in = buffer(bytes);
    size_t sent = rank ? bytes : 16, got = rank ? 16 : bytes;
    double start = begin();
    for (int i = 1; i <= reps; i++)
        for (int sender = 0; sender < 2; sender++)
            if (rank == sender) {
                stamp(out, sent, i);
                MPI_Send(out, sent, MPI_BYTE, peer, 1, WORLD);
            } else {
                MPI_Recv(in, got, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
                require(stamped(in, got, i), "reply");
            }
    return end(start, out, in) / reps;
}

/* Each two faces are opposite, and half as long as the two before. */
static size_t face_bytes(size_t bytes, int face) { return (bytes >> face / 2) & ~(size_t)7; }

static double faces(size_t bytes, int reps, int count) {
    size_t words = (bytes + 63) / 64 * LINE_WORDS, len[FACES];
    uint64_t *out = buffer(count * words * 8), *in = buffer(count * words * 8);
    MPI_Request requests[2 * FACES];
    for (int f = 0; f < count; f++) len[f] = face_bytes(bytes, f);
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        for (int f = 0; f < count; f++)
            MPI_Irecv(in + f * words, len[f], MPI_BYTE, peer, f ^ (count > 1), WORLD, &requests[f]);
        for (int f = 0; f < count; f++) {
            stamp(out + f * words, len[f], i + f);
            MPI_Isend(out + f * words, len[f], MPI_BYTE, peer, f, WORLD, &requests[count + f]);
        }
        MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
        for (int f = 0; f < count; f++) require(stamped(in + f * words, len[f], i + (f ^ (count > 1))), "faces");
    }
    return end(start, out, in) / reps;
}

static double exchange(size_t bytes, int reps) { return faces(bytes, reps, 1); }
static double halo(size_t bytes, int reps) { return faces(bytes, reps, FACES); }

static double strided(size_t bytes, int reps, size_t block, size_t stride) {
    size_t count = bytes / block, step = stride / 8;
    uint64_t *out = buffer(count * stride), *in = buffer(count * stride);
    MPI_Datatype type;
    MPI_Type_vector(count, block, stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        for (size_t b = 0; b < count; b++) stamp(out + b * step, block, i);
        MPI_Sendrecv(out, 1, type, peer, 1, in, 1, type, peer, 1, WORLD, MPI_STATUS_IGNORE);
        for (size_t b = 0; b < count; b++) require(stamped(in + b * step, block, i), "strided");
    }
    MPI_Type_free(&type);
    return end(start, out, in) / reps;
}

static double column(size_t bytes, int reps) { return strided(bytes, reps, 8, 1024 + 8); }
static double face(size_t bytes, int reps) { return strided(bytes, reps, 512, 4096 + 64); }

static double oneway(size_t bytes, int reps) {
    uint64_t *data = buffer(bytes);
    double start = begin();
    for (int i = 1; i <= reps; i++)
        if (rank == 0) {
            stamp(data, bytes, i);
            MPI_Send(data, bytes, MPI_BYTE, peer, 1, WORLD);
        } else {
            MPI_Recv(data, bytes, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
            require(stamped(data, bytes, i), "oneway");
        }
    ack(1);
    return end(start, data, NULL) / reps;
}

static double mixed(size_t bytes, int reps) {
    size_t words = (bytes + 63) / 64 * LINE_WORDS, len[WINDOW];
    if (bytes < 8) refuse("mixed_N needs N of 8 or more", "");
    uint64_t *data = buffer(WINDOW * words * 8), seed = 1;
    MPI_Request requests[WINDOW];
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        for (int w = 0; w < WINDOW; w++) {
            seed = seed * 6364136223846793005 + 1442695040888963407;
            len[w] = 8 + (((seed >> 20) % (bytes - 7) >> (seed >> 60) % 10) & ~(size_t)7);
            if (rank == 0) stamp(data + w * words, len[w], i + w);
            if (rank == 0) MPI_Isend(data + w * words, len[w], MPI_BYTE, peer, w, WORLD, &requests[w]);
            else MPI_Irecv(data + w * words, bytes, MPI_BYTE, peer, w, WORLD, &requests[w]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int w = 0; rank == 1 && w < WINDOW; w++) require(stamped(data + w * words, len[w], i + w), "mixed");
        ack(1);
    }
    return end(start, data, NULL) / reps / WINDOW;
}

static double wildcard(size_t depth, int reps) {
    uint64_t *values = buffer(depth * 8);
    MPI_Request *requests = malloc(depth * sizeof *requests);
    double start = begin();
    for (int i = 0; i < reps; i++) {
        for (size_t tag = 0; rank == 1 && tag < depth; tag++)
            MPI_Irecv(&values[tag], 8, MPI_BYTE, MPI_ANY_SOURCE, tag, WORLD, &requests[tag]);
        ack(1);
        for (size_t tag = depth; rank == 0 && tag--;) MPI_Send(&(uint64_t){tag + i}, 8, MPI_BYTE, peer, tag, WORLD);
        if (rank == 1) MPI_Waitall(depth, requests, MPI_STATUSES_IGNORE);
        for (size_t tag = 0; rank == 1 && tag < depth; tag++) require(values[tag] == tag + i, "wildcard");
    }
    ack(1);
    return end(start, values, requests) / reps / depth;
}

static double idle(size_t posted, int reps) {
    MPI_Request *requests = malloc((posted + 1) * sizeof *requests);
    int found = 0;
    for (size_t r = 0; r < posted; r++) MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, &requests[r]);
    double start = begin();
    for (int i = 0; i < reps; i++) {
        if (posted) MPI_Test(&requests[0], &found, MPI_STATUS_IGNORE);
        else MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &found, MPI_STATUS_IGNORE);
        require(!found, "idle");
    }
    double took = MPI_Wtime() - start;
    MPI_Barrier(WORLD);
    for (size_t r = 0; r < posted; r++) MPI_Send(NULL, 0, MPI_BYTE, peer, 1, WORLD);
    MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
    free(requests);
    return took / reps;
}

static double self(size_t bytes, int reps) {
    uint64_t *out = buffer(bytes), *in = buffer(bytes);
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        stamp(out, bytes, i);
        MPI_Sendrecv(out, bytes, MPI_BYTE, rank, 1, in, bytes, MPI_BYTE, rank, 1, WORLD, MPI_STATUS_IGNORE);
        require(stamped(in, bytes, i), "self");
    }
    return end(start, out, in) / reps;
}

#ifndef NEARWIRE_STAND_IN /* The C API has no persistent requests and no collectives. */

static double persistent(size_t bytes, int reps) {
    size_t words = (bytes + 63) / 64 * LINE_WORDS, len[FACES];
    uint64_t *out = buffer(FACES * words * 8), *in = buffer(FACES * words * 8);
    MPI_Request requests[2 * FACES];
    for (int f = 0; f < FACES; f++) {
        len[f] = face_bytes(bytes, f);
        MPI_Recv_init(in + f * words, len[f], MPI_BYTE, peer, f ^ 1, WORLD, &requests[f]);
        MPI_Send_init(out + f * words, len[f], MPI_BYTE, peer, f, WORLD, &requests[FACES + f]);
    }
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        for (int f = 0; f < FACES; f++) MPI_Start(&requests[f]);
        for (int f = 0; f < FACES; f++) {
            stamp(out + f * words, len[f], i + f);
            MPI_Start(&requests[FACES + f]);
        }
        MPI_Waitall(2 * FACES, requests, MPI_STATUSES_IGNORE);
        for (int f = 0; f < FACES; f++) require(stamped(in + f * words, len[f], i + (f ^ 1)), "persistent");
    }
    for (int r = 0; r < 2 * FACES; r++) MPI_Request_free(&requests[r]);
    return end(start, out, in) / reps;
}

typedef enum { BARRIER, ALLREDUCE, BCAST, ALLGATHER, ALLTOALL } Collective;

static double collective(size_t bytes, int reps, Collective which) {
    uint64_t *out = buffer(2 * bytes + 8), *in = buffer(2 * bytes + 8);
    int words = bytes / 8;
    double start = begin();
    for (int i = 1; i <= reps; i++) {
        stamp(out, bytes, i + rank);
        if (which == ALLTOALL) stamp(out + words, bytes, i + rank);
        if (which == BARRIER) MPI_Barrier(WORLD);
        if (which == ALLREDUCE) MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_SUM, WORLD);
        if (which == BCAST) MPI_Bcast(out, words, MPI_UINT64_T, i % 2, WORLD);
        if (which == ALLGATHER) MPI_Allgather(out, words, MPI_UINT64_T, in, words, MPI_UINT64_T, WORLD);
        if (which == ALLTOALL) MPI_Alltoall(out, words, MPI_UINT64_T, in, words, MPI_UINT64_T, WORLD);
        if (which == ALLREDUCE) require(stamped(in, bytes, 2 * i + 1), "allreduce");
        if (which == BCAST) require(stamped(out, bytes, i + i % 2), "bcast");
        if (which >= ALLGATHER) require(stamped(in + peer * words, bytes, i + peer), "gather");
    }
    return end(start, out, in) / reps;
}

static double barrier(size_t bytes, int reps) { return collective(bytes, reps, BARRIER); }
static double allreduce(size_t bytes, int reps) { return collective(bytes, reps, ALLREDUCE); }
static double bcast(size_t bytes, int reps) { return collective(bytes, reps, BCAST); }
static double allgather(size_t bytes, int reps) { return collective(bytes, reps, ALLGATHER); }
static double alltoall(size_t bytes, int reps) { return collective(bytes, reps, ALLTOALL); }

#endif

static const Row ROWS[] = {
    {"posted_ping", posted_ping, 8, TIME},
    {"any_ping", any_ping, 8, TIME},
    {"sync_ping", sync_ping, 8, TIME},
    {"probe_ping", probe_ping, 200, TIME},
    {"reply", reply, 1000, TIME},
    {"exchange", exchange, 8, TIME},
    {"exchange", exchange, 1000, TIME},
    {"exchange", exchange, 20000, TIME},
    {"exchange", exchange, 400000, TIME},
    {"halo", halo, 512, TIME},
    {"halo", halo, 32768, TIME},
    {"column", column, 8000, TIME},
    {"face", face, 262144, TIME},
    {"oneway", oneway, 8, TIME},
    {"oneway", oneway, 600, TIME},
    {"mixed", mixed, 16384, TIME},
    {"wildcard", wildcard, 1000, TIME},
    {"idle_test", idle, 1, TIME},
    {"idle_probe", idle, 0, TIME},
    {"self", self, 64, TIME},
#ifndef NEARWIRE_STAND_IN
    {"persistent", persistent, 512, TIME},
    {"barrier", barrier, 0, TIME},
    {"allreduce", allreduce, 8, TIME},
    {"allreduce", allreduce, 8000, TIME},
    {"allreduce", allreduce, 2000000, TIME},
    {"bcast", bcast, 100000, TIME},
    {"allgather", allgather, 4000, TIME},
    {"alltoall", alltoall, 250000, TIME},
#endif
    {0},
};

int main(int argc, char **argv) {
    join(argc, argv);
    const char *scale = getenv("PATTERNS_SCALE");
    return run(argc, argv, ROWS, scale ? atof(scale) : 0);
}
