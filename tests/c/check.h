// Assertions for the tests written in C.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "%s:%d: in %s: failed: %s\n", __FILE__, __LINE__, __func__,         \
                    #condition);                                                                \
            _Exit(EXIT_FAILURE);                                                                \
        }                                                                                       \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))

// A length in each of the protocol's regimes: empty, one cell, eager, fragmented and pulled.
static const size_t LENGTHS[] = {0, 8, 1000, 50000, 3000001};

static inline uint8_t pattern_at(size_t at, unsigned seed) {
    return (uint8_t)(at * 31 + at / 251 + seed);
}

// New memory with bytes that depend on their place and on `seed`, and one more byte after them.
static inline uint8_t *patterned(size_t len, unsigned seed) {
    uint8_t *bytes = malloc(len + 1);
    CHECK(bytes);
    for (size_t at = 0; at <= len; at++) bytes[at] = pattern_at(at, seed);
    return bytes;
}

static inline int has_pattern(const void *bytes, size_t len, unsigned seed) {
    for (size_t at = 0; at < len; at++)
        if (((const uint8_t *)bytes)[at] != pattern_at(at, seed)) return 0;
    return 1;
}
