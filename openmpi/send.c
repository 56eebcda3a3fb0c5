// Sends. A ready send is a standard one, and a buffered one is a standard send of a copy.
#include "ulfm.h"

static inline uint32_t flags_of(mca_pml_base_send_mode_t mode) {
    return mode == MCA_PML_BASE_SEND_SYNCHRONOUS ? NW_SYNCHRONOUS : 0;
}

nw_result post_send(request_t *request) {
    const buffer_t *buffer = &request->buffer;
    nw_request *handle = &request->handle;
    uint32_t flags = flags_of(request->mode) | NW_MAY_FINISH;
    if (OPAL_LIKELY(!buffer->type))
        return nw_start_send(endpoint, request->to, buffer->base, buffer->len, flags, request,
                             handle);
    strided_t strided;
    if (find_strides(buffer, &strided))
        return nw_start_send_layout(endpoint, request->to, &strided.layout, flags, request, handle);
    if (!ensure_packer(request)) return NW_ERR_SYSTEM;
    nw_packer packer = start_packer(request->packer, buffer, true);
    return nw_start_send_packer(endpoint, request->to, &packer, flags, request, handle);
}

static void start_copy(request_t *request) {
#if HAS_ULFM
    if (uses_ulfm()) return start_tracked(request, MPI_PROC_NULL, request->to.tag, post_send);
#endif
    note_start(request, post_send(request));
}

// Unless the message can go at once, it goes from the attached buffer, under a request of its own.
int send_buffered(ompi_communicator_t *comm, nw_address to, buffer_t buffer) {
    if (!buffer.type && nw_try_send(endpoint, to, buffer.base, buffer.len) == NW_OK)
        return MPI_SUCCESS;
    void *copy = NULL;
    if (buffer.len > 0) {
        // Earlier copies may have left without their room being freed yet.
        progress();
        copy = mca_pml_base_bsend_request_alloc_buf(buffer.len);
        if (!copy) return MPI_ERR_BUFFER;
        pack_whole(&buffer, copy);
    }
    request_t *request = new_request(comm, (buffer_t){.base = copy, .len = buffer.len}, false);
    if (!request) {
        if (copy) mca_pml_base_bsend_request_free(copy);
        return MPI_ERR_NO_MEM;
    }
    request->to = to;
    request->mode = MCA_PML_BASE_SEND_STANDARD;
    request->attached = copy;
    start_copy(request);
    ompi_request_t *unseen = &request->ompi;
    int error = REQUEST_COMPLETE(unseen) ? unseen->req_status.MPI_ERROR : MPI_SUCCESS;
    free_request(&unseen);
    return error;
}

static void start(request_t *request) {
    ompi_communicator_t *comm = request->ompi.req_mpi_object.comm;
    if (OPAL_UNLIKELY(request->mode == MCA_PML_BASE_SEND_BUFFERED))
        complete(request, send_buffered(comm, request->to, request->buffer));
    else note_start(request, post_send(request));
}

INLINE int make(buffer_t buffer, nw_address to, mca_pml_base_send_mode_t mode,
                ompi_communicator_t *comm, bool is_persistent, ompi_request_t **handle) {
    request_t *request = new_request(comm, buffer, is_persistent);
    if (!request) return MPI_ERR_NO_MEM;
    request->to = to;
    request->mode = mode;
    request->start = start;
    *handle = &request->ompi;
    if (!is_persistent) start(request);
    return MPI_SUCCESS;
}

int pml_isend_init(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                   ompi_request_t **handle) {
    return make(buffer_of(base, count, type), address_of(comm, to, tag), mode, comm, true, handle);
}

int pml_isend(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
              mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle) {
    buffer_t buffer = buffer_of(base, count, type);
    nw_address address = address_of(comm, to, tag);
    // A send that is over needs no request of its own.
    *handle = &ompi_request_empty;
    if (OPAL_UNLIKELY(mode == MCA_PML_BASE_SEND_BUFFERED))
        return send_buffered(comm, address, buffer);
    if (!buffer.type && mode != MCA_PML_BASE_SEND_SYNCHRONOUS &&
        nw_try_send(endpoint, address, buffer.base, buffer.len) == NW_OK)
        return MPI_SUCCESS;
    return make(buffer, address, mode, comm, false, handle);
}

int pml_send(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
             mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    buffer_t buffer = buffer_of(base, count, type);
    if (OPAL_UNLIKELY(buffer.type || mode == MCA_PML_BASE_SEND_BUFFERED)) {
        ompi_request_t *request;
        int error = pml_isend(base, count, type, to, tag, mode, comm, &request);
        return error ? error : wait_and_free(request, MPI_STATUS_IGNORE);
    }
    nw_result result =
        nw_send(endpoint, address_of(comm, to, tag), buffer.base, buffer.len, flags_of(mode));
    if (OPAL_UNLIKELY(result != NW_OK)) return mpi_error(result);
    count_call(BLOCKING_PERIOD);
    return MPI_SUCCESS;
}
