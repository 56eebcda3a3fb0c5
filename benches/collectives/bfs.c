/* examples/bfs.rs in C, under any MPI: bfs SCALE SEARCHES. It counts the vertices that it reaches. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define UNREACHED UINT32_MAX

typedef struct {
    uint32_t *items;
    size_t len, room;
} List;

static uint32_t me, ranks, vertices, (*tree)[2];
static List *neighbours, *outboxes, frontier, inbox;

static inline uint32_t *extend(List *list, size_t more) {
    if ((list->len += more) > list->room) list->items = realloc(list->items, (list->room = 2 * list->len) * 4);
    return list->items + list->len - more;
}

static uint64_t hash(uint64_t seed) {
    uint64_t z = (seed + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static void edge(int scale, uint64_t nth, uint32_t ends[2]) {
    uint32_t drawn[2] = {0};
    for (int bit = 0; bit < scale; bit++) {
        uint64_t draw = hash(nth << 5 | bit) % 100;
        drawn[0] |= (uint32_t)(draw >= 76) << bit;
        drawn[1] |= (uint32_t)((draw >= 57 && draw < 76) || draw >= 95) << bit;
    }
    for (int end = 0; end < 2; end++) {
        ends[end] = 0;
        for (int bit = 0; bit < scale; bit++) ends[end] = ends[end] << 1 | (drawn[end] * 0x9e3779b9 >> bit & 1);
    }
}

/* NBX. Two exchanges never mix, since an allreduce comes between them. */
static void sparse_exchange(void) {
    MPI_Request sends[ranks], barrier = MPI_REQUEST_NULL;
    MPI_Status status, statuses[ranks];
    int count = 0, found, len;
    for (uint32_t to = 0; to < ranks; to++)
        if (to != me && outboxes[to].len)
            MPI_Issend(outboxes[to].items, outboxes[to].len, MPI_UINT32_T, to, 0, WORLD, &sends[count++]);
    for (int is_over = 0; !is_over;) {
        if (barrier == MPI_REQUEST_NULL) {
            MPI_Testall(count, sends, &found, statuses);
            if (found) MPI_Ibarrier(WORLD, &barrier);
        } else {
            MPI_Test(&barrier, &is_over, MPI_STATUS_IGNORE);
        }
        MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, &status);
        if (!found) continue;
        MPI_Get_count(&status, MPI_UINT32_T, &len);
        MPI_Recv(extend(&inbox, len), len, MPI_UINT32_T, status.MPI_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

static void visit(List *visits, uint32_t level) {
    for (uint32_t *it = visits->items, *end = it + visits->len; it < end; it += 2)
        if (tree[it[0] / ranks][0] == UNREACHED) {
            tree[it[0] / ranks][0] = it[1], tree[it[0] / ranks][1] = level;
            *extend(&frontier, 1) = it[0];
        }
}

static uint64_t search(uint32_t root) {
    memset(tree, 0xff, vertices * sizeof *tree);
    if (root % ranks == me) tree[root / ranks][0] = *extend(&frontier, 1) = root, tree[root / ranks][1] = 0;
    uint64_t reached = 1, found;
    for (uint32_t level = 1;; level++, reached += found) {
        for (size_t nth = 0; nth < frontier.len; nth++) {
            uint32_t u = frontier.items[nth];
            for (uint32_t *v = neighbours[u / ranks].items, *end = v + neighbours[u / ranks].len; v < end; v++)
                memcpy(extend(&outboxes[*v % ranks], 2), (uint32_t[]){*v, u}, 8);
        }
        frontier.len = inbox.len = 0;
        sparse_exchange();
        visit(&inbox, level), visit(&outboxes[me], level);
        for (uint32_t to = 0; to < ranks; to++) outboxes[to].len = 0;
        found = frontier.len;
        MPI_Allreduce(MPI_IN_PLACE, &found, 1, MPI_UINT64_T, MPI_SUM, WORLD);
        if (!found) return reached;
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc != 3) return fprintf(stderr, "usage: bfs SCALE SEARCHES\n"), 2;
    int scale = atoi(argv[1]), searches = atoi(argv[2]);
    MPI_Comm_rank(WORLD, (int *)&me);
    MPI_Comm_size(WORLD, (int *)&ranks);
    vertices = ((1u << scale) + ranks - 1) / ranks;
    neighbours = calloc(vertices, sizeof(List)), outboxes = calloc(ranks, sizeof(List));
    tree = malloc(vertices * sizeof *tree);
    uint32_t ends[2];
    for (uint64_t nth = 0; nth < 16ull << scale; nth++) {
        edge(scale, nth, ends);
        for (int end = 0; end < 2; end++)
            if (ends[end] % ranks == me) *extend(&neighbours[ends[end] / ranks], 1) = ends[!end];
    }
    double took = 0;
    unsigned long reached = 0;
    for (int nth = 0; nth < searches; nth++) {
        edge(scale, nth % (16ull << scale), ends);
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        reached += search(ends[0]);
        took += MPI_Wtime() - start;
    }
    if (me == 0) printf("%d searches of %.3f us, with %lu vertices in all\n", searches, took * 1e6 / searches, reached);
    return MPI_Finalize();
}
