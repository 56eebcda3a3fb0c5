//! Messages whose bytes are not contiguous in memory: strided blocks, and lists of slices.
//!
//! A layout only ever describes memory inside the slices that it borrows.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;

use super::Region;
use super::copy::copy_raw;
use super::sealed::{Readable, Writable};
use crate::{Error, Result};

const MAX_DIMENSIONS: usize = 4;
/// From this length on, one of many runs is best left to the C library's copy.
const LONG_RUN: usize = 256;

#[derive(Debug)]
pub(crate) enum Layout {
    /// Blocks of `block` bytes; each dimension is a count and a stride in bytes, innermost first.
    Strided {
        base: *mut u8,
        block: usize,
        dimensions: [(usize, usize); MAX_DIMENSIONS],
    },
    Pieces(Vec<Piece>),
    /// Pieces of which a collective sends and receives ranges. It keeps the layouts of those ranges.
    Joined(Vec<Piece>, Mutex<Vec<Arc<Layout>>>),
    /// No memory: the bytes of a message are handed to `consumer`, once each and in order. For a
    /// send they are asked of it, in order, though that may start again.
    Consumer {
        len: usize,
        consumer: *mut dyn Consume,
    },
}

pub(crate) trait Consume {
    /// Takes the bytes at position `at` of the message.
    fn consume(&mut self, at: usize, bytes: &[u8]);

    /// Fills `out` from position `at` of the message.
    fn produce(&mut self, _at: usize, _out: &mut [u8]) {
        unreachable!("it is only ever received into")
    }
}

// SAFETY: the pointers stand for borrowed slices of plain bytes, which any thread may use.
unsafe impl Send for Layout {}
// SAFETY: a shared layout is only read, and so is the memory behind it.
unsafe impl Sync for Layout {}

#[derive(Debug)]
pub(crate) struct Piece {
    base: *mut u8,
    /// The piece's range of positions in the message.
    start: usize,
    end: usize,
}

/// A range of a joined layout. It lasts as long as that does.
pub(super) enum Window {
    Contiguous(*mut u8),
    Pieces(*const Layout),
}

impl Layout {
    pub fn len(&self) -> usize {
        match self {
            Self::Strided { block, dimensions, .. } => {
                dimensions.iter().fold(*block, |len, (count, _)| len * count)
            }
            Self::Pieces(pieces) | Self::Joined(pieces, _) => {
                pieces.last().map_or(0, |last| last.end)
            }
            Self::Consumer { len, .. } => *len,
        }
    }

    /// Fills `out` from position `at` of the message.
    #[inline(never)]
    pub(super) fn pack(&self, at: usize, out: &mut [u8]) {
        if let Self::Consumer { consumer, .. } = *self {
            // SAFETY: the consumer is borrowed exclusively, even by a send.
            return unsafe { &mut *consumer }.produce(at, out);
        }
        let to = out.as_mut_ptr();
        // SAFETY: the run is borrowed, and `done + len` is within `out`, which is exclusive.
        self.runs(at, out.len(), |run, done, len| unsafe { copy_run(run, to.add(done), len) });
    }

    /// Stores `bytes` at position `at` of the message.
    ///
    /// # Safety
    /// The layout borrows its memory exclusively.
    #[inline(never)]
    pub(super) unsafe fn unpack(&self, at: usize, bytes: &[u8]) {
        if let Self::Consumer { consumer, .. } = *self {
            // SAFETY: the consumer is borrowed as memory would be.
            return unsafe { &mut *consumer }.consume(at, bytes);
        }
        let from = bytes.as_ptr();
        // SAFETY: the run is exclusively borrowed, and `done + len` is within `bytes`.
        self.runs(at, bytes.len(), |run, done, len| unsafe { copy_run(from.add(done), run, len) });
    }

