// Open MPI 5's fault tolerance, `--with-ft ulfm`. Open MPI itself detects failures, spreads
// revocations, agrees and shrinks, over its own transports. The PML must end the operations that
// can no longer finish, and have requests whose peer and tag Open MPI's waits can read.
//
// Such a job has its own set of the module's functions, so other jobs pay nothing for this. It
// keeps Open MPI's waits and collectives, which know when to stop.
#pragma once

#include "request.h"

INLINE bool uses_ulfm(void) {
#if HAS_ULFM
    return ompi_ftmpi_enabled;
#else
    return false;
#endif
}

#if HAS_ULFM
#pragma GCC visibility push(hidden)

// A request, as Open MPI's waits read it and as the plug-in does.
typedef union {
    mca_pml_base_request_t base;
    struct {
        request_t request;
        // Its peer has taken back the other side, for a reason that has yet to reach this rank.
        bool is_stranded;
    };
} tracked_t;

_Static_assert(offsetof(tracked_t, is_stranded) < offsetof(tracked_t, base.req_peer) &&
                   offsetof(tracked_t, base.req_peer) < offsetof(tracked_t, base.req_tag),
               "the plug-in's fields overlap the peer or the tag");

// ulfm_module.c: puts the functions for such a job in the module.
void use_ulfm(mca_pml_base_module_t *module);

// ulfm_request.c
void open_tracking(void);
void close_tracking(void);
// The error for an operation that can no longer finish, or else MPI_SUCCESS.
int obstacle(ompi_communicator_t *comm, int peer, int tag);
// Tells Open MPI that a rank of the job has been lost.
void report_loss(uint32_t rank);
// Starts the operation of a request with `post`, unless it can no longer finish.
void start_tracked(request_t *request, int peer, int tag, nw_result (*post)(request_t *request));
int revoke_comm(ompi_communicator_t *comm, bool only_collectives);
int progress_tracked(void);
int cancel_tracked(ompi_request_t *request, int flag);

#pragma GCC visibility pop
#endif
