//! Keeps a pool's memory within its limit, wherever in the sparse segment its blocks lie.
//!
//! A page is *busy* while any block touches it. Afterwards it is *idle*: it keeps its memory for the
//! next block, until the limit needs that memory for another page.
#![forbid(unsafe_code)]

use std::ops::Range;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;
use shm_ring::Segment;

use crate::{Error, Result};

pub(super) struct Pages {
    segment: Segment,
    /// The offset in the segment of page zero.
    start: u64,
    /// The base-two logarithm of the page size.
    shift: u32,
    /// The most pages that may be busy or idle.
    limit: u64,
    busy: u64,
    idle: u64,
    idle_bits: Vec<u64>,
}

impl Pages {
    pub fn new(segment: Segment, start: u64, limit: u64) -> Self {
        let shift = rustix::param::page_size().ilog2();
        let limit = limit.div_ceil(1 << shift);
        Self { segment, start, shift, limit, busy: 0, idle: 0, idle_bits: Vec::new() }
    }

    /// The pages that `block` touches and no other block does, if it lies alone in `gap`.
    pub fn only_of(&self, block: &Range<u64>, gap: &Range<u64>) -> Range<u64> {
        let down = |offset: u64| (offset - self.start) >> self.shift;
        let up = |offset: u64| down(offset + (1 << self.shift) - 1);
        let first = down(block.start).max(up(gap.start));
        first..up(block.end).min(down(gap.end)).max(first)
    }

    pub fn has_room_for(&self, pages: &Range<u64>) -> bool {
        self.busy + (pages.end - pages.start) <= self.limit
    }

    /// Makes `pages` busy. If any of them has no memory, `commit` is called with their bytes.
    pub fn occupy(
        &mut self,
        pages: Range<u64>,
        commit: impl FnOnce(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let count = pages.end - pages.start;
        if self.set_idle(pages.clone(), false) < count {
            let backed = self.release_for(count).and_then(|()| commit(self.bytes(&pages)));
            // Some of them may have memory, which nothing would count.
            backed.inspect_err(|_| drop(self.release(&pages)))?;
        }
        self.busy += count;
        Ok(())
    }

    /// Makes busy `pages` idle.
    pub fn vacate(&mut self, pages: Range<u64>) {
        self.busy -= self.set_idle(pages, true);
    }

    /// Returns how many of `pages` have changed.
    fn set_idle(&mut self, pages: Range<u64>, idle: bool) -> u64 {
        let words = pages.end.div_ceil(64);
        self.idle_bits.resize(self.idle_bits.len().max(words as usize), 0);
        let mut changed = 0;
        for word in pages.start / 64..words {
            let from = |page: u64| u64::MAX.unbounded_shl(page.saturating_sub(word * 64) as u32);
            let mask = from(pages.start) & !from(pages.end.min(word * 64 + 64));
            let bits = &mut self.idle_bits[word as usize];
            let flips = mask & if idle { !*bits } else { *bits };
            *bits ^= flips;
            changed += u64::from(flips.count_ones());
        }
        self.idle = if idle { self.idle + changed } else { self.idle - changed };
        changed
    }

    /// Gives up idle pages, from the last, until `count` more pages are within the limit.
    #[cold]
    fn release_for(&mut self, count: u64) -> Result<()> {
        let mut end = self.idle_bits.len() as u64 * 64;
        while let excess @ 1.. = (self.busy + self.idle + count).saturating_sub(self.limit) {
            let is_idle = |page: &u64| self.idle_bits[*page as usize / 64] >> (page % 64) & 1 == 1;
            let word = self.idle_bits[..end.div_ceil(64) as usize].iter().rposition(|&it| it != 0);
            let word = word.expect("there is room, so the excess is idle");
            end = word as u64 * 64 + u64::from(self.idle_bits[word].ilog2()) + 1;
            let run = (0..end).rev().take(excess as usize).take_while(is_idle).count();
            let pages = end - run as u64..end;
            self.release(&pages)?;
            self.set_idle(pages, false);
        }
        Ok(())
    }

    fn release(&self, pages: &Range<u64>) -> Result<()> {
        let Range { start, end } = self.bytes(pages);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        retry_on_intr(|| fallocate(&self.segment, punch, start, end - start)).map_err(|error| {
            Error::system(format!("cannot release {} bytes of shared memory: {error}", end - start))
        })
    }

    fn bytes(&self, pages: &Range<u64>) -> Range<u64> {
        self.start + (pages.start << self.shift)..self.start + (pages.end << self.shift)
    }
}
