//! Copies that suit short messages, and memory that another core has just written.

use std::{ptr, slice};

/// The length of a cache line.
pub(crate) const LINE: usize = 64;
/// From this length on, the C library's copy is worth its call.
pub(crate) const LONG_COPY: usize = 1536;

/// As `copy_from_slice`, with no call for a word or two.
#[inline(always)]
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both slices have that length, and one is exclusive.
    unsafe { copy_raw(from.as_ptr(), to.as_mut_ptr(), to.len()) }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy_raw(from: *const u8, to: *mut u8, len: usize) {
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
        } else if len > 0 {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}

/// Copies at least one line, with plain vector moves. The C library's stores straddle lines, or
/// are string instructions, and both are slow on lines that another core has.
#[inline(never)]
fn by_lines(from: &[u8], out: &mut [u8]) {
    let lines = out.as_chunks_mut::<LINE>().0.iter_mut();
    for (to, line) in lines.zip(from.as_chunks::<LINE>().0) {
        *to = *line;
        // Keeps the compiler from turning the loop back into a call.
        std::hint::black_box(());
    }
    if let Some((to, last)) = out.last_chunk_mut::<LINE>().zip(from.last_chunk()) {
        *to = *last;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_moves_exactly_its_bytes() {
        let from: Vec<u8> = (0..LONG_COPY + 2 * LINE).map(|at| (at % 251 + 1) as u8).collect();
        for (start, len) in (0..20).flat_map(|start| (0..from.len()).map(move |len| (start, len))) {
            let mut to = vec![0; from.len() + start];
            copy(&from[..len], &mut to[start..][..len]);
            assert_eq!(to[start..][..len], from[..len]);
            assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
