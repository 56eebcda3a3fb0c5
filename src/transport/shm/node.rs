//! The segment that the ranks of a node share, and where everything lies in it.
//!
//! ```text
//! header | a status and a doorbell for each member | a bit and a ring for each ordered pair | pools
//! ```
//!
//! The segment is sparse: a ring takes memory when its pair first talks, a pool as it is lent.
//! A member's *local rank* is its place in the roster.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use shm_ring::raw::{self, Doorbell, Reader, Writer};
use shm_ring::{Mapping, Presence, Segment};

use super::loans::{self, Pools};
use super::meeting::Member;
use crate::transport::WIRE_VERSION;
use crate::{Error, Rank, Result};

/// What separates words that different ranks write.
const LINE: usize = 128;
/// Pools start on a boundary that suits every page size.
const POOL_ALIGN: u64 = 64 << 10;
const HEADER: u64 = u32::from_le_bytes(*b"nwsm") as u64 | (WIRE_VERSION as u64) << 32;

/// What one rank's outgoing rings may add up to, within the limits on one ring.
const RING_BUDGET: usize = 4 << 20;
const SMALLEST_RING: usize = 16 << 10;
const LARGEST_RING: usize = 1 << 20;

/// Beyond a bit for each local rank, a doorbell has one that says "a ring of yours has room" and one that
/// says "a member has left".
pub(super) const EXTRA_BELLS: usize = 2;

/// What the other members should think of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Up = 0,
    Closed = 1,
    Panicked = 2,
    Dead = 3,
}

pub(super) struct Layout {
    members: usize,
    pub ring_capacity: usize,
    doorbells: usize,
    disowned: usize,
    rings: usize,
    pools: Vec<Range<u64>>,
}

impl Layout {
    pub fn of(roster: &[Member]) -> Self {
        let members = roster.len();
        let share = RING_BUDGET / members.saturating_sub(1).max(1);
        let ring_capacity = (1 << share.ilog2()).clamp(SMALLEST_RING, LARGEST_RING);
        let doorbells = LINE * (1 + members);
        let disowned = doorbells + members * doorbell_size(members);
        let rings = disowned + (members * members).div_ceil(8).next_multiple_of(LINE);
        let mut layout =
            Self { members, ring_capacity, doorbells, disowned, rings, pools: Vec::new() };
        let mut end = layout.end_of_rings() as u64;
        for member in roster {
            let start = end.next_multiple_of(POOL_ALIGN);
            end = start + loans::footprint(member.pool);
            layout.pools.push(start..end);
        }
        layout
    }

    pub fn create_segment(&self) -> shm_ring::Result<Segment> {
        let segment = Segment::create("nearwire", loans::spread(self.len()))?;
        let head = segment.map(0, self.rings)?;
        head.commit(0..self.rings)?;
        // The descriptor is passed on afterwards, which orders this before every load.
        word(&head, 0).store(HEADER, Relaxed);
        Ok(segment)
    }

    fn len(&self) -> u64 {
        self.pools.last().map_or(0, |pool| pool.end)
    }

    fn end_of_rings(&self) -> usize {
        self.ring(self.members, 0).start
    }

    fn ring(&self, reader: usize, writer: usize) -> Range<usize> {
        let size = raw::footprint(self.ring_capacity);
        let start = self.rings + (reader * self.members + writer) * size;
        start..start + size
    }
}

fn doorbell_size(members: usize) -> usize {
    Doorbell::footprint(members + EXTRA_BELLS).next_multiple_of(LINE)
}

fn word(mapping: &Mapping, offset: usize) -> &AtomicU64 {
    assert!(offset.is_multiple_of(8) && offset + 8 <= mapping.len());
    // SAFETY: an aligned word within the mapping, which every rank only ever accesses atomically.
    unsafe { AtomicU64::from_ptr(mapping.as_ptr().add(offset).cast()) }
}

/// This rank's hold on its node's segment.
pub(crate) struct Node {
    pub(super) roster: Vec<Member>,
    pub(super) local_rank: usize,
    pub(super) layout: Layout,
    segment: Segment,
    mapping: Mapping,
    presence: Arc<Presence>,
    /// For each local rank, whether the writer to it, and the reader from it, has been made.
    made: Vec<[bool; 2]>,
}

