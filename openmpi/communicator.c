// A communicator's context: naming it, dropping its messages when it is freed, and describing it.
#include <stdio.h>

#include "ulfm.h"

// For each id and set of members, by their hash: how many communicators have had them.
static opal_hash_table_t lives;
static opal_mutex_t lives_lock;

void open_communicators(void) {
    OBJ_CONSTRUCT(&lives_lock, opal_mutex_t);
    OBJ_CONSTRUCT(&lives, opal_hash_table_t);
    opal_hash_table_init(&lives, 64);
}

void close_communicators(void) {
    OBJ_DESTRUCT(&lives);
    OBJ_DESTRUCT(&lives_lock);
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash + value + 1) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

static uint64_t hash_of(ompi_group_t *group, uint64_t hash) {
    for (int rank = 0; rank < ompi_group_size(group); rank++)
        hash = mix(hash, ompi_group_get_proc_name(group, rank).vpid);
    return mix(hash, 0);
}

// The generation is a hash of the members, plus the count of earlier communicators with the same
// id and members. Each member was in all of those, so they agree on it without a message.
int add_comm(ompi_communicator_t *comm) {
    uint32_t id = id_of(comm);
    if (id > ID_MASK) return OMPI_ERR_OUT_OF_RESOURCE;
    // Unmixed, a higher id would cancel a lower first member. The two sides of an
    // intercommunicator get the same sum.
    uint64_t seed = mix(0, id);
    uint64_t hash = hash_of(comm->c_local_group, seed) + hash_of(comm->c_remote_group, seed);
    void *earlier = NULL;
    OPAL_THREAD_LOCK(&lives_lock);
    opal_hash_table_get_value_uint64(&lives, hash, &earlier);
    int error = opal_hash_table_set_value_uint64(&lives, hash, (void *)((uintptr_t)earlier + 1));
    OPAL_THREAD_UNLOCK(&lives_lock);
    if (error) return error;

    uint64_t generation = hash + (uintptr_t)earlier;
#if HAS_ULFM
    // A failure or a revocation can stop the making of a communicator on some members only, and
    // then their counts differ. But they have agreed on an epoch, which serves as well.
    if (uses_ulfm()) generation = hash + comm->c_epoch;
#endif
    uint32_t context = generation << ID_BITS | id;
    uint64_t high_half = generation >> (32 - ID_BITS) << GENERATION_SHIFT |
                         (uint64_t)ompi_comm_rank(comm) << SOURCE_SHIFT;
    comm->c_pml_comm = (void *)(uintptr_t)(high_half | context);
    // Open MPI lets no member send until all have been here.
    nw_result result = nw_reopen_context(endpoint, context);
    return result == NW_OK ? OMPI_SUCCESS : mpi_error(result);
}

// Requests keep their communicator alive, so it has none left.
int del_comm(ompi_communicator_t *comm) {
    nw_close_context(endpoint, context_of(comm));
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}

nw_result make_group(ompi_communicator_t *comm, bool is_second, nw_group *group) {
    int size = ompi_comm_size(comm);
    uint32_t *ranks = malloc(size * sizeof *ranks);
    for (int rank = 0; ranks && rank < size; rank++)
        ranks[rank] = ompi_group_get_proc_name(comm->c_local_group, rank).vpid;
    uint32_t generation = word_of(comm) >> GENERATION_SHIFT << 1 | is_second;
    nw_result result = nw_make_group(endpoint, context_of(comm), generation, ranks, size, group);
    free(ranks);
    return result;
}

int rank_in(ompi_communicator_t *comm, uint32_t rank) {
    for (int peer = 0; peer < ompi_group_size(comm->c_remote_group); peer++)
        if (ompi_group_get_proc_name(comm->c_remote_group, peer).vpid == rank) return peer;
    return MPI_UNDEFINED;
}

void describe_envelope(void *user UNUSED, const nw_match *envelope, char *text, size_t capacity) {
    ompi_communicator_t *comm = ompi_comm_lookup(envelope->context & ID_MASK);
    if (!comm || context_of(comm) != envelope->context) {
        snprintf(text, capacity, "world rank %u, on a freed communicator", envelope->source);
        return;
    }
    char peer[32] = "MPI_ANY_SOURCE", tag[32] = "MPI_ANY_TAG";
    if (envelope->source != NW_ANY_SOURCE)
        snprintf(peer, sizeof peer, "rank %d", rank_in(comm, envelope->source));
    if ((int32_t)envelope->tag < 0) snprintf(tag, sizeof tag, "in a collective");
    else if (!(envelope->ignore & USER_TAG_MASK))
        snprintf(tag, sizeof tag, "tag %d", (int32_t)envelope->tag);
    snprintf(text, capacity, "%s, %s, on %s", peer, tag, comm->c_name);
}
