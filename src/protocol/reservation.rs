//! Receives that can be given up at any moment without losing their message, as a future's must.
//!
//! Such a receive only *reserves* the message that it matches, which keeps its place in the
//! unexpected queue, hidden from other receives. The task takes it when it next runs. If the task
//! gives up instead, the message shows again, ahead of all that came after it. A task that holds
//! one of those later messages then matches afresh, so that it does not overtake.
//!
//! A payload that has yet to come moves straight into the task's buffer, and its message stays
//! queued meanwhile. If that task gives up, the transfer goes on. Another task takes it over, and
//! any other receive *follows* it, and gets a copy.

use bytemuck::{Pod, cast_slice_mut};

use super::Protocol;
use super::message::{Body, Message};
use super::operation::{Held, Kind, Landing, Listener, OpId, State};
use crate::buffer::{adopt, set_len};
use crate::group::Selector;
use crate::{Error, Rank, Result, Status};

/// The word of a reservation or a transfer has its message's slot, and above that the count of
/// [returns](Tasks::returns) when it matched. It is this once the message has gone.
const NO_MESSAGE: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Tasks {
    /// The operations whose tasks should be woken.
    ready: Vec<OpId>,
    /// Each transfer that is followed, and the receive that follows it.
    followers: Vec<(OpId, OpId)>,
    /// How many messages have been given back.
    returns: u32,
}

impl Protocol {
    /// Whether `id` has finished, or has a failure to report. If not, it will be among the
    /// [ready](Self::take_ready) operations once it has.
    #[inline]
    pub fn is_ready_for_task(&mut self, id: OpId) -> bool {
        self.is_finished(id) || self.has_failure_for(id) || {
            self.ops[id].listener = Listener::Task;
            false
        }
    }

    /// The peer of `id` if that is a receive or a probe with no message. It may be `None`, for any.
    pub fn awaited_by(&self, id: OpId) -> Option<Option<Rank>> {
        self.ops.get(id).filter(|op| op.state == State::Posted).map(|op| op.peer())
    }

    /// How many operations are ready.
    #[inline(always)]
    pub fn ready(&self) -> usize {
        self.tasks.ready.len()
    }

    #[inline(never)]
    pub fn take_ready(&mut self, each: impl FnMut(OpId)) {
        self.tasks.ready.drain(..).for_each(each);
        self.tasks.ready.shrink_to(1 << 14);
    }

    /// Forgets the ready transfers that have been collected. With no driver, nothing else would.
    pub(super) fn trim_ready(&mut self) {
        self.tasks.ready.retain(|&id| self.ops.get(id).is_some());
    }

    pub(super) fn notify_task(&mut self, id: OpId) {
        self.tasks.ready.push(id);
        if self.ops[id].kind == Kind::Receive {
            let followers = self.tasks.followers.extract_if(.., |it| it.0 == id);
            for (_, follower) in followers.collect::<Vec<_>>() {
                if !self.is_finished(follower) {
                    self.follow(follower, id);
                }
            }
            if self.ops[id].word == NO_MESSAGE {
                self.ops.remove(id);
            }
        }
    }

    /// Hides the message that the reservation `id` has matched.
    #[inline]
    pub(super) fn reserve(&mut self, id: OpId, slot: u32) {
        self.unexpected.hide(slot);
        self.ops[id].word = u64::from(self.tasks.returns) << 32 | u64::from(slot);
        self.finish(id);
    }

    /// The slot of the message that a reservation or a transfer holds.
    fn reserved_by(&self, id: OpId) -> Option<u32> {
        let op = self.ops.get(id)?;
        let has_matched = op.state == State::Done && self.error_of(id).is_none();
        (has_matched || op.kind == Kind::Receive).then_some(op.word as u32)
    }

    fn error_of(&self, id: OpId) -> Option<&Error> {
        self.ops.extra(id)?.error.as_ref()
    }

    /// Ends a reservation, and leaves its message, if it has one, for the next receive.
    pub fn give_back(&mut self, id: OpId) {
        if let Some(slot) = self.let_go(id) {
            self.offer_again(slot);
        }
    }

