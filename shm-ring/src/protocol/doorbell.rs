//! One word to poll, and to sleep on, in place of many rings.
//!
//! Each writer has a bit in a leaf word, and each leaf a bit in the summary. The summary also says
//! whether the owner sleeps, so its order of changes alone decides whether the owner sees a bit or
//! a writer sees the sleeper.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Memory, Word};

/// The bytes of head that a doorbell needs. The leaves follow on the same cache line.
pub const HEAD: usize = 8;

const SUMMARY: usize = 0;
/// The summary's bits for leaves. Leaves that are this far apart share one.
const GROUPS: usize = 63;
const ASLEEP: u64 = 1 << GROUPS;

/// The bytes of body that a doorbell needs.
pub const fn body_size(writers: usize) -> usize {
    writers.div_ceil(64).next_power_of_two() * 8
}

/// Either side of a doorbell.
#[derive(Clone, Debug)]
pub struct Doorbell<M> {
    memory: M,
    writers: usize,
}

impl<M: Memory> Doorbell<M> {
    /// A view of the doorbell in `memory`.
    pub fn new(memory: M, writers: usize) -> Self {
        Self { memory, writers }
    }

    /// Sets the writer's bit. True for the first caller after the owner fell asleep.
    #[inline]
    pub fn ring(&self, writer: usize) -> bool {
        assert!(writer < self.writers, "no such writer");
        let leaf = writer / 64;
        // Release: pairs with the swap of the leaf in `take_bits`, for what the bell announces.
        self.leaf(leaf).fetch_or(1 << (writer % 64), Release);
        // Release: pairs with the swap of the summary in `take_bits`, for the leaf's bit.
        // Beyond loom: it never reorders two read-modify-writes, as an Arm core may.
        self.memory.head(SUMMARY).fetch_or(1 << (leaf % GROUPS), Release) == ASLEEP
    }

    /// Takes the bits that are set, and calls `visit` with the writer of each.
    #[inline]
    pub fn answer(&self, visit: impl FnMut(usize)) {
        if self.has_rung() {
            self.take_bits(visit);
        }
    }

    /// Whether any bit is set.
    #[inline]
    pub fn has_rung(&self) -> bool {
        self.memory.head(SUMMARY).load(Relaxed) & !ASLEEP != 0
    }

    /// Whether no bit is set and the owner is awake. It is cheaper than [`Self::has_rung`].
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.memory.head(SUMMARY).load(Relaxed) == 0
    }

    /// Marks the owner asleep, unless a bit is set.
    pub fn try_sleep(&self) -> bool {
        matches!(self.memory.head(SUMMARY).replace(0, ASLEEP, Relaxed), Ok(_) | Err(ASLEEP))
    }

    /// Marks the owner awake.
    pub fn wake(&self) {
        self.memory.head(SUMMARY).fetch_and(!ASLEEP, Relaxed);
    }

    #[cold]
    fn take_bits(&self, mut visit: impl FnMut(usize)) {
        // Acquire: pairs with the change to the summary in `ring`.
        // Beyond loom: as there.
        let groups = self.memory.head(SUMMARY).swap(0, Acquire) & !ASLEEP;
        let leaves = self.writers.div_ceil(64);
        for leaf in ones(groups).flat_map(|group| (group..leaves).step_by(GROUPS)) {
            // Acquire: pairs with the change to the leaf in `ring`.
            let writers = ones(self.leaf(leaf).swap(0, Acquire)).map(|bit| leaf * 64 + bit);
            writers.filter(|&writer| writer < self.writers).for_each(&mut visit);
        }
    }

    #[inline]
    fn leaf(&self, leaf: usize) -> &M::Word {
        self.memory.body(leaf as u64 * 8)
    }
}

/// The numbers of the bits that are set.
fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}
