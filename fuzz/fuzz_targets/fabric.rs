//! Endpoint addresses, hellos, packets and records.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nearwire::fuzz::fabric(bytes);
});
