//! The lock-free protocols, each written once over [`Memory`]: a mapping in production, and loom's
//! atomics in the models. They deal in offsets and slot numbers, and never touch a slot.
#![forbid(unsafe_code)]

pub mod broadcast;
pub mod doorbell;
pub mod mpmc;
pub mod packed;
pub mod roster;
pub mod signal;
pub mod spsc;

use std::sync::atomic::Ordering;

/// The distance that keeps two words off one cache line, and off one prefetched pair of lines.
pub const LINE: usize = 128;

/// Slots that lie side by side, and hold messages that follow one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first slot.
    pub slot: usize,
    /// The number of slots.
    pub count: usize,
}

impl Run {
    /// The numbers of the slots.
    #[inline]
    pub fn slots(self) -> std::ops::Range<usize> {
        self.slot..self.slot + self.count
    }
}

/// Shared words, zero at first: a small head, and a body whose size is a power of two.
pub trait Memory {
    /// An atomic word.
    type Word: Word;

    /// The word `offset` bytes into the head.
    fn head(&self, offset: usize) -> &Self::Word;

    /// The word `position` bytes into the body, modulo its size.
    fn body(&self, position: u64) -> &Self::Word;

    /// The size of the body in bytes.
    fn size(&self) -> usize;

    /// The cheap half of an asymmetric `SeqCst` fence. Whoever goes to sleep pays for the other.
    fn light_fence(&self);

    /// A `SeqCst` fence.
    fn full_fence(&self);

    /// Starts to take a word's cache line for writing. Only a hint.
    fn prefetch_to_write(_word: &Self::Word) {}

    /// Starts to fetch a word's cache line for reading. Only a hint.
    fn prefetch_to_read(_word: &Self::Word) {}
}

/// The operations of `AtomicU64` that the protocols use.
#[allow(missing_docs)]
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_add(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64;
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64;
    /// A strong compare-and-swap, relaxed when it fails. The error is the value found.
    fn replace(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64>;
}
