/* A libfabric.so.1 that stands in front of the real one (REAL_LIBFABRIC), and makes its provider
 * as demanding as adapters that are not at hand. scripts/build-strict-libfabric builds it.
 *
 * It states these requirements, and aborts when one is not met:
 *   FI_CONTEXT2      each operation's context is overwritten, and must come back unchanged
 *   FI_MR_LOCAL      each buffer lies in a registration with the right access
 *   FI_MR_ENDPOINT   that registration is bound to the endpoint and enabled, and the endpoint
 *                    does not close while it has any
 *   48 tag bits, and messages of at most MAX_MESSAGE bytes
 *   no ordering      completions overtake each other
 *
 * At exit it appends what it saw to the file STRICT_LIBFABRIC_LOG. With -DHIDE_MR_LOCAL it only
 * keeps the provider from learning that the program can register its buffers.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef HIDE_MR_LOCAL
#define HIDE_MR_LOCAL 0
#endif

enum { MAX_MESSAGE = 1000000, SCRIBBLE = 0xa5, HOLD_FOR_READS = 8 };
static const int MR_MODES = FI_MR_LOCAL | FI_MR_ENDPOINT;
static const uint64_t TAG_MASK = (1ull << 48) - 1;
static atomic_ulong tagged, overtaken;

static void require(bool met, const char *what) {
    if (met) return;
    fprintf(stderr, "strict libfabric: %s\n", what);
    abort();
}

static void *real_symbol(const char *name) {
    void *library = dlopen(REAL_LIBFABRIC, RTLD_NOW);
    require(library != NULL, "the real library is missing");
    return dlsym(library, name);
}
#define REAL(function) ((__typeof__(&function))real_symbol(#function))

/* Gives an object its own copy of a table. The original follows it, and then `extra` bytes. */
static void *copy_table(const void *table, size_t size, size_t extra) {
    char *copy = calloc(1, 2 * size + extra);
    require(copy != NULL, "out of memory");
    memcpy(copy + size, table, size);
    return memcpy(copy, table, size);
}
#define PATCH(table, extra) ((table) = copy_table((table), sizeof *(table), (extra)))
#define ORIGINAL(table) ((table) + 1)
#define EXTRA(table) ((void *)((table) + 2))

/* Registrations */

struct region {
    struct fid_mr mr;
    const char *start, *end;
    uint64_t access;
    struct fid *endpoint;
    int enabled;
};

static int *regions_bound_to(struct fid *endpoint) { return EXTRA(endpoint->ops); }

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    require(endpoint->fclass == FI_CLASS_EP && !flags, "a registration is bound wrongly");
    ((struct region *)fid)->endpoint = endpoint;
    ++*regions_bound_to(endpoint);
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    require(command == FI_ENABLE && !argument && region->endpoint, "enabled before it is bound");
    region->enabled = 1;
    return 0;
}

static int region_close(struct fid *fid) {
    struct region *region = (struct region *)fid;
    if (region->endpoint) --*regions_bound_to(region->endpoint);
    region->enabled = 0;
    free(region);
    return 0;
}