    /// Ends a reservation, and gives the slot of the message that now shows again.
    fn let_go(&mut self, id: OpId) -> Option<u32> {
        let (slot, context) = (self.reserved_by(id), self.ops[id].pattern.context);
        if self.ops[id].kind == Kind::Reserve {
            self.unpost(id);
            self.ops.remove(id);
        }
        slot.inspect(|&slot| self.unexpected.reveal(slot, context))
    }

    pub(super) fn offer_again(&mut self, slot: u32) {
        self.tasks.returns = self.tasks.returns.wrapping_add(1);
        let is_starved = matches!(self.unexpected[slot].body, Body::Announced(it, _) if it.starved);
        if !self.offer(slot) && is_starved {
            self.want_payload(slot);
        }
    }

    /// Whether a message has been given back since `id` matched its own.
    #[inline(always)]
    fn may_overtake(&self, id: OpId) -> bool {
        (self.ops[id].word >> 32) as u32 != self.tasks.returns
    }

    /// Has a reservation match afresh, if a message that was given back may come before its own,
    /// or before the news that its sender has gone.
    fn keep_order(&mut self, id: &mut OpId, selector: &Selector<'_>) {
        let is_in_doubt = match self.reserved_by(*id) {
            Some(_) => self.may_overtake(*id),
            None => {
                matches!(self.error_of(*id), Some(Error::PeerClosed { .. } | Error::PeerFailed(_)))
            }
        };
        if is_in_doubt && self.unexpected.find(&selector.pattern).is_some() {
            let held = self.let_go(*id);
            *id = self.post_recv(selector, Landing::RESERVE);
            if let Some(slot) = held.filter(|_| held != self.reserved_by(*id)) {
                self.offer_again(slot);
            }
        }
    }

    /// Turns a reservation into a claim. `None` while it has no message.
    pub fn claim_reserved(
        &mut self,
        id: &mut OpId,
        selector: &Selector<'_>,
    ) -> Option<Result<(Held, Status)>> {
        self.keep_order(id, selector);
        let id = Some(*id).filter(|&id| self.is_ready_for_task(id))?;
        let held = self.reserved_by(id).map(|slot| self.set_aside(slot));
        Some(
            self.take_news(id, true)?.outcome.map(|(_, status)| (held.unwrap_or_default(), status)),
        )
    }

    /// Receives the oldest unexpected message that matches, if all of it is here. `buffer` takes
    /// its length.
    #[inline]
    pub fn take_whole<T: Pod>(
        &mut self,
        selector: &Selector<'_>,
        buffer: &mut Vec<T>,
    ) -> Option<Status> {
        let slot = self.unexpected.find(&selector.pattern)?;
        let Message { envelope, len, .. } = self.unexpected[slot];
        self.take_payload(slot, buffer).then(|| {
            self.counts.finished = self.counts.finished.wrapping_add(1);
            Status { source: selector.show(envelope.source), tag: envelope.tag, len }
        })
    }

    #[inline(always)]
    fn take_payload<T: Pod>(&mut self, slot: u32, buffer: &mut Vec<T>) -> bool {
        let message @ &Message { envelope, len, send, .. } = &self.unexpected[slot];
        let Some(payload) = message.payload().filter(|_| set_len(buffer, len)) else {
            return false;
        };
        cast_slice_mut(buffer).copy_from_slice(payload);
        self.acknowledge(envelope.source, send);
        self.discard(slot);
        true
    }

    /// The usual end of a reservation: receives its message, if it has one and all of that is here.
    #[inline(always)]
    pub fn take_whole_reserved<T: Pod>(&mut self, id: OpId, buffer: &mut Vec<T>) -> Option<Status> {
        let op = &self.ops[id];
        let is_plain = op.kind == Kind::Reserve && op.state == State::Done && !op.has_extra;
        let (status, slot) = (op.status(), op.word as u32);
        (is_plain && !self.may_overtake(id) && self.take_payload(slot, buffer)).then(|| {
            self.ops.remove(id);
            status
        })
    }

