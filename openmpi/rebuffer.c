// Persistent buffered sends, which pml/cm gets wrong in two ways. It leaves the convertor on its
// copy, so a restart sends the old bytes. And restarting a send that is still on its way makes a
// new request, with a count of bytes in place of items.
//
// So such a send leaves from a copy of our own, and the request is done with at once.
#include <string.h>

#include "plugin.h"

// The parts of pml/cm's request around the two that it passes us. Its header is not installed.
typedef struct {
    ompi_datatype_t *datatype;
    opal_convertor_t convertor;
} cm_head_t;

typedef struct {
    const void *program_buffer;
    size_t len;
    int32_t peer, tag;
    void *copy;
    bool blocking;
    mca_mtl_request_t base;
} cm_tail_t;

#define CONTAINER(type, field, pointer) ((type *)((char *)(pointer) - offsetof(type, field)))

typedef struct {
    request_t request;
    ompi_request_t unseen;
    char bytes[];
} orphan_t;

static void free_orphan(mca_mtl_request_t *base) { free(base); }

int start_rebuffered(nw_address to, opal_convertor_t *convertor, request_t *request) {
    const cm_tail_t *cm = CONTAINER(cm_tail_t, base, request);
    size_t len = convertor->local_size;
    if (cm->len != len || cm->copy != convertor->pBaseBuf) return OMPI_ERR_NOT_SUPPORTED;

    orphan_t *orphan = malloc(sizeof *orphan + len);
    if (!orphan) return OMPI_ERR_OUT_OF_RESOURCE;
    orphan->request.base = (mca_mtl_request_t){&orphan->unseen, free_orphan};
    orphan->request.payload = (payload_t){memcpy(orphan->bytes, cm->copy, len), len, false};
    int error = launch(&orphan->request, to, MCA_PML_BASE_SEND_BUFFERED);
    if (error) {
        free(orphan);
        return error;
    }

    opal_datatype_t *type = &CONTAINER(cm_head_t, convertor, convertor)->datatype->super;
    opal_convertor_prepare_for_send(convertor, type, len / type->size, cm->program_buffer);
    *request = (request_t){.base = request->base};
    complete(request, MPI_SUCCESS);
    return OMPI_SUCCESS;
}
