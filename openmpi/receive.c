// Receives, probes and matched probes.
#include "envelope.h"

static inline int post(request_t *request, ompi_communicator_t *comm, opal_convertor_t *convertor) {
    payload_t *payload = &request->payload;
    int error = prepare_payload(convertor, payload);
    if (error) return error;
    request->convertor = convertor;
    request->comm = comm;
    request->lost_peer = false;

    OPAL_THREAD_LOCK(&lock);
    nw_result result = nw_start_recv(endpoint, &request->match, payload->bytes, payload->len,
                                     request, &request->handle);
    OPAL_THREAD_UNLOCK(&lock);
    if (result == NW_OK) return OMPI_SUCCESS;
    free_payload(payload);
    return mpi_error(result);
}

int start_receive(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm, int from, int tag,
                  opal_convertor_t *convertor, mca_mtl_request_t *base) {
    request_t *request = (request_t *)base;
    set_match(&request->match, comm, from, tag);
    return post(request, comm, convertor);
}

// Looks once for a message, and sets it aside if there is a `claimed` to write its match to.
static int look(ompi_communicator_t *comm, int source, int tag, nw_match *claimed, int *found,
                ompi_status_public_t *status) {
    nw_match from;
    set_match(&from, comm, source, tag);
    nw_status seen = {0};
    OPAL_THREAD_LOCK(&lock);
    nw_result result = claimed ? nw_claim(endpoint, &from, 0, claimed, &seen)
                               : nw_probe(endpoint, &from, 0, &seen);
    OPAL_THREAD_UNLOCK(&lock);

    *found = result == NW_OK;
    bool lost_stranger = result == NW_ERR_PEER_FAILED && !is_peer(comm, seen.source);
    if (*found) {
        if (status != MPI_STATUS_IGNORE) describe(status, seen.tag, seen.len);
    } else if (result == NW_AGAIN || lost_stranger) {
        // A loop of nothing but probes must keep the rest of MPI moving.
        opal_progress();
    } else {
        return mpi_error(result);
    }
    return OMPI_SUCCESS;
}

int probe(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm, int from, int tag,
          int *found, ompi_status_public_t *status) {
    return look(comm, from, tag, NULL, found, status);
}

int claim(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm, int from, int tag,
          int *found, ompi_message_t **message, ompi_status_public_t *status) {
    // Both are allocated first, since a claim cannot be given back.
    ompi_message_t *fresh = ompi_message_alloc();
    nw_match *claimed = malloc(sizeof *claimed);
    ompi_status_public_t unwanted;
    if (status == MPI_STATUS_IGNORE) status = &unwanted;
    *found = false;
    int error = fresh && claimed ? look(comm, from, tag, claimed, found, status)
                                 : OMPI_ERR_OUT_OF_RESOURCE;
    if (*found) {
        fresh->comm = comm;
        fresh->req_ptr = claimed;
        fresh->peer = status->MPI_SOURCE;
        fresh->count = status->_ucount;
    } else {
        if (fresh) ompi_message_return(fresh);
        free(claimed);
    }
    *message = *found ? fresh : MPI_MESSAGE_NULL;
    return error;
}

int receive_claimed(mca_mtl_base_module_t *mtl UNUSED, opal_convertor_t *convertor,
                    ompi_message_t **message, mca_mtl_request_t *base) {
    nw_match *claimed = (*message)->req_ptr;
    request_t *request = (request_t *)base;
    request->match = *claimed;
    int error = post(request, (*message)->comm, convertor);
    if (error) return error;
    free(claimed);
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    return OMPI_SUCCESS;
}
