//! A user's memory with its type and lifetime erased, so that the engine can hold on to it.
//!
//! Making a [`Region`] is unsafe and using one is not: whoever makes it keeps the memory borrowed
//! until the operation that holds it has finished or been withdrawn.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::slice;

use bytemuck::Pod;

use super::copy::copy;
use super::layout::{Layout, Window};

/// A copy from one layout to another goes through a buffer of this length.
const GATHERED_PIECE: usize = 4 << 10;

/// Bytes, contiguous or not, addressed by their position in the message.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The first byte, or the [`Layout`] if the bytes are not contiguous.
    base: *mut u8,
    len: usize,
    /// Twice the size of an item, plus one if `base` is a layout.
    form: usize,
}

// SAFETY: a region is plain bytes, borrowed from a thread that has promised to leave them alone.
unsafe impl Send for Region {}

impl Default for Region {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Region {
    pub(crate) const EMPTY: Self = Self::for_items::<u8>();

    /// # Safety
    /// The region may only be read, and only while `items` is valid and unchanged.
    #[inline]
    pub(crate) unsafe fn of<T: Pod>(items: &[T]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::of_mut(ptr::from_ref(items).cast_mut()) }
    }

    /// # Safety
    /// `items` is not null. The region may only be used while it is valid and otherwise untouched.
    #[inline]
    pub(crate) unsafe fn of_mut<T: Pod>(items: *mut [T]) -> Self {
        Self { base: items.cast(), len: items.len() * size_of::<T>(), ..Self::for_items::<T>() }
    }

    /// # Safety
    /// As for [`of`](Self::of) or [`of_mut`](Self::of_mut), of `layout` and all that it describes.
    pub(crate) unsafe fn laid_out(layout: &Layout, item: usize) -> Self {
        let base = ptr::from_ref(layout).cast_mut().cast();
        Self { base, len: layout.len(), form: 2 * item.max(1) + 1 }
    }

    /// No memory, but the item size of `T`, for a receive that allocates.
    pub(crate) const fn for_items<T>() -> Self {
        let item = if size_of::<T>() == 0 { 1 } else { size_of::<T>() };
        Self { base: ptr::dangling_mut(), len: 0, form: 2 * item }
    }

    /// The same bytes, as items of another size.
    #[inline]
    pub(crate) fn with_item(self, item: usize) -> Self {
        Self { form: 2 * item.max(1) + self.form % 2, ..self }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The size of one item, never zero.
    #[inline]
    pub(crate) fn item(&self) -> usize {
        self.form / 2
    }

    /// Stores a message if it fits, as a whole number of items. Returns whether it did.
    #[inline(always)]
    pub(crate) fn write_whole(&self, message: Part<'_>) -> bool {
        let len = message.len();
        let fits = len == self.len || len < self.len && self.divides(len);
        if fits {
            Self { len, ..*self }.write_part(message);
        }
        fits
    }

    /// Whether a message of `len` bytes is a whole number of items.
    #[inline(always)]
    pub(crate) fn divides(&self, len: usize) -> bool {
        len == self.len || self.item() == 1 || len.is_multiple_of(self.item())
    }

    /// The first `len` bytes, if the region has that many and is contiguous.
    #[inline]
    pub(crate) fn contiguous(&self, len: usize) -> Option<NonNull<[u8]>> {
        let base = NonNull::new(self.base).filter(|_| self.layout().is_none() && len <= self.len);
        Some(NonNull::slice_from_raw_parts(base?, len))
    }

    /// The `len` bytes from position `at` of a contiguous region.
    #[inline(always)]
    pub(crate) fn bytes(&self, at: usize, len: usize) -> Self {
        assert!(at <= self.len && len <= self.len - at && self.layout().is_none());
        Self { base: self.base.wrapping_add(at), len, ..Self::EMPTY }
    }

    /// As [`bytes`](Self::bytes), for a region that may also be [joined](Layout::joined).
    pub(crate) fn window(&self, at: usize, len: usize) -> Self {
        let Some(layout) = self.layout() else { return self.bytes(at, len) };
        assert!(at <= self.len && len <= self.len - at);
        match layout.window(at, len) {
            Window::Contiguous(base) => Self { base, len, ..Self::EMPTY },
            // SAFETY: the window lasts as long as this region's layout, and is part of its memory.
            Window::Pieces(window) => unsafe { Self::laid_out(&*window, 1) },
        }
    }

    /// The first byte of a contiguous region.
    #[inline(always)]
    pub(crate) fn start(&self) -> *mut u8 {
        self.base
    }

    /// Whether its bytes must be written once each, and in order.
    pub(crate) fn is_consumed(&self) -> bool {
        matches!(self.layout(), Some(Layout::Consumer { .. }))
    }

    /// The `len` bytes from position `at` of a region that is being sent.
    #[inline(always)]
    pub(crate) fn part(&self, at: usize, len: usize) -> Part<'_> {
        assert!(at <= self.len && len <= self.len - at);
        match self.layout() {
            // SAFETY: the range is within the region, and nothing writes to one that is being sent.
            None => Part::Bytes(unsafe { slice::from_raw_parts(self.base.add(at), len) }),
            Some(layout) => Part::Scattered { layout, at, len },
        }
    }

