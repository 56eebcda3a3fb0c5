// Point-to-point through the C API. Run as a job of two ranks, in which rank 1 dies at the end.
#include <pthread.h>
#include <signal.h>

#include "expect.h"

static nw_endpoint ep;
static uint32_t rank, peer;

static nw_address to(uint64_t tag) { return (nw_address){.rank = peer, .tag = tag}; }
#define from(wanted) (&(nw_match){.source = peer, .tag = (wanted)})

static void meet(void) {
    enum { MEETINGS = 99 };
    nw_address there = {.rank = peer, .context = MEETINGS};
    nw_match here = {.source = peer, .context = MEETINGS};
    OK(nw_send_recv(ep, there, NULL, 0, &here, NULL, 0, NULL));
}

static nw_completion next_completion(void) {
    nw_completion completion;
    for (size_t count = 0; count == 0;) OK(nw_poll(ep, &completion, 1, &count));
    return completion;
}

static void every_length_arrives_in_both_modes(void) {
    for (size_t nth = 0; nth < 2 * COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth / 2];
        uint8_t *bytes = patterned(len, rank);
        nw_status status;
        if (rank == 0) {
            OK(nw_send(ep, to(UINT64_MAX - nth), bytes, len, nth % 2 ? NW_SYNCHRONOUS : 0));
        } else {
            OK(nw_recv(ep, from(UINT64_MAX - nth), bytes, len + 1, &status));
            CHECK(status.source == 0 && status.tag == UINT64_MAX - nth && status.len == len);
            CHECK(has_pattern(bytes, len, 0) && bytes[len] == pattern_at(len, 1));
        }
        free(bytes);
    }
}

static void a_synchronous_send_waits_for_its_receive(void) {
    nw_request request;
    if (rank == 0) OK(nw_start_send(ep, to(1), "x", 1, NW_SYNCHRONOUS, NULL, &request));
    meet();
    if (rank == 0) EXPECT(NW_AGAIN, nw_wait(ep, &request, 20000000, NULL));
    meet();
    char got;
    OK(rank == 0 ? nw_wait(ep, &request, NW_FOREVER, NULL) : nw_recv(ep, from(1), &got, 1, NULL));
}

static void a_long_message_is_cut_and_its_length_given(void) {
    for (size_t nth = 1; nth < COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth], room = len / 2;
        uint8_t *out = patterned(len, rank), *in = patterned(room, 9);
        nw_status status;
        EXPECT(NW_ERR_TRUNCATED, nw_send_recv(ep, to(1), out, len, from(1), in, room, &status));
        CHECK(status.len == len && has_pattern(in, room, peer) && in[room] == pattern_at(room, 9));
        free(out), free(in);
    }
}

static void contexts_and_ignored_bits_select_messages(void) {
    OK(nw_send(ep, (nw_address){peer, UINT32_MAX, 0x15}, "a", 1, 0));
    OK(nw_send(ep, to(0x25), "b", 1, 0));
    OK(nw_send(ep, to(0x17), "c", 1, 0));
    char got[4] = "";
    nw_status status;
    OK(nw_recv(ep, &(nw_match){NW_ANY_SOURCE, 0, 0x10, 0x0f, 0}, got, 1, &status));
    OK(nw_recv(ep, &(nw_match){.source = peer, .ignore = NW_ANY_TAG}, got + 1, 1, NULL));
    OK(nw_recv(ep, &(nw_match){peer, UINT32_MAX, 0x15, 0, 0}, got + 2, 1, NULL));
    CHECK(!strcmp(got, "cba") && status.source == peer && status.tag == 0x17);
}

static void waits_take_any_request_or_all(void) {
    int got[3] = {0}, sent[3] = {10, 11, 12};
    nw_request requests[5];
    nw_status statuses[5];
    size_t index;
    for (int n = 0; n < 3; n++) OK(nw_start_recv(ep, from(n), &got[n], 4, NULL, &requests[n]));
    EXPECT(NW_AGAIN, nw_wait_any(ep, requests, 3, 0, &index, NULL));
    meet();
    OK(nw_send(ep, to(1), &sent[1], 4, 0));
    OK(nw_wait_any(ep, requests, 3, NW_FOREVER, &index, statuses));
    CHECK(index == 1 && got[1] == 11 && statuses[0].tag == 1 && requests[1].endpoint == 0);
    meet();
    OK(nw_start_send(ep, to(2), &sent[2], 4, 0, NULL, &requests[3]));
    OK(nw_start_send(ep, to(0), &sent[0], 4, NW_SYNCHRONOUS, NULL, &requests[4]));
    OK(nw_wait_all(ep, requests, 5, statuses));
    CHECK(!memcmp(got, sent, sizeof got) && statuses[2].tag == 2);
}

