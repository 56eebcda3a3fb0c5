//! The protocol's frames, given to a rank with operations under way.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nearwire::fuzz::frames(bytes);
});
