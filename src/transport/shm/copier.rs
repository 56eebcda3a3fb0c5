//! Copies into and out of a ring, where the cost is moving cache lines between two cores.
//!
//! Cores that share a cache exchange lines quickly. Between dies or sockets it can be twice as
//! fast to write past the caches, and let the reader stream from memory. Which case a pair is in
//! cannot be looked up in a virtual machine, and may change, so the sender times both.

use std::time::{Duration, Instant};

use crate::buffer::{LINE, LONG_COPY, Part, copy};

/// Of this many long copies, the first two are timed: one each way.
const COPIES_PER_TRIAL: u32 = 64;
/// How many trials in a row it takes to change the way.
const CONVINCING: i8 = 3;

/// Chooses how payloads are written into the ring to one peer.
#[derive(Default)]
pub(super) struct Copier {
    copies: u32,
    past_caches: bool,
    /// Trials in a row that spoke for the other way.
    doubts: i8,
    /// The time and the length of this trial's cached copy.
    cached: (Duration, usize),
}

impl Copier {
    /// As [`Part::copy_to`].
    #[inline(always)]
    pub fn copy(&mut self, from: Part<'_>, out: &mut [u8]) {
        match from {
            Part::Bytes(bytes) if bytes.len() >= LONG_COPY => self.copy_long(bytes, out),
            Part::Bytes(bytes) if bytes.len() > LINE => copy_head_last(bytes, out),
            _ => from.copy_to(out),
        }
    }

    fn copy_long(&mut self, from: &[u8], out: &mut [u8]) {
        let copy = |past: bool, out: &mut [u8]| {
            if past { past_caches(from, out) } else { out.copy_from_slice(from) }
        };
        let nth = self.copies;
        self.copies = (nth + 1) % COPIES_PER_TRIAL;
        if nth >= 2 {
            return copy(self.past_caches, out);
        }
        let start = Instant::now();
        copy(nth == 1, out);
        let took = start.elapsed();
        if nth == 0 {
            self.cached = (took, out.len());
        } else if self.cached.1 == out.len() {
            // Going past the caches costs the reader too, so it must win clearly.
            self.judge(took * 3 < self.cached.0 * 2);
        }
    }

    fn judge(&mut self, past_caches: bool) {
        self.doubts = if past_caches == self.past_caches { 0 } else { self.doubts + 1 };
        if self.doubts == CONVINCING {
            (self.past_caches, self.doubts) = (past_caches, 0);
        }
    }
}

/// Fills the whole lines first. The bytes before them share the line that the reader is polling,
/// and it would take that line back during the copy.
#[inline(never)]
fn copy_head_last(from: &[u8], out: &mut [u8]) {
    let (head, rest) = out.split_at_mut(out.as_ptr().addr().wrapping_neg() % LINE);
    copy(&from[head.len()..], rest);
    copy(&from[..head.len()], head);
}

/// Writes past the caches, if the processor can do so quickly.
fn past_caches(from: &[u8], out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX.
        return unsafe { stream(from, out) };
    }
    out.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn stream(from: &[u8], out: &mut [u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    use shm_ring::raw::prefetch;

    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([u8; LINE]);

    let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, Line>(out);
    let (from_head, from) = from.split_at(head.len());
    let (from_lines, from_tail) = from.split_at(size_of_val(lines));
    // A part of a line has to be fetched, which must not hold up the stores behind it.
    if !tail.is_empty() {
        prefetch::to_write(tail.as_ptr());
    }
    let vectors = bytemuck::cast_slice_mut::<Line, __m256i>(lines);
    for (to, vector) in vectors.iter_mut().zip(from_lines.as_chunks::<32>().0) {
        // SAFETY: `to` is aligned and ours, and the fence below comes before any other access.
        unsafe { _mm256_stream_si256(to, bytemuck::cast(*vector)) }
    }
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_past_the_caches_moves_exactly_its_bytes_at_any_alignment() {
        let from: Vec<u8> = (0..400).map(|at| (at % 251 + 1) as u8).collect();
        for (start, len) in (0..20).flat_map(|start| (0..300).map(move |len| (start, len))) {
            let mut out = [0; 400];
            past_caches(&from[..len], &mut out[start..][..len]);
            assert_eq!(out[start..][..len], from[..len]);
            assert_eq!(out.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }

    #[test]
    fn one_odd_trial_does_not_change_the_way() {
        let mut copier = Copier::default();
        let ways = [true, true, false, true, true, true, false].map(|verdict| {
            copier.judge(verdict);
            copier.past_caches
        });
        assert_eq!(ways, [false, false, false, false, false, true, true]);
    }
}
