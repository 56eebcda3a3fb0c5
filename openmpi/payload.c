// From a convertor to plain bytes. A contiguous datatype is used in place, and any other is packed.
//
// Open MPI has helpers for this, but those of 4.1.4 send the wrong bytes for a persistent send of
// a type whose lower bound is not zero.
#include "plugin.h"

int prepare_payload(opal_convertor_t *convertor, payload_t *payload) {
    *payload = (payload_t){.bytes = convertor->pBaseBuf, .len = convertor->local_size};
    // pml/cm has a short cut for contiguous sends, which sets only the address and the length.
    bool prepared = convertor->flags & (CONVERTOR_SEND | CONVERTOR_RECV);
    if (!prepared || payload->len == 0) return OMPI_SUCCESS;

    if (opal_convertor_need_buffers(convertor) || is_on_device(convertor)) {
        payload->bytes = malloc(payload->len);
        payload->copied = true;
        return payload->bytes ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
    }
    payload->bytes = convertor->pBaseBuf + convertor->pDesc->true_lb;
    return OMPI_SUCCESS;
}

int pack_payload(opal_convertor_t *convertor, payload_t *payload) {
    int error = prepare_payload(convertor, payload);
    if (error || !payload->copied) return error;
    struct iovec all = {payload->bytes, payload->len};
    if (opal_convertor_pack(convertor, &all, &(uint32_t){1}, &(size_t){payload->len}) >= 0)
        return OMPI_SUCCESS;
    free_payload(payload);
    return OMPI_ERROR;
}

void unpack_payload(opal_convertor_t *convertor, const payload_t *payload, size_t len) {
    struct iovec all = {payload->bytes, len};
    if (payload->copied && len > 0) opal_convertor_unpack(convertor, &all, &(uint32_t){1}, &len);
}

void free_payload(const payload_t *payload) {
    if (payload->copied) free(payload->bytes);
}
