//! The protocols' [`Memory`], in a mapping. Every word that it gives out lies within the mapping.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Mapping;
use crate::protocol::{LINE, Memory, Word};

/// `HEAD` bytes of head, followed by a body.
#[derive(Clone, Debug)]
pub struct Region<const HEAD: usize> {
    body: NonNull<u8>,
    /// The size of the body, less one.
    mask: usize,
    _keep_mapped: Mapping,
}

// SAFETY: the pointer is into the mapping, which any thread may use, and only atomics are lent.
unsafe impl<const HEAD: usize> Send for Region<HEAD> {}
// SAFETY: as for `Send`.
unsafe impl<const HEAD: usize> Sync for Region<HEAD> {}

impl<const HEAD: usize> Region<HEAD> {
    /// Panics unless the region is aligned, and lies within the mapping.
    pub(crate) fn new(mapping: &Mapping, offset: usize, size: usize) -> Self {
        const { assert!(HEAD.is_multiple_of(8)) };
        assert!(size.is_power_of_two() && size >= 8, "{size} bytes is not a power of two");
        let fits = offset.checked_add(HEAD + size).is_some_and(|end| end <= mapping.len());
        assert!(fits, "{} bytes at offset {offset} overrun the mapping", HEAD + size);
        let head = mapping.as_ptr().wrapping_add(offset);
        assert!(head.addr().is_multiple_of(LINE), "offset {offset} is not aligned to {LINE} bytes");
        let body = NonNull::new(head.wrapping_add(HEAD)).expect("a mapping is never at zero");
        Self { body, mask: size - 1, _keep_mapped: mapping.clone() }
    }

    /// The address `offset` bytes into the body.
    #[inline]
    pub(crate) fn bytes(&self, offset: usize) -> *mut u8 {
        self.body.as_ptr().wrapping_add(offset)
    }
}

impl<const HEAD: usize> Memory for Region<HEAD> {
    type Word = AtomicU64;

    #[inline]
    fn head(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < HEAD && offset.is_multiple_of(8));
        // SAFETY: an aligned word of the head, which `new` found within the mapping that we keep.
        unsafe { AtomicU64::from_ptr(self.bytes(offset).wrapping_sub(HEAD).cast()) }
    }

    #[inline]
    fn body(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the masks leave an aligned word of the body, which is within the mapping too.
        unsafe { AtomicU64::from_ptr(self.bytes(position as usize & self.mask & !7).cast()) }
    }

    #[inline]
    fn size(&self) -> usize {
        self.mask + 1
    }

    #[inline]
    fn light_fence(&self) {
        super::fence::light();
    }

    #[inline]
    fn full_fence(&self) {
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    #[inline]
    fn prefetch_to_write(word: &AtomicU64) {
        super::prefetch::to_write(word.as_ptr().cast());
    }

    #[inline]
    fn prefetch_to_read(word: &AtomicU64) {
        super::prefetch::to_read(word.as_ptr().cast());
    }
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline]
    fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_add(value, order)
    }

    #[inline]
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.fetch_or(bits, order)
    }

    #[inline]
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        self.fetch_and(bits, order)
    }

    #[inline]
    fn replace(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64> {
        self.compare_exchange(old, new, order, Ordering::Relaxed)
    }
}
