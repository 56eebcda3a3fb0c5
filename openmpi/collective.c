// The collectives, blocking or only started. Each is nearwire's call of the same kind, which takes
// plain bytes that do not overlap. A buffer that is anything else passes through a copy.
//
// Open MPI skips a call whose count is zero, while another rank may pass a type of size zero. So
// no call of zero bytes is made, or the ranks would count their calls differently.
#include "coll.h"

static const buffer_t NOTHING;

// The last arguments of a call. Only one that is started has a `handle`.
typedef struct {
    ompi_communicator_t *comm;
    ompi_request_t **handle;
    coll_t *coll;
} caller_t;

// What is special about a call.
enum {
    // Its input may be its output.
    WORKS_IN_PLACE = 1,
    // This rank has no use for its output, and need not have room for it.
    DISCARDS = 2,
    // This rank's blocks to send and to receive differ in length.
    MISMATCHED = 4,
};

INLINE nw_group group_of(caller_t by) {
    bool is_started = by.handle;
    __auto_type it = &by.coll->groups[is_started];
    if (OPAL_UNLIKELY(!it->is_made)) {
        // A later try would number its calls from zero, and pair them with the peers' earlier ones.
        it->is_made = true;
        nw_result result = make_group(by.comm, is_started, &it->group);
        if (result != NW_OK) mpi_error(result), it->group = (nw_group){0};
    }
    return it->group;
}

static void make_copies(call_t *call, buffer_t from, bool copies_input, buffer_t into, int traits) {
    bool copies_output = into.type || traits & DISCARDS;
    if (copies_input) call->input = call->copies[0] = malloc(from.len);
    if (copies_output) call->output = call->copies[1] = malloc(into.len);
    if (into.type && !(traits & DISCARDS)) call->into = into;
    if ((copies_input && !call->input) || (copies_output && !call->output))
        call->error = MPI_ERR_NO_MEM;
    if (traits & MISMATCHED) call->error = MPI_ERR_TRUNCATE;
    if (call->error) call->input = call->output = NULL;
    else if (copies_input) pack_whole(&from, call->input);
}

// Fills in `call`, and gives nearwire's last argument. Without memory for a request, the call is
// made as a blocking one with no buffers, and fails.
INLINE const nw_start *begin(call_t *call, caller_t by, buffer_t from, buffer_t into, int traits) {
    *call = (call_t){.group = group_of(by), .input = from.base, .output = into.base};
    uintptr_t input = (uintptr_t)from.base, output = (uintptr_t)into.base;
    bool overlaps = input < output + into.len && output < input + from.len &&
                    !(traits & WORKS_IN_PLACE && input == output);
    bool copies_input = from.type || (overlaps && !into.type && !(traits & DISCARDS));
    if (OPAL_UNLIKELY(copies_input || into.type || traits & (DISCARDS | MISMATCHED)))
        make_copies(call, from, copies_input, into, traits);
    if (!by.handle) return NULL;
    started_t *started = new_started(by.comm, by.coll);
    *by.handle = (ompi_request_t *)started;
    if (started) return started->call = *call, &started->start;
    call->error = MPI_ERR_NO_MEM;
    call->input = call->output = NULL;
    return NULL;
}

// A started call that nearwire has refused gives its error when it is waited for.
INLINE int end(call_t *call, caller_t by, nw_result result) {
    if (by.handle && *by.handle) {
        if (OPAL_UNLIKELY(result != NW_OK)) conclude_started((started_t *)*by.handle, result);
        return MPI_SUCCESS;
    }
    int error = conclude_call(call, result);
    count_call(BLOCKING_PERIOD);
    return error;
}

// For a call of zero bytes.
INLINE int skip(caller_t by) {
    if (by.handle) *by.handle = &ompi_request_empty;
    return MPI_SUCCESS;
}

// A buffer with `count` items for each rank.
INLINE buffer_t all_blocks(const void *base, int count, ompi_datatype_t *type,
                           ompi_communicator_t *comm) {
    return buffer_of(base, (size_t)count * ompi_comm_size(comm), type);
}

// This rank's block of such a buffer, which is what MPI_IN_PLACE stands for.
INLINE buffer_t own_block(const void *base, int count, ompi_datatype_t *type,
                          ompi_communicator_t *comm) {
    ptrdiff_t extent = type->super.ub - type->super.lb;
    return buffer_of((const char *)base + extent * count * ompi_comm_rank(comm), count, type);
}

INLINE int mismatch(size_t len, size_t other) { return len == other ? 0 : MISMATCHED; }

