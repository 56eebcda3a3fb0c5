//! What can be refused, and why.
#![forbid(unsafe_code)]

use std::io;

/// The result of a call that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system would not provide shared memory.
    #[error("cannot {action} {bytes} bytes of shared memory: {source}")]
    Memory {
        /// What was asked of the system.
        action: &'static str,
        /// The bytes needed.
        bytes: u64,
        /// The system's answer.
        source: io::Error,
    },
    /// The segment would be larger than the process may make a file.
    #[error(
        "cannot create {bytes} bytes of shared memory: the file size limit is {limit} bytes; \
         raise `ulimit -f`"
    )]
    FileSizeLimit {
        /// The bytes needed.
        bytes: u64,
        /// The value of `RLIMIT_FSIZE`.
        limit: u64,
    },
    /// The descriptor is not a memfd of fixed size, so a peer could shrink it under a mapping.
    #[error("the descriptor is not a shared-memory segment with a sealed length")]
    NotSealed,
    /// A range does not lie within its segment or mapping.
    #[error("{len} bytes at offset {offset} do not fit in {available} bytes of shared memory")]
    OutOfRange {
        /// The start of the range.
        offset: u64,
        /// The length of the range.
        len: u64,
        /// The length of the segment or mapping.
        available: u64,
    },
    /// Another handle, in this process or another, holds the seat.
    #[error("seat {0} of the segment is already held")]
    SeatTaken(u32),
    /// Shared memory holds something that the protocol never writes.
    #[error("the ring is corrupt: a message claims a length of {len} bytes, which does not fit")]
    Corrupt {
        /// The length found.
        len: u64,
    },
    /// The segment holds no ring, or not the ring that was asked for.
    #[error("the ring has the wrong {what}: found {found}, expected {expected}")]
    Mismatch {
        /// One of `magic number`, `version`, `kind`, `payload`, `item size`, `alignment`, `length`
        /// and `options`.
        what: &'static str,
        /// What the segment has.
        found: String,
        /// What this program needs.
        expected: String,
    },
    /// No ring can have this size.
    #[error(
        "cannot make a ring of {capacity} messages of {max_bytes} bytes: the capacity must be from \
         1 to 16777216, and a message at most 256 MiB"
    )]
    Capacity {
        /// The messages asked for.
        capacity: usize,
        /// The length of the longest.
        max_bytes: usize,
    },
    /// The [`Options`](crate::Options) do not suit this kind of ring or of message.
    #[error("cannot make a ring with these options: {0}")]
    Options(&'static str),
    /// The ring cannot take another producer, or another consumer.
    #[error("the ring has no seat for another {side}: {rule}")]
    NoSeat {
        /// `producer` or `consumer`.
        side: &'static str,
        /// The limit of this kind of ring.
        rule: &'static str,
    },
    /// A ring could not be offered, joined or opened under a name.
    #[error("cannot {action} the ring named {name:?}: {source}")]
    Name {
        /// What was tried.
        action: &'static str,
        /// The name.
        name: String,
        /// Why not: `AddrInUse`, `TimedOut` and `PermissionDenied` are the usual kinds.
        source: io::Error,
    },
    /// Any other system call failed.
    #[error("cannot {action}: {source}")]
    System {
        /// What was asked of the system.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
}

/// Why a message was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// There was no room, at once or within the timeout.
    #[error("the ring is full")]
    Full,
    /// The ring has had a consumer, and every one has left or died.
    #[error("every consumer of the ring has gone")]
    Gone,
    /// The slice is longer than the ring's [`max_len`](crate::Ring::max_len).
    #[error("the message is longer than the ring's maximum length")]
    TooLong,
    /// The producer was inherited through `fork`.
    #[error("this producer belongs to the parent process: make another from the ring")]
    Forked,
}

/// Why no message was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecvError {
    /// There was no message, at once or within the timeout.
    #[error("the ring is empty")]
    Empty,
    /// The ring is empty, it has had a producer, and every one has left or died.
    #[error("every producer of the ring has gone")]
    Gone,
    /// A message has a length that no producer could have given it.
    #[error("the ring is corrupt: a message has an impossible length")]
    Corrupt,
    /// The consumer was inherited through `fork`.
    #[error("this consumer belongs to the parent process: make another from the ring")]
    Forked,
}

impl Error {
    pub(crate) fn memory<E: Into<io::Error>>(
        action: &'static str,
        bytes: u64,
    ) -> impl Fn(E) -> Self {
        move |source| Self::Memory { action, bytes, source: source.into() }
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }
}
