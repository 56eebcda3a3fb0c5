//! A user's memory with its type and lifetime erased, so that the engine can hold on to it.
//!
//! Making a [`Region`] is unsafe and using one is not: whoever makes it keeps the memory borrowed
//! until the operation that holds it has finished or been withdrawn.

use std::ptr::{self, NonNull};
use std::slice;

use bytemuck::Pod;

use super::copy::{LINE, LONG_COPY, by_lines};
use super::layout::Layout;
use crate::Rank;
use crate::transport::{Placement, Transport};

/// From this length on, a fragment is copied [`by_lines`].
const LONG_FRAGMENT: usize = 8 << 10;

/// Bytes, contiguous or not, addressed by their position in the message.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    base: *mut u8,
    len: usize,
    item: usize,
    layout: Option<NonNull<Layout>>,
}

// SAFETY: a region is plain bytes, borrowed from a thread that has promised to leave them alone.
unsafe impl Send for Region {}

impl Region {
    pub(crate) const EMPTY: Self =
        Self { base: ptr::dangling_mut(), len: 0, item: 1, layout: None };

    /// # Safety
    /// The region may only be read, and only while `items` is valid and unchanged.
    #[inline]
    pub(crate) unsafe fn of<T: Pod>(items: &[T]) -> Self {
        Self::over(ptr::from_ref(items).cast_mut())
    }

    /// # Safety
    /// The region may only be used while `items` is valid and otherwise untouched.
    #[inline]
    pub(crate) unsafe fn of_mut<T: Pod>(items: &mut [T]) -> Self {
        Self::over(items)
    }

    /// # Safety
    /// `base` is not null, and the rest is as for [`of`](Self::of) or [`of_mut`](Self::of_mut).
    #[cfg(feature = "capi")]
    #[inline]
    pub(crate) unsafe fn of_raw(base: *mut u8, len: usize) -> Self {
        Self::over(ptr::slice_from_raw_parts_mut(base, len))
    }

    /// No memory, but the item size of `T`, for a receive that allocates.
    pub(crate) fn for_items<T>() -> Self {
        Self { item: size_of::<T>().max(1), ..Self::EMPTY }
    }

    #[inline]
    fn over<T>(items: *mut [T]) -> Self {
        let len = items.len() * size_of::<T>();
        Self { base: items.cast(), len, item: size_of::<T>().max(1), layout: None }
    }

