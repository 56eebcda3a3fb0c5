//! The loan pools of a node: this rank lends from its own, and opens what others lend from theirs.
//!
//! Blocks are placed by next fit, so a pool is used much like a ring, and it takes more memory only
//! when a whole lap finds no gap.

use std::ops::Range;
use std::sync::Arc;

use shm_ring::{Origin, Presence, Segment};

use super::block::{Arena, Block, HEADER};
use crate::{Error, Rank, Result};

/// Room for headers beyond a pool's nominal size, so that a few loans can add up to exactly that.
const SLACK: u64 = 64 << 10;
/// A pool's memory grows by at least this much, or by a quarter.
const GROWTH: usize = 64 << 10;

/// The bytes of segment that a pool of `size` takes.
pub(crate) fn footprint(size: u64) -> u64 {
    size + SLACK
}

struct Lender {
    rank: Rank,
    extent: Range<u64>,
    /// Mapped on first use.
    arena: Option<Arc<Arena>>,
    /// It will open no more blocks, though it may still hold some.
    closed: bool,
}

pub(crate) struct Pools {
    segment: Segment,
    presence: Arc<Presence>,
    /// By seat, which is in rank order.
    lenders: Vec<Lender>,
    seat: usize,
    /// Our blocks before the cursor, in order, and those after it, in reverse.
    behind: Vec<Range<usize>>,
    ahead: Vec<Range<usize>>,
    committed: usize,
}

impl Pools {
    pub fn new(
        segment: Segment,
        presence: Arc<Presence>,
        extents: impl Iterator<Item = (Rank, Range<u64>)>,
        seat: usize,
    ) -> Self {
        let lenders = extents
            .map(|(rank, extent)| Lender { rank, extent, arena: None, closed: false })
            .collect();
        Self {
            segment,
            presence,
            lenders,
            seat,
            behind: Vec::new(),
            ahead: Vec::new(),
            committed: 0,
        }
    }

    /// The nominal size of this rank's pool.
    #[inline]
    pub fn size(&self) -> usize {
        let extent = &self.lenders[self.seat].extent;
        (extent.end - extent.start - SLACK) as usize
    }

    /// A block of `len` bytes from this rank's pool, if there is room now.
    #[inline(always)]
    pub fn lend(&mut self, len: usize) -> Result<Option<Block>> {
        if len > self.size() {
            return Err(Error::PoolExhausted { needed: len, pool: self.size() });
        }
        let arena = self.arena(self.seat)?.clone();
        let span = HEADER + len.next_multiple_of(HEADER);
        let found = self.seek(&arena, span, false) || self.lap(&arena, span, false);
        if !(found || self.make_room(&arena, span)?) {
            return Ok(None);
        }
        let offset = self.cursor();
        self.behind.push(offset..offset + span);
        // SAFETY: the gap is committed, and every block that overlapped it was released, or went
        // to a process that no longer exists or closed without it. This one stays listed until then.
        let block = unsafe { Block::at(arena, offset, len) };
        Ok(block.inspect(Block::claim))
    }

    /// Starts to take back the lines that the next loan will write first.
    #[inline]
    pub fn prefetch(&self) {
        if let Some(arena) = &self.lenders[self.seat].arena
            && let Some(next) = self.ahead.last().or(self.behind.first())
        {
            arena.prefetch(next.start);
        }
    }

    /// The block that `from` has handed over.
    #[inline(always)]
    pub fn open(&mut self, from: Rank, offset: u64, len: usize) -> Result<Block> {
        let stray = || Error::invalid(format!("rank {from} sent a loan that is not in its pool"));
        let arena = self.arena(self.seat_of(from).ok_or_else(stray)?)?;
        arena.prefetch_to_read(offset as usize);
        // SAFETY: peers of a job are trusted to hand over only blocks that they own, once.
        unsafe { Block::at(arena.clone(), offset as usize, len) }
            .inspect(Block::open)
            .ok_or_else(stray)
    }

