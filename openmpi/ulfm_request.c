// Under fault tolerance, ends the requests that a failure or a revocation has made hopeless. They
// are withdrawn before any call returns the error, since Open MPI's collectives then free their
// buffers without waiting.
#include "ulfm.h"

#if HAS_ULFM

// The requests that have started and not completed, and among those the stranded ones that are due
// to. The lock covers both lists, and a communicator's change to revoked.
static opal_list_t running, due;
static opal_mutex_t lock;

void open_tracking(void) {
    OBJ_CONSTRUCT(&running, opal_list_t);
    OBJ_CONSTRUCT(&due, opal_list_t);
    OBJ_CONSTRUCT(&lock, opal_mutex_t);
}

void close_tracking(void) {
    OBJ_DESTRUCT(&running);
    OBJ_DESTRUCT(&due);
    OBJ_DESTRUCT(&lock);
}

// A request that is in use is in no free list, so its links are spare.
static opal_list_item_t *links_of(tracked_t *tracked) { return &tracked->request.ompi.super.super; }

int obstacle(ompi_communicator_t *comm, int peer, int tag) {
    // Agreement goes on in a revoked communicator.
    if (ompi_comm_is_revoked(comm) && !ompi_request_tag_is_ft(tag)) return MPI_ERR_REVOKED;
    if (ompi_comm_coll_revoked(comm) && ompi_request_tag_is_collective(tag))
        return MPI_ERR_PROC_FAILED;
    // A receive from any source outlives a failure.
    bool is_dead =
        peer != MPI_ANY_SOURCE && !ompi_comm_is_proc_active(comm, peer, OMPI_COMM_IS_INTER(comm));
    return is_dead ? MPI_ERR_PROC_FAILED : MPI_SUCCESS;
}

static int obstacle_to(const tracked_t *tracked) {
    return obstacle(tracked->request.ompi.req_mpi_object.comm, tracked->base.req_peer,
                    tracked->base.req_tag);
}

void report_loss(uint32_t rank) {
    // By then, a peer may leave because it has finished. The launcher still reports deaths.
    if (ompi_mpi_state >= OMPI_MPI_STATE_FINALIZE_STARTED) return;
    if (rank >= ompi_process_info.num_procs) return;
    opal_process_name_t name = {.jobid = OPAL_PROC_MY_NAME.jobid, .vpid = rank};
    ompi_errhandler_proc_failed((ompi_proc_t *)ompi_proc_for_name(name));
}

void start_tracked(request_t *request, int peer, int tag, nw_result (*post)(request_t *request)) {
    tracked_t *tracked = (tracked_t *)request;
    ompi_communicator_t *comm = request->ompi.req_mpi_object.comm;
    tracked->base.req_peer = peer, tracked->base.req_tag = tag, tracked->is_stranded = false;
    OPAL_THREAD_LOCK(&lock);
    // What a rank has sent before it died can still be received.
    int error = obstacle(comm, post == post_receive ? MPI_ANY_SOURCE : peer, tag);
    nw_result result = error ? NW_FINISHED : post(request);
    if (result == NW_OK) opal_list_append(&running, links_of(tracked));
    OPAL_THREAD_UNLOCK(&lock);
    if (result < NW_OK) error = mpi_error(result);
    if (is_loss(result) && peer >= 0) report_loss(job_rank(comm, peer));
    if (result != NW_OK) complete(request, error);
}

// Open MPI calls this for a revocation, and with `only_collectives` for a member's failure.
int revoke_comm(ompi_communicator_t *comm, bool only_collectives) {
    if (OMPI_COMM_IS_INTER(comm) && comm->c_local_comm)
        revoke_comm(comm->c_local_comm, only_collectives);
    OPAL_THREAD_LOCK(&lock);
    comm->coll_revoked = true;
    if (!only_collectives) comm->comm_revoked = true;
    opal_list_item_t *item, *next;
    OPAL_LIST_FOREACH_SAFE(item, next, &running, opal_list_item_t) {
        tracked_t *tracked = (tracked_t *)item;
        if (tracked->request.ompi.req_mpi_object.comm != comm || !obstacle_to(tracked)) continue;
        // Either way a later poll completes it. That may free the communicator, which is in use.
        if (tracked->is_stranded) {
            opal_list_remove_item(&running, item);
            opal_list_append(&due, item);
        } else {
            nw_withdraw(endpoint, tracked->request.handle);
        }
    }
    OPAL_THREAD_UNLOCK(&lock);
    return OMPI_SUCCESS;
}

static void conclude_tracked(const nw_completion *completion) {
    tracked_t *tracked = completion->user;
    nw_result result = completion->result;
    // The reason is read first, since telling Open MPI leads to more calls of nearwire.
    int error = is_loss(result) ? mpi_error(result) : MPI_SUCCESS;
    if (error) report_loss(completion->status.source);
    if (completion->pending) return;

    OPAL_THREAD_LOCK(&lock);
    if (result == NW_ERR_CANCELLED || result == NW_ERR_WITHDRAWN) error = obstacle_to(tracked);
    bool is_stranded = tracked->is_stranded = result == NW_ERR_WITHDRAWN && !error;
    if (!is_stranded) opal_list_remove_item(&running, links_of(tracked));
    OPAL_THREAD_UNLOCK(&lock);
    if (is_stranded) return;
    if (error) return complete(&tracked->request, error);
    // A wait may have left MPI_ERR_PROC_FAILED_PENDING there.
    tracked->request.ompi.req_status.MPI_ERROR = MPI_SUCCESS;
    conclude(completion);
}

static tracked_t *next_due(void) {
    OPAL_THREAD_LOCK(&lock);
    tracked_t *tracked = (tracked_t *)opal_list_remove_first(&due);
    OPAL_THREAD_UNLOCK(&lock);
    return tracked;
}

int progress_tracked(void) {
    enum { BATCH = 64 };
    nw_completion batch[BATCH];
    size_t count = 0, total = 0;
    // An error ends its batch, and the requests that fail together must complete together.
    do {
        nw_result result = nw_poll(endpoint, batch, BATCH, &count);
        if (result != NW_OK) OMPI_ERRHANDLER_INVOKE(MPI_COMM_WORLD, mpi_error(result), "nearwire");
        for (size_t nth = 0; nth < count; nth++) conclude_tracked(&batch[nth]);
        total += count;
    } while (count == BATCH || (count > 0 && batch[count - 1].result != NW_OK));
    for (tracked_t *tracked; (tracked = next_due()); total++)
        complete(&tracked->request, obstacle_to(tracked));
    return total;
}

// Open MPI's waits cancel a request that they find hopeless, and expect that to complete it.
int cancel_tracked(ompi_request_t *request, int flag UNUSED) {
    nw_cancel(endpoint, ((request_t *)request)->handle, NULL);
    progress_tracked();
    return OMPI_SUCCESS;
}

#endif
