//! What the maker of a ring can choose, and which choices go together.
#![forbid(unsafe_code)]

use super::Payload;
use crate::kind::Shape;
use crate::{Error, Kind, Result};

const MAX_CAPACITY: usize = 1 << 24;
const MAX_BYTES: usize = 256 << 20;
const MAX_CONSUMERS: usize = 2048;

/// The size and behaviour of a ring, for [`Ring::with_options`](crate::Ring::with_options) and
/// [`Ring::open`](crate::Ring::open).
///
/// ```
/// # use shm_ring::{Broadcast, Options, Ring};
/// let options = Options::new(4).max_len(640 * 480).align(4096).lossy(true);
/// let frames = Ring::<[u8], Broadcast>::with_options(options)?;
/// assert_eq!(frames.producer()?.try_reserve_slice(100)?.as_ptr().addr() % 4096, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    capacity: usize,
    max_len: Option<usize>,
    align: usize,
    consumers: Option<usize>,
    lossy: bool,
    redeliver: bool,
}

impl Options {
    /// Room for at least `capacity` messages.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, max_len: None, align: 1, consumers: None, lossy: false, redeliver: false }
    }

    /// The number of items in the longest message. A ring of slices needs it, and no other takes it.
    pub fn max_len(self, items: usize) -> Self {
        Self { max_len: Some(items), ..self }
    }

    /// Starts every message at a multiple of `bytes`, a power of two up to the size of a page. A
    /// message always has the alignment of its type, and a slice has at least 8.
    ///
    /// Items that this leaves gaps between cannot form a slice, so each batch in place has just one.
    pub fn align(self, bytes: usize) -> Self {
        Self { align: bytes, ..self }
    }

    /// For [`Broadcast`](crate::Broadcast): the most consumers at a time, from 1 to 2,048. It is 8 by
    /// default. A lossy ring has room for one more message for each.
    pub fn consumers(self, most: usize) -> Self {
        Self { consumers: Some(most), ..self }
    }

    /// For [`Broadcast`](crate::Broadcast): the producer never waits. A consumer that falls more than
    /// the capacity behind misses messages, and [is told how many](crate::Message::missed).
    pub fn lossy(self, lossy: bool) -> Self {
        Self { lossy, ..self }
    }

    /// For [`Mpmc`](crate::Mpmc): a message that a consumer was reading when it died joins the back
    /// of the queue, [marked](crate::Message::is_redelivered). The other kinds always redeliver.
    pub fn redeliver(self, redeliver: bool) -> Self {
        Self { redeliver, ..self }
    }

    pub(super) fn shape<T: Payload + ?Sized, K: Kind>(self) -> Result<Shape> {
        require(self.max_len.is_some() == T::IS_SLICE, "`max_len` is for slices, which need it")?;
        require(self.align.is_power_of_two(), "`align` must be a power of two")?;
        let shape = Shape {
            capacity: self.capacity,
            max_bytes: self.max_len.unwrap_or(1).saturating_mul(T::ITEM_SIZE),
            align: self.align.max(T::ITEM_ALIGN).max(if T::IS_SLICE { 8 } else { 1 }),
            consumers: self.consumers.unwrap_or(K::CONSUMERS),
            lossy: self.lossy,
            redeliver: self.redeliver || K::RECLAIM.is_none(),
        };
        check::<K>(shape).map(|()| shape)
    }
}

/// Refuses a shape that no ring of this kind can have.
pub(super) fn check<K: Kind>(shape: Shape) -> Result<()> {
    let Shape { capacity, max_bytes, align, consumers, lossy, .. } = shape;
    if !(1..=MAX_CAPACITY).contains(&capacity) || max_bytes > MAX_BYTES {
        return Err(Error::Capacity { capacity, max_bytes });
    }
    require(rustix::param::page_size().is_multiple_of(align), "`align` must divide a page")?;
    require(K::BROADCASTS || !lossy, "`lossy` is for `Broadcast`")?;
    require(K::BROADCASTS || consumers == K::CONSUMERS, "`consumers` is for `Broadcast`")?;
    require((1..=MAX_CONSUMERS).contains(&consumers), "`consumers` must be from 1 to 2048")
}

fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Options(rule)) }
}
