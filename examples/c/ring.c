// Passes a count around a ring of ranks. It is both C and C++.
//
//   cc ring.c $(pkg-config --cflags --libs nearwire) -o ring
//   nearwire run -n 4 -- ./ring
#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONTEXT = 0, TOKEN = 7 };

static void check(nw_result result) {
    if (result == NW_OK) return;
    fprintf(stderr, "ring: %s\n", nw_error_message());
    exit(EXIT_FAILURE);
}

int main(void) {
    nw_endpoint endpoint;
    uint32_t rank, size;
    check(nw_open(NULL, &endpoint));
    check(nw_place(endpoint, &rank, &size));

    nw_address next = {(rank + 1) % size, CONTEXT, TOKEN};
    nw_match previous = {(rank + size - 1) % size, CONTEXT, TOKEN, 0, 0};
    unsigned visits = 0;
    if (rank != 0) check(nw_recv(endpoint, &previous, &visits, sizeof visits, NULL));
    visits++;
    check(nw_send(endpoint, next, &visits, sizeof visits, 0));
    if (rank == 0) {
        check(nw_recv(endpoint, &previous, &visits, sizeof visits, NULL));
        printf("the token visited %u ranks\n", visits);
    }
    check(nw_close(endpoint));
    return EXIT_SUCCESS;
}
