//! Decides where in a pool each block lies, in constant time.
//!
//! The pool is tiled by spans, each a block or a gap, and no two gaps touch. Gaps are listed in
//! bins by the power of two of their length, and a block is cut from the smallest bin that fits it.
#![forbid(unsafe_code)]

use std::ops::Range;

/// A span's place in the table.
pub(super) type SpanId = usize;

/// Ends every list. It is a real entry and never a gap, so linking to it needs no special case.
const NONE: SpanId = 0;

#[derive(Clone, Copy, Default)]
struct Span {
    start: u64,
    len: u64,
    is_gap: bool,
    /// The local rank to which a block has been handed over.
    holder: Option<u32>,
    /// The neighbours in the pool.
    left: SpanId,
    right: SpanId,
    /// The neighbours in a gap's bin.
    previous: SpanId,
    next: SpanId,
}

pub(super) struct Space {
    spans: Vec<Span>,
    /// The first entry that is not in use. The others follow by `next`.
    vacant: SpanId,
    bins: [SpanId; 64],
    /// A bit for each bin that is not empty.
    filled: u64,
}

impl Space {
    pub fn new(Range { start, end }: Range<u64>) -> Self {
        let spans = vec![Span::default(), Span { start, len: end - start, ..Span::default() }];
        let mut space = Self { spans, vacant: NONE, bins: [NONE; 64], filled: 0 };
        if start < end {
            space.list(1);
        }
        space
    }

    #[inline]
    pub fn range(&self, id: SpanId) -> Range<u64> {
        let Span { start, len, .. } = self.spans[id];
        start..start + len
    }

    #[inline]
    pub fn holder(&mut self, id: SpanId) -> &mut Option<u32> {
        &mut self.spans[id].holder
    }

    /// Finds the blocks that `holder` has, by a look at every span.
    pub fn held_by(&self, holder: u32) -> Vec<SpanId> {
        (0..self.spans.len()).filter(|&id| self.spans[id].holder == Some(holder)).collect()
    }

    /// A gap of at least `len` bytes. It finds one if there is any of twice that.
    pub fn find(&self, len: u64) -> Option<SpanId> {
        let bin = len.ilog2();
        let similar = self.bins[bin as usize];
        if similar != NONE && self.spans[similar].len >= len {
            return Some(similar);
        }
        self.bins.get((self.filled & (!1 << bin)).trailing_zeros() as usize).copied()
    }

    /// Makes the gap `id` a block of its first `len` bytes, and the rest a new gap.
    pub fn cut(&mut self, id: SpanId, len: u64) {
        self.unlist(id);
        let gap = self.spans[id];
        if gap.len > len {
            let rest =
                self.add(Span { start: gap.start + len, len: gap.len - len, left: id, ..gap });
            self.spans[gap.right].left = rest;
            (self.spans[id].len, self.spans[id].right) = (len, rest);
            self.list(rest);
        }
    }

    /// Frees a block, and returns the whole gap that it is now part of.
    pub fn free(&mut self, mut id: SpanId) -> Range<u64> {
        let Span { left, right, .. } = self.spans[id];
        if self.spans[right].is_gap {
            self.unlist(right);
            self.absorb_right(id);
        }
        if self.spans[left].is_gap {
            self.unlist(left);
            self.absorb_right(left);
            id = left;
        }
        self.list(id);
        self.range(id)
    }

    fn add(&mut self, span: Span) -> SpanId {
        if self.vacant == NONE {
            self.spans.push(span);
            return self.spans.len() - 1;
        }
        let id = self.vacant;
        self.vacant = std::mem::replace(&mut self.spans[id], span).next;
        id
    }

    fn absorb_right(&mut self, id: SpanId) {
        let absorbed = self.spans[id].right;
        let Span { len, right, .. } = self.spans[absorbed];
        self.spans[id].len += len;
        self.spans[id].right = right;
        self.spans[right].left = id;
        self.spans[absorbed].next = std::mem::replace(&mut self.vacant, absorbed);
    }

    fn list(&mut self, id: SpanId) {
        let span = &mut self.spans[id];
        let bin = span.len.ilog2() as usize;
        let next = std::mem::replace(&mut self.bins[bin], id);
        (span.is_gap, span.previous, span.next) = (true, NONE, next);
        self.spans[next].previous = id;
        self.filled |= 1 << bin;
    }

    fn unlist(&mut self, id: SpanId) {
        let Span { len, previous, next, .. } = self.spans[id];
        let bin = len.ilog2() as usize;
        self.spans[id].is_gap = false;
        self.spans[next].previous = previous;
        self.spans[previous].next = next;
        if previous == NONE {
            self.bins[bin] = next;
            self.filled &= !(u64::from(next == NONE) << bin);
        }
    }
}
