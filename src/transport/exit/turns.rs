//! A lock that costs its owner no atomic operation, and a rare visitor a system call. It is Dekker's
//! algorithm with an asymmetric fence. The loom models compile this file too.
#![forbid(unsafe_code)]

#[cfg(not(loom))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(loom)]
use loom::sync::atomic::AtomicBool;

#[derive(Clone, Copy)]
pub enum Side {
    Owner,
    Visitor,
}

/// Who is inside, or trying to get there. Each side is one thread at a time.
#[derive(Default)]
pub struct Turns([AtomicBool; 2]);

impl Turns {
    /// Returns whether `side` is inside now. `fence` is its half of the fence, which may fail.
    #[inline(always)]
    pub fn try_enter(&self, side: Side, fence: impl FnOnce() -> bool) -> bool {
        let (own, other) = (&self.0[side as usize], &self.0[1 - side as usize]);
        assert!(!own.load(Relaxed), "the lock is taken twice");
        own.store(true, Relaxed);
        // Acquire: pairs with the store in `leave`.
        let is_inside = fence() && !other.load(Acquire);
        if !is_inside {
            self.leave(side);
        }
        is_inside
    }

    #[inline(always)]
    pub fn leave(&self, side: Side) {
        self.0[side as usize].store(false, Release);
    }
}
