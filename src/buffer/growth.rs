//! Growing a long vector without a page fault for every few entries.

use rustix::mm::{Advice, madvise};

/// The kernel maps this many bytes in one call, which takes about half the time of their faults.
const STRIDE: usize = 256 << 10;

/// As `Vec::push`, for a vector that may go on growing for many megabytes.
pub(crate) fn push_prefaulted<T>(vector: &mut Vec<T>, item: T) {
    vector.push(item);
    let spare = vector.spare_capacity_mut();
    let to_boundary = spare.as_ptr().addr().wrapping_neg() % STRIDE;
    if to_boundary < size_of::<T>() && to_boundary + STRIDE <= size_of_val(spare) {
        let next = spare.as_mut_ptr().wrapping_byte_add(to_boundary).cast();
        // SAFETY: the range is the vector's own, and this changes none of its bytes. If the kernel
        // refuses, the pages fault as usual.
        let _ = unsafe { madvise(next, STRIDE, Advice::LinuxPopulateWrite) };
    }
}
