// The coll component, which runs a communicator's collectives as nearwire's.
#pragma once

#include "plugin.h"

#pragma GCC visibility push(hidden)

// These always run in nearwire, since the ranks' datatypes may differ and all must choose alike.
#define EACH_MOVE(X) \
    X(barrier) X(bcast) X(gather) X(scatter) X(allgather) X(alltoall) \
    X(ibarrier) X(igather) X(iscatter) X(iallgather)
// These may go to the component below: a reduction if nearwire lacks its operation, an alltoallv
// unless it is in place, and a long started alltoall if it is.
#define EACH_SHARED_BLOCKING(X) \
    X(reduce) X(allreduce) X(reduce_scatter_block) X(scan) X(exscan) X(alltoallv)
#define EACH_SHARED(X) \
    EACH_SHARED_BLOCKING(X) X(ireduce) X(iallreduce) X(ireduce_scatter_block) X(iscan) X(iexscan) \
    X(ialltoall)

// One communicator's module.
typedef struct {
    mca_coll_base_module_t super;
    // For the blocking calls, and for those that are only started. Open MPI starts some of its own
    // whenever it polls, as for MPI_Comm_idup, so the ranks do not agree on an order between the two.
    struct {
        nw_group group;
        // It is made by the first call, so that an idle communicator costs no table of ranks.
        bool is_made;
    } groups[2];
    // How many started calls have failed for the loss of a member.
    int losses;
#define BELOW(name)                        \
    mca_coll_base_module_##name##_fn_t name; \
    mca_coll_base_module_t *name##_module;
    struct {
        EACH_SHARED(BELOW)
    } below;
#undef BELOW
} coll_t;

// A call's arguments, as nearwire takes them.
typedef struct {
    nw_group group;
    char *input, *output;
    char *copies[2];
    // Where the output's copy belongs, if it has one that is wanted.
    buffer_t into;
    // If this is set, the buffers are null. nearwire refuses those, and tells the other ranks.
    int error;
} call_t;

// Gives the call's MPI error, once its output is in place.
INLINE int conclude_call(call_t *call, nw_result result) {
    int error = call->error ? call->error : result == NW_OK ? MPI_SUCCESS : mpi_error(result);
    if (OPAL_UNLIKELY(call->copies[0] || call->copies[1])) {
        if (!error && call->into.type) unpack_whole(&call->into, call->output);
        free(call->copies[0]);
        free(call->copies[1]);
    }
    return error;
}

// coll_request.c

// A call that is only started. Its address is the operation's `user` pointer. Open MPI keeps the
// call's datatypes alive in the first part.
typedef struct {
    ompi_coll_base_nbc_request_t super;
    nw_request handle;
    nw_start start;
    coll_t *coll;
    call_t call;
} started_t;

void open_started_collectives(void);
void close_started_collectives(void);
// An active request, unless there is no memory.
started_t *new_started(ompi_communicator_t *comm, coll_t *coll);
void conclude_started(started_t *started, nw_result result);
int free_started(ompi_request_t **handle);

// coll_component.c: exchanges the blocking functions in `below` with those in the communicator's
// table. Such a call is handed down between two such exchanges.
void exchange_with_below(coll_t *coll, ompi_communicator_t *comm);

// in_place.c
enum { IN_PLACE_PIECE = 128 << 10 };
int alltoall_in_place(void *base, int count, ompi_datatype_t *type, ompi_communicator_t *comm,
                      nw_group group);
int alltoallv_in_place(void *base, const int *counts, const int *places, ompi_datatype_t *type,
                       ompi_communicator_t *comm);

// collective.c
#define COLL_FUNCTION(name) __typeof__(*(mca_coll_base_module_##name##_fn_t)0) coll_##name;
EACH_MOVE(COLL_FUNCTION)
EACH_SHARED(COLL_FUNCTION)

#pragma GCC visibility pop
