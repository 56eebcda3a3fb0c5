//! Ending an operation early: cancelling one that nothing has seen, or withdrawing any other.

use super::Protocol;
use super::frame::Header;
use super::operation::{OpId, State, Target};
use super::unexpected::Body;
use crate::Error;
use crate::envelope::Pattern;
use crate::transport::Transport;

impl Protocol {
    /// Cancels an operation as if it had never been started, if that is still possible.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let Some(op) = self.ops.get(id) else { return false };
        match (op.state, op.peer) {
            (State::Posted(slot), _) => drop(self.posted.remove(slot)),
            (State::Queued, Some(to)) => {
                let lane = &mut self.peers[to.index()].lane;
                let Some(nth) = lane.iter().rposition(|queued| queued.op == id && queued.sent == 0)
                else {
                    return false;
                };
                lane.remove(nth);
            }
            (State::Announced, Some(to)) if to == self.me => {
                // A claimed message is in another context, and past cancelling.
                let context = op.context;
                let Some(slot) = self.unexpected.find(None, |message| {
                    let ours = matches!(message.body, Body::Announced { send, .. } if send == id);
                    ours && message.envelope.source == to && message.envelope.context == context
                }) else {
                    return false;
                };
                self.unexpected.remove(slot);
            }
            _ => return false,
        }
        self.ops.fail(id, Error::Cancelled);
        true
    }

    /// Cancels every unmatched receive that asks for nothing outside `pattern`, and counts them.
    pub fn cancel_receives(&mut self, pattern: &Pattern) -> usize {
        let covered = self.posted.iter().filter(|(_, posted)| pattern.covers(&posted.pattern));
        let ids: Vec<_> = covered.map(|(_, posted)| posted.op).collect();
        ids.into_iter().filter(|&id| self.cancel(id)).count()
    }

    /// Cancels `id` if it is an unmatched receive. A send goes on.
    pub fn cancel_receive(&mut self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|op| !op.sending) && self.cancel(id)
    }

    /// Whether both sides are committed to `id`, so that it finishes if both keep polling.
    pub fn is_matched(&self, id: OpId) -> bool {
        let waiting = |state| matches!(state, State::Posted(_) | State::Queued | State::Announced);
        self.ops.get(id).is_some_and(|op| !waiting(op.state))
    }

    /// Finishes `id` now, whatever its peer does. The other side, then or later, gets an error.
    pub fn withdraw(&mut self, wire: &mut impl Transport, id: OpId) {
        if self.is_finished(id) || self.cancel_receive(id) {
            return;
        }
        if self.ops[id].state == State::Placed {
            wire.recall(id.0);
        }
        self.tell_peer_of_withdrawal(id);
        self.ops.fail(id, Error::Cancelled);
    }

    /// Withdraws everything, and keeps only the answers that peers may be waiting for.
    pub fn withdraw_all(&mut self, wire: &mut impl Transport) {
        for id in self.ops.unfinished().map(|(id, _)| id).collect::<Vec<_>>() {
            self.withdraw(wire, id);
        }
        self.drop_needless_output();
    }

    /// A closing rank owes only the pulls that complete a peer's send. All else the peer learns
    /// from the close itself.
    pub fn drop_needless_output(&mut self) {
        for rank in &self.listed {
            let peer = &mut self.peers[rank.index()];
            peer.lane.clear();
            peer.streams.clear();
            peer.in_flight.clear();
            peer.control.retain(|header| matches!(header, Header::Pull { len: 0, .. }));
        }
    }

    /// A send that has not been pulled needs no word: the lane, or the pull, finds it gone.
    pub(super) fn tell_peer_of_withdrawal(&mut self, id: OpId) {
        let op = &self.ops[id];
        let header = match (op.state, op.sending) {
            (State::Serving | State::Placed, true) => Header::Refuse { receive: op.remote },
            (State::Pulling | State::Placed, false) if !matches!(op.target, Target::Peek) => {
                Header::Abandon { send: op.remote }
            }
            _ => return,
        };
        if let Some(peer) = op.peer {
            self.answer(peer, header);
        }
    }
}
