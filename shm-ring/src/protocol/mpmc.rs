//! Many writers and many readers, any of which may stop or die between two instructions.
//!
//! Payloads lie in a pool of slots, and a ring of entries gives their order. Each change of a slot's
//! ownership is one write that also names the new owner's seat, so nothing is ever half done:
//!
//! ```text
//! FREE --claim--> HELD(writer) --publish--> OFFERED(writer, position) --take--> HELD(reader) --> FREE
//! ```
//!
//! An offer counts once the entry at its position names the slot. Positions are published in order
//! and taken in order, and there are as many entries as slots. So whoever holds a slot knows that
//! the entry it overwrites, a lap old, was taken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{LINE, Memory, Word};

/// The bytes of head that a ring needs.
pub const HEAD: usize = 2 * LINE;
/// The number of seats that a word can name.
pub const SEATS: u32 = 1 << 12;

/// Where writers and readers were last seen. Only hints: a slow process may set one back.
const WRITE_HINT: usize = 0;
const READ_HINT: usize = LINE;

// A state is `position | FREE, HELD or OFFERED | seat`, and an entry `lap | slot * STEP | seat`.
// Positions count in steps, so that they fill the top 50 bits and wrap with the word.
const SEAT: u64 = SEATS as u64 - 1;
const FREE: u64 = 0;
const HELD: u64 = 1 << 12;
const OFFERED: u64 = 2 << 12;
const STEP: u64 = 1 << 14;

/// The body is four arrays, each with a word for every slot. One is spare, to make a power of two.
const ARRAYS: usize = 4;
const ENTRIES: u64 = 0;
const STATES: u64 = 1;
const LENGTHS: u64 = 2;

/// The bytes of body that a ring needs. The number of slots is a power of two.
pub const fn body_size(slots: usize) -> usize {
    ARRAYS * 8 * slots
}

/// What all the ends of a ring share.
#[derive(Debug)]
pub struct Pool<M> {
    memory: M,
    slots: u64,
}

impl<M: Memory> Pool<M> {
    /// A view of the ring in `memory`.
    pub fn new(memory: M) -> Self {
        Self { slots: (memory.size() / body_size(1)) as u64, memory }
    }

    /// Makes zeroed memory, not yet shared, an empty ring that has carried `laps` laps of messages.
    pub fn format(&self, laps: u64) {
        let start = laps.wrapping_mul(self.lap_length());
        for index in 0..self.slots {
            self.word(ENTRIES, index).store(start.wrapping_sub(self.lap_length()), Relaxed);
        }
        self.memory.head(WRITE_HINT).store(start, Relaxed);
        self.memory.head(READ_HINT).store(start, Relaxed);
    }

    /// Frees what a seat's last holder left. The caller holds the seat now, and has no slot yet.
    ///
    /// Each slot is freed by one write, so whoever holds the seat next can finish the job.
    pub fn reclaim(&self, seat: u32) {
        for slot in 0..self.slots {
            let state = self.word(STATES, slot).load(Relaxed);
            let position = state & !(STEP - 1);
            let abandoned = state == HELD | u64::from(seat)
                || (state == position | OFFERED | u64::from(seat)
                    && self.entry(position) != self.entry_for(position, slot, seat.into()));
            if abandoned {
                // Fails only if the offer was published after all, and has been taken since.
                // Release: pairs with the swap in `claim`, for the last holder's use of the slot.
                let _ = self.word(STATES, slot).replace(state, FREE, Release);
            }
        }
    }

    /// Gives up a slot that was claimed or taken.
    #[inline]
    pub fn free(&self, slot: usize) {
        // Release: pairs with the swap in `claim`, so our use of the payload is over by then.
        self.word(STATES, slot as u64).store(FREE, Release);
    }

    #[inline]
    fn word(&self, array: u64, index: u64) -> &M::Word {
        self.memory.body((array * self.slots + index) * 8)
    }

    /// The place in the ring of a position, or the slot of an entry.
    #[inline]
    fn index(&self, word: u64) -> u64 {
        (word / STEP) & (self.slots - 1)
    }

    #[inline]
    fn lap_length(&self) -> u64 {
        self.slots * STEP
    }

    /// The first position in the lap of a position or an entry.
    #[inline]
    fn lap(&self, word: u64) -> u64 {
        word & !(self.lap_length() - 1)
    }

    #[inline]
    fn entry(&self, position: u64) -> u64 {
        // Acquire: pairs with the swap in `publish`, for the offer, the length and the payload.
        self.word(ENTRIES, self.index(position)).load(Acquire)
    }

    #[inline]
    fn entry_for(&self, position: u64, slot: u64, seat: u64) -> u64 {
        self.lap(position) | (slot * STEP) | seat
    }

    /// Whether the entry found at `position` is still the last lap's.
    #[inline]
    fn is_unpublished(&self, position: u64, entry: u64) -> bool {
        self.lap(entry) == self.lap(position).wrapping_sub(self.lap_length())
    }

    /// The position after the one at which an entry, found at `position`, was published.
    fn after(&self, position: u64, entry: u64) -> u64 {
        (self.lap(entry) | (self.index(position) * STEP)).wrapping_add(STEP)
    }

    fn hint(&self, hint: usize) -> u64 {
        // Acquire: pairs with the store in `advance`, for the entries before that position.
        self.memory.head(hint).load(Acquire)
    }

    /// Steps past `position`, and tells the others of that side.
    #[inline]
    fn advance(&self, hint: usize, position: u64) -> u64 {
        let next = position.wrapping_add(STEP);
        // Release: pairs with the load in `hint`.
        self.memory.head(hint).store(next, Release);
        next
    }

