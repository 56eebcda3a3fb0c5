//! How this process reaches the pools of its node: through mappings of the parts in use, or else
//! through the segment's descriptor. Every offset counts from the start of the segment.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, pread, pwrite, retry_on_intr};
use rustix::process::{Resource, getrlimit};
use shm_ring::{Mapping, Origin, Presence, Segment};

use crate::{Error, Result};

/// Pools and windows start and end on a boundary that suits every page size.
pub(super) const ALIGN: u64 = 64 << 10;
/// What separates the tops of the pools' stacks of returns.
pub(super) const LINE: usize = 128;
/// Under `ulimit -v`, windows that could be done without take at most one part in this many.
const SHARE_OF_LIMIT: u64 = 4;

/// What every block needs, even after its endpoint has gone.
pub(super) struct Shared {
    pub segment: Segment,
    /// A line for each local rank, with the top of its stack of returns.
    pub tops: Mapping,
    /// The bytes in all of this rank's windows.
    pub mapped: AtomicU64,
    /// While this lives, this rank counts as alive, so its views stay valid.
    pub _presence: Arc<Presence>,
}

impl Shared {
    #[inline]
    pub fn top(&self, lender: usize) -> &AtomicU64 {
        assert!(lender < self.tops.len() / LINE);
        // SAFETY: an aligned word within the mapping, which every rank only accesses atomically.
        unsafe { AtomicU64::from_ptr(self.tops.as_ptr().add(lender * LINE).cast()) }
    }

    fn can_afford(&self, range: &Range<u64>) -> bool {
        let total = self.mapped.load(Relaxed) + (range.end - range.start);
        getrlimit(Resource::As).current.is_none_or(|limit| total <= limit / SHARE_OF_LIMIT)
    }
}

/// A way into one rank's pool. What it has not mapped, it reaches by system calls.
pub(super) struct Window {
    pub shared: Arc<Shared>,
    /// The local rank whose pool it is.
    pub lender: usize,
    pub origin: Origin,
    mapped: Range<u64>,
    mapping: Option<Mapping>,
}

impl Window {
    pub fn unmapped(shared: &Arc<Shared>, lender: usize) -> Self {
        Self { shared: shared.clone(), lender, origin: Origin::here(), mapped: 0..0, mapping: None }
    }

    /// Another window on the same pool, which maps `bytes`.
    pub fn moved_to(&self, bytes: &Range<u64>) -> Result<Arc<Self>> {
        let (start, end) = (bytes.start / ALIGN * ALIGN, bytes.end.next_multiple_of(ALIGN));
        let mapping = self.shared.segment.map(start, (end - start) as usize);
        let mut window = Self::unmapped(&self.shared, self.lender);
        (window.mapped, window.mapping) = (start..end, Some(mapping.map_err(Error::system)?));
        self.shared.mapped.fetch_add(end - start, Relaxed);
        Ok(Arc::new(window))
    }

    /// Where `bytes` are, if all of them are mapped.
    #[inline]
    pub fn address(&self, bytes: &Range<u64>) -> Option<*mut u8> {
        let covered = self.mapped.start <= bytes.start && bytes.end <= self.mapped.end;
        let mapping = self.mapping.as_ref().filter(|_| covered)?;
        Some(mapping.as_ptr().wrapping_add((bytes.start - self.mapped.start) as usize))
    }

    /// Backs `bytes`, which are mapped, with memory.
    pub fn commit(&self, bytes: Range<u64>) -> Result<()> {
        let [start, end] = [bytes.start, bytes.end].map(|at| (at - self.mapped.start) as usize);
        self.mapping.as_ref().expect("they are mapped").commit(start..end).map_err(Error::system)
    }

    /// Reads a word of a block's header. The caller sees to the ordering.
    #[inline(always)]
    pub fn load(&self, offset: u64) -> Result<u64> {
        if let Some(word) = self.word(offset) {
            return Ok(word.load(Relaxed));
        }
        let mut bytes = [0; 8];
        self.read(offset, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    /// Writes a word of a block's header. The caller sees to the ordering.
    #[inline(always)]
    pub fn store(&self, offset: u64, value: u64) -> Result<()> {
        match self.word(offset) {
            Some(word) => word.store(value, Relaxed),
            None => self.write(offset, &value.to_ne_bytes())?,
        }
        Ok(())
    }

    /// Fills `out`, which is less than 2 GiB, through the descriptor.
    #[cold]
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let outcome = retry_on_intr(|| pread(&self.shared.segment, &mut *out, offset));
        in_full("read", out.len(), outcome)
    }

    #[cold]
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let write = || pwrite(&self.shared.segment, bytes, offset);
        let allowed = may_write_up_to(offset + bytes.len() as u64);
        in_full("write", bytes.len(), if allowed { retry_on_intr(write) } else { Err(Errno::FBIG) })
    }

