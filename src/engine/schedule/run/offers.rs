//! The program's own messages in a sparse exchange, which a run sends and takes beside its steps.
#![forbid(unsafe_code)]

use std::collections::HashSet;

use super::{Port, Run};
use crate::buffer::Region;
use crate::engine::schedule::tag::{self, Fault, OFFER};
use crate::envelope::Pattern;
use crate::protocol::{Held, Mode, OpId, Target};
use crate::{Error, Rank};

/// A rank takes what has come after this many sends, and lets them finish. Otherwise all ranks would
/// use up their credit, and most messages would need a rendezvous.
const BATCH: usize = 1024;

pub(crate) struct Offers<'a> {
    /// Those that have yet to be sent, the last first.
    outgoing: Vec<(Rank, Region, Mode)>,
    target: Target,
    /// Is given each message that has come, with its sender's rank in the job.
    deliver: Box<dyn FnMut(Rank, Held) + Send + 'a>,
}

impl<'a> Offers<'a> {
    pub fn new(
        outgoing: Vec<(Rank, Region)>,
        target: Target,
        deliver: Box<dyn FnMut(Rank, Held) + Send + 'a>,
    ) -> Self {
        let outgoing =
            outgoing.into_iter().rev().map(|(to, payload)| (to, payload, Mode::Standard));
        Self { outgoing: outgoing.collect(), target, deliver }
    }

    /// Messages match in order, so only the last to each rank has to say when it has.
    fn make_synchronous(&mut self) {
        let mut receivers = HashSet::new();
        let last = self.outgoing.iter_mut().filter(|(to, ..)| receivers.insert(*to));
        last.for_each(|(.., mode)| *mode = Mode::Synchronous);
    }
}

impl Run {
    /// Returns whether every offer has been started.
    #[inline(never)]
    pub(super) fn offer(&mut self, port: &mut impl Port, mode: Mode) -> bool {
        if self.listener == OpId::NONE {
            self.listen(port);
            self.offers
                .iter_mut()
                .filter(|_| mode == Mode::Synchronous)
                .for_each(|it| it.make_synchronous());
        }
        while self.finish_messages(port) {
            for _ in 0..BATCH {
                let next = self.offers.as_mut().and_then(|it| it.outgoing.pop());
                let Some((to, payload, mode)) = next else { return true };
                self.send(port, to, (self.tag | OFFER, &payload), mode);
            }
            while self.take_offer(port) {}
        }
        false
    }

    fn listen(&mut self, port: &mut impl Port) {
        let tags = tag::with_prefix(self.tag | OFFER);
        // After a fault, the items of an offer may be of any size.
        let target = self.offers.as_ref().filter(|_| !self.has_failed()).map(|it| it.target);
        let pattern = Pattern { context: self.context, tags, source: None };
        self.listener = port.recv_offer(pattern, target.unwrap_or(Target::buffer(Region::EMPTY)));
    }

    /// Returns whether the receive for offers had anything to report. If that has ended it, it is
    /// posted again.
    pub(super) fn take_offer(&mut self, port: &mut impl Port) -> bool {
        let completion = (self.listener != OpId::NONE).then(|| port.collect(self.listener));
        let Some(completion) = completion.flatten() else { return false };
        match completion.outcome {
            // The messages that follow tell everyone of a member's failure.
            _ if completion.pending => return true,
            Ok((held, status)) => {
                self.check(port, status, status.len);
                if let Some(offers) = &mut self.offers {
                    (offers.deliver)(status.source, held);
                }
            }
            Err(Error::ItemSize { .. }) => self.refuse(port, Fault::Mismatch),
            Err(error) => self.lose(port, error),
        }
        self.listen(port);
        true
    }

    /// By now every offer has been announced, but its payload may still be on its way.
    #[inline(never)]
    pub(super) fn stop_listening(&mut self, port: &mut impl Port) -> bool {
        while self.take_offer(port) {}
        if port.withdraw_unmatched(self.listener) {
            self.listener = OpId::NONE;
        }
        self.listener == OpId::NONE
    }
}
