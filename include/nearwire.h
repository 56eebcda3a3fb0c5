// nearwire: tagged messages between the processes of a parallel job.
//
// - Messages from one rank to another, in one context, match in the order sent.
// - Nothing moves unless a call on the endpoint is running.
// - A handle to an endpoint is for one thread at a time. `nw_share` makes more, and
//   `nw_allow_threads` lifts that rule.
// - Null and stale handles are refused, and so is a null pointer where one is needed. Any other
//   pointer must be valid, and a buffer must be left alone until its operation has finished.
//
// Made by scripts/generate-header from src/capi. Do not edit.

#ifndef NEARWIRE_H
#define NEARWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As the source of an `nw_match`: any rank.
#define NW_ANY_SOURCE UINT32_MAX

// As the `ignore` of an `nw_match`: any tag.
#define NW_ANY_TAG UINT64_MAX

// As a timeout, which is otherwise in nanoseconds: none. A timeout of 0 polls once.
#define NW_FOREVER UINT64_MAX

// As the flags of a send: it finishes only once a receive has matched it.
#define NW_SYNCHRONOUS 1

// In the flags of a send that is started: if it finishes at once, the call returns `NW_FINISHED`.
#define NW_MAY_FINISH 8

// The most handles that a process may have open at once.
#define NW_MAX_HANDLES 4096

// The longest value that nearwire puts in an `nw_store`.
#define NW_MAX_VALUE 16384

// The types of the items of a reduction.
#define NW_INT8 1

#define NW_INT16 2

#define NW_INT32 3

#define NW_INT64 4

#define NW_UINT8 5

#define NW_UINT16 6

#define NW_UINT32 7

#define NW_UINT64 8

#define NW_FLOAT 9

#define NW_DOUBLE 10

// IEEE 754's binary16.
#define NW_FLOAT16 11

// The upper half of a `float`.
#define NW_BFLOAT16 12

// The operations of a reduction. Integers wrap around, and a NaN wins a minimum or a maximum.
// `NW_AND`, `NW_OR` and `NW_XOR` are bitwise, and only for integers.
#define NW_SUM 101

#define NW_PRODUCT 102

#define NW_MIN 103

#define NW_MAX 104

#define NW_AND 105

#define NW_OR 106

#define NW_XOR 107

// The sum, divided by the number of members that it is from. Only for floating-point types.
#define NW_MEAN 108

// The least and the greatest value, each with its location, which is the lowest if there are several.
// An item is a `struct { TYPE value; int64_t location; }`.
#define NW_MINLOC 109

#define NW_MAXLOC 110

// How a call or an operation ended. Errors are negative, and `nw_error_message` explains them.
typedef enum {
    // Success.
    NW_OK = 0,
    // Not yet: the timeout passed, or the call would have had to wait. It may be repeated.
    NW_AGAIN = 1,
    // A send with `NW_MAY_FINISH` is complete already, and will report nothing.
    NW_FINISHED = 2,
    // A null pointer, a rank out of range, or arguments that make no sense together.
    NW_ERR_INVALID = -1,
    // A handle is null, stale, or belongs to another endpoint.
    NW_ERR_HANDLE = -2,
    // A setting is misspelt or out of range.
    NW_ERR_SETTING = -3,
    // The ranks could not meet, or agree on how to connect.
    NW_ERR_STARTUP = -4,
    // The system refused memory or another resource.
    NW_ERR_SYSTEM = -5,
    // The status's source has died or cannot be reached. Operations with other peers go on.
    NW_ERR_PEER_FAILED = -6,
    // The status's source has closed its endpoint.
    NW_ERR_PEER_CLOSED = -7,
    // The buffer holds the start of a longer message, whose true length is in the status.
    NW_ERR_TRUNCATED = -8,
    // The status's source took back its side of the transfer.
    NW_ERR_WITHDRAWN = -9,
    // The operation was cancelled before anything matched it.
    NW_ERR_CANCELLED = -10,
    // The loan pool has no room until a loan or a view is released.
    NW_ERR_POOL_EXHAUSTED = -11,
    // Nobody is left who could end this wait.
    NW_ERR_DEADLOCK = -12,
    // The endpoint was inherited through fork, and belongs to the parent.
    NW_ERR_FORKED = -13,
    // A bug in nearwire. The handle has been closed, and with the last one this rank has failed.
    NW_ERR_INTERNAL = -14,
    // Sends whose ends have not been reported did not reach their receivers.
    NW_ERR_UNDELIVERED = -15,
    // The status's source has revoked the group, and knew of no member that had failed or closed.
    NW_ERR_REVOKED = -16,
} nw_result;