    /// Calls `visit(address, bytes before it, bytes in it)` for each contiguous run of a range.
    #[inline(always)]
    fn runs(&self, at: usize, len: usize, visit: impl Fn(*mut u8, usize, usize)) {
        assert!(at <= self.len() && len <= self.len() - at);
        let mut done = 0;
        match *self {
            Self::Strided { base, block, ref dimensions } => {
                let (count, stride) = dimensions[0];
                while done < len {
                    let (nth, skip) = ((at + done) / block, (at + done) % block);
                    let first =
                        base.wrapping_add(offset_of_block(nth, dimensions).wrapping_add(skip));
                    let (blocks, run) = match (len - done) / block {
                        whole @ 1.. if skip == 0 => (whole.min(count - nth % count), block),
                        _ => (1, (block - skip).min(len - done)),
                    };
                    // With the length of a number known, each copy compiles to a single move.
                    match run {
                        4 => visit_row(first, (blocks, stride), done, 4, &visit),
                        8 => visit_row(first, (blocks, stride), done, 8, &visit),
                        16 => visit_row(first, (blocks, stride), done, 16, &visit),
                        _ => visit_row(first, (blocks, stride), done, run, &visit),
                    }
                    done += blocks * run;
                }
            }
            Self::Pieces(ref pieces) | Self::Joined(ref pieces, _) => {
                let first = pieces.partition_point(|piece| piece.end <= at);
                for piece in pieces[first..].iter().take_while(|piece| piece.start < at + len) {
                    let run = (piece.end - (at + done)).min(len - done);
                    visit(piece.base.wrapping_add(at + done - piece.start), done, run);
                    done += run;
                }
            }
            Self::Consumer { .. } => unreachable!("a consumer has no memory"),
        }
    }

    pub fn strided<T>(items: *mut [T], block: usize, repeats: &[(usize, usize)]) -> Result<Self> {
        if repeats.len() > MAX_DIMENSIONS {
            return Err(Error::invalid(format!("a layout has at most {MAX_DIMENSIONS} strides")));
        }
        if block == 0 || repeats.iter().any(|&(count, _)| count == 0) {
            return Ok(Self::Pieces(Vec::new()));
        }
        let reach = repeats.iter().try_fold(block, |reach, &(count, stride)| {
            (count - 1).checked_mul(stride)?.checked_add(reach)
        });
        let total = repeats.iter().try_fold(block, |total, &(count, _)| total.checked_mul(count));
        let bytes = total.and_then(|total| total.checked_mul(size_of::<T>()));
        if reach.is_none_or(|reach| reach > items.len())
            || bytes.is_none_or(|bytes| bytes > isize::MAX as usize)
        {
            return Err(Error::invalid(format!(
                "blocks of {block} items repeated by {repeats:?} do not fit a slice of {}",
                items.len()
            )));
        }
        let mut dimensions = [(1, 0); MAX_DIMENSIONS];
        for (dimension, &(count, stride)) in dimensions.iter_mut().zip(repeats) {
            // Only the stride of a single block can overflow, and that one is never taken.
            *dimension = (count, stride.wrapping_mul(size_of::<T>()));
        }
        Ok(Self::Strided { base: items.cast(), block: block * size_of::<T>(), dimensions })
    }

