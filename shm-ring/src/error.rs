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
    /// Any other system call failed.
    #[error("cannot {action}: {source}")]
    System {
        /// What was asked of the system.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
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
