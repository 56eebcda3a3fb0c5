//! Gathering a payload that does not come in one frame.
//!
//! A *transfer* is an operation of its own, which the sender knows by name. It writes straight into
//! the buffer of the receive that has matched its message. If there is none, or that receive is
//! given up, it has memory of its own, and its message waits in the unexpected queue. So a receive
//! can end at any moment, and the sender never needs to know.

use super::Protocol;
use super::inbound::Violation;
use super::message::{Body, Head};
use super::operation::{Held, Kind, Listener, OpId, Operation, State};
use crate::buffer::{Region, adopt};
use crate::envelope::Envelope;
use crate::transport::Wire;
use crate::{Error, Rank, Result};

impl Protocol {
    /// Starts a transfer of `len` bytes into the buffer of `receive`. `send` is the other side.
    pub(super) fn transfer_to_receive(&mut self, receive: OpId, send: OpId, len: usize) -> OpId {
        let op = &self.ops[receive];
        let transfer = self.start_transfer(op.envelope(), op.region, send, len);
        self.attach(receive, transfer);
        transfer
    }

    /// Starts a transfer into memory of its own, unless that is refused. It needs a listener.
    pub(super) fn transfer_to_store(
        &mut self,
        it: Envelope,
        send: OpId,
        len: usize,
    ) -> Option<OpId> {
        let (vector, region) = adopt(self.spares.take_zeroed(len)?);
        let transfer = self.start_transfer(it, region, send, len);
        self.ops.extra_mut(transfer).held = Held::Vector(vector);
        Some(transfer)
    }

    fn start_transfer(&mut self, it: Envelope, region: Region, send: OpId, len: usize) -> OpId {
        let op = self.ops.start(Kind::Transfer, it.into(), region);
        (op.state, op.message.len) = (State::Fetching, len);
        let id = op.id;
        let extra = self.ops.extra_mut(id);
        (extra.partner, extra.missing) = (send, 0..len);
        id
    }

    /// Has `receive` end when `transfer` does.
    pub(super) fn attach(&mut self, receive: OpId, transfer: OpId) {
        self.ops[receive].state = State::Filling;
        self.ops.extra_mut(receive).partner = transfer;
        // A receive that waits for what the budget has asked for need not wait for its sender.
        let listener =
            std::mem::replace(&mut self.ops[transfer].listener, Listener::Receive(receive));
        if listener != Listener::Caller && self.ops.extra_mut(transfer).remote_buffer.is_some() {
            self.readable.push_back((transfer, 0));
        }
    }

    /// Frees the buffer of the receive that `transfer` was for, and gives the body of its message.
    /// If the receive has `held` that buffer as a vector, the transfer simply keeps it.
    pub(super) fn leave_receive(
        &mut self,
        wire: &mut impl Wire,
        transfer: OpId,
        held: Held,
    ) -> Body {
        let Operation { region, message, .. } = self.ops[transfer];
        self.ops[transfer].listener = Listener::Detached;
        let extra = self.ops.extra_mut(transfer);
        match (&extra.held, held) {
            (Held::Vector(_), _) => {}
            (_, held @ Held::Vector(_)) => extra.held = held,
            _ => {
                let Some(mut store) = self.spares.take_zeroed(message.len) else {
                    self.withdraw(wire, transfer);
                    return Body::Lost(Error::no_memory_for(message.len).into());
                };
                let missing = extra.missing.clone();
                self.cancel_zero_copy(wire, transfer, true);
                self.on_zero_copy_end(transfer, false);
                for part in [0..missing.start, missing.end..message.len] {
                    region.part(part.start, part.len()).copy_to(&mut store[part]);
                }
                let (vector, region) = adopt(store);
                self.ops[transfer].region = region;
                self.ops.extra_mut(transfer).held = Held::Vector(vector);
            }
        }
        Body::Arriving(transfer)
    }