static int region_open(struct fid *, const void *start, size_t len, uint64_t access, uint64_t,
                       uint64_t, uint64_t, struct fid_mr **mr, void *) {
    static struct fi_ops ops = {
        .size = sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
    struct region *region = malloc(sizeof *region);
    require(region != NULL, "out of memory");
    *region = (struct region){.mr = {.fid = {FI_CLASS_MR, NULL, &ops}, .mem_desc = region},
                              .start = start, .end = (const char *)start + len, .access = access};
    *mr = &region->mr;
    return 0;
}

/* Operations */

static void admit(struct fid_ep *ep, const char *buffer, size_t len, struct region *region,
                  uint64_t access, uint64_t tag, void *context) {
    require(region && region->start <= buffer && buffer + len <= region->end, "not registered");
    require(region->access & access, "registered for the other direction");
    require(region->enabled && region->endpoint == &ep->fid, "not enabled on this endpoint");
    require(len <= MAX_MESSAGE, "a message is too long");
    require(!(tag & ~TAG_MASK), "a tag has more than 48 bits");
    require(context != NULL, "an operation has no context");
    memset(context, SCRIBBLE, sizeof(struct fi_context2));
}

static ssize_t plain_send(struct fid_ep *ep, const void *buffer, size_t len, void *region,
                          fi_addr_t to, void *context) {
    admit(ep, buffer, len, region, FI_SEND, 0, context);
    return ORIGINAL(ep->msg)->send(ep, buffer, len, NULL, to, context);
}

static ssize_t plain_receive(struct fid_ep *ep, void *buffer, size_t len, void *region,
                             fi_addr_t from, void *context) {
    admit(ep, buffer, len, region, FI_RECV, 0, context);
    return ORIGINAL(ep->msg)->recv(ep, buffer, len, NULL, from, context);
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buffer, size_t len, void *region,
                           fi_addr_t to, uint64_t tag, void *context) {
    admit(ep, buffer, len, region, FI_SEND, tag, context);
    tagged++;
    return ORIGINAL(ep->tagged)->send(ep, buffer, len, NULL, to, tag, context);
}

static ssize_t tagged_receive(struct fid_ep *ep, void *buffer, size_t len, void *region,
                              fi_addr_t from, uint64_t tag, uint64_t ignore, void *context) {
    admit(ep, buffer, len, region, FI_RECV, tag | ignore, context);
    return ORIGINAL(ep->tagged)->recv(ep, buffer, len, NULL, from, tag, ignore, context);
}

/* Completions */

struct held {
    struct fi_cq_msg_entry entry;
    int reads_left;
};

/* Holds one completion back for a few reads, and gives it out behind any that follow. */
static ssize_t queue_read(struct fid_cq *queue, void *room, size_t count) {
    struct held *held = EXTRA(queue->ops);
    struct fi_cq_msg_entry *entries = room;
    /* The provider itself asks in this way whether the queue is empty. */
    if (!count) return held->reads_left ? 0 : ORIGINAL(queue->ops)->read(queue, room, 0);
    ssize_t read = ORIGINAL(queue->ops)->read(queue, entries, count - 1);
    if (read < 0 && read != -FI_EAGAIN) return read;
    if (read < 0) read = 0;

    if (!held->reads_left && read) {
        *held = (struct held){entries[0], HOLD_FOR_READS};
        memmove(entries, entries + 1, --read * sizeof *entries);
    }
    if (held->reads_left && (read || !--held->reads_left)) {
        overtaken += read && (entries[0].flags & held->entry.flags & FI_RECV);
        entries[read++] = held->entry;
        held->reads_left = 0;
    }
    for (ssize_t i = 0; i < read; i++)
        for (size_t byte = 0; byte < sizeof(struct fi_context2); byte++)
            require(((unsigned char *)entries[i].op_context)[byte] == SCRIBBLE, "context changed");
    return read ? read : -FI_EAGAIN;
}

/* Opening and closing */

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attributes,
                      struct fid_cq **queue, void *context) {
    require(attributes->format == FI_CQ_FORMAT_MSG, "an unexpected format of completions");
    int status = ORIGINAL(domain->ops)->cq_open(domain, attributes, queue, context);
    if (!status) PATCH((*queue)->ops, sizeof(struct held))->read = queue_read;
    return status;
}

static int endpoint_close(struct fid *fid) {
    return *regions_bound_to(fid) ? -FI_EBUSY : ORIGINAL(fid->ops)->close(fid);
}

/* A description as the real provider gave it. */
static struct fi_info *lenient(const struct fi_info *info) {
    struct fi_info *copy = fi_dupinfo(info);
    copy->mode &= ~FI_CONTEXT2;
    copy->domain_attr->mr_mode &= ~MR_MODES;
    copy->ep_attr->mem_tag_format = 0;
    return copy;
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    /* The provider opens its own connections through this table too. */
    if (info->ep_attr->type != FI_EP_RDM)
        return ORIGINAL(domain->ops)->endpoint(domain, info, ep, context);
    int status = ORIGINAL(domain->ops)->endpoint(domain, lenient(info), ep, context);
    if (status) return status;
    PATCH((*ep)->fid.ops, sizeof(int))->close = endpoint_close;
    PATCH((*ep)->msg, 0)->send = plain_send;
    (*ep)->msg->recv = plain_receive;
    PATCH((*ep)->tagged, 0)->send = tagged_send;
    (*ep)->tagged->recv = tagged_receive;
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    int status = ORIGINAL(fabric->ops)->domain(fabric, lenient(info), domain, context);
    if (status) return status;
    PATCH((*domain)->ops, 0)->endpoint = endpoint_open;
    (*domain)->ops->cq_open = queue_open;
    PATCH((*domain)->mr, 0)->reg = region_open;
    return 0;
}

/* The exported functions */

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    int status = REAL(fi_fabric)(attributes, fabric, context);
    if (!status && !HIDE_MR_LOCAL) PATCH((*fabric)->ops, 0)->domain = domain_open;
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    require(hints->mode & FI_CONTEXT2, "FI_CONTEXT2 is not offered");
    require((hints->domain_attr->mr_mode & MR_MODES) == MR_MODES, "registration is not offered");
    struct fi_info *asked = lenient(hints);
    int status = REAL(fi_getinfo)(version, node, service, flags, asked, found);
    fi_freeinfo(asked);
    if (status || HIDE_MR_LOCAL) return status;
    for (struct fi_info *info = *found; info; info = info->next) {
        info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode |= MR_MODES;
        info->ep_attr->mem_tag_format = TAG_MASK;
        info->ep_attr->max_msg_size = MAX_MESSAGE;
        info->tx_attr->msg_order = info->rx_attr->msg_order = FI_ORDER_NONE;
    }
    return 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
uint32_t fi_version(void) { return REAL(fi_version)(); }

__attribute__((destructor)) static void write_log(void) {
    const char *path = getenv("STRICT_LIBFABRIC_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (!log) return;
    fprintf(log, "tagged %lu\novertaken %lu\n", tagged, overtaken);
    fclose(log);
}
