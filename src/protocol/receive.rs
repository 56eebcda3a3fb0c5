//! Where receives meet messages, whichever comes first.

use super::Protocol;
use super::frame::Header;
use super::inbound::Violation;
use super::message::{Advance, Body, Message};
use super::operation::{Held, Kind, Landing, OpId, State};
use crate::buffer::{Part, Region};
use crate::envelope::{Context, Envelope, Pattern};
use crate::group::Selector;
use crate::{Error, Rank, Status};

impl Protocol {
    /// Starts a receive, a probe or a claim.
    #[inline(always)]
    pub fn post_recv(&mut self, selector: &Selector<'_>, landing: Landing) -> OpId {
        let pattern = &selector.pattern;
        let op = self.ops.start(landing.kind, *pattern, selector.shown, landing.region);
        let (id, found) = (op.id, self.unexpected.find(pattern));
        if found.is_none() {
            (op.state, op.links) = (State::Posted, self.posted.links_of_last());
            self.posted.push(&mut self.ops.all, id);
        }
        if landing.allocate.is_some() || selector.group.is_some() {
            let extra = self.ops.extra_mut(id);
            (extra.allocate, extra.group) = (landing.allocate, selector.group.cloned());
        }
        if let Some(slot) = found {
            self.meet(id, slot);
        } else if self.may_fail(pattern) {
            self.check_new_receive(id);
        }
        id
    }

    /// Whether a receive that was posted now would have something to say at once.
    #[inline(always)]
    pub fn has_answer_for(&mut self, selector: &Selector<'_>) -> bool {
        self.unexpected.find(&selector.pattern).is_some()
            || self.may_fail(&selector.pattern)
                && self.has_error_for(
                    selector.pattern.context,
                    selector.pattern.source,
                    selector.group,
                )
    }

    /// Receives the oldest unexpected message that matches, if all of it is here and fits.
    #[inline(never)]
    pub fn take_unexpected(&mut self, selector: &Selector<'_>, buffer: &Region) -> Option<Status> {
        let slot = self.unexpected.find(&selector.pattern)?;
        let message @ &Message { envelope, len, send, .. } = &self.unexpected[slot];
        buffer.write(0, message.payload().filter(|_| buffer.can_hold(len))?);
        self.acknowledge(envelope.source, send);
        self.discard(slot);
        self.counts.finished = self.counts.finished.wrapping_add(1);
        Some(Status { source: selector.show(envelope.source), tag: envelope.tag, len })
    }

    /// Answers a probe, or a `claim`, if an unexpected message matches.
    #[inline(always)]
    pub fn probe_unexpected(
        &mut self,
        selector: &Selector<'_>,
        claim: bool,
    ) -> Option<(Held, Status)> {
        let slot = self.unexpected.find(&selector.pattern)?;
        let Message { envelope, len, .. } = self.unexpected[slot];
        let held = if claim { self.set_aside(slot) } else { Held::Nothing };
        self.counts.finished = self.counts.finished.wrapping_add(claim.into());
        Some((held, Status { source: selector.show(envelope.source), tag: envelope.tag, len }))
    }

    /// Hides a queued message from all but the receive that names the claim which this returns.
    #[inline(always)]
    pub(super) fn set_aside(&mut self, slot: u32) -> Held {
        let context = self.private_context();
        self.unexpected.move_to(slot, context);
        Held::Claim(self.unexpected[slot].envelope)
    }

