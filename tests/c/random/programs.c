// Runs a random program through the C API, and checks each outcome against the reference matcher.
//
// Run as `nearwire run -n 3 -- programs SEED`. Rank 0 writes the seed and each step to stderr.
#include "choices.h"
#include "senders.h"

enum { STEPS = 600, LAST_STEPS = 30, POISON = 0x55 };

static nw_endpoint ep;
static uint32_t ranks;

static bool is_pending(const receive *it) { return !it->is_over; }
static bool has_ended(const receive *it) { return it->is_over; }
static bool is_single(const receive *it) { return !it->is_over && !it->is_subscription; }
static bool is_awaitable(const receive *it) { return !it->is_over && !it->is_queued; }
static bool is_due(const receive *it) { return !it->is_over && outcome_of(it) != NW_AGAIN; }
static bool is_due_in_queue(const receive *it) { return it->is_queued && is_due(it); }

static void trace_receive(const receive *it) {
    fprintf(stderr, "  receive %td, which should give %d\n", it - receives, outcome_of(it));
}

// A claim that no receive is using, now and then, and otherwise any match.
static nw_match match_to_receive(void) {
    EACH_MESSAGE(it) {
        if (it->claim.claim && !it->holder && !it->is_received && one_in(3)) return it->claim;
    }
    return any_match(ranks);
}

// The buffer is the program's again. At the end it must still be as this leaves it.
static void retire(receive *it) {
    it->is_over = true;
    if (it->buffer) memset(it->buffer, POISON, it->capacity);
}

static void check_end(receive *it, nw_result result, nw_status status) {
    trace_receive(it);
    CHECK(!it->is_over && result != NW_AGAIN);
    EXPECT(outcome_of(it), result);
    message *held = held_by(it, NW_ANY_SOURCE);
    if (held) check_receipt(held, status, it->buffer, it->capacity);
    retire(it);
}

static void check_completion(const nw_completion *done) {
    receive *it = done->user;
    CHECK(it->is_queued && !it->is_over);
    if (!it->is_subscription || !done->pending) {
        CHECK(!done->pending);
        check_end(it, done->result, done->status);
    } else if (done->result == NW_OK) {
        message *held = held_by(it, done->status.source);
        CHECK(held && done->view.len == held->len);
        check_receipt(held, done->status, done->view.data, done->view.len);
        OK(nw_release(done->view));
    } else {
        // Its source has gone, and its last completion follows.
        EXPECT(outcome_of(it), done->result);
        it->is_cancelled = true;
    }
}

static void send_a_message(void) {
    uint32_t source = below(ranks);
    if (has_closed[source]) return;
    message *it = &messages[message_count++];
    it->source = source;
    it->context = any_context();
    it->tag = below(TAGS);
    it->len = any_length();
    order sending = {.to = {0, it->context, it->tag}, .len = it->len, .seed = number_of(it)};
    if (one_in(3)) sending.kind = one_in(2) ? SYNCHRONOUS : LOAN;
    fprintf(stderr, "  message %u of kind %d: source %u, context %u, tag %" PRIu64 ", %zu bytes\n",
            number_of(it), sending.kind, source, it->context, it->tag, it->len);
    give_order(ep, source, sending);
}

static receive *new_receive(nw_match match, size_t capacity) {
    fprintf(stderr,
            "  receive %zu: source %d, context %u, tag %" PRIu64 " ignoring %" PRIx64
            ", claim %" PRIx64 ", room for %zu\n",
            receive_count, (int)match.source, match.context, match.tag, match.ignore, match.claim,
            capacity);
    receives[receive_count] = (receive){.match = match, .capacity = capacity};
    return &receives[receive_count++];
}

static void unpack(void *user, size_t at, void *bytes, size_t len) {
    receive *it = user;
    CHECK(at + len <= it->capacity);
    memcpy(it->buffer + at, bytes, len);
}

static void start_a_receive(void) {
    nw_match match = match_to_receive();
    receive *it = new_receive(match, any_capacity());
    CHECK((it->buffer = calloc(it->capacity + 1, 1)));
    it->is_queued = one_in(3);
    it->has_packer = one_in(10);
    void *user = it->is_queued ? it : NULL;
    if (it->has_packer) {
        nw_packer packer = {it->capacity, it, unpack};
        OK(nw_start_recv_packer(ep, &match, &packer, user, &it->request));
    } else if (one_in(5)) {
        size_t head = it->capacity < 5 ? 0 : 5;
        nw_piece pieces[] = {{it->buffer, head}, {it->buffer + head, it->capacity - head}};
        nw_layout layout = {.pieces = pieces, .piece_count = COUNT(pieces)};
        OK(nw_start_recv_layout(ep, &match, &layout, user, &it->request));
    } else {
        OK(nw_start_recv(ep, &match, it->buffer, it->capacity, user, &it->request));
    }
}