    /// The items of an array that starts at `first`. Each axis is a length and a stride in items.
    pub fn of_array<T>(
        first: *mut T,
        axes: impl DoubleEndedIterator<Item = (usize, isize)> + Clone,
    ) -> Result<Self> {
        if size_of::<T>() == 0 || axes.clone().any(|(len, _)| len == 0) {
            return Ok(Self::default());
        }
        let (mut block, mut dimensions, mut used) =
            (size_of::<T>(), [(1usize, 0usize); MAX_DIMENSIONS], 0);
        for (len, stride) in axes.rev().filter(|&(len, _)| len > 1) {
            // A negative stride wraps around, and so do the offsets that are made from it.
            let stride = (stride as usize).wrapping_mul(size_of::<T>());
            match dimensions[..used].last_mut() {
                None if stride == block => block *= len,
                Some((count, inner)) if stride == inner.wrapping_mul(*count) => *count *= len,
                _ if used == MAX_DIMENSIONS => {
                    return Err(Error::invalid(format!(
                        "a layout has at most {MAX_DIMENSIONS} strides"
                    )));
                }
                _ => (dimensions[used], used) = ((len, stride), used + 1),
            }
        }
        // A broadcast view may have more items than memory does.
        let total =
            dimensions.iter().try_fold(block, |total, &(count, _)| total.checked_mul(count));
        if total.is_none_or(|total| total > isize::MAX as usize) {
            return Err(Error::invalid("the view is too long for a message"));
        }
        Ok(Self::Strided { base: first.cast(), block, dimensions })
    }

    /// Some runs of bytes, end to end, which a collective can divide anywhere.
    pub fn joined(pieces: impl Iterator<Item = *mut [u8]>) -> Self {
        let mut layout = Self::Joined(Vec::new(), Mutex::default());
        pieces.filter(|piece| !piece.is_empty()).for_each(|piece| layout.push(piece));
        layout
    }

    /// The `len` bytes from position `at` of a [joined](Self::joined) layout.
    pub(super) fn window(&self, at: usize, len: usize) -> Window {
        let Self::Joined(pieces, windows) = self else { unreachable!("it cannot be divided") };
        let pieces = &pieces[pieces.partition_point(|piece| piece.end <= at)..];
        let clip = |piece: &Piece| {
            let (start, end) = (piece.start.max(at), piece.end.min(at + len));
            let base = piece.base.wrapping_add(start - piece.start);
            Piece { base, start: start - at, end: end - at }
        };
        match &pieces[..pieces.partition_point(|piece| piece.start < at + len)] {
            [] => Window::Contiguous(std::ptr::dangling_mut()),
            [only] => Window::Contiguous(clip(only).base),
            several => {
                let window = Arc::new(Self::Pieces(several.iter().map(clip).collect()));
                let address = Arc::as_ptr(&window);
                windows.lock().unwrap_or_else(PoisonError::into_inner).push(window);
                Window::Pieces(address)
            }
        }
    }

    pub fn push<T>(&mut self, items: *mut [T]) {
        let start = self.len();
        let end = start.checked_add(items.len() * size_of::<T>()).expect("the list is too long");
        if let Self::Pieces(pieces) | Self::Joined(pieces, _) = self {
            pieces.push(Piece { base: items.cast(), start, end });
        }
    }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_run(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if len >= LONG_RUN { from.copy_to_nonoverlapping(to, len) } else { copy_raw(from, to, len) }
    }
}

#[inline(always)]
fn visit_row(
    first: *mut u8,
    (blocks, stride): (usize, usize),
    done: usize,
    run: usize,
    visit: &impl Fn(*mut u8, usize, usize),
) {
    (0..blocks)
        .for_each(|nth| visit(first.wrapping_add(nth.wrapping_mul(stride)), done + nth * run, run));
}

fn offset_of_block(mut nth: usize, dimensions: &[(usize, usize)]) -> usize {
    let mut offset = 0usize;
    for &(count, stride) in dimensions {
        offset = offset.wrapping_add((nth % count).wrapping_mul(stride));
        nth /= count;
    }
    offset
}

/// Equally spaced blocks of a slice, such as a column of a matrix or a face of a 3-D array.
///
/// They are packed straight into the ring or the wire buffer, and the other side may use any layout.
///
/// ```
/// # use nearwire::{Endpoint, Rank, Strided, Tag};
/// # let mut ep = Endpoint::from_env()?;
/// let matrix = [1, 2, 3,
///               4, 5, 6];
/// let middle_column = Strided::new(&matrix[1..], 1, &[(2, 3)])?;
/// ep.send(Rank(0), Tag(0), &middle_column)?;
/// assert_eq!(ep.recv_vec::<i32>(Rank(0), Tag(0))?.0, [2, 5]);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Strided<Slice> {
    layout: Layout,
    item: usize,
    borrow: PhantomData<Slice>,
}