    /// # Safety
    /// As for [`of`](Self::of) or [`of_mut`](Self::of_mut), of `layout` and all that it describes.
    pub(crate) unsafe fn laid_out(layout: &Layout, item: usize) -> Self {
        Self { len: layout.len(), item: item.max(1), layout: Some(layout.into()), ..Self::EMPTY }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The size of one item, never zero.
    #[inline]
    pub(crate) fn item(&self) -> usize {
        self.item
    }

    /// Whether a message of `len` bytes fits, as a whole number of items.
    #[inline(always)]
    pub(crate) fn can_hold(&self, len: usize) -> bool {
        len == self.len || len < self.len && len.is_multiple_of(self.item)
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.layout.is_none()
    }

    /// The bytes of a region that is being sent, if they are contiguous.
    #[inline(always)]
    pub(super) fn as_bytes(&self) -> Option<&[u8]> {
        // SAFETY: the region is readable, and nothing writes to one that is being sent.
        self.is_contiguous().then(|| unsafe { slice::from_raw_parts(self.base, self.len) })
    }

    /// As [`write`](Self::write), for one fragment of a long message.
    #[inline]
    pub(crate) fn write_fragment(&self, at: usize, bytes: &[u8]) {
        let fits = at.checked_add(bytes.len()).is_some_and(|end| end <= self.len);
        if !(fits && self.is_contiguous() && bytes.len() >= LONG_FRAGMENT) {
            return self.write(at, bytes);
        }
        // SAFETY: the range is within the region, which a receive has borrowed exclusively.
        by_lines(bytes, unsafe { slice::from_raw_parts_mut(self.base.add(at), bytes.len()) });
    }

    /// Fills `out` from position `at`.
    #[inline(always)]
    pub(crate) fn read(&self, at: usize, out: &mut [u8]) {
        let to = out.as_mut_ptr();
        self.runs(
            at,
            out.len(),
            #[inline(always)]
            move |run, done, len| {
                // SAFETY: the run is readable, and `done + len` is within `out`, which is exclusive.
                unsafe { copy(run, to.add(done), len) }
            },
        );
    }

    /// Stores as much of `bytes` at position `at` as fits, and not a byte more.
    #[inline(always)]
    pub(crate) fn write(&self, at: usize, bytes: &[u8]) {
        let Some(room) = self.len.checked_sub(at) else { return };
        self.runs(
            at,
            bytes.len().min(room),
            #[inline(always)]
            move |run, done, len| {
                // SAFETY: only receives are written to, so the run is exclusively borrowed, and
                // `done + len` is within `bytes`.
                unsafe { copy(bytes.as_ptr().add(done), run, len) }
            },
        );
    }

    /// Copies as much of this region into `to` as fits.
    pub(crate) fn copy_to(&self, to: &Self) {
        self.runs(0, self.len.min(to.len), |run, done, len| {
            // SAFETY: the run is readable, and nothing writes to a region that is being sent.
            to.write(done, unsafe { slice::from_raw_parts(run, len) });
        });
    }

    /// Lends the first `len` bytes to `wire`. The operation that holds this region must not finish
    /// until `wire` has reported or recalled them.
    pub(crate) fn place(
        &self,
        wire: &mut impl Transport,
        (peer, key, token): (Rank, u64, u64),
        len: usize,
        incoming: bool,
    ) {
        assert!(self.is_contiguous() && len <= self.len);
        let base = NonNull::new(self.base).expect("a region comes from a reference");
        let buffer = NonNull::slice_from_raw_parts(base, len);
        // SAFETY: the memory stays borrowed until its operation finishes, and a placed operation
        // finishes only on `placed`, on `departed` or after `recall`.
        unsafe { wire.place(Placement { peer, key, token, buffer, incoming }) }
    }

    /// Calls `visit(address, bytes before it, bytes in it)` for each contiguous run of a range.
    #[inline(always)]
    fn runs(&self, at: usize, len: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        assert!(at <= self.len && len <= self.len - at);
        match self.layout {
            None => visit(self.base.wrapping_add(at), 0, len),
            // SAFETY: the layout is borrowed for as long as the memory that it describes.
            Some(layout) => unsafe { layout.as_ref() }.runs(at, len, visit),
        }
    }
}

/// As `copy_from_slice`, with no call for a word or two.
#[inline(always)]
pub(crate) fn copy_short(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both slices have that length, and one is exclusive.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), to.len()) }
}

/// Copies a word or two, or a few lines, without a call.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every copy is within the first `len` bytes of both.
    unsafe {
        if (8..=16).contains(&len) {
            ptr::copy_nonoverlapping(from, to, 8);
            ptr::copy_nonoverlapping(from.add(len - 8), to.add(len - 8), 8);
        } else if (32..=LINE).contains(&len) {
            ptr::copy_nonoverlapping(from, to, 32);
            ptr::copy_nonoverlapping(from.add(len - 32), to.add(len - 32), 32);
        } else if (LINE + 1..LONG_COPY).contains(&len) {
            by_lines(slice::from_raw_parts(from, len), slice::from_raw_parts_mut(to, len));
        } else {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_moves_exactly_its_bytes() {
        let from: Vec<u8> = (0..LONG_COPY + 2 * LINE).map(|at| (at % 251 + 1) as u8).collect();
        for len in 0..from.len() {
            let mut to = vec![0; from.len() + 1];
            copy_short(&from[..len], &mut to[1..][..len]);
            assert_eq!(to[1..][..len], from[..len]);
            assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
