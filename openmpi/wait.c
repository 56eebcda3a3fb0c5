// Waits and tests. Open MPI's own would spin on `opal_progress`, and these wait in nearwire.
#include "ulfm.h"

enum { BATCH = 64 };

unsigned calls;
int failures;
// How many threads are in `progress_others`.
static int in_hook;

INLINE size_t take(nw_result result, const nw_completion *batch, size_t count) {
    // Nothing pending can finish now. Only the program's error handler can keep it from hanging.
    if (OPAL_UNLIKELY(result != NW_OK)) {
        OMPI_ERRHANDLER_INVOKE(MPI_COMM_WORLD, mpi_error(result), "nearwire");
    }
    for (size_t nth = 0; nth < count; nth++) conclude(&batch[nth]);
    return count;
}

INLINE size_t poll_once(void) {
    nw_completion batch[BATCH];
    size_t count = 0, total = 0;
    do {
        nw_result result = nw_poll(endpoint, batch, BATCH, &count);
        total += take(result, batch, count);
    } while (OPAL_UNLIKELY(count == BATCH));
    return total;
}

// Open MPI may yield if this returns zero, which a wait in nearwire decides for itself.
int progress(void) {
#if HAS_ULFM
    if (uses_ulfm()) return progress_tracked();
#endif
    return poll_once() + peek(&in_hook);
}

// A window's target may have to answer through Open MPI's own transports, which wake nobody.
bool progress_others(void *user UNUSED) {
    add(&in_hook, 1);
    opal_progress();
    add(&in_hook, -1);
    // The table always holds MPI_WIN_NULL.
    return ompi_mpi_windows.size - ompi_mpi_windows.number_free > 1;
}

INLINE bool is_pending(const ompi_request_t *request) {
    return !REQUEST_COMPLETE(request) && request->req_state != OMPI_REQUEST_INACTIVE;
}

INLINE bool is_message(const ompi_request_t *request) { return request->req_free == free_request; }

INLINE bool is_ours(const ompi_request_t *request) {
    return OPAL_LIKELY(is_message(request)) || request->req_free == free_started;
}

// What there is among some requests, besides inactive ones.
enum {
    COMPLETE = 1,
    OURS_PENDING = 2,
    OTHERS_PENDING = 4,
    PENDING = OURS_PENDING | OTHERS_PENDING
};

// The indices of the first few requests that are complete.
typedef struct {
    int *indices;
    size_t room, count;
} ended_t;

// Stops once `ended` is full, unless that is null.
INLINE int survey(size_t count, ompi_request_t *const *requests, ended_t *ended) {
    int found = 0;
    for (size_t nth = 0; nth < count; nth++) {
        const ompi_request_t *request = requests[nth];
        if (!REQUEST_COMPLETE(request) && OPAL_LIKELY(is_ours(request))) {
            found |= OURS_PENDING;
        } else if (request->req_state != OMPI_REQUEST_INACTIVE) {
            bool is_complete = REQUEST_COMPLETE(request);
            found |= is_complete ? COMPLETE : OTHERS_PENDING;
            if (is_complete && ended) ended->indices[ended->count++] = nth;
            if (ended && ended->count == ended->room) break;
        }
    }
    return found;
}

// Whether a wait for the first of them would have to wait.
INLINE bool is_all_pending(int found) { return found && !(found & COMPLETE); }

// A wait for the first of some requests. A failure of any other request ends it too.
typedef struct {
    ompi_request_t **requests;
    size_t count;
    int failures;
} goal_t;

static bool is_reached(void *user) {
    const goal_t *goal = user;
    return !is_all_pending(survey(goal->count, goal->requests, NULL)) ||
           goal->failures != peek(&failures);
}

// Waits until the goal is reached, or something else has completed.
INLINE void advance(goal_t *goal, const nw_request *awaited) {
    nw_completion batch[BATCH];
    size_t count = 0;
    nw_result result = nw_await(endpoint, awaited, is_reached, goal, batch, BATCH, &count);
    take(result, batch, count);
    count_call(BLOCKING_PERIOD);
}