    /// `position`, or the hint if that is further on.
    #[cold]
    fn catch_up(&self, hint: usize, position: u64) -> u64 {
        let hinted = self.hint(hint);
        if hinted.wrapping_sub(position) < self.lap_length() { hinted } else { position }
    }
}

/// A writing end.
#[derive(Debug)]
pub struct Writer<M> {
    pool: Pool<M>,
    seat: u64,
    /// Every position before this one is published.
    position: u64,
    /// Slots are claimed in turn, as they come free in about that order.
    next_slot: u64,
}

impl<M: Memory> Writer<M> {
    /// The writer in `seat`.
    pub fn new(pool: Pool<M>, seat: u32) -> Self {
        Self { position: pool.hint(WRITE_HINT), seat: seat.into(), next_slot: 0, pool }
    }

    /// The shared part.
    #[inline]
    pub fn pool(&self) -> &Pool<M> {
        &self.pool
    }

    /// Takes a free slot. To find that there is none costs a load for every slot.
    #[inline]
    pub fn claim(&mut self) -> Option<usize> {
        let slot = if self.try_claim(self.next_slot) { self.next_slot } else { self.search()? };
        self.next_slot = (slot + 1) & (self.pool.slots - 1);
        Some(slot as usize)
    }

    /// Queues a claimed slot. A retry means that another writer has published.
    #[inline]
    pub fn publish(&mut self, slot: usize, len: usize) {
        let (pool, slot) = (&self.pool, slot as u64);
        pool.word(LENGTHS, slot).store(len as u64, Relaxed);
        loop {
            let position = self.position;
            let found = pool.entry(position);
            if !pool.is_unpublished(position, found) {
                self.position = pool.catch_up(WRITE_HINT, pool.after(position, found));
                continue;
            }
            pool.word(STATES, slot).store(position | OFFERED | self.seat, Relaxed);
            let entry = pool.entry_for(position, slot, self.seat);
            // Release: pairs with the load in `entry`.
            if pool.word(ENTRIES, pool.index(position)).replace(found, entry, Release).is_ok() {
                self.position = pool.advance(WRITE_HINT, position);
                return;
            }
        }
    }

    #[inline]
    fn try_claim(&self, slot: u64) -> bool {
        let state = self.pool.word(STATES, slot);
        // Acquire: pairs with the writes of `FREE` in `free` and `reclaim`.
        state.load(Relaxed) == FREE && state.replace(FREE, HELD | self.seat, Acquire).is_ok()
    }

    #[cold]
    fn search(&self) -> Option<u64> {
        (self.next_slot + 1..self.pool.slots).chain(0..self.next_slot).find(|&s| self.try_claim(s))
    }
}

/// A reading end.
#[derive(Debug)]
pub struct Reader<M> {
    pool: Pool<M>,
    seat: u64,
    /// Every position before this one is taken.
    position: u64,
}

impl<M: Memory> Reader<M> {
    /// The reader in `seat`.
    pub fn new(pool: Pool<M>, seat: u32) -> Self {
        Self { position: pool.hint(READ_HINT), seat: seat.into(), pool }
    }

    /// The shared part.
    #[inline]
    pub fn pool(&self) -> &Pool<M> {
        &self.pool
    }

    /// Takes the oldest message: its slot and its unchecked length. A retry means that another
    /// reader has taken one.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(usize, usize)> {
        let pool = &self.pool;
        loop {
            let position = self.position;
            let entry = pool.entry(position);
            if pool.is_unpublished(position, entry) {
                return None;
            }
            let mut next = pool.after(position, entry);
            if pool.lap(entry) == pool.lap(position) {
                let (slot, offer) = (pool.index(entry), position | OFFERED | (entry & SEAT));
                if pool.word(STATES, slot).replace(offer, HELD | self.seat, Relaxed).is_ok() {
                    self.position = pool.advance(READ_HINT, position);
                    return Some((slot as usize, pool.word(LENGTHS, slot).load(Relaxed) as usize));
                }
            } else {
                // We were lapped. All up to the entry that this one replaced has been taken.
                next = next.wrapping_sub(pool.lap_length());
            }
            self.position = pool.catch_up(READ_HINT, next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;
    use crate::raw::region::Region;

    const SLOTS: usize = 4;

    #[test]
    fn nothing_changes_when_positions_wrap() {
        // Both the count of messages and the word that holds it cross each edge.
        for bits in [16, 17, 18, 31, 32, 49, 50, 63] {
            let mapping = Segment::create("test", 4096).unwrap().map(0, 4096).unwrap();
            let pool = || Pool::new(Region::<HEAD>::new(&mapping, 0, body_size(SLOTS)));
            pool().format((1 << bits) / SLOTS as u64 - 2);
            let mut writers = [0, 2].map(|seat| Writer::new(pool(), seat));
            let mut readers = [1, 3].map(|seat| Reader::new(pool(), seat));
            // Ends take turns, so each is lapped while it rests.
            for round in 0..8 {
                let (writer, reader) = (&mut writers[round % 2], &mut readers[round / 2 % 2]);
                let sent = (0..).map_while(|i| writer.claim().map(|slot| writer.publish(slot, i)));
                assert_eq!(sent.count(), SLOTS);
                for i in 0..SLOTS {
                    let (slot, len) = reader.take().unwrap();
                    assert_eq!(len, i);
                    reader.pool().free(slot);
                }
                assert_eq!(reader.take(), None);
            }
        }
    }
}
