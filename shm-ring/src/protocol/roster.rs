//! Who has joined a ring, and who has left.
//!
//! A seat's word is changed by the holder of its kernel lock, or by a survivor who has found that
//! nobody holds it. A version changes with it, so that one load shows whether there is any news.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Memory, Word};

/// The bytes of head that a roster needs. The body has a word for each seat.
pub const HEAD: usize = 8;

const VERSION: usize = 0;

/// Set before anyone tries for the seat. Seats are tried in order, so a scan can stop without it.
const TRIED: u64 = 1;
const JOINED: u64 = 2;
const PRESENT: u64 = 4;
/// The seat was once asked for by its number, and is kept for whoever asks for it again.
const RESERVED: u64 = 8;
/// The member has fixed the message with which it begins.
const SETTLED: u64 = 16;
/// The rest of the word counts the seat's members, so that none is mistaken for an earlier one.
const MEMBER: u64 = 32;

/// Producers have the even seats, and consumers the odd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Those who send.
    Producer = 0,
    /// Those who receive.
    Consumer = 1,
}

impl Side {
    /// The side that this one talks to.
    pub fn other(self) -> Self {
        match self {
            Self::Producer => Self::Consumer,
            Self::Consumer => Self::Producer,
        }
    }
}

/// A view of a roster.
#[derive(Debug)]
pub struct Roster<M>(pub M);

impl<M: Memory> Roster<M> {
    /// The seats of a side, in the order in which a newcomer must try them.
    pub fn candidates(&self, side: Side) -> impl Iterator<Item = u32> {
        self.seats(side).inspect(|&seat| _ = self.seat(seat).fetch_or(TRIED, Relaxed))
    }

    /// Whether the seat has ever had a member.
    pub fn was_joined(&self, seat: u32) -> bool {
        self.read(seat) & JOINED != 0
    }

    /// Keeps a seat for those who ask for it by its number.
    pub fn reserve(&self, seat: u32) {
        self.seat(seat).fetch_or(RESERVED, Relaxed);
    }

    /// Whether [`Self::reserve`] has been called for the seat.
    pub fn is_reserved(&self, seat: u32) -> bool {
        self.read(seat) & RESERVED != 0
    }

    /// Records a member in a seat.
    pub fn join(&self, seat: u32) {
        let next_member = self.read(seat).wrapping_add(MEMBER) & !SETTLED;
        self.write(seat, next_member | TRIED | JOINED | PRESENT);
    }

    /// Records that a member has fixed the message with which it begins.
    pub fn settle(&self, seat: u32) {
        // Release: pairs with the load in `read`, so the member began before any later message.
        // Beyond loom: there, a load never sees a store that comes later.
        self.seat(seat).fetch_or(SETTLED, Release);
    }

    /// Records that a seat's member has left or died.
    pub fn leave(&self, seat: u32) {
        self.write(seat, self.read(seat) & !PRESENT);
    }

    /// As [`Self::leave`], for a caller that does not hold the seat, and so keeps no successor out
    /// of it. Does nothing, and returns false, if the kernel says that the seat `is_held`.
    pub fn leave_unless(&self, seat: u32, is_held: impl FnOnce() -> bool) -> bool {
        let word = self.read(seat);
        // Release: pairs with the load in `read`, for all that the dead member did.
        let left = !is_held() && self.seat(seat).replace(word, word & !PRESENT, Release).is_ok();
        if left {
            self.announce();
        }
        left
    }

    /// The seats of a side whose members are alive, as far as anyone has noticed.
    pub fn present(&self, side: Side) -> impl Iterator<Item = u32> {
        self.tried(side).filter(|(_, word)| word & PRESENT != 0).map(|(seat, _)| seat)
    }

    /// How many of those members have settled, and so will not begin after a message sent from now on.
    pub fn settled(&self, side: Side) -> usize {
        self.tried(side).filter(|(_, word)| word & (PRESENT | SETTLED) == PRESENT | SETTLED).count()
    }

    /// Changes after each `join` and `leave`.
    #[inline]
    pub fn version(&self) -> u64 {
        // Acquire: pairs with the addition in `announce`, for the seat's word.
        self.0.head(VERSION).load(Acquire)
    }

    /// Whether a side has had members and has none now, and the version for which that holds.
    pub fn is_deserted(&self, side: Side) -> (bool, u64) {
        loop {
            let version = self.version();
            let any = self.tried(side).fold(0, |any, (_, word)| any | word);
            // Otherwise one member could join behind the scan, and another leave ahead of it.
            if self.version() == version {
                return (any & (JOINED | PRESENT) == JOINED, version);
            }
        }
    }

    fn seats(&self, side: Side) -> impl Iterator<Item = u32> {
        (side as u32..(self.0.size() / 8) as u32).step_by(2)
    }

    fn tried(&self, side: Side) -> impl Iterator<Item = (u32, u64)> {
        self.seats(side).map(|seat| (seat, self.read(seat))).take_while(|&(_, word)| word != 0)
    }

    fn seat(&self, seat: u32) -> &M::Word {
        self.0.body(u64::from(seat) * 8)
    }

    fn read(&self, seat: u32) -> u64 {
        // Acquire: pairs with the swaps in `write` and `leave_unless`, for all that a leaver sent.
        self.seat(seat).load(Acquire)
    }

    fn write(&self, seat: u32, word: u64) {
        // Release: pairs with the load in `read`.
        self.seat(seat).swap(word, Release);
        self.announce();
    }

    fn announce(&self) {
        // Release: pairs with the load in `version`.
        self.0.head(VERSION).fetch_add(1, Release);
    }
}