    pub fn note_closed(&mut self, rank: Rank) {
        if let Some(seat) = self.seat_of(rank) {
            self.lenders[seat].closed = true;
        }
    }

    /// Whether `block` is from this rank's pool, so that a peer could open it.
    #[inline]
    pub fn is_own(&self, block: &Block) -> bool {
        self.lenders[self.seat].arena.as_ref().is_some_and(|arena| block.is_in(arena))
    }

    /// Whether another rank holds a block, and so may yet make room.
    pub fn has_borrowers(&self) -> bool {
        let arena = self.lenders[self.seat].arena.as_deref();
        let mut blocks = self.behind.iter().chain(&self.ahead);
        arena.is_some_and(|arena| blocks.any(|block| arena.holder(block.start).is_some()))
    }

    #[inline]
    fn cursor(&self) -> usize {
        self.behind.last().map_or(0, |block| block.end)
    }

    /// Moves the cursor on to a gap of `span` bytes, or else to the end of the last block.
    #[inline(always)]
    fn seek(&mut self, arena: &Arena, span: usize, bury: bool) -> bool {
        loop {
            let gap_end = self.ahead.last().map_or(self.committed, |block| block.start);
            if gap_end - self.cursor() >= span {
                return true;
            }
            let Some(block) = self.ahead.pop() else { return false };
            let orphaned = || {
                let seat = arena.holder(block.start).and_then(|holder| self.seat_of(holder));
                seat.is_some_and(|seat| {
                    self.lenders[seat].closed && arena.is_unopened(block.start)
                        || !self.segment.is_held(seat as u32)
                })
            };
            if !(arena.is_released(block.start) || bury && orphaned()) {
                self.behind.push(block);
            }
        }
    }

    /// Seeks from the start of the pool, once a seek has reached its end.
    #[inline(always)]
    fn lap(&mut self, arena: &Arena, span: usize, bury: bool) -> bool {
        self.ahead.extend(self.behind.drain(..).rev());
        self.seek(arena, span, bury)
    }

    /// Grows the pool, or else takes back what dead ranks hold. Returns whether there is a gap now.
    #[cold]
    fn make_room(&mut self, arena: &Arena, span: usize) -> Result<bool> {
        let fits = |pools: &Self| pools.cursor() + span <= arena.mapping.len();
        // Asking the kernel about holders is slow, so only a full pool does it.
        if !fits(self) && self.lap(arena, span, true) {
            return Ok(true);
        }
        if !fits(self) {
            return Ok(false);
        }
        self.grow(arena, self.cursor() + span).map(|()| true)
    }

    fn grow(&mut self, arena: &Arena, needed: usize) -> Result<()> {
        let ample = self.committed + (self.committed / 4).max(GROWTH);
        let end = needed.max(ample).min(arena.mapping.len());
        arena.mapping.commit(self.committed..end).map_err(Error::system)?;
        self.committed = end;
        Ok(())
    }

    #[inline]
    fn seat_of(&self, rank: Rank) -> Option<usize> {
        self.lenders.binary_search_by_key(&rank, |lender| lender.rank).ok()
    }

    #[inline]
    fn arena(&mut self, seat: usize) -> Result<&Arc<Arena>> {
        if self.lenders[seat].arena.is_none() {
            self.map(seat)?;
        }
        Ok(self.lenders[seat].arena.as_ref().expect("it has been mapped"))
    }

    #[cold]
    fn map(&mut self, seat: usize) -> Result<()> {
        let Lender { extent, arena, .. } = &mut self.lenders[seat];
        let len = (extent.end - extent.start) as usize;
        let mapping = self.segment.map(extent.start, len).map_err(Error::system)?;
        let _presence = self.presence.clone();
        *arena = Some(Arc::new(Arena { mapping, origin: Origin::here(), _presence }));
        Ok(())
    }
}
