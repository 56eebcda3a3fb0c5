//! Everything that can go wrong, as values.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::envelope::{Rank, Status, Tag};

/// The result of a call into nearwire.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, with which peer, and what to try.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is misspelt or out of range.
    #[error("{0}")]
    Setting(Arc<str>),

    /// The launcher could not be reached, or the ranks could not agree on how to connect.
    #[error("cannot start: {0}")]
    Startup(Arc<str>),

    /// The system refused memory or another resource.
    #[error("{0}")]
    System(Arc<str>),

    /// A peer died, panicked or cannot be reached. Operations with other peers go on.
    #[error(transparent)]
    PeerFailed(Arc<Failure>),

    /// The operation needs a peer that has closed its endpoint.
    #[error("rank {rank} on {host} has closed its endpoint")]
    PeerClosed {
        /// The peer's rank in the job.
        rank: Rank,
        /// The peer's host name.
        host: Arc<str>,
    },

    /// The message was longer than the buffer, which holds its first `capacity` bytes.
    #[error(
        "a message of {} bytes from rank {} with tag {} was cut to the buffer's {capacity}",
        status.len, status.source, status.tag
    )]
    Truncated {
        /// The message, with its true length.
        status: Status,
        /// The buffer's length in bytes.
        capacity: usize,
    },

    /// The message is not a whole number of the receive's items. It stays queued.
    #[error(
        "a message of {} bytes from rank {} with tag {} is no multiple of the item size, {item}",
        status.len, status.source, status.tag
    )]
    ItemSize {
        /// The message.
        status: Status,
        /// The size of one item in bytes.
        item: usize,
    },

    /// The message is not the encoding of a value of the type asked for. It has been received.
    #[error(
        "a message of {} bytes from rank {} with tag {} does not decode {reason}",
        status.len, status.source, status.tag
    )]
    Decode {
        /// The message.
        status: Status,
        /// The type, and what was wrong.
        reason: Arc<str>,
    },

    /// No such rank.
    #[error("rank {rank} is out of range: the ranks are 0 to {}", size - 1)]
    RankOutOfRange {
        /// The rank asked for.
        rank: Rank,
        /// How many ranks the job or group has.
        size: u32,
    },

    /// The peer took its side of the transfer back, because its scope failed.
    #[error("rank {rank} withdrew from the transfer before it was complete")]
    Withdrawn {
        /// The peer's rank in the job.
        rank: Rank,
    },

    /// A member has revoked the group or one that it came from, or has gone on to shrink it, and knew
    /// of no member that had failed or closed. If it knew of one, the error is that member's instead.
    #[error("rank {rank} has revoked the group: shrink it to go on")]
    Revoked {
        /// That member's rank in the job.
        rank: Rank,
    },

    /// Sends whose outcome the program has not taken did not reach their receivers.
    #[error("{count} sends were not delivered{}", first.iter().map(|it| format!("; {it}")).collect::<String>())]
    Undelivered {
        /// How many there were.
        count: usize,
        /// Up to 16 of them.
        first: Arc<[FailedSend]>,
    },

    /// The operation was cancelled before anything matched it.
    #[error("the operation was cancelled")]
    Cancelled,

    /// The loan pool has no room until a loan or a view is dropped.
    #[error("no room for a loan of {needed} bytes in a pool of {pool}: see NEARWIRE_LOAN_POOL")]
    PoolExhausted {
        /// The loan's length in bytes.
        needed: usize,
        /// The pool's length in bytes.
        pool: usize,
    },

    /// Nobody is left who could end this wait.
    #[error("this wait would never end: {0}")]
    Deadlock(Arc<str>),

    /// The call's arguments make no sense together.
    #[error("{0}")]
    Invalid(Arc<str>),

    /// The endpoint was inherited through `fork`, and belongs to the parent.
    #[error("an endpoint cannot be used in a forked child")]
    Forked,
}

/// The message, so that `main` returning an error prints something a person can act on.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn startup(what: impl std::fmt::Display) -> Self {
        Self::Startup(what.to_string().into())
    }

    pub(crate) fn system(what: impl std::fmt::Display) -> Self {
        Self::System(what.to_string().into())
    }

    pub(crate) fn no_memory_for(len: usize) -> Self {
        Self::system(format_args!("cannot allocate {len} bytes for a message"))
    }

    pub(crate) fn foreign_group() -> Self {
        Self::invalid("this group belongs to another endpoint")
    }

    pub(crate) fn invalid(what: impl std::fmt::Display) -> Self {
        Self::Invalid(what.to_string().into())
    }
}

/// A send in an [`Error::Undelivered`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{len} bytes to rank {to} with tag {tag}: {reason}")]
#[non_exhaustive]
pub struct FailedSend {
    /// The receiver's rank in the job.
    pub to: Rank,
    /// The message's tag.
    pub tag: Tag,
    /// The message's length in bytes.
    pub len: usize,
    /// Why it was not delivered.
    pub reason: Error,
}

/// A peer that is lost.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank} on {host} failed: {cause}")]
#[non_exhaustive]
pub struct Failure {
    /// The peer's rank in the job.
    pub rank: Rank,
    /// The peer's host name.
    pub host: Arc<str>,
    /// How its loss showed.
    pub cause: Arc<str>,
}