// Another component's request moves only in `opal_progress`, a step at a time, and no completion
// announces the next step. So a wait for one spins there first.
static void advance_others(goal_t *goal) {
    enum { SPINS = 64 };
    for (int spin = 0; spin < SPINS; spin++) {
        progress_others(NULL);
        if (is_reached(goal)) return;
    }
    advance(goal, NULL);
}

INLINE void advance_one(ompi_request_t **request, int failures_seen) {
    goal_t goal = {request, 1, failures_seen};
    if (OPAL_LIKELY(is_message(*request))) advance(&goal, &((request_t *)*request)->handle);
    else if (is_ours(*request)) advance(&goal, &((started_t *)*request)->handle);
    else advance_others(&goal);
}

// Waits until some of the requests are complete. If all are inactive, there are none.
INLINE void await_some(size_t count, ompi_request_t **requests, ended_t *ended) {
    for (int found; is_all_pending(found = survey(count, requests, ended));) {
        goal_t goal = {requests, count, peek(&failures)};
        if (OPAL_UNLIKELY(found & OTHERS_PENDING)) advance_others(&goal);
        else advance(&goal, NULL);
    }
}

// For a request that is not pending: gives its status, and frees it unless it has failed.
INLINE int finish(ompi_request_t **handle, ompi_status_public_t *status) {
    ompi_request_t *request = *handle;
    bool is_plain = is_message(request) || request == &ompi_request_empty;
    if (OPAL_UNLIKELY(!is_plain || request->req_state == OMPI_REQUEST_INACTIVE))
        return REQUEST_COMPLETE(request) ? ompi_request_default_wait(handle, status)
                                         : ompi_request_default_test(handle, &(int){0}, status);
    // Pairs with the fence in `hand_back`.
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    int error = request->req_status.MPI_ERROR;
    if (status != MPI_STATUS_IGNORE) {
        status->MPI_SOURCE = request->req_status.MPI_SOURCE;
        status->MPI_TAG = request->req_status.MPI_TAG;
        status->_ucount = request->req_status._ucount;
        status->_cancelled = request->req_status._cancelled;
    }
    if (request == &ompi_request_empty) *handle = MPI_REQUEST_NULL;
    else if (request->req_persistent) request->req_state = OMPI_REQUEST_INACTIVE;
    else if (OPAL_LIKELY(!error)) release(handle);
    return error;
}

// Finishes the `nth` of several requests, unless it is pending, and gives their `outcome` with it.
INLINE int finish_among(ompi_request_t **handle, ompi_status_public_t *statuses, size_t nth,
                        int outcome) {
    ompi_status_public_t *status = statuses ? &statuses[nth] : MPI_STATUS_IGNORE;
    int error = is_pending(*handle) ? MPI_ERR_PENDING : finish(handle, status);
    if (status) status->MPI_ERROR = error;
    return error ? MPI_ERR_IN_STATUS : outcome;
}

INLINE int finish_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses) {
    int outcome = MPI_SUCCESS;
    for (size_t nth = 0; nth < count; nth++)
        outcome = finish_among(&requests[nth], statuses, nth, outcome);
    return outcome;
}

static int wait_one(ompi_request_t **request, ompi_status_public_t *status) {
    while (is_pending(*request)) advance_one(request, peek(&failures));
    return finish(request, status);
}

int wait_and_free(ompi_request_t *request, ompi_status_public_t *status) {
    int error = wait_one(&request, status);
    if (error) ompi_request_free(&request);
    return error;
}

static bool has_failed(size_t count, ompi_request_t **requests) {
    for (size_t nth = 0; nth < count; nth++)
        if (REQUEST_COMPLETE(requests[nth]) && requests[nth]->req_status.MPI_ERROR &&
            requests[nth]->req_state != OMPI_REQUEST_INACTIVE)
            return true;
    return false;
}

// The last request goes first: messages tend to come in the order of their receives, so one poll
// may do for all.
static int wait_all(size_t count, ompi_request_t **requests, ompi_status_public_t *statuses) {
    int seen = 0;
    for (size_t left = count; left > 0;) {
        if (!is_pending(requests[left - 1])) {
            left--;
        } else if (OPAL_LIKELY(seen == peek(&failures))) {
            advance_one(&requests[left - 1], seen);
        } else {
            seen = peek(&failures);
            if (has_failed(count, requests)) break;
        }
    }
    return finish_all(count, requests, statuses);
}