    /// Whether a receive with this pattern may have an error to report from the start.
    #[inline(always)]
    fn may_fail(&self, pattern: &Pattern) -> bool {
        self.any_departure | pattern.context.is_claimed()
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
        let (ops, len) = (&mut self.ops.all[..], payload.len());
        let slot = self.posted.find(ops, &envelope).ok_or(None)?;
        let op = &ops[slot as usize];
        if !(op.kind == Kind::Receive && !op.has_extra && op.region.can_hold(len)) {
            return Err(Some(slot));
        }
        op.region.write_part(payload);
        self.posted.remove(ops, slot);
        let op = &mut ops[slot as usize];
        op.record_match(&envelope, len);
        let (id, served) = (op.id, op.watched);
        if self.counts.finish(op) {
            self.notify(id);
        }
        self.acknowledge(envelope.source, send);
        self.owe(envelope.source, len);
        Ok(served || self.posted.is_empty())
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
        let receive = found.map(|slot| self.ops.all[slot as usize].id);
        let reservation = receive.filter(|&id| self.ops[id].kind == Kind::Reserve);
        if let Some(id) =
            receive.filter(|&id| reservation.is_none() && self.bind(id, &envelope, len, false))
        {
            self.ops[id].region.write_part(payload);
            self.finish_receive(id);
            self.acknowledge(source, send);
            self.owe(source, len);
            return Ok(self.counts.served != served || self.posted.is_empty());
        }
        self.hold(source, len)?;
        let body = self.spares.body_for(len).ok_or("more than there is memory for")?;
        let slot = self.unexpected.push(Message::new(envelope, len, send, body));
        self.unexpected[slot].fill(payload);
        if let Some(id) = reservation {
            self.record_match(id, &envelope, len);
            self.reserve(id, slot);
            // A task is woken for it, so the poll goes on to the messages of other tasks.
            return Ok(self.posted.is_empty());
        } else if receive.is_some() || self.is_closing() {
            self.offer(slot);
        }
        // If something has finished since the last stop, the caller has work of its own to do.
        Ok(std::mem::replace(&mut self.finished_at_stop, self.counts.finished)
            != self.counts.finished)
    }

    /// Takes any other message. Returns its slot if it stays in the unexpected queue.
    pub(super) fn arrive(&mut self, message: Message) -> Option<u32> {
        let slot = self.unexpected.push(message);
        (!self.offer(slot)).then_some(slot)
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
        let message = &mut self.unexpected[slot];
        let (envelope, len) = (message.envelope, message.len);
        let in_place = match &mut message.body {
            Body::Lent(block) => self.ops[id].kind == Kind::View && block.try_map(),
            _ => false,
        };
        if self.bind(id, &envelope, len, in_place) {
            self.deliver(id, slot, in_place);
            return true;
        }
        let (kind, region) = (self.ops[id].kind, self.ops[id].region);
        if kind == Kind::Subscribe && region.divides(len) {
            self.set_aside_for(id, slot);
            return true;
        }
        self.record_match(id, &envelope, len);
        self.detector.fruitless += u64::from(kind == Kind::Peek);
        match kind {
            Kind::Claim => {
                self.ops.extra_mut(id).held = self.set_aside(slot);
                self.finish(id);
            }
            Kind::Reserve => self.reserve(id, slot),
            Kind::Peek if region.len().min(len) == 0 => self.finish(id),
            Kind::Peek => self.copy_out(id, slot),
            _ if region.divides(len) => self.fail(id, Error::no_memory_for(len)),
            _ => self
                .fail(id, Error::ItemSize { status: self.ops[id].status(), item: region.item() }),
        }
        matches!(kind, Kind::Claim | Kind::Reserve)
    }

    /// Matches a receive with a message, if it wants the bytes and has somewhere to put them.
    #[inline(always)]
    pub(super) fn bind(
        &mut self,
        id: OpId,
        envelope: &Envelope,
        len: usize,
        in_place: bool,
    ) -> bool {
        let op = &self.ops[id];
        let ready = op.region.divides(len)
            && (op.kind == Kind::Receive || self.make_room(id, len, in_place));
        if ready {
            self.record_match(id, envelope, len);
        }
        ready
    }