static void subscribe(void) {
    nw_match match = any_match(ranks);
    receive *it = new_receive(match, SIZE_MAX);
    it->is_queued = it->is_subscription = true;
    OK(nw_subscribe(ep, &match, it, &it->request));
}

// Makes one of the calls that receive without a request, unless it would wait for ever.
static void receive_by(nw_match match) {
    static uint8_t buffer[LONGEST];
    size_t capacity = any_capacity();
    message *found = oldest_free(&match);
    nw_result due = outcome(&match, found, capacity), result;
    nw_status status;
    nw_memory view;
    if (due == NW_AGAIN || one_in(4)) {
        result = nw_try_recv(ep, &match, buffer, capacity, one_in(2), &status);
        if (result == NW_AGAIN) return;
        EXPECT(due, result);
    } else if (found && one_in(4)) {
        OK(nw_recv_view(ep, &match, &view, &status));
        check_receipt(found, status, view.data, view.len);
        OK(nw_release(view));
        return;
    } else {
        EXPECT(due, nw_recv(ep, &match, buffer, capacity, &status));
    }
    if (found) check_receipt(found, status, buffer, capacity);
}

static void receive_now(void) { receive_by(match_to_receive()); }

static void wait_for_one(void) {
    receive *it = any_receive(is_awaitable);
    if (!it) return;
    nw_request request = it->request;
    nw_status status;
    // Whether a short wait ends in time depends on the transfer, so it is followed by a long one.
    nw_result result = nw_wait(ep, &request, short_timeout(), &status);
    if (result == NW_AGAIN && is_due(it)) result = nw_wait(ep, &request, NW_FOREVER, &status);
    if (result != NW_AGAIN) check_end(it, result, status);
    CHECK((request.endpoint == 0) == it->is_over);
}

// Waits for any of several, and then for the rest of those that are due.
static void wait_for_several(void) {
    receive *chosen[4] = {0};
    nw_request requests[COUNT(chosen)] = {{0}};
    size_t count = 0, due = 0, index;
    nw_status status;
    EACH_RECEIVE(it) {
        if (count == COUNT(chosen) || !is_awaitable(it) || one_in(2)) continue;
        due += is_due(it);
        requests[count] = it->request;
        chosen[count++] = it;
    }
    if (count > 0 && due == 0)
        EXPECT(NW_AGAIN, nw_wait_any(ep, requests, count, short_timeout(), &index, &status));
    for (; due > 0; due--) {
        nw_result result = nw_wait_any(ep, requests, count, NW_FOREVER, &index, &status);
        check_end(chosen[index], result, status);
    }
}

// Takes all that is due, so that the next step does not depend on how fast transfers are.
static void empty_the_queue(void) {
    nw_completion batch[3];
    size_t capacity = 1 + below(COUNT(batch)), count;
    bool sleeps = one_in(2), is_more_due;
    do {
        is_more_due = false;
        EACH_RECEIVE(it) is_more_due |= is_due_in_queue(it);
        OK(sleeps && is_more_due ? nw_await(ep, NULL, NULL, NULL, batch, capacity, &count)
                                 : nw_poll(ep, batch, capacity, &count));
        for (size_t nth = 0; nth < count; nth++) check_completion(&batch[nth]);
    } while (is_more_due);
}

static void only_poll(void) { OK(nw_poll(ep, NULL, 0, NULL)); }

static void put_one_back(void) {
    receive *it = any_receive(is_single);
    if (!it) return;
    trace_receive(it);
    nw_request request = it->request;
    const message *held = held_by(it, NW_ANY_SOURCE);
    bool is_refused = held && held->is_final;
    EXPECT(is_refused ? NW_ERR_INVALID : NW_OK, nw_put_back(ep, &request));
    CHECK((request.endpoint != 0) == is_refused);
    if (!is_refused) retire(it);
    // The endpoint may offer the messages of several such receives again all at once, which could
    // spare one from being cut short. The reference does not guess at that.
    if (rematch()) only_poll();
}

static void cancel_one(void) {
    receive *it = any_receive(is_pending);
    if (!it) return;
    trace_receive(it);
    bool is_cancelled;
    OK(nw_cancel(ep, it->request, &is_cancelled));
    CHECK(is_cancelled == can_cancel(it));
    it->is_cancelled |= is_cancelled;
}

static void cancel_all_in(uint32_t context) {
    size_t count, due = 0;
    OK(nw_cancel_receives(ep, &(nw_match){NW_ANY_SOURCE, context, 0, NW_ANY_TAG, 0}, &count));
    EACH_RECEIVE(it) {
        if (it->match.context != context || !can_cancel(it)) continue;
        it->is_cancelled = true;
        due++;
    }
    CHECK(count == due);
}

