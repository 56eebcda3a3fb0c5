//! Moving an announced payload, once a receive wants it.
//!
//! The receiver sends a CTS. The payload is then [placed](super::placement) by the transport, or
//! streamed in `Data` frames. If the sender is away, a receiver on the same node reads it from the
//! end backwards.
//!
//! Where a round trip is slow, the RTS carries the *head* of the payload, which keeps the link busy
//! until the CTS comes. A head takes credit as an eager message does, so the receiver can keep it.

use std::ops::Range;

use super::frame::{Delivery, Header, Offer, Withdrawal};
use super::inbound::{Violation, withdrawn_by};
use super::message::{Advance, Body, Message, cost};
use super::operation::{Kind, Listener, OpId, State};
use super::peer::Stream;
use super::{Chore, Protocol};
use crate::buffer::Part;
use crate::envelope::Label;
use crate::transport::{Class, Wire};
use crate::{Error, Rank};

/// The most bytes that one call reads from senders that are away.
const LONGEST_READ: usize = 4 << 20;
/// How many looks for absent senders a peer is given until it has once been found away. The ring
/// is faster for a sender that has only lost its CPU for a moment.
const FIRST_LOOKS: u32 = 32;

impl Protocol {
    /// How much of a payload of `len` bytes goes with its RTS. Heads leave half of the first
    /// allowance to eager messages.
    pub fn head_len(&self, wire: &mut impl Wire, to: Rank, len: usize) -> usize {
        let peer = &self.peers[to.index()];
        let spare = peer.credit.saturating_sub(peer.link.allowance / 2);
        let most = len.min(peer.link.max_payload).min(spare as usize / 2);
        if self.eager_below > 0 && cost(most) <= spare { wire.head_room(to, most) } else { 0 }
    }

    pub(super) fn on_rts(
        &mut self,
        from: Rank,
        rts @ (label, send, offer): (Label, OpId, Offer),
        head: &[u8],
    ) -> Result<(), Violation> {
        let mut kept = None;
        if !head.is_empty() {
            if let Some(matched) = self.match_head(from, rts, head, head.len()) {
                return matched.map(drop);
            }
            self.hold(from, head.len())?;
            let mut bytes = self.spares.take(head.len()).ok_or("more than there is memory for")?;
            bytes.extend_from_slice(head);
            kept = Some(Box::new(Advance { head: bytes, fetch: OpId::NONE }));
        }
        let envelope = self.begin_message(from, label)?;
        let body =
            if send == OpId::NONE { withdrawn_by(from) } else { Body::Announced(offer, kept) };
        let slot = self.arrive(Message::new(envelope, label.len, send, body));
        if offer.starved {
            self.on_starved(from, label.len, slot);
        }
        Ok(())
    }

    /// Takes an RTS with a head of `head_len` bytes, of which the `start` has come, if a receive
    /// waits that has room for the whole message. Returns that receive.
    pub(super) fn match_head(
        &mut self,
        from: Rank,
        (label, send, offer): (Label, OpId, Offer),
        start: &[u8],
        head_len: usize,
    ) -> Option<Result<OpId, Violation>> {
        if head_len > label.len || send == OpId::NONE || self.peers[from.index()].assembly.is_some()
        {
            return Some(Err("the head of no message"));
        }
        let envelope = label.sent_by(from);
        let op = &self.ops.all[self.posted.find(&self.ops.all, &envelope)? as usize];
        let (receive, is_cut) = (op.id, op.kind == Kind::Receive && op.region.len() < label.len);
        if is_cut || !self.bind(receive, &envelope, label.len, false) {
            return None;
        }
        self.peers[from.index()].messages_received += 1;
        self.owe(from, head_len);
        if start.len() == head_len {
            self.ops[receive].region.write(0, start);
            self.fetch(receive, (send, offer), head_len);
            return Some(Ok(receive));
        }
        // The rest of the head comes as if it had been asked for, and the CTS need not wait for it.
        self.ops[receive].state = State::Fetching;
        let extra = self.ops.extra_mut(receive);
        (extra.remote, extra.missing) = (send, 0..label.len);
        let delivery = Delivery::Stream;
        self.answer(from, Header::Cts { send, receive, start: head_len, end: label.len, delivery });
        Some(self.on_data(from, receive, start).map(|()| receive))
    }