#define UNWRAP(...) __VA_ARGS__

// Defines the blocking and the started form of a call that `name` makes.
#define BOTH_FORMS(name, parameters, arguments)                                                   \
    int coll_##name(UNWRAP parameters, ompi_communicator_t *comm,                                 \
                    mca_coll_base_module_t *module) {                                             \
        return name(UNWRAP arguments, (caller_t){comm, NULL, (coll_t *)module});                  \
    }                                                                                             \
    int coll_i##name(UNWRAP parameters, ompi_communicator_t *comm, ompi_request_t **handle,       \
                     mca_coll_base_module_t *module) {                                            \
        return name(UNWRAP arguments, (caller_t){comm, handle, (coll_t *)module});                \
    }

// Has the component below make a blocking call with these arguments, and returns its result.
#define HAND_DOWN_BLOCKING(name, ...)                                                      \
    do {                                                                                   \
        mca_coll_base_comm_coll_t *table = by.comm->c_coll;                                \
        exchange_with_below(by.coll, by.comm);                                             \
        int error = table->coll_##name(__VA_ARGS__, by.comm, table->coll_##name##_module); \
        exchange_with_below(by.coll, by.comm);                                             \
        return error;                                                                      \
    } while (0)

#define HAND_DOWN_STARTED(name, ...) \
    return by.coll->below.i##name(__VA_ARGS__, by.comm, by.handle, by.coll->below.i##name##_module)

INLINE int barrier(caller_t by) {
    call_t call;
    const nw_start *start = begin(&call, by, NOTHING, NOTHING, 0);
    return end(&call, by, nw_barrier(endpoint, call.group, start));
}

int coll_barrier(ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    return barrier((caller_t){comm, NULL, (coll_t *)module});
}

int coll_ibarrier(ompi_communicator_t *comm, ompi_request_t **handle,
                  mca_coll_base_module_t *module) {
    return barrier((caller_t){comm, handle, (coll_t *)module});
}

// MPI has every rank give the same length, but programs rely on a longer buffer being accepted.
// nearwire does that only in a blocking call, so MPI_Ibcast stays Open MPI's.
int coll_bcast(void *base, int count, ompi_datatype_t *type, int root, ompi_communicator_t *comm,
               mca_coll_base_module_t *module) {
    buffer_t data = buffer_of(base, count, type);
    if (data.len == 0) return MPI_SUCCESS;
    bool is_root = ompi_comm_rank(comm) == root;
    caller_t by = {comm, NULL, (coll_t *)module};
    call_t call;
    begin(&call, by, is_root ? data : NOTHING, is_root ? NOTHING : data, 0);
    char *bytes = is_root ? call.input : call.output;
    size_t sent = 0;
    nw_result result = nw_broadcast_up_to(endpoint, call.group, root, bytes, data.len, &sent);
    if (sent < call.into.len) call.into.len = sent;
    int error = end(&call, by, result == NW_ERR_TRUNCATED ? NW_OK : result);
    return result == NW_ERR_TRUNCATED ? MPI_ERR_TRUNCATE : error;
}

// What the calls that move blocks have in common.
#define BLOCKS_PARAMETERS \
    const void *input, int sent, ompi_datatype_t *sent_type, void *output, int got, \
        ompi_datatype_t *got_type
#define BLOCKS input, sent, sent_type, output, got, got_type

// As a root: every rank.
enum { ALL = -1 };

INLINE int gather(BLOCKS_PARAMETERS, int root, caller_t by) {
    buffer_t from = input == MPI_IN_PLACE ? own_block(output, got, got_type, by.comm)
                                          : buffer_of(input, sent, sent_type);
    if (from.len == 0) return skip(by);
    bool has_output = root == ALL || root == ompi_comm_rank(by.comm);
    buffer_t into = has_output ? all_blocks(output, got, got_type, by.comm) : NOTHING;
    int traits = has_output ? mismatch(from.len, got * got_type->super.size) : 0;
    call_t call;
    const nw_start *start = begin(&call, by, from, into, traits);
    nw_result result =
        root == ALL
            ? nw_allgather_into(endpoint, call.group, call.input, call.output, from.len, start)
            : nw_gather(endpoint, call.group, root, call.input, call.output, from.len, start);
    return end(&call, by, result);
}

BOTH_FORMS(gather, (BLOCKS_PARAMETERS, int root), (BLOCKS, root))

INLINE int allgather(BLOCKS_PARAMETERS, caller_t by) { return gather(BLOCKS, ALL, by); }

