/* examples/cg.rs in C, under any MPI: cg SIZE REPEATS. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static MPI_Comm grid;
static MPI_Datatype faces[3];
static int own[3], first[3], neighbours[3][2];
static long strides[3], cells;

static void laplacian(const double *restrict p, double *restrict q, const int low[3], const int high[3]) {
    for (int i = low[0]; i < high[0]; i++)
        for (int j = low[1]; j < high[1]; j++)
            for (long row = i * strides[0] + j * strides[1], at = row + low[2]; at < row + high[2]; at++)
                q[at] = 6 * p[at] - (p[at - strides[0]] + p[at + strides[0]] + p[at - strides[1]] +
                                     p[at + strides[1]] + p[at - 1] + p[at + 1]);
}

/* q = A p. The inner cells are done while the halo travels. */
static void apply(double *p, double *q) {
    MPI_Request requests[12];
    int count = 0, low[3], high[3], inner[2][3];
    for (int axis = 0; axis < 3; axis++) {
        low[axis] = inner[0][axis] = 1, high[axis] = inner[1][axis] = own[axis] + 1;
        for (int side = 0; side < 2; side++) {
            int peer = neighbours[axis][side];
            if (peer == MPI_PROC_NULL) continue;
            long ghost = side ? own[axis] + 1 : 0, edge = side ? own[axis] : 1;
            MPI_Irecv(p + ghost * strides[axis], 1, faces[axis], peer, 0, grid, &requests[count++]);
            MPI_Isend(p + edge * strides[axis], 1, faces[axis], peer, 0, grid, &requests[count++]);
            inner[side][axis] += side ? -1 : 1;
        }
    }
    laplacian(p, q, inner[0], inner[1]);
    MPI_Status statuses[12];
    MPI_Waitall(count, requests, statuses);
    for (int axis = 0; axis < 3; axis++) {
        high[axis] = inner[0][axis];
        laplacian(p, q, low, high);
        low[axis] = inner[1][axis], high[axis] = own[axis] + 1;
        laplacian(p, q, low, high);
        low[axis] = inner[0][axis], high[axis] = inner[1][axis];
    }
}

static double dot(const double *a, const double *b) {
    double sums[8] = {0}, sum = 0;
    long at = 0;
    for (; at + 8 <= cells; at += 8)
        for (int lane = 0; lane < 8; lane++) sums[lane] += a[at + lane] * b[at + lane];
    for (; at < cells; at++) sum += a[at] * b[at];
    for (int lane = 0; lane < 8; lane++) sum += sums[lane];
    return sum;
}

static int solve(const double *b, double *restrict x) {
    size_t bytes = cells * sizeof *b;
    double *restrict r = memcpy(malloc(bytes), b, bytes), *restrict p = memcpy(malloc(bytes), b, bytes);
    double *restrict q = calloc(1, bytes), rr = dot(r, r);
    memset(x, 0, bytes);
    MPI_Allreduce(MPI_IN_PLACE, &rr, 1, MPI_DOUBLE, MPI_SUM, grid);
    int iterations = 0;
    for (double goal = rr * 1e-20; rr > goal; iterations++) {
        apply(p, q);
        double pq = dot(p, q), previous = rr;
        MPI_Allreduce(MPI_IN_PLACE, &pq, 1, MPI_DOUBLE, MPI_SUM, grid);
        double alpha = rr / pq;
        for (long at = 0; at < cells; at++) r[at] -= alpha * q[at];
        rr = dot(r, r);
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, &rr, 1, MPI_DOUBLE, MPI_SUM, grid, &request);
        for (long at = 0; at < cells; at++) x[at] += alpha * p[at];
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        double beta = rr / previous;
        for (long at = 0; at < cells; at++) p[at] = r[at] + beta * p[at];
    }
    free(r), free(p), free(q);
    return iterations;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc != 3) return fprintf(stderr, "usage: cg SIZE REPEATS\n"), 2;
    int n = atoi(argv[1]), repeats = atoi(argv[2]), ranks[3] = {0}, place[3], me, size, shape[3];
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, 3, ranks);
    MPI_Cart_create(MPI_COMM_WORLD, 3, ranks, (int[3]){0}, 0, &grid);
    MPI_Comm_rank(grid, &me);
    MPI_Cart_coords(grid, me, 3, place);
    cells = 1;
    for (int axis = 2; axis >= 0; axis--) {
        int share = n / ranks[axis], extra = n % ranks[axis];
        own[axis] = share + (place[axis] < extra);
        first[axis] = share * place[axis] + (place[axis] < extra ? place[axis] : extra);
        strides[axis] = cells, cells *= shape[axis] = own[axis] + 2;
        MPI_Cart_shift(grid, axis, 1, &neighbours[axis][0], &neighbours[axis][1]);
    }
    for (int axis = 0; axis < 3; axis++) {
        int face[3] = {own[0], own[1], own[2]}, corner[3] = {1, 1, 1};
        face[axis] = 1, corner[axis] = 0;
        MPI_Type_create_subarray(3, shape, face, corner, MPI_ORDER_C, MPI_DOUBLE, &faces[axis]);
        MPI_Type_commit(&faces[axis]);
    }

    double *b = calloc(cells, sizeof *b), *known = calloc(cells, sizeof *b), *x = calloc(cells, sizeof *b);
    double h = 1.0 / (n + 1), error = 0, f[3];
    for (long at = 0; at < cells; at++) {
        int is_owned = 1;
        for (int axis = 0; axis < 3; axis++) {
            int index = at / strides[axis] % shape[axis];
            double t = (first[axis] + index) * h;
            f[axis] = t * (1 - t), is_owned &= index >= 1 && index <= own[axis];
        }
        if (is_owned) b[at] = 2 * h * h * (f[1] * f[2] + f[0] * f[2] + f[0] * f[1]), known[at] = f[0] * f[1] * f[2];
    }
    MPI_Barrier(grid);
    double start = MPI_Wtime();
    int iterations = 0;
    for (int repeat = 0; repeat < repeats; repeat++) iterations += solve(b, x);
    double each = (MPI_Wtime() - start) * 1e6 / iterations;
    for (long at = 0; at < cells; at++)
        if (b[at] != 0) error = fmax(error, fabs(x[at] - known[at]));
    if (me == 0) printf("%d iterations of %.3f us\n", iterations / repeats, each);
    MPI_Finalize();
    return !(error < 1e-9);
}