// The parcels that a sparse exchange has received.
typedef struct nw_inbox nw_inbox;

// A handle to one rank's connection to its job. Zero is the null handle.
typedef struct {
    uint64_t id;
} nw_endpoint;

// A caller's allgather, through which ranks exchange their business cards, job key included.
typedef struct {
    // This process's rank.
    uint32_t rank;
    // How many ranks the job has.
    uint32_t size;
    // Passed to `gather`.
    void *user;
    // Fills `all` with the `len` bytes of each rank, in order of rank, and returns 0. It is
    // called a few times, on all ranks alike, and only while the endpoint is being opened.
    int (*gather)(void *user, const void *mine, size_t len, void *all);
} nw_allgather;

// A caller's key-value store. Unlike an allgather, it lets a rank read only the cards that it
// needs. Each function returns 0 on success, and must not use the endpoint.
typedef struct {
    // This process's rank.
    uint32_t rank;
    // How many ranks the job has.
    uint32_t size;
    // Passed to each function.
    void *user;
    // Publishes a value under this rank's `key`, which is up to 32 letters or digits.
    int (*put)(void *user, const char *key, const void *value, size_t len);
    // Waits for every rank, and makes all that they have put visible.
    int (*barrier)(void *user);
    // Copies what `rank` has put into `value`, which has room for `NW_MAX_VALUE` bytes. Any call
    // on the endpoint may come here, and it must not need `rank`'s help.
    int (*get)(void *user, uint32_t rank, const char *key, void *value, size_t *len);
} nw_store;

// Where a message goes.
typedef struct {
    // The receiver.
    uint32_t rank;
    // Any number. Only a receive with the same one can match the message.
    uint32_t context;
    // All 64 bits are the program's.
    uint64_t tag;
} nw_address;

// The messages that a receive or a probe accepts.
typedef struct {
    // The sender, or `NW_ANY_SOURCE`.
    uint32_t source;
    // The context that the sender gave.
    uint32_t context;
    // The tag.
    uint64_t tag;
    // The bits of the tag that may differ.
    uint64_t ignore;
    // Zero, unless `nw_claim` has made this the match of one message.
    uint64_t claim;
} nw_match;

// The message that a receive or a probe has found.
typedef struct {
    // Its sender, or the peer that an error is about.
    uint32_t source;
    // Its tag.
    uint64_t tag;
    // Its length in bytes.
    size_t len;
} nw_status;

// A handle to a send or receive that has been started. All zeros is the null handle.
typedef struct {
    uint64_t endpoint;
    uint64_t id;
} nw_request;

// Some contiguous bytes.
typedef struct {
    // The first of them.
    void *base;
    // How many there are.
    size_t len;
} nw_piece;

// One dimension of a strided layout.
typedef struct {
    // How many times the dimensions inside it are repeated.
    size_t count;
    // The distance between repeats, in bytes.
    size_t step;
} nw_stride;

// Memory that is not contiguous. The other side of a message may use any layout.
typedef struct {
    // The pieces of the message in turn; or with strides, the one piece that holds every block.
    const nw_piece *pieces;
    // How many pieces there are.
    size_t piece_count;
    // With strides, the length in bytes of each block. The first is at the start of the piece.
    size_t block;
    // How the block is repeated, the innermost dimension first.
    const nw_stride *strides;
    // From 0 to 4.
    size_t stride_count;
} nw_layout;