impl<Slice> Strided<Slice> {
    /// # Safety
    /// All that `layout` describes is borrowed as a `Slice` would be.
    #[cfg(feature = "ndarray")]
    pub(super) unsafe fn from_layout(layout: Layout, item: usize) -> Self {
        Self { layout, item, borrow: PhantomData }
    }
}

impl<'a, T: Pod> Strided<&'a [T]> {
    /// Blocks of `block` items from the start of `items`, to send. `repeats` has up to four pairs
    /// of a count and a stride in items, the innermost first.
    pub fn new(items: &'a [T], block: usize, repeats: &[(usize, usize)]) -> Result<Self> {
        let layout = Layout::strided(std::ptr::from_ref(items).cast_mut(), block, repeats)?;
        Ok(Self { layout, item: size_of::<T>(), borrow: PhantomData })
    }
}

impl<'a, T: Pod> Strided<&'a mut [T]> {
    /// As [`new`](Strided::new), to receive into.
    pub fn new_mut(items: &'a mut [T], block: usize, repeats: &[(usize, usize)]) -> Result<Self> {
        let layout = Layout::strided(items, block, repeats)?;
        Ok(Self { layout, item: size_of::<T>(), borrow: PhantomData })
    }
}

impl<Slice> Readable for Strided<Slice> {
    unsafe fn readable(&self) -> Region {
        // SAFETY: `self` holds the slice's borrow, and the caller holds that of `self`.
        unsafe { Region::laid_out(&self.layout, self.item) }
    }
}

impl<T> Writable for Strided<&mut [T]> {
    unsafe fn writable(&mut self) -> Region {
        // SAFETY: `self` holds the slice's exclusive borrow, and the caller holds that of `self`.
        unsafe { Region::laid_out(&self.layout, self.item) }
    }
}

/// Several slices, of any item types, sent as one message.
///
/// ```
/// # use nearwire::{Endpoint, Gather, Rank, Scatter, Tag};
/// # let mut ep = Endpoint::from_env()?;
/// ep.send(Rank(0), Tag(0), &Gather::new().and(&[7u32]).and(b"body"))?;
///
/// let (mut header, mut body) = ([0u32], [0u8; 4]);
/// ep.recv(Rank(0), Tag(0), &mut Scatter::new().and(&mut header).and(&mut body))?;
/// assert_eq!((header, &body), ([7], b"body"));
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Gather<'a>(Layout, PhantomData<&'a [u8]>);

/// Several slices, of any item types, filled in turn from one message. See [`Gather`].
#[derive(Debug, Default)]
pub struct Scatter<'a>(Layout, PhantomData<&'a mut [u8]>);

impl Default for Layout {
    fn default() -> Self {
        Self::Pieces(Vec::new())
    }
}

impl<'a> Gather<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `items`.
    #[must_use]
    pub fn and<T: Pod>(mut self, items: &'a [T]) -> Self {
        self.0.push(std::ptr::from_ref(items).cast_mut());
        self
    }
}

impl<'a> Scatter<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `items`.
    #[must_use]
    pub fn and<T: Pod>(mut self, items: &'a mut [T]) -> Self {
        self.0.push(items);
        self
    }
}

impl Readable for Gather<'_> {
    unsafe fn readable(&self) -> Region {
        // SAFETY: `self` holds every slice's borrow, and the caller holds that of `self`.
        unsafe { Region::laid_out(&self.0, 1) }
    }
}

impl Writable for Scatter<'_> {
    unsafe fn writable(&mut self) -> Region {
        // SAFETY: `self` holds every slice's exclusive borrow, and the caller holds that of `self`.
        unsafe { Region::laid_out(&self.0, 1) }
    }
}
