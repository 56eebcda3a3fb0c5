//! Memory that another language manages, whose items and strides are only known at run time.

use std::ptr::{self, NonNull};

use super::sealed::{Readable, Writable};
use super::{Layout, Region};

/// A buffer that any send or receive takes, and that borrows nothing.
#[derive(Debug)]
pub struct Memory {
    region: Region,
    /// What the region points at, if it is not contiguous. Unlike a box, a vector can move without
    /// disturbing pointers to its contents.
    _layout: Vec<Layout>,
}

impl Memory {
    /// The `len` bytes at `first`, as items of `item` bytes.
    ///
    /// # Safety
    /// Whenever a call or an operation uses it, the memory is valid, is writable if it is received
    /// into, and is otherwise left alone.
    #[inline]
    pub unsafe fn contiguous(first: *mut u8, len: usize, item: usize) -> Self {
        let first = NonNull::new(first).unwrap_or(NonNull::dangling()).as_ptr();
        // SAFETY: the caller's promise.
        let region = unsafe { Region::of_mut(ptr::slice_from_raw_parts_mut(first, len)) };
        Self { region: region.with_item(item), _layout: Vec::new() }
    }

    /// The items of an array in row-major order. `strides` are in bytes, and may be negative.
    ///
    /// # Safety
    /// As for [`contiguous`](Self::contiguous), and the items have at most `isize::MAX` bytes in all.
    #[inline]
    pub unsafe fn array(first: *mut u8, item: usize, shape: &[usize], strides: &[isize]) -> Self {
        let axes = shape.iter().copied().zip(strides.iter().copied());
        let dense = axes.clone().try_rfold(item, |inner, (len, stride)| {
            (len == 1 || stride as usize == inner).then(|| inner * len)
        });
        // SAFETY: the caller's promise.
        unsafe {
            match dense {
                Some(len) => Self::contiguous(first, len, item),
                None => Self::laid_out(layout_of(first, axes.chain([(item, 1)]).collect()), item),
            }
        }
    }

    /// Some runs of bytes, end to end.
    ///
    /// # Safety
    /// As for [`contiguous`](Self::contiguous).
    pub unsafe fn pieces(pieces: impl IntoIterator<Item = *mut [u8]>) -> Self {
        let mut layout = Layout::default();
        pieces.into_iter().filter(|piece| !piece.is_empty()).for_each(|piece| layout.push(piece));
        // SAFETY: the caller's promise.
        unsafe { Self::laid_out(layout, 1) }
    }

    unsafe fn laid_out(layout: Layout, item: usize) -> Self {
        let layout = vec![layout];
        // SAFETY: the layout lasts as long as the region, and the caller has vouched for the memory.
        Self { region: unsafe { Region::laid_out(&layout[0], item) }, _layout: layout }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of one item in bytes, never zero.
    #[inline]
    pub fn item(&self) -> usize {
        self.region.item()
    }

    /// The bytes, if they are contiguous and in order.
    #[inline]
    pub fn as_contiguous(&self) -> Option<*mut [u8]> {
        self.region.contiguous(self.len()).map(NonNull::as_ptr)
    }

    /// Copies as much of `source` as fits, as a message would.
    pub fn copy_from(&mut self, source: &Self) {
        self.region.write_part(source.region.part(0, source.len()));
    }
}

/// The last of `axes` is that of an item's bytes. With too many for strides, each run is listed.
#[inline(never)]
fn layout_of(first: *mut u8, axes: Vec<(usize, isize)>) -> Layout {
    fn list(layout: &mut Layout, first: *mut u8, axes: &[(usize, isize)]) {
        match *axes {
            [] => unreachable!("an item has an axis"),
            [(item, _)] => layout.push(ptr::slice_from_raw_parts_mut(first, item)),
            [(len, stride), (item, _)] if stride as usize == item => {
                list(layout, first, &[(len * item, 1)]);
            }
            [(len, stride), ref inner @ ..] => (0..len as isize)
                .for_each(|nth| list(layout, first.wrapping_offset(nth * stride), inner)),
        }
    }
    Layout::of_array(first, axes.iter().copied()).unwrap_or_else(|_| {
        let mut layout = Layout::default();
        list(&mut layout, first, &axes);
        layout
    })
}

impl Readable for Memory {
    #[inline]
    unsafe fn readable(&self) -> Region {
        self.region
    }
}

impl Writable for Memory {
    #[inline]
    unsafe fn writable(&mut self) -> Region {
        self.region
    }
}
