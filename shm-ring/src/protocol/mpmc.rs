//! Many writers and many readers, any of which may stop or die between two instructions.
//!
//! Payloads lie in a pool of slots, whose numbers go round through two queues: of free slots, and of
//! messages. Each change of a slot's ownership is one write that also names the new owner's seat,
//! so nothing is ever half done:
//!
//! ```text
//! HELD(seat) --put--> OFFERED(seat, queue, position) --get--> HELD(another seat)
//! ```
//!
//! An offer counts once the queue's entry at its position names the slot. Positions are published in
//! order and taken in order, and a queue has as many entries as there are slots. So whoever holds a
//! slot knows that the entry it overwrites, a lap old, was taken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{LINE, Memory, Run, Word};

/// The bytes of head that each of a ring's three arrays needs. The body has a word for each slot.
pub const HEAD: usize = 2 * LINE;
/// The number of seats that a word can name.
pub const SEATS: u32 = 1 << 12;

/// In a queue's head: where the last `put` and the last `get` were seen. Only hints: a slow process
/// may set one back.
const PUT_HINT: usize = 0;
const GET_HINT: usize = LINE;

// A state is `position | HELD, or the queue's offer | seat`, and an entry is
// `lap | slot * STEP | REDELIVERED or 0 | seat`.
// Positions count in steps, so that they fill the top 50 bits and wrap with the word.
const SEAT: u64 = SEATS as u64 - 1;
const HELD: u64 = 1 << 12;
const REDELIVERED: u64 = 1 << 12;
const STEP: u64 = 1 << 14;

/// An end that has taken this many slots looks ahead: a cache line's worth of words.
const SCOUT_EVERY: u64 = 8;
/// How many positions ahead it looks.
pub const SCOUT_AHEAD: u64 = 16;

#[derive(Clone, Copy)]
enum Queue {
    Free = 0,
    Messages = 1,
}

impl Queue {
    #[inline]
    fn other(self) -> Self {
        match self {
            Self::Free => Self::Messages,
            Self::Messages => Self::Free,
        }
    }

    /// The state of a slot that `seat` offers at `position`.
    #[inline]
    fn offer(self, position: u64, seat: u64) -> u64 {
        position | (2 + self as u64) << 12 | seat
    }
}

/// What all the ends of a ring share.
#[derive(Debug)]
pub struct Pool<M> {
    states: M,
    /// The entries of each queue.
    queues: [M; 2],
    /// The bits of a position or an entry that give its lap.
    lap_bits: u64,
}

impl<M: Memory> Pool<M> {
    /// A view of the ring in three arrays of one size.
    pub fn new([states, free, messages]: [M; 3]) -> Self {
        let lap_bits = (states.size() as u64 / 8 * STEP).wrapping_neg();
        Self { states, queues: [free, messages], lap_bits }
    }

    /// Makes zeroed memory, not yet shared, an empty ring that has carried `laps` laps of messages.
    pub fn format(&self, laps: u64) {
        let start = laps.wrapping_mul(self.lap_length());
        for position in (0..self.slots()).map(|slot| start | (slot * STEP)) {
            self.state(position).store(Queue::Free.offer(position, 0), Relaxed);
            self.entry_word(Queue::Free, position).store(position, Relaxed);
            let last_lap = start.wrapping_sub(self.lap_length());
            self.entry_word(Queue::Messages, position).store(last_lap, Relaxed);
        }
        let [free, messages] = &self.queues;
        free.head(PUT_HINT).store(start.wrapping_add(self.lap_length()), Relaxed);
        for hint in [free.head(GET_HINT), messages.head(PUT_HINT), messages.head(GET_HINT)] {
            hint.store(start, Relaxed);
        }
    }

    fn slots(&self) -> u64 {
        self.lap_length() / STEP
    }

    /// Whether `seat` holds the slot, or has offered it and not published the offer.
    fn is_left_by(&self, seat: u64, slot: u64, state: u64) -> bool {
        let position = state & !(STEP - 1);
        let is_unpublished = |queue: Queue| {
            state == queue.offer(position, seat)
                && self.entry(queue, position) & !REDELIVERED
                    != self.entry_for(position, slot, seat)
        };
        state == HELD | seat || is_unpublished(Queue::Free) || is_unpublished(Queue::Messages)
    }

    /// The state of the slot that an entry names.
    #[inline]
    fn state(&self, entry: u64) -> &M::Word {
        self.states.body(entry / (STEP / 8))
    }

    #[inline]
    fn entry_word(&self, queue: Queue, position: u64) -> &M::Word {
        self.queues[queue as usize].body(position / (STEP / 8))
    }

    /// The place in a queue of a position, or the slot of an entry.
    #[inline]
    fn index(&self, word: u64) -> u64 {
        (word & !self.lap_bits) / STEP
    }

    #[inline]
    fn lap_length(&self) -> u64 {
        self.lap_bits.wrapping_neg()
    }

    /// The first position in the lap of a position or an entry.
    #[inline]
    fn lap(&self, word: u64) -> u64 {
        word & self.lap_bits
    }

