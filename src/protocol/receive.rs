//! Where receives meet messages, whichever comes first.

use super::Protocol;
use super::frame::Header;
use super::inbound::Violation;
use super::message::{Body, Message};
use super::operation::{Held, Kind, Listener, OpId, State, Target};
use crate::buffer::Part;
use crate::envelope::{Context, Envelope, Pattern};
use crate::group::Selector;
use crate::{Error, Rank};

impl Protocol {
    /// Starts a receive, a probe or a claim.
    #[inline(always)]
    pub fn post_recv(&mut self, selector: &Selector<'_>, target: Target) -> OpId {
        let id = self.post(selector, target);
        self.seek(id, &selector.pattern);
        id
    }

    /// Adds a receive to the matcher's queue. It must [`seek`](Self::seek) next.
    #[inline(always)]
    pub fn post(&mut self, selector: &Selector<'_>, target: Target) -> OpId {
        let links = self.posted.links_of_last();
        let op = self.ops.start_receive(selector, target);
        let id = op.id;
        op.links = links;
        self.posted.append(&mut self.ops.all, id, links);
        if let Some(group) = selector.group {
            self.ops.extra_mut(id).group = Some(group.clone());
        }
        id
    }

    /// Whether a new receive may have something to [`seek`](Self::seek), or there is output.
    #[inline(always)]
    pub fn is_eventful(&self, pattern: &Pattern) -> bool {
        self.unexpected.len() | self.backlog.len() | self.deferred.len() | self.obstacles != 0
            || pattern.context.is_claimed()
    }

    /// Has a posted receive meet the oldest message that matches its `pattern`, if there is one.
    /// Returns whether it has taken it.
    #[inline(always)]
    pub fn seek(&mut self, id: OpId, pattern: &Pattern) -> bool {
        if let Some(slot) = self.unexpected.find(pattern) {
            return !(self.obstacles > 0 && self.refuse_if_revoked(id)) && self.meet(id, slot);
        } else if self.may_fail(pattern) {
            self.check_new_receive(id);
        }
        false
    }

    /// Posts a peek again, whose message has changed or gone while it waited.
    pub(super) fn repost(&mut self, id: OpId) {
        let (links, op) = (self.posted.links_of_last(), self.ops.restart(id));
        let pattern = op.pattern;
        (op.state, op.links) = (State::Posted, links);
        self.posted.append(&mut self.ops.all, id, links);
        self.seek(id, &pattern);
    }

    /// Whether a receive that was posted now would have something to say at once.
    #[inline(always)]
    pub fn has_answer_for(&mut self, Selector { pattern, group, .. }: &Selector<'_>) -> bool {
        self.unexpected.find(pattern).is_some()
            || self.may_fail(pattern) && self.has_error_for(pattern.context, pattern.source, *group)
    }

    /// Whether a receive that was posted now would find all of its message here, and have room for it.
    #[cfg(feature = "capi")]
    pub fn has_whole(&mut self, pattern: &Pattern, room: usize) -> bool {
        let found = self.unexpected.find(pattern);
        found.and_then(|slot| self.unexpected[slot].payload()).is_some_and(|it| it.len() <= room)
    }

    /// Whether a receive with this pattern may have an error to report from the start.
    #[inline(always)]
    fn may_fail(&self, pattern: &Pattern) -> bool {
        (self.obstacles > 0) | pattern.context.is_claimed()
    }

    /// Takes a message whose payload is all here. `send` is its operation, if that wants an `Ack`.
    /// Returns whether a caller was waiting for it, or no other receive is.
    #[inline(always)]
    pub(super) fn arrive_eager(
        &mut self,
        envelope: Envelope,
        send: OpId,
        payload: Part<'_>,
    ) -> Result<bool, Violation> {
        self.fill_receive(envelope, send, payload)
            .or_else(|found| self.arrive_unready(envelope, found, send, payload))
    }

    /// The first half of [`arrive_eager`](Self::arrive_eager). If no receive is ready for a plain
    /// copy, the error is the slot of the one that matches, if any.
    #[inline(always)]
    pub(super) fn fill_receive(
        &mut self,
        envelope: Envelope,
        send: OpId,
        payload: Part<'_>,
    ) -> Result<bool, Option<u32>> {
        let is_served = self.filler(envelope.source).fill(&envelope, payload)?;
        self.acknowledge(envelope.source, send);
        self.return_credit(envelope.source);
        Ok(is_served || self.posted.is_empty())
    }

