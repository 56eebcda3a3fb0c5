/* Just enough of MPI, over nearwire's C API, to time that API with mpi_bench.c and patterns.c.
 *
 * Each call is the one that a C program written for nearwire would make, and the compiler folds the
 * rest away. This is no MPI: it serves two ranks, one communicator, and no statuses.
 *
 *   scripts/install-c-library target/c-library
 *   cc -O2 -Ibenches/peers/stand-in -Iinclude benches/peers/patterns.c -o target/patterns \
 *      -Ltarget/c-library/lib -Wl,-rpath,$PWD/target/c-library/lib -lnearwire
 *   nearwire run -n 2 -- target/patterns
 */
#ifndef NEARWIRE_STAND_IN
#define NEARWIRE_STAND_IN

#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef uint32_t MPI_Comm; /* a context */
typedef nw_request MPI_Request;
typedef nw_match MPI_Message;
typedef nw_status MPI_Status;

/* A block of bytes, which a vector repeats. Only MPI_Sendrecv takes vectors, and one at a time. */
typedef struct {
    size_t block;
    bool is_vector;
    nw_stride repeat;
} MPI_Datatype;

enum { MPI_COMM_WORLD, COLLECTIVE_CONTEXT };
enum { MPI_THREAD_SINGLE, MPI_THREAD_MULTIPLE };
enum { MPI_ANY_SOURCE = -1, MPI_ANY_TAG = -1 };
#define MPI_BYTE ((MPI_Datatype){.block = 1})
#define MPI_CHAR MPI_BYTE
#define MPI_INT ((MPI_Datatype){.block = sizeof(int)})
#define MPI_STATUS_IGNORE NULL
#define MPI_STATUSES_IGNORE NULL

static nw_endpoint endpoint, second_handle;
static uint32_t own_rank, job_size;

static inline void check(nw_result result) {
    if (result < 0) fprintf(stderr, "%s\n", nw_error_message()), exit(1);
}

/* Whether a call with a timeout has finished. */
static inline int finished(nw_result result) {
    check(result);
    return result == NW_OK;
}

static inline nw_address address(int rank, int tag, MPI_Comm comm) {
    return (nw_address){.rank = rank, .context = comm, .tag = tag};
}

/* As an unsigned rank, MPI_ANY_SOURCE is NW_ANY_SOURCE. */
#define MATCH(rank, wanted, comm) \
    (&(nw_match){.source = rank, .context = comm, .tag = wanted, .ignore = wanted == MPI_ANY_TAG ? NW_ANY_TAG : 0})

static inline void MPI_Send(const void *data, size_t count, MPI_Datatype type, int to, int tag, MPI_Comm comm) {
    check(nw_send(endpoint, address(to, tag, comm), data, count * type.block, 0));
}

static inline void MPI_Ssend(const void *data, size_t count, MPI_Datatype type, int to, int tag, MPI_Comm comm) {
    check(nw_send(endpoint, address(to, tag, comm), data, count * type.block, NW_SYNCHRONOUS));
}

static inline void MPI_Recv(void *buffer, size_t count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
                            MPI_Status *status) {
    check(nw_recv(endpoint, MATCH(from, tag, comm), buffer, count * type.block, status));
}

static inline void MPI_Isend(const void *data, size_t count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                             MPI_Request *request) {
    check(nw_start_send(endpoint, address(to, tag, comm), data, count * type.block, 0, NULL, request));
}

static inline void MPI_Irecv(void *buffer, size_t count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
                             MPI_Request *request) {
    check(nw_start_recv(endpoint, MATCH(from, tag, comm), buffer, count * type.block, NULL, request));
}

static inline void MPI_Wait(MPI_Request *request, MPI_Status *status) {
    check(nw_wait(endpoint, request, NW_FOREVER, status));
}

static inline void MPI_Waitall(size_t count, MPI_Request *requests, MPI_Status *statuses) {
    check(nw_wait_all(endpoint, requests, count, statuses));
}

static inline void MPI_Test(MPI_Request *request, int *done, MPI_Status *status) {
    *done = finished(nw_wait(endpoint, request, 0, status));
}

static inline void MPI_Iprobe(int from, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
    *found = finished(nw_probe(endpoint, MATCH(from, tag, comm), 0, status));
}

static inline void MPI_Mprobe(int from, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status) {
    check(nw_claim(endpoint, MATCH(from, tag, comm), NW_FOREVER, message, status));
}

static inline void MPI_Mrecv(void *buffer, size_t count, MPI_Datatype type, MPI_Message *message, MPI_Status *status) {
    check(nw_recv(endpoint, message, buffer, count * type.block, status));
}

static inline void MPI_Type_vector(size_t count, size_t block, size_t stride, MPI_Datatype item, MPI_Datatype *type) {
    *type = (MPI_Datatype){block * item.block, true, {count, stride * item.block}};
}

#define MPI_Type_commit(type) ((void)(type))
#define MPI_Type_free(type) ((void)(type))

/* The one piece reaches from the vector's first block to the end of its last step. */
#define LAYOUT(base, type) \
    (&(nw_layout){&(nw_piece){(void *)base, type.repeat.count * type.repeat.step}, 1, type.block, &type.repeat, 1})

static inline void MPI_Sendrecv(const void *data, size_t sent, MPI_Datatype send_type, int to, int send_tag,
                                void *buffer, size_t room, MPI_Datatype recv_type, int from, int recv_tag,
                                MPI_Comm comm, MPI_Status *status) {
    nw_address target = address(to, send_tag, comm);
    const nw_match *source = MATCH(from, recv_tag, comm);
    if (send_type.is_vector) {
        nw_request requests[2];
        check(nw_start_recv_layout(endpoint, source, LAYOUT(buffer, recv_type), NULL, &requests[0]));
        check(nw_start_send_layout(endpoint, target, LAYOUT(data, send_type), 0, NULL, &requests[1]));
        check(nw_wait_all(endpoint, requests, 2, NULL));
    } else {
        check(nw_send_recv(endpoint, target, data, sent * send_type.block, source, buffer, room * recv_type.block, status));
    }
}

/* The rest serves the harness. */

static inline void MPI_Barrier(MPI_Comm comm) {
    int other = 1 - own_rank;
    MPI_Sendrecv(NULL, 0, MPI_BYTE, other, comm, NULL, 0, MPI_BYTE, other, comm, COLLECTIVE_CONTEXT, NULL);
}

static inline void MPI_Bcast(void *data, size_t count, MPI_Datatype type, uint32_t root, MPI_Comm comm) {
    if (own_rank == root) MPI_Send(data, count, type, 1 - root, comm, COLLECTIVE_CONTEXT);
    else MPI_Recv(data, count, type, root, comm, COLLECTIVE_CONTEXT, NULL);
}

static inline void MPI_Init_thread(int *argc, char ***argv, int threads, int *granted) {
    (void)argc, (void)argv;
    check(nw_open(NULL, &endpoint));
    check(nw_place(endpoint, &own_rank, &job_size));
    if (threads == MPI_THREAD_MULTIPLE) check(nw_share(endpoint, &second_handle));
    *granted = threads;
}

static inline int MPI_Finalize(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (second_handle.id) check(nw_close(second_handle));
    check(nw_close(endpoint));
    return 0;
}

#define MPI_Comm_rank(comm, rank) (*(rank) = own_rank)
#define MPI_Comm_size(comm, size) (*(size) = job_size)
#define MPI_Abort(comm, code) exit(code)

static inline double MPI_Wtime(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#endif
