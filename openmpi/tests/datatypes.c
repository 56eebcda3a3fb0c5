// Derived datatypes, checked against MPI_Pack and MPI_Unpack. Pieces end inside their numbers, and
// each type meets plain bytes and itself, with the message early and late.
#include "test.h"

enum { ROOM = 6 << 20, MIDDLE = ROOM / 2, SHAPES = 9 };

static uint8_t *memory, *blank;

// A type with about `n` blocks, which all lie within half of ROOM from the buffer's address.
static MPI_Datatype make(int shape, int n, int *count) {
    MPI_Datatype type, inner = MPI_DATATYPE_NULL;
    int *places = malloc(n * sizeof *places), side = 2;
    while ((side + 1) * (side + 1) * (side + 1) <= n) side++;
    for (int nth = 0; nth < n; nth++) places[nth] = 4 * nth + nth * 5 % 7 % 3;
    *count = shape == 1 ? 3 : shape == 5 || shape == 6 ? n : 1;
    switch (shape) {
    case 0: OK(MPI_Type_vector(n, 1, 3, MPI_DOUBLE, &type)); break;
    case 1: OK(MPI_Type_vector(n / 3 + 1, 5, 7, MPI_SHORT, &type)); break;
    case 2: OK(MPI_Type_vector(n, 1, -3, MPI_DOUBLE, &type)); break;
    case 3:
        OK(MPI_Type_create_subarray(3, (int[]){side + 2, side + 3, side + 1},
                                    (int[]){side, side, side}, (int[]){1, 2, 1}, MPI_ORDER_C,
                                    MPI_DOUBLE, &type));
        break;
    case 4: OK(MPI_Type_create_indexed_block(n, 1, places, MPI_DOUBLE, &type)); break;
    case 5:
        OK(MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){1, 16, 40},
                                  (MPI_Datatype[]){MPI_CHAR, MPI_C_DOUBLE_COMPLEX, MPI_INT},
                                  &type));
        break;
    case 6: OK(MPI_Type_create_resized(MPI_INT, -4, 12, &type)); break;
    case 7: // a transpose
        OK(MPI_Type_vector(side * side, 1, side, MPI_INT, &inner));
        OK(MPI_Type_create_hvector(side, 1, sizeof(int), inner, &type));
        break;
    default:
        OK(MPI_Type_vector(2, 1, 2, MPI_INT, &inner));
        OK(MPI_Type_vector(n / 2 + 1, 1, 2, inner, &type));
    }
    if (inner != MPI_DATATYPE_NULL) OK(MPI_Type_free(&inner));
    free(places);
    OK(MPI_Type_commit(&type));
    return type;
}

static void exchange(MPI_Datatype type, int count, bool typed_send, bool typed_receive, bool late) {
    static uint8_t packed[ROOM], got[ROOM], expected[ROOM];
    MPI_Aint first, extent, lower, step;
    int len = 0;
    OK(MPI_Type_get_true_extent(type, &first, &extent) || MPI_Type_get_extent(type, &lower, &step));
    size_t start = MIDDLE + first - 8, span = extent + (count - 1) * step + 16;
    OK(MPI_Pack(memory + MIDDLE, count, type, packed, ROOM, &len, WORLD));
    memcpy(got + start, blank + start, span);
    memcpy(expected + start, blank + start, span);
    OK(MPI_Unpack(packed, len, &(int){0}, expected + MIDDLE, count, type, WORLD));

    MPI_Request requests[2];
    for (int turn = 0; turn < 2; turn++) {
        if (turn == late && typed_receive)
            OK(MPI_Irecv(got + MIDDLE, count, type, peer, 1, WORLD, &requests[turn]));
        else if (turn == late) OK(MPI_Irecv(got, len, MPI_PACKED, peer, 1, WORLD, &requests[turn]));
        else if (typed_send)
            OK(MPI_Isend(memory + MIDDLE, count, type, peer, 1, WORLD, &requests[turn]));
        else OK(MPI_Isend(packed, len, MPI_PACKED, peer, 1, WORLD, &requests[turn]));
        if (turn == 0 && late) OK(MPI_Probe(peer, 1, WORLD, NO_STATUS));
    }
    OK(MPI_Waitall(2, requests, NO_STATUSES));
    CHECK(typed_receive ? !memcmp(got + start, expected + start, span) : !memcmp(got, packed, len));
}

static void every_shape_arrives_at_every_length(void) {
    for (int shape = 0; shape < SHAPES; shape++)
        for (int n = 3; n < 60000; n *= 26) {
            int count;
            MPI_Datatype type = make(shape, n, &count);
            for (int way = 2; way < 8; way++) exchange(type, count, way & 2, way & 4, way & 1);
            OK(MPI_Type_free(&type));
        }
}

static void a_type_and_a_communicator_may_be_freed_while_in_use(void) {
    int count, in[4 * 50] = {0}, out[4 * 50];
    MPI_Comm comm;
    MPI_Request requests[2];
    for (size_t n = 0; n < COUNT(out); n++) out[n] = n + 1;
    MPI_Datatype type = make(8, 40, &count);
    OK(MPI_Comm_dup(WORLD, &comm));
    OK(MPI_Recv_init(in, 1, type, peer, 1, comm, &requests[0]));
    OK(MPI_Issend(out, 1, type, peer, 1, comm, &requests[1]));
    OK(MPI_Type_free(&type) || MPI_Comm_free(&comm) || MPI_Request_free(&requests[1]));
    meet();
    OK(MPI_Start(&requests[0]) || MPI_Wait(&requests[0], NO_STATUS));
    CHECK(in[0] == 1 && in[1] == 0 && in[2] == 3 && in[122] == 123);
    OK(MPI_Request_free(&requests[0]));
}

// With a small budget, the receiver fetches a copy of each payload before it asks for the rest.
static void a_flood_of_packed_messages_arrives_whole(void) {
    enum { MESSAGES = 300 };
    static uint8_t packed[ROOM], got[ROOM];
    MPI_Request requests[MESSAGES];
    int count, len = 0;
    MPI_Datatype type = make(5, 2000, &count);
    OK(MPI_Pack(memory, count, type, packed, ROOM, &len, WORLD));
    for (int n = 0; n < MESSAGES; n++)
        OK(MPI_Isend(memory, count, type, peer, n, WORLD, &requests[n]));
    for (int n = MESSAGES; n-- > 0;) {
        OK(MPI_Recv(memset(got, 0, len), len, MPI_PACKED, peer, n, WORLD, NO_STATUS));
        CHECK(!memcmp(got, packed, len));
    }
    OK(MPI_Waitall(MESSAGES, requests, NO_STATUSES) || MPI_Type_free(&type));
}

int main(int argc, char **argv) {
    join(argc, argv);
    memory = patterned(ROOM, 1), blank = patterned(ROOM, 2);
    test_t *const tests[] = {
        every_shape_arrives_at_every_length,
        a_type_and_a_communicator_may_be_freed_while_in_use,
        a_flood_of_packed_messages_arrives_whole,
    };
    for (int distance = 0; distance < 3; distance++) run_at(distance, tests, COUNT(tests));
    return leave();
}
