//! The express paths: a message that goes straight into or out of a local ring, with no operation
//! behind it. Each gives up, having changed nothing, unless the ordinary path would do the same.

use super::Engine;
use crate::buffer::Region;
use crate::envelope::Context;
use crate::protocol::{Held, Label, ONE_LINE, Protocol, Selector};
use crate::transport::shm::{Expectation, Then};
use crate::{Rank, Status, Tag};

/// How many receives may go straight to one ring before everything else gets a turn.
const EXPRESS_RUN: u32 = 64;
/// How often such a receive looks at its ring before it becomes an ordinary one: a microsecond or two.
const EXPRESS_SPINS: u32 = 2048;

impl Engine {
    /// Sends a short message with no operation behind it, if it can complete here and now.
    #[inline(always)]
    pub fn send_express(&mut self, to: Rank, label: Label, payload: &Region) -> bool {
        // Only the one-line case is worth its size at every call site.
        if label.len <= ONE_LINE {
            return self.send_local(to, label, payload);
        }
        self.send_express_long(to, label.context, label.tag, *payload)
    }

    #[inline(never)]
    fn send_express_long(&mut self, to: Rank, context: Context, tag: Tag, payload: Region) -> bool {
        self.send_local(to, Label { context, tag, len: payload.len() }, &payload)
    }

    /// Ruling the fabric out first keeps the arguments in registers.
    #[inline(always)]
    fn send_local(&mut self, to: Rank, label: Label, payload: &Region) -> bool {
        self.wire.shm.reaches(to) && self.protocol.send_express(&mut self.wire, to, label, payload)
    }

    /// Receives straight from a local peer's ring, if nothing else is going on and the next frame
    /// is the message, whole. It waits a moment for that frame.
    #[inline(always)]
    pub fn receive_express(&mut self, selector: &Selector<'_>, buffer: &Region) -> Option<Status> {
        self.count_express(1);
        self.take_from_ring(selector, buffer, true, Then::Answer)
    }

    /// Receives a message that came before its receive, if that takes only a copy.
    #[inline(always)]
    pub fn receive_waiting(&mut self, selector: &Selector<'_>, buffer: &Region) -> Option<Status> {
        self.protocol.receive_waiting(selector, buffer).inspect(|_| _ = self.flush())
    }

    /// As [`receive_express`](Self::receive_express), for a loan of items of this size.
    #[inline(always)]
    pub fn view_express(&mut self, selector: &Selector<'_>, item: usize) -> Option<(Held, Status)> {
        self.count_express(1);
        self.take_frame(
            selector,
            self.expect(true, Then::Answer, 0),
            #[inline(always)]
            |protocol, from, frame| protocol.view_express(from, frame, selector, item),
        )
    }

    /// As [`receive_express`](Self::receive_express) for each in turn. Returns how many it could.
    #[inline]
    pub fn receive_run<'a>(
        &mut self,
        mut receives: impl ExactSizeIterator<Item = (Selector<'a>, &'a Region)>,
    ) -> usize {
        let mut done = 0;
        while let Some((selector, buffer)) = receives.next() {
            let then = if receives.len() == 0 { Then::Answer } else { Then::Run };
            if self.take_from_ring(&selector, buffer, true, then).is_none() {
                return done;
            }
            done += 1;
        }
        self.count_express(done as u32);
        done
    }

    /// Waits a moment if told to `spin`.
    #[inline(always)]
    pub fn take_from_ring(
        &mut self,
        selector: &Selector<'_>,
        buffer: &Region,
        spin: bool,
        then: Then,
    ) -> Option<Status> {
        let (tag, len) = if buffer.len() > ONE_LINE {
            self.take_long(*selector, *buffer, self.expect(spin, then, buffer.len()))?
        } else {
            self.take_whole(selector, buffer, self.expect(spin, then, 0))?
        };
        Some(Status { source: selector.shown, tag, len })
    }

    /// Only the one-line case is worth its size at every call site.
    #[inline(never)]
    fn take_long(
        &mut self,
        selector: Selector<'_>,
        buffer: Region,
        expected: Expectation,
    ) -> Option<(Tag, usize)> {
        self.take_whole(&selector, &buffer, expected)
    }

    #[inline(always)]
    fn take_whole(
        &mut self,
        selector: &Selector<'_>,
        buffer: &Region,
        expected: Expectation,
    ) -> Option<(Tag, usize)> {
        self.take_frame(
            selector,
            expected,
            #[inline(always)]
            |protocol, from, frame| protocol.receive_express(from, frame, selector, buffer),
        )
    }

    #[inline(always)]
    fn expect(&self, spin: bool, then: Then, overflow: usize) -> Expectation {
        let spins = if spin && !self.competition.contended { EXPRESS_SPINS } else { 1 };
        Expectation { spins, then, overflow }
    }

    #[inline(always)]
    fn take_frame<R>(
        &mut self,
        selector: &Selector<'_>,
        expected: Expectation,
        take: impl FnOnce(&mut Protocol, Rank, &[u8]) -> Option<R>,
    ) -> Option<R> {
        let from = selector.pattern.source?;
        if !self.protocol.is_idle_for(from) {
            return None;
        }
        let protocol = &mut self.protocol;
        let taken = self.wire.shm.take_next(
            from,
            expected,
            #[inline(always)]
            |frame| take(protocol, from, frame),
        )?;
        self.flush();
        Some(taken)
    }

    #[inline(always)]
    fn count_express(&mut self, receives: u32) {
        match self.express_left.checked_sub(receives) {
            Some(left) => self.express_left = left,
            None => self.end_express_run(),
        }
    }

    #[cold]
    fn end_express_run(&mut self) {
        self.express_left = EXPRESS_RUN;
        self.progress();
    }
}
