//! An event count: any number of sleepers on one futex word, at one load for the notifier.
//!
//! The word is odd while somebody may be asleep. A notifier makes it the next even number, so a
//! sleeper that armed it before cannot mistake a later arming for its own.
//!
//! A sleeper that waits on a descriptor first leaves its address in the word for its seat.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Memory, Word};

/// The bytes of head that a signal needs. The body has a word for each seat.
pub const HEAD: usize = 8;

const ARMED: u64 = 1;

/// Either side of a signal.
#[derive(Debug)]
pub struct Signal<M>(pub M);

impl<M: Memory> Signal<M> {
    /// The word to sleep on.
    #[inline]
    pub fn word(&self) -> &M::Word {
        self.0.head(0)
    }

    /// Announces a sleeper, who must then issue the heavy fence, look once more, and sleep only
    /// while the word has the value returned.
    pub fn arm(&self) -> u64 {
        // Release: pairs with the swap in `disarm`, for the sleeper's address.
        self.word().fetch_or(ARMED, Release) | ARMED
    }

    /// Asks the next notifier to write to `address`, which is not zero. Comes before `arm`.
    pub fn leave_address(&self, seat: u32, address: u64) {
        self.address(seat).swap(address, Relaxed);
    }

    /// Takes the address that was left in a seat. Follows a `notify` that was true.
    pub fn take_address(&self, seat: u32) -> Option<u64> {
        let word = self.address(seat);
        (word.load(Relaxed) != 0).then(|| word.swap(0, Relaxed)).filter(|&address| address != 0)
    }

    /// Follows a change that sleepers wait for. True if the caller must wake them all.
    #[inline]
    pub fn notify(&self) -> bool {
        // Pairs with the heavy fence after `arm`.
        self.0.light_fence();
        let seen = self.word().load(Relaxed);
        seen & ARMED != 0 && self.disarm(seen)
    }

    #[cold]
    fn disarm(&self, seen: u64) -> bool {
        // Acquire: pairs with the change in `arm`.
        self.word().replace(seen, seen.wrapping_add(1), Acquire).is_ok()
    }

    fn address(&self, seat: u32) -> &M::Word {
        self.0.body(u64::from(seat) * 8)
    }
}
