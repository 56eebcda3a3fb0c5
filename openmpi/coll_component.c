// How Open MPI comes to choose the coll component. It has no file of its own: the PML adds it to
// Open MPI's list once that PML is selected, so the two are always found and used together.
#include <string.h>

#include "coll.h"

// Above Open MPI's own algorithms, and below its monitoring.
enum { PRIORITY = 80 };

// Modules are enabled from the lowest priority up, so the communicator has the best of the others.
static int enable(mca_coll_base_module_t *module, ompi_communicator_t *comm) {
    coll_t *coll = (coll_t *)module;
#define KEEP_BELOW(name)                                             \
    if (!comm->c_coll->coll_##name) return OMPI_ERR_NOT_FOUND;       \
    coll->below.name = comm->c_coll->coll_##name;                    \
    coll->below.name##_module = comm->c_coll->coll_##name##_module; \
    OBJ_RETAIN(coll->below.name##_module);
    EACH_SHARED(KEEP_BELOW)
    return OMPI_SUCCESS;
}

#define SWAP(one, other)             \
    do {                             \
        __typeof__(one) first = one; \
        one = other, other = first;  \
    } while (0)

// A component may give up on a communicator in the middle of a call, as `han` does. It then puts
// its own fallback in the table, if it finds itself there, and repeats the call through the table.
// So it must be in the table while it runs, and whatever it leaves there serves from then on. Each
// module's reference moves with its pointer.
void exchange_with_below(coll_t *coll, ompi_communicator_t *comm) {
#define EXCHANGE(name)                                 \
    SWAP(coll->below.name, comm->c_coll->coll_##name); \
    SWAP(coll->below.name##_module, comm->c_coll->coll_##name##_module);
    EACH_SHARED_BLOCKING(EXCHANGE)
}

static void construct(coll_t *coll) {
    memset(coll->groups, 0, sizeof coll->groups);
    coll->losses = 0;
    memset(&coll->below, 0, sizeof coll->below);
    coll->super.coll_module_enable = enable;
#define SERVE(name) coll->super.coll_##name = coll_##name;
    EACH_MOVE(SERVE)
    EACH_SHARED(SERVE)
}

static void destruct(coll_t *coll) {
    for (int nth = 0; nth < 2; nth++)
        if (coll->groups[nth].is_made) nw_free_group(endpoint, coll->groups[nth].group);
#define RELEASE_BELOW(name) \
    if (coll->below.name##_module) OBJ_RELEASE(coll->below.name##_module);
    EACH_SHARED(RELEASE_BELOW)
}

static OBJ_CLASS_INSTANCE(coll_t, mca_coll_base_module_t, construct, destruct);

static mca_coll_base_module_t *query(ompi_communicator_t *comm, int *priority) {
    if (OMPI_COMM_IS_INTER(comm) || ompi_comm_size(comm) == 1) return NULL;
    *priority = PRIORITY;
    return (mca_coll_base_module_t *)OBJ_NEW(coll_t);
}

static const mca_coll_base_component_t component = {
    .collm_version = {
        COLL_VERSION,
        .mca_component_name = "nearwire",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
    },
    .collm_comm_query = query,
};

// Whether `--mca coll` lists the components to use, or lists this among those to leave out.
static bool is_left_out(void) {
    const char *selection = ompi_coll_base_framework.framework_selection;
    if (!selection || !*selection) return false;
    bool is_out = selection[0] != '^';
    char **names = opal_argv_split(selection + strspn(selection, "^"), ',');
    for (char **name = names; name && *name; name++) is_out |= strcmp(*name, "nearwire") == 0;
    opal_argv_free(names);
    return is_out;
}

int offer_collectives(void) {
    if (is_left_out()) return OMPI_SUCCESS;
    mca_base_component_list_item_t *item = OBJ_NEW(mca_base_component_list_item_t);
    if (!item) return OMPI_ERR_OUT_OF_RESOURCE;
    item->cli_component = &component.collm_version;
    opal_list_append(&ompi_coll_base_framework.framework_components, &item->super);
    return OMPI_SUCCESS;
}
