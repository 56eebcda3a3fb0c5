//! PMI replies, the all-gather of a custom launcher, and rendezvous files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nearwire::fuzz::bootstrap(bytes);
});
