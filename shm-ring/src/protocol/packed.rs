//! One writer of slots that lie side by side, and readers that each follow it with a cursor.
//!
//! A position counts messages, and names the slot `position % slots`. The writer publishes any
//! number of slots with one store to the tail. A short message that is published alone is also copied
//! into the tail's cache line, so a reader that was waiting for it needs no second line.
//!
//! Each end keeps its position in shared memory, and moves it with one store, so a successor can go
//! on from there. With one cursor this is the SPSC ring; `broadcast` builds on it for many.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{LINE, Memory, Run, Word};

/// The bytes of head that a ring needs, and that a cursor needs.
pub const HEAD: usize = 2 * LINE;
/// The longest message that is copied beside the tail.
pub const LONGEST_COPY: usize = 56;

/// In a ring: `position << LENGTH_BITS`, plus one more than the copy's length if there is a copy.
const TAIL: usize = 0;
const LENGTH_BITS: u32 = 6;
/// In a ring: a copy of the last message.
const COPY: usize = 8;

/// In a cursor: the writer may reuse the slots before this position. It moves a step at a time.
const RETURNED: usize = 0;
/// The rest of a cursor is for its reader and that reader's successors. Messages before this
/// position are done with.
const CONSUMED: usize = LINE;
/// Messages before this position have been handed out by the present reader.
const TAKEN: usize = LINE + 8;
/// Messages before this position were handed out by an earlier reader.
const TAKEN_EARLIER: usize = LINE + 16;
/// The reader's own copy of the message beside the tail.
pub const OWN_COPY: usize = LINE + COPY_ALIGN;
/// The alignment of that copy.
pub const COPY_ALIGN: usize = 64;

/// The size of a ring.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The number of slots.
    pub slots: u64,
    /// A reader returns slots when it has read this many.
    pub step: u64,
    /// Whether a reader may use [`OWN_COPY`] in place of a slot.
    pub copies: bool,
}

/// The position in a tail word, which has only its low bits, given one that is not later.
#[inline]
fn position_in(tail: u64, earlier: u64) -> u64 {
    earlier + (tail.wrapping_sub(earlier << LENGTH_BITS) >> LENGTH_BITS)
}

#[inline]
fn load_tail(ring: &impl Memory) -> u64 {
    // Acquire: pairs with the store in `store_tail`.
    ring.head(TAIL).load(Acquire)
}

/// The number of messages ever published, given a position that is not later.
pub(super) fn published(ring: &impl Memory, earlier: u64) -> u64 {
    position_in(load_tail(ring), earlier)
}

/// The position before which a cursor's reader needs no slot.
pub(super) fn returned(cursor: &impl Memory) -> u64 {
    // Acquire: pairs with the store in `return_slots`, so the reader is done with them.
    cursor.head(RETURNED).load(Acquire)
}

/// Makes a cursor that has no reader as it was at first.
pub(super) fn rewind(cursor: &impl Memory) {
    for word in [RETURNED, CONSUMED, TAKEN, TAKEN_EARLIER] {
        cursor.head(word).store(0, Relaxed);
    }
}

/// An end's position, and the slots ahead of it that it knows to be its own.
#[derive(Debug)]
struct Window {
    position: u64,
    /// The end of those slots, which is never past the end of the lap.
    end: u64,
    /// The position of slot 0.
    lap: u64,
    slots: u64,
}

impl Window {
    fn at(position: u64, slots: u64) -> Self {
        Self { position, end: position, lap: position - position % slots, slots }
    }

    #[inline]
    fn len(&self) -> usize {
        (self.end - self.position) as usize
    }

    #[inline]
    fn run(&self, most: usize) -> Option<Run> {
        let count = most.min(self.len());
        (self.position != self.end)
            .then_some(Run { slot: (self.position - self.lap) as usize, count })
    }

    /// Makes the slots up to `limit` known, and returns how many there are.
    #[inline]
    fn extend(&mut self, limit: u64) -> usize {
        if self.position - self.lap == self.slots {
            self.lap = self.position;
        }
        self.end = limit.min(self.lap + self.slots).max(self.position);
        limit.saturating_sub(self.position) as usize
    }
}

