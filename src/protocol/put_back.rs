//! Undoing a receive that has matched already, for a caller that is interrupted or gives up.
//!
//! The message returns to the front of the unexpected queue. Several that are put back keep the order
//! of the receives that first matched them. The operation becomes a transfer into memory of its own,
//! like one whose task has [given up](super::reservation), and the next receive follows it.

use super::Protocol;
use super::message::{Body, Message};
use super::operation::{Held, Kind, Listener, OpId, State};
use crate::buffer::allocate;

impl Protocol {
    /// Ends the receive or claim `id` so that it takes no message, and returns whether that was
    /// possible. If so, its buffer is free, and `id` is no longer the caller's.
    ///
    /// It is not if the receive has failed or will be truncated, or while an adapter has its buffer.
    #[cold]
    pub fn put_back(&mut self, id: OpId) -> bool {
        if self.cancel_receive(id) {
            self.ops.remove(id);
            return true;
        }
        let has_failed = self.ops.extra(id).is_some_and(|it| it.error.is_some());
        if has_failed || !self.exists(id) {
            return false;
        }
        let first = self.ops.first_receive(id);
        let slot = match self.ops[id].kind {
            Kind::Claim => self.unclaim(id),
            Kind::Receive => self.move_off_buffer(id).map(|()| self.requeue(id)),
            Kind::Vector | Kind::View => Some(self.requeue(id)),
            _ => None,
        };
        let Some(slot) = slot else { return false };
        let is_older = |it: &Message| matches!(it.body, Body::Moving(other) if self.ops.first_receive(other).0 < first.0);
        self.unexpected.move_to_front(slot, is_older);
        self.offer_again(slot);
        true
    }

    fn unclaim(&mut self, id: OpId) -> Option<u32> {
        let Held::Claim(claimed) = self.ops.extra(id)?.held else { return None };
        let slot = self.unexpected.find(&claimed.into())?;
        self.unexpected[slot].envelope.context = self.ops[id].pattern.context;
        self.ops.remove(id);
        Some(slot)
    }

    /// Gives the receive a vector in place of its caller's buffer, with all that has come so far.
    fn move_off_buffer(&mut self, id: OpId) -> Option<()> {
        let op = &mut self.ops[id];
        if op.state == State::Placed || op.len > op.region.len() || op.region.is_consumed() {
            return None;
        }
        let (vector, region) = allocate::<u8>(op.len)?;
        region.write_part(op.region.part(0, op.len));
        op.region = region;
        self.ops.extra_mut(id).held = Held::Vector(vector);
        Some(())
    }

    fn requeue(&mut self, id: OpId) -> u32 {
        let (envelope, len) = (self.ops[id].pattern.example(), self.ops[id].len);
        let slot = self.unexpected.push(Message::new(envelope, len, OpId::NONE, Body::Moving(id)));
        let op = &mut self.ops[id];
        (op.kind, op.listener, op.word) = (Kind::Receive, Listener::Task, slot.into());
        if matches!(self.ops.extra_mut(id).held, Held::Block(_))
            && let Ok((Held::Block(block), _)) = self.collect(id)
        {
            self.unexpected[slot].body = Body::Lent(block);
        }
        slot
    }
}
