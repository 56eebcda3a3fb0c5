//! Receives that can be given up at any moment without losing their message, as a future's must.
//!
//! Such a receive only *reserves* the message that it matches, which keeps its place in the
//! unexpected queue, hidden from other receives. The task takes it when it next runs. If the task
//! gives up instead, the message shows again, ahead of all that came after it.
//!
//! A payload that has yet to come moves straight into the task's buffer, and its message stays
//! queued meanwhile. If that task gives up, the transfer goes on. Another task takes it over, and
//! any other receive *follows* it, and gets a copy.

use bytemuck::{Pod, cast_slice_mut};

use super::Protocol;
use super::message::{Body, Message};
use super::operation::{Held, Kind, Listener, OpId, State};
use crate::buffer::{adopt, set_len};
use crate::group::Selector;
use crate::{Error, Result, Status};

/// The word of a reservation or a transfer is its message's slot, or this once that has gone.
const NO_MESSAGE: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Tasks {
    /// The operations whose tasks should be woken.
    ready: Vec<OpId>,
    /// Each transfer that is followed, and the receive that follows it.
    followers: Vec<(OpId, OpId)>,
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

    #[inline]
    pub fn take_ready(&mut self, each: impl FnMut(OpId)) {
        if !self.tasks.ready.is_empty() {
            self.tasks.ready.drain(..).for_each(each);
            self.tasks.ready.shrink_to(1 << 14);
        }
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
    pub(super) fn reserve(&mut self, id: OpId, slot: u32) {
        let context = self.private_context();
        self.unexpected.hide(slot, context);
        self.ops[id].word = slot.into();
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
        let (slot, context) = (self.reserved_by(id), self.ops[id].pattern.context);
        if self.ops[id].kind == Kind::Reserve {
            self.unpost(id);
            self.ops.remove(id);
        }
        let Some(slot) = slot else { return };
        self.unexpected.reveal(slot, context);
        let is_starved = matches!(self.unexpected[slot].body, Body::Announced(it) if it.starved);
        if !self.offer(slot) && is_starved {
            self.want_payload(slot);
        }
    }

    /// Turns a reservation into a claim. `None` while it has no message.
    pub fn claim_reserved(&mut self, id: OpId) -> Option<Result<(Held, Status)>> {
        self.is_ready_for_task(id).then_some(())?;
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

    #[inline]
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

    /// Receives the message that `id` has reserved, and `buffer` takes its length. `None` if the
    /// task must wait, for `id`, which may now name a transfer.
    pub fn take_reserved<T: Pod + Send>(
        &mut self,
        id: &mut OpId,
        buffer: &mut Vec<T>,
    ) -> Option<Result<Status>> {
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
                self.ops.remove(std::mem::replace(id, transfer));
                (self.ops[transfer].pattern, self.ops[transfer].shown) = (pattern, status.source);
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