    /// The second half, for a message that no receive matches, or whose receive needs more than a copy.
    #[inline(never)]
    pub(super) fn arrive_unready(
        &mut self,
        envelope: Envelope,
        found: Option<u32>,
        send: OpId,
        payload: Part<'_>,
    ) -> Result<bool, Violation> {
        let (source, len, served) = (envelope.source, payload.len(), self.counts.served);
        if let Some(id) = found.and_then(|slot| self.bind_on_arrival(slot, &envelope, len)) {
            self.ops[id].region.write_part(payload);
            self.finish_receive(id);
            self.acknowledge(source, send);
            self.owe(source, len);
            return Ok(self.counts.served != served || self.posted.is_empty());
        }
        self.hold(source, len)?;
        let body = self.spares.body_for(len).ok_or("more than there is memory for")?;
        let slot = self.enqueue(envelope, len, send, body);
        self.unexpected[slot].fill(payload);
        if found.is_some() || self.is_closing() {
            self.offer(slot);
        }
        // If something has finished since the last stop, the caller has work of its own to do.
        Ok(std::mem::replace(&mut self.finished_at_stop, self.counts.finished)
            != self.counts.finished)
    }

    /// Takes any other message. Returns its slot if it stays in the unexpected queue.
    pub(super) fn arrive(
        &mut self,
        it: Envelope,
        len: usize,
        send: OpId,
        body: Body,
    ) -> Option<u32> {
        let slot = self.enqueue(it, len, send, body);
        (!self.offer(slot)).then_some(slot)
    }

