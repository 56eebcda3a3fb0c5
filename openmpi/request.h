// The life of a request: made, started, completed, and freed in any order with its completion.
#pragma once

#include "coll.h"
#include "envelope.h"

// A send or receive that outlasts its call. Its address is the operation's `user` pointer.
typedef struct request {
    ompi_request_t ompi;
    // The program until it frees the request, and nearwire while the operation runs.
    int owners;
    _Alignas(8) mca_pml_base_send_mode_t mode;
    nw_request handle;
    buffer_t buffer;
    // A buffered send's copy, in the buffer that the program has attached.
    void *attached;
    union {
        nw_address to;
        nw_match from;
    };
    // Starts the operation again, for a persistent request.
    void (*start)(struct request *request);
    // Absent until a datatype needs it, since it is larger than all the rest.
    packer_t *packer;
} request_t;

#pragma GCC visibility push(hidden)

extern opal_lifo_t spare_requests;

// Each request gets `size` bytes.
void open_requests(size_t size);
// Adds to the spare ones, and gives one more, unless there is no memory.
request_t *make_requests(void);
void close_requests(void);
int free_request(ompi_request_t **handle);
int start_requests(size_t count, ompi_request_t **requests);
// Returns false if there is no memory for it.
bool ensure_packer(request_t *request);
// Completes a request that has no message to describe.
void complete(request_t *request, int error);
void conclude_failure(const nw_completion *completion);
bool ends_with(void *user, void *operation, uint32_t rank);

// send.c and receive.c: the steps of a call that fault tolerance puts together in its own way.
nw_result post_send(request_t *request);
nw_result post_receive(request_t *request);
int send_buffered(ompi_communicator_t *comm, nw_address to, buffer_t buffer);
// Frees the handle of a matched probe, and gives what receives its message.
nw_match take_message(ompi_message_t **handle);

#pragma GCC visibility pop

// One that is not persistent is active, and its caller must start its operation.
INLINE request_t *new_request(ompi_communicator_t *comm, buffer_t buffer, bool is_persistent) {
    request_t *request = (request_t *)opal_lifo_pop(&spare_requests);
    if (OPAL_UNLIKELY(!request) && !(request = make_requests())) return NULL;
    OMPI_REQUEST_INIT(&request->ompi, is_persistent);
    if (!is_persistent) request->ompi.req_state = OMPI_REQUEST_ACTIVE;
    request->ompi.req_status.MPI_ERROR = MPI_SUCCESS;
    request->ompi.req_mpi_object.comm = comm;
    request->owners = is_persistent ? 1 : 2;
    request->buffer = buffer;
    // A predefined communicator is never freed.
    if (!OMPI_COMM_IS_INTRINSIC(comm)) OBJ_RETAIN(comm);
    if (OPAL_UNLIKELY(buffer.type)) OBJ_RETAIN(buffer.type);
    return request;
}

INLINE void keep_spare(request_t *request) {
    opal_lifo_push(&spare_requests, &request->ompi.super.super);
}

INLINE void recycle(request_t *request) {
    ompi_communicator_t *comm = request->ompi.req_mpi_object.comm;
    OMPI_REQUEST_FINI(&request->ompi);
    if (OPAL_UNLIKELY(request->buffer.type)) OBJ_RELEASE(request->buffer.type);
    if (!OMPI_COMM_IS_INTRINSIC(comm)) OBJ_RELEASE(comm);
    keep_spare(request);
}

// The program gives up the request.
INLINE void release(ompi_request_t **handle) {
    request_t *request = (request_t *)*handle;
    // The last owner has nobody to race with.
    if (OPAL_LIKELY(peek(&request->owners) == 1) || add(&request->owners, -1) == 0)
        recycle(request);
    *handle = MPI_REQUEST_NULL;
}

// nearwire gives it up. Its callback, if Open MPI has given it one, may restart or free it.
INLINE void hand_back(request_t *request) {
    if (OPAL_UNLIKELY(request->attached)) {
        mca_pml_base_bsend_request_free(request->attached);
        request->attached = NULL;
    }
    // Another thread that sees the request complete must see its status.
    __atomic_thread_fence(__ATOMIC_RELEASE);
    ompi_request_complete(&request->ompi, true);
    if (OPAL_UNLIKELY(add(&request->owners, -1) == 0)) recycle(request);
}

INLINE void conclude(const nw_completion *completion) {
    request_t *request = completion->user;
    if (OPAL_UNLIKELY(request->ompi.req_free == free_started))
        return conclude_started(completion->user, completion->result);
    if (OPAL_UNLIKELY(completion->result != NW_OK)) return conclude_failure(completion);
    set_status(&request->ompi.req_status, &completion->status, SIZE_MAX);
    hand_back(request);
}

// Takes what starting the request's operation has returned.
INLINE void note_start(request_t *request, nw_result result) {
    if (result != NW_OK) complete(request, result == NW_FINISHED ? MPI_SUCCESS : mpi_error(result));
}
