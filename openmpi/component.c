// The component that Open MPI loads, and the module that it then calls.
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ulfm.h"

#define TEXT(token) #token
#define SERIES(major, minor) "Open MPI v" TEXT(major) "." TEXT(minor) "."
#define BUILT_FOR SERIES(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION)

// Above that of Open MPI's own PMLs. Open MPI only tries this one if a job names it.
enum { PRIORITY = 100 };

nw_endpoint endpoint;
static ompi_request_fns_t stock_functions;

// In one write, so that the lines of several ranks do not mix. Recent glibc cuts an fprintf to
// stderr into pieces of 128 bytes.
void complain(const char *what, const char *why) {
    dprintf(STDERR_FILENO, "nearwire: %s: %s\n", what, why);
}

__attribute__((cold)) int mpi_error(nw_result result) {
    // A lost peer fails many operations in a row, and one line is enough.
    static _Thread_local char last[256];
    const char *reason = nw_error_message();
    // A receive that the program has forgotten fails as its peer leaves MPI_Finalize. Under fault
    // tolerance, the last barrier comes earlier in that call.
    int leaving = uses_ulfm() ? OMPI_MPI_STATE_FINALIZE_STARTED
                              : OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT;
    bool is_harmless = ompi_mpi_state >= leaving && result == NW_ERR_PEER_CLOSED;
    if (!is_harmless && strncmp(last, reason, sizeof last - 1) != 0) complain("error", reason);
    strncpy(last, reason, sizeof last - 1);
#if HAS_ULFM
    if (uses_ulfm() && is_loss(result)) return MPI_ERR_PROC_FAILED;
#endif
    return result == NW_ERR_SYSTEM ? MPI_ERR_NO_MEM : MPI_ERR_OTHER;
}

// Every rank of the job is reachable from the start, and no other process ever is.
int add_procs(ompi_proc_t **procs, size_t count) {
    for (size_t nth = 0; nth < count; nth++)
        if (procs[nth]->super.proc_name.jobid != OPAL_PROC_MY_NAME.jobid) return OMPI_ERR_UNREACH;
    return OMPI_SUCCESS;
}

static int keep_procs(ompi_proc_t **procs UNUSED, size_t count UNUSED) { return OMPI_SUCCESS; }

void enable_messages(void) {
    has_devices = HAS_DEVICES;
    ompi_mpi_dynamics_disable("nearwire reaches only the ranks that started together");
}

static int enable(bool on UNUSED) {
    enable_messages();
    ompi_request_functions = request_functions;
    return offer_collectives();
}

static int dump(ompi_communicator_t *comm UNUSED, int verbose UNUSED) {
    return OMPI_ERR_NOT_SUPPORTED;
}

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = keep_procs,
    .pml_enable = enable,
    .pml_progress = progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
    .pml_irecv_init = pml_irecv_init,
    .pml_irecv = pml_irecv,
    .pml_recv = pml_recv,
    .pml_isend_init = pml_isend_init,
    .pml_isend = pml_isend,
    .pml_send = pml_send,
    .pml_iprobe = pml_iprobe,
    .pml_probe = pml_probe,
    .pml_start = start_requests,
    .pml_improbe = pml_improbe,
    .pml_mprobe = pml_mprobe,
    .pml_imrecv = pml_imrecv,
    .pml_mrecv = pml_mrecv,
    .pml_dump = dump,
    .pml_max_contextid = ID_MASK,
    .pml_max_tag = INT_MAX,
};

// Open MPI tries only the first PML of a list. If the list names this one, it is made to try all,
// so that `--mca pml nearwire,ob1` can fall back.
static int open_component(void) {
    const char *selection = ompi_pml_base_framework.framework_selection;
    if (!selection || selection[0] == '^' || !strchr(selection, ',')) return OMPI_SUCCESS;
    char **names = opal_argv_split(selection, ',');
    for (char **name = names; name && *name; name++)
        opal_pointer_array_add(&mca_pml_base_pml, *name);
    free(names);
    return OMPI_SUCCESS;
}

// Versions whose structures differ may claim the same interface, so Open MPI cannot tell.
static bool is_built_for_this_library(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int len;
    PMPI_Get_library_version(version, &len);
    if (strncmp(version, BUILT_FOR, strlen(BUILT_FOR)) == 0) return true;
    complain("declining: the plug-in was built for " BUILT_FOR "x, and this is", version);
    return false;
}

// All ranks have passed MPI_Finalize's barrier, so a peer that is lost now has missed nothing.
static int finalize(void) {
    ompi_request_functions = stock_functions;
    opal_progress_unregister(progress);
    nw_close(endpoint);
#if HAS_ULFM
    if (uses_ulfm()) close_tracking();
#endif
    close_requests();
    close_started_collectives();
    close_communicators();
    mca_base_framework_close(&opal_memory_base_framework);
    return OMPI_SUCCESS;
}

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool threads) {
    nw_hooks hooks = {NULL, progress_others, describe_envelope, ends_with};
    size_t request_size = sizeof(request_t);
    if (!is_built_for_this_library()) return NULL;
    // Opened later, Open MPI's memory hooks would replace libfabric's, and leave its registration
    // cache stale.
    mca_base_framework_open(&opal_memory_base_framework, 0);
    stock_functions = ompi_request_functions;
    open_communicators();
#if HAS_ULFM
    if (uses_ulfm()) {
        open_tracking();
        use_ulfm(&module);
        request_size = sizeof(tracked_t);
        hooks.ends = NULL;
    }
#endif
    open_requests(request_size);
    open_started_collectives();
    // Open MPI's failure detector may start a thread of its own, which polls.
    bool is_shared = threads || uses_ulfm();
    if (open_endpoint() != NW_OK || nw_set_hooks(endpoint, &hooks) != NW_OK ||
        (is_shared && nw_allow_threads(endpoint) != NW_OK)) {
        complain("declining", nw_error_message());
        finalize();
        return NULL;
    }
    // One-sided calls need Open MPI's own transports, which 5.0 leaves the PML to start.
    mca_bml_base_init(progress_threads, threads);
    *priority = PRIORITY;
    return &module;
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_nearwire_component = {
    .pmlm_version = {
        PML_VERSION,
        .mca_component_name = "nearwire",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_open_component = open_component,
    },
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};