// Finishes the one request that has ended. If none has, all are inactive.
INLINE int finish_any(ompi_request_t **requests, ended_t ended, ompi_status_public_t *status) {
    if (OPAL_LIKELY(ended.count > 0)) return finish(&requests[*ended.indices], status);
    *ended.indices = MPI_UNDEFINED;
    if (status != MPI_STATUS_IGNORE) *status = ompi_status_empty;
    return MPI_SUCCESS;
}

INLINE int finish_some(ompi_request_t **requests, ended_t ended, ompi_status_public_t *statuses) {
    int outcome = MPI_SUCCESS;
    for (size_t nth = 0; nth < ended.count; nth++)
        outcome = finish_among(&requests[ended.indices[nth]], statuses, nth, outcome);
    return outcome;
}

static int wait_any(size_t count, ompi_request_t **requests, int *index,
                    ompi_status_public_t *status) {
    ended_t ended = {index, 1, 0};
    await_some(count, requests, &ended);
    return finish_any(requests, ended, status);
}

static int wait_some(size_t count, ompi_request_t **requests, int *found, int *indices,
                     ompi_status_public_t *statuses) {
    ended_t ended = {indices, count, 0};
    await_some(count, requests, &ended);
    *found = ended.count > 0 ? (int)ended.count : MPI_UNDEFINED;
    return finish_some(requests, ended, statuses);
}

// Polls for requests of which a survey has `found` some pending, and surveys them again.
INLINE int poll_for(int found, size_t count, ompi_request_t **requests, ended_t *ended) {
    if (OPAL_UNLIKELY(found & OTHERS_PENDING)) {
        opal_progress();
    } else {
        size_t completed = poll_once();
        count_call(POLLING_PERIOD);
        if (completed == 0) return found;
    }
    if (ended) ended->count = 0;
    return survey(count, requests, ended);
}

INLINE bool has_any_ended(size_t count, ompi_request_t **requests, ended_t *ended) {
    int found = survey(count, requests, ended);
    return !is_all_pending(found) || !is_all_pending(poll_for(found, count, requests, ended));
}

static int test_one(ompi_request_t **request, int *done, ompi_status_public_t *status) {
    *done = has_any_ended(1, request, NULL);
    return *done ? finish(request, status) : OMPI_SUCCESS;
}

static int test_any(size_t count, ompi_request_t **requests, int *index, int *done,
                    ompi_status_public_t *status) {
    ended_t ended = {index, 1, 0};
    *index = MPI_UNDEFINED;
    *done = has_any_ended(count, requests, &ended);
    return *done ? finish_any(requests, ended, status) : OMPI_SUCCESS;
}

// It polls in any case, and so does that first and surveys only once.
static int test_some(size_t count, ompi_request_t **requests, int *count_ended, int *indices,
                     ompi_status_public_t *statuses) {
    ended_t ended = {indices, count, 0};
    poll_once();
    count_call(POLLING_PERIOD);
    int found = survey(count, requests, &ended);
    if (OPAL_UNLIKELY(found & OTHERS_PENDING)) found = poll_for(found, count, requests, &ended);
    *count_ended = found ? (int)ended.count : MPI_UNDEFINED;
    return finish_some(requests, ended, statuses);
}

static int test_all(size_t count, ompi_request_t **requests, int *done,
                    ompi_status_public_t *statuses) {
    int found = survey(count, requests, NULL);
    if (found & PENDING) found = poll_for(found, count, requests, NULL);
    *done = !(found & PENDING);
    return *done ? finish_all(count, requests, statuses) : OMPI_SUCCESS;
}

const ompi_request_fns_t request_functions = {
    .req_test = test_one,
    .req_test_any = test_any,
    .req_test_all = test_all,
    .req_test_some = test_some,
    .req_wait = wait_one,
    .req_wait_any = wait_any,
    .req_wait_all = wait_all,
    .req_wait_some = wait_some,
};
