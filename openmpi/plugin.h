// What the plug-in's files share. The plug-in is an MTL: Open MPI's pml/cm hands it whole
// messages to match and move, and does all the waiting itself.
#pragma once

#include <nearwire.h>

#include "ompi.h"

// The process's one endpoint. Calls on it hold `lock`, which costs nothing without threads.
extern nw_endpoint endpoint;
extern opal_mutex_t lock;

// component.c: says on stderr why something failed.
void complain(const char *what, const char *why);

// bootstrap.c: opens `endpoint`, together with every other rank.
nw_result open_endpoint(void);

// The MPI error for a failed call or operation, whose reason it also prints.
int mpi_error(nw_result result);

// payload.c: a message's bytes, in the program's buffer or else packed in a copy.
typedef struct {
    void *bytes;
    size_t len;
    bool copied;
} payload_t;

int prepare_payload(opal_convertor_t *convertor, payload_t *payload);
int pack_payload(opal_convertor_t *convertor, payload_t *payload);
void unpack_payload(opal_convertor_t *convertor, const payload_t *payload, size_t len);
void free_payload(const payload_t *payload);

// The MTL's part of a request. Its address is the operation's `user` pointer.
typedef struct {
    mca_mtl_request_t base;
    nw_request handle;
    payload_t payload;
    // These are a receive's. A send has no convertor.
    opal_convertor_t *convertor;
    ompi_communicator_t *comm;
    bool lost_peer;
    nw_match match;
} request_t;

// complete.c
int progress(void);
void complete(request_t *request, int error);
int cancel(mca_mtl_base_module_t *mtl, mca_mtl_request_t *base, int flag);

// send.c
int send_blocking(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int to, int tag,
                  opal_convertor_t *convertor, mca_pml_base_send_mode_t mode);
int start_send(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int to, int tag,
               opal_convertor_t *convertor, mca_pml_base_send_mode_t mode, bool blocking,
               mca_mtl_request_t *base);
// Sends the request's payload, and completes the request unless it returns an error.
int launch(request_t *request, nw_address to, mca_pml_base_send_mode_t mode);

// rebuffer.c
int start_rebuffered(nw_address to, opal_convertor_t *convertor, request_t *request);

// receive.c
int start_receive(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag,
                  opal_convertor_t *convertor, mca_mtl_request_t *base);
int probe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag, int *found,
          ompi_status_public_t *status);
int claim(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag, int *found,
          ompi_message_t **message, ompi_status_public_t *status);
int receive_claimed(mca_mtl_base_module_t *mtl, opal_convertor_t *convertor,
                    ompi_message_t **message, mca_mtl_request_t *base);
