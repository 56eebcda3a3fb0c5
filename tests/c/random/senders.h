// The ranks that send. Rank 0 orders each message, and waits to hear that it is on its way. So it
// knows the order of arrival, while the payloads of long messages move at their own pace.
#pragma once

#include "../expect.h"

// No random receive is in this context.
enum { ORDERS = 99 };

typedef struct {
    enum { STANDARD, SYNCHRONOUS, LOAN, CLOSE } kind;
    nw_address to;
    size_t len;
    unsigned seed;
} order;

// Nobody waits for the send, so its bytes are never freed. The close says if it has failed.
static void start_sending(nw_endpoint ep, const order *it) {
    uint8_t *bytes = patterned(it->len, it->seed);
    if (it->kind == LOAN) {
        nw_memory loan;
        OK(nw_loan(ep, it->len, true, &loan));
        memcpy(loan.data, bytes, it->len);
        OK(nw_send_loan(ep, it->to, loan));
    } else {
        uint32_t flags = it->kind == SYNCHRONOUS ? NW_SYNCHRONOUS : 0;
        OK(nw_start_send(ep, it->to, bytes, it->len, flags, NULL, &(nw_request){0}));
    }
}

// Returns once the message has arrived, or `rank` has closed.
static void give_order(nw_endpoint ep, uint32_t rank, order it) {
    if (rank == 0) {
        start_sending(ep, &it);
        return;
    }
    OK(nw_send(ep, (nw_address){.rank = rank, .context = ORDERS}, &it, sizeof it, 0));
    nw_match answer = {.source = rank, .context = ORDERS};
    EXPECT(it.kind == CLOSE ? NW_ERR_PEER_CLOSED : NW_OK, nw_recv(ep, &answer, NULL, 0, NULL));
}

// Closes while receivers may be closing too, which is the one excuse for an undelivered send.
static void close_abruptly(nw_endpoint ep) {
    nw_result closed = nw_close(ep);
    CHECK(closed == NW_OK || closed == NW_ERR_UNDELIVERED);
}

// Carries out orders until one says to close, or rank 0 has closed.
static void obey(nw_endpoint ep) {
    order it;
    nw_result result;
    while ((result = nw_recv(ep, &(nw_match){.context = ORDERS}, &it, sizeof it, NULL)) == NW_OK) {
        if (it.kind == CLOSE) {
            OK(nw_close(ep));
            return;
        }
        start_sending(ep, &it);
        OK(nw_send(ep, (nw_address){.context = ORDERS}, NULL, 0, 0));
    }
    EXPECT(NW_ERR_PEER_CLOSED, result);
    close_abruptly(ep);
}