    #[inline(never)]
    fn make_room(&mut self, id: OpId, len: usize, in_place: bool) -> bool {
        match self.ops[id].kind {
            Kind::View if in_place => true,
            Kind::View | Kind::Vector => {
                let extra = self.ops.extra_mut(id);
                let Some((vector, region)) = extra.allocate.and_then(|allocate| allocate(len))
                else {
                    return false;
                };
                extra.held = Held::Vector(vector);
                self.ops[id].region = region;
                true
            }
            _ => false,
        }
    }

    #[inline(always)]
    pub(super) fn record_match(&mut self, id: OpId, envelope: &Envelope, len: usize) {
        self.unpost(id);
        self.ops[id].record_match(envelope, len);
        if let Some(rank) =
            self.ops.extra(id).and_then(|it| it.group.as_ref()?.rank_of(envelope.source))
        {
            self.ops[id].shown = rank;
        }
    }

    /// Takes a receive out of the matcher's queue, if it is there.
    #[inline(always)]
    pub(super) fn unpost(&mut self, id: OpId) {
        if std::mem::replace(&mut self.ops[id].state, State::Starting) == State::Posted {
            self.posted.remove(&mut self.ops.all, id.slot());
        }
    }

    /// Gives a queued message to the receive that is bound to it.
    #[inline(always)]
    fn deliver(&mut self, id: OpId, slot: u32, in_place: bool) {
        let message = &self.unexpected[slot];
        if in_place {
            if let Body::Lent(block) = self.unexpected.remove(slot).body {
                self.ops.extra_mut(id).held = Held::Block(block);
            }
            return self.finish(id);
        }
        if message.payload().is_some() {
            self.acknowledge(message.envelope.source, message.send);
        }
        self.copy_out(id, slot);
        self.discard(slot);
    }

    /// Copies a queued message's payload into a matched receive, or starts to fetch it.
    #[inline(always)]
    pub(super) fn copy_out(&mut self, id: OpId, slot: u32) {
        let message = &self.unexpected[slot];
        match &message.body {
            Body::Announced(offer, advance) => {
                // A peek leaves its message on offer, and so asks for all that it wants.
                let advance = advance.as_ref().filter(|_| self.ops[id].kind != Kind::Peek);
                let head = advance.map_or(&[][..], |it| &it.head);
                if !head.is_empty() {
                    self.ops[id].region.write(0, head);
                }
                self.fetch(id, (message.send, *offer), head.len());
            }
            Body::Lent(block) => {
                let region = self.ops[id].region;
                match block.read(region.len(), |at, bytes| region.write(at, bytes)) {
                    Ok(()) => self.finish_receive(id),
                    Err(error) => self.fail(id, error),
                }
            }
            &Body::Moving(transfer) => self.follow(id, transfer),
            Body::Lost(error) => self.fail(id, Error::clone(error)),
            _ => {
                self.ops[id].region.write(0, message.payload().unwrap_or_default());
                self.finish_receive(id);
            }
        }
    }

    /// Removes a queued message, and frees what it has taken of the budget.
    #[inline(always)]
    pub(super) fn discard(&mut self, slot: u32) {
        let Message { envelope, len, body, .. } = self.unexpected.remove(slot);
        self.free_body(envelope.source, len, body);
    }

    #[inline(always)]
    pub(super) fn free_body(&mut self, from: Rank, len: usize, body: Body) {
        match body {
            Body::Inline(_) => {}
            Body::Copied(bytes) => self.spares.give_back(bytes),
            Body::Announced(_, Some(advance)) => return self.free_advance(from, *advance),
            // It may have been first in line for the budget.
            Body::Announced(..) if self.budget.is_scarce() => return self.settle(from),
            Body::Moving(transfer) => return self.forget_transfer(transfer),
            _ => return,
        }
        self.release(from, len);
    }

    #[cold]
    pub(super) fn free_advance(&mut self, from: Rank, Advance { head, fetch }: Advance) {
        if !self.is_finished(fetch) {
            self.fail(fetch, Error::Cancelled);
        }
        if head.is_empty() {
            self.settle(from);
        } else {
            self.release(from, head.len());
            self.spares.give_back(head);
        }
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