impl Node {
    pub fn attach(roster: Vec<Member>, segment: Segment, me: Rank) -> Result<Self> {
        let local_rank =
            roster.iter().position(|member| member.rank() == me).expect("the roster has us");
        let layout = Layout::of(&roster);
        if segment.len() < layout.len() {
            let (found, needed) = (segment.len(), layout.len());
            return Err(Error::startup(format!("the segment has {found} bytes, not {needed}")));
        }
        let mapping = segment.map(0, layout.end_of_rings()).map_err(Error::system)?;
        let header = word(&mapping, 0).load(Relaxed);
        if header != HEADER {
            let found = header >> 32;
            return Err(Error::startup(format!(
                "the segment is version {found}, not {WIRE_VERSION}"
            )));
        }
        let presence = Arc::new(segment.hold(local_rank as u32).map_err(Error::system)?);
        Ok(Self {
            made: vec![[false; 2]; roster.len()],
            roster,
            local_rank,
            layout,
            segment,
            mapping,
            presence,
        })
    }

    /// The members' ranks, in order.
    pub fn ranks(&self) -> Vec<Rank> {
        self.roster.iter().map(Member::rank).collect()
    }

    pub fn pools(&self) -> Result<Pools> {
        let extents = self.ranks().into_iter().zip(self.layout.pools.iter().cloned());
        Pools::new(self.segment.clone(), self.presence.clone(), extents, self.local_rank)
    }

    pub(super) fn doorbell(&self, local_rank: usize) -> Doorbell {
        let offset = self.layout.doorbells + local_rank * doorbell_size(self.layout.members);
        // SAFETY: the layout keeps these bytes, zero at first, for this one doorbell.
        unsafe { Doorbell::new(&self.mapping, offset, self.layout.members + EXTRA_BELLS) }
    }

    /// Backs the ring to `local_rank` with memory, and returns its only writer.
    pub(super) fn writer(&mut self, local_rank: usize) -> Result<Writer> {
        let ring = self.layout.ring(local_rank, self.local_rank);
        self.mapping.commit(ring.clone()).map_err(Error::system)?;
        assert!(!std::mem::replace(&mut self.made[local_rank][0], true));
        // SAFETY: the layout keeps these bytes for this ring. Only the holder of our local rank writes
        // it, `made` allows one writer, and a forked child never uses the engine.
        Ok(unsafe { Writer::new(&self.mapping, ring.start, self.layout.ring_capacity) })
    }

    /// The only reader of the ring from `local_rank`, whose writer has backed it.
    pub(super) fn reader(&mut self, local_rank: usize) -> Reader {
        let ring = self.layout.ring(self.local_rank, local_rank);
        // The pages exist, so this cannot be refused. It saves a fault on each of them.
        let _ = self.mapping.commit(ring.clone());
        assert!(!std::mem::replace(&mut self.made[local_rank][1], true));
        // SAFETY: as in `writer`.
        unsafe { Reader::new(&self.mapping, ring.start, self.layout.ring_capacity) }
    }

    pub(super) fn standing(&self, local_rank: usize) -> Standing {
        // Acquire: pairs with `leave`, so the member's last frames and bells are visible.
        match self.status(local_rank, 0).load(Acquire) {
            0 => Standing::Up,
            1 => Standing::Closed,
            2 => Standing::Panicked,
            _ => Standing::Dead,
        }
    }

    /// Records how `local_rank` has left, unless that is known already.
    pub(super) fn leave(&self, local_rank: usize, how: Standing) {
        // Release: pairs with the load in `standing`.
        let _ = self.status(local_rank, 0).compare_exchange(
            Standing::Up as u64,
            how as u64,
            Release,
            Relaxed,
        );
    }

    /// Tells `local_rank`, with no need of a ring, that this rank counts it as failed.
    pub(super) fn disown(&self, local_rank: usize) {
        let (word, bit) = self.disowned(local_rank, self.local_rank);
        // Release: pairs with the load in `is_disowned_by`.
        word.fetch_or(bit, Release);
    }

    pub(super) fn is_disowned_by(&self, local_rank: usize) -> bool {
        let (word, bit) = self.disowned(self.local_rank, local_rank);
        // Acquire: pairs with `disown`, so the member's last frames and bells are visible.
        word.load(Acquire) & bit != 0
    }

    fn disowned(&self, local_rank: usize, by: usize) -> (&AtomicU64, u64) {
        let nth = local_rank * self.layout.members + by;
        (word(&self.mapping, self.layout.disowned + nth / 64 * 8), 1 << (nth % 64))
    }

    /// When a member was last known to be alive, in milliseconds. It only spares others a system call.
    pub(super) fn last_seen(&self, local_rank: usize) -> &AtomicU64 {
        self.status(local_rank, 1)
    }

    /// Asks the kernel, which answers for a process that is busy or stopped too.
    pub(super) fn is_alive(&self, local_rank: usize) -> bool {
        self.segment.is_held(local_rank as u32)
    }

    fn status(&self, local_rank: usize, nth: usize) -> &AtomicU64 {
        word(&self.mapping, LINE * (1 + local_rank) + 8 * nth)
    }
}
