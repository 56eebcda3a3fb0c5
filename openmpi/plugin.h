// What the plug-in's files share. The plug-in is a PML: Open MPI hands it each point-to-point call
// as the program made it. It translates the call, and nearwire does all the queueing and waiting.
#pragma once

#include <nearwire.h>

#include "ompi.h"

#pragma GCC visibility push(hidden)

// For the steps of a short message, each of which costs less than a call.
#define INLINE static inline __attribute__((always_inline))

// A count that threads may share. A change releases what came before it, to a thread that reads or
// changes the count later.
INLINE int add(int *count, int change) {
    return opal_using_threads() ? __atomic_add_fetch(count, change, __ATOMIC_ACQ_REL)
                                : (*count += change);
}

INLINE int peek(const int *count) { return __atomic_load_n(count, __ATOMIC_ACQUIRE); }

// component.c

// The process's one endpoint, which all threads use.
extern nw_endpoint endpoint;
// Says on stderr why something failed.
void complain(const char *what, const char *why);
// The MPI error for a failed call or operation, whose reason it also prints.
int mpi_error(nw_result result);
// The parts of start-up that are the same under fault tolerance.
int add_procs(ompi_proc_t **procs, size_t count);
void enable_messages(void);

INLINE bool is_loss(nw_result result) {
    return result == NW_ERR_PEER_FAILED || result == NW_ERR_PEER_CLOSED;
}

// bootstrap.c: opens `endpoint`, together with every other rank.
nw_result open_endpoint(void);

// communicator.c
void open_communicators(void);
void close_communicators(void);
int add_comm(ompi_communicator_t *comm);
int del_comm(ompi_communicator_t *comm);
// The rank in `comm` from which this rank of the job can send, or else MPI_UNDEFINED.
int rank_in(ompi_communicator_t *comm, uint32_t rank);
void describe_envelope(void *user, const nw_match *envelope, char *text, size_t capacity);
// Makes the first or the second of the groups in which an intracommunicator's collectives run.
nw_result make_group(ompi_communicator_t *comm, bool is_second, nw_group *group);

// coll_component.c: adds the coll component to those from which each communicator chooses.
int offer_collectives(void);

// datatype.c

// A program's buffer. If it is plain bytes, it has no type, and `base` is the first of them.
typedef struct {
    char *base;
    size_t len;
    ompi_datatype_t *type;
    size_t count;
} buffer_t;

// Open MPI's convertor, and the bytes that it has packed ahead of the last piece asked for.
typedef struct {
    opal_convertor_t convertor;
    size_t ahead_at, ahead_len;
    char ahead[64];
} packer_t;

// A strided layout, with what it points to.
typedef struct {
    nw_layout layout;
    nw_piece piece;
    nw_stride strides[4];
} strided_t;

// Whether a buffer may be in a GPU's memory, where only a convertor can reach it.
extern bool has_devices;
bool is_on_device(const void *base, size_t count, ompi_datatype_t *type);

INLINE buffer_t buffer_of(const void *base, size_t count, ompi_datatype_t *type) {
    size_t len = count * type->super.size;
    int plain = count == 1 ? OPAL_DATATYPE_FLAG_CONTIGUOUS : OPAL_DATATYPE_FLAG_NO_GAPS;
    if (OPAL_UNLIKELY(len > 0 && (!(type->super.flags & plain) ||
                                  (has_devices && is_on_device(base, count, type)))))
        return (buffer_t){(char *)base, len, type, count};
    return (buffer_t){(char *)base + type->super.true_lb, len, NULL, 0};
}

bool find_strides(const buffer_t *buffer, strided_t *found);
nw_packer start_packer(packer_t *packer, const buffer_t *buffer, bool is_send);
void pack_whole(const buffer_t *buffer, void *into);
void unpack_whole(const buffer_t *buffer, void *from);

// wait.c

// How many requests have ended in an error.
extern int failures;
int progress(void);
bool progress_others(void *user);
// Open MPI's waits and tests, as nearwire does them.
extern const ompi_request_fns_t request_functions;
// Waits for a request that the program has not seen, and frees it.
int wait_and_free(ompi_request_t *request, ompi_status_public_t *status);

// Keeps the rest of Open MPI moving in a program whose calls never wait for long enough to reach
// the hook. Threads may lose a count, which does no harm.
static inline void count_call(unsigned period) {
    extern unsigned calls;
    unsigned nth = __atomic_load_n(&calls, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&calls, nth, __ATOMIC_RELAXED);
    if (OPAL_UNLIKELY(nth % period == 0)) opal_progress();
}

enum { BLOCKING_PERIOD = 256, POLLING_PERIOD = 16 };

// send.c and receive.c: the module's functions of the same names.
#define MODULE_FUNCTION(name) __typeof__(*(mca_pml_base_module_##name##_fn_t)0) pml_##name
MODULE_FUNCTION(send);
MODULE_FUNCTION(isend);
MODULE_FUNCTION(isend_init);
MODULE_FUNCTION(recv);
MODULE_FUNCTION(irecv);
MODULE_FUNCTION(irecv_init);
MODULE_FUNCTION(probe);
MODULE_FUNCTION(iprobe);
MODULE_FUNCTION(mprobe);
MODULE_FUNCTION(improbe);
MODULE_FUNCTION(mrecv);
MODULE_FUNCTION(imrecv);

#pragma GCC visibility pop
