//! A block of a loan pool: shared memory with exactly one owner at a time, in any process.
//!
//! Its owner pushes it on the pool's stack of returns on drop, and only then does the pool's rank
//! lend the memory again.

use std::ops::Range;
use std::sync::Arc;

use shm_ring::raw::prefetch;

use super::returns::{self, END};
use super::space::SpanId;
use super::window::{ALIGN, Window};
use crate::Result;

/// The bytes before each payload, and the alignment of both.
pub(crate) const HEADER: usize = 128;

// The offsets of a header's words.
/// The block's `SpanId`, which only the pool's rank uses.
pub(super) const SPAN: u64 = 0;
/// One if a receiver has taken the block up, so that it survives that rank's close, and else zero.
pub(super) const OPENED: u64 = 8;
/// The block below this one on the stack of returns.
pub(super) const LINK: u64 = 16;

/// How much of a block that is not mapped is read at a time.
const PIECE: usize = 16 << 10;

pub(crate) struct Block {
    window: Arc<Window>,
    /// `END` once it has been handed over.
    offset: u64,
    len: usize,
    /// Its span in its pool, which only the pool's rank knows.
    pub(super) span: SpanId,
}

impl Block {
    /// Starts a new loan of the block at `offset` in this rank's pool, which `window` maps.
    ///
    /// # Safety
    /// The memory is backed, and nobody else uses it until this block is dropped or handed over.
    #[inline(always)]
    pub(super) unsafe fn claim(
        window: &Arc<Window>,
        offset: u64,
        len: usize,
        span: SpanId,
    ) -> Result<Self> {
        // Cloning comes first, or it would wait for the stores to take the header's cache line.
        let window = window.clone();
        // The frame that hands the block over publishes both.
        window.store(offset + SPAN, span as u64)?;
        window.store(offset + OPENED, 0)?;
        Ok(Self { window, offset, len, span })
    }

    /// Takes up the block at `offset`, which has been handed over.
    ///
    /// # Safety
    /// As for [`claim`](Self::claim).
    #[inline(always)]
    pub(super) unsafe fn open(window: &Arc<Window>, offset: u64, len: usize) -> Result<Self> {
        if let Some(header) = window.address(&(offset..offset + 1)) {
            // The lines that reading and returning it need then travel together.
            prefetch::to_write(header);
            prefetch::to_read(header.wrapping_add(HEADER));
            prefetch::to_write(window.shared.top(window.lender).as_ptr().cast());
        }
        let window = window.clone();
        window.store(offset + OPENED, 1)?;
        Ok(Self { window, offset, len, span: 0 })
    }

    #[inline]
    pub(super) fn window(&self) -> &Arc<Window> {
        &self.window
    }

    /// Names the block to another rank of the node.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Gives up a block of this rank's pool without returning it.
    #[inline]
    pub(super) fn into_span(mut self) -> SpanId {
        self.offset = END;
        self.span
    }

    /// Whether it has [`bytes`](Self::bytes). Only a block from another rank may not.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.window.address(&self.range()).is_some()
    }

    /// Maps the block, unless that is refused or a copy would take less address space.
    #[inline]
    pub fn try_map(&mut self) -> bool {
        if !self.is_mapped()
            && self.len as u64 >= ALIGN
            && let Ok(window) = self.window.moved_to(&self.range())
        {
            self.window = window;
        }
        self.is_mapped()
    }

    /// Calls `take` with each piece of the first `limit` bytes and its position, mapped or not.
    #[inline]
    pub fn read(&self, limit: usize, mut take: impl FnMut(usize, &[u8])) -> Result<()> {
        let len = self.len.min(limit);
        if self.is_mapped() {
            take(0, &self.bytes()[..len]);
            return Ok(());
        }
        self.read_unmapped(len, &mut take)
    }

    #[cold]
    fn read_unmapped(&self, len: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()> {
        // Address space is short, so the heap may be unable to grow.
        let mut buffer = [0; PIECE];
        for at in (0..len).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(len - at)];
            self.window.read(self.offset + (HEADER + at) as u64, piece)?;
            take(at, piece);
        }
        Ok(())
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
        assert!(self.window.origin.is_here(), "a loan or a view cannot be used in a forked child");
        self.window.address(&self.range()).expect("the block is mapped").wrapping_add(HEADER)
    }

    #[inline]
    fn range(&self) -> Range<u64> {
        self.offset..self.offset + (HEADER + self.len) as u64
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let Self { window, offset, .. } = &*self;
        if *offset != END && window.origin.is_here() {
            let link = |below| window.store(offset + LINK, below);
            // If the link cannot be written, the block comes back when this process ends.
            let _ = returns::push(window.shared.top(window.lender), *offset, link);
        }
    }
}
