/* What mpi_bench.c, patterns.c and irregular.c share: checked payloads, the floor, and timed rounds.
 *
 * Each is a program for two ranks on one machine, under any MPI. With no argument it times its usual
 * rows. One argument lists rows of any size, separated by commas. A wrong payload aborts the job.
 * With PATTERNS_SHARED in the environment, it asks for MPI_THREAD_MULTIPLE.
 *
 * It prints "row<TAB>value<TAB>unit<TAB>floor" for each round. The floor is the time in ns that a bare
 * cache line takes between the same two processes, measured before and after the round. Where the two
 * readings disagree the CPUs moved, and the round is dropped.
 *
 * Define ROUND_SECONDS, the least time that a round takes, before including this.
 */
#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ROUNDS = 7, LINE_WORDS = 8, ACK_TAG = 32000, FLOOR_LINES = 256, FLOOR_BOUNCES = 2000 };
#define WORLD MPI_COMM_WORLD

/* Returns the seconds for each thing that its row counts. */
typedef double Measure(size_t size, int reps);

typedef enum { TIME, RATE, BANDWIDTH } Unit;

typedef struct {
    const char *name;
    Measure *measure;
    size_t size;
    Unit unit;
} Row;

static int rank, peer;
static _Atomic uint64_t (*floor_lines)[FLOOR_LINES][LINE_WORDS];

static void refuse(const char *problem, const char *detail) {
    fprintf(stderr, "%s%s\n", problem, detail);
    MPI_Abort(WORLD, 1);
}

static void require(int ok, const char *what) {
    if (!ok) refuse("wrong payload in ", what);
}

static void stamp(uint64_t *buf, size_t bytes, uint64_t value) {
    for (size_t i = 0; i < bytes / 8; i += LINE_WORDS) buf[i] = value;
}

static int stamped(const uint64_t *buf, size_t bytes, uint64_t value) {
    uint64_t diff = 0;
    for (size_t i = 0; i < bytes / 8; i += LINE_WORDS) diff |= buf[i] ^ value;
    return diff == 0;
}

static void *buffer(size_t bytes) {
    void *buf = aligned_alloc(4096, (bytes | 4095) + 1);
    if (!buf) refuse("out of memory", "");
    return memset(buf, 0, bytes);
}

static void ack(int from) {
    if (rank == from) MPI_Send(NULL, 0, MPI_BYTE, peer, ACK_TAG, WORLD);
    else MPI_Recv(NULL, 0, MPI_BYTE, peer, ACK_TAG, WORLD, MPI_STATUS_IGNORE);
}

static double begin(void) {
    MPI_Barrier(WORLD);
    return MPI_Wtime();
}

/* Frees a measurement's two buffers, and returns the seconds since start. */
static double end(double start, void *first, void *second) {
    double took = MPI_Wtime() - start;
    free(first), free(second);
    return took;
}

static void share_floor_lines(void) {
    char name[32];
    snprintf(name, sizeof name, "/nearwire-peers-%d", getpid());
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    size_t bytes = 2 * sizeof *floor_lines;
    int fd = shm_open(name, O_CREAT | O_RDWR, 0600);
    if (fd < 0 || ftruncate(fd, bytes)) perror(name), MPI_Abort(WORLD, 2);
    floor_lines = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    MPI_Barrier(WORLD);
    if (rank == 0) shm_unlink(name);
}

/* Bounces a counter along a ring of cache lines in each direction, as the barest queue would. */
static double floor_ns(void) {
    static uint64_t turn;
    double start = 0;
    MPI_Barrier(WORLD);
    for (int i = -FLOOR_LINES; i < FLOOR_BOUNCES; i++) {
        if (i == 0) start = MPI_Wtime();
        size_t line = ++turn % FLOOR_LINES;
        if (rank == 0) atomic_store_explicit(floor_lines[0][line], turn, memory_order_release);
        while (atomic_load_explicit(floor_lines[peer][line], memory_order_acquire) != turn) {}
        if (rank == 1) atomic_store_explicit(floor_lines[1][line], turn, memory_order_release);
    }
    return (MPI_Wtime() - start) / FLOOR_BOUNCES / 2 * 1e9;
}

/* Sizes a round, which also warms the path up. */
static int calibrate(Measure *measure, size_t size) {
    int reps = 1;
    for (int enough = 0; !enough;) {
        double start = MPI_Wtime();
        measure(size, reps *= 2);
        enough = reps >= 4 && MPI_Wtime() - start > ROUND_SECONDS;
        MPI_Bcast(&enough, 1, MPI_INT, 0, WORLD);
    }
    return reps;
}

/* A `scale` other than 0 multiplies a size of 8 or more, which is then rounded up to a multiple of 8. */
static void time_row(Row row, double scale) {
    static const char *const UNITS[] = {[TIME] = "ns", [RATE] = "M/s", [BANDWIDTH] = "GB/s"};
    size_t size = scale > 0 && row.size >= 8 ? (size_t)(row.size * scale + 7) / 8 * 8 : row.size;
    int reps = calibrate(row.measure, size);
    for (int r = 0; r < ROUNDS; r++) {
        double before = floor_ns(), seconds = row.measure(size, reps), after = floor_ns();
        double value = row.unit == RATE ? 1e-6 / seconds : row.unit == BANDWIDTH ? size * 1e-9 / seconds : seconds * 1e9;
        if (rank == 0 && before < after * 1.25 && after < before * 1.25)
            printf("%s_%zu\t%.2f\t%s\t%.1f\n", row.name, size, value, UNITS[row.unit], (before + after) / 2);
    }
    fflush(stdout);
}

static Row named_row(const Row *rows, const char *label) {
    for (; rows->name; rows++) {
        Row row = *rows;
        size_t len = strlen(row.name);
        if (!strncmp(label, row.name, len) && sscanf(label + len, "_%zu", &row.size) == 1) return row;
    }
    refuse("no such row: ", label);
    return *rows;
}

static void join(int argc, char **argv) {
    int ranks, threads = getenv("PATTERNS_SHARED") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, granted;
    MPI_Init_thread(&argc, &argv, threads, &granted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (granted < threads) refuse("this MPI has no MPI_THREAD_MULTIPLE", "");
    if (ranks != 2 || argc > 2) refuse("usage: mpirun -n 2 PROGRAM [ROW,...]", "");
    peer = 1 - rank;
    share_floor_lines();
}

/* The rest of the program. `rows` are the usual ones, and end with one that has no name. */
static int run(int argc, char **argv, const Row *rows, double scale) {
    calibrate(rows->measure, rows->size); /* lets lazy connections finish */

    if (argc == 1)
        for (const Row *row = rows; row->name; row++) time_row(*row, scale);
    else
        for (char *label = strtok(argv[1], ","); label; label = strtok(NULL, ","))
            time_row(named_row(rows, label), scale);
    return MPI_Finalize();
}
