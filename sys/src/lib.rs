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
pub use library::Library;
pub use signals::keeping_signal_handlers;

/// The version to ask for. With a later one, libfabric writes past the end of these structures.
pub const API_VERSION: u32 = FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION;

/// Any address. bindgen cannot evaluate the macro.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