// Memory that only the caller can find its way in. It is packed and unpacked in pieces, straight
// into and out of the transport's memory, during any call on the endpoint.
typedef struct {
    // The length of the message, or the capacity of a receive.
    size_t len;
    // Passed to `copy`.
    void *user;
    // For a send, fills `bytes` with the `len` bytes from position `at` of the message. For a
    // receive, stores them, and leaves `bytes` unchanged. Pieces come in order, but a send may go
    // back. It must not use the endpoint.
    void (*copy)(void *user, size_t at, void *bytes, size_t len);
} nw_packer;

// A loan, to be filled and sent; or a view of a message, to be read only.
typedef struct {
    // The bytes, aligned as by malloc.
    void *data;
    // How many there are.
    size_t len;
    // The handle. Zero is null.
    uint64_t id;
} nw_memory;

// What an operation that was started with a `user` pointer has to report.
typedef struct {
    // That pointer.
    void *user;
    // The outcome.
    nw_result result;
    // Whether the operation goes on: it is a subscription, or a receive from any source that is
    // reporting a peer's failure.
    bool pending;
    // The message, or the peer that the error is about.
    nw_status status;
    // A subscription's message, to be released. Otherwise null.
    nw_memory view;
} nw_completion;

// A handle to some of the job's ranks, numbered from zero, among which collectives run. Every handle
// to its endpoint may use it. All zeros is the null handle.
typedef struct {
    uint64_t endpoint;
    uint64_t id;
} nw_group;

// The last argument of a collective. If it is null, the call blocks. Otherwise the collective is only
// started, and its end is reported as that of `nw_start_send` is. It cannot be cancelled.
//
// Every member of a group starts the same collectives in the same order. Ranks are the group's. An input
// and an output must not overlap, and blocks lie end to end in rank order. Members that disagree get
// `NW_ERR_INVALID`. If one has failed or closed, those whose result depends on it get its error.
typedef struct {
    // If not null, `nw_poll` reports the end under this pointer.
    void *user;
    // If not null, it gets the request to wait for.
    nw_request *request;
} nw_start;

// How to combine items: `{.type = NW_DOUBLE, .op = NW_SUM}`, or a function of your own.
typedef struct {
    // `NW_INT32` or another type.
    uint32_t type;
    // `NW_SUM` or another operation.
    uint32_t op;
    // If not null, it takes their place. It sets `into[n]` to `left[n]` combined with `right[n]`, for
    // `count` items. `into` may be either operand, and the lower ranks' is the left. It should be
    // associative, may run on any thread that polls, and must not call nearwire.
    void (*combine)(void *argument, const void *left, const void *right, void *into, size_t count);
    // The size in bytes of an item of `combine`, which may need an alignment of up to 16.
    size_t item;
    // Passed to `combine`.
    void *argument;
} nw_reduction;

// A message of a sparse exchange.
typedef struct {
    // The member that it is for, or that it has come from.
    uint32_t rank;
    // Its bytes.
    const void *data;
    // How many there are.
    size_t len;
} nw_parcel;

// A runtime's functions. Any may be null, and only `progress` may use the endpoint.
typedef struct {
    // Passed to each function.
    void *user;
    // Does the runtime's other work. Every wait that lasts more than a microsecond or two calls it
    // between polls, and between sleeps, which then last at most 2 ms or a sixteenth of the wait.
    // It returns true to keep the wait from sleeping. It may make any call but `nw_close`,
    // `nw_set_hooks` and `nw_allow_threads`.
    bool (*progress)(void *user);
    // Writes a C string that names a peer, tag and context in a stall report, or else nothing.
    // For a collective in a group from `nw_make_group`, the tag has all its bits set.
    void (*describe)(void *user, const nw_match *envelope, char *text, size_t capacity);
    // Says whether a receive from any source, which was started with the pointer `operation`,
    // ends with the failure of `rank`. If not, it reports that and goes on.
    bool (*ends)(void *user, void *operation, uint32_t rank);
} nw_hooks;

