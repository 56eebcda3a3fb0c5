// What the MPI tests share.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <string.h>

#include "../../tests/c/check.h"

#define OK(call) CHECK((call) == MPI_SUCCESS)
#define WORLD MPI_COMM_WORLD
#define NO_STATUS MPI_STATUS_IGNORE
#define NO_STATUSES MPI_STATUSES_IGNORE

typedef void test_t(void);

static int rank, peer;

static inline void meet(void) { OK(MPI_Barrier(WORLD)); }

// Joins a job of four ranks, with MPI_THREAD_MULTIPLE if the argument is --threads.
static inline bool join(int argc, char **argv) {
    bool threaded = argc > 1 && !strcmp(argv[1], "--threads");
    int wanted = threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided, size;
    OK(MPI_Init_thread(&argc, &argv, wanted, &provided));
    OK(MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN));
    OK(MPI_Comm_rank(WORLD, &rank) || MPI_Comm_size(WORLD, &size));
    CHECK(provided == wanted && size == 4);
    return threaded;
}

// At a distance of 0 the partner is the rank itself, at 1 it is on the same node, and at 2 it is
// on the other node if there are two.
static inline void run_at(int distance, test_t *const *tests, size_t count) {
    peer = rank ^ distance;
    for (size_t nth = 0; nth < count; nth++) {
        tests[nth]();
        meet();
    }
}

static inline int leave(void) {
    OK(MPI_Finalize());
    if (rank == 0) puts("passed");
    return 0;
}
