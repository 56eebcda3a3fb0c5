//! Rings in shared memory.

pub mod descriptor;
mod error;
mod origin;
mod presence;
#[cfg(not(loom))]
mod protocol;
#[cfg(loom)]
pub mod protocol;
pub mod raw;
mod segment;

pub use error::{Error, Result};
pub use origin::Origin;
pub use presence::Presence;
pub use segment::{Mapping, Segment};
