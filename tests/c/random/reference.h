// The reference matcher. It keeps no queues, and works out every match afresh from one rule: the
// receives that have not reported, in the order posted, each take the oldest message that is left.
#pragma once

#include <inttypes.h>

#include "../expect.h"

enum { MAX_RANKS = 8, MAX_MESSAGES = 1024, MAX_RECEIVES = 1024 };

typedef struct receive receive;

typedef struct {
    uint32_t source, context;
    uint64_t tag;
    size_t len;
    // Once it is claimed, the only match that finds it.
    nw_match claim;
    // The receive that has it, and whether that is past changing.
    receive *holder;
    bool is_final;
    bool is_received;
} message;

struct receive {
    nw_match match;
    uint8_t *buffer;
    size_t capacity;
    nw_request request;
    bool is_queued, is_subscription, has_packer;
    bool is_cancelled;
    // It has reported its end, or has been put back.
    bool is_over;
};

// In the order of arrival, and of posting.
static message messages[MAX_MESSAGES];
static receive receives[MAX_RECEIVES];
static size_t message_count, receive_count;
static bool has_closed[MAX_RANKS];

#define EACH_MESSAGE(it) for (message *it = messages; it < messages + message_count; it++)
#define EACH_RECEIVE(it) for (receive *it = receives; it < receives + receive_count; it++)

static bool matches(const nw_match *match, const message *it) {
    if (match->claim || it->claim.claim) return match->claim == it->claim.claim;
    return match->context == it->context && ((match->tag ^ it->tag) & ~match->ignore) == 0 &&
           (match->source == NW_ANY_SOURCE || match->source == it->source);
}

// The message that a new receive or a probe would find.
static message *oldest_free(const nw_match *match) {
    EACH_MESSAGE(it) if (!it->holder && !it->is_received && matches(match, it)) return it;
    return NULL;
}

// The oldest message from `source` that `holder` has yet to report.
static message *held_by(const receive *holder, uint32_t source) {
    EACH_MESSAGE(it) {
        if (it->holder == holder && (source == NW_ANY_SOURCE || source == it->source)) return it;
    }
    return NULL;
}

static bool is_hopeless(const nw_match *match) {
    return match->source != NW_ANY_SOURCE && has_closed[match->source];
}

// Follows every change. A message that is cut short, unpacked or subscribed to never comes back.
// Returns whether there is a new such message.
static bool rematch(void) {
    bool has_fixed = false;
    EACH_MESSAGE(it) if (!it->is_final) it->holder = NULL;
    EACH_RECEIVE(it) {
        if (it->is_over || it->is_cancelled) continue;
        message *found;
        while ((it->is_subscription || !held_by(it, NW_ANY_SOURCE)) &&
               (found = oldest_free(&it->match))) {
            found->holder = it;
            found->is_final = it->is_subscription || it->has_packer || found->len > it->capacity;
            has_fixed |= found->is_final;
        }
    }
    return has_fixed;
}

// What a receive with room for `capacity` bytes gives, if it has `found` or else has nothing.
static nw_result outcome(const nw_match *match, const message *found, size_t capacity) {
    if (found) return found->len > capacity ? NW_ERR_TRUNCATED : NW_OK;
    return is_hopeless(match) ? NW_ERR_PEER_CLOSED : NW_AGAIN;
}

// What `it` will report next, or `NW_AGAIN` if that needs another message.
static nw_result outcome_of(const receive *it) {
    const message *held = held_by(it, NW_ANY_SOURCE);
    if (it->is_cancelled && !held) return NW_ERR_CANCELLED;
    return outcome(&it->match, held, it->capacity);
}

static bool can_cancel(const receive *it) {
    if (it->is_over || it->is_cancelled) return false;
    return it->is_subscription ? !is_hopeless(&it->match) : outcome_of(it) == NW_AGAIN;
}

static unsigned number_of(const message *it) { return it - messages; }

// Checks that the status, and as much as fits in `capacity` bytes, are those of `it`.
static void check_sight(const message *it, nw_status status, const void *bytes, size_t capacity) {
    fprintf(stderr, "  source %u, tag %" PRIu64 ", %zu bytes, which should be message %u\n",
            status.source, status.tag, status.len, number_of(it));
    CHECK(status.source == it->source && status.tag == it->tag && status.len == it->len);
    CHECK(has_pattern(bytes, it->len < capacity ? it->len : capacity, number_of(it)));
}

// As `check_sight`, for a message that the program has now taken.
static void check_receipt(message *it, nw_status status, const void *bytes, size_t capacity) {
    check_sight(it, status, bytes, capacity);
    it->holder = NULL;
    it->is_received = true;
}
