//! libfabric's types, and its few exported functions, loaded at run time.
//!
//! The types come from the 1.17 headers and are the same on x86-64 and aarch64. Building needs
//! neither libfabric nor libclang. Most of libfabric's calls are `static inline` in C: make them
//! through the tables of operations that each object points to.

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod library;
mod signals;

pub use bindings::*;
pub use library::{Library, keep_loaded};
pub use signals::keeping_signal_handlers;

/// The latest version to ask for: 1.18, whose structures are still those of 1.17. With a later one,
/// libfabric may write past their ends.
pub const API_VERSION: u32 = 1 << 16 | 18;

/// Any address. bindgen cannot evaluate the macro.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
