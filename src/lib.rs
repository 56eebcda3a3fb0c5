//! Tagged messages between the processes of a parallel job.

pub mod bootstrap;
mod envelope;
mod error;
mod transport;

pub use envelope::{Rank, Tag};
pub use error::{Error, Result};
