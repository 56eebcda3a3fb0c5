// Short receives are only noted at first. Nothing can tell until the program next waits, and by
// then their messages are usually next in their rings, and are taken straight from there.
// Whatever could tell the difference posts the noted receives first, in order.
#include "plugin.h"

// A longer message does not come in one frame, so its receive is posted at once.
enum { LONGEST = 16384, MOST = 256 };

static request_t *oldest, **end = &oldest;
static size_t noted;

static nw_result post(request_t *receive) {
    const payload_t *payload = &receive->payload;
    return nw_start_recv(endpoint, &receive->match, payload->bytes, payload->len, receive,
                         &receive->handle);
}

static void forget_oldest(void) {
    oldest = oldest->next;
    if (--noted == 0) end = &oldest;
}

nw_result post_noted(void) {
    for (; oldest; forget_oldest()) {
        nw_result result = post(oldest);
        if (result != NW_OK) return result;
    }
    return NW_OK;
}

nw_result post_or_note(request_t *receive) {
    if (receive->payload.len > LONGEST || receive->match.source == NW_ANY_SOURCE || noted == MOST) {
        nw_result result = post_noted();
        return result == NW_OK ? post(receive) : result;
    }
    receive->handle = (nw_request){0};
    receive->next = NULL;
    *end = receive;
    end = &receive->next;
    noted++;
    return NW_OK;
}

size_t receive_noted(nw_completion *batch, size_t capacity) {
    size_t count = 0;
    for (; oldest && count < capacity; forget_oldest(), count++) {
        // Lingering must not hold up a receive that is ready, or another thread.
        bool linger = count == 0 && !opal_using_threads();
        nw_completion *it = &batch[count];
        it->result = nw_try_recv(endpoint, &oldest->match, oldest->payload.bytes,
                                 oldest->payload.len, linger, &it->status);
        if (it->result != NW_OK) break;
        it->user = oldest;
        it->pending = false;
    }
    return count;
}
