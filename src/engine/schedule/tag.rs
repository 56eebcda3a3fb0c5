//! The tag of a collective's message.
//!
//! ```text
//! which of the group's calls: 32 | offer: 1 | fault: 3 | the fault's rank: 28
//!                                            no fault | signature: 16 | item type: 8 | operation: 4
//! ```
//!
//! A receive matches only the call and the offer bit, and then checks the rest, which is the *word*.
//! Signatures must be equal. So must item types and operations, unless either is zero, for unknown.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::{Error, Failure, Rank, Tag, Tags};

/// Marks the program's own messages in a sparse exchange.
pub(crate) const OFFER: u64 = 1 << 31;
const WORD: u64 = OFFER - 1;
const FAULT_SHIFT: u32 = 28;
const SIGNATURE_SHIFT: u32 = 12;
const ITEM_TYPE: u64 = 0xff0;
const OPERATION: u64 = 0xf;

/// Every collective uses up this many of its group's call numbers, from a multiple of this on. One that
/// exchanges lengths before its data needs both, and members that disagree on which collective to make
/// must still agree on the number of the next.
pub(crate) const NUMBERS: u8 = 2;

/// The high half of the tags of a group's call number `call`.
#[inline]
pub(super) fn prefix(call: u64) -> u64 {
    call.wrapping_add((call >> 32).wrapping_mul(0x9e37_79b9)) << 32
}

#[inline]
pub(super) fn with_prefix(prefix: u64) -> Tags {
    Tags::masked(Tag(prefix), !WORD)
}

/// Every tag of a call, offers too.
pub(super) fn of_call(call: u64) -> Tags {
    Tags::masked(Tag(prefix(call)), !0 << 32)
}

#[inline]
pub(super) fn word_of(tag: Tag) -> u32 {
    (tag.0 & WORD) as u32
}

/// The word of a message that has its data, and whose item type and operation are unknown.
#[inline]
pub(super) fn healthy(signature: u64) -> u32 {
    ((signature >> (64 - FAULT_SHIFT + SIGNATURE_SHIFT)) as u32) << SIGNATURE_SHIFT
}

/// What an item type and an operation add to a healthy word.
#[inline(always)]
pub(crate) fn meaning(item_type: u8, operation: u8) -> u16 {
    u16::from(item_type) << ITEM_TYPE.trailing_zeros() | u16::from(operation) & OPERATION as u16
}

/// If a tag agrees with one that is healthy, gives the tag with all that either knows.
pub(super) fn merge(healthy: u64, other: u64) -> Option<u64> {
    let differs = |field: u64| (healthy ^ other) & field != 0;
    let conflicts = |field: u64| differs(field) && healthy & field != 0 && other & field != 0;
    let agrees =
        !(differs(!(ITEM_TYPE | OPERATION)) || conflicts(ITEM_TYPE) || conflicts(OPERATION));
    agrees.then_some(healthy | other)
}

/// Why a message has no data. Ranks are those of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Mismatch,
    Failed(Rank),
    Closed(Rank),
    /// The rank has left the collective without taking all of its steps.
    Left(Rank),
    Revoked(Rank),
}

impl Fault {
    pub fn of(error: &Error) -> Self {
        match *error {
            Error::PeerFailed(ref failure) => Self::Failed(failure.rank),
            Error::PeerClosed { rank, .. } => Self::Closed(rank),
            Error::Withdrawn { rank } => Self::Left(rank),
            Error::Revoked { rank } => Self::Revoked(rank),
            _ => Self::Mismatch,
        }
    }

    /// The rank that has failed or closed, if that is the fault.
    pub fn lost(self) -> Option<Rank> {
        if let Self::Failed(rank) | Self::Closed(rank) = self { Some(rank) } else { None }
    }

    pub fn word(self) -> u32 {
        let (code, rank) = match self {
            Self::Mismatch => (1, Rank(0)),
            Self::Failed(rank) => (2, rank),
            Self::Closed(rank) => (3, rank),
            Self::Left(rank) => (4, rank),
            Self::Revoked(rank) => (5, rank),
        };
        code << FAULT_SHIFT | rank.0
    }

    /// What a word means that is not the expected one, in a job of `size`.
    pub fn in_word(word: u32, size: u32) -> Self {
        let rank = Rank(word % (1 << FAULT_SHIFT));
        match word >> FAULT_SHIFT {
            2 if rank.0 < size => Self::Failed(rank),
            3 if rank.0 < size => Self::Closed(rank),
            4 if rank.0 < size => Self::Left(rank),
            5 if rank.0 < size => Self::Revoked(rank),
            _ => Self::Mismatch,
        }
    }

    pub fn error(self, host: impl FnOnce(Rank) -> Arc<str>) -> Error {
        match self {
            Self::Mismatch => Error::invalid(
                "the ranks disagree on which collective to call, or on its root, length, item type \
                 or operation, or one has refused its arguments",
            ),
            Self::Failed(rank) => {
                let cause = "another member of the group has lost it".into();
                Error::PeerFailed(Arc::new(Failure { rank, host: host(rank), cause }))
            }
            Self::Closed(rank) => Error::PeerClosed { rank, host: host(rank) },
            Self::Left(rank) => Error::Withdrawn { rank },
            Self::Revoked(rank) => Error::Revoked { rank },
        }
    }
}