    /// Starts to get the payload that `send` has announced, for the receive that has matched it and
    /// has its first `head_len` bytes.
    #[inline(never)]
    pub(super) fn fetch(&mut self, receive: OpId, (send, offer): (OpId, Offer), head_len: usize) {
        let op = &mut self.ops[receive];
        let from = op.peer().expect("a matched receive has a peer");
        let (buffer, wanted, peek) = (op.region, op.wanted(), op.kind == Kind::Peek);
        if let Some(error) = self.peers[from.index()].error() {
            self.fail(receive, error.clone());
        } else if from != self.me {
            op.state = State::Fetching;
            let extra = self.ops.extra_mut(receive);
            (extra.remote, extra.missing) = (send, head_len.min(wanted)..wanted);
            extra.remote_buffer = offer.buffer.filter(|_| !buffer.is_consumed());
            self.chores.push_back(Chore::Request(receive, offer));
        } else if matches!(self.ops.state_with(send, from), Some(State::Looped(_))) {
            buffer.write_part(self.ops[send].region.part(0, wanted));
            if !peek {
                self.finish(send);
            }
            self.finish_receive(receive);
        } else {
            self.fail(receive, Error::Withdrawn { rank: from });
        }
    }

    /// Sends the CTS for all that `receive` lacks.
    pub(super) fn request(&mut self, wire: &mut impl Wire, receive: OpId, offer: Offer) {
        let from =
            self.ops.get(receive).filter(|op| op.state == State::Fetching).and_then(|op| op.peer());
        let Some(from) = from.filter(|&from| self.connect_or_expel(wire, from)) else { return };
        let extra = self.ops.extra_mut(receive);
        let (send, Range { start, end }) = (extra.remote, extra.missing.clone());
        if start == end {
            return self.stop_fetching(receive);
        }
        let delivery = if self.ops[receive].kind == Kind::Peek {
            Delivery::Peek
        } else {
            let tag = offer.contiguous.then(|| self.place_receive(wire, receive, start..end));
            tag.flatten().map_or(Delivery::Stream, Delivery::Place)
        };
        if offer.buffer.is_some() {
            self.readable.push((receive, 0));
        }
        self.answer(from, Header::Cts { send, receive, start, end, delivery });
    }

    /// A send that has been served gets a second CTS if its placement has failed.
    pub(super) fn on_cts(
        &mut self,
        from: Rank,
        (send, receive): (OpId, OpId),
        part: Range<usize>,
        delivery: Delivery,
    ) -> Result<(), Violation> {
        let state = self.ops.state_with(send, from);
        if !matches!(state, Some(State::Announced | State::Served)) {
            self.answer(from, Header::Abandon { id: receive, why: Withdrawal::Early });
            return Ok(());
        }
        let (region, peek) = (self.ops[send].region, delivery == Delivery::Peek);
        // A send is placed only once, so that no late report can be taken for a newer transfer's.
        let can_place =
            state == Some(State::Announced) && !part.is_empty() && region.contiguous(0).is_some();
        if part.end > region.len() || matches!(delivery, Delivery::Place(_)) && !can_place {
            return Err("a CTS for what was not announced");
        }
        if !peek {
            self.ops[send].state = State::Serving;
            self.ops.extra_mut(send).remote = receive;
        }
        if let Delivery::Place(tag) = delivery {
            self.ops[send].state = State::Placed;
            self.chores.push_back(Chore::Place { send, part, tag });
            return Ok(());
        } else if part.is_empty() {
            let rts_frame = self.ops.extra_mut(send).rts_frame;
            self.sent_by(from, send, rts_frame);
        } else {
            let stream = Stream { send, receive, sent: part.start, len: part.end, peek };
            self.peers[from.index()].streams.push_back(stream);
        }
        self.add_to_backlog(from);
        Ok(())
    }

    /// Sends the next frame of the oldest requested payload. `None` if there is none, or no room.
    #[inline]
    pub(super) fn advance_stream(&mut self, wire: &mut impl Wire, to: Rank) -> Option<()> {
        let &Stream { send, receive, sent, len: total, peek } =
            self.peers[to.index()].streams.front()?;
        if matches!(self.ops.state_with(send, to), Some(State::Announced | State::Serving)) {
            let (payload, len) = (self.ops[send].region, self.fragment(wire, to, total, sent));
            self.emit(
                wire,
                to,
                Class::Data,
                Header::Data { receive }.with(payload.part(sent, len)),
            )?;
            if sent + len < total {
                self.peers[to.index()].streams[0].sent += len;
                return Some(());
            }
            if !peek {
                self.sent(to, send);
            }
        } else {
            let abandon = Header::Abandon { id: receive, why: Withdrawal::Midway };
            self.emit(wire, to, Class::Control, abandon.with(Part::EMPTY))?;
        }
        self.peers[to.index()].streams.pop_front().map(drop)
    }