    /// Receives the message that `id` has reserved, and `buffer` takes its length. `None` if the
    /// task must wait, for `id`, which may now name a transfer.
    pub fn take_reserved<T: Pod + Send>(
        &mut self,
        id: &mut OpId,
        selector: &Selector<'_>,
        buffer: &mut Vec<T>,
    ) -> Option<Result<Status>> {
        self.keep_order(id, selector);
        while self.is_ready_for_task(*id) {
            let Some(slot) = self.reserved_by(*id) else {
                return Some(self.take_news(*id, true)?.outcome.map(|(_, status)| status));
            };
            let (status, pattern) = (self.ops[*id].status(), self.ops[*id].pattern);
            if self.ops[*id].kind == Kind::Receive {
                return Some(self.take_transferred(*id, slot, buffer).map(|()| status));
            } else if self.take_payload(slot, buffer) {
                self.ops.remove(*id);
                return Some(Ok(status));
            } else if !status.len.is_multiple_of(size_of::<T>()) {
                self.give_back(*id);
                return Some(Err(Error::ItemSize { status, item: size_of::<T>() }));
            } else if let Body::Moving(transfer) = self.unexpected[slot].body {
                let word = self.ops[*id].word;
                self.ops.remove(std::mem::replace(id, transfer));
                let op = &mut self.ops[transfer];
                (op.pattern, op.shown, op.word) = (pattern, status.source, word);
            } else if set_len(buffer, status.len) {
                self.start_transfer(*id, slot, std::mem::take(buffer));
            } else {
                self.give_back(*id);
                return Some(Err(Error::no_memory_for(status.len)));
            }
        }
        None
    }

    /// Makes an ordinary receive of a reservation, but leaves its message queued.
    fn start_transfer<T: Pod + Send>(&mut self, id: OpId, slot: u32, buffer: Vec<T>) {
        let (vector, region) = adopt(buffer);
        self.ops.extra_mut(id).held = Held::Vector(vector);
        let op = &mut self.ops[id];
        (op.kind, op.state, op.region) = (Kind::Receive, State::Starting, region);
        op.listener = Listener::Task;
        self.copy_out(id, slot);
        let message = &mut self.unexpected[slot];
        let (from, len) = (message.envelope.source, message.len);
        let body = std::mem::replace(&mut message.body, Body::Moving(id));
        message.send = OpId::NONE;
        self.free_body(from, len, body);
    }

    /// A transfer that was taken over may have items of another type.
    fn take_transferred<T: Pod>(&mut self, id: OpId, slot: u32, buffer: &mut Vec<T>) -> Result<()> {
        let (region, len) = (self.ops[id].region, self.ops[id].len);
        let is_ours = matches!(&self.ops.extra_mut(id).held, Held::Vector(it) if it.is::<Vec<T>>());
        if !(is_ours || set_len(buffer, len)) {
            self.give_back(id);
            return Err(Error::no_memory_for(len));
        }
        self.unexpected.remove(slot);
        let (held, _) = self.collect(id)?;
        if is_ours {
            *buffer = held.into_vec();
        } else {
            region.part(0, len).copy_to(cast_slice_mut(buffer));
        }
        Ok(())
    }

    /// Gives the matched receive `id` the outcome of `transfer`, now or once that has ended.
    #[cold]
    pub(super) fn follow(&mut self, id: OpId, transfer: OpId) {
        self.ops.extra_mut(id).first_receive = Some(self.ops.first_receive(transfer));
        if !self.is_finished(transfer) {
            self.ops[id].state = State::Filling;
            self.tasks.followers.push((transfer, id));
        } else if let Some(error) = self.error_of(transfer) {
            self.fail(id, error.clone());
        } else {
            let (payload, op) = (self.ops[transfer].region, &self.ops[id]);
            op.region.write_part(payload.part(0, op.wanted()));
            self.finish_receive(id);
        }
    }

    /// The message of `transfer` has left the queue, for a receive that follows it.
    #[cold]
    pub(super) fn forget_transfer(&mut self, transfer: OpId) {
        self.ops[transfer].word = NO_MESSAGE;
        if self.is_finished(transfer) {
            self.ops.remove(transfer);
        }
    }
}
