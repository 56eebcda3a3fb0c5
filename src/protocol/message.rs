//! A message that came before its receive, and what it costs the budget.

use bytemuck::{bytes_of, bytes_of_mut};

use super::frame::Offer;
use super::matcher::Links;
use super::operation::OpId;
use crate::Error;
use crate::buffer::Part;
use crate::envelope::Envelope;
use crate::transport::Block;

/// Payloads up to this length are kept in the queue's own entry.
const INLINE: usize = 32;
/// What an entry of the queue and its share of an index take.
const ENVELOPE_COST: usize = 128;
/// Payloads up to this length get a buffer of a power of two, which is used again.
const LARGEST_SPARE: usize = 64 << 10;
/// The most that spare buffers may add up to.
const SPARE_BYTES: usize = 2 << 20;

/// The memory that a message of `len` bytes takes while it is unexpected.
#[inline(always)]
pub(super) fn cost(len: usize) -> u64 {
    (if len <= INLINE { ENVELOPE_COST } else { ENVELOPE_COST + capacity_for(len) }) as u64
}

#[inline]
fn capacity_for(len: usize) -> usize {
    if len <= LARGEST_SPARE { len.next_power_of_two() } else { len }
}

pub(crate) struct Message {
    pub envelope: Envelope,
    pub len: usize,
    /// The sender's operation, if that is waiting to hear of this message.
    pub send: OpId,
    pub body: Body,
    pub links: Links,
}

/// Where an unexpected message's payload is.
pub(crate) enum Body {
    /// Words, because moving bytes at an odd offset stalls the processor.
    Inline([u64; INLINE / 8]),
    Copied(Vec<u8>),
    Lent(Block),
    /// With the sender, but for what has come in advance.
    Announced(Offer, Option<Box<Advance>>),
    /// In the buffer of this transfer, which a task has started, or on its way there.
    Moving(OpId),
    /// It will never come, and the receive that matches it gets this.
    Lost(Box<Error>),
}

/// What has come of an announced payload, or is coming, before its receive. It takes budget, and ends
/// when its message leaves the queue.
#[derive(Default)]
pub(crate) struct Advance {
    /// The first bytes, if the RTS carried some.
    pub head: Vec<u8>,
    /// The budget's operation that copies all of it, if there is one.
    pub fetch: OpId,
}

impl Message {
    #[inline(always)]
    pub fn new(envelope: Envelope, len: usize, send: OpId, body: Body) -> Self {
        Self { envelope, len, send, body, links: Links::NONE }
    }

    /// Stores the payload. Doing so once the entry is in its queue saves moving it there.
    #[inline(always)]
    pub fn fill(&mut self, payload: Part<'_>) {
        match (&mut self.body, payload) {
            (Body::Inline(words), _) => payload.copy_to(&mut bytes_of_mut(words)[..payload.len()]),
            (Body::Copied(buffer), Part::Bytes(bytes)) => buffer.extend_from_slice(bytes),
            (Body::Copied(buffer), _) => {
                buffer.resize(payload.len(), 0);
                payload.copy_to(buffer);
            }
            _ => unreachable!("only a body from `body_for` is filled"),
        }
    }

    /// The payload, if this rank has a copy of it.
    #[inline(always)]
    pub fn payload(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Inline(words) => Some(&bytes_of(words)[..self.len]),
            Body::Copied(bytes) => Some(bytes),
            Body::Lent(_) | Body::Announced(..) | Body::Moving(_) | Body::Lost(_) => None,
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
    /// Room for a payload of `len` bytes to [`fill`](Message::fill), unless memory is refused.
    #[inline(always)]
    pub fn body_for(&mut self, len: usize) -> Option<Body> {
        if len <= INLINE {
            Some(Body::Inline([0; INLINE / 8]))
        } else {
            self.take(len).map(Body::Copied)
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
        let reusable = capacity.is_power_of_two() && capacity <= LARGEST_SPARE;
        if reusable && self.bytes + capacity <= SPARE_BYTES {
            buffer.clear();
            self.bytes += capacity;
            self.by_size[capacity.ilog2() as usize].push(buffer);
        }
    }
}