    pub(super) fn on_data(
        &mut self,
        from: Rank,
        receive: OpId,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        (peer.streaming, peer.is_away) = (true, false);
        if self.ops.state_with(receive, from) != Some(State::Fetching) {
            return Ok(());
        }
        let (region, wanted) = (self.ops[receive].region, self.ops[receive].wanted());
        let missing = &mut self.ops.extra_mut(receive).missing;
        if payload.len() > wanted - missing.start {
            return Err("more bytes than were requested");
        }
        region.write(missing.start, payload);
        self.advance_fetch(receive, payload.len());
        Ok(())
    }

    /// Notes that `len` more bytes of a requested payload have been stored.
    #[inline]
    pub(super) fn advance_fetch(&mut self, receive: OpId, len: usize) {
        let wanted = self.ops[receive].wanted();
        let missing = &mut self.ops.extra_mut(receive).missing;
        missing.start += len;
        if missing.start == wanted {
            self.finish_receive(receive);
        } else if missing.start >= missing.end {
            self.stop_fetching(receive);
        }
    }

    /// Finishes `id` if it is a peek whose message the budget has fetched meanwhile, so that its
    /// sender no longer has the payload. Returns whether it was.
    pub(super) fn peek_at_copy(&mut self, id: OpId) -> bool {
        let op = &self.ops[id];
        let is_peek = op.kind == Kind::Peek && op.listener != Listener::Budget;
        let found = is_peek.then(|| self.unexpected.find(&op.pattern)).flatten();
        let copy = found.filter(|&slot| self.unexpected[slot].payload().is_some());
        copy.map(|slot| self.meet(id, slot)).is_some()
    }

    /// Finishes a receive that has all it wants, and tells its sender, which may not know.
    pub(super) fn stop_fetching(&mut self, receive: OpId) {
        let send = self.ops.extra_mut(receive).remote;
        if let Some(from) =
            self.ops[receive].peer().filter(|_| self.ops[receive].kind != Kind::Peek)
        {
            self.acknowledge(from, send);
        }
        self.finish_receive(receive);
    }

    /// Whether [`read_from_absent_senders`](Self::read_from_absent_senders) may have work to do.
    pub fn may_read(&self) -> bool {
        !self.readable.is_empty()
    }

    /// Reads the payloads of senders that have streamed nothing since the last call. Returns
    /// whether it read any.
    pub fn read_from_absent_senders(&mut self, wire: &impl Wire) -> bool {
        let (mut readable, mut allowed) = (std::mem::take(&mut self.readable), LONGEST_READ);
        readable.retain_mut(|(id, looks)| {
            let op = self.ops.get(*id).filter(|op| op.state == State::Fetching);
            let Some((from, region)) = op.and_then(|op| Some((op.peer()?, op.region))) else {
                return false;
            };
            let peer = &self.peers[from.index()];
            *looks = if peer.streaming { 1 } else { *looks + 1 };
            let patience = if peer.was_away { u32::from(!peer.is_away) } else { FIRST_LOOKS };
            if *looks <= patience || allowed == 0 {
                return true;
            }
            let extra = self.ops.extra_mut(*id);
            let range = extra.missing.end - extra.missing.len().min(allowed)..extra.missing.end;
            let read = |buffer| wire.read(from, extra.remote.0, buffer, range.clone(), &region);
            if !extra.remote_buffer.is_some_and(read) {
                return false;
            }
            let peer = &mut self.peers[from.index()];
            (peer.was_away, peer.is_away) = (true, true);
            (extra.missing.end, allowed) = (range.start, allowed - range.len());
            if extra.missing.is_empty() {
                self.stop_fetching(*id);
            }
            true
        });
        for from in readable.iter().filter_map(|&(id, _)| self.ops.get(id)?.peer()) {
            self.peers[from.index()].streaming = false;
        }
        self.readable = readable;
        allowed < LONGEST_READ
    }
}
