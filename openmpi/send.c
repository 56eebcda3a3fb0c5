// Sends. A ready send is a standard one, and pml/cm has already copied a buffered one.
#include "envelope.h"

// Returns NW_OK if the message has gone, and NW_AGAIN if `request` will be completed when it has.
static inline nw_result post(request_t *request, nw_address to, mca_pml_base_send_mode_t mode) {
    const payload_t *payload = &request->payload;
    uint32_t flags = mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? NW_SYNCHRONOUS : 0;
    // The program sees a buffered send as complete from the start, so it is past cancelling.
    nw_request *handle = mode == MCA_PML_BASE_SEND_BUFFERED ? NULL : &request->handle;
    request->handle = (nw_request){0};
    request->convertor = NULL;
    request->lost_peer = false;

    OPAL_THREAD_LOCK(&lock);
    nw_result result = flags ? NW_AGAIN : nw_try_send(endpoint, to, payload->bytes, payload->len);
    if (result == NW_AGAIN) {
        result = nw_start_send(endpoint, to, payload->bytes, payload->len, flags, request, handle);
        if (result == NW_OK) result = NW_AGAIN;
    }
    OPAL_THREAD_UNLOCK(&lock);
    return result;
}

int launch(request_t *request, nw_address to, mca_pml_base_send_mode_t mode) {
    nw_result result = post(request, to, mode);
    if (result == NW_OK) complete(request, MPI_SUCCESS);
    if (result >= NW_OK) return OMPI_SUCCESS;
    free_payload(&request->payload);
    return mpi_error(result);
}

int start_send(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm, int to, int tag,
               opal_convertor_t *convertor, mca_pml_base_send_mode_t mode, bool blocking UNUSED,
               mca_mtl_request_t *base) {
    request_t *request = (request_t *)base;
    nw_address address = address_of(comm, to, tag);
    if (mode == MCA_PML_BASE_SEND_BUFFERED && base->ompi_req->req_persistent &&
        convertor->local_size > 0)
        return start_rebuffered(address, convertor, request);
    int error = pack_payload(convertor, &request->payload);
    return error ? error : launch(request, address, mode);
}

static void wake_sender(mca_mtl_request_t *base) { ompi_request_complete(base->ompi_req, true); }

int send_blocking(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm, int to, int tag,
                  opal_convertor_t *convertor, mca_pml_base_send_mode_t mode) {
    // Only the fields that completing and waiting use are set: the rest would be time wasted.
    ompi_request_t waiter;
    waiter.req_type = OMPI_REQUEST_NOOP;
    waiter.req_complete = REQUEST_PENDING;
    waiter.req_complete_cb = NULL;
    request_t request;
    request.base = (mca_mtl_request_t){&waiter, wake_sender};
    int error = pack_payload(convertor, &request.payload);
    if (error) return error;

    nw_result result = post(&request, address_of(comm, to, tag), mode);
    if (result == NW_AGAIN) {
        ompi_request_wait_completion(&waiter);
        return waiter.req_status.MPI_ERROR;
    }
    free_payload(&request.payload);
    return result == NW_OK ? OMPI_SUCCESS : mpi_error(result);
}