BOTH_FORMS(allgather, (BLOCKS_PARAMETERS), (BLOCKS))

INLINE int scatter(BLOCKS_PARAMETERS, int root, caller_t by) {
    bool is_root = ompi_comm_rank(by.comm) == root, is_in_place = output == MPI_IN_PLACE;
    buffer_t from = is_root ? all_blocks(input, sent, sent_type, by.comm) : NOTHING;
    buffer_t into =
        is_in_place ? own_block(input, sent, sent_type, by.comm) : buffer_of(output, got, got_type);
    if (into.len == 0) return skip(by);
    int traits = is_root ? mismatch(into.len, sent * sent_type->super.size) : 0;
    call_t call;
    const nw_start *start = begin(&call, by, from, into, traits | (is_in_place ? DISCARDS : 0));
    return end(&call, by,
               nw_scatter(endpoint, call.group, root, call.input, call.output, into.len, start));
}

BOTH_FORMS(scatter, (BLOCKS_PARAMETERS, int root), (BLOCKS, root))

INLINE int alltoall(BLOCKS_PARAMETERS, caller_t by) {
    size_t len = got * got_type->super.size;
    if (len == 0) return skip(by);
    buffer_t into = all_blocks(output, got, got_type, by.comm);
    // Up to this length, a copy takes no more memory than the pieces might.
    if (input == MPI_IN_PLACE && into.len > IN_PLACE_PIECE) {
        if (by.handle) HAND_DOWN_STARTED(alltoall, BLOCKS);
        return alltoall_in_place(output, got, got_type, by.comm, group_of(by));
    }
    buffer_t from = input == MPI_IN_PLACE ? into : all_blocks(input, sent, sent_type, by.comm);
    call_t call;
    const nw_start *start = begin(&call, by, from, into, mismatch(from.len, into.len));
    return end(&call, by, nw_alltoall(endpoint, call.group, call.input, call.output, len, start));
}

BOTH_FORMS(alltoall, (BLOCKS_PARAMETERS), (BLOCKS))

int coll_alltoallv(const void *input, const int *sent, const int *sent_places,
                   ompi_datatype_t *sent_type, void *output, const int *got, const int *got_places,
                   ompi_datatype_t *got_type, ompi_communicator_t *comm,
                   mca_coll_base_module_t *module) {
    if (input == MPI_IN_PLACE) return alltoallv_in_place(output, got, got_places, got_type, comm);
    caller_t by = {comm, NULL, (coll_t *)module};
    HAND_DOWN_BLOCKING(alltoallv, input, sent, sent_places, sent_type, output, got, got_places,
                       got_type);
}

// nearwire's name for a type that is one plain number, or else zero.
INLINE uint32_t number_of(const opal_datatype_t *type) {
    static const uint8_t numbers[32] = {
        [OPAL_DATATYPE_INT1] = NW_INT8,    [OPAL_DATATYPE_UINT1] = NW_UINT8,
        [OPAL_DATATYPE_INT2] = NW_INT16,   [OPAL_DATATYPE_UINT2] = NW_UINT16,
        [OPAL_DATATYPE_INT4] = NW_INT32,   [OPAL_DATATYPE_UINT4] = NW_UINT32,
        [OPAL_DATATYPE_INT8] = NW_INT64,   [OPAL_DATATYPE_UINT8] = NW_UINT64,
        [OPAL_DATATYPE_FLOAT4] = NW_FLOAT, [OPAL_DATATYPE_FLOAT8] = NW_DOUBLE,
#ifdef OPAL_DATATYPE_LONG
        [OPAL_DATATYPE_LONG] = sizeof(long) == 8 ? NW_INT64 : NW_INT32,
        [OPAL_DATATYPE_UNSIGNED_LONG] = sizeof(long) == 8 ? NW_UINT64 : NW_UINT32,
#endif
    };
    if (!type->bdt_used) return 0;
    int basic = __builtin_ctz(type->bdt_used);
    // A complex number may be described as two real ones.
    return opal_datatype_basicDatatypes[basic]->size == type->size ? numbers[basic] : 0;
}

// nearwire's name for an operation, or else zero.
INLINE uint32_t operation_of(MPI_Op op) {
    return op == MPI_SUM    ? NW_SUM
           : op == MPI_MAX  ? NW_MAX
           : op == MPI_MIN  ? NW_MIN
           : op == MPI_PROD ? NW_PRODUCT
           : op == MPI_BAND ? NW_AND
           : op == MPI_BOR  ? NW_OR
           : op == MPI_BXOR ? NW_XOR
                            : 0;
}

