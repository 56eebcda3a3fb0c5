// Checks the code that a call to nearwire returns, and shows its message if it is the wrong one.
#pragma once

#include <nearwire.h>
#include <string.h>

#include "check.h"

static inline bool is_wanted(nw_result wanted, nw_result result) {
    if (result != wanted) fprintf(stderr, "got %d: %s\n", result, nw_error_message());
    return result == wanted;
}

#define EXPECT(wanted, call) CHECK(is_wanted(wanted, call))
#define OK(call) EXPECT(NW_OK, call)
#define MESSAGE_HAS(text) CHECK(strstr(nw_error_message(), text))
