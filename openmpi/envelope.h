// How an MPI envelope travels. The communicator is the context. The 64-bit tag holds the sender's
// rank in its own group above the MPI tag, so a receive from any source needs no search, even in
// an intercommunicator.
#pragma once

#include "plugin.h"

#define SOURCE_BITS 0xffffffff00000000
// Without the sign: collectives use negative tags, which MPI_ANY_TAG must not match.
#define USER_TAG_BITS 0x7fffffff

static inline uint32_t job_rank(ompi_communicator_t *comm, int rank) {
    return ompi_comm_peer_lookup(comm, rank)->super.proc_name.vpid;
}

static inline uint64_t wire_tag(int source, int tag) {
    return (uint64_t)source << 32 | (uint32_t)tag;
}

static inline nw_address address_of(ompi_communicator_t *comm, int to, int tag) {
    return (nw_address){job_rank(comm, to), id_of(comm), wire_tag(ompi_comm_rank(comm), tag)};
}

// Field by field: copying a structure that has just been written stalls the processor.
static inline void set_match(nw_match *match, ompi_communicator_t *comm, int from, int tag) {
    bool any_source = from == MPI_ANY_SOURCE, any_tag = tag == MPI_ANY_TAG;
    match->source = any_source ? NW_ANY_SOURCE : job_rank(comm, from);
    match->context = id_of(comm);
    match->tag = wire_tag(from, any_tag ? 0 : tag);
    match->ignore = (any_source ? SOURCE_BITS : 0) | (any_tag ? USER_TAG_BITS : 0);
    match->claim = 0;
}

static inline void describe(ompi_status_public_t *status, uint64_t tag, size_t len) {
    status->MPI_SOURCE = (int32_t)(tag >> 32);
    status->MPI_TAG = (int32_t)tag;
    status->_ucount = len;
    status->_cancelled = false;
}

// Whether this rank of the job can send on `comm`, so that its failure concerns a receive there.
static inline bool is_peer(ompi_communicator_t *comm, uint32_t rank) {
    for (int peer = 0; peer < ompi_group_size(comm->c_remote_group); peer++)
        if (ompi_group_get_proc_name(comm->c_remote_group, peer).vpid == rank) return true;
    return false;
}
