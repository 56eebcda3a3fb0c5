/* A libfabric.so.1 that stands in front of the real one (REAL_LIBFABRIC), and makes its provider
 * as demanding as adapters that are not at hand. scripts/build-strict-libfabric builds it.
 *
 * It states an adapter's requirements, and aborts when one is not met:
 *   FI_CONTEXT2      each operation's context is overwritten, and must come back unchanged
 *   FI_MR_LOCAL      each buffer lies in a registration with the right access
 *   FI_MR_ENDPOINT   that registration is bound to the endpoint and enabled, and the endpoint
 *                    does not close while it has any
 *   48 tag bits, and messages of at most MAX_MESSAGE bytes
 *   no truncation    a receive has room for its whole message
 *   no ordering      completions overtake each other
 *   a refused close  an endpoint that has had payloads closes only when asked again
 *
 * STRICT_LIBFABRIC_AS names one of ADAPTERS. It then offers only that provider, with its devices and
 * its own requirements, over net;ofi_rxm. That imitates what the provider's source demands of a
 * caller, and nothing of how its hardware behaves.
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

enum { MAX_MESSAGE = 1000000, SCRIBBLE = 0xa5, HOLD_FOR_READS = 8, REFUSED_CLOSES = 3 };
static const int MR_MODES = FI_MR_LOCAL | FI_MR_ENDPOINT;
static const uint64_t TAG_MASK = (1ull << 48) - 1;
static const char CARRIER[] = "net;ofi_rxm";
static atomic_ulong tagged, overtaken, refused;

static const struct adapter {
    const char *name, *device_format;
    int devices, mr_mode;
    /* How many endpoints a process gets, if that is limited. */
    int contexts;
    bool has_descriptor;
    /* It allocates its queues whole, so a caller may cut them. */
    bool allocates_queues;
    /* It does not say where on the PCI bus its devices are. */
    bool hides_bus;
    /* It aborts on some errors unless it has an event queue. Here it does so at once. */
    bool needs_event_queue;
    /* The only kind of address vector that it has, if it is particular. */
    enum fi_av_type av_type;
    /* It takes slow paths unless the caller asks for version 1.18, for FI_REMOTE_COMM, and not for
     * FI_MR_LOCAL. Here they abort. */
    bool has_slow_paths;
} ADAPTERS[] = {
    {"cxi", "cxi%d", 4, FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_ENDPOINT, .has_descriptor = true},
    {"efa", "efa_%d-rdm", 2, FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR,
     .needs_event_queue = true, .has_slow_paths = true},
    {"opx", "hfi1_%d", 1, .contexts = 1, .av_type = FI_AV_MAP},
    {"verbs;ofi_rxm", "mlx5_%d", 4, FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR,
     .has_descriptor = true, .allocates_queues = true, .hides_bus = true},
};

/* The adapter to imitate, if any. */
static const struct adapter *imitated(void) {
    const char *name = getenv("STRICT_LIBFABRIC_AS");
    for (size_t i = 0; name && i < sizeof ADAPTERS / sizeof *ADAPTERS; i++)
        if (!strcmp(name, ADAPTERS[i].name)) return &ADAPTERS[i];
    return NULL;
}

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

struct endpoint {
    int regions, refusals;
    bool has_mailbox, has_payloads, has_event_queue;
};

static struct endpoint *state_of(struct fid *endpoint) { return EXTRA(endpoint->ops); }

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    require(endpoint->fclass == FI_CLASS_EP && !flags, "a registration is bound wrongly");
    ((struct region *)fid)->endpoint = endpoint;
    state_of(endpoint)->regions++;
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
    if (region->endpoint) state_of(region->endpoint)->regions--;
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
    if (!imitated()) {
        require(region && region->start <= buffer && buffer + len <= region->end, "not registered");
        require(region->access & access, "registered for the other direction");
        require(region->enabled && region->endpoint == &ep->fid, "not enabled on this endpoint");
    }
    require(!imitated() || !imitated()->needs_event_queue || state_of(&ep->fid)->has_event_queue,
            "no event queue is bound");
    require(len <= MAX_MESSAGE, "a message is too long");
    require(!(tag & ~TAG_MASK), "a tag has more than 48 bits");
    require(context != NULL, "an operation has no context");
    memset(context, SCRIBBLE, sizeof(struct fi_context2));
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buffer, size_t len, void *region,
                           fi_addr_t to, uint64_t tag, void *context) {
    admit(ep, buffer, len, region, FI_SEND, tag, context);
    tagged++;
    state_of(&ep->fid)->has_payloads = !state_of(&ep->fid)->has_mailbox;
    return ORIGINAL(ep->tagged)->send(ep, buffer, len, NULL, to, tag, context);
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *buffer, size_t len, fi_addr_t to,
                             uint64_t tag) {
    require(!(tag & ~TAG_MASK), "a tag has more than 48 bits");
    tagged++;
    return ORIGINAL(ep->tagged)->inject(ep, buffer, len, to, tag);
}

