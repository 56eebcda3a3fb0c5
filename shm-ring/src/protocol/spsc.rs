//! One writer and one reader of messages of any length, in a ring of 64-byte cells.
//!
//! A message starts on a cell, with one word: its length and a stamp made from its position. The
//! reader polls that word, so a short message costs one cache line. A message never wraps: padding
//! fills the end of the lap. The reader returns space in batches.
//!
//! Invariant: when the reader reaches a cell, the cell's first word bears that position's stamp
//! only if a message was published there. The writer sees to it before it lets the reader advance.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{LINE, Memory, Word};

/// The bytes of head that a ring needs.
pub const HEAD: usize = 2 * LINE;
/// The unit of space.
pub const CELL: usize = 64;
/// The bytes before each payload.
pub const PREFIX: usize = 8;

/// The position up to which the reader has returned space.
const RETURNED: usize = 0;
/// Nonzero while the reader polls, and so needs no bell. The flags' line is seldom written.
const READER_POLLS: usize = LINE;
/// Nonzero while the writer wants to hear of returned space.
const WRITER_WAITS: usize = LINE + 8;

/// In place of a length: the rest of the lap is empty.
const PADDING: usize = u32::MAX as usize;
/// Space returns when this share of the ring has been read.
const BATCHES_PER_LAP: usize = 8;

/// Never zero, and different from the last lap's.
#[inline]
fn stamp(position: u64) -> u32 {
    position as u32 | 1
}

/// The space that a message of `len` bytes takes.
#[inline]
pub const fn span(len: usize) -> usize {
    (PREFIX + len + CELL - 1) & !(CELL - 1)
}

#[inline]
fn offset(memory: &impl Memory, position: u64) -> usize {
    position as usize & (memory.size() - 1)
}

#[inline]
fn offset_ahead(memory: &impl Memory, position: u64, cells: usize) -> usize {
    offset(memory, position.wrapping_add(cells.wrapping_mul(CELL) as u64))
}

#[inline]
fn rest_of_lap(memory: &impl Memory, position: u64) -> usize {
    memory.size() - offset(memory, position)
}

/// The writing end.
#[derive(Debug)]
pub struct Writer<M> {
    memory: M,
    position: u64,
    /// Space is known to be free up to here.
    limit: u64,
    /// From here on, each cell starts with zero or with the last lap's stamp, never with payload.
    clean_from: u64,
}

impl<M: Memory> Writer<M> {
    /// The writer of an unused ring.
    pub fn new(memory: M) -> Self {
        Self { position: 0, limit: memory.size() as u64, clean_from: 0, memory }
    }

    /// The memory under the ring.
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Whether [`Self::reserve`] would succeed.
    #[inline(always)]
    pub fn has_room(&mut self, len: usize, keep_free: usize) -> bool {
        len < self.memory.size()
            && self.has_free((self.padding(len) + span(len)).saturating_add(keep_free))
    }

