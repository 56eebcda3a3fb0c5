//! A frame on its way out. The transport copies it straight into its ring or its packet.

use crate::buffer::Part;

/// The most that the protocol puts in a frame besides payload.
pub(crate) const MAX_FRAME_HEADER: usize = 56;

#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    /// Written as little-endian words.
    pub header: [u64; MAX_FRAME_HEADER / 8],
    /// How many bytes of the header are sent: 0, 16, 24 or all.
    pub header_len: usize,
    pub payload: Part<'a>,
}

impl Frame<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.header_len + self.payload.len()
    }

    /// Fills `out`, which has the frame's length.
    #[inline(always)]
    pub fn write(&self, out: &mut [u8]) {
        self.write_with(out, |payload, out| payload.copy_to(out));
    }

    /// As [`write`](Self::write), with the payload copied by `copy`. The header goes last: a ring's
    /// reader is polling its cache line, and would take that line back during the copy.
    #[inline(always)]
    pub fn write_with(&self, out: &mut [u8], copy: impl FnOnce(Part<'_>, &mut [u8])) {
        let (header, payload) = out.split_at_mut(self.header_len);
        copy(self.payload, payload);
        let words = self.header.map(u64::to_le_bytes);
        match header.as_chunks_mut().0 {
            [first, second] => [*first, *second] = [words[0], words[1]],
            [first, second, third] => [*first, *second, *third] = [words[0], words[1], words[2]],
            [] => {}
            all => all.copy_from_slice(&words),
        }
    }
}

#[cfg(test)]
impl<'a> From<&'a [u8]> for Frame<'a> {
    /// The first two words are its header, if it has that many.
    fn from(bytes: &'a [u8]) -> Self {
        let (words, payload) = bytes.split_at(if bytes.len() < 16 { 0 } else { 16 });
        let word = |nth| words.as_chunks().0.get(nth).map_or(0, |it| u64::from_le_bytes(*it));
        Self {
            header: std::array::from_fn(word),
            header_len: words.len(),
            payload: Part::Bytes(payload),
        }
    }
}
