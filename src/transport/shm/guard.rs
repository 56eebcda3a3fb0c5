//! The ordering between a sender that takes an exposed buffer back and a receiver that is reading
//! it. It is a sequence lock with a single change. The loom models compile this file too.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU64, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, fence};

/// Clears the guard. After this the sender may overwrite or free its buffer.
pub fn clear(guard: &AtomicU64) {
    guard.store(0, Relaxed);
    // Release: pairs with the fence in `read`, so whoever sees a later write sees this one too.
    fence(Release);
}

/// Runs `copy`, and returns whether it succeeded while the guard was set all along.
pub fn read(is_set: impl Fn() -> bool, copy: impl FnOnce() -> bool) -> bool {
    is_set() && copy() && {
        // Acquire: pairs with the fence in `clear`.
        fence(Acquire);
        is_set()
    }
}