// How many messages an endpoint has moved, and what it holds.
typedef struct {
    // Sent over shared memory.
    uint64_t shm_sent;
    // Arrived over shared memory.
    uint64_t shm_received;
    // Sent over the fabric.
    uint64_t fabric_sent;
    // Arrived over the fabric.
    uint64_t fabric_received;
    // Sent by this rank to itself.
    uint64_t own;
    // Operations that have not finished.
    uint64_t pending;
    // Messages that no receive has matched.
    uint64_t unexpected;
} nw_counters;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Explains this thread's latest error. The text is never null, and lasts until its next error.
const char *nw_error_message(void);

// Joins the job that started this process: that of `nearwire run`, `mpirun` or `srun`, or with no
// launcher a job of one rank. All ranks must call this.
//
// `settings` is null, or a null-terminated list such as `{"NEARWIRE_STATS=1", NULL}`, which
// overrides the environment.
nw_result nw_open(const char *const *settings, nw_endpoint *endpoint);

// As `nw_open`, for ranks that meet through the caller's allgather. They succeed or fail together.
nw_result nw_open_with_allgather(const char *const *settings,
                                 const nw_allgather *allgather,
                                 nw_endpoint *endpoint);

// As `nw_open`, for ranks that meet through the caller's store. They succeed or fail together.
nw_result nw_open_with_store(const char *const *settings,
                             const nw_store *store,
                             nw_endpoint *endpoint);

// Makes another handle to the same endpoint, for another thread. From then on, calls take a lock.
// A request may be waited for through any of the handles.
nw_result nw_share(nw_endpoint endpoint, nw_endpoint *other);

// Returns once every send that was started before it has finished. Each still reports its own end.
nw_result nw_flush(nw_endpoint endpoint);

// Closes a handle, even if it returns an error. With the last handle the rank leaves the job:
// unfinished receives are given up, unfinished sends are delivered, and all buffers are then free.
//
// This is no barrier: a receiver only has to poll, and have room in its budget.
// `NW_ERR_UNDELIVERED` is for the sends that have failed and have not reported that.
nw_result nw_close(nw_endpoint endpoint);

// Sends `len` bytes, and returns once they may be changed and need nothing more of this rank.
// A long message waits for its receive, and with `NW_SYNCHRONOUS` in `flags` so does any.
nw_result nw_send(nw_endpoint endpoint,
                  nw_address to,
                  const void *data,
                  size_t len,
                  uint32_t flags);

// Receives the oldest message that matches into the start of `buffer`. Here as everywhere,
// `status` may be null. A receive from any source reports each peer's failure once.
nw_result nw_recv(nw_endpoint endpoint,
                  const nw_match *from,
                  void *buffer,
                  size_t capacity,
                  nw_status *status);

// Sends and receives at once, so that ranks in a ring cannot block each other.
//
// If the send fails, that is the error, and the receive is cancelled unless it has matched. The
// status is always the receive's, and after a cancel its source is `NW_ANY_SOURCE`.
nw_result nw_send_recv(nw_endpoint endpoint,
                       nw_address to,
                       const void *data,
                       size_t len,
                       const nw_match *from,
                       void *buffer,
                       size_t capacity,
                       nw_status *status);

// Sends a short message if that can be done here and now. Otherwise it does nothing, and returns
// `NW_AGAIN`. Repeating it need not help, so go on with `nw_send` or `nw_start_send`.
nw_result nw_try_send(nw_endpoint endpoint, nw_address to, const void *data, size_t len);

// Polls, and receives the oldest message that matches if all of it is here and fits. With
// `linger`, it polls for a microsecond or two. Otherwise it is like `nw_try_send`.
nw_result nw_try_recv(nw_endpoint endpoint,
                      const nw_match *from,
                      void *buffer,
                      size_t capacity,
                      bool linger,
                      nw_status *status);

// Starts a send. `data` must not change until it has finished.
//
// With a `user` that is not null, `nw_poll` reports the end under that pointer, and `request` may
// be null. Otherwise wait for `request`. An operation that could not be started reports nothing.
nw_result nw_start_send(nw_endpoint endpoint,
                        nw_address to,
                        const void *data,
                        size_t len,
                        uint32_t flags,
                        void *user,
                        nw_request *request);

