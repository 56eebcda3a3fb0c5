//! Sends whose payload the adapter has from before their RTS, so that it can move at the match.
//!
//! The receiver answers the RTS as it would any other, and its transport takes the payload or drops
//! it. The sender holds that answer until its own transport says which, since only then is the
//! buffer free. If the payload was dropped, the answer takes its usual course.

use super::Protocol;
use super::frame::{Delivery, Header};
use super::operation::OpId;
use crate::Rank;
use crate::transport::{Placement, Transport};

impl Header {
    /// The send whose RTS this answers for good. After a peek, the message is still on offer.
    pub(super) fn answered_send(&self) -> Option<OpId> {
        match *self {
            Self::Cts { delivery: Delivery::Peek, .. } => None,
            Self::Cts { send, .. } | Self::Ack { send } | Self::Abandon { id: send, .. } => {
                Some(send)
            }
            _ => None,
        }
    }

    /// The send whose payload a receiver that answers in this way will not have placed.
    pub(super) fn declined_send(&self) -> Option<OpId> {
        self.answered_send()
            .filter(|_| !matches!(self, Self::Cts { delivery: Delivery::Place, .. }))
    }
}

impl Protocol {
    /// Offers the transport the payload of a send that is about to be announced.
    pub(super) fn send_ahead(&mut self, wire: &mut impl Transport, to: Rank, send: OpId) {
        if !self.is_ahead(send) && Placement::send_ahead(wire, to, send.0, &self.ops[send].region) {
            self.ahead.insert(send, None);
        }
    }

    /// Whether the transport has the payload of `id` in this way.
    pub(super) fn is_ahead(&self, id: OpId) -> bool {
        self.ahead.contains_key(&id)
    }

    /// Whether a receive has matched `id`, and that answer is held.
    pub(super) fn has_held_answer(&self, id: OpId) -> bool {
        self.ahead.get(&id).is_some_and(Option::is_some)
    }

    /// Holds `header`, if it answers a send that is ahead. A later answer outdates an earlier one.
    #[inline]
    pub(super) fn hold_answer(&mut self, from: Rank, header: &Header) -> bool {
        !self.ahead.is_empty()
            && header
                .answered_send()
                .filter(|&send| self.ops.state_with(send, from).is_some())
                .and_then(|send| self.ahead.get_mut(&send))
                .map(|held| *held = Some(*header))
                .is_some()
    }

    /// The transport has given the payload of `send` back, and may have `delivered` it.
    pub(super) fn on_returned(&mut self, send: OpId, delivered: bool) {
        let held = self.ahead.remove(&send);
        match (held, self.ops.get(send).and_then(|op| op.peer())) {
            (Some(_), _) if delivered => self.finish(send),
            (Some(Some(answer)), Some(from)) => {
                if let Err(violation) = self.on_header(from, answer, &[], None) {
                    self.on_violation(from, violation);
                }
            }
            _ => {}
        }
    }

    /// Takes the payload of `send` back, if it is ahead. The answer that was held may finish it.
    pub(super) fn recall_ahead(&mut self, wire: &mut impl Transport, send: OpId) {
        if self.is_ahead(send) {
            wire.recall(send.0);
            self.on_returned(send, false);
        }
    }
}