static void cancel_many(void) { cancel_all_in(any_context()); }

static void probe(void) {
    nw_match match = any_match(ranks);
    const message *found = oldest_free(&match);
    nw_status status;
    uint8_t start[100];
    EXPECT(outcome(&match, found, SIZE_MAX), nw_probe(ep, &match, short_timeout(), &status));
    if (!found) return;
    check_sight(found, status, NULL, 0);
    if (one_in(2)) return;
    OK(nw_peek(ep, &match, start, sizeof start, &status));
    check_sight(found, status, start, sizeof start);
}

static void claim(void) {
    nw_match match = any_match(ranks), claimed;
    message *found = oldest_free(&match);
    nw_status status;
    nw_result result = nw_claim(ep, &match, short_timeout(), &claimed, &status);
    EXPECT(outcome(&match, found, SIZE_MAX), result);
    if (!found) return;
    check_sight(found, status, NULL, 0);
    found->claim = claimed;
}

static void use_a_stale_request(void) {
    receive *it = any_receive(has_ended);
    if (!it) return;
    EXPECT(NW_ERR_HANDLE, nw_wait(ep, &it->request, 0, NULL));
    EXPECT(NW_ERR_HANDLE, nw_put_back(ep, &it->request));
    EXPECT(NW_ERR_HANDLE, nw_cancel(ep, it->request, NULL));
}

static void change_handles(void) {
    nw_endpoint old = ep;
    OK(nw_share(old, &ep));
    OK(nw_close(old));
}

static void close_a_sender(void) {
    uint32_t rank = 1 + below(ranks - 1);
    if (has_closed[rank]) return;
    fprintf(stderr, "  rank %u\n", rank);
    give_order(ep, rank, (order){.kind = CLOSE});
    has_closed[rank] = true;
}

#define STEP(weight, take) {weight, take, #take}
static const struct {
    size_t weight;
    void (*take)(void);
    const char *name;
} KINDS_OF_STEP[] = {
    STEP(130, send_a_message),
    STEP(130, start_a_receive),
    STEP(70, put_one_back),
    STEP(30, receive_now),
    STEP(25, wait_for_one),
    STEP(8, wait_for_several),
    STEP(12, empty_the_queue),
    STEP(20, only_poll),
    STEP(20, probe),
    STEP(10, claim),
    STEP(25, cancel_one),
    STEP(3, cancel_many),
    STEP(4, subscribe),
    STEP(8, use_a_stale_request),
    STEP(1, change_handles),
    STEP(1, close_a_sender),
};

static void take_steps(int count) {
    size_t total = 0;
    for (size_t nth = 0; nth < COUNT(KINDS_OF_STEP); nth++) total += KINDS_OF_STEP[nth].weight;
    while (count-- > 0) {
        size_t nth = 0, lot = below(total);
        while (lot >= KINDS_OF_STEP[nth].weight) lot -= KINDS_OF_STEP[nth++].weight;
        fprintf(stderr, "%s\n", KINDS_OF_STEP[nth].name);
        KINDS_OF_STEP[nth].take();
        rematch();
    }
}

// Every receive ends, every message that is left arrives, and then the endpoint holds no more.
static void receive_everything(void) {
    fprintf(stderr, "%s\n", __func__);
    for (uint32_t context = 0; context < CONTEXTS; context++) cancel_all_in(context);
    empty_the_queue();
    while (any_receive(is_pending)) wait_for_one();
    EACH_MESSAGE(it) {
        nw_match any = {NW_ANY_SOURCE, it->context, 0, NW_ANY_TAG, 0};
        while (!it->is_received) receive_by(it->claim.claim ? it->claim : any);
    }
    OK(nw_flush(ep));
    nw_counters left;
    OK(nw_count(ep, &left));
    CHECK(left.pending == 0 && left.unexpected == 0);
}

static void check_that_retired_buffers_are_untouched(void) {
    static uint8_t poison[LONGEST];
    memset(poison, POISON, sizeof poison);
    EACH_RECEIVE(it) {
        if (it->is_over && it->buffer) CHECK(memcmp(it->buffer, poison, it->capacity) == 0);
    }
}

int main(int argc, char **argv) {
    uint32_t rank;
    OK(nw_open(NULL, &ep));
    OK(nw_place(ep, &rank, &ranks));
    CHECK(argc == 2 && ranks >= 2 && ranks <= MAX_RANKS);
    if (rank != 0) {
        obey(ep);
        return 0;
    }
    random_state = strtoull(argv[1], NULL, 10);
    fprintf(stderr, "seed %" PRIu64 "\n", random_state);
    take_steps(STEPS);
    receive_everything();
    // The close finds operations in every state.
    take_steps(LAST_STEPS);
    close_abruptly(ep);
    check_that_retired_buffers_are_untouched();
    puts("passed");
}
