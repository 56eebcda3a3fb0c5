// How requests end. Open MPI's callbacks may start new ones, so they run with the lock released.
#include <string.h>

#include "envelope.h"

enum { BATCH = 32 };

int mpi_error(nw_result result) {
    // A lost peer fails many operations in a row, and one line is enough.
    static _Thread_local char last[256];
    const char *reason = nw_error_message();
    if (strncmp(last, reason, sizeof last - 1) != 0) complain("error", reason);
    strncpy(last, reason, sizeof last - 1);
    return result == NW_ERR_SYSTEM ? MPI_ERR_NO_MEM : MPI_ERR_OTHER;
}

void complete(request_t *request, int error) {
    free_payload(&request->payload);
    request->base.ompi_req->req_status.MPI_ERROR = error;
    request->base.completion_callback(&request->base);
}

static void deliver(request_t *request, nw_status message) {
    size_t len = message.len < request->payload.len ? message.len : request->payload.len;
    unpack_payload(request->convertor, &request->payload, len);
    describe(&request->base.ompi_req->req_status, message.tag, len);
}

static void conclude(const nw_completion *completion) {
    request_t *request = completion->user;
    switch (completion->result) {
    case NW_OK:
    case NW_ERR_TRUNCATED:
        if (request->convertor) deliver(request, completion->status);
        complete(request, completion->result == NW_OK ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
        break;
    case NW_ERR_CANCELLED:
        request->base.ompi_req->req_status._cancelled = !request->lost_peer;
        complete(request, request->lost_peer ? MPI_ERR_OTHER : MPI_SUCCESS);
        break;
    default:
        complete(request, mpi_error(completion->result));
    }
}

static bool try_to_cancel(request_t *request) {
    // A request that has finished has a null or stale handle, which nearwire refuses.
    bool cancelled = false;
    nw_cancel(endpoint, request->handle, &cancelled);
    return cancelled;
}

// In nearwire, a receive from any source goes on after it has reported a failure. In MPI it ends,
// if the peer is one of its communicator's.
static void end_wildcard(const nw_completion *news) {
    request_t *request = news->user;
    if (!is_peer(request->comm, news->status.source)) return;
    mpi_error(news->result);
    request->lost_peer |= try_to_cancel(request);
}

int progress(void) {
    nw_completion batch[BATCH];
    size_t count = 0;
    if (OPAL_THREAD_TRYLOCK(&lock)) return 0;
    nw_result result = nw_poll(endpoint, batch, BATCH, &count);
    // Only the last can be an error.
    if (count > 0 && batch[count - 1].pending) end_wildcard(&batch[--count]);
    OPAL_THREAD_UNLOCK(&lock);

    // Nothing pending can finish now. Only the program's error handler can keep it from hanging.
    if (result != NW_OK) OMPI_ERRHANDLER_INVOKE(MPI_COMM_WORLD, mpi_error(result), "nearwire");
    for (size_t nth = 0; nth < count; nth++) conclude(&batch[nth]);
    return count;
}

int cancel(mca_mtl_base_module_t *mtl UNUSED, mca_mtl_request_t *base, int flag UNUSED) {
    OPAL_THREAD_LOCK(&lock);
    try_to_cancel((request_t *)base);
    OPAL_THREAD_UNLOCK(&lock);
    return OMPI_SUCCESS;
}
