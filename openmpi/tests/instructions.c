// instructions CALLS: makes the named calls again and again, and has callgrind count those of rank 0.
// Each message is in its ring before it is waited for, so no wait spins and the count is exact.
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#include "test.h"

enum { WARM_UP = 100, ROUNDS = 2000, POSTED = 16 };

static int round_now;
static long out, in[POSTED];
static MPI_Request requests[POSTED];

#define COUNTED(calls)                                       \
    do {                                                     \
        if (round_now >= WARM_UP) CALLGRIND_TOGGLE_COLLECT; \
        calls;                                               \
        if (round_now >= WARM_UP) CALLGRIND_TOGGLE_COLLECT; \
    } while (0)

// A barrier that leaves MPI alone.
static void meet_aside(void) {
    static atomic_long *arrivals;
    static long due;
    if (!arrivals) {
        int file = open("arrivals", O_RDWR | O_CREAT, 0600);
        CHECK(file >= 0 && ftruncate(file, sizeof *arrivals) == 0);
        arrivals = mmap(NULL, sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        CHECK(arrivals != MAP_FAILED);
    }
    atomic_fetch_add(arrivals, 1);
    due += 2;
    while (*arrivals < due) sched_yield();
}

static void post(int nth, int source) {
    MPI_Irecv(&in[nth], 1, MPI_LONG, source, 0, WORLD, &requests[nth]);
}

static void exchange(void) {
    COUNTED(post(0, !rank); MPI_Isend(&out, 1, MPI_LONG, !rank, 0, WORLD, &requests[1]));
    meet_aside();
    COUNTED(MPI_Waitall(2, requests, NO_STATUSES));
    CHECK(in[0] == out);
}

// One message comes for the oldest of several receives, which is then posted again.
static void among_several(bool is_test) {
    for (int nth = 0; round_now == 0 && nth < POSTED; nth++) post(nth, MPI_ANY_SOURCE);
    MPI_Send(&out, 1, MPI_LONG, !rank, 0, WORLD);
    meet_aside();
    int done[POSTED], count = 1;
    if (is_test) COUNTED(MPI_Testsome(POSTED, requests, &count, done, NO_STATUSES));
    else COUNTED(MPI_Waitany(POSTED, requests, done, NO_STATUS));
    CHECK(count == 1 && in[done[0]] == out);
    COUNTED(post(done[0], MPI_ANY_SOURCE));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    for (int nth = 0; nth < POSTED; nth++) requests[nth] = MPI_REQUEST_NULL;
    MPI_Barrier(WORLD);
    CALLGRIND_START_INSTRUMENTATION;
    for (; round_now < WARM_UP + ROUNDS; round_now++, out++) {
        meet_aside();
        if (!strcmp(argv[1], "exchange")) exchange();
        else among_several(!strcmp(argv[1], "testsome"));
    }
    CALLGRIND_STOP_INSTRUMENTATION;
    for (int nth = 0; nth < POSTED; nth++)
        if (requests[nth] != MPI_REQUEST_NULL) MPI_Cancel(&requests[nth]);
    MPI_Waitall(POSTED, requests, NO_STATUSES);
    if (rank == 0) printf("%d\n", ROUNDS);
    return MPI_Finalize();
}