    #[inline]
    fn entry(&self, queue: Queue, position: u64) -> u64 {
        // Acquire: pairs with the swap in `put`, for the offer and the last holder's use of the slot.
        self.entry_word(queue, position).load(Acquire)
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

    fn hint(&self, queue: Queue, hint: usize) -> u64 {
        // Acquire: pairs with the store in `advance`, for the entries before that position.
        self.queues[queue as usize].head(hint).load(Acquire)
    }

    /// Steps past `position`, and tells the others.
    #[inline]
    fn advance(&self, queue: Queue, hint: usize, position: u64) -> u64 {
        let next = position.wrapping_add(STEP);
        // Release: pairs with the load in `hint`.
        self.queues[queue as usize].head(hint).store(next, Release);
        next
    }

    /// `position`, or the hint if that is further on.
    #[cold]
    fn catch_up(&self, queue: Queue, hint: usize, position: u64) -> u64 {
        let hinted = self.hint(queue, hint);
        if hinted.wrapping_sub(position) < self.lap_length() { hinted } else { position }
    }

    /// Where to go on getting, now that another end has taken what was at `position`.
    #[cold]
    fn pass(&self, queue: Queue, position: u64, entry: u64) -> u64 {
        // If we were lapped, all up to the entry that this one replaced has been taken.
        let back = if self.lap(entry) == self.lap(position) { 0 } else { self.lap_length() };
        self.catch_up(queue, GET_HINT, self.after(position, entry).wrapping_sub(back))
    }
}

/// A writer, which claims and publishes, or a reader, which takes and frees.
#[derive(Debug)]
pub struct End<M> {
    pool: Pool<M>,
    seat: u64,
    /// For each queue, every position before this one is published.
    put_at: [u64; 2],
    /// In the queue that this end gets slots from, every position before this one is taken.
    get_at: u64,
    /// The entry of the first slot in the last run.
    first_entry: u64,
    is_far_behind: bool,
}

impl<M: Memory> End<M> {
    /// The writer in `seat`.
    pub fn writer(pool: Pool<M>, seat: u32) -> Self {
        Self::new(pool, seat, Queue::Free)
    }

    /// The reader in `seat`.
    pub fn reader(pool: Pool<M>, seat: u32) -> Self {
        Self::new(pool, seat, Queue::Messages)
    }

    fn new(pool: Pool<M>, seat: u32, source: Queue) -> Self {
        let get_at = pool.hint(source, GET_HINT);
        // An end seldom puts a slot back where it got it, and can catch up when it does.
        let mut put_at = [get_at; 2];
        put_at[source.other() as usize] = pool.hint(source.other(), PUT_HINT);
        Self { pool, seat: seat.into(), put_at, get_at, first_entry: 0, is_far_behind: false }
    }

    /// Takes up to `most` free slots.
    #[inline(always)]
    pub fn claim(&mut self, most: usize) -> Option<Run> {
        self.get_run(Queue::Free, most, drop)
    }

    /// Queues claimed slots as messages.
    #[inline(always)]
    pub fn publish(&mut self, run: Run) {
        run.slots().for_each(|slot| self.put(Queue::Messages, slot as u64, 0));
    }

    /// Takes up to `most` of the oldest messages. `expect` hears of the first slot before the
    /// swap that takes it, so that its payload can be fetched meanwhile.
    #[inline(always)]
    pub fn take(&mut self, most: usize, expect: impl Fn(usize)) -> Option<Run> {
        self.get_run(Queue::Messages, most, expect)
    }

    /// Gives up slots that were claimed or taken.
    #[inline(always)]
    pub fn free(&mut self, run: Run) {
        run.slots().for_each(|slot| self.put(Queue::Free, slot as u64, 0));
    }

    /// Whether a slot has been freed since this end last claimed all that it could.
    #[inline]
    pub fn may_have_room(&self) -> bool {
        self.is_published(Queue::Free)
    }

    /// Whether a message has been published since this end last took all that it could.
    #[inline]
    pub fn may_have_message(&self) -> bool {
        self.is_published(Queue::Messages)
    }

    /// Whether [`SCOUT_AHEAD`] slots were waiting for this end when it last looked ahead.
    #[inline]
    pub fn is_far_behind(&self) -> bool {
        self.is_far_behind
    }

    /// Whether the messages that were last taken had been taken before.
    pub fn took_redelivered(&self) -> bool {
        self.first_entry & REDELIVERED != 0
    }

    /// Grows by one with each slot that any end of this side gets, as far as this end has seen.
    #[inline]
    pub fn progress(&self) -> u64 {
        self.get_at / STEP
    }

    /// Frees the slots that the seat's last holder left, or with `redeliver` queues them as messages
    /// again. The caller holds the seat now, and has no slot yet.
    ///
    /// A slot names the seat until it is in a queue, so the seat's next holder can finish the job.
    pub fn reclaim(&mut self, redeliver: bool) {
        let (queue, mark) =
            if redeliver { (Queue::Messages, REDELIVERED) } else { (Queue::Free, 0) };
        for slot in 0..self.pool.slots() {
            let word = self.pool.state(slot * STEP);
            let state = word.load(Relaxed);
            // The swap fails only if the offer was published after all, and has been taken since.
            if self.pool.is_left_by(self.seat, slot, state)
                && word.replace(state, HELD | self.seat, Relaxed).is_ok()
            {
                self.put(queue, slot, mark);
            }
        }
    }

