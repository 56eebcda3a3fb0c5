// How an MPI envelope travels.
//
//   context   generation, low 12 bits | the communicator's id, 20 bits
//   tag       generation, high 15 bits | the sender's rank, 17 bits | the MPI tag, 32 bits
//
// Open MPI gives a freed communicator's id to the next one, and the generation tells them apart.
// The sender's rank is that in its own group, so a receive from any source needs no search, even
// in an intercommunicator.
#pragma once

#include "plugin.h"

enum { ID_BITS = 20, SOURCE_SHIFT = 32, GENERATION_SHIFT = 49 };

#define ID_MASK ((UINT32_C(1) << ID_BITS) - 1)
#define GENERATION_MASK (UINT64_MAX << GENERATION_SHIFT)
#define SOURCE_MASK (UINT64_MAX << SOURCE_SHIFT & ~GENERATION_MASK)
// Without the sign: collectives use negative tags, which MPI_ANY_TAG must not match.
#define USER_TAG_MASK UINT64_C(0x7fffffff)

// A communicator's word for its PML holds its context, below the high half of the tags it sends.
INLINE uint64_t word_of(const ompi_communicator_t *comm) {
    return (uintptr_t)comm->c_pml_comm;
}

INLINE uint32_t context_of(const ompi_communicator_t *comm) { return word_of(comm); }

INLINE int source_in(uint64_t tag) { return (tag & SOURCE_MASK) >> SOURCE_SHIFT; }

INLINE uint32_t job_rank(ompi_communicator_t *comm, int rank) {
    return ompi_comm_peer_lookup(comm, rank)->super.proc_name.vpid;
}

INLINE nw_address address_of(ompi_communicator_t *comm, int to, int tag) {
    uint64_t high_half = word_of(comm) & (GENERATION_MASK | SOURCE_MASK);
    return (nw_address){job_rank(comm, to), context_of(comm), high_half | (uint32_t)tag};
}

// Field by field: copying a structure that has just been written stalls the processor.
INLINE void set_match(nw_match *match, ompi_communicator_t *comm, int from, int tag) {
    bool any_source = from == MPI_ANY_SOURCE, any_tag = tag == MPI_ANY_TAG;
    match->source = any_source ? NW_ANY_SOURCE : job_rank(comm, from);
    match->context = context_of(comm);
    match->tag = (word_of(comm) & GENERATION_MASK) |
                 (any_source ? 0 : (uint64_t)from << SOURCE_SHIFT) | (any_tag ? 0 : (uint32_t)tag);
    match->ignore = (any_source ? SOURCE_MASK : 0) | (any_tag ? USER_TAG_MASK : 0);
    match->claim = 0;
}

// Of a message that may be longer than the `capacity` of its receive.
INLINE void set_status(ompi_status_public_t *status, const nw_status *message,
                              size_t capacity) {
    status->MPI_SOURCE = source_in(message->tag);
    status->MPI_TAG = (int32_t)message->tag;
    status->_ucount = message->len < capacity ? message->len : capacity;
    status->_cancelled = false;
}
