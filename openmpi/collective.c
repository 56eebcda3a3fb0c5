// Blocking collectives. Each is nearwire's call of the same kind, which takes plain bytes that do
// not overlap. A buffer that is anything else passes through a copy.
//
// Open MPI skips a call whose count is zero, while another rank may pass a type of size zero. So
// no call of zero bytes is made, or the ranks would count their calls differently.
#include "coll.h"

static const buffer_t NOTHING;

// A call's arguments, as nearwire takes them.
typedef struct {
    nw_group group;
    char *input, *output;
    char *copies[2];
    // Where the output's copy belongs, if it has one that is wanted.
    buffer_t into;
    // If this is set, the buffers are null. nearwire refuses those, and tells the other ranks.
    int error;
} call_t;

// What is special about a call.
enum {
    // Its input may be its output.
    WORKS_IN_PLACE = 1,
    // This rank has no use for its output, and need not have room for it.
    DISCARDS = 2,
    // This rank's blocks to send and to receive differ in length.
    MISMATCHED = 4,
};

INLINE nw_group group_of(mca_coll_base_module_t *module, ompi_communicator_t *comm) {
    coll_t *coll = (coll_t *)module;
    if (OPAL_UNLIKELY(!coll->has_group)) {
        // A later try would number its calls from zero, and pair them with the peers' earlier ones.
        coll->has_group = true;
        nw_result result = make_group(comm, &coll->group);
        if (result != NW_OK) mpi_error(result), coll->group = (nw_group){0};
    }
    return coll->group;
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

INLINE void begin(call_t *call, nw_group group, buffer_t from, buffer_t into, int traits) {
    *call = (call_t){.group = group, .input = from.base, .output = into.base};
    uintptr_t input = (uintptr_t)from.base, output = (uintptr_t)into.base;
    bool overlaps = input < output + into.len && output < input + from.len &&
                    !(traits & WORKS_IN_PLACE && input == output);
    bool copies_input = from.type || (overlaps && !into.type && !(traits & DISCARDS));
    if (OPAL_UNLIKELY(copies_input || into.type || traits & (DISCARDS | MISMATCHED)))
        make_copies(call, from, copies_input, into, traits);
}

INLINE int end(call_t *call, nw_result result) {
    int error = call->error ? call->error : result == NW_OK ? MPI_SUCCESS : mpi_error(result);
    if (OPAL_UNLIKELY(call->copies[0] || call->copies[1])) {
        if (!error && call->into.type) unpack_whole(&call->into, call->output);
        free(call->copies[0]);
        free(call->copies[1]);
    }
    count_call(BLOCKING_PERIOD);
    return error;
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

int coll_barrier(ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    return end(&(call_t){0}, nw_barrier(endpoint, group_of(module, comm), NULL));
}

int coll_bcast(void *base, int count, ompi_datatype_t *type, int root, ompi_communicator_t *comm,
               mca_coll_base_module_t *module) {
    buffer_t data = buffer_of(base, count, type);
    if (data.len == 0) return MPI_SUCCESS;
    bool is_root = ompi_comm_rank(comm) == root;
    call_t call;
    begin(&call, group_of(module, comm), is_root ? data : NOTHING, is_root ? NOTHING : data, 0);
    char *bytes = is_root ? call.input : call.output;
    // MPI has every rank give the same length, but programs rely on a longer buffer being accepted.
    size_t sent = 0;
    nw_result result = nw_broadcast_up_to(endpoint, call.group, root, bytes, data.len, &sent);
    if (sent < call.into.len) call.into.len = sent;
    int error = end(&call, result == NW_ERR_TRUNCATED ? NW_OK : result);
    return result == NW_ERR_TRUNCATED ? MPI_ERR_TRUNCATE : error;
}

// Begins a gather or an allgather, and gives the length of a block. If that is zero, it does not.
INLINE size_t begin_gather(call_t *call, const void *input, int sent, ompi_datatype_t *sent_type,
                           void *output, int got, ompi_datatype_t *got_type, bool has_output,
                           ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    buffer_t from = input == MPI_IN_PLACE ? own_block(output, got, got_type, comm)
                                          : buffer_of(input, sent, sent_type);
    if (from.len == 0) return 0;
    buffer_t into = has_output ? all_blocks(output, got, got_type, comm) : NOTHING;
    int traits = has_output ? mismatch(from.len, got * got_type->super.size) : 0;
    begin(call, group_of(module, comm), from, into, traits);
    return from.len;
}

int coll_gather(const void *input, int sent, ompi_datatype_t *sent_type, void *output, int got,
                ompi_datatype_t *got_type, int root, ompi_communicator_t *comm,
                mca_coll_base_module_t *module) {
    call_t call;
    size_t len = begin_gather(&call, input, sent, sent_type, output, got, got_type,
                              ompi_comm_rank(comm) == root, comm, module);
    if (len == 0) return MPI_SUCCESS;
    return end(&call, nw_gather(endpoint, call.group, root, call.input, call.output, len, NULL));
}

int coll_allgather(const void *input, int sent, ompi_datatype_t *sent_type, void *output, int got,
                   ompi_datatype_t *got_type, ompi_communicator_t *comm,
                   mca_coll_base_module_t *module) {
    call_t call;
    size_t len =
        begin_gather(&call, input, sent, sent_type, output, got, got_type, true, comm, module);
    if (len == 0) return MPI_SUCCESS;
    return end(&call, nw_allgather_into(endpoint, call.group, call.input, call.output, len, NULL));
}

int coll_scatter(const void *input, int sent, ompi_datatype_t *sent_type, void *output, int got,
                 ompi_datatype_t *got_type, int root, ompi_communicator_t *comm,
                 mca_coll_base_module_t *module) {
    bool is_root = ompi_comm_rank(comm) == root, is_in_place = output == MPI_IN_PLACE;
    buffer_t from = is_root ? all_blocks(input, sent, sent_type, comm) : NOTHING;
    buffer_t into =
        is_in_place ? own_block(input, sent, sent_type, comm) : buffer_of(output, got, got_type);
    if (into.len == 0) return MPI_SUCCESS;
    int traits = is_root ? mismatch(into.len, sent * sent_type->super.size) : 0;
    if (is_in_place) traits |= DISCARDS;
    call_t call;
    begin(&call, group_of(module, comm), from, into, traits);
    return end(&call,
               nw_scatter(endpoint, call.group, root, call.input, call.output, into.len, NULL));
}

int coll_alltoall(const void *input, int sent, ompi_datatype_t *sent_type, void *output, int got,
                  ompi_datatype_t *got_type, ompi_communicator_t *comm,
                  mca_coll_base_module_t *module) {
    size_t len = got * got_type->super.size;
    if (len == 0) return MPI_SUCCESS;
    buffer_t into = all_blocks(output, got, got_type, comm);
    // Up to this length, a copy takes no more memory than the pieces might.
    if (input == MPI_IN_PLACE && into.len > IN_PLACE_PIECE)
        return alltoall_in_place(output, got, got_type, comm, group_of(module, comm));
    buffer_t from = input == MPI_IN_PLACE ? into : all_blocks(input, sent, sent_type, comm);
    call_t call;
    begin(&call, group_of(module, comm), from, into, mismatch(from.len, into.len));
    return end(&call, nw_alltoall(endpoint, call.group, call.input, call.output, len, NULL));
}

// Has the component below make a call with these arguments, and returns its result.
#define HAND_DOWN(name, ...)                                                      \
    do {                                                                          \
        mca_coll_base_comm_coll_t *table = comm->c_coll;                          \
        exchange_with_below((coll_t *)module, comm);                              \
        int error = table->coll_##name(__VA_ARGS__, table->coll_##name##_module); \
        exchange_with_below((coll_t *)module, comm);                              \
        return error;                                                             \
    } while (0)

int coll_alltoallv(const void *input, const int *sent, const int *sent_places,
                   ompi_datatype_t *sent_type, void *output, const int *got, const int *got_places,
                   ompi_datatype_t *got_type, ompi_communicator_t *comm,
                   mca_coll_base_module_t *module) {
    if (input == MPI_IN_PLACE) return alltoallv_in_place(output, got, got_places, got_type, comm);
    HAND_DOWN(alltoallv, input, sent, sent_places, sent_type, output, got, got_places, got_type,
              comm);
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

// Returns from a reduction that nearwire does not make. Otherwise declares its `reduction`.
#define FIND_REDUCTION(name, ...)                                     \
    nw_reduction reduction;                                           \
    if (!find_reduction(op, type, &reduction))                        \
        HAND_DOWN(name, input, output, count, type, op, __VA_ARGS__); \
    if (count == 0) return MPI_SUCCESS;                               \
    if (input == MPI_IN_PLACE) input = output

int coll_reduce(const void *input, void *output, int count, ompi_datatype_t *type, MPI_Op op,
                int root, ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    FIND_REDUCTION(reduce, root, comm);
    buffer_t into = ompi_comm_rank(comm) == root ? buffer_of(output, count, type) : NOTHING;
    call_t call;
    begin(&call, group_of(module, comm), buffer_of(input, count, type), into, 0);
    return end(&call, nw_reduce(endpoint, call.group, root, call.input, call.output, count,
                                &reduction, NULL));
}

// The reductions in which every rank has `count` items of output.
INLINE int reduce_for_each(__typeof__(nw_allreduce) make, nw_group group, buffer_t from,
                           buffer_t into, int count, const nw_reduction *reduction, int traits) {
    call_t call;
    begin(&call, group, from, into, traits);
    return end(&call, make(endpoint, group, call.input, call.output, count, reduction, NULL));
}

int coll_allreduce(const void *input, void *output, int count, ompi_datatype_t *type, MPI_Op op,
                   ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    FIND_REDUCTION(allreduce, comm);
    return reduce_for_each(nw_allreduce, group_of(module, comm), buffer_of(input, count, type),
                           buffer_of(output, count, type), count, &reduction, WORKS_IN_PLACE);
}

int coll_reduce_scatter_block(const void *input, void *output, int count, ompi_datatype_t *type,
                              MPI_Op op, ompi_communicator_t *comm,
                              mca_coll_base_module_t *module) {
    FIND_REDUCTION(reduce_scatter_block, comm);
    return reduce_for_each(nw_reduce_scatter, group_of(module, comm),
                           all_blocks(input, count, type, comm), buffer_of(output, count, type),
                           count, &reduction, 0);
}

int coll_scan(const void *input, void *output, int count, ompi_datatype_t *type, MPI_Op op,
              ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    FIND_REDUCTION(scan, comm);
    return reduce_for_each(nw_scan, group_of(module, comm), buffer_of(input, count, type),
                           buffer_of(output, count, type), count, &reduction, 0);
}

int coll_exscan(const void *input, void *output, int count, ompi_datatype_t *type, MPI_Op op,
                ompi_communicator_t *comm, mca_coll_base_module_t *module) {
    FIND_REDUCTION(exscan, comm);
    return reduce_for_each(nw_exclusive_scan, group_of(module, comm), buffer_of(input, count, type),
                           buffer_of(output, count, type), count, &reduction,
                           ompi_comm_rank(comm) == 0 ? DISCARDS : 0);
}
