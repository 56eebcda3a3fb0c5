// The parts of a request's life that a short message does not pass through.
#include "request.h"

#include <stdlib.h>

opal_free_list_t spare_requests;
int failures;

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
    request->packer = NULL;
}

static void destruct(request_t *request) {
    if (request->packer) OBJ_DESTRUCT(&request->packer->convertor);
    free(request->packer);
}

bool ensure_packer(request_t *request) {
    if (!request->packer && (request->packer = malloc(sizeof *request->packer)))
        OBJ_CONSTRUCT(&request->packer->convertor, opal_convertor_t);
    return request->packer;
}

static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct, destruct);

void open_requests(size_t size) {
    enum { ALIGNMENT = 16, UNLIMITED = -1, GROWTH = 64 };
    OBJ_CONSTRUCT(&spare_requests, opal_free_list_t);
    opal_free_list_init(&spare_requests, size, ALIGNMENT, OBJ_CLASS(request_t), 0, 0, 0,
                        UNLIMITED, GROWTH, NULL, 0, NULL, NULL, NULL);
}

void close_requests(void) { OBJ_DESTRUCT(&spare_requests); }

int free_request(ompi_request_t **handle) {
    release(handle);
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
        add(&request->owners, 1);
        request->start(request);
    }
    return OMPI_SUCCESS;
}

static void end(request_t *request, int error) {
    request->ompi.req_status.MPI_ERROR = error;
    hand_back(request);
    if (error) add(&failures, 1);
}

void complete(request_t *request, int error) {
    request->ompi.req_status = ompi_status_empty;
    end(request, error);
}

void conclude_failure(const nw_completion *completion) {
    request_t *request = completion->user;
    if (completion->result == NW_ERR_TRUNCATED) {
        set_status(&request->ompi.req_status, &completion->status, request->buffer.len);
        end(request, MPI_ERR_TRUNCATE);
    } else if (completion->result == NW_ERR_CANCELLED) {
        request->ompi.req_status = ompi_status_empty;
        request->ompi.req_status._cancelled = true;
        end(request, MPI_SUCCESS);
    } else if (!completion->pending) {
        complete(request, mpi_error(completion->result));
    }
}

// A receive from any source ends if a peer of its own communicator fails.
bool ends_with(void *user UNUSED, void *operation, uint32_t rank) {
    return rank_in(((request_t *)operation)->ompi.req_mpi_object.comm, rank) != MPI_UNDEFINED;
}