// Starts a receive. `buffer` is nearwire's until it has finished. The rest is as for a send.
nw_result nw_start_recv(nw_endpoint endpoint,
                        const nw_match *from,
                        void *buffer,
                        size_t capacity,
                        void *user,
                        nw_request *request);

// Cancels a receive that nothing has matched, or a send of which nothing has left, and says
// whether it could. Either way the operation still reports its end, as `NW_ERR_CANCELLED` if so.
nw_result nw_cancel(nw_endpoint endpoint, nw_request request, bool *cancelled);

// Gives up a receive that has not reported its end, even if it has matched, and makes `request`
// null. It reports nothing more and takes no message: one that it had goes back to its place in the
// queue, or to a later receive that has not reported its end either. The buffer is free, and may
// hold some of that message. A synchronous send that it had matched still completes.
//
// This is `NW_ERR_INVALID`, and does nothing, for any other operation, for a receive that is
// truncated, and for one that has begun to unpack its message through a packer. A later receive
// that is like that keeps its own message.
nw_result nw_put_back(nw_endpoint endpoint, nw_request *request);

// Cancels every unmatched receive that accepts nothing outside `from`, and counts them.
nw_result nw_cancel_receives(nw_endpoint endpoint, const nw_match *from, size_t *count);

// Waits for an operation, returns its outcome, and makes `request` null.
//
// A request that is not null afterwards is still pending: after `NW_AGAIN`, after
// `NW_ERR_DEADLOCK`, and when a receive from any source reports a peer's failure.
nw_result nw_wait(nw_endpoint endpoint, nw_request *request, uint64_t timeout, nw_status *status);

// As `nw_wait`, for whichever request is first to have an outcome, and gives its `index`. Null
// requests are skipped, but not all may be null.
nw_result nw_wait_any(nw_endpoint endpoint,
                      nw_request *requests,
                      size_t count,
                      uint64_t timeout,
                      size_t *index,
                      nw_status *status);

// As `nw_wait` with no timeout, for each request that is not null. It stops at the first error,
// and may then be repeated. `statuses` is null, or has room for `count`.
nw_result nw_wait_all(nw_endpoint endpoint,
                      nw_request *requests,
                      size_t count,
                      nw_status *statuses);

// As `nw_start_send`, from the memory that `layout` describes. The description is copied.
nw_result nw_start_send_layout(nw_endpoint endpoint,
                               nw_address to,
                               const nw_layout *layout,
                               uint32_t flags,
                               void *user,
                               nw_request *request);

// As `nw_start_recv`, into the memory that `layout` describes. The description is copied.
nw_result nw_start_recv_layout(nw_endpoint endpoint,
                               const nw_match *from,
                               const nw_layout *layout,
                               void *user,
                               nw_request *request);

// As `nw_start_send`, from a packer, which is copied.
nw_result nw_start_send_packer(nw_endpoint endpoint,
                               nw_address to,
                               const nw_packer *packer,
                               uint32_t flags,
                               void *user,
                               nw_request *request);

// As `nw_start_recv`, into a packer, which is copied.
nw_result nw_start_recv_packer(nw_endpoint endpoint,
                               const nw_match *from,
                               const nw_packer *packer,
                               void *user,
                               nw_request *request);

// Takes `len` bytes of shared memory, which a local peer can read in place. If the pool is full
// this waits, or without `wait` returns `NW_ERR_POOL_EXHAUSTED`.
nw_result nw_loan(nw_endpoint endpoint, size_t len, bool wait, nw_memory *loan);

// Sends all of a loan and gives it up, even if the send fails.
nw_result nw_send_loan(nw_endpoint endpoint, nw_address to, nw_memory loan);

// Receives a message of any length as a view: in place if it is a local peer's loan, and
// otherwise as a copy.
nw_result nw_recv_view(nw_endpoint endpoint,
                       const nw_match *from,
                       nw_memory *view,
                       nw_status *status);

// Gives back a view, or a loan that was not sent. Both may outlive their endpoint.
nw_result nw_release(nw_memory memory);

