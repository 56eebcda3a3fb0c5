//! Buffers that are written and read as an application would: one word in each cache line.
#![forbid(unsafe_code)]

pub const LINE: usize = 64;
const PAGE: usize = 4096;

/// Memory whose pages are all present.
pub struct Buffer(Vec<u8>);

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self(vec![u8::MAX; len + PAGE])
    }

    /// Its bytes, which start at a page.
    pub fn bytes(&mut self) -> &mut [u8] {
        let (start, len) = (self.0.as_ptr().align_offset(PAGE), self.0.len() - PAGE);
        &mut self.0[start..][..len]
    }

    /// Where its bytes start. This borrows none of them.
    pub fn start(&mut self) -> *mut u8 {
        let base = self.0.as_mut_ptr();
        base.wrapping_add(base.align_offset(PAGE))
    }

    /// Its bytes as `count` equal parts.
    pub fn slots(&mut self, count: usize) -> Vec<&mut [u8]> {
        let bytes = self.bytes();
        bytes.chunks_exact_mut(bytes.len() / count).collect()
    }
}

/// Random lengths from a seed, the same on both ranks.
pub struct Lengths(pub u64);

impl Lengths {
    /// A multiple of 8, from 8 up to `most`. Short ones are the commonest.
    #[inline]
    pub fn draw(&mut self, most: usize) -> usize {
        self.draw_over(most, 6)
    }

    /// The same, spread over this many `octaves`.
    #[inline]
    pub fn draw_over(&mut self, most: usize, octaves: u64) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        8 + ((((self.0 >> 20) as usize % (most - 7)) >> ((self.0 >> 60) % octaves)) & !7)
    }
}

#[inline]
pub fn stamp(payload: &mut [u8], value: u64) {
    let (lines, rest) = payload.as_chunks_mut::<LINE>();
    for line in lines {
        line[..8].copy_from_slice(&value.to_ne_bytes());
    }
    if let Some(word) = rest.first_chunk_mut() {
        *word = value.to_ne_bytes();
    } else if let Some(byte) = rest.last_mut() {
        *byte = value as u8;
    }
}

#[inline]
pub fn is_stamped(payload: &[u8], value: u64) -> bool {
    let (lines, rest) = payload.as_chunks::<LINE>();
    let error = |bytes: &[u8]| bytes.first_chunk().map(|word| u64::from_ne_bytes(*word) ^ value);
    let last = error(rest).or_else(|| Some((rest.last()? ^ value as u8).into()));
    lines.iter().fold(last.unwrap_or(0), |all, line| all | error(line).unwrap_or(0)) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_line_left_from_an_earlier_message_is_noticed() {
        for len in [1, 7, 8, 64, 65, 200] {
            let (mut old, mut new) = (vec![0; len], vec![0; len]);
            stamp(&mut old, 1);
            stamp(&mut new, 2);
            assert!(is_stamped(&new, 2));
            for start in (0..len).step_by(LINE) {
                let (mut torn, line) = (new.clone(), start..len.min(start + LINE));
                torn[line.clone()].copy_from_slice(&old[line]);
                assert!(!is_stamped(&torn, 2), "{len} bytes, stale at {start}");
            }
        }
    }
}