    #[inline]
    fn word(&self, offset: u64) -> Option<&AtomicU64> {
        assert!(offset.is_multiple_of(8));
        let address = self.address(&(offset..offset + 8))?;
        // SAFETY: an aligned word within the mapping, and a header is only accessed atomically.
        Some(unsafe { AtomicU64::from_ptr(address.cast()) })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.shared.mapped.fetch_sub(self.mapped.end - self.mapped.start, Relaxed);
    }
}

/// Past `ulimit -f` the kernel answers a write with SIGXFSZ. The segment is within the limit of the
/// rank that made it, but this rank's may be lower.
fn may_write_up_to(end: u64) -> bool {
    getrlimit(Resource::Fsize).current.is_none_or(|limit| end <= limit)
}

fn in_full(verb: &str, len: usize, outcome: Result<usize, Errno>) -> Result<()> {
    outcome.and_then(|done| if done == len { Ok(()) } else { Err(Errno::IO) }).map_err(|error| {
        Error::system(format!("cannot {verb} {len} bytes of shared memory: {error}"))
    })
}

/// The latest window on each pool. Earlier ones last as long as their blocks.
pub(super) struct Windows {
    /// Where each local rank's pool lies, and the window on it.
    pools: Vec<(Range<u64>, Arc<Window>)>,
}

impl Windows {
    pub fn new(shared: &Arc<Shared>, pools: impl Iterator<Item = Range<u64>>) -> Self {
        let windows = (0..).map(|lender| Arc::new(Window::unmapped(shared, lender)));
        Self { pools: pools.zip(windows).collect() }
    }

    #[inline]
    pub fn pool(&self, lender: usize) -> &Range<u64> {
        &self.pools[lender].0
    }

    #[inline]
    pub fn latest(&self, lender: usize) -> &Arc<Window> {
        &self.pools[lender].1
    }

    /// A window that maps `bytes` of a pool.
    #[inline]
    pub fn mapping(&mut self, lender: usize, bytes: &Range<u64>) -> Result<&Arc<Window>> {
        if self.latest(lender).address(bytes).is_none() {
            self.remap(lender, bytes, true)?;
        }
        Ok(self.latest(lender))
    }

    /// A window that maps `bytes` of a pool if there is address space to spare.
    #[inline]
    pub fn reaching(&mut self, lender: usize, bytes: &Range<u64>) -> &Arc<Window> {
        if self.latest(lender).address(bytes).is_none() {
            // If it is refused, the descriptor serves.
            let _ = self.remap(lender, bytes, !may_write_up_to(bytes.end));
        }
        self.latest(lender)
    }

    /// Maps the pool from its start, to a length that doubles, so that a window soon stays put. If
    /// that is too much, it gives up the windows that no block uses, and maps only `bytes`.
    #[cold]
    fn remap(&mut self, lender: usize, bytes: &Range<u64>, needed: bool) -> Result<()> {
        let (pool, window) = &mut self.pools[lender];
        let shared = window.shared.clone();
        *window = Arc::new(Window::unmapped(&shared, lender));
        let ample =
            pool.start..pool.end.min(pool.start + (bytes.end - pool.start).next_power_of_two());
        if shared.can_afford(&ample)
            && let Ok(moved) = window.moved_to(&ample)
        {
            *window = moved;
            return Ok(());
        }
        for (_, window) in &mut self.pools {
            if let Some(unused) = Arc::get_mut(window).filter(|window| window.mapping.is_some()) {
                *unused = Window::unmapped(&shared, unused.lender);
            }
        }
        if needed || shared.can_afford(bytes) {
            self.pools[lender].1 = self.latest(lender).moved_to(bytes)?;
        }
        Ok(())
    }
}