    /// How many messages have arrived.
    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, it: Envelope, len: usize, send: OpId, body: Body) -> u32 {
        self.arrivals += 1;
        self.unexpected.push(Message::new(it, len, self.arrivals, send, body))
    }

    /// Shows a new message to the receives that match it, oldest first. Returns whether one took it.
    pub(super) fn offer(&mut self, slot: u32) -> bool {
        let envelope = self.unexpected[slot].envelope;
        while let Some(receive) = self.posted.find(&self.ops.all, &envelope) {
            if self.meet(self.ops.all[receive as usize].id, slot) {
                return true;
            }
        }
        if self.is_closing() {
            self.decline(slot);
        }
        self.is_closing()
    }

    /// Lets an operation act on a queued message that it matches. Returns whether it took the
    /// message. If not, it matches nothing more, and the message is left for another.
    #[inline(never)]
    pub(super) fn meet(&mut self, id: OpId, slot: u32) -> bool {
        let (op, message) = (&self.ops[id], &self.unexpected[slot]);
        let is_copied = |payload| op.region.write_whole(Part::Bytes(payload));
        if !(op.kind.takes_payload() && message.payload().is_some_and(is_copied)) {
            return self.meet_unready(id, slot);
        }
        let Message { envelope, len, arrival, send, .. } = *message;
        self.record_match(id, &envelope, len, arrival);
        self.finish(id);
        self.discard(slot);
        self.acknowledge(envelope.source, send);
        true
    }

    /// The same, where that takes more than a copy.
    #[inline(never)]
    fn meet_unready(&mut self, id: OpId, slot: u32) -> bool {
        let Message { envelope, len, arrival, ref mut body, .. } = self.unexpected[slot];
        let op = &self.ops[id];
        let (kind, item, divides) = (op.kind, op.region.item(), op.region.divides(len));
        let in_place = kind == Kind::View && body.block().is_some_and(|block| block.try_map());
        if kind == Kind::Subscribe && divides {
            self.set_aside_for(id, slot);
            return true;
        }
        self.record_match(id, &envelope, len, arrival);
        match kind {
            Kind::Peek => self.peek(id, slot),
            Kind::Claim => {
                let context = self.private_context();
                self.unexpected.move_to(slot, context);
                self.ops.extra_mut(id).held = Held::Claim(Envelope { context, ..envelope });
                self.finish(id);
                return true;
            }
            _ if !divides => self.fail(id, Error::ItemSize { status: self.ops.status(id), item }),
            _ if in_place || self.make_room(id, len) => {
                self.deliver(id, slot, in_place);
                return true;
            }
            _ => self.fail(id, Error::no_memory_for(len)),
        }
        false
    }

    /// Matches the posted receive in `slot` with a message that is arriving, if it wants the bytes
    /// and has somewhere to put them.
    #[inline(always)]
    pub(super) fn bind_on_arrival(&mut self, slot: u32, it: &Envelope, len: usize) -> Option<OpId> {
        let op = &self.ops.all[slot as usize];
        let id = op.id;
        (op.kind.takes_payload() && op.region.divides(len) && self.make_room(id, len)).then(|| {
            self.arrivals += 1;
            self.record_match(id, it, len, self.arrivals);
            id
        })
    }

    /// Gives a receive a vector, if it needs one and may have one. Fails only for want of memory.
    #[inline(always)]
    fn make_room(&mut self, id: OpId, len: usize) -> bool {
        let op = &mut self.ops[id];
        let Some(allocate) = op.allocate.filter(|_| op.region.len() < len) else { return true };
        let Some((vector, region)) = allocate(len) else { return false };
        op.region = region.with_item(op.region.item());
        self.ops.extra_mut(id).held = Held::Vector(vector);
        true
    }

    #[inline(always)]
    pub(super) fn record_match(&mut self, id: OpId, it: &Envelope, len: usize, arrival: u64) {
        let (ops, slot) = (&mut self.ops.all[..], id.slot() as usize);
        if std::mem::replace(&mut ops[slot].state, State::Starting) == State::Posted {
            self.posted.remove(ops, id.slot());
        }
        self.ops.changes.record_match(&mut ops[slot], it, len, arrival);
    }

    /// Gives a queued message to the receive that has matched it.
    #[inline(always)]
    fn deliver(&mut self, id: OpId, slot: u32, in_place: bool) {
        let has_payload = self.unexpected[slot].payload().is_some();
        let Message { envelope, len, send, body, .. } = self.unexpected.remove(slot);
        match body {
            Body::Lent(block) if in_place => {
                self.ops.extra_mut(id).held = Held::Block(block);
                return self.finish(id);
            }
            Body::Arriving(transfer) => {
                self.attach(id, transfer);
                return self.release(envelope.source, len);
            }
            Body::Announced(offer, ref head) => _ = self.fetch_for(id, (send, offer), head.bytes()),
            _ => match body.copy_to(&self.ops[id].region, len) {
                Ok(()) => self.finish_receive(id),
                Err(error) => self.lose(id, error),
            },
        }
        if has_payload {
            self.acknowledge(envelope.source, send);
        }
        self.free_body(envelope.source, len, body);
    }

    /// Copies the start of a queued message, or has the peek look again once that has come.
    fn peek(&mut self, id: OpId, slot: u32) {
        let (message, region) = (&self.unexpected[slot], self.ops[id].region);
        let wanted = region.len().min(message.len);
        let outcome = match &message.body {
            _ if wanted == 0 => Ok(None),
            &Body::Arriving(transfer) => Ok(Some(transfer)),
            Body::Announced(_, head) if head.bytes().len() < wanted => {
                self.fetch_head(slot, wanted).map(Some)
            }
            body => body.copy_to(&region, message.len).map(|()| None),
        };
        self.detector.fruitless += 1;
        match outcome {
            Ok(None) => self.finish(id),
            Ok(Some(transfer)) => {
                self.ops[id].state = State::Filling;
                self.ops.extra_mut(id).partner = transfer;
                self.peeks.push(id);
            }
            Err(error) => self.fail(id, error),
        }
    }

    /// Removes a queued message, and frees what it has taken of the budget.
    #[inline(always)]
    pub(super) fn discard(&mut self, slot: u32) {
        let Message { envelope, len, body, .. } = self.unexpected.remove(slot);
        self.free_body(envelope.source, len, body);
    }

    #[inline(always)]
    pub(super) fn free_body(&mut self, from: Rank, mut len: usize, body: Body) {
        match body {
            Body::Inline(_) => {}
            Body::Copied(bytes) => self.spares.give_back(bytes),
            Body::Arriving(transfer) => self.ops[transfer].listener = Listener::Detached,
            Body::Announced(_, head) if !head.bytes().is_empty() => {
                len = head.bytes().len();
                self.spares.give_back(head.into_vec());
            }
            // It may have been first in line for the budget.
            Body::Announced(..) if self.budget.is_scarce() => return self.settle(from),
            _ => return,
        }
        self.release(from, len);
    }

    #[inline(always)]
    pub(super) fn acknowledge(&mut self, to: Rank, send: OpId) {
        if send != OpId::NONE {
            self.answer(to, Header::Ack { send });
        }
    }

    /// A context that only this rank can put messages in.
    pub(super) fn private_context(&mut self) -> Context {
        self.claims = self.claims.wrapping_add(1);
        Context::claimed(self.claims)
    }
}
