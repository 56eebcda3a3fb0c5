//! The SPSC protocol in a mapping: lends as slices the extents that the protocol grants.

use std::ops::{Deref, DerefMut};
use std::slice;

use super::prefetch;
use super::region::Region;
use crate::protocol::spsc::{self, BadLength, Extent, HEAD};
use crate::{Error, Mapping, Result};

/// The bytes that a ring of `capacity` takes. A capacity is a power of two from 4 KiB to 1 GiB.
pub const fn footprint(capacity: usize) -> usize {
    HEAD + capacity
}

fn region(mapping: &Mapping, offset: usize, capacity: usize) -> Region<HEAD> {
    assert!((4 << 10..=1 << 30).contains(&capacity), "a capacity is from 4 KiB to 1 GiB");
    Region::new(mapping, offset, capacity)
}

/// The writing end of a ring.
#[derive(Debug)]
pub struct Writer(spsc::Writer<Region<HEAD>>);

impl Writer {
    /// The writer of the ring at `offset`. Panics if that is unaligned or overruns the mapping.
    ///
    /// # Safety
    /// Those [`footprint`] bytes were zero at first, and are only ever used by this writer and by
    /// one [`Reader`] of the same capacity, counting every process and every forked copy.
    pub unsafe fn new(mapping: &Mapping, offset: usize, capacity: usize) -> Self {
        Self(spsc::Writer::new(region(mapping, offset, capacity)))
    }

    /// Room for a message of `len` bytes, unless fewer than `keep_free` bytes would remain.
    ///
    /// A message takes its length plus 8, rounded up to 64. Once the reader has drained the ring,
    /// any `len` up to `capacity / 4 + 64` fits, with any `keep_free` up to `capacity / 16`.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, keep_free: usize) -> Option<Reservation<'_>> {
        let offset = self.0.reserve(len, keep_free)?;
        Some(Reservation { start: self.0.memory().bytes(offset), len, writer: self })
    }

    /// Whether [`reserve`](Self::reserve) would succeed.
    #[inline]
    pub fn has_room(&mut self, len: usize, keep_free: usize) -> bool {
        self.0.has_room(len, keep_free)
    }

    /// Starts to take from the reader the line that is `cells` after the next message's first.
    /// The reader's polling takes that first line back within some tens of nanoseconds.
    #[inline]
    pub fn prefetch_ahead(&self, cells: usize) {
        prefetch::to_write(self.0.memory().bytes(self.0.offset_ahead(cells)));
    }

    /// Whether the reader must be told of what was just committed. True for a new ring.
    #[inline]
    pub fn reader_wants_bell(&self) -> bool {
        self.0.reader_wants_bell()
    }

    /// Asks to be told, or not, when space returns. Off in a new ring.
    #[inline]
    pub fn set_wants_bell(&mut self, wanted: bool) {
        self.0.set_wants_bell(wanted);
    }
}

/// A message being written in place, aligned to 8 bytes. Dropping it discards it.
#[derive(Debug)]
#[must_use = "a reservation is discarded unless it is committed"]
pub struct Reservation<'a> {
    writer: &'a mut Writer,
    start: *mut u8,
    len: usize,
}

impl Reservation<'_> {
    /// Publishes the message.
    #[inline(always)]
    pub fn commit(self) {
        self.writer.0.commit(self.len);
    }
}

impl Deref for Reservation<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the protocol granted these bytes of the body to the writer, which we borrow.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Reservation<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; the reader does not look at them before the commit.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// The reading end of a ring.
#[derive(Debug)]
pub struct Reader(spsc::Reader<Region<HEAD>>);

impl Reader {
    /// The reader of the ring at `offset`. Panics if that is unaligned or overruns the mapping.
    ///
    /// # Safety
    /// As for [`Writer::new`]: this is the only reader that the ring ever has.
    pub unsafe fn new(mapping: &Mapping, offset: usize, capacity: usize) -> Self {
        Self(spsc::Reader::new(region(mapping, offset, capacity)))
    }

    /// The oldest message, if any. Its length is read once, and checked.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message<'_>>> {
        match self.0.peek() {
            Ok(Some(Extent { offset, len })) => {
                Ok(Some(Message { start: self.0.memory().bytes(offset), len, reader: self }))
            }
            Ok(None) => Ok(None),
            Err(BadLength(len)) => Err(Error::Corrupt { len: len as u64 }),
        }
    }

    /// Starts to fetch the line that is `cells` after the next message's first.
    #[inline]
    pub fn prefetch_ahead(&self, cells: usize) {
        prefetch::to_read(self.0.memory().bytes(self.0.offset_ahead(cells)));
    }

    /// Whether [`peek`](Self::peek) would find nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As [`is_empty`](Self::is_empty), but cheaper. Once a lap it may be false for an empty ring,
    /// until the next [`peek`](Self::peek).
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Asks to be told, or not, of each commit. On in a new ring.
    #[inline]
    pub fn set_wants_bell(&mut self, wanted: bool) {
        self.0.set_wants_bell(wanted);
    }
}

/// A message being read in place, aligned to 8 bytes. Dropping it leaves it queued.
#[derive(Debug)]
pub struct Message<'a> {
    reader: &'a mut Reader,
    start: *const u8,
    len: usize,
}

impl Message<'_> {
    /// Removes the message. True if that returned a batch of space and the writer wants to hear.
    #[inline]
    pub fn release(self) -> bool {
        self.reader.0.release(self.len)
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `peek` found these bytes within the body, and the writer leaves them alone until
        // they are released, which takes `self`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}
