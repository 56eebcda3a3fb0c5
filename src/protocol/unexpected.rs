//! Messages that came before their receive, and what they cost the budget.

use super::operation::{OpId, Target};
use super::queue::Keyed;
use crate::Error;
use crate::buffer::copy_short;
use crate::envelope::Envelope;
use crate::loan::Block;

/// Payloads up to this length are kept in the queue's own entry.
const INLINE: usize = 32;
/// What an entry of the queue and its share of the index take.
const ENVELOPE_COST: usize = 128;
/// Payloads up to this length get a buffer of a power of two, which is used again.
const LARGEST_SPARE: usize = 64 << 10;
/// The most that spare buffers may add up to.
const SPARE_BYTES: usize = 2 << 20;

/// The memory that a message of `len` bytes takes while it is unexpected.
#[inline(always)]
pub(super) fn cost(len: usize) -> u64 {
    (ENVELOPE_COST + if len <= INLINE { 0 } else { capacity_for(len) }) as u64
}

#[inline]
fn capacity_for(len: usize) -> usize {
    if len <= LARGEST_SPARE { len.next_power_of_two() } else { len }
}

pub(super) struct Unexpected {
    pub envelope: Envelope,
    pub len: usize,
    pub body: Body,
}

/// Where an unexpected message's payload is.
pub(super) enum Body {
    Inline([u8; INLINE]),
    Copied(Vec<u8>),
    Lent(Block),
    Announced {
        send: OpId,
        contiguous: bool,
    },
    /// It will never come, and the receive that matches it gets this.
    Lost(Error),
}

impl Keyed for Unexpected {
    #[inline]
    fn key(&self) -> Option<Envelope> {
        Some(self.envelope)
    }
}

impl Unexpected {
    /// Stores the payload. Doing so once the entry is in its queue saves moving it there.
    #[inline(always)]
    pub fn fill(&mut self, payload: &[u8]) {
        match &mut self.body {
            Body::Inline(bytes) => copy_short(payload, &mut bytes[..payload.len()]),
            Body::Copied(buffer) => buffer.extend_from_slice(payload),
            _ => unreachable!("only a body from `body_for` is filled"),
        }
    }

    /// Whether it is a loan that a receive with this `target` will read in place.
    #[inline]
    pub fn is_viewed_by(&mut self, target: Target) -> bool {
        let Body::Lent(block) = &mut self.body else { return false };
        matches!(target, Target::View(_) | Target::Each(_)) && block.try_map()
    }

    /// The payload, if this rank has made a copy of it.
    #[inline(always)]
    pub fn copied(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Inline(bytes) => Some(&bytes[..self.len]),
            Body::Copied(bytes) => Some(bytes),
            Body::Lent(_) | Body::Announced { .. } | Body::Lost(_) => None,
        }
    }
}

/// Buffers kept for the next unexpected payloads, so that the steady state allocates nothing.
#[derive(Default)]
pub(super) struct Spares {
    by_size: [Vec<Vec<u8>>; LARGEST_SPARE.ilog2() as usize + 1],
    bytes: usize,
}

impl Spares {
    /// Room for a payload of `len` bytes, to [`fill`](Unexpected::fill).
    #[inline(always)]
    pub fn body_for(&mut self, len: usize) -> Body {
        if len <= INLINE {
            Body::Inline([0; INLINE])
        } else {
            Body::Copied(self.take(len).unwrap_or_default())
        }
    }

    /// An empty buffer with room for `len` bytes, unless memory is refused.
    pub fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let capacity = capacity_for(len);
        if len <= LARGEST_SPARE
            && let Some(buffer) = self.by_size[capacity.ilog2() as usize].pop()
        {
            self.bytes -= buffer.capacity();
            return Some(buffer);
        }
        let mut buffer = Vec::new();
        buffer.try_reserve_exact(capacity).ok().map(|()| buffer)
    }

    pub fn give_back(&mut self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        if (1..=LARGEST_SPARE).contains(&capacity) && self.bytes + capacity <= SPARE_BYTES {
            buffer.clear();
            self.bytes += capacity;
            self.by_size[capacity.ilog2() as usize].push(buffer);
        }
    }
}
