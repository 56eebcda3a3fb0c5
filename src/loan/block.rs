//! A block of a loan pool: shared memory with exactly one owner at a time, in any process.
//!
//! A header before the payload says whether the block is in use. Its owner clears that on drop, and
//! only then does the pool's rank lend the memory again.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use shm_ring::raw::prefetch;
use shm_ring::{Mapping, Origin, Presence};

use crate::Rank;

/// The bytes before each payload, and the alignment of both.
pub(super) const HEADER: usize = 128;

/// The values of a header's first word, besides zero.
const LENT: u64 = 1;
const OPENED: u64 = 2;

/// One rank's pool, mapped. While it lives, this rank counts as alive, so its views stay valid.
pub(super) struct Arena {
    pub mapping: Mapping,
    pub origin: Origin,
    pub _presence: Arc<Presence>,
}

impl Arena {
    /// Whether the block at `offset` has been dropped, by whoever had it last.
    #[inline]
    pub fn is_released(&self, offset: usize) -> bool {
        // One trip fetches the line both for this and for `claim`.
        prefetch::to_write(self.mapping.as_ptr().wrapping_add(offset));
        // Acquire: pairs with the store in `Block::drop`, so the last owner is done with the bytes.
        self.header(offset).in_use.load(Acquire) == 0
    }

    /// Whether the block at `offset` has been lent, and no receiver has taken it up.
    pub fn is_unopened(&self, offset: usize) -> bool {
        // It is asked only once the holder has closed, and learning that has ordered its `open`.
        self.header(offset).in_use.load(Relaxed) == LENT
    }

    /// The rank to which the block at `offset` was sent, if it was.
    pub fn holder(&self, offset: usize) -> Option<Rank> {
        self.header(offset).holder.load(Relaxed).checked_sub(1).map(|rank| Rank(rank as u32))
    }

    /// Starts to take the header at `offset`, and the first line of its payload.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        let header = self.mapping.as_ptr().wrapping_add(offset);
        prefetch::to_write(header);
        prefetch::to_write(header.wrapping_add(HEADER));
    }

    /// As [`prefetch`](Self::prefetch), for a receiver, which only reads the payload.
    #[inline]
    pub fn prefetch_to_read(&self, offset: usize) {
        let header = self.mapping.as_ptr().wrapping_add(offset);
        prefetch::to_write(header);
        prefetch::to_read(header.wrapping_add(HEADER));
    }

    #[inline]
    fn header(&self, offset: usize) -> &Header {
        assert!(offset.is_multiple_of(HEADER) && offset + HEADER <= self.mapping.len());
        // SAFETY: aligned and within the mapping, and a block's header is only accessed atomically.
        unsafe { &*self.mapping.as_ptr().add(offset).cast() }
    }
}

#[repr(C)]
struct Header {
    in_use: AtomicU64,
    /// One more than a rank, or zero. Only the pool's own rank reads or writes it.
    holder: AtomicU64,
}

pub(crate) struct Block {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
    /// Whether dropping it gives the memory back.
    owned: bool,
}

impl Block {
    /// The block at `offset`, unless it would overrun the pool.
    ///
    /// # Safety
    /// The memory is backed, and nobody else uses it until this block is dropped or handed over.
    #[inline]
    pub(super) unsafe fn at(arena: Arc<Arena>, offset: usize, len: usize) -> Option<Self> {
        let end = offset.checked_add(HEADER)?.checked_add(len)?;
        let fits = offset.is_multiple_of(HEADER) && end <= arena.mapping.len();
        fits.then(|| Self { arena, offset, len, owned: true })
    }

    /// Marks a new block as in use, and as not yet sent.
    #[inline]
    pub(super) fn claim(&self) {
        // The frame that hands the block over publishes both.
        let header = self.arena.header(self.offset);
        header.in_use.store(LENT, Relaxed);
        header.holder.store(0, Relaxed);
    }

    /// Marks a block that was handed over as taken up, so that it survives this rank's close.
    #[inline]
    pub(super) fn open(&self) {
        self.arena.header(self.offset).in_use.store(OPENED, Relaxed);
    }

    #[inline]
    pub(super) fn is_in(&self, arena: &Arc<Arena>) -> bool {
        Arc::ptr_eq(&self.arena, arena)
    }

    /// Names the block to another rank of the node.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset as u64
    }

    /// Gives up the block, which `rank` has been told of and now owns.
    #[inline]
    pub fn hand_over(mut self, rank: Rank) {
        self.arena.header(self.offset).holder.store(u64::from(rank.0) + 1, Relaxed);
        self.owned = false;
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: within the mapping, initialised as all shared memory is, and ours alone.
        unsafe { std::slice::from_raw_parts(self.payload(), self.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.payload(), self.len) }
    }

    #[inline]
    fn payload(&self) -> *mut u8 {
        assert!(self.arena.origin.is_here(), "a loan or a view cannot be used in a forked child");
        self.arena.mapping.as_ptr().wrapping_add(self.offset + HEADER)
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.owned && self.arena.origin.is_here() {
            // Release: pairs with the load in `is_released`.
            self.arena.header(self.offset).in_use.store(0, Release);
        }
    }
}
