// The life of a request: made, started, completed, and freed in any order with its completion.
#include "envelope.h"

static opal_free_list_t spare_requests;
counter_t failures;

static int cancel(ompi_request_t *ompi, int flag UNUSED) {
    // An operation that has finished, or never started, has a handle that nearwire refuses.
    nw_cancel(endpoint, ((request_t *)ompi)->handle, NULL);
    return OMPI_SUCCESS;
}

static void construct(request_t *request) {
    request->ompi.req_type = OMPI_REQUEST_PML;
    request->ompi.req_start = start_requests;
    request->ompi.req_free = free_request;
    request->ompi.req_cancel = cancel;
    request->handle = (nw_request){0};
    request->attached = NULL;
    OBJ_CONSTRUCT(&request->packer.convertor, opal_convertor_t);
}

static void destruct(request_t *request) { OBJ_DESTRUCT(&request->packer.convertor); }

static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct, destruct);

void open_requests(void) {
    enum { ALIGNMENT = 64, UNLIMITED = -1, GROWTH = 64 };
    OBJ_CONSTRUCT(&spare_requests, opal_free_list_t);
    opal_free_list_init(&spare_requests, sizeof(request_t), ALIGNMENT, OBJ_CLASS(request_t), 0, 0,
                        0, UNLIMITED, GROWTH, NULL, 0, NULL, NULL, NULL);
}

void close_requests(void) { OBJ_DESTRUCT(&spare_requests); }

// One that is not persistent is active, and its caller must start its operation.
inline __attribute__((always_inline)) request_t *new_request(ompi_communicator_t *comm,
                                                             buffer_t buffer, bool is_persistent) {
    request_t *request = (request_t *)opal_free_list_get(&spare_requests);
    if (OPAL_UNLIKELY(!request)) return NULL;
    OMPI_REQUEST_INIT(&request->ompi, is_persistent);
    if (!is_persistent) request->ompi.req_state = OMPI_REQUEST_ACTIVE;
    request->ompi.req_status.MPI_ERROR = MPI_SUCCESS;
    request->ompi.req_mpi_object.comm = comm;
    request->owners = is_persistent ? 1 : 2;
    request->buffer = buffer;
    OBJ_RETAIN(comm);
    if (OPAL_UNLIKELY(buffer.type)) OBJ_RETAIN(buffer.type);
    return request;
}

static inline void release(request_t *request) {
    // The last owner has nobody to race with. Acquire: pairs with the other owner's subtraction.
    bool is_last = __atomic_load_n((int32_t *)&request->owners, __ATOMIC_ACQUIRE) == 1;
    if (!is_last && opal_using_threads()) opal_atomic_wmb();
    if (!is_last && OPAL_THREAD_ADD_FETCH32(&request->owners, -1) > 0) return;
    OMPI_REQUEST_FINI(&request->ompi);
    if (OPAL_UNLIKELY(request->buffer.type)) OBJ_RELEASE(request->buffer.type);
    OBJ_RELEASE(request->ompi.req_mpi_object.comm);
    opal_free_list_return(&spare_requests, &request->ompi.super);
}

int free_request(ompi_request_t **handle) {
    release((request_t *)*handle);
    *handle = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

int start_requests(size_t count, ompi_request_t **requests) {
    for (size_t nth = 0; nth < count; nth++) {
        request_t *request = (request_t *)requests[nth];
        // Open MPI's collectives leave holes in their lists.
        if (!request || request->ompi.req_type != OMPI_REQUEST_PML) continue;
        request->ompi.req_complete = REQUEST_PENDING;
        request->ompi.req_state = OMPI_REQUEST_ACTIVE;
        request->ompi.req_status.MPI_ERROR = MPI_SUCCESS;
        OPAL_THREAD_ADD_FETCH32(&request->owners, 1);
        request->start(request);
    }
    return OMPI_SUCCESS;
}

void note_start(request_t *request, nw_result result) {
    if (OPAL_LIKELY(result == NW_OK)) return;
    complete(request, result == NW_FINISHED ? MPI_SUCCESS : mpi_error(result));
}

// The request's callback, if Open MPI has given it one, may restart or free it.
static inline void hand_back(request_t *request, int error) {
    if (OPAL_UNLIKELY(request->attached)) {
        mca_pml_base_bsend_request_free(request->attached);
        request->attached = NULL;
    }
    request->ompi.req_status.MPI_ERROR = error;
    if (opal_using_threads()) opal_atomic_wmb();
    ompi_request_complete(&request->ompi, true);
    if (OPAL_UNLIKELY(error)) OPAL_THREAD_ADD_FETCH32(&failures, 1);
    release(request);
}

void complete(request_t *request, int error) {
    request->ompi.req_status = ompi_status_empty;
    hand_back(request, error);
}

void conclude(const nw_completion *completions, size_t count) {
    for (const nw_completion *it = completions; it < completions + count; it++) {
        request_t *request = it->user;
        if (OPAL_LIKELY(it->result == NW_OK) || it->result == NW_ERR_TRUNCATED) {
            set_status(&request->ompi.req_status, &it->status, request->buffer.len);
            hand_back(request, it->result == NW_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
        } else if (it->result == NW_ERR_CANCELLED) {
            request->ompi.req_status = ompi_status_empty;
            request->ompi.req_status._cancelled = true;
            hand_back(request, MPI_SUCCESS);
        } else if (!it->pending) {
            complete(request, mpi_error(it->result));
        }
    }
}

// A receive from any source ends if a peer of its own communicator fails.
bool ends_with(void *user UNUSED, void *operation, uint32_t rank) {
    return rank_in(((request_t *)operation)->ompi.req_mpi_object.comm, rank) != MPI_UNDEFINED;
}
