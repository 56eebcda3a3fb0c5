// An alltoallv or a long alltoall with MPI_IN_PLACE. The ranks meet in pairs and swap their blocks
// a piece at a time, so that only a piece is ever copied aside.
#include <string.h>

#include "coll.h"

// A rank's buffer, which has a block for each rank.
typedef struct {
    char *base;
    ompi_datatype_t *type;
    // Each block's count and displacement. Without these, the blocks have `count` items each.
    const int *counts, *places;
    int count;
} blocks_t;

// Copies of the piece that is being swapped. Only a block with gaps needs the second.
typedef struct {
    char *outgoing, *incoming;
} room_t;

static buffer_t block_for(const blocks_t *blocks, int peer) {
    ptrdiff_t extent = blocks->type->super.ub - blocks->type->super.lb;
    ptrdiff_t place = blocks->counts ? blocks->places[peer] : (ptrdiff_t)blocks->count * peer;
    int count = blocks->counts ? blocks->counts[peer] : blocks->count;
    return buffer_of(blocks->base + extent * place, count, blocks->type);
}

// The caller frees `outgoing`, which is null if there is no memory.
static room_t make_room(const blocks_t *blocks, ompi_communicator_t *comm) {
    size_t len = 1, copies = 1;
    for (int peer = 0; peer < ompi_comm_size(comm); peer++) {
        buffer_t block = block_for(blocks, peer);
        if (block.len > len) len = block.len < IN_PLACE_PIECE ? block.len : IN_PLACE_PIECE;
        if (block.type) copies = 2;
    }
    char *bytes = malloc(copies * len);
    return (room_t){bytes, bytes ? bytes + len : NULL};
}

static int disagree(void) {
    complain("error", "the ranks disagree on the length of an alltoall's block");
    return MPI_ERR_OTHER;
}

static int swap_piece(const char *from, char *into, size_t len, int peer,
                      ompi_communicator_t *comm) {
    enum { TAG = MCA_COLL_BASE_TAG_ALLTOALL };
    ompi_request_t *receive;
    ompi_status_public_t status;
    int error = pml_irecv(into, len, MPI_BYTE, peer, TAG, comm, &receive);
    if (error) return error;
    error = pml_send(from, len, MPI_BYTE, peer, TAG, MCA_PML_BASE_SEND_STANDARD, comm);
    int outcome = wait_and_free(receive, &status);
    if (outcome == MPI_ERR_TRUNCATE || (!outcome && status._ucount != len)) return disagree();
    return error ? error : outcome;
}

// The last piece is shorter than the others, and may be empty. So if the two blocks differ in
// length, both ranks find that out at the same piece.
static int swap_block(buffer_t block, room_t room, int peer, ompi_communicator_t *comm) {
    packer_t packers[2];
    nw_packer packing = {0}, unpacking = {0};
    for (int side = 0; side < 2; side++) OBJ_CONSTRUCT(&packers[side].convertor, opal_convertor_t);
    if (block.type) {
        packing = start_packer(&packers[0], &block, true);
        unpacking = start_packer(&packers[1], &block, false);
    }
    int error = MPI_SUCCESS;
    for (size_t at = 0; at <= block.len && !error; at += IN_PLACE_PIECE) {
        size_t len = block.len - at < IN_PLACE_PIECE ? block.len - at : IN_PLACE_PIECE;
        if (block.type) packing.copy(packing.user, at, room.outgoing, len);
        else memcpy(room.outgoing, block.base + at, len);
        char *into = block.type ? room.incoming : block.base + at;
        error = swap_piece(room.outgoing, into, len, peer, comm);
        if (block.type && !error) unpacking.copy(unpacking.user, at, into, len);
    }
    for (int side = 0; side < 2; side++) OBJ_DESTRUCT(&packers[side].convertor);
    return error;
}

// In each round, the ranks of a pair add up to the round's number. A rank that has had an error
// still meets the other ranks, which would otherwise wait for it.
static int swap_all(const blocks_t *blocks, room_t room, ompi_communicator_t *comm) {
    int me = ompi_comm_rank(comm), size = ompi_comm_size(comm), error = MPI_SUCCESS;
    for (int round = 0; round < size; round++) {
        int peer = (round + size - me) % size;
        buffer_t block = block_for(blocks, peer);
        if (peer == me || block.len == 0) continue;
        int outcome = swap_block(block, room, peer, comm);
        if (!error) error = outcome;
    }
    return error;
}

// A rank with another length may have taken the call for a short one, and would never swap. It is
// then in nearwire's alltoall, which fails together with this.
static int check_with_all(nw_group group, bool has_room) {
    const nw_reduction minimum = {.type = NW_UINT8, .op = NW_MIN};
    uint8_t all_have_room = has_room;
    nw_result result =
        nw_allreduce(endpoint, group, &all_have_room, &all_have_room, 1, &minimum, NULL);
    if (result == NW_OK) return all_have_room ? MPI_SUCCESS : MPI_ERR_NO_MEM;
    // A rank that is lost meanwhile may fail this on some ranks only. So all go on, and each fails
    // when it comes to that rank.
    return is_loss(result) && has_room ? MPI_SUCCESS : mpi_error(result);
}

int alltoall_in_place(void *base, int count, ompi_datatype_t *type, ompi_communicator_t *comm,
                      nw_group group) {
    blocks_t blocks = {.base = base, .type = type, .count = count};
    room_t room = make_room(&blocks, comm);
    int error = check_with_all(group, room.outgoing);
    if (!error) error = swap_all(&blocks, room, comm);
    free(room.outgoing);
    return error;
}

int alltoallv_in_place(void *base, const int *counts, const int *places, ompi_datatype_t *type,
                       ompi_communicator_t *comm) {
    blocks_t blocks = {.base = base, .type = type, .counts = counts, .places = places};
    room_t room = make_room(&blocks, comm);
    int error = room.outgoing ? swap_all(&blocks, room, comm) : MPI_ERR_NO_MEM;
    free(room.outgoing);
    return error;
}
