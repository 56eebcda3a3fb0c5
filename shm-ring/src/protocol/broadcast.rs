//! One writer, and readers that come and go, each with its own cursor on a `packed` ring.
//!
//! Before it reuses any slots, the writer raises the *floor* past their messages, fences, and reads
//! what the readers need. A reader says what it needs, fences, and reads the floor. So either the
//! writer leaves a slot alone, or the reader knows that its message is gone.
//!
//! Where readers hold the writer back, each does that once, as it joins the roster. In a lossy ring
//! it does so for each message, by *pinning* the slot. A table then gives the slot for each place in
//! the lap, and the writer puts a spare slot in the place of a pinned one. There is a spare for each
//! cursor, so the writer never waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::packed::{self, Geometry};
use super::roster::{Roster, Side};
use super::{LINE, Memory, Run, Word};

/// In the ring's head: messages before this position may have been overwritten.
const FLOOR: usize = LINE;
/// In a cursor: one more than the slot that is being read, or zero.
const PIN: usize = 8;
/// In a cursor: not zero if its last reader began at [`Start::Next`], and so has no successor.
const IS_CASUAL: usize = 16;

/// The bytes of body that a lossy ring needs for its table.
pub const fn body_size(geometry: Geometry) -> usize {
    (geometry.slots as usize).next_power_of_two() * 8
}

fn floor(ring: &impl Memory) -> u64 {
    // Acquire: pairs with the store in `Writer::look`, for a tail that is not behind the floor.
    ring.head(FLOOR).load(Acquire)
}

/// The slot at a place in the lap. The table holds differences, so a zeroed one changes nothing.
#[inline]
fn slot_at(ring: &impl Memory, place: usize) -> usize {
    place ^ ring.body(place as u64 * 8).load(Relaxed) as usize
}

/// The writing end.
#[derive(Debug)]
pub struct Writer<M, R> {
    packed: packed::Writer<M>,
    ring: M,
    /// The cursor of each consumer's seat.
    cursors: Vec<M>,
    roster: Roster<R>,
    geometry: Geometry,
    /// The slots that are not in the table. Empty unless the ring is lossy.
    spares: Vec<usize>,
    /// The slots that were pinned at the last look.
    pinned: Vec<usize>,
}

impl<M: Memory + Clone, R: Memory> Writer<M, R> {
    /// Goes on after the ring's last message.
    pub fn new(
        ring: M,
        cursors: Vec<M>,
        roster: Roster<R>,
        geometry: Geometry,
        lossy: bool,
    ) -> Self {
        let spares =
            if lossy { spares(&ring, geometry.slots as usize, cursors.len()) } else { vec![] };
        let packed = packed::Writer::after(floor(&ring), ring.clone(), geometry);
        Self {
            packed,
            pinned: Vec::with_capacity(spares.len()),
            spares,
            ring,
            cursors,
            roster,
            geometry,
        }
    }

    /// The number of messages ever published.
    #[inline]
    pub fn position(&self) -> u64 {
        self.packed.position()
    }

    /// Makes up to a step of slots free, and returns how many it could.
    pub fn look(&mut self) -> usize {
        let Geometry { slots, step, .. } = self.geometry;
        let wanted = self.position() + step;
        if wanted > floor(&self.ring) + slots {
            // Release: pairs with the load in `floor`. The last look's fence does as much, unless it
            // was a dead writer's.
            // Beyond loom: there, one thread plays a writer and its successor.
            self.ring.head(FLOOR).store(wanted - slots, Release);
        }
        // Pairs with the fences in `Reader::new` and `Reader::pin`.
        self.ring.full_fence();
        if self.is_lossy() {
            self.replace_pinned();
            return self.packed.allow(wanted);
        }
        let cursors =
            self.roster.present(Side::Consumer).map(|seat| &self.cursors[seat as usize / 2]);
        let limit = cursors.map(|cursor| packed::returned(cursor) + slots).fold(wanted, u64::min);
        self.packed.allow(limit)
    }

    /// How many of the slots that the last look found are left in this lap.
    #[inline]
    pub fn known(&self) -> usize {
        self.packed.known()
    }

    /// Up to `most` of the slots that the last look made free. It changes nothing.
    #[inline]
    pub fn claim(&self, most: usize) -> Option<Run> {
        let places = self.packed.claim(most)?;
        if !self.is_lossy() {
            return Some(places);
        }
        let slot = slot_at(&self.ring, places.slot);
        let follows = |&i: &usize| slot_at(&self.ring, places.slot + i) == slot + i;
        Some(Run { slot, count: 1 + (1..places.count).take_while(follows).count() })
    }