    /// Stores as much of `bytes` at position `at` as fits, and not a byte more.
    #[inline(always)]
    pub(crate) fn write(&self, at: usize, bytes: &[u8]) {
        let Some(room) = self.len.checked_sub(at) else { return };
        let bytes = &bytes[..bytes.len().min(room)];
        if let Some(layout) = self.layout() {
            // SAFETY: only a receive's region is written to, and the receive has borrowed it alone.
            return unsafe { layout.unpack(at, bytes) };
        }
        // SAFETY: as above, and the range is within the region.
        let out = unsafe { slice::from_raw_parts_mut(self.base.add(at), bytes.len()) };
        copy(bytes, out);
    }

    /// Lends `fill` the `len` bytes from position `at`, if the region has them and is contiguous.
    pub(crate) fn fill<R>(
        &self,
        at: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> Option<R> {
        self.contiguous(at.checked_add(len)?)?;
        // SAFETY: only a receive's region is written to, and the range is within the region.
        Some(fill(unsafe { slice::from_raw_parts_mut(self.base.add(at), len) }))
    }

    /// Stores as much of `part` as fits, from the start.
    #[inline(always)]
    pub(crate) fn write_part(&self, part: Part<'_>) {
        match part {
            Part::Bytes(bytes) => self.write(0, bytes),
            Part::Scattered { layout, at, len } => self.gather(layout, at, len),
        }
    }

    #[inline(never)]
    fn gather(&self, from: &Layout, at: usize, len: usize) {
        let len = len.min(self.len);
        if let Some(mut out) = self.contiguous(len) {
            // SAFETY: only a receive's region is written to, and the receive has borrowed it alone.
            return from.pack(at, unsafe { out.as_mut() });
        }
        let mut piece = [0; GATHERED_PIECE];
        for done in (0..len).step_by(GATHERED_PIECE) {
            let piece = &mut piece[..GATHERED_PIECE.min(len - done)];
            from.pack(at + done, piece);
            self.write(done, piece);
        }
    }

    #[inline(always)]
    fn layout(&self) -> Option<&Layout> {
        // SAFETY: `laid_out` set the bit, and its layout is borrowed for as long as the memory.
        (self.form % 2 == 1).then(|| unsafe { &*self.base.cast::<Layout>() })
    }
}

/// Some consecutive bytes of a message that is being sent.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    Bytes(&'a [u8]),
    Scattered { layout: &'a Layout, at: usize, len: usize },
}

impl Part<'_> {
    pub const EMPTY: Self = Self::Bytes(&[]);

    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Scattered { len, .. } => len,
        }
    }

    /// Fills `out`, which has the same length.
    #[inline(always)]
    pub fn copy_to(self, out: &mut [u8]) {
        match self {
            Self::Bytes(bytes) => copy(bytes, out),
            Self::Scattered { layout, at, len } => layout.pack(at, &mut out[..len]),
        }
    }
}

/// Makes a vector for a message of this many bytes, and the region that fills it.
pub(crate) type Allocate = fn(usize) -> Option<(Box<dyn Any + Send>, Region)>;

/// The [`Allocate`] for items of type `T`.
pub(crate) fn allocate<T: Pod + Send>(len: usize) -> Option<(Box<dyn Any + Send>, Region)> {
    let count = len.checked_div(size_of::<T>())?;
    bytemuck::try_zeroed_vec::<T>(count).ok().map(adopt)
}

/// A vector for an operation to own, and the region that fills it.
pub(crate) fn adopt<T: Pod + Send>(vector: Vec<T>) -> (Box<dyn Any + Send>, Region) {
    let mut vector = Box::new(vector);
    // SAFETY: the operation owns the vector, and gives it up only once it has finished.
    let region = unsafe { Region::of_mut(vector.as_mut_slice()) };
    (vector, region)
}
