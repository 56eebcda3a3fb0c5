//! Patterns that parallel programs share: grids, halos and work queues.
//!
//! They use only the crate's public API, so a program could have written each of them itself.

#[cfg(feature = "ndarray")]
mod grid;
#[cfg(feature = "ndarray")]
mod halo;
mod work_queue;

#[cfg(feature = "ndarray")]
pub use grid::Grid;
#[cfg(feature = "ndarray")]
pub use halo::{Halo, Stencil};
pub use work_queue::WorkQueue;

use std::fmt::Display;

use crate::Error;

fn invalid(what: impl Display) -> Error {
    Error::Invalid(what.to_string().into())
}
