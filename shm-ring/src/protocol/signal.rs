//! An event count: any number of sleepers on one futex word, at one load for the notifier.
//!
//! The word is odd while somebody may be asleep. A notifier makes it the next even number, so a
//! sleeper that armed it before cannot mistake a later arming for its own.

use std::sync::atomic::Ordering::Relaxed;

use super::{Memory, Word};

/// The bytes of head that a signal needs.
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
        self.word().fetch_or(ARMED, Relaxed) | ARMED
    }

    /// Follows a change that sleepers wait for. True if the caller must wake them all.
    #[inline]
    pub fn notify(&self) -> bool {
        // Pairs with the heavy fence after `arm`.
        self.0.light_fence();
        let seen = self.word().load(Relaxed);
        seen & ARMED != 0 && self.word().replace(seen, seen.wrapping_add(1), Relaxed).is_ok()
    }
}
