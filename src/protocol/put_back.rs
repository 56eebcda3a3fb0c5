//! Giving up on a receive: *one whose outcome the program never took has taken no message.*
//!
//! Its message returns to its place in the order of arrival. There it goes to the receive that
//! would have had it: the first posted of those that match it, and that have no message or a later
//! one. Such a later message is put back in turn. A receive that has been collected is final.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::Protocol;
use super::message::{Body, Message};
use super::operation::{Held, Kind, Listener, OpId, Operation, State, Target};
use super::table::Operations;
use crate::Error;
use crate::buffer::Region;
use crate::envelope::{Envelope, Key, Shape};
use crate::group::Selector;
use crate::transport::Wire;

#[derive(Default)]
pub(super) struct Rematch {
    /// The messages that have been put back and not yet offered again, by arrival and slot.
    returned: BinaryHeap<Reverse<(u64, u32)>>,
    /// The receives that an earlier message would displace, and some that are past that.
    matched: BTreeSet<Match>,
    /// The shapes of their patterns.
    shapes: Vec<Shape>,
    /// A receive that has just been posted, and the slot of the message that it has yet to meet.
    deferred: Option<(OpId, u32)>,
}

/// A receive's pattern, the arrival of its message, and its own number and name.
type Match = (Key, u64, u64, OpId);

impl Rematch {
    pub fn trim(&mut self, ops: &Operations) {
        if self.matched.len() > 2 * ops.all.len() {
            self.matched.retain(|it| is_current(ops, it));
        }
        if self.matched.is_empty() {
            self.shapes.clear();
        }
    }

    fn catch_up(&mut self, ops: &mut Operations) {
        self.trim(ops);
        for id in ops.take_matched().into_iter().filter(|&id| can_change(ops, id)) {
            let op = &ops[id];
            self.matched.insert((op.pattern.key(), op.arrival, op.number, id));
            if !self.shapes.contains(&op.pattern.shape()) {
                self.shapes.push(op.pattern.shape());
            }
        }
    }

    /// For each shape, the first receive that matches `envelope` and has a later message. Those
    /// with one pattern have their messages in the order in which they were posted.
    fn rivals(&mut self, ops: &Operations, envelope: &Envelope, arrival: u64) -> Vec<OpId> {
        let first_of = |shape: &Shape| loop {
            let key = shape.around(envelope).key();
            let later = (key, arrival + 1, 0, OpId(0))..;
            let first = *self.matched.range(later).next().filter(|it| it.0 == key)?;
            if is_current(ops, &first) {
                return Some(first.3);
            }
            self.matched.remove(&first);
        };
        self.shapes.iter().filter_map(first_of).collect()
    }
}

impl Protocol {
    /// Ends the receive, probe or claim `id` so that it takes no message, and frees its buffer. Returns
    /// false, and does nothing, for any other operation, and for a receive that cannot give back
    /// what it has taken: it is truncated, or its bytes have been consumed.
    ///
    /// [`rematch`](Self::rematch) must follow before anything else is posted, polled or collected.
    pub fn put_back(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let is_possible = self.ops.get(id).is_some_and(|op| can_give_up(&self.ops, op));
        if is_possible {
            self.take_message_from(wire, id);
            self.ops[id].listener = Listener::Detached;
            self.fail(id, Error::Cancelled);
        }
        is_possible
    }

    /// Posts a receive that writes nothing to its buffer before the [`rematch`](Self::rematch) which
    /// must follow. Also gives whether that has anything to do.
    pub fn post_deferred(&mut self, selector: &Selector<'_>, target: Target) -> (OpId, bool) {
        let has_bytes = |body: &_| !matches!(body, Body::Announced(_, it) if it.bytes().is_empty());
        let is_revoked = self.obstacles > 0 && self.revoked.contains_key(&selector.pattern.context);
        let found = self.unexpected.find(&selector.pattern).filter(|_| !is_revoked);
        let Some(slot) = found.filter(|&slot| has_bytes(&self.unexpected[slot].body)) else {
            return (self.post_recv(selector, target), false);
        };
        let id = self.post(selector, target);
        self.rematch.deferred = Some((id, slot));
        (id, true)
    }

