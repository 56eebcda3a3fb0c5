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

// This keeps out `ompi/op/op.h`, which needs a header that is never installed.
#define OMPI_OP_H
typedef struct ompi_op_t ompi_op_t;

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/errhandler/errhandler.h"
#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/coll/base/base.h"
#include "ompi/mca/coll/base/coll_base_util.h"
#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/mca/coll/coll.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"
#include "ompi/request/request_default.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/win/win.h"
#include "opal/align.h"
#include "opal/class/opal_hash_table.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/datatype/opal_datatype_internal.h"
#include "opal/mca/memory/base/base.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/argv.h"

#if OMPI_MAJOR_VERSION == 4
#include "opal/mca/pmix/pmix.h"

#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_0_0
#define SCOPE_GLOBAL OPAL_PMIX_GLOBAL
#define HAS_DEVICES OPAL_CUDA_SUPPORT
#define ON_DEVICE CONVERTOR_CUDA
#define HAS_ULFM 0

static inline uint32_t id_of(const ompi_communicator_t *comm) { return comm->c_contextid; }

static inline int commit_and_fence(void) {
    int error = opal_pmix.commit();
    return error ? error : opal_pmix.fence(NULL, true);
}

#else
#include "ompi/mca/pml/base/pml_base_request.h"
#include "ompi/runtime/params.h"
#include "opal/mca/accelerator/base/base.h"
#include "opal/mca/pmix/pmix-internal.h"

#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_4_0
#define SCOPE_GLOBAL PMIX_GLOBAL
#define HAS_DEVICES \
    (strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null") != 0)
#define ON_DEVICE CONVERTOR_ACCELERATOR
#define HAS_ULFM OPAL_ENABLE_FT_MPI

static inline uint32_t id_of(const ompi_communicator_t *comm) { return comm->c_index; }

static inline int commit_and_fence(void) {
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {PMIX_BOOL, .data.flag = true}};
    int error = PMIx_Commit();
    return error ? error : PMIx_Fence(NULL, 0, &collect, 1);
}

#endif
#endif

#define UNUSED __attribute__((unused))
