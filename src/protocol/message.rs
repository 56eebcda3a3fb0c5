//! A message that came before its receive, and what it costs the budget.

use bytemuck::{bytes_of, bytes_of_mut};

use super::frame::Offer;
use super::matcher::Links;
use super::operation::OpId;
use crate::buffer::{Part, Region};
use crate::envelope::Envelope;
use crate::transport::Block;
use crate::{Error, Rank, Result};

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
    /// Its place in the order of arrival, to which it returns if its receive is given up.
    pub arrival: u64,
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
    /// With the sender, but for its head.
    Announced(Offer, Head),
    /// On its way into the memory of this transfer.
    Arriving(OpId),
    /// It will never come, and the receive that matches it gets this.
    Lost(Box<Error>),
}

/// The first bytes of an announced payload, which its RTS has carried or a peek has fetched.
#[derive(Default)]
#[expect(clippy::box_collection, reason = "most messages have none, and all are kept small")]
pub(crate) struct Head(Option<Box<Vec<u8>>>);

impl Head {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Some(bytes.into()))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().map_or(&[], |bytes| bytes)
    }

    pub fn into_vec(self) -> Vec<u8> {
        *self.0.unwrap_or_default()
    }
}

impl Body {
    #[inline(always)]
    pub fn block(&mut self) -> Option<&mut Block> {
        if let Self::Lent(block) = self { Some(block) } else { None }
    }

    /// Stores all that is here of a payload of `len` bytes, as far as it fits.
    pub fn copy_to(&self, region: &Region, len: usize) -> Result<()> {
        match self {
            Self::Inline(words) => region.write(0, &bytes_of(words)[..len]),
            Self::Copied(bytes) => region.write(0, bytes),
            Self::Lent(block) => block.read(region.len(), |at, bytes| region.write(at, bytes))?,
            Self::Announced(_, head) => region.write(0, head.bytes()),
            Self::Arriving(_) => {}
            Self::Lost(error) => return Err(Error::clone(error)),
        }
        Ok(())
    }
}

impl Message {
    #[inline(always)]
    pub fn new(envelope: Envelope, len: usize, arrival: u64, send: OpId, body: Body) -> Self {
        Self { envelope, len, arrival, send, body, links: Links::NONE }
    }

    /// Whether `send` has announced it, and `from` still has its payload.
    pub fn is_announced_by(&self, from: Rank, send: OpId) -> bool {
        (self.envelope.source, self.send) == (from, send)
            && matches!(self.body, Body::Announced(..))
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
            Body::Lent(_) | Body::Announced(..) | Body::Arriving(_) | Body::Lost(_) => None,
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

    /// The same, with that length.
    pub fn take_zeroed(&mut self, len: usize) -> Option<Vec<u8>> {
        if len > LARGEST_SPARE {
            return bytemuck::try_zeroed_vec(len).ok();
        }
        let mut buffer = self.take(len)?;
        buffer.resize(len, 0);
        Some(buffer)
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