    /// Offers the messages that have been put back to the receives that are left, oldest first.
    pub fn rematch(&mut self, wire: &mut impl Wire) {
        if let Some((id, slot)) = self.rematch.deferred.take().filter(|it| !self.is_finished(it.0))
        {
            if self.rematch.returned.is_empty() {
                self.meet(id, slot);
            } else {
                self.rematch.returned.push(Reverse((self.unexpected[slot].arrival, slot)));
            }
        }
        while let Some(Reverse((arrival, slot))) = self.rematch.returned.pop() {
            // A probe leaves it queued, and a subscription moves it to a queue of its own.
            while let Some(message) = self.unexpected.get(slot).filter(|it| it.arrival == arrival) {
                let envelope = message.envelope;
                self.rematch.catch_up(&mut self.ops);
                let rivals = self.rematch.rivals(&self.ops, &envelope, arrival);
                let posted = self.posted.find(&self.ops.all, &envelope);
                let all = rivals.into_iter().chain(posted.map(|it| self.ops.all[it as usize].id));
                let Some(first) = all.min_by_key(|&id| self.ops[id].number) else { break };
                self.take_message_from(wire, first);
                self.meet(first, slot);
            }
        }
    }

    /// Undoes the match of `id`, if it has had one, and queues the message that it has taken.
    fn take_message_from(&mut self, wire: &mut impl Wire, id: OpId) {
        let op = &self.ops[id];
        if op.state == State::Posted || op.kind == Kind::Subscribe {
            return;
        }
        let (envelope, has_message) = (op.envelope(), has_message(&self.ops, op));
        let Operation { state, region, arrival, message: crate::Status { len, .. }, .. } = *op;
        let extra = self.ops.extra_mut(id);
        let (held, error, transfer) =
            (std::mem::take(&mut extra.held), extra.error.take(), extra.partner);
        extra.is_lost = false;
        let is_revoked = extra.is_revoked;
        if matches!(held, Held::Vector(_)) {
            self.ops[id].region = Region::EMPTY.with_item(region.item());
        }
        self.ops[id].state = State::Starting;

        let body = match (held, error) {
            (Held::Claim(claimed), _) => {
                let Some(slot) = self.unexpected.find(&claimed.into()) else { return };
                self.unexpected.move_back(slot, envelope.context);
                return self.offer_again(slot, is_revoked);
            }
            _ if !has_message => return,
            (_, Some(error)) => Body::Lost(error.into()),
            (Held::Block(block), _) => Body::Lent(block),
            (held, _) if state == State::Filling => self.leave_receive(wire, transfer, held),
            (held, _) => {
                let payload = self.payload_of(held, region, len);
                payload.map_or_else(|error| Body::Lost(error.into()), Body::Copied)
            }
        };
        if matches!(body, Body::Copied(_) | Body::Arriving(_)) {
            self.overdraw(envelope.source, len);
        }
        let slot = self.unexpected.put_back(Message::new(envelope, len, arrival, OpId::NONE, body));
        if let Body::Arriving(transfer) = self.unexpected[slot].body {
            self.ops[transfer].listener = Listener::Message(slot);
        }
        self.offer_again(slot, is_revoked);
    }

    fn offer_again(&mut self, slot: u32, is_revoked: bool) {
        if is_revoked {
            self.discard(slot);
        } else {
            self.rematch.returned.push(Reverse((self.unexpected[slot].arrival, slot)));
        }
    }
}

/// Whether `op` is a receive that has taken a message out of the queue.
fn has_message(ops: &Operations, op: &Operation) -> bool {
    let is_refused = ops.extra(op.id).is_some_and(|it| it.error.is_some() && !it.is_lost);
    op.kind.takes_payload() && op.state != State::Posted && !is_refused
}

fn can_give_up(ops: &Operations, op: &Operation) -> bool {
    let is_spent = has_message(ops, op) && (op.is_truncated() || op.region.is_consumed());
    op.kind.is_receive() && !is_spent
}

/// Whether `id` has met a message, or learnt that none will come, and could take an earlier one.
/// A subscription that has ended can, until its handler has heard why.
fn can_change(ops: &Operations, id: OpId) -> bool {
    let is_cancelled =
        ops.extra(id).is_some_and(|it| it.is_revoked || matches!(it.error, Some(Error::Cancelled)));
    let has_met = |op: &&Operation| matches!(op.state, State::Filling | State::Done);
    let is_open = |op: &Operation| op.kind == Kind::Subscribe || can_give_up(ops, op);
    ops.get(id).filter(has_met).is_some_and(is_open) && !is_cancelled
}

fn is_current(ops: &Operations, &(_, arrival, _, id): &Match) -> bool {
    can_change(ops, id) && ops[id].arrival == arrival
}
