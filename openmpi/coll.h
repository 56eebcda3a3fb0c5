// The coll component, which runs a communicator's blocking collectives as nearwire's.
#pragma once

#include "plugin.h"

#pragma GCC visibility push(hidden)

// These always run in nearwire, since the ranks' datatypes may differ and all must choose alike.
#define EACH_MOVE(X) X(barrier) X(bcast) X(gather) X(scatter) X(allgather) X(alltoall)
// These may go to the component below: a reduction if nearwire lacks its operation, and an
// alltoallv unless it is in place.
#define EACH_SHARED(X) X(reduce) X(allreduce) X(reduce_scatter_block) X(scan) X(exscan) X(alltoallv)

// One communicator's module.
typedef struct {
    mca_coll_base_module_t super;
    // Made by the first call, so that an idle communicator costs no table of ranks.
    nw_group group;
    bool has_group;
#define BELOW(name)                        \
    mca_coll_base_module_##name##_fn_t name; \
    mca_coll_base_module_t *name##_module;
    struct {
        EACH_SHARED(BELOW)
    } below;
#undef BELOW
} coll_t;

// coll_component.c: exchanges the functions in `below` with those in the communicator's table. A
// call is handed down between two such exchanges.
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
