// The random choices of a program, which its seed decides.
#pragma once

#include "reference.h"

// A few of each, so that receives often compete for a message.
enum { CONTEXTS = 2, TAGS = 4 };

// Empty, short, one frame, several frames, and a rendezvous that takes several polls.
static const size_t SIZES[] = {0, 8, 8, 1000, 50000, 400001};
enum { LONGEST = 400001 };

static uint64_t random_state;

// SplitMix64, which gives the same numbers with every C library.
static size_t below(size_t limit) {
    uint64_t bits = random_state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % limit;
}

static bool one_in(size_t chances) { return below(chances) == 0; }
static size_t any_length(void) { return SIZES[below(COUNT(SIZES))]; }
static size_t any_capacity(void) { return one_in(6) ? any_length() : LONGEST; }
static uint32_t any_context(void) { return one_in(8) ? below(CONTEXTS) : 0; }
static uint64_t short_timeout(void) { return one_in(2) ? 0 : 20000; }

static nw_match any_match(uint32_t ranks) {
    static const uint64_t IGNORED[] = {0, 1, 2, NW_ANY_TAG};
    nw_match match = {.context = any_context()};
    match.source = one_in(2) ? NW_ANY_SOURCE : below(ranks);
    match.tag = below(TAGS);
    match.ignore = IGNORED[below(COUNT(IGNORED))];
    return match;
}

// One of the receives that are `chosen`, or null if there is none.
static receive *any_receive(bool (*chosen)(const receive *)) {
    receive *pick = NULL;
    size_t seen = 0;
    EACH_RECEIVE(it) if (chosen(it) && one_in(++seen)) pick = it;
    return pick;
}
