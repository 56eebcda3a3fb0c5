//! Who has joined a ring, and who has left.
//!
//! A seat's word is changed only by the holder of its kernel lock, who may be a survivor acting for
//! the dead. A version changes with it, so that one load shows whether there is any news.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Memory, Word};

/// The bytes of head that a roster needs. The body has a word for each seat.
pub const HEAD: usize = 8;

const VERSION: usize = 0;

/// Set before anyone tries for the seat. Seats are tried in order, so a scan can stop without it.
const TRIED: u64 = 1;
const JOINED: u64 = 2;
const PRESENT: u64 = 4;

/// Producers have the even seats, and consumers the odd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Those who send.
    Producer = 0,
    /// Those who receive.
    Consumer = 1,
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

    /// Records a member in a seat.
    pub fn join(&self, seat: u32) {
        self.write(seat, TRIED | JOINED | PRESENT);
    }

    /// Records that a seat's member has left or died.
    pub fn leave(&self, seat: u32) {
        self.write(seat, TRIED | JOINED);
    }

    /// The seats of a side whose members are alive, as far as anyone has noticed.
    pub fn present(&self, side: Side) -> impl Iterator<Item = u32> {
        self.tried(side).filter(|(_, word)| word & PRESENT != 0).map(|(seat, _)| seat)
    }

    /// Changes after each `join` and `leave`.
    #[inline]
    pub fn version(&self) -> u64 {
        // Acquire: pairs with the swap in `write`, for the seat's word.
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
        // Acquire: pairs with the store in `write`, for all that a leaver sent.
        self.seat(seat).load(Acquire)
    }

    fn write(&self, seat: u32, word: u64) {
        // Release: pairs with the load in `read`.
        self.seat(seat).store(word, Release);
        // Release: pairs with the load in `version`.
        self.0.head(VERSION).fetch_add(1, Release);
    }
}
