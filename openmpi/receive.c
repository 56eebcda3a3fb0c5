// Receives, probes and matched probes.
#include "request.h"

static nw_result post_with_gaps(request_t *request) {
    const nw_match *from = &request->from;
    strided_t strided;
    if (find_strides(&request->buffer, &strided))
        return nw_start_recv_layout(endpoint, from, &strided.layout, request, &request->handle);
    if (!ensure_packer(request)) return NW_ERR_SYSTEM;
    nw_packer packer = start_packer(request->packer, &request->buffer, false);
    return nw_start_recv_packer(endpoint, from, &packer, request, &request->handle);
}

INLINE nw_result post(request_t *request) {
    const buffer_t *buffer = &request->buffer;
    if (OPAL_UNLIKELY(buffer->type)) return post_with_gaps(request);
    return nw_start_recv(endpoint, &request->from, buffer->base, buffer->len, request,
                         &request->handle);
}

nw_result post_receive(request_t *request) { return post(request); }

INLINE void start(request_t *request) { note_start(request, post(request)); }

int pml_irecv_init(void *base, size_t count, ompi_datatype_t *type, int from, int tag,
                   ompi_communicator_t *comm, ompi_request_t **handle) {
    request_t *request = new_request(comm, buffer_of(base, count, type), true);
    if (!request) return MPI_ERR_NO_MEM;
    set_match(&request->from, comm, from, tag);
    request->start = start;
    *handle = &request->ompi;
    return MPI_SUCCESS;
}

int pml_irecv(void *base, size_t count, ompi_datatype_t *type, int from, int tag,
              ompi_communicator_t *comm, ompi_request_t **handle) {
    request_t *request = new_request(comm, buffer_of(base, count, type), false);
    if (!request) return MPI_ERR_NO_MEM;
    set_match(&request->from, comm, from, tag);
    *handle = &request->ompi;
    start(request);
    return MPI_SUCCESS;
}

// nearwire tells a call from any source of each rank that fails, even outside its communicator.
INLINE bool is_stranger(nw_result result, const nw_status *about, ompi_communicator_t *comm) {
    return OPAL_UNLIKELY(result == NW_ERR_PEER_FAILED) &&
           rank_in(comm, about->source) == MPI_UNDEFINED;
}

INLINE int receive(const buffer_t *buffer, const nw_match *from, ompi_communicator_t *comm,
                          ompi_status_public_t *status) {
    nw_status message;
    nw_result result;
    count_call(BLOCKING_PERIOD);
    do result = nw_recv(endpoint, from, buffer->base, buffer->len, &message);
    while (is_stranger(result, &message, comm));
    if (OPAL_UNLIKELY(result != NW_OK) && result != NW_ERR_TRUNCATED) return mpi_error(result);
    if (status != MPI_STATUS_IGNORE) set_status(status, &message, buffer->len);
    return result == NW_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE;
}

int pml_recv(void *base, size_t count, ompi_datatype_t *type, int source, int tag,
             ompi_communicator_t *comm, ompi_status_public_t *status) {
    buffer_t buffer = buffer_of(base, count, type);
    if (OPAL_UNLIKELY(buffer.type)) {
        ompi_request_t *request;
        int error = pml_irecv(base, count, type, source, tag, comm, &request);
        return error ? error : wait_and_free(request, status);
    }
    nw_match from;
    set_match(&from, comm, source, tag);
    return receive(&buffer, &from, comm, status);
}

// Looks for a message, and sets it aside if there is a `handle` to give it.
INLINE int look(int source, int tag, ompi_communicator_t *comm, uint64_t timeout, int *found,
                       ompi_message_t **handle, ompi_status_public_t *status) {
    // It is allocated first, since a claim cannot be given back.
    ompi_message_t *message = handle ? ompi_message_alloc() : NULL;
    if (handle && !message) return MPI_ERR_NO_MEM;
    nw_match from, claimed;
    nw_status seen;
    nw_result result;
    set_match(&from, comm, source, tag);
    count_call(timeout ? BLOCKING_PERIOD : POLLING_PERIOD);
    do result = handle ? nw_claim(endpoint, &from, timeout, &claimed, &seen)
                       : nw_probe(endpoint, &from, timeout, &seen);
    while (is_stranger(result, &seen, comm));

    *found = result == NW_OK;
    if (*found && status != MPI_STATUS_IGNORE) set_status(status, &seen, SIZE_MAX);
    if (handle) *handle = *found ? message : MPI_MESSAGE_NULL;
    if (handle && *found) {
        OBJ_RETAIN(comm);
        message->comm = comm;
        message->req_ptr = (void *)(uintptr_t)claimed.claim;
        message->peer = source_in(seen.tag);
        message->count = seen.len;
    } else if (handle) {
        ompi_message_return(message);
    }
    return result < NW_OK ? mpi_error(result) : MPI_SUCCESS;
}

int pml_iprobe(int from, int tag, ompi_communicator_t *comm, int *found,
               ompi_status_public_t *status) {
    return look(from, tag, comm, 0, found, NULL, status);
}

int pml_probe(int from, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    return look(from, tag, comm, NW_FOREVER, &(int){0}, NULL, status);
}

int pml_improbe(int from, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **handle,
                ompi_status_public_t *status) {
    return look(from, tag, comm, 0, found, handle, status);
}

int pml_mprobe(int from, int tag, ompi_communicator_t *comm, ompi_message_t **handle,
               ompi_status_public_t *status) {
    return look(from, tag, comm, NW_FOREVER, &(int){0}, handle, status);
}

INLINE nw_match match_of(const ompi_message_t *message) {
    return (nw_match){.source = job_rank(message->comm, message->peer),
                      .ignore = NW_ANY_TAG,
                      .claim = (uintptr_t)message->req_ptr};
}

INLINE void free_message(ompi_message_t **handle) {
    OBJ_RELEASE((*handle)->comm);
    ompi_message_return(*handle);
    *handle = MPI_MESSAGE_NULL;
}

nw_match take_message(ompi_message_t **handle) {
    nw_match claimed = match_of(*handle);
    free_message(handle);
    return claimed;
}

int pml_imrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message,
               ompi_request_t **handle) {
    request_t *request = new_request((*message)->comm, buffer_of(base, count, type), false);
    if (!request) return MPI_ERR_NO_MEM;
    request->from = take_message(message);
    *handle = &request->ompi;
    start(request);
    return MPI_SUCCESS;
}

int pml_mrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message,
              ompi_status_public_t *status) {
    buffer_t buffer = buffer_of(base, count, type);
    if (OPAL_UNLIKELY(buffer.type)) {
        ompi_request_t *request;
        int error = pml_imrecv(base, count, type, message, &request);
        return error ? error : wait_and_free(request, status);
    }
    nw_match claimed = match_of(*message);
    int error = receive(&buffer, &claimed, (*message)->comm, status);
    free_message(message);
    return error;
}