// Does a bounded amount of work on every transport, without waiting. Then it writes up to
// `capacity` completions and their `count`; with no capacity, both pointers may be null.
//
// A completion with an error is the last of its batch, so `nw_error_message` explains it.
nw_result nw_poll(nw_endpoint endpoint, nw_completion *completions, size_t capacity, size_t *count);

// As `nw_poll`, but first waits until there is a completion, or until `is_over(user)`. That may be
// null, and must not use the endpoint. The count may be zero, as when a hook or another thread has
// taken the completions.
//
// `awaited` is null, or the request that the caller needs next, which may have ended. Its peer is
// polled first, and its end always ends the wait.
nw_result nw_await(nw_endpoint endpoint,
                   const nw_request *awaited,
                   bool (*is_over)(void *user),
                   void *user,
                   nw_completion *completions,
                   size_t capacity,
                   size_t *count);

// Starts a persistent receive. `nw_poll` gives each message that it matches as a view, in order
// for each source, and any errors. Once it is cancelled or its one source has gone, there is a
// last completion, `NW_ERR_CANCELLED`. `request` may be null, and serves only to cancel.
nw_result nw_subscribe(nw_endpoint endpoint, const nw_match *from, void *user, nw_request *request);

// Gives the descriptor for an event loop to sleep on, between `nw_arm` and `nw_disarm`. It covers
// every transport, and is open until the endpoint closes. Watch it for reading, by level or by
// edge, and never read or close it.
nw_result nw_descriptor(nw_endpoint endpoint, int *descriptor);

// Has the descriptor become readable when there is work, or when any other call is made, and gives
// the longest sleep on it in nanoseconds. Returns `NW_AGAIN` if there is work already, or this call
// has done some: poll, and try again.
nw_result nw_arm(nw_endpoint endpoint, uint64_t *timeout);

// Ends the sleep that `nw_arm` allowed. It does not poll.
nw_result nw_disarm(nw_endpoint endpoint);

// Waits for a message that a receive would match, and gives its source, tag and full length.
nw_result nw_probe(nw_endpoint endpoint, const nw_match *from, uint64_t timeout, nw_status *status);

// As `nw_probe`, and sets the message aside. From then on only a receive with the match written
// to `claimed`, which is not `from`, sees it. It stays queued until there is one.
nw_result nw_claim(nw_endpoint endpoint,
                   const nw_match *from,
                   uint64_t timeout,
                   nw_match *claimed,
                   nw_status *status);

// As `nw_probe` with no timeout, and copies as much of the message's start as fits in `buffer`.
nw_result nw_peek(nw_endpoint endpoint,
                  const nw_match *from,
                  void *buffer,
                  size_t capacity,
                  nw_status *status);

// Gives the group of all ranks. Like every group, it lasts until `nw_free_group` or the last close.
nw_result nw_world(nw_endpoint endpoint, nw_group *group);

// Gives the group of the ranks that share memory with this one, in the job's order.
nw_result nw_node(nw_endpoint endpoint, nw_group *group);

// Gives a group of the same ranks, whose collectives are apart from those of `of`. It is a collective.
nw_result nw_duplicate(nw_endpoint endpoint,
                       nw_group of,
                       nw_group *group);

// Gives the members of `of` with the same `colour`, in the order of their keys. It is a collective.
nw_result nw_split(nw_endpoint endpoint,
                   nw_group of,
                   uint64_t colour,
                   uint64_t key,
                   nw_group *group);

// Gives the members of `of` that have neither failed nor closed. Every survivor must call it, and all
// get the same group. A rank that dies meanwhile may still be in that.
nw_result nw_shrink(nw_endpoint endpoint,
                    nw_group of,
                    nw_group *group);

// Ends the collectives of `group` and of the groups made from it, on every member, until `nw_shrink` of
// `group` returns. For the world's group that includes the sends and receives of context 0. They get the
// error of a member that has failed or closed, or else `NW_ERR_REVOKED`. It is no collective, and does not wait.
nw_result nw_revoke(nw_endpoint endpoint,
                    nw_group group);

