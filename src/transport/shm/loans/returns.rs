//! The stack on which dropped blocks go back to their pool. Any thread of any rank pushes, and the
//! pool's rank takes the whole stack at once.
//!
//! A block is named by a number other than zero, and links to the one below it. One write puts it
//! on the stack, so a process that dies has either returned it or still holds it. A push depends
//! only on which block is on top, so it is right even if that one has been lent again meanwhile.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

// The loom model compiles this file with its own atomics.
use super::AtomicU64;

/// The top of an empty stack, and the link of the last block.
pub const END: u64 = 0;

/// Pushes `block`, unless `link` fails to record in it which block is below.
#[inline]
pub fn push<E>(top: &AtomicU64, block: u64, link: impl Fn(u64) -> Result<(), E>) -> Result<(), E> {
    let mut below = top.load(Relaxed);
    loop {
        link(below)?;
        // Release: pairs with the swap in `take`, for the link and the last use of the payload.
        match top.compare_exchange(below, block, Release, Relaxed) {
            Ok(_) => return Ok(()),
            Err(found) => below = found,
        }
    }
}

/// Empties the stack, and returns the block that was on top.
#[inline]
pub fn take(top: &AtomicU64) -> u64 {
    // Acquire: pairs with the exchange in every `push` since the last take.
    if top.load(Relaxed) == END { END } else { top.swap(END, Acquire) }
}
