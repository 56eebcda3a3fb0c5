// The parts of a request's life that a short message does not pass through.
#include "request.h"

#include <stdlib.h>
#include <sys/mman.h>

// Requests are made a slab at a time. The kernel maps one in far less time than its faults would
// take, and those are a large part of what a burst of sends costs.
enum { SLAB_BYTES = 128 << 10, LINE = 64 };

typedef struct slab {
    struct slab *next;
    _Alignas(LINE) char requests[SLAB_BYTES - LINE];
} slab_t;

static slab_t *slabs;
static size_t request_size;

opal_lifo_t spare_requests;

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

static size_t requests_per_slab(void) { return sizeof slabs->requests / request_size; }

static request_t *request_in(slab_t *slab, size_t nth) {
    return (request_t *)&slab->requests[nth * request_size];
}

void open_requests(size_t size) {
    // A lock-free list needs its items aligned as `malloc` would.
    request_size = OPAL_ALIGN(size, _Alignof(max_align_t), size_t);
    OBJ_CONSTRUCT(&spare_requests, opal_lifo_t);
}

request_t *make_requests(void) {
    slab_t *slab = mmap(NULL, sizeof *slab, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (slab == MAP_FAILED) return NULL;
    // Relaxed: the list is read only once all other threads have left MPI.
    slab->next = __atomic_exchange_n(&slabs, slab, __ATOMIC_RELAXED);
    for (size_t nth = requests_per_slab(); nth-- > 0;) {
        request_t *request = request_in(slab, nth);
        OBJ_CONSTRUCT(request, request_t);
        if (nth > 0) keep_spare(request);
    }
    return request_in(slab, 0);
}

// A request that the program has not freed may be active, which its destructor does not allow.
void close_requests(void) {
    for (opal_list_item_t *spare; (spare = opal_lifo_pop(&spare_requests));) OBJ_DESTRUCT(spare);
    OBJ_DESTRUCT(&spare_requests);
    while (slabs) {
        slab_t *slab = slabs;
        slabs = slab->next;
        munmap(slab, sizeof *slab);
    }
}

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