    /// Finds room for `len` bytes, with `keep_free` to spare, and gives their offset in the body.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, keep_free: usize) -> Option<usize> {
        if len <= CELL - PREFIX {
            if !self.has_free(CELL.saturating_add(keep_free)) {
                return None;
            }
        } else {
            if !self.has_room(len, keep_free) {
                return None;
            }
            if self.padding(len) != 0 {
                self.pad();
            }
            // Now, not on commit: a discarded reservation leaves payload behind too.
            self.soil(span(len));
        }
        Some(offset(&self.memory, self.position) + PREFIX)
    }

    /// Publishes the first `len` bytes of the last reservation.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.publish(len, span(len));
    }

    /// The offset of the cell that is `cells` after the one at which the next message would start.
    #[inline]
    pub fn offset_ahead(&self, cells: usize) -> usize {
        offset_ahead(&self.memory, self.position, cells)
    }

    /// Whether the reader must be told of what was just committed.
    #[inline]
    pub fn reader_wants_bell(&self) -> bool {
        // Pairs with the heavy fence between the reader's `set_wants_bell` and its `is_empty`.
        self.memory.light_fence();
        self.memory.head(READER_POLLS).load(Relaxed) == 0
    }

    /// Asks to be told, or not, when space returns.
    #[inline]
    pub fn set_wants_bell(&mut self, wanted: bool) {
        self.memory.head(WRITER_WAITS).store(wanted.into(), Relaxed);
    }

    #[inline]
    fn has_free(&mut self, bytes: usize) -> bool {
        bytes <= self.known_free() || bytes <= self.refresh()
    }

    #[inline]
    fn known_free(&self) -> usize {
        self.limit.wrapping_sub(self.position) as usize
    }

    #[cold]
    fn refresh(&mut self) -> usize {
        // Acquire: pairs with the store in `return_space`, so the reader is done with those cells.
        let returned = self.memory.head(RETURNED).load(Acquire);
        self.limit = returned.wrapping_add(self.memory.size() as u64);
        self.known_free()
    }

    #[inline]
    fn padding(&self, len: usize) -> usize {
        let rest = rest_of_lap(&self.memory, self.position);
        if span(len) > rest { rest } else { 0 }
    }

    #[cold]
    fn pad(&mut self) {
        let rest = rest_of_lap(&self.memory, self.position);
        self.soil(rest);
        self.publish(PADDING, rest);
    }

    /// Notes that the next `bytes` may hold anything when the ring comes round to them again.
    #[inline]
    fn soil(&mut self, bytes: usize) {
        let end = self.position.wrapping_add((bytes + self.memory.size()) as u64);
        if precedes(self.clean_from, end) {
            self.clean_from = end;
        }
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, span: usize) {
        let start = self.position;
        let end = start.wrapping_add(span as u64);
        let first = self.memory.body(start);
        if precedes(end, self.clean_from) {
            // If the ring is full, this word starts an unread message of the last lap, and stays.
            let next = self.memory.body(end);
            if next.load(Relaxed) as u32 == stamp(end) {
                next.store(0, Relaxed);
            }
        }
        // Release: pairs with the load in `length_at`, for the payload and the word wiped above.
        first.store((len as u64) << 32 | u64::from(stamp(start)), Release);
        self.position = end;
    }
}

#[inline]
fn precedes(earlier: u64, later: u64) -> bool {
    (earlier.wrapping_sub(later) as i64) < 0
}

/// Where a payload lies in the body.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Bytes from the start of the body.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
}

/// A length that runs past the end of the ring.
#[derive(Debug)]
pub struct BadLength(pub usize);

/// The reading end.
#[derive(Debug)]
pub struct Reader<M> {
    memory: M,
    position: u64,
    /// Reading up to here completes a batch.
    return_at: u64,
}

impl<M: Memory> Reader<M> {
    /// The reader of an unused ring.
    pub fn new(memory: M) -> Self {
        Self { position: 0, return_at: (memory.size() / BATCHES_PER_LAP) as u64, memory }
    }