    /// Stores the next bytes of a payload. They are dropped if its transfer has been withdrawn.
    pub(super) fn on_data(&mut self, from: Rank, id: OpId, bytes: &[u8]) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        (peer.streaming, peer.is_away) = (true, false);
        let Some((region, at, room)) = self.next_part(from, id) else { return Ok(()) };
        if bytes.len() > room {
            return Err("more bytes than were requested");
        }
        region.write(at, bytes);
        self.advance_transfer(id, bytes.len());
        Ok(())
    }

    /// The region of a transfer from `from`, where its next bytes belong, and how many may come.
    pub(super) fn next_part(&self, from: Rank, transfer: OpId) -> Option<(Region, usize, usize)> {
        (self.ops.state_with(transfer, from)? == State::Fetching).then_some(())?;
        let (op, at) = (&self.ops[transfer], self.ops.extra(transfer)?.missing.start);
        Some((op.region, at, op.message.len - at))
    }

    /// Notes that `len` more bytes have been stored.
    #[inline]
    pub(super) fn advance_transfer(&mut self, transfer: OpId, len: usize) {
        let total = self.ops[transfer].message.len;
        let missing = &mut self.ops.extra_mut(transfer).missing;
        missing.start += len;
        if missing.start == total {
            self.finish(transfer);
        } else if missing.start >= missing.end {
            self.finish_unseen(transfer);
        }
    }

    /// Finishes a transfer that has all it wants, and tells its sender, which may not know.
    pub(super) fn finish_unseen(&mut self, transfer: OpId) {
        let Operation { listener, pattern, .. } = self.ops[transfer];
        if !matches!(listener, Listener::Head(_)) {
            let send = self.ops.extra_mut(transfer).partner;
            self.acknowledge(pattern.example().source, send);
        }
        self.finish(transfer);
    }

    /// Gives the outcome of a finished transfer to its listener, and forgets it.
    pub(super) fn end_transfer(&mut self, id: OpId) {
        let Operation { listener, region, pattern, message, .. } = self.ops[id];
        let (from, len) = (pattern.example().source, message.len);
        let (send, (error, held)) = (self.ops.extra_mut(id).partner, self.ops.remove(id));
        match (listener, error) {
            (Listener::Receive(receive), Some(error)) => self.lose(receive, error),
            (Listener::Receive(receive), None) => {
                if matches!(held, Held::Vector(_)) {
                    self.ops[receive].region.write_part(region.part(0, len));
                }
                self.finish_receive(receive);
            }
            (Listener::Message(slot), error) => {
                let payload = error.map_or_else(|| self.payload_of(held, region, len), Err);
                let body = payload.map_or_else(|error| Body::Lost(error.into()), Body::Copied);
                self.unexpected[slot].body = body;
                if self.unexpected[slot].payload().is_none() {
                    self.release(from, len);
                }
            }
            (Listener::Head(slot), error) if self.is_announced(slot, from, send) => {
                match error.map_or_else(|| self.payload_of(held, region, len), Err) {
                    Ok(head) => self.lengthen_head(slot, head),
                    Err(error) => self.lose_message(slot, error),
                }
            }
            _ => {}
        }
        for peek in std::mem::take(&mut self.peeks) {
            let is_waiting = self.ops.get(peek).is_some_and(|op| op.state == State::Filling);
            if is_waiting && self.ops.extra_mut(peek).partner == id {
                self.repost(peek);
            } else if is_waiting {
                self.peeks.push(peek);
            }
        }
    }

    /// The first `len` bytes of `region` as a vector: the one that is `held`, if that is just those.
    pub(super) fn payload_of(&mut self, held: Held, region: Region, len: usize) -> Result<Vec<u8>> {
        if let Held::Vector(vector) = &held
            && vector.downcast_ref::<Vec<u8>>().is_some_and(|it| it.len() == len)
        {
            return Ok(held.into_vec());
        }
        let mut copy = self.spares.take_zeroed(len).ok_or_else(|| Error::no_memory_for(len))?;
        region.part(0, len).copy_to(&mut copy);
        Ok(copy)
    }

    fn lengthen_head(&mut self, slot: u32, bytes: Vec<u8>) {
        let message = &mut self.unexpected[slot];
        let (from, len, total) = (message.envelope.source, bytes.len(), message.len);
        if let Body::Announced(offer, head) = &mut message.body {
            let old = Body::Announced(*offer, std::mem::replace(head, Head::new(bytes)));
            self.overdraw(from, len);
            self.free_body(from, total, old);
        }
    }

    /// Has the receive that matches a queued message get `error` in place of its payload.
    pub(super) fn lose_message(&mut self, slot: u32, error: Error) {
        let message = &mut self.unexpected[slot];
        let (from, len) = (message.envelope.source, message.len);
        message.send = OpId::NONE;
        let body = std::mem::replace(&mut message.body, Body::Lost(error.into()));
        self.free_body(from, len, body);
    }
}
