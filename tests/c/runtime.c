// What the C API offers a runtime: packers, hooks, threads and contexts. Run with no launcher.
#include <poll.h>
#include <pthread.h>

#include "expect.h"

static nw_endpoint ep;

#define TO(number) ((nw_address){.context = (number)})
#define FROM(number) (&(nw_match){.context = (number)})

static nw_completion await(const nw_request *request) {
    nw_completion completion;
    for (size_t count = 0; count == 0;)
        OK(nw_await(ep, request, NULL, NULL, &completion, 1, &count));
    return completion;
}

static void make_pattern(void *user, size_t at, void *bytes, size_t len) {
    for (size_t n = 0; n < len; n++) ((uint8_t *)bytes)[n] = pattern_at(at + n, *(unsigned *)user);
}

static void check_pattern(void *user, size_t at, void *bytes, size_t len) {
    CHECK(at == *(size_t *)user);
    for (size_t n = 0; n < len; n++) CHECK(((uint8_t *)bytes)[n] == pattern_at(at + n, 5));
    *(size_t *)user += len;
}

static void a_packer_gets_each_byte_that_fits_in_order(void) {
    for (size_t nth = 0; nth < COUNT(LENGTHS); nth++) {
        size_t len = LENGTHS[nth], arrived = 0;
        nw_request request;
        nw_packer out = {len + 1, &(unsigned){5}, make_pattern},
                  in = {len, &arrived, check_pattern};
        OK(nw_start_recv_packer(ep, FROM(0), &in, NULL, &request));
        EXPECT(NW_FINISHED, nw_start_send_packer(ep, TO(0), &out, NW_MAY_FINISH, &out, NULL));
        EXPECT(NW_ERR_TRUNCATED, nw_wait(ep, &request, NW_FOREVER, NULL));
        CHECK(arrived == len);
    }
    EXPECT(NW_ERR_INVALID, nw_start_recv_packer(ep, FROM(0), &(nw_packer){0}, &ep, NULL));
    MESSAGE_HAS("`copy`");
}

static void a_send_that_must_wait_reports_its_end(void) {
    nw_request request;
    OK(nw_start_send(ep, TO(0), "x", 1, NW_MAY_FINISH | NW_SYNCHRONOUS, &request, &request));
    OK(nw_recv(ep, FROM(0), &(char){0}, 1, NULL));
    CHECK(await(&request).user == &request);
}

static void a_closed_context_drops_its_messages(void) {
    nw_request stranded;
    OK(nw_send(ep, TO(1), "a", 1, 0));
    OK(nw_send(ep, TO(2), "b", 1, 0));
    OK(nw_start_send(ep, TO(1), "c", 1, NW_SYNCHRONOUS, NULL, &stranded));
    OK(nw_close_context(ep, 1));
    EXPECT(NW_ERR_WITHDRAWN, nw_wait(ep, &stranded, 0, NULL));
    OK(nw_send(ep, TO(1), "d", 1, 0));
    OK(nw_reopen_context(ep, 1));
    OK(nw_send(ep, TO(1), "e", 1, 0));
    for (uint32_t other = 3; other < 2000; other++) OK(nw_close_context(ep, other));
    char got[2];
    OK(nw_recv(ep, FROM(1), &got[0], 1, NULL));
    OK(nw_recv(ep, FROM(2), &got[1], 1, NULL));
    CHECK(!memcmp(got, "eb", 2));
}

static void a_withdrawn_operation_ends_whatever_its_peer_does(void) {
    nw_request send, receive;
    OK(nw_start_send(ep, TO(5), "a", 1, NW_SYNCHRONOUS, NULL, &send));
    OK(nw_start_recv(ep, FROM(6), &(char){0}, 1, &receive, &receive));
    OK(nw_withdraw(ep, send));
    OK(nw_withdraw(ep, receive));
    EXPECT(NW_ERR_CANCELLED, nw_wait(ep, &send, 0, NULL));
    CHECK(await(&receive).result == NW_ERR_CANCELLED);
    EXPECT(NW_ERR_HANDLE, nw_withdraw(ep, receive));
}

