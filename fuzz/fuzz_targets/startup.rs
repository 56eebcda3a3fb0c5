//! Introductions, rank 0's decision, and a node's handshake and roster.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nearwire::fuzz::startup(bytes);
});
