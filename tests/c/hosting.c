// What a host runtime relies on: its own bootstrap, and clear refusals. Run with no launcher.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

enum { RANKS = 3 };

static const nw_address SELF = {0};
static const nw_match ANYTHING = {.source = NW_ANY_SOURCE, .ignore = NW_ANY_TAG};

static void null_and_stale_endpoints_are_refused(void) {
    nw_endpoint first, second;
    EXPECT(NW_ERR_HANDLE, nw_send((nw_endpoint){0}, SELF, NULL, 0, 0));
    MESSAGE_HAS("null");
    OK(nw_open(NULL, &first));
    OK(nw_close(first));
    OK(nw_open(NULL, &second));
    EXPECT(NW_ERR_HANDLE, nw_send(first, SELF, NULL, 0, 0));
    MESSAGE_HAS("closed");
    EXPECT(NW_ERR_HANDLE, nw_close(first));
    OK(nw_close(second));
}

static void null_stale_and_foreign_requests_are_refused(void) {
    nw_endpoint ep, other;
    nw_request request = {0}, foreign;
    OK(nw_open(NULL, &ep));
    OK(nw_open(NULL, &other));
    EXPECT(NW_ERR_HANDLE, nw_wait(ep, &request, 0, NULL));
    OK(nw_start_recv(ep, &ANYTHING, NULL, 0, NULL, &request));
    OK(nw_start_recv(other, &ANYTHING, NULL, 0, NULL, &foreign));
    EXPECT(NW_ERR_HANDLE, nw_cancel(ep, foreign, NULL));
    EXPECT(NW_ERR_DEADLOCK, nw_wait(ep, &request, NW_FOREVER, NULL));

    nw_request stale = request;
    OK(nw_send(ep, SELF, NULL, 0, 0));
    OK(nw_wait(ep, &request, NW_FOREVER, NULL));
    OK(nw_start_recv(ep, &ANYTHING, NULL, 0, NULL, &request));
    EXPECT(NW_ERR_HANDLE, nw_cancel(ep, stale, NULL));
    EXPECT(NW_ERR_HANDLE, nw_wait(ep, &stale, 0, NULL));
    OK(nw_close(ep));
    OK(nw_close(other));
}

static void bad_arguments_are_named(void) {
    nw_endpoint ep;
    EXPECT(NW_ERR_INVALID, nw_open(NULL, NULL));
    EXPECT(NW_ERR_INVALID, nw_open_with_store(NULL, &(nw_store){.size = 1}, &ep));
    EXPECT(NW_ERR_SETTING, nw_open((const char *[]){"STATS=1", NULL}, &ep));
    EXPECT(NW_ERR_SETTING, nw_open((const char *[]){"NEARWIRE_STATS=maybe", NULL}, &ep));
    MESSAGE_HAS("NEARWIRE_STATS");
    OK(nw_open((const char *[]){"NEARWIRE_LOAN_POOL=1M", NULL}, &ep));

    nw_memory loan;
    EXPECT(NW_ERR_POOL_EXHAUSTED, nw_loan(ep, 2 << 20, false, &loan));
    EXPECT(NW_ERR_INVALID, nw_send(ep, (nw_address){.rank = 1}, NULL, 0, 0));
    MESSAGE_HAS("rank 1 is out of range");
    EXPECT(NW_ERR_INVALID, nw_send(ep, SELF, NULL, 1, 0));
    EXPECT(NW_ERR_INVALID, nw_send(ep, SELF, "x", SIZE_MAX, 0));
    EXPECT(NW_ERR_INVALID, nw_send(ep, SELF, "x", 1, 6));
    EXPECT(NW_ERR_INVALID, nw_start_recv(ep, &ANYTHING, NULL, 0, NULL, NULL));
    MESSAGE_HAS("`request`");
    EXPECT(NW_ERR_INVALID, nw_recv(ep, NULL, NULL, 0, NULL));
    EXPECT(NW_ERR_INVALID, nw_poll(ep, NULL, 1, &(size_t){0}));
    OK(nw_poll(ep, NULL, 0, NULL));
    OK(nw_close(ep));
}

static void a_forked_child_cannot_use_the_endpoint(void) {
    nw_endpoint ep;
    int status;
    OK(nw_open(NULL, &ep));
    pid_t child = fork();
    if (child == 0) {
        EXPECT(NW_ERR_FORKED, nw_send(ep, SELF, NULL, 0, 0));
        _Exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(nw_close(ep));
}

// A rank that is a thread.
typedef struct {
    uint32_t rank;
    const char *setting;
    const void *offered;
    pthread_t thread;
} guest;

static guest guests[RANKS];
static pthread_barrier_t everyone;

static int gather(void *user, const void *mine, size_t len, void *all) {
    ((guest *)user)->offered = mine;
    pthread_barrier_wait(&everyone);
    for (int n = 0; n < RANKS; n++) memcpy((char *)all + n * len, guests[n].offered, len);
    pthread_barrier_wait(&everyone);
    return 0;
}

static nw_result join(guest *me, nw_endpoint *ep) {
    nw_allgather allgather = {me->rank, RANKS, me, gather};
    return nw_open_with_allgather((const char *[]){me->setting, NULL}, &allgather, ep);
}

static void run_guests(void *(*body)(void *), const char *last_ranks_setting) {
    pthread_barrier_init(&everyone, NULL, RANKS);
    for (uint32_t n = 0; n < RANKS; n++) {
        guests[n] = (guest){.rank = n, .setting = n == RANKS - 1 ? last_ranks_setting : NULL};
        CHECK(pthread_create(&guests[n].thread, NULL, body, &guests[n]) == 0);
    }
    for (int n = 0; n < RANKS; n++) pthread_join(guests[n].thread, NULL);
    pthread_barrier_destroy(&everyone);
}

static void *ranks_meet_through_an_allgather(void *argument) {
    guest *me = argument;
    nw_endpoint ep;
    uint32_t got;
    OK(join(me, &ep));
    nw_address next = {.rank = (me->rank + 1) % RANKS};
    OK(nw_send_recv(ep, next, &me->rank, sizeof got, &ANYTHING, &got, sizeof got, NULL));
    CHECK((got + 1) % RANKS == me->rank);
    OK(nw_close(ep));
    return NULL;
}

static void *one_ranks_bad_setting_fails_them_all(void *argument) {
    guest *me = argument;
    nw_endpoint ep;
    EXPECT(me->setting ? NW_ERR_SETTING : NW_ERR_STARTUP, join(me, &ep));
    MESSAGE_HAS("NEARWIRE_COLOUR is not a setting");
    return NULL;
}

int main(void) {
    null_and_stale_endpoints_are_refused();
    null_stale_and_foreign_requests_are_refused();
    bad_arguments_are_named();
    a_forked_child_cannot_use_the_endpoint();
    run_guests(ranks_meet_through_an_allgather, NULL);
    run_guests(one_ranks_bad_setting_fails_them_all, "NEARWIRE_COLOUR=red");
    puts("passed");
}