// For a runtime that has groups of its own: gives the group of the job's `count` `ranks`, in that
// order, with no communication. Each member makes it in its own time, with the same arguments.
// `context` and the low 22 bits of `generation` name it, and a rank must not use a name twice.
nw_result nw_make_group(nw_endpoint endpoint,
                        uint32_t context,
                        uint32_t generation,
                        const uint32_t *ranks,
                        size_t count,
                        nw_group *group);

// Gives this process's rank in `group`, and the group's size. Either pointer may be null.
nw_result nw_group_place(nw_endpoint endpoint, nw_group group, uint32_t *rank, uint32_t *size);

// Gives the job's ranks of up to `capacity` members, in the group's order. Sends and receives use those.
nw_result nw_group_members(nw_endpoint endpoint,
                           nw_group group,
                           uint32_t *ranks,
                           size_t capacity);

// Makes the handle stale. No call may be using it, but collectives that were started go on.
nw_result nw_free_group(nw_endpoint endpoint, nw_group group);

// Ends once every member has begun it.
nw_result nw_barrier(nw_endpoint endpoint, nw_group group, const nw_start *start);

// Copies `len` bytes from `root` to every other member.
nw_result nw_broadcast(nw_endpoint endpoint,
                       nw_group group,
                       uint32_t root,
                       void *data,
                       size_t len,
                       const nw_start *start);

// Combines the members' `count` items, item by item, into the `output` of `root`. The others' may be null.
nw_result nw_reduce(nw_endpoint endpoint,
                    nw_group group,
                    uint32_t root,
                    const void *input,
                    void *output,
                    size_t count,
                    const nw_reduction *reduction,
                    const nw_start *start);

// As `nw_reduce`, and every member gets the same bits. Here `input` may be `output`.
nw_result nw_allreduce(nw_endpoint endpoint,
                       nw_group group,
                       const void *input,
                       void *output,
                       size_t count,
                       const nw_reduction *reduction,
                       const nw_start *start);

// Combines inputs of `count` items for each member, and gives each member its own `count`.
nw_result nw_reduce_scatter(nw_endpoint endpoint,
                            nw_group group,
                            const void *input,
                            void *output,
                            size_t count,
                            const nw_reduction *reduction,
                            const nw_start *start);

// Combines the inputs of the members up to this one.
nw_result nw_scan(nw_endpoint endpoint,
                  nw_group group,
                  const void *input,
                  void *output,
                  size_t count,
                  const nw_reduction *reduction,
                  const nw_start *start);

// Combines the inputs of the members before this one. The first one's `output` is left as it is.
nw_result nw_exclusive_scan(nw_endpoint endpoint,
                            nw_group group,
                            const void *input,
                            void *output,
                            size_t count,
                            const nw_reduction *reduction,
                            const nw_start *start);

// Puts `len` bytes from each member in the `output` of `root`. The others' may be null.
nw_result nw_gather(nw_endpoint endpoint,
                    nw_group group,
                    uint32_t root,
                    const void *input,
                    void *output,
                    size_t len,
                    const nw_start *start);

// Gives each member its `len` bytes of the `input` of `root`. The others' may be null.
nw_result nw_scatter(nw_endpoint endpoint,
                     nw_group group,
                     uint32_t root,
                     const void *input,
                     void *output,
                     size_t len,
                     const nw_start *start);

// Puts `len` bytes from each member in every member's `output`.
nw_result nw_allgather_into(nw_endpoint endpoint,
                            nw_group group,
                            const void *input,
                            void *output,
                            size_t len,
                            const nw_start *start);

// Sends each member its `len` bytes of `input`, and puts those from each in `output`.
nw_result nw_alltoall(nw_endpoint endpoint,
                      nw_group group,
                      const void *input,
                      void *output,
                      size_t len,
                      const nw_start *start);

// As `nw_gather`, with `lens[n]` bytes from member `n`. Only `root` needs `lens`.
nw_result nw_gatherv(nw_endpoint endpoint,
                     nw_group group,
                     uint32_t root,
                     const void *input,
                     size_t len,
                     void *output,
                     const size_t *lens,
                     const nw_start *start);

