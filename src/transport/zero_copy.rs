//! One side of a payload that a transport moves straight between two users' buffers.

use std::ops::Range;
use std::ptr::NonNull;

use super::Transport;
use crate::Rank;
use crate::buffer::Region;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ZeroCopy {
    pub peer: Rank,
    /// Names this side's operation to [`zero_copy_ended`](super::Events::zero_copy_ended) and
    /// [`Transport::cancel_zero_copy`].
    pub token: u64,
    /// Not empty, and of the same length on both sides.
    pub buffer: NonNull<[u8]>,
}

impl ZeroCopy {
    /// A `part` of the region of the operation `token`, if that region is contiguous. Once it is
    /// posted, the operation must not finish until the transport has reported or cancelled it.
    pub fn of(peer: Rank, token: u64, region: &Region, part: Range<usize>) -> Option<Self> {
        region.contiguous(part.end)?;
        let buffer = region.bytes(part.start, part.len()).contiguous(part.len())?;
        Some(Self { peer, token, buffer })
    }

    /// Returns the tag for the sender, if `wire` takes the buffer.
    pub fn receive(self, wire: &mut impl Transport) -> Option<u64> {
        // SAFETY: the memory stays borrowed until its operation finishes, and one that is posted here
        // finishes only after `zero_copy_ended`, `departed` or `cancel_zero_copy`.
        unsafe { wire.post_zero_copy(self, None) }
    }

    /// Returns whether `wire` takes the buffer.
    pub fn send(self, wire: &mut impl Transport, tag: u64) -> bool {
        // SAFETY: as in `receive`.
        unsafe { wire.post_zero_copy(self, Some(tag)) }.is_some()
    }
}
