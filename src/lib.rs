//! Tagged messages between the processes of a parallel job: the layer under MPI, as a library.
//!
//! Ranks on one node talk through lock-free rings in shared memory, and others through libfabric
//! or plain TCP.
//! One engine drives both, on the caller's thread. Start a program with `nearwire run -n 4 --`,
//! `mpirun` or `srun`; by itself it is a job of one rank.
//!
//! ```
//! use nearwire::{Endpoint, Rank, Source, Tag};
//!
//! const GREETING: Tag = Tag(1);
//!
//! let mut ep = Endpoint::from_env()?;
//! let text = format!("hello from rank {}", ep.rank());
//! ep.send(Rank(0), GREETING, text.as_bytes())?;
//! if ep.rank() == Rank(0) {
//!     for _ in 0..ep.size() {
//!         let (text, status) = ep.recv_vec::<u8>(Source::Any, GREETING)?;
//!         println!("{}: {}", status.source, String::from_utf8_lossy(&text));
//!     }
//! }
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! # The rules
//!
//! - A message is plain data ([`SendBuffer`]) with a 64-bit [`Tag`]. A receive names a [`Source`]
//!   and [`Tags`], and takes the oldest message that matches.
//! - Messages from one rank to another, in one [`Group`], match in the order sent.
//! - Nothing moves unless a call on the [`Endpoint`] is running. A send that has completed needs
//!   nothing more of its sender.
//! - A buffer is either borrowed for a call or a [`Scope`], or owned by a [`Request`]. A [`Loan`]
//!   is shared memory that the receiver reads in place, as a [`View`].
//! - A peer that dies is an [`Error`] for the operations that need it. One that is merely busy is not.
//!
//! [`Endpoint`] has a table of the calls, and [`Settings`] the few things that can be chosen.

pub mod bootstrap;
mod buffer;
#[cfg(feature = "capi")]
mod capi;
mod collective;
mod endpoint;
mod engine;
mod envelope;
mod error;
mod group;
mod log;
pub mod op;
mod parallel;
mod protocol;
mod settings;
#[cfg(any(test, fuzzing))]
mod simulation;
mod topology;
mod transport;

pub use buffer::{Gather, RecvBuffer, Scatter, SendBuffer, Strided};
pub use bytemuck::Pod;
pub use endpoint::{
    AsyncEndpoint, Driver, Endpoint, Loan, Persistent, Poster, Request, Scope, Ticket, View, raw,
};
pub use envelope::{Rank, Status, Tag, Tags};
pub use error::{Error, FailedSend, Failure, Result};
pub use group::{Claim, Group, Peer, Source};
pub use parallel::WorkQueue;
#[cfg(feature = "ndarray")]
pub use parallel::{Grid, Halo, Stencil};
pub use protocol::{Activity, Pending, Snapshot, Traffic, Waiting};
pub use settings::{Origin, Setting, Settings, TransportKind};
pub use transport::{Device, ProviderInfo, providers};

/// What the targets in `fuzz/` call. Each takes any bytes, and panics only on a fault of ours.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::bootstrap::fuzz as bootstrap;
    pub use crate::simulation::hostile::frames;
    pub use crate::simulation::startup::records as startup;
    pub use crate::transport::parse_all as fabric;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "serde", feature = "tokio"))]
#[doc = include_str!("../docs/async.md")]
struct AsyncGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;