// As `nw_scatter`, with `lens[n]` bytes for member `n`. Only `root` needs `lens`.
nw_result nw_scatterv(nw_endpoint endpoint,
                      nw_group group,
                      uint32_t root,
                      const void *input,
                      const size_t *lens,
                      void *output,
                      size_t len,
                      const nw_start *start);

// As `nw_allgather_into`, with `lens[n]` bytes from member `n`.
nw_result nw_allgatherv(nw_endpoint endpoint,
                        nw_group group,
                        const void *input,
                        size_t len,
                        void *output,
                        const size_t *lens,
                        const nw_start *start);

// As `nw_alltoall`, with `send_lens[n]` bytes for member `n`, and `recv_lens[n]` from it.
nw_result nw_alltoallv(nw_endpoint endpoint,
                       nw_group group,
                       const void *input,
                       const size_t *send_lens,
                       void *output,
                       const size_t *recv_lens,
                       const nw_start *start);

// A collective that sends `count` parcels, and receives those that any member has for this one.
//
// It gives an `inbox` whenever it could begin, and otherwise null. Once it has ended, well or not,
// read that with `nw_inbox_parcel`, and free it with `nw_free_inbox`.
nw_result nw_sparse_exchange(nw_endpoint endpoint,
                             nw_group group,
                             const nw_parcel *parcels,
                             size_t count,
                             nw_inbox **inbox,
                             const nw_start *start);

// Gives parcel number `nth`, or returns false if there are no more. They are in the order of their
// senders, and then as each gave them. The bytes last as long as the inbox.
bool nw_inbox_parcel(const nw_inbox *inbox, size_t nth, nw_parcel *parcel);

// Frees an inbox whose exchange has ended. It does nothing with null.
void nw_free_inbox(nw_inbox *inbox);

// Gives this handle its hooks, once, before any `nw_allow_threads`. They are copied.
nw_result nw_set_hooks(nw_endpoint endpoint, const nw_hooks *hooks);

// From now on calls take a lock, and any number of threads may use this one handle at once, for
// anything but `nw_close`. Hooks and packers may then be called on any of them.
nw_result nw_allow_threads(nw_endpoint endpoint);

// Says that no receive is pending in `context`, and none will be until `nw_reopen_context`. Its
// messages are dropped, and a send that is waiting for its receive gets `NW_ERR_WITHDRAWN`. So are
// those that come later, at least until 512 more contexts have been closed.
nw_result nw_close_context(nw_endpoint endpoint, uint32_t context);

// Keeps the messages that come for `context` from now on. It need not have been closed.
nw_result nw_reopen_context(nw_endpoint endpoint, uint32_t context);

// Ends a send or receive now, whatever its peer does, and frees its buffer. Unless it had finished
// already, it reports `NW_ERR_CANCELLED`. A peer that has matched it, or does later, gets
// `NW_ERR_WITHDRAWN` unless it has the whole message. A collective is refused.
nw_result nw_withdraw(nw_endpoint endpoint, nw_request request);

// As a blocking `nw_broadcast`, but only `root` knows the length, which is its `capacity`. Every member
// makes this call. The rest of a longer buffer is left alone. A shorter one is filled, and that member
// alone gets `NW_ERR_TRUNCATED`. Either way `len`, unless it is null, gets the root's length.
nw_result nw_broadcast_up_to(nw_endpoint endpoint,
                             nw_group group,
                             uint32_t root,
                             void *data,
                             size_t capacity,
                             size_t *len);

// Gives this process's rank, and how many ranks the job has.
nw_result nw_place(nw_endpoint endpoint, uint32_t *rank, uint32_t *size);

// Reads the counters.
nw_result nw_count(nw_endpoint endpoint, nw_counters *counters);

// Counts the peers known to have failed, and writes up to `capacity` of them, in the order
// noticed. Remote peers are watched only while something waits for them or this is being asked.
nw_result nw_failures(nw_endpoint endpoint, uint32_t *ranks, size_t capacity, size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NEARWIRE_H */
