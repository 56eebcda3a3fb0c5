//! Applying a reduction's operation: to two vectors, or to a message as it comes out of a ring.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::slice;

use bytemuck::Pod;

use crate::buffer::{Consume, Layout, Region};

/// From this many bytes on, it pays to ask for the processor's widest vectors.
#[cfg(target_arch = "x86_64")]
const WIDE: usize = 128;

/// Where the bytes of `into = left ∘ right` are. None need be aligned.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub left: *const u8,
    pub right: *const u8,
    pub into: *mut u8,
    pub len: usize,
}

/// An operation on items, with their type erased.
pub(crate) trait Combine {
    fn item(&self) -> usize;

    /// # Safety
    /// All three are valid for `len` bytes, and otherwise unused. `into` is one of the operands, or
    /// overlaps neither.
    unsafe fn combine(&self, operands: Operands);

    /// Turns sums of `count` items each into means. Only the operation of a mean is asked to.
    fn divide(&self, _sums: &mut [u8], _count: u32) {}
}

/// The [`Combine`] of a closure. Its loops are compiled for that closure, and so are vectorised.
pub(crate) struct Itemwise<T, F>(F, PhantomData<fn(T) -> T>);

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

impl<T: Pod, F: Fn(T, T) -> T> Itemwise<T, F> {
    pub const fn new(operation: F) -> Self {
        Self(operation, PhantomData)
    }

    /// # Safety
    /// As for [`Combine::combine`].
    #[inline(always)]
    unsafe fn apply(&self, Operands { left, right, into, len }: Operands) {
        let (count, operation) = (len.checked_div(size_of::<T>()).unwrap_or(0), &self.0);
        // SAFETY: any bytes are a `T`, and this is only called for an operand that is not `into`.
        let items =
            |at: *const u8| unsafe { slice::from_raw_parts(at.cast::<Unaligned<T>>(), count) };
        // SAFETY: the caller's promise.
        let out = unsafe { slice::from_raw_parts_mut(into.cast::<Unaligned<T>>(), count) };
        if left == into {
            out.iter_mut().zip(items(right)).for_each(|(a, b)| a.0 = operation(a.0, b.0));
        } else if right == into {
            out.iter_mut().zip(items(left)).for_each(|(b, a)| b.0 = operation(a.0, b.0));
        } else {
            let pairs = items(left).iter().zip(items(right));
            out.iter_mut().zip(pairs).for_each(|(out, (a, b))| out.0 = operation(a.0, b.0));
        }
    }

    /// # Safety
    /// As for [`Combine::combine`].
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn apply_with_avx2(&self, operands: Operands) {
        // SAFETY: the caller's promise.
        unsafe { self.apply(operands) }
    }
}

impl<T: Pod, F: Fn(T, T) -> T> Combine for Itemwise<T, F> {
    fn item(&self) -> usize {
        size_of::<T>().max(1)
    }

    unsafe fn combine(&self, operands: Operands) {
        #[cfg(target_arch = "x86_64")]
        if operands.len >= WIDE && is_x86_feature_detected!("avx2") {
            // SAFETY: the caller's promise, and the processor has the feature.
            return unsafe { self.apply_with_avx2(operands) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.apply(operands) }
    }
}

/// A schedule's operation, and the reduction that it has under way.
pub(super) struct Reducer {
    /// A reduction without one [runs outside](super::outside).
    pub operation: Option<NonNull<dyn Combine>>,
    /// What is to be combined outside before the next step.
    pub postponed: Option<Operands>,
    /// What the operation has panicked with. It is not called again.
    pub panic: Option<Box<dyn Any + Send>>,
    /// Those of the reduction under way, with this rank's operand on both sides.
    operands: Operands,
    theirs_first: bool,
    /// The start of an item that a fragment has cut in two.
    partial: Vec<u8>,
}

impl Reducer {
    /// # Safety
    /// As for [`Combine::combine`], and the operation is still there.
    #[inline]
    pub unsafe fn combine(&mut self, operands: Operands) {
        let Some(operation) = self.operation else { return self.postponed = Some(operands) };
        if self.panic.is_none() {
            // SAFETY: the caller's promise.
            let combine = || unsafe { operation.as_ref().combine(operands) };
            // The engine may be in the middle of a frame, so nothing may unwind through it.
            self.panic = catch_unwind(AssertUnwindSafe(combine)).err();
        }
    }

    /// Combines whole items, which belong at position `at` of the message.
    fn take_items(&mut self, at: usize, items: &[u8]) {
        let Operands { left: own, into, len, .. } = self.operands;
        assert!(at + items.len() <= len);
        let (own, into, theirs) = (own.wrapping_add(at), into.wrapping_add(at), items.as_ptr());
        let (left, right) = if self.theirs_first { (theirs, own) } else { (own, theirs) };
        // SAFETY: the range is within the operands, for which the caller of `region` has vouched.
        unsafe { self.combine(Operands { left, right, into, len: items.len() }) }
    }
}

impl Consume for Reducer {
    fn consume(&mut self, mut at: usize, mut bytes: &[u8]) {
        // SAFETY: the caller of `region` has vouched for the operation.
        let item = self.operation.map_or(1, |it| unsafe { it.as_ref() }.item());
        if !self.partial.is_empty() {
            let mut partial = std::mem::take(&mut self.partial);
            let (end, rest) = bytes.split_at(bytes.len().min(item - partial.len()));
            partial.extend_from_slice(end);
            (at, bytes) = (at + end.len(), rest);
            if partial.len() == item {
                self.take_items(at - item, &partial);
                partial.clear();
            }
            self.partial = partial;
        }
        let (whole, rest) = bytes.split_at(bytes.len() - bytes.len() % item);
        self.take_items(at, whole);
        self.partial.extend_from_slice(rest);
    }
}

/// A [`Reducer`] at a fixed address, so that a pending receive can point at it.
pub(super) struct PinnedReducer(NonNull<(Reducer, Layout)>);

impl Default for PinnedReducer {
    fn default() -> Self {
        let nowhere = std::ptr::dangling_mut();
        let operands = Operands { left: nowhere, right: nowhere, into: nowhere, len: 0 };
        let reducer = Reducer {
            operation: None,
            postponed: None,
            panic: None,
            operands,
            theirs_first: false,
            partial: vec![],
        };
        Self(Box::leak(Box::new((reducer, Layout::default()))).into())
    }
}

impl PinnedReducer {
    #[inline]
    pub fn get(&mut self) -> &mut Reducer {
        // SAFETY: a receive uses it only within a call on the engine, which this borrow does not span.
        unsafe { &mut (*self.0.as_ptr()).0 }
    }

    /// A region that combines what is written to it with the `len` bytes at `own`, giving `into`.
    ///
    /// # Safety
    /// Those are as [`Combine::combine`] needs them. They and the operation stay so, and this is
    /// neither dropped nor called again, until the region's receive is over.
    pub unsafe fn region(
        &mut self,
        (own, into, len): (*const u8, *mut u8, usize),
        theirs_first: bool,
    ) -> Region {
        let reducer = self.get();
        reducer.operands = Operands { left: own, right: own, into, len };
        reducer.theirs_first = theirs_first;
        reducer.partial.clear();
        let pair = self.0.as_ptr();
        // SAFETY: the pair is ours, and the caller keeps it for as long as the region.
        unsafe {
            (*pair).1 = Layout::Consumer { len, consumer: &raw mut (*pair).0 };
            Region::laid_out(&(*pair).1, 1)
        }
    }
}

impl Drop for PinnedReducer {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and no receive points at it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
