//! The loan pools of a node: this rank lends from its own, and opens what others lend from theirs.
//!
//! ```text
//! the top of each rank's stack of returns | each rank's pool
//! ```
//!
//! A pool's size limits its memory and not its offsets. It has many times as many of those, so a
//! block finds a gap wherever the others lie. Nothing here looks at the blocks that are out, except
//! once when a rank that holds some has left.

use std::ops::Range;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use shm_ring::raw::prefetch;
use shm_ring::{Presence, Segment};

use super::block::{Block, HEADER, LINK, OPENED, SPAN};
use super::pages::Pages;
use super::pins::{Pin, Pins};
use super::returns::{self, END};
use super::space::{Space, SpanId};
use super::window::{ALIGN, LINE, Shared, Windows};
use crate::{Error, Rank, Result};

/// Room for headers beyond a pool's nominal size, so that a few loans can add up to exactly that.
const SLACK: u64 = 64 << 10;
/// How many times its size a pool has in offsets, if `ulimit -f` allows.
const SPREAD: u64 = 16;
/// The bytes that are lent between looks at the stack of returns, unless the pool is full. Each look
/// takes the stack's cache line from the receivers.
const BATCH: u64 = 16 << 10;

/// The fewest bytes of segment that a pool of `size` takes, with its stack and alignment.
pub(crate) fn footprint(size: u64) -> u64 {
    size + SLACK + 2 * ALIGN
}

/// The length to give a segment that needs `len` bytes and ends with pools, which share the rest.
pub(crate) fn spread(len: u64) -> u64 {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    len.saturating_mul(SPREAD).min(limit).max(len)
}

/// A rank of this node, as a receiver of our loans.
struct Borrower {
    rank: Rank,
    /// How many blocks it has been handed that we have yet to collect.
    blocks: usize,
    /// It has closed, and we have yet to take back the blocks that it never opened.
    just_closed: bool,
}

pub(crate) struct Pools {
    shared: Arc<Shared>,
    /// Both by local rank, which is in rank order.
    borrowers: Vec<Borrower>,
    windows: Windows,
    me: usize,
    size: usize,
    space: Space,
    pages: Pages,
    pins: Pins,
    /// The first of the blocks that have been taken off the stack of returns, but not collected.
    returned: u64,
    lent_since_look: u64,
    last_lent: u64,
}

impl Pools {
    /// `extents` has a [`footprint`] for each local rank, and nothing follows them in the segment.
    pub fn new(
        segment: Segment,
        presence: Arc<Presence>,
        extents: impl Iterator<Item = (Rank, Range<u64>)>,
        me: usize,
    ) -> Result<Self> {
        let (ranks, extents): (Vec<_>, Vec<_>) = extents.unzip();
        let sizes: Vec<_> = extents.iter().map(|it| it.end - it.start - footprint(0)).collect();
        let tops = segment.map(extents[0].start, ranks.len() * LINE).map_err(Error::system)?;
        tops.commit(me * LINE..(me + 1) * LINE).map_err(Error::system)?;
        let start = extents[0].start + (tops.len() as u64).next_multiple_of(ALIGN);
        let shared = Arc::new(Shared { segment, tops, mapped: 0.into(), _presence: presence });
        let windows = Windows::new(&shared, divide(start..shared.segment.len(), &sizes));
        let borrower = |rank| Borrower { rank, blocks: 0, just_closed: false };
        Ok(Self {
            borrowers: ranks.into_iter().map(borrower).collect(),
            me,
            size: sizes[me] as usize,
            space: Space::new(windows.pool(me).clone()),
            pages: Pages::new(shared.segment.clone(), windows.pool(me).start, sizes[me] + SLACK),
            pins: Pins::new(),
            returned: END,
            lent_since_look: 0,
            last_lent: END,
            windows,
            shared,
        })
    }