static void after_a_flush_every_send_has_finished(void) {
    uint8_t *bytes[COUNT(LENGTHS)];
    nw_request requests[COUNT(LENGTHS)];
    for (size_t nth = 0; nth < COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth];
        bytes[nth] = patterned(len, rank);
        if (rank == 0) {
            OK(nw_start_send(ep, to(1), bytes[nth], len, 0, NULL, &requests[nth]));
        } else {
            OK(nw_recv(ep, from(1), bytes[nth], len, NULL));
            CHECK(has_pattern(bytes[nth], len, 0));
        }
    }
    OK(nw_flush(ep));
    for (size_t nth = COUNT(LENGTHS); nth-- > 0;) {
        memset(bytes[nth], 0, LENGTHS[nth]);
        if (rank == 0) OK(nw_wait(ep, &requests[nth], 0, NULL));
        free(bytes[nth]);
    }
}

static void completions_come_back_under_their_pointers(void) {
    enum { MANY = 1000 };
    static int sent[MANY], got[MANY];
    for (int n = 0; n < MANY; n++) {
        sent[n] = n + 1;
        OK(nw_start_send(ep, to(n), &sent[n], sizeof(int), 0, &sent[n], NULL));
        OK(nw_start_recv(ep, from(n), &got[n], sizeof(int), &got[n], NULL));
    }
    nw_completion batch[7];
    for (size_t left = 2 * MANY, count; left > 0; left -= count) {
        OK(nw_poll(ep, batch, COUNT(batch), &count));
        for (nw_completion *it = batch; it < batch + count; it++) {
            int *slot = it->user;
            CHECK(it->result == NW_OK && !it->pending && *slot == (int)it->status.tag + 1);
            *slot = 0;
        }
    }
}

static void a_cancelled_receive_leaves_the_message(void) {
    char got = '-';
    nw_request request;
    bool cancelled;
    size_t count;
    OK(nw_start_recv(ep, from(1), &got, 1, NULL, &request));
    OK(nw_cancel(ep, request, &cancelled));
    EXPECT(NW_ERR_CANCELLED, nw_wait(ep, &request, 0, NULL));
    OK(nw_start_recv(ep, from(1), &got, 1, &got, NULL));
    OK(nw_cancel_receives(ep, &(nw_match){.source = NW_ANY_SOURCE, .ignore = NW_ANY_TAG}, &count));
    CHECK(cancelled && count == 1 && next_completion().result == NW_ERR_CANCELLED);
    meet();
    OK(nw_send(ep, to(1), "x", 1, 0));
    meet();
    CHECK(got == '-');
    OK(nw_start_recv(ep, from(1), &got, 1, NULL, &request));
    OK(nw_cancel(ep, request, &cancelled));
    OK(nw_wait(ep, &request, NW_FOREVER, NULL));
    CHECK(!cancelled && got == 'x');
}

static void only_a_receive_can_be_put_back(void) {
    char got = '-';
    nw_request send, subscription, receive;
    OK(nw_start_send(ep, to(1), "x", 1, NW_SYNCHRONOUS, NULL, &send));
    OK(nw_subscribe(ep, from(2), &subscription, &subscription));
    EXPECT(NW_ERR_INVALID, nw_put_back(ep, &send));
    EXPECT(NW_ERR_INVALID, nw_put_back(ep, &subscription));
    EXPECT(NW_ERR_INVALID, nw_put_back(ep, NULL));
    meet();
    OK(nw_start_recv(ep, from(1), &got, 1, &got, &receive));
    OK(nw_put_back(ep, &receive));
    EXPECT(NW_ERR_HANDLE, nw_put_back(ep, &receive));
    OK(nw_wait(ep, &send, NW_FOREVER, NULL));
    OK(nw_cancel(ep, subscription, NULL));
    CHECK(next_completion().user == &subscription);
    got = '-';
    OK(nw_recv(ep, from(1), &got, 1, NULL));
    CHECK(got == 'x');
}

static void a_claimed_message_is_seen_by_its_claim_alone(void) {
    char got[6] = "";
    nw_status status;
    nw_match claimed;
    OK(nw_send(ep, to(1), "hello", 5, 0));
    OK(nw_probe(ep, from(1), NW_FOREVER, &status));
    OK(nw_peek(ep, from(1), got, 2, NULL));
    CHECK(status.len == 5 && !strcmp(got, "he"));
    OK(nw_claim(ep, from(1), 0, &claimed, NULL));
    EXPECT(NW_AGAIN, nw_probe(ep, from(1), 0, NULL));
    OK(nw_recv(ep, &claimed, got, 5, &status));
    CHECK(!strcmp(got, "hello") && status.source == peer);
    EXPECT(NW_ERR_INVALID, nw_recv(ep, &claimed, got, 5, NULL));
}