    /// Adds a held slot to a queue. A retry means that another end has added one.
    #[inline(always)]
    fn put(&mut self, queue: Queue, slot: u64, mark: u64) {
        let (pool, at) = (&self.pool, &mut self.put_at[queue as usize]);
        loop {
            let position = *at;
            let (word, state) = (pool.entry_word(queue, position), pool.state(slot * STEP));
            let entry = pool.entry_for(position, slot, self.seat) | mark;
            let found = pool.entry(queue, position);
            if !pool.is_unpublished(position, found) {
                *at = pool.catch_up(queue, PUT_HINT, pool.after(position, found));
                continue;
            }
            state.store(queue.offer(position, self.seat), Relaxed);
            // Release: pairs with the load in `entry`.
            if word.replace(found, entry, Release).is_ok() {
                *at = pool.advance(queue, PUT_HINT, position);
                return;
            }
        }
    }

    #[inline(always)]
    fn get_run(&mut self, queue: Queue, most: usize, expect: impl Fn(usize)) -> Option<Run> {
        let slot_bits = self.pool.lap_length() - STEP;
        let first = self.get(queue, |entry| {
            expect(((entry & slot_bits) / STEP) as usize);
            true
        })?;
        self.first_entry = first;
        let mut run = Run { slot: self.pool.index(first) as usize, count: 1 };
        let slot_and_mark = slot_bits | REDELIVERED;
        while run.count < most {
            let next = (first & slot_and_mark) + run.count as u64 * STEP;
            if self.get(queue, |entry| entry & slot_and_mark == next).is_none() {
                break;
            }
            run.count += 1;
        }
        Some(run)
    }

    /// Takes a queue's oldest slot if its entry `is_wanted`, and returns the entry. A retry means
    /// that another end has taken one.
    #[inline(always)]
    fn get(&mut self, queue: Queue, is_wanted: impl Fn(u64) -> bool) -> Option<u64> {
        let (pool, at) = (&self.pool, &mut self.get_at);
        loop {
            let position = *at;
            let entry = pool.entry(queue, position);
            if pool.lap(entry) == pool.lap(position) {
                if !is_wanted(entry) {
                    return None;
                }
                // A prefetch can run ahead of the branches before it, and a swap cannot.
                M::prefetch_to_write(pool.state(entry));
                let offer = queue.offer(position, entry & SEAT);
                if pool.state(entry).replace(offer, HELD | self.seat, Relaxed).is_ok() {
                    *at = pool.advance(queue, GET_HINT, position);
                    if (position / STEP) % SCOUT_EVERY == SCOUT_EVERY - 1 {
                        self.scout(queue, position);
                    }
                    return Some(entry);
                }
            } else if pool.is_unpublished(position, entry) {
                return None;
            }
            *at = pool.pass(queue, position, entry);
        }
    }

    /// If the queue is long, starts to take the words that this end will soon write. If it is short,
    /// the other side is writing them now.
    #[inline]
    fn scout(&mut self, queue: Queue, position: u64) {
        let pool = &self.pool;
        let ahead = |position: u64| position.wrapping_add(SCOUT_AHEAD * STEP);
        let entry = pool.entry_word(queue, ahead(position)).load(Relaxed);
        self.is_far_behind = pool.lap(entry) == pool.lap(ahead(position));
        if self.is_far_behind {
            let other = queue.other();
            M::prefetch_to_write(pool.state(entry));
            // Two lines, because a batch gets all its slots before it puts any.
            let put_at = ahead(self.put_at[other as usize]);
            for position in [put_at, put_at.wrapping_add(SCOUT_EVERY * STEP)] {
                M::prefetch_to_write(pool.entry_word(other, position));
            }
            M::prefetch_to_read(pool.entry_word(queue, ahead(ahead(position))));
        }
    }

    #[inline]
    fn is_published(&self, queue: Queue) -> bool {
        !self.pool.is_unpublished(self.get_at, self.pool.entry(queue, self.get_at))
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
            let pool = || {
                Pool::new([0, 1024, 2048].map(|at| Region::<HEAD>::new(&mapping, at, SLOTS * 8)))
            };
            pool().format((1 << bits) / SLOTS as u64 - 2);
            let mut writers = [0, 2].map(|seat| End::writer(pool(), seat));
            let mut readers = [1, 3].map(|seat| End::reader(pool(), seat));
            // Ends take turns, so each is lapped while it rests.
            for round in 0..8 {
                let (writer, reader) = (&mut writers[round % 2], &mut readers[round / 2 % 2]);
                let sent: Vec<_> = std::iter::from_fn(|| writer.claim(1)).collect();
                assert_eq!(sent.len(), SLOTS);
                sent.iter().for_each(|&run| writer.publish(run));
                for run in sent {
                    assert_eq!(reader.take(1, drop), Some(run));
                    reader.free(run);
                }
                assert_eq!(reader.take(1, drop), None);
            }
        }
    }
}
