// The coll component, which runs a communicator's blocking collectives as nearwire's.
#pragma once

#include "plugin.h"

#pragma GCC visibility push(hidden)

// These always run in nearwire, since the ranks' datatypes may differ and all must choose alike.
#define EACH_MOVE(X) X(barrier) X(bcast) X(gather) X(scatter) X(allgather) X(alltoall)
// These go to the component below if nearwire lacks their operation.
#define EACH_REDUCTION(X) X(reduce) X(allreduce) X(reduce_scatter_block) X(scan) X(exscan)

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
        EACH_REDUCTION(BELOW)
    } below;
#undef BELOW
} coll_t;

// coll_component.c: exchanges the reductions in the communicator's table with those in `below`.
// A reduction is handed down between two calls of this.
void exchange_reductions(coll_t *coll, ompi_communicator_t *comm);

// collective.c
#define COLL_FUNCTION(name) __typeof__(*(mca_coll_base_module_##name##_fn_t)0) coll_##name;
EACH_MOVE(COLL_FUNCTION)
EACH_REDUCTION(COLL_FUNCTION)

#pragma GCC visibility pop