static void a_broadcast_up_to_a_capacity_gives_its_length(void) {
    nw_group world;
    size_t len = 0;
    OK(nw_world(ep, &world));
    EXPECT(NW_ERR_INVALID, nw_broadcast_up_to(ep, world, 1, "abc", 3, &len));
    EXPECT(NW_ERR_INVALID, nw_broadcast_up_to(ep, world, 0, NULL, 3, &len));
    OK(nw_broadcast_up_to(ep, world, 0, "abc", 3, NULL));
    OK(nw_broadcast_up_to(ep, world, 0, "abc", 3, &len));
    CHECK(len == 3);
}

static int rounds_left;

static bool send_in_the_end(void *user) {
    if (rounds_left > 0 && --rounds_left == 0) OK(nw_send(ep, TO(0), user, 1, 0));
    return false;
}

static bool is_over(void *user) { return rounds_left <= *(int *)user; }

static void a_wait_calls_the_hook_which_may_use_the_endpoint(void) {
    char got = 0;
    size_t count;
    OK(nw_set_hooks(ep, &(nw_hooks){.user = "h", .progress = send_in_the_end}));
    EXPECT(NW_ERR_INVALID, nw_set_hooks(ep, &(nw_hooks){0}));
    rounds_left = 3;
    OK(nw_start_recv(ep, FROM(0), &got, 1, &got, NULL));
    OK(nw_await(ep, NULL, is_over, &(int){1}, &(nw_completion){0}, 1, &count));
    CHECK(count == 0 && rounds_left == 1);
    CHECK(await(NULL).user == &got && got == 'h');
}

static void *take_turns(void *argument) {
    uint64_t me = (uintptr_t)argument;
    for (int round = 0, got; round < 2000; round++) {
        OK(nw_send(ep, (nw_address){.tag = (me + 1) % 4}, &round, sizeof round, 0));
        OK(nw_recv(ep, &(nw_match){.tag = me}, &got, sizeof got, NULL));
        CHECK(got == round);
    }
    return NULL;
}

static void threads_use_one_handle(void) {
    pthread_t threads[4];
    OK(nw_allow_threads(ep));
    for (uintptr_t n = 0; n < COUNT(threads); n++)
        CHECK(pthread_create(&threads[n], NULL, take_turns, (void *)n) == 0);
    for (size_t n = 0; n < COUNT(threads); n++) CHECK(pthread_join(threads[n], NULL) == 0);
}

static void work_makes_the_armed_descriptor_readable(void) {
    struct pollfd watched = {.events = POLLIN};
    uint64_t timeout;
    OK(nw_descriptor(ep, &watched.fd));
    EXPECT(NW_ERR_INVALID, nw_arm(ep, NULL));
    while (nw_arm(ep, &timeout) == NW_AGAIN) {}
    CHECK(0 < timeout && timeout <= 100000000 && poll(&watched, 1, 10) == 0);
    OK(nw_send(ep, TO(0), NULL, 0, 0));
    CHECK(poll(&watched, 1, 0) == 1);
    OK(nw_disarm(ep));
    CHECK(poll(&watched, 1, 0) == 0);
    OK(nw_recv(ep, FROM(0), NULL, 0, NULL));
}

int main(void) {
    OK(nw_open(NULL, &ep));
    a_packer_gets_each_byte_that_fits_in_order();
    a_send_that_must_wait_reports_its_end();
    a_withdrawn_operation_ends_whatever_its_peer_does();
    a_broadcast_up_to_a_capacity_gives_its_length();
    a_closed_context_drops_its_messages();
    a_wait_calls_the_hook_which_may_use_the_endpoint();
    work_makes_the_armed_descriptor_readable();
    threads_use_one_handle();
    work_makes_the_armed_descriptor_readable();
    OK(nw_close(ep));
    puts("passed");
}
