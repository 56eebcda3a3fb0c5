//! Tagged messages between the processes of a parallel job.

pub mod bootstrap;
mod envelope;
mod error;
mod settings;
mod transport;

pub use envelope::{Rank, Tag};
pub use error::{Error, Result};
pub use settings::{Origin, Setting, Settings, TransportKind};
#[cfg(fuzzing)]
pub use transport::fabric::parse_all as fuzz_fabric;
pub use transport::fabric::{ProviderInfo, providers};
