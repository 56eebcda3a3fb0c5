//! Inclusive and exclusive scans. A rank only ever hears from lower ones.

use super::plan::{Plan, doublings};
use crate::engine::schedule::{Span, Step};

/// Up to this many ranks, a chain is no slower than doubling, and sends fewer messages.
const SHORT_CHAIN: usize = 8;
/// A longer chain pays once the vector has this many bytes for each rank.
const CHAIN_SHARE: usize = 16 << 10;
const SEGMENT: usize = 256 << 10;

impl Plan<'_> {
    pub fn scan(&mut self, input: Span, output: Span, is_inclusive: bool) {
        let (me, size) = (self.me, self.size());
        if size <= SHORT_CHAIN || input.len >= size * CHAIN_SHARE {
            return self.scan_along_chain(input, output, is_inclusive);
        }
        // An exclusive scan is the inclusive one of the inputs, each moved up by a rank.
        let (mut own, first) = if is_inclusive { (input, 0) } else { (output, 1) };
        if !is_inclusive {
            (me + 1 < size).then(|| self.send(me + 1, input));
            let Some(before) = me.checked_sub(1) else { return };
            self.recv(before, output);
            self.wait();
        }
        let spare = self.scratch(input.len);
        for distance in doublings(size - first) {
            (me + distance < size).then(|| self.send(me + distance, own));
            if me >= first + distance {
                let into = if own == output { spare } else { output };
                self.reduce(me - distance, own, into);
                own = into;
            }
        }
        self.copy(own, output);
    }

    /// Each rank passes on one segment while it receives the next.
    fn scan_along_chain(&mut self, input: Span, output: Span, is_inclusive: bool) {
        let (before, next) =
            (self.me.checked_sub(1), Some(self.me + 1).filter(|&it| it < self.size()));
        let mut spare = None;
        for segment in self.segments(input.len, if self.size() > 2 { SEGMENT } else { usize::MAX })
        {
            let (own, output) = (input.part(segment.clone()), output.part(segment));
            let mut total = own;
            match before {
                None => self.wait(),
                Some(before) if is_inclusive => {
                    self.reduce(before, own, output);
                    total = output;
                }
                Some(before) => {
                    self.recv(before, output);
                    self.wait();
                    if next.is_some() {
                        total = spare.get_or_insert_with(|| self.scratch(own.len)).part(0..own.len);
                        self.push(Step::Combine { left: output, right: own, into: total });
                    }
                }
            }
            next.inspect(|&next| self.send(next, total));
            if is_inclusive {
                self.copy(total, output);
            }
        }
    }
}
