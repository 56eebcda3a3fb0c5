/* The time in ns that a bare cache line takes between two processes, which share `lines`. */
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

enum { LINES = 256, BOUNCES = 2000 };

double floor_ns(_Atomic uint64_t lines[2][LINES][8], int rank) {
    static uint64_t turn;
    struct timespec start = {0}, end;
    for (int i = -LINES; i < BOUNCES; i++) {
        if (i == 0) clock_gettime(CLOCK_MONOTONIC, &start);
        int line = ++turn % LINES;
        if (rank == 0) atomic_store_explicit(lines[0][line], turn, memory_order_release);
        while (atomic_load_explicit(lines[1 - rank][line], memory_order_acquire) != turn) {}
        if (rank == 1) atomic_store_explicit(lines[1][line], turn, memory_order_release);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / BOUNCES / 2;
}
