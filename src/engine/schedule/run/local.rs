//! The steps of a run that send and receive nothing.

use super::{Operands, Run, Span, Step};

impl Run {
    /// Gives the operands that the run has stopped for, if its operation runs outside the engine.
    pub(in crate::engine::schedule) fn take_postponed(&mut self) -> Option<Operands> {
        self.reducer.get().postponed.take()
    }

    #[inline(always)]
    pub(super) fn has_postponed(&mut self) -> bool {
        self.reducer.get().postponed.is_some()
    }

    #[inline(never)]
    pub(super) fn compute(&mut self, step: Step) {
        match step {
            _ if self.has_failed() => {}
            Step::Copy { from, into } => self.copy(from, into),
            Step::CopyStrided { mut from, mut into, count, strides } => {
                for _ in 0..count {
                    self.copy(from, into);
                    from.at = from.at.wrapping_add_signed(strides[0]);
                    into.at = into.at.wrapping_add_signed(strides[1]);
                }
            }
            Step::Combine { left, right, into } => {
                let [left, right] = [left, right].map(|it| self.read(Span { len: into.len, ..it }));
                let (left, right, len) = (left.start(), right.start(), into.len);
                let operands = Operands { left, right, into: self.write(into).start(), len };
                // SAFETY: the spans are within their spaces, and no message of the round uses `into`.
                unsafe { self.reducer.get().combine(operands) }
                self.note_panic();
            }
            Step::Divide(span, count) => {
                // SAFETY: the operation lasts until the run ends.
                let operation = self.reducer.get().operation.map(|it| unsafe { it.as_ref() });
                // No message of the round uses the span.
                self.write(span)
                    .fill(0, span.len, |sums| operation.map(|it| it.divide(sums, count)));
            }
            _ => unreachable!("the other steps are messages"),
        }
    }

    pub(super) fn copy(&self, from: Span, into: Span) {
        let (from, to) = (self.read(Span { len: into.len, ..from }), self.write(into));
        // SAFETY: both are within their spaces, and no message of the round uses `into`.
        unsafe { std::ptr::copy(from.start(), to.start(), into.len) }
    }
}