static void a_column_lands_in_a_list_of_pieces(void) {
    enum { ROWS = 30000 };
    static int matrix[ROWS][3], head[10], tail[ROWS - 10];
    for (int row = 0; row < ROWS; row++) matrix[row][1] = row;
    nw_piece whole = {&matrix[0][1], sizeof matrix - sizeof(int)};
    nw_piece parts[] = {{head, sizeof head}, {NULL, 0}, {tail, sizeof tail}};
    nw_stride down = {ROWS, sizeof *matrix};
    nw_layout column = {&whole, 1, sizeof(int), &down, 1}, list = {parts, 3, 0, NULL, 0};
    nw_request requests[2];
    OK(nw_start_recv_layout(ep, from(1), &list, NULL, &requests[0]));
    OK(nw_start_send_layout(ep, to(1), &column, 0, NULL, &requests[1]));
    memset(parts, 0, sizeof parts);
    OK(nw_wait_all(ep, requests, 2, NULL));
    for (int row = 0; row < ROWS; row++) CHECK((row < 10 ? head[row] : tail[row - 10]) == row);
    down.count++;
    EXPECT(NW_ERR_INVALID, nw_start_send_layout(ep, to(1), &column, 0, NULL, requests));
}

static void a_list_can_be_sent_to_the_rank_itself(void) {
    char got[7] = "";
    nw_layout list = {.pieces = (nw_piece[]){{"abc", 3}, {"def", 3}}, .piece_count = 2};
    nw_request request;
    OK(nw_start_send_layout(ep, (nw_address){.rank = rank}, &list, NW_SYNCHRONOUS, NULL, &request));
    OK(nw_recv(ep, &(nw_match){.source = rank}, got, 6, NULL));
    OK(nw_wait(ep, &request, NW_FOREVER, NULL));
    CHECK(!strcmp(got, "abcdef"));
}

static void a_try_moves_a_message_or_does_nothing(void) {
    enum { ROUNDS = 1000 };
    int got = -1;
    EXPECT(NW_AGAIN, nw_try_recv(ep, from(1), &got, sizeof got, true, NULL));
    meet();
    for (int n = 0; n < ROUNDS; n++) {
        if (nw_try_send(ep, to(1), &n, sizeof n) != NW_OK) OK(nw_send(ep, to(1), &n, sizeof n, 0));
        if (nw_try_recv(ep, from(1), &got, sizeof got, true, NULL) != NW_OK)
            OK(nw_recv(ep, from(1), &got, sizeof got, NULL));
        CHECK(got == n);
    }
}

static void a_loan_arrives_as_a_view(void) {
    enum { LEN = 200000, CONTEXT = 5 };
    nw_memory memory;
    if (rank == 0) {
        OK(nw_loan(ep, LEN, true, &memory));
        for (size_t at = 0; at < LEN; at++) ((uint8_t *)memory.data)[at] = pattern_at(at, 3);
        OK(nw_send_loan(ep, (nw_address){peer, CONTEXT, 1}, memory));
    } else {
        OK(nw_recv_view(ep, &(nw_match){peer, CONTEXT, 1, 0, 0}, &memory, NULL));
        CHECK(memory.len == LEN && has_pattern(memory.data, LEN, 3));
        EXPECT(NW_ERR_HANDLE, nw_send_loan(ep, to(1), memory));
        OK(nw_release(memory));
    }
    EXPECT(NW_ERR_HANDLE, nw_release(memory));
}

static void a_subscription_gets_each_message_in_order(void) {
    nw_request subscription;
    OK(nw_subscribe(ep, from(1), &subscription, &subscription));
    for (size_t nth = 0; nth < COUNT(LENGTHS); nth++) {
        uint8_t *bytes = patterned(LENGTHS[nth], 4);
        OK(nw_send(ep, to(1), bytes, LENGTHS[nth], 0));
        free(bytes);
    }
    for (size_t nth = 0; nth < COUNT(LENGTHS); nth++) {
        nw_completion it = next_completion();
        CHECK(it.user == &subscription && it.pending && it.view.len == LENGTHS[nth]);
        CHECK(has_pattern(it.view.data, it.view.len, 4));
        OK(nw_release(it.view));
    }
    OK(nw_cancel(ep, subscription, NULL));
    nw_completion last = next_completion();
    CHECK(last.result == NW_ERR_CANCELLED && !last.pending);
}

typedef struct {
    nw_endpoint handle;
    uint64_t tag;
    pthread_t thread;
} talker;

