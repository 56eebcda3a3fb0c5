// The module's functions under fault tolerance. Every send and receive has a request, and every
// wait is Open MPI's own.
#include <string.h>

#include "ulfm.h"

#if HAS_ULFM

static void on_transport_error(mca_btl_base_module_t *transport UNUSED, int32_t flags,
                               opal_proc_t *peer, char *reason) {
    if (flags & MCA_BTL_ERROR_FLAGS_ADD_ACCELERATOR_IPC) return;
    if (peer) report_loss(peer->proc_name.vpid);
    else if (ompi_mpi_state < OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT)
        ompi_mpi_errors_are_fatal_comm_handler(NULL, NULL, reason);
}

// A rank listens on Open MPI's transports only once they have been given peers.
static int connect_transports(ompi_proc_t **procs, size_t count) {
    int error = add_procs(procs, count);
    if (error || count == 0) return error;
    if (!mca_bml.bml_add_procs) return OMPI_ERR_UNREACH;
    opal_bitmap_t reached;
    OBJ_CONSTRUCT(&reached, opal_bitmap_t);
    error = opal_bitmap_init(&reached, count);
    if (!error) error = mca_bml.bml_add_procs(count, procs, &reached);
    OBJ_DESTRUCT(&reached);
    return error ? error : mca_bml.bml_register_error(on_transport_error);
}

static int disconnect_transports(ompi_proc_t **procs, size_t count) {
    return mca_bml.bml_del_procs(count, procs);
}

static void start_send(request_t *request) {
    const mca_pml_base_request_t *base = &((tracked_t *)request)->base;
    if (request->mode != MCA_PML_BASE_SEND_BUFFERED)
        return start_tracked(request, base->req_peer, base->req_tag, post_send);
    ompi_communicator_t *comm = request->ompi.req_mpi_object.comm;
    int error = obstacle(comm, base->req_peer, base->req_tag);
    complete(request, error ? error : send_buffered(comm, request->to, request->buffer));
}

static void start_receive(request_t *request) {
    mca_pml_base_request_t *base = &((tracked_t *)request)->base;
    // Open MPI asks of a receive from any source whether it is a probe. It looks where a send keeps
    // its mode.
    _Static_assert(offsetof(request_t, mode) == offsetof(mca_pml_base_request_t, req_type),
                   "the request's type overlaps a field that a receive uses");
    request->mode = (mca_pml_base_send_mode_t)MCA_PML_REQUEST_RECV;
    start_tracked(request, base->req_peer, base->req_tag, post_receive);
}

static void describe(ompi_request_t *request, int peer, int tag,
                     void (*start)(request_t *request)) {
    tracked_t *tracked = (tracked_t *)request;
    tracked->base.req_peer = peer, tracked->base.req_tag = tag, tracked->request.start = start;
    request->req_cancel = cancel_tracked;
}

// Starts a persistent request as one that is not.
static int start_once(ompi_request_t **handle) {
    (*handle)->req_persistent = false;
    return start_requests(1, handle);
}

// A blocking call cannot leave its receive pending.
static int await(ompi_request_t *request, ompi_status_public_t *status) {
    int error = ompi_request_wait(&request, status);
    if (error == MPI_ERR_PROC_FAILED_PENDING) {
        ompi_request_cancel(request);
        while (!REQUEST_COMPLETE(request)) opal_progress();
        bool is_cancelled = request->req_status._cancelled;
        error = ompi_request_wait(&request, status);
        if (is_cancelled) error = MPI_ERR_PROC_FAILED;
    }
    if (request != MPI_REQUEST_NULL) ompi_request_free(&request);
    return error;
}

static int isend_init(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                      ompi_request_t **handle) {
    int error = pml_isend_init(base, count, type, to, tag, mode, comm, handle);
    if (!error) describe(*handle, to, tag, start_send);
    return error;
}

static int isend(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
                 mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                 ompi_request_t **handle) {
    int error = isend_init(base, count, type, to, tag, mode, comm, handle);
    return error ? error : start_once(handle);
}

static int send_and_wait(const void *base, size_t count, ompi_datatype_t *type, int to, int tag,
                         mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    ompi_request_t *request;
    // A rank whose sends never wait must still hear of a revocation.
    count_call(BLOCKING_PERIOD);
    int error = isend(base, count, type, to, tag, mode, comm, &request);
    return error ? error : await(request, MPI_STATUS_IGNORE);
}

static int irecv_init(void *base, size_t count, ompi_datatype_t *type, int from, int tag,
                      ompi_communicator_t *comm, ompi_request_t **handle) {
    int error = pml_irecv_init(base, count, type, from, tag, comm, handle);
    if (!error) describe(*handle, from, tag, start_receive);
    return error;
}