static ssize_t tagged_receive(struct fid_ep *ep, void *buffer, size_t len, void *region,
                              fi_addr_t from, uint64_t tag, uint64_t ignore, void *context) {
    admit(ep, buffer, len, region, FI_RECV, tag | ignore, context);
    /* A payload's receive matches one tag, and a packet's matches any. */
    state_of(&ep->fid)->has_mailbox |= ignore != 0;
    state_of(&ep->fid)->has_payloads |= ignore == 0;
    return ORIGINAL(ep->tagged)->recv(ep, buffer, len, NULL, from, tag, ignore, context);
}

/* Completions */

struct held {
    struct fi_cq_tagged_entry entry;
    int reads_left;
};

/* Holds one completion back for a few reads, and gives it out behind any that follow. */
static ssize_t queue_read(struct fid_cq *queue, void *room, size_t count) {
    struct held *held = EXTRA(queue->ops);
    struct fi_cq_tagged_entry *entries = room;
    /* The provider itself asks in this way whether the queue is empty. */
    if (!count) return held->reads_left ? 0 : ORIGINAL(queue->ops)->read(queue, room, 0);
    /* A place is kept for the entry that is held. If there is only one, they take turns. */
    size_t wanted = count > 1 || held->reads_left == 1 ? count - 1 : 1;
    ssize_t read = ORIGINAL(queue->ops)->read(queue, entries, wanted);
    if (read < 0 && read != -FI_EAGAIN) return read;
    if (read < 0) read = 0;

    if (!held->reads_left && read) {
        *held = (struct held){entries[0], HOLD_FOR_READS};
        memmove(entries, entries + 1, --read * sizeof *entries);
    }
    if (held->reads_left && (read || !--held->reads_left)) {
        overtaken += read && (entries[0].flags & held->entry.flags & FI_RECV);
        held->reads_left = (size_t)read == count;
        if (!held->reads_left) entries[read++] = held->entry;
    }
    for (ssize_t i = 0; i < read; i++)
        for (size_t byte = 0; byte < sizeof(struct fi_context2); byte++)
            require(((unsigned char *)entries[i].op_context)[byte] == SCRIBBLE, "context changed");
    return read ? read : -FI_EAGAIN;
}

/* efa does not tell the sender of a long message that its receive had no room. */
static ssize_t queue_read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry,
                                uint64_t flags) {
    ssize_t read = ORIGINAL(queue->ops)->readerr(queue, entry, flags);
    require(read <= 0 || entry->err != FI_ETRUNC, "a message is truncated");
    return read;
}

/* Opening and closing */

/* Whether this thread's latest attempt to close an endpoint was refused. */
static _Thread_local bool is_refused;

