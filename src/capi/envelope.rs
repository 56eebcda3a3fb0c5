//! How C names destinations, messages, memory and time, and what the engine makes of each.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use super::result::nw_result::{self, NW_OK};
use super::result::{fail, null, required};
use crate::buffer::Region;
use crate::engine::{Handle, Mode};
use crate::envelope::{Context, Pattern};
use crate::group::{Address, Selector};
use crate::{Error, Peer, Rank, Result, Status, Tag, Tags};

/// As the source of an `nw_match`: any rank.
pub const NW_ANY_SOURCE: u32 = 0xffff_ffff;
/// As the `ignore` of an `nw_match`: any tag.
#[expect(dead_code, reason = "only the header has a use for it")]
pub const NW_ANY_TAG: u64 = 0xffff_ffff_ffff_ffff;
/// As a timeout, which is otherwise in nanoseconds: none. A timeout of 0 polls once.
pub const NW_FOREVER: u64 = 0xffff_ffff_ffff_ffff;
/// As the flags of a send: it finishes only once a receive has matched it.
pub const NW_SYNCHRONOUS: u32 = 1;
/// In the flags of a send that is started: if it finishes at once, the call returns `NW_FINISHED`.
pub const NW_MAY_FINISH: u32 = 8;

/// Where a message goes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_address {
    /// The receiver.
    pub rank: u32,
    /// Any number. Only a receive with the same one can match the message.
    pub context: u32,
    /// All 64 bits are the program's.
    pub tag: u64,
}

/// The messages that a receive or a probe accepts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_match {
    /// The sender, or `NW_ANY_SOURCE`.
    pub source: u32,
    /// The context that the sender gave.
    pub context: u32,
    /// The tag.
    pub tag: u64,
    /// The bits of the tag that may differ.
    pub ignore: u64,
    /// Zero, unless `nw_claim` has made this the match of one message.
    pub claim: u64,
}

/// The message that a receive or a probe has found.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct nw_status {
    /// Its sender, or the peer that an error is about.
    pub source: u32,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl nw_address {
    #[inline(always)]
    pub(super) fn resolve(self, handle: &Handle) -> Result<Address> {
        let address =
            Peer::from(Rank(self.rank)).address(Tag(self.tag), handle.rank(), handle.size())?;
        Ok(Address { context: Context::numbered(self.context), ..address })
    }
}

#[inline(always)]
pub(super) fn select(from: Option<&nw_match>, handle: &Handle) -> Result<Selector<'static>> {
    let from = required(from, "from")?;
    let source = match from.source {
        NW_ANY_SOURCE => None,
        rank => Some(Peer::from(Rank(rank)).resolve(handle.size())?.1),
    };
    let context = match from.claim {
        0 => Context::numbered(from.context),
        claim => Context::claimed(claim),
    };
    Ok(Pattern { context, tags: Tags::masked(Tag(from.tag), !from.ignore), source }.into())
}

impl From<Status> for nw_status {
    #[inline(always)]
    fn from(Status { source, tag, len }: Status) -> Self {
        Self { source: source.0, tag: tag.0, len }
    }
}

/// Writes as much of the status as `outcome` has, if the caller wants it, and gives the code.
#[inline(always)]
pub(super) fn conclude(outcome: Result<Status>, status: Option<&mut nw_status>) -> nw_result {
    let (known, code) = match outcome {
        Ok(known) => (known, NW_OK),
        Err(error) => (status_in(&error), fail(error)),
    };
    if let Some(status) = status {
        *status = known.into();
    }
    code
}

#[cold]
fn status_in(error: &Error) -> Status {
    let about = |source| Status { source, ..Status::default() };
    match error {
        Error::Truncated { status, .. } => *status,
        Error::PeerFailed(failure) => about(failure.rank),
        Error::PeerClosed { rank, .. } | Error::Withdrawn { rank } | Error::Revoked { rank } => {
            about(*rank)
        }
        _ => about(Rank(NW_ANY_SOURCE)),
    }
}

#[inline(always)]
pub(super) fn mode(flags: u32) -> Result<Mode> {
    match flags {
        0 => Ok(Mode::Standard),
        NW_SYNCHRONOUS => Ok(Mode::Synchronous),
        _ => Err(Error::invalid("the flags of a send are 0 or NW_SYNCHRONOUS")),
    }
}

pub(super) fn limit(timeout: u64) -> Option<Duration> {
    (timeout != NW_FOREVER).then(|| Duration::from_nanos(timeout))
}

/// Checks an array that may be null only if it is empty.
#[inline(always)]
pub(super) fn array<T>(base: *const T, len: usize, name: &'static str) -> Result<*mut [T]> {
    let base = match len {
        0 => ptr::dangling_mut(),
        _ if base.is_null() => return Err(null(name)),
        _ if len > isize::MAX as usize / size_of::<T>() => return Err(too_long(name, len)),
        _ => base.cast_mut(),
    };
    Ok(ptr::slice_from_raw_parts_mut(base, len))
}

#[cold]
fn too_long(name: &str, len: usize) -> Error {
    Error::invalid(format_args!("`{name}` cannot have a length of {len}"))
}

/// # Safety
/// The `len` bytes at `base` stay valid, and untouched by the caller, while the region is in use.
#[inline(always)]
pub(super) unsafe fn region(base: *const c_void, len: usize) -> Result<Region> {
    let bytes = array(base.cast::<u8>(), len, "buffer")?;
    // SAFETY: `array` never gives null, and the rest is the caller's promise.
    Ok(unsafe { Region::of_mut(bytes) })
}