static int irecv(void *base, size_t count, ompi_datatype_t *type, int from, int tag,
                 ompi_communicator_t *comm, ompi_request_t **handle) {
    int error = irecv_init(base, count, type, from, tag, comm, handle);
    return error ? error : start_once(handle);
}

static int recv_and_wait(void *base, size_t count, ompi_datatype_t *type, int from, int tag,
                         ompi_communicator_t *comm, ompi_status_public_t *status) {
    ompi_request_t *request;
    int error = irecv(base, count, type, from, tag, comm, &request);
    return error ? error : await(request, status);
}

static int imrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                  ompi_request_t **handle) {
    ompi_communicator_t *comm = (*message)->comm;
    int error = irecv_init(base, count, type, (*message)->peer, MPI_ANY_TAG, comm, handle);
    if (error) return error;
    ((request_t *)*handle)->from = take_message(message);
    return start_once(handle);
}

static int mrecv(void *base, size_t count, ompi_datatype_t *type, ompi_message_t **message,
                 ompi_status_public_t *status) {
    ompi_request_t *request;
    int error = imrecv(base, count, type, message, &request);
    return error ? error : await(request, status);
}

// Without a `handle`, it is a plain probe.
static int improbe(int from, int tag, ompi_communicator_t *comm, int *found,
                   ompi_message_t **handle, ompi_status_public_t *status) {
    *found = false;
    int error = obstacle(comm, MPI_ANY_SOURCE, tag);
    if (error) return error;
    error = pml_improbe(from, tag, comm, found, handle, status);
    if (*found || (error && error != MPI_ERR_PROC_FAILED)) return error;
    if (error && from != MPI_ANY_SOURCE) report_loss(job_rank(comm, from));
    opal_progress();
    // For any source, this is false while a failure is unacknowledged.
    bool may_come = ompi_comm_is_proc_active(comm, from, OMPI_COMM_IS_INTER(comm));
    return may_come ? MPI_SUCCESS : obstacle(comm, from, tag) ?: MPI_ERR_PROC_FAILED;
}

static int mprobe(int from, int tag, ompi_communicator_t *comm, ompi_message_t **handle,
                  ompi_status_public_t *status) {
    int found = false, error = MPI_SUCCESS;
    while (!found && !error) error = improbe(from, tag, comm, &found, handle, status);
    return error;
}

static int iprobe(int from, int tag, ompi_communicator_t *comm, int *found,
                  ompi_status_public_t *status) {
    return improbe(from, tag, comm, found, NULL, status);
}

static int probe(int from, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    return mprobe(from, tag, comm, NULL, status);
}

// Between hosts, Open MPI's `han` runs a collective in communicators of its own. A revocation does
// not reach those, and crashes `han` while it makes them.
static void leave_out_han(void) {
    opal_list_t *components = &ompi_coll_base_framework.framework_components;
    mca_base_component_list_item_t *item, *next;
    OPAL_LIST_FOREACH_SAFE(item, next, components, mca_base_component_list_item_t) {
        if (strcmp(item->cli_component->mca_component_name, "han") != 0) continue;
        opal_list_remove_item(components, &item->super);
        mca_base_component_close(item->cli_component, ompi_coll_base_framework.framework_output);
        OBJ_RELEASE(item);
    }
}

static int enable(bool on UNUSED) {
    enable_messages();
    leave_out_han();
    // MPI_Finalize has the survivors meet twice: through the PML, and then through the launcher. The
    // second meeting often hangs after a death, with any PML, and this leaves it out.
    ompi_async_mpi_finalize = true;
    return OMPI_SUCCESS;
}

void use_ulfm(mca_pml_base_module_t *module) {
    // Some of Open MPI's transports take all their peers in one call.
    module->pml_flags |= MCA_PML_BASE_FLAG_REQUIRE_WORLD;
    module->pml_enable = enable;
    module->pml_add_procs = connect_transports;
    module->pml_del_procs = disconnect_transports;
    module->pml_revoke_comm = revoke_comm;
    module->pml_isend_init = isend_init;
    module->pml_isend = isend;
    module->pml_send = send_and_wait;
    module->pml_irecv_init = irecv_init;
    module->pml_irecv = irecv;
    module->pml_recv = recv_and_wait;
    module->pml_imrecv = imrecv;
    module->pml_mrecv = mrecv;
    module->pml_iprobe = iprobe;
    module->pml_probe = probe;
    module->pml_improbe = improbe;
    module->pml_mprobe = mprobe;
}

#endif