static int queue_close(struct fid *fid) {
    require(!is_refused, "a refusal to close an endpoint is ignored");
    return ORIGINAL(fid->ops)->close(fid);
}

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attributes,
                      struct fid_cq **queue, void *context) {
    require(attributes->format == FI_CQ_FORMAT_TAGGED, "an unexpected format of completions");
    if (imitated() && !imitated()->allocates_queues) {
        require(!attributes->size, "the completion queue does not have the provider's size");
        if (!imitated()->has_descriptor && attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    }
    int status = ORIGINAL(domain->ops)->cq_open(domain, attributes, queue, context);
    if (status) return status;
    PATCH((*queue)->ops, sizeof(struct held))->read = queue_read;
    (*queue)->ops->readerr = queue_read_error;
    PATCH((*queue)->fid.ops, 0)->close = queue_close;
    return 0;
}

static int vector_open(struct fid_domain *domain, struct fi_av_attr *attributes,
                       struct fid_av **vector, void *context) {
    enum fi_av_type only = imitated() ? imitated()->av_type : FI_AV_UNSPEC;
    if (only && attributes->type != only) return -FI_EINVAL;
    return ORIGINAL(domain->ops)->av_open(domain, attributes, vector, context);
}

static int endpoint_bind(struct fid *fid, struct fid *object, uint64_t flags) {
    state_of(fid)->has_event_queue |= object->fclass == FI_CLASS_EQ;
    return ORIGINAL(fid->ops)->bind(fid, object, flags);
}

static int endpoint_close(struct fid *fid) {
    struct endpoint *state = state_of(fid);
    is_refused = state->regions || (state->has_payloads && state->refusals++ < REFUSED_CLOSES);
    refused += is_refused;
    /* The carrier crashes if a packet arrives as it closes, which the adapter would not. */
    if (imitated() && state->has_mailbox) return -FI_EBUSY;
    return is_refused ? -FI_EBUSY : ORIGINAL(fid->ops)->close(fid);
}

static void rename_to(char **field, const char *name) {
    free(*field);
    *field = name ? strdup(name) : NULL;
}

/* A description as the real provider gave it. */
static struct fi_info *lenient(const struct fi_info *info) {
    struct fi_info *copy = fi_dupinfo(info);
    copy->mode &= ~FI_CONTEXT2;
    copy->domain_attr->mr_mode &= ~MR_MODES;
    copy->ep_attr->mem_tag_format = 0;
    if (imitated()) rename_to(&copy->fabric_attr->prov_name, CARRIER);
    if (imitated() && copy->src_addr) {
        rename_to(&copy->domain_attr->name, "lo");
        copy->addr_format = FI_SOCKADDR_IN;
        copy->domain_attr->mr_mode = 0;
        /* Unlike an adapter, the carrier allocates its queues whole. */
        copy->tx_attr->size = copy->rx_attr->size = 256;
        /* An adapter acknowledges a packet by itself. The carrier would wait for its peer's poll. */
        copy->tx_attr->op_flags = FI_INJECT_COMPLETE;
        copy->fabric_attr->api_version = REAL(fi_version)();
    }
    return copy;
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context) {
    /* The provider opens its own connections through this table too. */
    if (info->ep_attr->type != FI_EP_RDM)
        return ORIGINAL(domain->ops)->endpoint(domain, info, ep, context);
    static atomic_int opened;
    if (imitated() && !imitated()->allocates_queues) {
        require(!imitated()->contexts || opened++ < imitated()->contexts, "no context is free");
        require(info->tx_attr->size >= 1024 && info->rx_attr->size >= 1024, "the queues are cut");
    }
    int status = ORIGINAL(domain->ops)->endpoint(domain, lenient(info), ep, context);
    if (status) return status;
    PATCH((*ep)->fid.ops, sizeof(struct endpoint))->close = endpoint_close;
    (*ep)->fid.ops->bind = endpoint_bind;
    /* Only tagged calls may be made. */
    (*ep)->msg = NULL;
    PATCH((*ep)->tagged, 0)->send = tagged_send;
    (*ep)->tagged->inject = tagged_inject;
    (*ep)->tagged->recv = tagged_receive;
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context) {
    if (imitated() && imitated()->has_slow_paths) {
        require(!(info->domain_attr->mr_mode & FI_MR_LOCAL), "the registration cache is off");
        require(!(info->caps & FI_LOCAL_COMM), "shared memory is opened too");
        require(info->fabric_attr->api_version >= FI_VERSION(1, 18), "device RDMA is off");
    }
    int status = ORIGINAL(fabric->ops)->domain(fabric, lenient(info), domain, context);
    if (status) return status;
    PATCH((*domain)->ops, 0)->endpoint = endpoint_open;
    (*domain)->ops->cq_open = queue_open;
    (*domain)->ops->av_open = vector_open;
    PATCH((*domain)->mr, 0)->reg = region_open;
    return 0;
}

/* Imitated devices */

/* A NIC lasts as long as the process, so its copies are itself. */
static int nic_close(struct fid *) { return 0; }
static int nic_control(struct fid *nic, int command, void *copy) {
    return command == FI_DUP ? (*(struct fid **)copy = nic, 0) : -FI_ENOSYS;
}

/* An offer for each of the adapter's devices. Device N is at the PCI address 0000:1N:00.0. */
static struct fi_info *devices(const struct adapter *adapter, const struct fi_info *carrier,
                               const struct fi_info *hints, uint32_t version) {
    static struct fi_ops ops = {.size = sizeof ops, .close = nic_close, .control = nic_control};
    static struct fi_bus_attr buses[4];
    static struct fid_nic nics[4];
    struct fi_info *list = NULL;
    for (int nth = adapter->devices; nth--;) {
        struct fi_info *info = fi_dupinfo(carrier);
        char name[16];
        snprintf(name, sizeof name, adapter->device_format, nth);
        rename_to(&info->fabric_attr->prov_name, adapter->name);
        rename_to(&info->domain_attr->name, name);
        info->fabric_attr->api_version = version;
        info->addr_format = FI_FORMAT_UNSPEC;
        info->domain_attr->mr_mode = adapter->mr_mode;
        info->domain_attr->av_type = adapter->av_type;
        if (adapter->has_slow_paths) {
            info->domain_attr->mr_mode |= hints->domain_attr->mr_mode & FI_MR_LOCAL;
            info->caps = hints->caps & FI_REMOTE_COMM ? info->caps & ~FI_LOCAL_COMM
                                                      : info->caps | FI_LOCAL_COMM;
        }
        buses[nth] = (struct fi_bus_attr){FI_BUS_PCI, {.pci = {.bus_id = 0x10 + nth}}};
        nics[nth] = (struct fid_nic){.fid = {FI_CLASS_NIC, NULL, &ops}, .bus_attr = &buses[nth]};
        info->nic = adapter->hides_bus ? NULL : &nics[nth];
        info->next = list;
        list = info;
    }
    return list;
}

/* The exported functions */

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    struct fi_fabric_attr asked = *attributes;
    if (imitated()) {
        asked.prov_name = (char *)CARRIER;
        asked.api_version = REAL(fi_version)();
    }
    int status = REAL(fi_fabric)(&asked, fabric, context);
    if (!status && !HIDE_MR_LOCAL) PATCH((*fabric)->ops, 0)->domain = domain_open;
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **found) {
    const struct adapter *adapter = imitated();
    const char *named = hints->fabric_attr->prov_name;
    int mr_mode = adapter ? adapter->mr_mode : MR_MODES;
    if (adapter && named && strcmp(named, adapter->name)) return -FI_ENODATA;
    enum fi_av_type av_type = hints->domain_attr->av_type;
    if (adapter && adapter->av_type && av_type && av_type != adapter->av_type) return -FI_ENODATA;
    if (!(hints->mode & FI_CONTEXT2) || ~hints->domain_attr->mr_mode & mr_mode) return -FI_ENODATA;

    struct fi_info *asked = lenient(hints);
    if (adapter) {
        rename_to(&asked->domain_attr->name, "lo");
        asked->addr_format = FI_SOCKADDR_IN;
    }
    int status = REAL(fi_getinfo)(REAL(fi_version)(), node, service, flags, asked, found);
    fi_freeinfo(asked);
    if (status || HIDE_MR_LOCAL) return status;
    for (struct fi_info *info = *found; info; info = info->next) {
        info->mode |= FI_CONTEXT2;
        info->domain_attr->mr_mode |= mr_mode;
        info->ep_attr->mem_tag_format = TAG_MASK;
        info->ep_attr->max_msg_size = MAX_MESSAGE;
        info->tx_attr->msg_order = info->rx_attr->msg_order = FI_ORDER_NONE;
    }
    if (adapter) {
        struct fi_info *carrier = *found;
        *found = devices(adapter, carrier, hints, version);
        fi_freeinfo(carrier);
    }
    return 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
uint32_t fi_version(void) { return imitated() ? FI_VERSION(1, 22) : REAL(fi_version)(); }

__attribute__((destructor)) static void write_log(void) {
    const char *path = getenv("STRICT_LIBFABRIC_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (!log) return;
    fprintf(log, "tagged %lu\novertaken %lu\nrefused %lu\n", tagged, overtaken, refused);
    fclose(log);
}