    /// As [`packed::Writer::publish`].
    #[inline(always)]
    pub fn publish(&mut self, count: usize, lone: Option<&[u8]>) {
        self.packed.publish(count, lone);
        // Now, while the message travels, so that the next one does not wait for it.
        if self.packed.claim(1).is_none() {
            self.look();
        }
    }

    #[inline]
    fn is_lossy(&self) -> bool {
        !self.spares.is_empty()
    }

    /// Puts a spare in the place of each pinned slot in the next step.
    fn replace_pinned(&mut self) {
        // Acquire: pairs with the store in `set_pin`, so the reader is done with any other slot.
        let pins = self.cursors.iter().map(|cursor| cursor.head(PIN).load(Acquire));
        self.pinned.clear();
        self.pinned.extend(pins.filter_map(|pin| (pin as usize).checked_sub(1)));
        if self.pinned.is_empty() {
            return;
        }
        let Geometry { slots, step, .. } = self.geometry;
        let places = (0..slots as usize).cycle().skip((self.position() % slots) as usize);
        for place in places.take(step as usize) {
            let slot = slot_at(&self.ring, place);
            if self.pinned.contains(&slot) {
                let spare = self.spares.iter_mut().find(|spare| !self.pinned.contains(spare));
                let spare = std::mem::replace(spare.expect("a spare for each pin"), slot);
                self.ring.body(place as u64 * 8).store((place ^ spare) as u64, Relaxed);
            }
        }
    }
}

/// The slots that are not in the table.
fn spares(ring: &impl Memory, places: usize, cursors: usize) -> Vec<usize> {
    let mut is_spare = vec![true; places + cursors];
    (0..places).for_each(|place| is_spare[slot_at(ring, place)] = false);
    (0..is_spare.len()).filter(|&slot| is_spare[slot]).collect()
}

/// Where a reader begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// With the next message to be published.
    Next,
    /// With the first message that the cursor's last reader did not release, if it is still there.
    /// What a reader did that began with `Next` does not count.
    Resume,
}

/// A reading end.
#[derive(Debug)]
pub struct Reader<M> {
    packed: packed::Reader<M>,
    lossy: bool,
}

impl<M: Memory> Reader<M> {
    /// The reader of a cursor, whose seat the caller has just joined in the roster.
    pub fn new(ring: M, cursor: M, geometry: Geometry, lossy: bool, start: Start) -> Self {
        if start == Start::Resume && cursor.head(IS_CASUAL).load(Relaxed) != 0 {
            // Before the fence, or the writer could go by the later position that is there now.
            packed::rewind(&cursor);
        }
        // Pairs with the fence in `Writer::look`.
        ring.full_fence();
        cursor.head(IS_CASUAL).store((start == Start::Next).into(), Relaxed);
        let floor = floor(&ring);
        let oldest = if start == Start::Next { packed::published(&ring, floor) } else { floor };
        let packed = packed::Reader::new(ring, cursor, geometry, oldest);
        if start == Start::Next {
            packed.record_consumed();
        }
        Self { packed, lossy }
    }

    /// The reader underneath, to ask about its position.
    #[inline]
    pub fn packed(&self) -> &packed::Reader<M> {
        &self.packed
    }

    /// Finds out how many messages are waiting, or were.
    #[inline]
    pub fn look(&mut self) -> usize {
        self.packed.look()
    }

    /// Hands out up to `most` of the messages that the last look found, or just one in a lossy ring.
    /// After `None`, look again.
    #[inline]
    pub fn take(&mut self, most: usize) -> Option<Run> {
        if !self.lossy {
            return self.packed.take(most);
        }
        let place = self.packed.peek(1)?.slot;
        let slot = if self.packed.copied().is_some() { place } else { self.pin(place)? };
        self.packed.take(1).map(|run| Run { slot, ..run })
    }

    /// Passes the first `count` messages of the last take. True if the writer may be waiting for it.
    #[inline]
    pub fn release(&mut self, count: usize) -> bool {
        if self.lossy {
            self.set_pin(0);
        }
        self.packed.release(count) && !self.lossy
    }

    /// Pins the slot of the oldest message, or else skips the messages that are gone.
    #[inline]
    fn pin(&mut self, place: usize) -> Option<usize> {
        let slot = slot_at(self.packed.ring(), place);
        self.set_pin(slot as u64 + 1);
        // Pairs with the fence in `Writer::look`. If the table has changed, so has the floor.
        self.packed.ring().full_fence();
        let floor = floor(self.packed.ring());
        if floor > self.packed.position() {
            self.packed.skip_to(floor);
            return None;
        }
        Some(slot)
    }

    #[inline]
    fn set_pin(&self, pin: u64) {
        // Release: pairs with the load in `replace_pinned`.
        self.packed.cursor().head(PIN).store(pin, Release);
    }
}