static void *talk(void *argument) {
    talker *me = argument;
    for (uint64_t round = 0, got; round < 300; round++) {
        uint64_t sent = round << 8 | me->tag;
        OK(nw_send_recv(me->handle, to(me->tag), &sent, 8, from(me->tag), &got, 8, NULL));
        CHECK(got == sent);
    }
    OK(nw_close(me->handle));
    return NULL;
}

static void threads_use_shared_handles(void) {
    talker talkers[3];
    for (talker *it = talkers; it < talkers + COUNT(talkers); it++) {
        it->tag = it - talkers;
        OK(nw_share(ep, &it->handle));
        CHECK(pthread_create(&it->thread, NULL, talk, it) == 0);
    }
    for (size_t n = 0; n < COUNT(talkers); n++) CHECK(pthread_join(talkers[n].thread, NULL) == 0);
}

static void the_counters_name_the_transport(const char *transport) {
    nw_counters counters;
    OK(nw_count(ep, &counters));
    bool shm = !strcmp(transport, "shm");
    CHECK((counters.shm_sent > 1000) == shm && (counters.fabric_sent > 1000) == !shm);
}

static void a_dead_peer_is_an_error_and_a_wildcard_goes_on(void) {
    char got;
    nw_status status;
    nw_match anyone = {.source = NW_ANY_SOURCE, .tag = 1};
    if (rank == 1) {
        OK(nw_recv(ep, from(2), NULL, 0, NULL));
        raise(SIGKILL);
    }
    OK(nw_start_recv(ep, &anyone, &got, 1, &got, NULL));
    OK(nw_send(ep, to(2), NULL, 0, 0));
    nw_completion news = next_completion();
    CHECK(news.result == NW_ERR_PEER_FAILED && news.pending && news.status.source == 1);
    MESSAGE_HAS("rank 1 on ");
    OK(nw_send(ep, (nw_address){.rank = 0, .tag = 1}, "x", 1, 0));
    CHECK(next_completion().result == NW_OK && got == 'x');

    // A send that fails neither loses the message that its receive has, nor waits for one.
    nw_match myself = {.source = 0};
    OK(nw_send(ep, (nw_address){.rank = 0}, "y", 1, 0));
    EXPECT(NW_ERR_PEER_FAILED, nw_send_recv(ep, to(1), NULL, 0, &myself, &got, 1, &status));
    CHECK(status.source == 0 && status.len == 1 && got == 'y');
    EXPECT(NW_ERR_PEER_FAILED, nw_send_recv(ep, to(1), NULL, 0, &myself, &got, 1, &status));
    CHECK(status.source == NW_ANY_SOURCE);

    EXPECT(NW_ERR_PEER_FAILED, nw_recv(ep, from(1), &got, 1, &status));
    uint32_t failed[2];
    size_t count;
    OK(nw_failures(ep, failed, COUNT(failed), &count));
    CHECK(status.source == 1 && count == 1 && failed[0] == 1);
}

// The sends that failed earlier have said so themselves, and are not counted again.
static void a_close_names_the_failed_send_that_nobody_waited_for(void) {
    nw_request request;
    OK(nw_start_send(ep, to(7), "abc", 3, 0, NULL, &request));
    OK(nw_flush(ep));
    EXPECT(NW_ERR_UNDELIVERED, nw_close(ep));
    MESSAGE_HAS("1 sends were not delivered; 3 bytes to rank 1 with tag 7");
}

int main(int argc, char **argv) {
    uint32_t size;
    OK(nw_open(NULL, &ep));
    OK(nw_place(ep, &rank, &size));
    CHECK(argc == 2 && size == 2);
    peer = 1 - rank;

    void (*const tests[])(void) = {
        every_length_arrives_in_both_modes,
        a_synchronous_send_waits_for_its_receive,
        a_long_message_is_cut_and_its_length_given,
        contexts_and_ignored_bits_select_messages,
        waits_take_any_request_or_all,
        after_a_flush_every_send_has_finished,
        completions_come_back_under_their_pointers,
        a_cancelled_receive_leaves_the_message,
        only_a_receive_can_be_put_back,
        a_claimed_message_is_seen_by_its_claim_alone,
        a_column_lands_in_a_list_of_pieces,
        a_list_can_be_sent_to_the_rank_itself,
        a_try_moves_a_message_or_does_nothing,
        a_loan_arrives_as_a_view,
        a_subscription_gets_each_message_in_order,
        threads_use_shared_handles,
    };
    for (size_t nth = 0; nth < COUNT(tests); nth++) {
        tests[nth]();
        meet();
    }
    the_counters_name_the_transport(argv[1]);
    a_dead_peer_is_an_error_and_a_wildcard_goes_on();
    a_close_names_the_failed_send_that_nobody_waited_for();
    puts("passed");
}