// Whether nearwire has this reduction. With a predefined operation, MPI has every rank pass the
// same operation and type, so all get the same answer.
INLINE bool find_reduction(MPI_Op op, ompi_datatype_t *type, nw_reduction *found) {
    *found = (nw_reduction){.type = number_of(&type->super), .op = operation_of(op)};
    // Open MPI describes this signed type as unsigned.
    if (type == MPI_OFFSET) found->type = sizeof(MPI_Offset) == 8 ? NW_INT64 : NW_INT32;
    return found->type && found->op;
}

#define ITEMS_PARAMETERS const void *input, void *output, int count, ompi_datatype_t *type, MPI_Op op
#define ITEMS input, output, count, type, op

// Returns from a reduction that nearwire does not make. Otherwise declares its `reduction`.
#define FIND_REDUCTION(name, ...)                            \
    nw_reduction reduction;                                  \
    if (!find_reduction(op, type, &reduction)) {             \
        if (by.handle) HAND_DOWN_STARTED(name, __VA_ARGS__); \
        HAND_DOWN_BLOCKING(name, __VA_ARGS__);               \
    }                                                        \
    if (count == 0) return skip(by);                         \
    if (input == MPI_IN_PLACE) input = output

INLINE int reduce(ITEMS_PARAMETERS, int root, caller_t by) {
    FIND_REDUCTION(reduce, ITEMS, root);
    buffer_t into = ompi_comm_rank(by.comm) == root ? buffer_of(output, count, type) : NOTHING;
    call_t call;
    const nw_start *start = begin(&call, by, buffer_of(input, count, type), into, 0);
    nw_result result =
        nw_reduce(endpoint, call.group, root, call.input, call.output, count, &reduction, start);
    return end(&call, by, result);
}

BOTH_FORMS(reduce, (ITEMS_PARAMETERS, int root), (ITEMS, root))

// The reductions in which every rank has `count` items of output.
INLINE int reduce_for_each(__typeof__(nw_allreduce) make, buffer_t from, buffer_t into, int count,
                           const nw_reduction *reduction, int traits, caller_t by) {
    call_t call;
    const nw_start *start = begin(&call, by, from, into, traits);
    return end(&call, by,
               make(endpoint, call.group, call.input, call.output, count, reduction, start));
}

INLINE int allreduce(ITEMS_PARAMETERS, caller_t by) {
    FIND_REDUCTION(allreduce, ITEMS);
    // As it makes a communicator, Open MPI 4.1 repeats a call whose request has failed, for ever. It
    // stops at one that cannot be started. With no buffers that counts, and the others are told.
    if (by.handle && OPAL_UNLIKELY(peek(&by.coll->losses) > 0)) {
        nw_allreduce(endpoint, group_of(by), NULL, NULL, count, &reduction, NULL);
        return MPI_ERR_OTHER;
    }
    return reduce_for_each(nw_allreduce, buffer_of(input, count, type),
                           buffer_of(output, count, type), count, &reduction, WORKS_IN_PLACE, by);
}

INLINE int reduce_scatter_block(ITEMS_PARAMETERS, caller_t by) {
    FIND_REDUCTION(reduce_scatter_block, ITEMS);
    return reduce_for_each(nw_reduce_scatter, all_blocks(input, count, type, by.comm),
                           buffer_of(output, count, type), count, &reduction, 0, by);
}

INLINE int scan(ITEMS_PARAMETERS, caller_t by) {
    FIND_REDUCTION(scan, ITEMS);
    return reduce_for_each(nw_scan, buffer_of(input, count, type), buffer_of(output, count, type),
                           count, &reduction, 0, by);
}

INLINE int exscan(ITEMS_PARAMETERS, caller_t by) {
    FIND_REDUCTION(exscan, ITEMS);
    return reduce_for_each(nw_exclusive_scan, buffer_of(input, count, type),
                           buffer_of(output, count, type), count, &reduction,
                           ompi_comm_rank(by.comm) == 0 ? DISCARDS : 0, by);
}

BOTH_FORMS(allreduce, (ITEMS_PARAMETERS), (ITEMS))
BOTH_FORMS(reduce_scatter_block, (ITEMS_PARAMETERS), (ITEMS))
BOTH_FORMS(scan, (ITEMS_PARAMETERS), (ITEMS))
BOTH_FORMS(exscan, (ITEMS_PARAMETERS), (ITEMS))
