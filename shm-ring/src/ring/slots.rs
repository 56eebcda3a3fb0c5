//! Where messages lie: an array of slots, and for slices an array of their lengths.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use super::Payload;
use crate::Mapping;
use crate::kind::Shape;
use crate::protocol::{Memory, Run};
use crate::raw::region::Region;

const CACHE_LINE: usize = 64;
/// How far ahead an end prefetches, in bytes, unless one run is longer.
const DISTANCE: usize = 512;
/// The most bytes of a run that are prefetched. The processor's own prefetcher takes over from there.
const MOST_PREFETCHED: usize = 1024;

/// A run of slots that an end holds, and its bytes in the mapping.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub(super) run: Run,
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

// SAFETY: it is only an address. Whoever holds it borrows the end, which may be on any thread.
unsafe impl Send for Grant {}
// SAFETY: as for `Send`.
unsafe impl Sync for Grant {}

#[derive(Debug)]
pub(super) struct Slots<T: ?Sized> {
    slots: Region<0>,
    stride: usize,
    lengths: Region<0>,
    max_bytes: usize,
    payload: PhantomData<fn(&T)>,
}

fn stride(shape: Shape) -> usize {
    shape.max_bytes.max(1).next_multiple_of(shape.align)
}

impl<T: Payload + ?Sized> Slots<T> {
    /// The bytes for the lengths of `count` slots, and for the slots themselves.
    pub(super) fn sizes(shape: Shape, count: usize) -> [usize; 2] {
        let lengths = if T::IS_SLICE { count.next_power_of_two() } else { 1 };
        [lengths * 8, (count * stride(shape)).max(8)]
    }

    pub(super) fn new(mapping: &Mapping, offsets: [usize; 2], shape: Shape, count: usize) -> Self {
        Self {
            lengths: Region::new(mapping, offsets[0], Self::sizes(shape, count)[0]),
            slots: Region::new(mapping, offsets[1], 8),
            stride: stride(shape),
            max_bytes: shape.max_bytes,
            payload: PhantomData,
        }
    }

    #[inline]
    pub(super) fn fits(&self, len: usize) -> bool {
        !T::IS_SLICE || len <= self.max_bytes
    }

    /// `most`, or 1 if a run of items would have gaps, and so could not be a slice.
    #[inline]
    pub(super) fn longest_slice(&self, most: usize) -> usize {
        if self.stride == T::ITEM_SIZE { most.max(1) } else { 1 }
    }

    #[inline]
    pub(super) fn start(&self, slot: usize) -> *mut u8 {
        self.slots.bytes(slot * self.stride)
    }

    /// Readies a claimed slot for a message of `len` bytes, and returns its address.
    #[inline]
    pub(super) fn prepare(&self, slot: usize, len: usize) -> *mut u8 {
        if T::IS_SLICE {
            // Relaxed: the protocol orders it as it does the slot.
            self.lengths.body(slot as u64 * 8).store(len as u64, Relaxed);
        }
        self.start(slot)
    }

    /// Calls `fetch` with the lines that an end will use soon, if its next runs are like this one. It
    /// keeps to the `known` slots from the run's first, as the other side may be using the rest.
    #[inline(always)]
    pub(super) fn prefetch(&self, grant: Grant, known: usize, fetch: impl Fn(*const u8)) {
        let Grant { run: Run { count, .. }, start, len } = grant;
        // A constant where it can be. Any gaps between items only lengthen the distance.
        let size = if T::IS_SLICE { self.stride } else { T::ITEM_SIZE };
        let skipped = DISTANCE.div_ceil(size).max(count);
        let starts_a_line = start.addr() % CACHE_LINE < size * count;
        if starts_a_line && skipped + count <= known {
            let ahead = start.wrapping_add(skipped * self.stride);
            let lines = len.min(MOST_PREFETCHED).div_ceil(CACHE_LINE);
            (0..lines).for_each(|line| fetch(ahead.wrapping_add(line * CACHE_LINE)));
        }
    }

    /// The message in a taken slot, or in its `copy`. `None` if its length is impossible.
    #[inline]
    pub(super) fn message(
        &self,
        slot: usize,
        copy: Option<(*mut u8, usize)>,
    ) -> Option<(*mut u8, usize)> {
        if !T::IS_SLICE {
            return Some((copy.map_or(self.start(slot), |(start, _)| start), T::ITEM_SIZE));
        }
        let stored = || self.lengths.body(slot as u64 * 8).load(Relaxed) as usize;
        let (start, len) = copy.unwrap_or_else(|| (self.start(slot), stored()));
        (self.fits(len) && len.is_multiple_of(T::ITEM_SIZE)).then_some((start, len))
    }
}
