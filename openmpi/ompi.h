// Open MPI's internal headers, and all that differs between the versions supported.
#pragma once

#include <mpi.h>

#if (OMPI_MAJOR_VERSION != 4 || OMPI_MINOR_VERSION != 1) && \
    (OMPI_MAJOR_VERSION != 5 || OMPI_MINOR_VERSION != 0)
#error "The plug-in supports Open MPI 4.1 and 5.0. Set MPICC to the mpicc of one of those."
#elif !__has_include("opal_config.h")
#error "This Open MPI has no internal headers. Set OMPI_SOURCE to the tree in which it was built."
#elif OMPI_MAJOR_VERSION == 5 && !__has_include("opal/mca/threads/pthreads/threads_pthreads.h")
#error "Open MPI 5 leaves some headers uninstalled. Set OMPI_SOURCE to its unpacked source."
#else

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/errhandler/errhandler.h"
#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/mtl/mtl.h"
#include "ompi/message/message.h"
#include "ompi/runtime/mpiruntime.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/runtime/opal_progress.h"

#if OMPI_MAJOR_VERSION == 4
#include "opal/mca/pmix/pmix.h"

#define INIT_PARAMETERS bool progress_threads UNUSED, bool mpi_threads UNUSED
#define SCOPE_GLOBAL OPAL_PMIX_GLOBAL
#define is_on_device(convertor) false // opal_convertor_need_buffers() covers this

static inline uint32_t id_of(const ompi_communicator_t *comm) { return comm->c_contextid; }

static inline int commit_and_fence(void) {
    int error = opal_pmix.commit();
    return error ? error : opal_pmix.fence(NULL, true);
}

#else
#include "opal/mca/pmix/pmix-internal.h"

#define INIT_PARAMETERS bool progress_threads UNUSED, bool mpi_threads UNUSED, bool *devices UNUSED
#define SCOPE_GLOBAL PMIX_GLOBAL
#define is_on_device opal_convertor_on_device

static inline uint32_t id_of(const ompi_communicator_t *comm) { return comm->c_index; }

static inline int commit_and_fence(void) {
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {PMIX_BOOL, .data.flag = true}};
    int error = PMIx_Commit();
    return error ? error : PMIx_Fence(NULL, 0, &collect, 1);
}

#endif
#endif

#define UNUSED __attribute__((unused))
