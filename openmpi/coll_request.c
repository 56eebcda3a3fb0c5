// The request of a collective that is only started.
#include "coll.h"

static opal_free_list_t spares;

int free_started(ompi_request_t **handle) {
    started_t *started = (started_t *)*handle;
    ompi_request_t *request = &started->super.super;
    if (!REQUEST_COMPLETE(request)) return MPI_ERR_REQUEST;
    ompi_communicator_t *comm = request->req_mpi_object.comm;
    OMPI_REQUEST_FINI(request);
    opal_free_list_return(&spares, &request->super);
    if (!OMPI_COMM_IS_INTRINSIC(comm)) OBJ_RELEASE(comm);
    *handle = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static int refuse_to_cancel(ompi_request_t *request UNUSED, int flag UNUSED) {
    return MPI_ERR_REQUEST;
}

static void construct(started_t *started) {
    ompi_request_t *request = &started->super.super;
    // Open MPI 4.1 would give the error of an OMPI_REQUEST_COLL to the handler of MPI_COMM_WORLD.
    request->req_type = OMPI_REQUEST_PML;
    request->req_free = free_started;
    request->req_cancel = refuse_to_cancel;
    started->start = (nw_start){.user = started, .request = &started->handle};
}

static OBJ_CLASS_INSTANCE(started_t, ompi_coll_base_nbc_request_t, construct, NULL);

void open_started_collectives(void) {
    enum { ALIGNMENT = 16, UNLIMITED = -1, GROWTH = 16 };
    OBJ_CONSTRUCT(&spares, opal_free_list_t);
    opal_free_list_init(&spares, sizeof(started_t), ALIGNMENT, OBJ_CLASS(started_t), 0, 0, 0,
                        UNLIMITED, GROWTH, NULL, 0, NULL, NULL, NULL);
}

void close_started_collectives(void) { OBJ_DESTRUCT(&spares); }

started_t *new_started(ompi_communicator_t *comm, coll_t *coll) {
    started_t *started = (started_t *)opal_free_list_get(&spares);
    if (!started) return NULL;
    ompi_request_t *request = &started->super.super;
    OMPI_REQUEST_INIT(request, false);
    request->req_state = OMPI_REQUEST_ACTIVE;
    request->req_status = ompi_status_empty;
    request->req_mpi_object.comm = comm;
    started->coll = coll;
    if (!OMPI_COMM_IS_INTRINSIC(comm)) OBJ_RETAIN(comm);
    return started;
}

void conclude_started(started_t *started, nw_result result) {
    ompi_request_t *request = &started->super.super;
    int error = request->req_status.MPI_ERROR = conclude_call(&started->call, result);
    if (is_loss(result)) add(&started->coll->losses, 1);
    // Another thread that sees the request complete must see its status and its output.
    __atomic_thread_fence(__ATOMIC_RELEASE);
    ompi_request_complete(request, true);
    if (error) add(&failures, 1);
}