    /// The nominal size of this rank's pool.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// A block of `len` bytes from this rank's pool, if there is room now.
    #[inline(always)]
    pub fn lend(&mut self, len: usize) -> Result<Option<Block>> {
        if len > self.size {
            return Err(Error::PoolExhausted { needed: len, pool: self.size });
        }
        let bytes = (HEADER + len.next_multiple_of(HEADER)) as u64;
        self.lent_since_look += bytes;
        if !self.pins.is_empty() {
            self.free_unpinned();
        }
        let mut found = self.allocate(bytes, self.lent_since_look >= BATCH)?;
        if found.is_none() {
            found = self.allocate_when_full(bytes)?;
        }
        let Some(span) = found else { return Ok(None) };
        let range = self.space.range(span);
        self.last_lent = range.start;
        // SAFETY: the span is backed, and every block that overlapped it was returned, or went to a
        // process that no longer exists or closed without it. This one keeps its span until then.
        let claim = |window| unsafe { Block::claim(window, range.start, len, span) };
        self.windows
            .mapping(self.me, &range)
            .and_then(claim)
            .map(Some)
            .inspect_err(|_| self.free(span))
    }

    /// `None` if `block` is from another pool, or has a pin already.
    pub fn pin(&mut self, block: &Block) -> Option<Pin> {
        self.is_own(block).then(|| self.pins.add(block.span, block.window()))?
    }

    #[cold]
    fn free_unpinned(&mut self) {
        while let Some(span) = self.pins.next_released() {
            self.free(span);
        }
    }

    /// Starts to take back the lines that the next loan is likely to write first.
    #[inline]
    fn prefetch(&self) {
        let next = if self.returned == END { self.last_lent } else { self.returned };
        if let Some(header) = self.windows.latest(self.me).address(&(next..next + 1)) {
            prefetch::to_write(self.shared.top(self.me).as_ptr().cast());
            prefetch::to_write(header);
            prefetch::to_write(header.wrapping_add(HEADER));
        }
    }

    /// Gives up a block of this rank's pool, which `rank` has been told of and now owns.
    #[inline]
    pub fn hand_over(&mut self, block: Block, rank: Rank) {
        let holder = self.local_rank(rank).expect("only a rank of this node is handed a block");
        *self.space.holder(block.into_span()) = Some(holder as u32);
        self.borrowers[holder].blocks += 1;
    }

    /// The block that `from` has handed over. It may not be [mapped](Block::is_mapped).
    #[inline(always)]
    pub fn open(&mut self, from: Rank, offset: u64, len: usize) -> Result<Block> {
        // A loan is often answered by a loan, and the lines of the two then travel together.
        self.prefetch();
        let stray = || Error::invalid(format!("rank {from} sent a loan that is not in its pool"));
        let (lender, range) = self.locate(from, offset, len).ok_or_else(stray)?;
        // SAFETY: peers of a job are trusted to hand over only blocks that they own, once.
        unsafe { Block::open(self.windows.reaching(lender, &range), offset, len) }
    }

    /// `rank` will open no more blocks, though it may still hold some.
    pub fn note_closed(&mut self, rank: Rank) {
        if let Some(holder) = self.local_rank(rank) {
            self.borrowers[holder].just_closed = true;
        }
    }

    /// Whether `block` is from this rank's pool, so that a peer could open it.
    #[inline]
    pub fn is_own(&self, block: &Block) -> bool {
        Arc::ptr_eq(&block.window().shared, &self.shared) && block.window().lender == self.me
    }

    /// Whether another rank holds a block, and so may yet make room.
    pub fn has_borrowers(&self) -> bool {
        self.borrowers.iter().any(|borrower| borrower.blocks > 0)
    }

    /// Frees returned blocks until one is just right, and if none is, cuts a new one.
    #[inline(always)]
    fn allocate(&mut self, bytes: u64, look: bool) -> Result<Option<SpanId>> {
        while let Some(span) = self.collect(look)? {
            let Range { start, end } = self.space.range(span);
            if end - start == bytes && (self.pins.is_empty() || !self.pins.hold(span)) {
                return Ok(Some(span));
            }
            self.free(span);
        }
        self.cut(bytes)
    }

    #[cold]
    fn allocate_when_full(&mut self, bytes: u64) -> Result<Option<SpanId>> {
        if let Some(span) = self.allocate(bytes, true)? {
            return Ok(Some(span));
        }
        // Asking the kernel about holders is slow, so only a full pool does it.
        (0..self.borrowers.len()).try_for_each(|holder| self.reclaim_if_gone(holder))?;
        self.cut(bytes)
    }

