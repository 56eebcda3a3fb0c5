// Start-up through Open MPI's own PMIx client, so the plug-in starts wherever Open MPI does.
#include <stdio.h>
#include <string.h>

#include "plugin.h"

typedef struct {
    char text[64];
} full_key_t;

static full_key_t qualify(const char *key) {
    full_key_t full;
    snprintf(full.text, sizeof full.text, "nearwire.%s", key);
    return full;
}

static int put(void *user UNUSED, const char *key, const void *value, size_t len) {
    full_key_t full = qualify(key);
    int error;
    OPAL_MODEX_SEND_STRING(error, SCOPE_GLOBAL, full.text, value, len);
    return error;
}

static int barrier(void *user UNUSED) { return commit_and_fence(); }

static int get(void *user UNUSED, uint32_t rank, const char *key, void *value, size_t *len) {
    opal_process_name_t owner = {.jobid = OPAL_PROC_MY_NAME.jobid, .vpid = rank};
    full_key_t full = qualify(key);
    uint8_t *found = NULL;
    int error;
    OPAL_MODEX_RECV_STRING(error, full.text, &owner, &found, len);
    // nearwire refuses a longer one by its length.
    if (found && *len <= NW_MAX_VALUE) memcpy(value, found, *len);
    free(found);
    return error;
}

static int gather_alone(void *user UNUSED, const void *mine, size_t len, void *all) {
    memcpy(all, mine, len);
    return 0;
}

nw_result open_endpoint(void) {
    uint32_t rank = OPAL_PROC_MY_NAME.vpid, size = ompi_process_info.num_procs;
    // A program started with no launcher has no PMIx server.
    if (size == 1)
        return nw_open_with_allgather(NULL, &(nw_allgather){0, 1, NULL, gather_alone}, &endpoint);
    return nw_open_with_store(NULL, &(nw_store){rank, size, NULL, put, barrier, get}, &endpoint);
}
