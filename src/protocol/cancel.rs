//! Ending an operation early: cancelling one that nothing has seen, or withdrawing any other.

use super::Protocol;
use super::frame::{Header, Withdrawal};
use super::operation::{Kind, OpId, State};
use crate::Error;
use crate::envelope::Pattern;
use crate::transport::Wire;

impl Protocol {
    /// Cancels an operation as if it had never been started, if that is still possible.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let Some(op) = self.ops.get(id) else { return false };
        match (op.state, op.peer()) {
            (State::Posted, _) => {}
            (State::Queued(position), Some(to)) => {
                let peer = &mut self.peers[to.index()];
                match &mut peer.queue[position.wrapping_sub(peer.dequeued) as usize] {
                    queued if queued.sent == 0 => queued.op = OpId::NONE,
                    _ => return false,
                }
            }
            // A claimed message is in another context, and past cancelling.
            (State::Looped(slot), _) if !self.unexpected[slot].envelope.context.is_claimed() => {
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

    /// Cancels `id` if it is an unmatched receive. A send goes on.
    pub fn cancel_receive(&mut self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|op| op.state == State::Posted) && self.cancel(id)
    }

    /// Whether both sides are committed to `id`, so that it finishes if both keep polling.
    pub fn is_matched(&self, id: OpId) -> bool {
        use State::{Announced, Looped, Posted, Queued, Unacknowledged};
        let waiting =
            |state| matches!(state, Posted | Queued(_) | Unacknowledged | Looped(_) | Announced);
        self.ops.get(id).is_some_and(|op| !waiting(op.state))
    }

    /// Finishes `id` now, whatever its peer does. The other side, then or later, gets an error,
    /// unless it has the whole payload by then.
    pub fn withdraw(&mut self, wire: &mut impl Wire, id: OpId) {
        if !self.is_finished(id) {
            self.tell_peer_of_withdrawal(id);
            self.take_back(wire, id, true);
            self.fail(id, Error::Cancelled);
        }
    }

    /// A send that has had no CTS needs no word, unless the receiver holds some of its payload: the
    /// send queue, or the CTS, finds it gone.
    fn tell_peer_of_withdrawal(&mut self, id: OpId) {
        let (op, extra) = (&self.ops[id], self.ops.extra(id));
        let (remote, head) = extra.map_or((OpId::NONE, 0), |it| (it.remote, it.missing.start));
        let header = match op.state {
            State::Unacknowledged => Header::Retract { label: op.label(), send: id },
            State::Announced if head > 0 => Header::Retract { label: op.label(), send: id },
            State::Serving | State::Served | State::Fetching | State::Placed
                if op.kind != Kind::Peek =>
            {
                let why = if self.is_closing() { Withdrawal::Closing } else { Withdrawal::Midway };
                Header::Abandon { id: remote, why }
            }
            _ => return,
        };
        if let Some(peer) = op.peer() {
            self.answer(peer, header);
        }
    }

    pub(super) fn on_abandoned(&mut self, wire: &mut impl Wire, id: OpId, why: Withdrawal) {
        use State::{Announced, Fetching, Filling, Placed, Served, Serving, Unacknowledged};
        let in_transfer = |state| {
            matches!(
                state,
                Unacknowledged | Announced | Serving | Served | Filling | Fetching | Placed
            )
        };
        if let Some(rank) =
            self.ops.get(id).filter(|op| in_transfer(op.state)).and_then(|op| op.peer())
            && !self.peek_at_copy(id)
        {
            self.take_back(wire, id, why != Withdrawal::Early);
            let error = match why {
                Withdrawal::Closing => Error::PeerClosed { rank, host: wire.host(rank) },
                _ => Error::Withdrawn { rank },
            };
            self.fail(id, error);
        }
    }
}
