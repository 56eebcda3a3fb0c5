//! The C API. `scripts/generate-header` turns these files, comments included, into
//! `include/nearwire.h`, so everything here has its C name.
//!
//! Every function checks its handles, and none lets a panic out. What cannot be checked is what
//! the header's opening asks of a caller: that pointers are valid, that a buffer is left alone until
//! its operation ends, and that a handle is used by one thread at a time.
#![allow(non_camel_case_types)]

// The header follows this order, which the blank lines keep.
mod result;

mod envelope;

mod handle;

mod open;

mod blocking;

mod request;

mod wait;

mod layout;

mod loan;

mod queue;

mod descriptor;

mod probe;

mod group;

mod reduction;

mod collective;

mod sparse;

mod runtime;

mod inspect;
