// Datatypes with gaps. Equally spaced blocks become a strided layout, which nearwire copies itself.
// Any other type goes through Open MPI's convertor, a piece at a time.
#include <string.h>

#include "plugin.h"

// Rows with fewer blocks than this, of fewer bytes than that, go faster through the convertor.
enum { SHORT_ROW = 8, SHORT_BLOCK = 256 };

bool has_devices;

// Adds a dimension outside the others, if a layout can express it.
static bool repeat(strided_t *found, size_t count, ptrdiff_t step) {
    size_t *dimensions = &found->layout.stride_count;
    if (count == 1) return true;
    if (step < 0 || *dimensions == sizeof found->strides / sizeof *found->strides) return false;
    found->strides[(*dimensions)++] = (nw_stride){count, step};
    found->piece.len += (count - 1) * step;
    return true;
}

// Open MPI has reduced a vector or a subarray to one element inside nested loops.
bool find_strides(const buffer_t *buffer, strided_t *found) {
    const opal_datatype_t *type = &buffer->type->super;
    const dt_elem_desc_t *entries = type->opt_desc.desc;
    size_t loops = type->opt_desc.used / 2;
    const ddt_elem_desc_t *element = &entries[loops].elem;
    if (type->opt_desc.used % 2 == 0 || !(element->common.flags & OPAL_DATATYPE_FLAG_DATA))
        return false;

    size_t block = element->blocklen * opal_datatype_basicDatatypes[element->common.type]->size;
    found->piece = (nw_piece){buffer->base + element->disp, block};
    found->layout = (nw_layout){&found->piece, 1, block, found->strides, 0};
    if (!repeat(found, element->count, element->extent)) return false;
    while (loops-- > 0) {
        const ddt_loop_desc_t *loop = &entries[loops].loop;
        if (loop->common.type != OPAL_DATATYPE_LOOP || !repeat(found, loop->loops, loop->extent))
            return false;
    }
    if (!repeat(found, buffer->count, type->ub - type->lb)) return false;
    if (found->layout.stride_count > 1 && found->strides[0].count < SHORT_ROW &&
        block < SHORT_BLOCK)
        return false;
    return !(has_devices && is_on_device(buffer->base, buffer->count, buffer->type));
}

static size_t pack_some(opal_convertor_t *convertor, void *into, size_t len) {
    opal_convertor_pack(convertor, &(struct iovec){into, len}, &(uint32_t){1}, &len);
    return len;
}

// The convertor packs only whole numbers, and a piece may end inside one. That number is packed
// ahead, and gives the end of this piece and the start of the next.
static void pack(void *user, size_t at, void *bytes, size_t len) {
    packer_t *packer = user;
    opal_convertor_t *convertor = &packer->convertor;
    while (len > 0) {
        size_t skip = at - packer->ahead_at, done = 0;
        if (skip < packer->ahead_len) {
            done = packer->ahead_len - skip < len ? packer->ahead_len - skip : len;
            memcpy(bytes, packer->ahead + skip, done);
        } else {
            size_t position = at;
            opal_convertor_set_position(convertor, &position);
            if (position == at && len >= sizeof packer->ahead) {
                done = pack_some(convertor, bytes, len);
            } else {
                packer->ahead_at = position;
                packer->ahead_len = pack_some(convertor, packer->ahead, sizeof packer->ahead);
            }
        }
        at += done, len -= done, bytes = (char *)bytes + done;
    }
}

static void unpack(void *user, size_t at UNUSED, void *bytes, size_t len) {
    packer_t *packer = user;
    if (len == 0) return;
    opal_convertor_unpack(&packer->convertor, &(struct iovec){bytes, len}, &(uint32_t){1}, &len);
}

nw_packer start_packer(packer_t *packer, const buffer_t *buffer, bool is_send) {
    opal_convertor_t *convertor = &packer->convertor;
    opal_convertor_cleanup(convertor);
    (is_send ? opal_convertor_copy_and_prepare_for_send : opal_convertor_copy_and_prepare_for_recv)(
        ompi_mpi_local_convertor, &buffer->type->super, buffer->count, buffer->base, 0, convertor);
    packer->ahead_len = 0;
    return (nw_packer){buffer->len, packer, is_send ? pack : unpack};
}

static void convert_whole(const buffer_t *buffer, void *bytes, bool is_send) {
    packer_t packer;
    OBJ_CONSTRUCT(&packer.convertor, opal_convertor_t);
    start_packer(&packer, buffer, is_send).copy(&packer, 0, bytes, buffer->len);
    OBJ_DESTRUCT(&packer.convertor);
}

void pack_whole(const buffer_t *buffer, void *into) {
    if (buffer->type) convert_whole(buffer, into, true);
    else memcpy(into, buffer->base, buffer->len);
}

void unpack_whole(const buffer_t *buffer, void *from) {
    if (buffer->type) convert_whole(buffer, from, false);
    else memcpy(buffer->base, from, buffer->len);
}

bool is_on_device(const void *base, size_t count, ompi_datatype_t *type) {
    opal_convertor_t convertor;
    OBJ_CONSTRUCT(&convertor, opal_convertor_t);
    opal_convertor_copy_and_prepare_for_send(ompi_mpi_local_convertor, &type->super, count, base, 0,
                                             &convertor);
    bool on_device = convertor.flags & ON_DEVICE;
    OBJ_DESTRUCT(&convertor);
    return on_device;
}