/// The writing end.
#[derive(Debug)]
pub struct Writer<M> {
    ring: M,
    window: Window,
}

impl<M: Memory> Writer<M> {
    /// Goes on after the last message of a ring that has this one cursor.
    pub fn new(ring: M, cursor: &M, geometry: Geometry) -> Self {
        Self::after(returned(cursor), ring, geometry)
    }

    /// Goes on after the last message, given a position that is not later.
    pub(super) fn after(earlier: u64, ring: M, geometry: Geometry) -> Self {
        Self { window: Window::at(published(&ring, earlier), geometry.slots), ring }
    }

    /// The number of messages ever published.
    #[inline]
    pub fn position(&self) -> u64 {
        self.window.position
    }

    /// Finds out how many slots are free, in a ring that has this one cursor.
    #[inline]
    pub fn look(&mut self, cursor: &M) -> usize {
        self.allow(returned(cursor) + self.window.slots)
    }

    /// Notes that the slots up to `limit` are free, and returns how many there are.
    #[inline]
    pub(super) fn allow(&mut self, limit: u64) -> usize {
        self.window.extend(limit)
    }

    /// How many of the slots that the last look found are left in this lap.
    #[inline]
    pub fn known(&self) -> usize {
        self.window.len()
    }

    /// Up to `most` of the slots that the last look found free. It changes nothing.
    #[inline]
    pub fn claim(&self, most: usize) -> Option<Run> {
        self.window.run(most)
    }

    /// Publishes the first `count` slots of the last claim. If that is one slot, `lone` may give
    /// its contents.
    #[inline(always)]
    pub fn publish(&mut self, count: usize, lone: Option<&[u8]>) {
        let position = self.window.position;
        self.window.position = position + count as u64;
        let mut tail = self.window.position << LENGTH_BITS;
        if let Some(message) = lone.filter(|message| message.len() <= LONGEST_COPY) {
            // Withdraws the last copy, so that a reader who is halfway through it will notice.
            self.store_tail(position << LENGTH_BITS);
            for (i, bytes) in message.chunks(8).enumerate() {
                let mut word = [0; 8];
                word[..bytes.len()].copy_from_slice(bytes);
                // Release: pairs with the load in `fetch_copy`, for the withdrawal.
                self.ring.head(COPY + i * 8).store(u64::from_ne_bytes(word), Release);
            }
            tail += message.len() as u64 + 1;
        }
        self.store_tail(tail);
    }

    #[inline]
    fn store_tail(&self, tail: u64) {
        // Release: pairs with the load in `load_tail`, for the slots and the copy.
        self.ring.head(TAIL).store(tail, Release);
    }
}

/// A reading end.
#[derive(Debug)]
pub struct Reader<M> {
    ring: M,
    cursor: M,
    window: Window,
    /// The position and the length of the message in `OWN_COPY`.
    copy: (u64, usize),
    copies: bool,
    step: u64,
    /// Reading up to here completes a step.
    return_at: u64,
}

impl<M: Memory> Reader<M> {
    /// Goes on from the first message that the cursor's last reader did not release, or from
    /// `oldest` if that is later.
    pub fn new(
        ring: M,
        cursor: M,
        Geometry { slots, step, copies }: Geometry,
        oldest: u64,
    ) -> Self {
        let [consumed, taken, earlier] =
            [CONSUMED, TAKEN, TAKEN_EARLIER].map(|word| cursor.head(word).load(Relaxed));
        cursor.head(TAKEN_EARLIER).store(taken.max(earlier), Relaxed);
        let window = Window::at(consumed.max(oldest), slots);
        let mut reader =
            Self { ring, cursor, window, copy: (u64::MAX, 0), copies, step, return_at: 0 };
        reader.return_slots();
        reader
    }

    /// The memory under the ring.
    #[inline]
    pub(super) fn ring(&self) -> &M {
        &self.ring
    }

    /// The memory under the cursor.
    #[inline]
    pub fn cursor(&self) -> &M {
        &self.cursor
    }

    /// The position of the oldest message that has not been released.
    #[inline]
    pub fn position(&self) -> u64 {
        self.window.position
    }

