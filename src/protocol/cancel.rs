//! Ending an operation early: cancelling one that nothing has seen, or withdrawing any other.

use std::task::Waker;

use super::Protocol;
use super::completion::Event;
use super::frame::{Header, Withdrawal};
use super::operation::{Held, Kind, Listener, OpId, State};
use crate::envelope::Pattern;
use crate::transport::Wire;
use crate::{Error, Rank};

/// The memory of an operation whose caller has gone.
pub(crate) enum Orphaned {
    /// A vector that nobody else can see, so that a transfer may keep it.
    Vector(Box<dyn std::any::Any + Send>),
    Other(#[expect(dead_code, reason = "it is only kept alive")] Box<dyn Send>),
    /// Stands for a value whose drop runs the program's code. It comes back in an [`Event::Release`].
    Owner(Box<Waker>),
}

impl Protocol {
    /// Cancels an operation as if it had never been started, if that is still possible.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let Some(op) = self.ops.get(id) else { return false };
        match (op.state, op.peer()) {
            (State::Posted, _) => {}
            (State::Queued, Some(to)) => {
                let queue = &mut self.peers[to.index()].queue;
                let position = queue.partition_point(|it| it.number < op.number);
                match &mut queue[position] {
                    queued if queued.sent == 0 => queued.op = OpId::NONE,
                    _ => return false,
                }
            }
            // A claimed message is in another context, and past cancelling.
            (State::Unacknowledged, Some(to)) if to == self.me => {
                let slot = self.ops.extra_mut(id).slot;
                let message = self.unexpected.get(slot).filter(|it| it.send == id);
                if message
                    .is_none_or(|it| it.envelope.source != to || it.envelope.context.is_claimed())
                {
                    return false;
                }
                self.discard(slot);
            }
            _ => return false,
        }
        self.fail(id, Error::Cancelled);
        true
    }

    /// Cancels every unmatched receive that asks for nothing outside `pattern`, and counts them.
    pub fn cancel_receives(&mut self, pattern: &Pattern) -> usize {
        let mut ids = self.posted.covered_by(&self.ops.all, pattern);
        ids.retain(|&id| !matches!(self.ops[id].kind, Kind::Peek | Kind::Claim) && self.cancel(id));
        ids.len()
    }

    /// Ends an operation that nobody will collect. A receive is [put back](Self::put_back) if it
    /// can be, and anything else runs its course.
    pub fn detach(&mut self, wire: &mut impl Wire, id: OpId, memory: Orphaned) {
        let Some(op) = self.ops.get(id) else { return self.release_owner(Some(memory)) };
        let may_keep = op.state == State::Filling;
        let extra = self.ops.extra_mut(id);
        match memory {
            Orphaned::Vector(vector) if may_keep && matches!(extra.held, Held::Nothing) => {
                extra.held = Held::Vector(vector)
            }
            memory => extra.kept = Some(memory),
        }
        if !self.put_back(wire, id) {
            self.listen(id, Listener::Detached);
        }
    }

    /// Drops memory that no operation uses any more, or has the engine do so if it is an owner.
    pub(super) fn release_owner(&mut self, memory: Option<Orphaned>) {
        if let Some(Orphaned::Owner(owner)) = memory {
            self.completions.push_front(Event::Release(owner));
        }
    }

    /// Whether both sides are committed to `id`, so that it finishes if both keep polling.
    pub fn is_matched(&self, id: OpId) -> bool {
        use State::{Announced, Posted, Queued, Unacknowledged};
        self.ops
            .get(id)
            .is_some_and(|op| !matches!(op.state, Posted | Queued | Unacknowledged | Announced))
    }

    /// Finishes `id` now, whatever its peer does. The other side, then or later, gets an error,
    /// unless it has the whole payload by then.
    pub fn withdraw(&mut self, wire: &mut impl Wire, id: OpId) {
        let Some(op) = self.ops.get(id).filter(|op| op.state != State::Done) else { return };
        let extra = self.ops.extra(id);
        let (partner, head) = extra.map_or((OpId::NONE, 0), |it| (it.partner, it.missing.start));
        // A send that has had no CTS needs no word, unless the receiver holds some of its payload:
        // the send queue, or the CTS, finds it gone.
        let word = match op.state {
            State::Filling if op.kind != Kind::Peek => return self.withdraw(wire, partner),
            State::Unacknowledged => Some(Header::Retract { label: op.label(), send: id }),
            State::Announced if head > 0 => Some(Header::Retract { label: op.label(), send: id }),
            _ if partner == OpId::NONE || matches!(op.listener, Listener::Head(_)) => None,
            State::Serving | State::Served | State::Fetching | State::ZeroCopy => {
                let why = if self.is_closing() { Withdrawal::Closing } else { Withdrawal::Midway };
                Some(Header::Abandon { id: partner, why })
            }
            _ => None,
        };
        if let Some((peer, header)) = op.peer().zip(word) {
            self.answer(peer, header);
        }
        self.cancel_zero_copy(wire, id, true);
        self.fail(id, Error::Cancelled);
    }

    pub(super) fn on_abandoned(
        &mut self,
        wire: &mut impl Wire,
        rank: Rank,
        id: OpId,
        why: Withdrawal,
    ) {
        use State::{Announced, Fetching, Served, Serving, Unacknowledged, ZeroCopy};
        let state = self.ops.state_with(id, rank);
        if matches!(
            state,
            Some(Unacknowledged | Announced | Serving | Served | Fetching | ZeroCopy)
        ) {
            self.cancel_zero_copy(wire, id, why != Withdrawal::Early);
            let error = match why {
                Withdrawal::Closing => Error::PeerClosed { rank, host: wire.host(rank) },
                _ => Error::Withdrawn { rank },
            };
            self.fail(id, error);
        }
    }
}