    /// The memory under the ring.
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// The oldest message. Its extent lies within the body, whatever the writer did.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Extent>, BadLength> {
        let extent =
            |it: &Self, len| Extent { offset: offset(&it.memory, it.position) + PREFIX, len };
        // Found before the load, after which the compiler would read the position again.
        let here = extent(self, 0);
        let Some(len) = self.length_at(self.position) else { return Ok(None) };
        if len > CELL - PREFIX && !self.fits(len) {
            return Ok(self.skip_padding(len)?.map(|len| extent(self, len)));
        }
        Ok(Some(Extent { len, ..here }))
    }

    /// The offset of the cell that is `cells` after the one at which the next message starts.
    #[inline]
    pub fn offset_ahead(&self, cells: usize) -> usize {
        offset_ahead(&self.memory, self.position, cells)
    }

    /// Whether [`Self::peek`] would find nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        match self.length_at(self.position) {
            Some(PADDING) => self.length_at(self.next_lap()).is_none(),
            found => found.is_none(),
        }
    }

    /// As [`Self::is_empty`], but cheaper, and false at the padding that ends a lap.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.length_at(self.position).is_none()
    }

    /// Passes the message just seen, of `len` bytes. True if the writer must be told.
    #[inline]
    pub fn release(&mut self, len: usize) -> bool {
        self.position = self.position.wrapping_add(span(len) as u64);
        !precedes(self.position, self.return_at) && self.return_space()
    }

    /// Asks to be told, or not, of each commit.
    #[inline]
    pub fn set_wants_bell(&mut self, wanted: bool) {
        self.memory.head(READER_POLLS).store((!wanted).into(), Relaxed);
    }

    #[inline]
    fn length_at(&self, position: u64) -> Option<usize> {
        // Acquire: pairs with the store in `publish`.
        let word = self.memory.body(position).load(Acquire);
        (word as u32 == stamp(position)).then_some((word >> 32) as usize)
    }

    #[inline]
    fn fits(&self, len: usize) -> bool {
        PREFIX + len <= rest_of_lap(&self.memory, self.position)
    }

    #[inline]
    fn next_lap(&self) -> u64 {
        self.position.wrapping_add(rest_of_lap(&self.memory, self.position) as u64)
    }

    #[cold]
    fn skip_padding(&mut self, len: usize) -> Result<Option<usize>, BadLength> {
        if len != PADDING {
            return Err(BadLength(len));
        }
        self.position = self.next_lap();
        match self.length_at(self.position) {
            Some(len) if !self.fits(len) => Err(BadLength(len)),
            found => Ok(found),
        }
    }

    #[cold]
    fn return_space(&mut self) -> bool {
        self.return_at = self.position.wrapping_add((self.memory.size() / BATCHES_PER_LAP) as u64);
        // Release: pairs with the load in `refresh`.
        self.memory.head(RETURNED).store(self.position, Release);
        // Pairs with the heavy fence between the writer's `set_wants_bell` and its `has_room`.
        self.memory.light_fence();
        self.memory.head(WRITER_WAITS).load(Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;
    use crate::raw::region::Region;

    const SIZE: usize = 4096;

    fn ring_at(position: u64) -> (Writer<Region<HEAD>>, Reader<Region<HEAD>>) {
        let mapping = Segment::create("test", 2 * SIZE as u64).unwrap().map(0, 2 * SIZE).unwrap();
        let memory = Region::new(&mapping, 0, SIZE);
        memory.head(RETURNED).store(position, Relaxed);
        let writer =
            Writer { memory: memory.clone(), position, limit: position, clean_from: position };
        (writer, Reader { memory, position, return_at: position })
    }

    /// The lengths and offsets of the messages of several fills of the ring.
    fn history(start: u64) -> Vec<(usize, usize)> {
        let (mut writer, mut reader) = ring_at(start);
        let mut lengths = (0..).map(|i| i * i % 300);
        let mut history = Vec::new();
        for _ in 0..8 {
            let mut send = |len| {
                let offset = writer.reserve(len, 0)?;
                for word in (offset..offset + len).step_by(8).map(|at| at as u64) {
                    let next_lap = (writer.position | (SIZE as u64 - 1)).wrapping_add(1 + word);
                    writer.memory.body(word).store(stamp(next_lap).into(), Relaxed);
                }
                writer.commit(len);
                Some((len, offset))
            };
            let sent: Vec<_> = lengths.by_ref().map_while(&mut send).collect();
            for &message in &sent {
                let Extent { offset, len } = reader.peek().unwrap().unwrap();
                assert_eq!((len, offset), message);
                reader.release(len);
            }
            assert!(reader.is_empty());
            history.extend(sent);
        }
        history
    }

    #[test]
    fn nothing_changes_when_positions_wrap() {
        let expected = history(0);
        assert!(expected.len() > 100);
        for edge in [1 << 16, 1 << 31, 1 << 32, 1 << 63, 0u64] {
            assert_eq!(history(edge.wrapping_sub(2 * SIZE as u64)), expected, "at {edge:#x}");
        }
    }
}
