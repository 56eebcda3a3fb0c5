// The component that Open MPI loads, and the module that it then calls.
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define TEXT(token) #token
#define SERIES(major, minor) "Open MPI v" TEXT(major) "." TEXT(minor) "."
#define BUILT_FOR SERIES(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION)

// Above that of Open MPI's own transports. It only counts once the plug-in is asked for.
enum { PRIORITY = 100 };

nw_endpoint endpoint;
opal_mutex_t lock;

// In one write, so that the lines of several ranks do not mix. Recent glibc cuts an fprintf to
// stderr into pieces of 128 bytes.
void complain(const char *what, const char *why) {
    dprintf(STDERR_FILENO, "nearwire: %s: %s\n", what, why);
}

// Every rank of the job is reachable from the start, and no other process ever is.
static int add_procs(mca_mtl_base_module_t *mtl UNUSED, size_t count, ompi_proc_t **procs) {
    for (size_t nth = 0; nth < count; nth++)
        if (procs[nth]->super.proc_name.jobid != OPAL_PROC_MY_NAME.jobid) return OMPI_ERR_UNREACH;
    return OMPI_SUCCESS;
}

static int keep_procs(mca_mtl_base_module_t *mtl UNUSED, size_t count UNUSED,
                      ompi_proc_t **procs UNUSED) {
    return OMPI_SUCCESS;
}

static int note_comm(mca_mtl_base_module_t *mtl UNUSED, ompi_communicator_t *comm UNUSED) {
    return OMPI_SUCCESS;
}

// All ranks have passed MPI_Finalize's barrier, so a peer that is lost now has missed nothing.
static int finalize(mca_mtl_base_module_t *mtl UNUSED) {
    opal_progress_unregister(progress);
    nw_close(endpoint);
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t module = {
    .mtl_max_contextid = INT_MAX,
    .mtl_max_tag = INT_MAX,
    .mtl_request_size = sizeof(request_t) - sizeof(mca_mtl_request_t),
    .mtl_add_procs = add_procs,
    .mtl_del_procs = keep_procs,
    .mtl_add_comm = note_comm,
    .mtl_del_comm = note_comm,
    .mtl_finalize = finalize,
    .mtl_send = send_blocking,
    .mtl_isend = start_send,
    .mtl_irecv = start_receive,
    .mtl_iprobe = probe,
    .mtl_improbe = claim,
    .mtl_imrecv = receive_claimed,
    .mtl_cancel = cancel,
};

// Installing the plug-in must not change the jobs that do not name it.
static bool is_asked_for(void) {
    const char *selection = ompi_mtl_base_framework.framework_selection;
    return selection && selection[0] != '^' && strstr(selection, "nearwire");
}

// Versions whose structures differ claim the same MTL interface, so Open MPI cannot tell.
static bool is_built_for_this_library(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int len;
    PMPI_Get_library_version(version, &len);
    if (strncmp(version, BUILT_FOR, strlen(BUILT_FOR)) == 0) return true;
    complain("declining: the plug-in was built for " BUILT_FOR "x, and this is", version);
    return false;
}

static int query(mca_base_module_t **offered, int *priority) {
    if (!is_asked_for() || !is_built_for_this_library()) return OMPI_ERR_NOT_AVAILABLE;
    *offered = (mca_base_module_t *)&module;
    *priority = PRIORITY;
    return OMPI_SUCCESS;
}

static mca_mtl_base_module_t *init(INIT_PARAMETERS) {
    if (open_endpoint() != NW_OK) {
        complain("declining", nw_error_message());
        return NULL;
    }
    OBJ_CONSTRUCT(&lock, opal_mutex_t);
    if (opal_progress_register(progress) != OPAL_SUCCESS) {
        complain("declining", "Open MPI has no room for a progress function");
        nw_close(endpoint);
        return NULL;
    }
    ompi_mpi_dynamics_disable("nearwire reaches only the ranks that started together");
    return &module;
}

__attribute__((visibility("default"))) mca_mtl_base_component_t mca_mtl_nearwire_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "nearwire",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_query_component = query,
    },
    .mtl_init = init,
};