    /// Finds out how many messages are waiting.
    #[inline]
    pub fn look(&mut self) -> usize {
        let tail = load_tail(&self.ring);
        let waiting = self.window.extend(position_in(tail, self.window.position));
        if waiting == 1 && self.copies {
            self.fetch_copy(tail);
        }
        waiting
    }

    /// How many of the messages that the last look found are left in this lap.
    #[inline]
    pub fn known(&self) -> usize {
        self.window.len()
    }

    /// Up to `most` of the messages that the last look found. It changes nothing.
    #[inline]
    pub(super) fn peek(&self, most: usize) -> Option<Run> {
        self.window.run(most)
    }

    /// Hands out up to `most` of the messages that the last look found.
    #[inline]
    pub fn take(&mut self, most: usize) -> Option<Run> {
        let run = self.peek(most)?;
        self.cursor.head(TAKEN).store(self.window.position + run.count as u64, Relaxed);
        Some(run)
    }

    /// The length of the oldest message, if it can be read at [`OWN_COPY`] as well as in its slot.
    #[inline]
    pub fn copied(&self) -> Option<usize> {
        (self.copy.0 == self.window.position).then_some(self.copy.1)
    }

    /// Passes the first `count` messages of the last take. True if that returned slots.
    #[inline]
    pub fn release(&mut self, count: usize) -> bool {
        self.window.position += count as u64;
        self.record_consumed();
        let completes_step = self.window.position >= self.return_at;
        if completes_step {
            self.return_slots();
        }
        completes_step
    }

    /// How many of the next messages an earlier reader took, and did not release.
    pub fn redelivered(&self) -> usize {
        self.cursor.head(TAKEN_EARLIER).load(Relaxed).saturating_sub(self.window.position) as usize
    }

    /// How many messages have been skipped since the last release.
    pub fn missed(&self) -> u64 {
        self.window.position - self.cursor.head(CONSUMED).load(Relaxed)
    }

    /// Goes on from a later position.
    pub(super) fn skip_to(&mut self, position: u64) {
        self.window = Window::at(position, self.window.slots);
    }

    /// Counts every message before the reader's position as done with.
    #[inline]
    pub(super) fn record_consumed(&self) {
        self.cursor.head(CONSUMED).store(self.window.position, Relaxed);
    }

    #[inline]
    fn fetch_copy(&mut self, tail: u64) {
        let len = (tail as usize % (1 << LENGTH_BITS)).wrapping_sub(1);
        if len > LONGEST_COPY || self.copied().is_some() {
            return;
        }
        for offset in (0..len.div_ceil(8)).map(|word| word * 8) {
            // Acquire: pairs with the store in `publish`, so a newer word means a newer tail below.
            let word = self.ring.head(COPY + offset).load(Acquire);
            self.cursor.head(OWN_COPY + offset).store(word, Relaxed);
        }
        if self.ring.head(TAIL).load(Relaxed) == tail {
            self.copy = (self.window.position, len);
        }
    }

    #[cold]
    fn return_slots(&mut self) {
        self.return_at = self.window.position + self.step;
        // Release: pairs with the load in `returned`.
        self.cursor.head(RETURNED).store(self.window.position, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;
    use crate::raw::region::Region;

    #[test]
    fn nothing_changes_when_the_tail_word_wraps() {
        let geometry = Geometry { slots: 3, step: 1, copies: true };
        let mapping = Segment::create("test", 4096).unwrap().map(0, 4096).unwrap();
        let [ring, cursor] = [0, 1024].map(|offset| Region::<HEAD>::new(&mapping, offset, 8));
        let start = (1 << (64 - LENGTH_BITS)) - 4;
        ring.head(TAIL).store(start << LENGTH_BITS, Relaxed);
        cursor.head(CONSUMED).store(start, Relaxed);
        for position in start..start + 8 {
            let mut reader = Reader::new(ring.clone(), cursor.clone(), geometry, 0);
            let mut writer = Writer::new(ring.clone(), &cursor, geometry);
            assert_eq!((writer.position(), writer.look(&cursor), reader.look()), (position, 3, 0));
            let run = writer.claim(1);
            writer.publish(1, Some(b"abc"));
            assert_eq!((reader.look(), reader.take(9), reader.copied()), (1, run, Some(3)));
            reader.release(1);
        }
    }
}