    /// The next block that has been returned. Only with `look` does it turn to the shared stack.
    #[inline(always)]
    fn collect(&mut self, look: bool) -> Result<Option<SpanId>> {
        if self.returned == END && look {
            (self.returned, self.lent_since_look) = (returns::take(self.shared.top(self.me)), 0);
        }
        if self.returned == END {
            return Ok(None);
        }
        let window = self.windows.latest(self.me);
        let span = window.load(self.returned + SPAN)? as SpanId;
        self.returned = window.load(self.returned + LINK)?;
        self.forget_holder(span);
        Ok(Some(span))
    }

    /// Takes back all that a dead rank holds, or what a closed one never opened.
    fn reclaim_if_gone(&mut self, holder: usize) -> Result<()> {
        let Borrower { blocks, just_closed, .. } = self.borrowers[holder];
        let dead = blocks > 0 && !self.shared.segment.is_held(holder as u32);
        if !(dead || blocks > 0 && just_closed) {
            return Ok(());
        }
        // What it returned before it left must not be freed twice.
        while let Some(span) = self.collect(true)? {
            self.free(span);
        }
        for span in self.space.held_by(holder as u32) {
            // Learning that it has closed has ordered its last `open` before this load.
            let opened = self.space.range(span).start + OPENED;
            if dead || self.windows.latest(self.me).load(opened)? == 0 {
                self.forget_holder(span);
                self.free(span);
            }
        }
        self.borrowers[holder].just_closed = false;
        Ok(())
    }

    fn cut(&mut self, bytes: u64) -> Result<Option<SpanId>> {
        let Some(span) = self.space.find(bytes) else { return Ok(None) };
        let gap = self.space.range(span);
        let block = gap.start..gap.start + bytes;
        let pages = self.pages.only_of(&block, &gap);
        if !self.pages.has_room_for(&pages) {
            return Ok(None);
        }
        self.pages.occupy(pages, |bytes| self.windows.mapping(self.me, &block)?.commit(bytes))?;
        self.space.cut(span, bytes);
        Ok(Some(span))
    }

    /// Frees a span that has come back, or leaves that to the end of its pin.
    fn free(&mut self, span: SpanId) {
        if !self.pins.is_empty() && self.pins.hold(span) {
            return;
        }
        let block = self.space.range(span);
        let gap = self.space.free(span);
        self.pages.vacate(self.pages.only_of(&block, &gap));
    }

    #[inline]
    fn forget_holder(&mut self, span: SpanId) {
        if let Some(holder) = self.space.holder(span).take() {
            self.borrowers[holder as usize].blocks -= 1;
        }
    }

    /// The local rank of `from` and the bytes of its block, if they are in its pool.
    #[inline(always)]
    fn locate(&self, from: Rank, offset: u64, len: usize) -> Option<(usize, Range<u64>)> {
        let lender = self.local_rank(from)?;
        let (pool, end) =
            (self.windows.pool(lender), offset.checked_add(len.checked_add(HEADER)? as u64)?);
        let inside =
            pool.start <= offset && end <= pool.end && offset.is_multiple_of(HEADER as u64);
        inside.then_some((lender, offset..end))
    }

    #[inline]
    fn local_rank(&self, rank: Rank) -> Option<usize> {
        self.borrowers.binary_search_by_key(&rank, |borrower| borrower.rank).ok()
    }
}

/// Shares `whole` among pools in proportion to their sizes.
fn divide(whole: Range<u64>, sizes: &[u64]) -> impl Iterator<Item = Range<u64>> {
    let units = |size: &u64| u128::from((size + SLACK).div_ceil(ALIGN));
    let (available, needed) =
        ((whole.end - whole.start) / ALIGN, sizes.iter().map(units).sum::<u128>());
    sizes.iter().scan(whole.start, move |end, size| {
        let start = *end;
        *end += (units(size) * u128::from(available) / needed) as u64 * ALIGN;
        Some(start..*end)
    })
}
