//! Moving an announced payload, once a receive wants it.
//!
//! The receiver sends a CTS. The payload then goes by [zero-copy transfer](super::zero_copy), or is
//! streamed in `Data` frames. If the sender is away, a receiver on the same node reads it from the
//! end backwards.
//!
//! Where a round trip is slow, the RTS carries the *head* of the payload, which keeps the link busy
//! until the CTS comes. A head takes credit as an eager message does, so the receiver can keep it.

use std::ops::Range;

use super::frame::{Delivery, Header, Offer, Withdrawal};
use super::inbound::Violation;
use super::message::{Body, Head, Message, cost};
use super::operation::{Listener, OpId, State};
use super::peer::Stream;
use super::{Deferred, Protocol};
use crate::buffer::Part;
use crate::envelope::Label;
use crate::transport::{Class, Wire};
use crate::{Error, Rank, Result};

/// The most bytes that one call reads from senders that are away.
const LONGEST_READ: usize = 4 << 20;
/// A read counts as at least this many, since it takes several system calls.
const SHORTEST_READ: usize = LONGEST_READ / 64;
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
        let mut kept = Head::default();
        if !head.is_empty() {
            if let Some(matched) = self.match_head(from, rts, head, head.len()) {
                return matched.map(drop);
            }
            self.hold(from, head.len())?;
            let mut bytes = self.spares.take(head.len()).ok_or("more than there is memory for")?;
            bytes.extend_from_slice(head);
            kept = Head::new(bytes);
        }
        let envelope = self.begin_message(from, label)?;
        let body = match send {
            OpId::NONE => Body::Lost(Error::Withdrawn { rank: from }.into()),
            _ => Body::Announced(offer, kept),
        };
        let slot = self.arrive(envelope, label.len, send, body);
        if offer.starved {
            self.on_starved(from, label.len, slot);
        }
        Ok(())
    }

    /// Takes an RTS with a head of `head_len` bytes, of which the `start` has come, if a receive
    /// waits that has room for the whole message. Returns the transfer for the rest.
    pub(super) fn match_head(
        &mut self,
        from: Rank,
        (label, send, offer): (Label, OpId, Offer),
        start: &[u8],
        head_len: usize,
    ) -> Option<Result<OpId, Violation>> {
        if head_len > label.len || send == OpId::NONE || self.peers[from.index()].unassembled > 0 {
            return Some(Err("the head of no message"));
        }
        let envelope = label.sent_by(from);
        let slot = self.posted.find(&self.ops.all, &envelope)?;
        let op = &self.ops.all[slot as usize];
        (op.allocate.is_some() || op.region.len() >= label.len).then_some(())?;
        let receive = self.bind_on_arrival(slot, &envelope, label.len)?;
        self.peers[from.index()].messages_received += 1;
        self.owe(from, head_len);
        if start.len() == head_len {
            return Some(Ok(self.fetch_for(receive, (send, offer), start)));
        }
        // The rest of the head comes as if it had been asked for, and the CTS need not wait for it.
        let transfer = self.transfer_to_receive(receive, send, label.len);
        let delivery = Delivery::Stream;
        self.answer(
            from,
            Header::Cts { send, transfer, start: head_len, end: label.len, delivery },
        );
        Some(self.on_data(from, transfer, start).map(|()| transfer))
    }

    /// Starts to get an announced payload for the receive that has matched it.
    #[inline(never)]
    pub(super) fn fetch_for(
        &mut self,
        id: OpId,
        (send, offer): (OpId, Offer),
        head: &[u8],
    ) -> OpId {
        let op = &self.ops[id];
        let transfer = self.transfer_to_receive(id, send, op.message.len.min(op.region.len()));
        self.fetch(transfer, offer, head);
        transfer
    }

    /// Starts to get the payload of a queued message, for which the budget has been charged.
    pub(super) fn fetch_payload(&mut self, slot: u32) {
        let Message { envelope, len, send, .. } = self.unexpected[slot];
        let Some(transfer) = self.transfer_to_store(envelope, send, len) else {
            return self.release(envelope.source, len);
        };
        self.ops[transfer].listener = Listener::Message(slot);
        let message = &mut self.unexpected[slot];
        message.send = OpId::NONE;
        let body = std::mem::replace(&mut message.body, Body::Arriving(transfer));
        if let Body::Announced(offer, head) = &body {
            self.fetch(transfer, *offer, head.bytes());
            if !head.bytes().is_empty() {
                self.free_body(envelope.source, len, body);
            }
        }
    }

    /// Starts to get the first `len` bytes of an announced message, which stays on offer.
    pub(super) fn fetch_head(&mut self, slot: u32, len: usize) -> Result<OpId> {
        let Message { envelope, send, body: Body::Announced(offer, _), .. } = self.unexpected[slot]
        else {
            unreachable!("only an announced message has a head")
        };
        let transfer = self.transfer_to_store(envelope, send, len);
        let transfer = transfer.ok_or_else(|| Error::no_memory_for(len))?;
        self.ops[transfer].listener = Listener::Head(slot);
        self.fetch(transfer, offer, &[]);
        Ok(transfer)
    }

    fn fetch(&mut self, transfer: OpId, offer: Offer, head: &[u8]) {
        let region = self.ops[transfer].region;
        if !head.is_empty() {
            region.write(0, head);
        }
        let extra = self.ops.extra_mut(transfer);
        extra.missing.start = head.len().min(extra.missing.end);
        extra.remote_buffer = offer.buffer.filter(|_| !region.is_consumed());
        self.deferred.push_back(Deferred::Request { transfer, may_skip_frames: offer.contiguous });
    }

    /// Whether the message in `slot` is the one that `send` announced, and `from` still has its payload.
    pub(super) fn is_announced(&self, slot: u32, from: Rank, send: OpId) -> bool {
        self.unexpected.get(slot).is_some_and(|it| it.is_announced_by(from, send))
    }

    /// Sends the CTS for all that `transfer` lacks.
    pub(super) fn request(&mut self, wire: &mut impl Wire, transfer: OpId, may_skip_frames: bool) {
        let op = self.ops.get(transfer).filter(|op| op.state == State::Fetching);
        let Some((from, listener)) = op.and_then(|op| Some((op.peer()?, op.listener))) else {
            return;
        };
        if let Some(error) = self.peers[from.index()].error() {
            return self.fail(transfer, error.clone());
        } else if !self.connect_or_expel(wire, from) {
            return;
        }
        let extra = self.ops.extra_mut(transfer);
        let (send, Range { start, end }) = (extra.partner, extra.missing.clone());
        if start == end {
            return self.finish_unseen(transfer);
        } else if extra.remote_buffer.is_some() && !matches!(listener, Listener::Message(_)) {
            self.readable.push_back((transfer, 0));
        }
        let delivery = if matches!(listener, Listener::Head(_)) {
            Delivery::Peek
        } else {
            let tag =
                may_skip_frames.then(|| self.post_zero_copy_receive(wire, transfer, start..end));
            tag.flatten().map_or(Delivery::Stream, Delivery::ZeroCopy)
        };
        self.answer(from, Header::Cts { send, transfer, start, end, delivery });
    }

    /// A send that has been served gets a second CTS if its zero-copy transfer has failed.
    pub(super) fn on_cts(
        &mut self,
        from: Rank,
        (send, transfer): (OpId, OpId),
        part: Range<usize>,
        delivery: Delivery,
    ) -> Result<(), Violation> {
        let state = self.ops.state_with(send, from);
        if !matches!(state, Some(State::Announced | State::Served)) {
            self.answer(from, Header::Abandon { id: transfer, why: Withdrawal::Early });
            return Ok(());
        }
        let (region, peek) = (self.ops[send].region, delivery == Delivery::Peek);
        // A send has only one zero-copy transfer, so that no late report can be taken for a newer
        // transfer's.
        let can_skip_frames =
            state == Some(State::Announced) && !part.is_empty() && region.contiguous(0).is_some();
        if part.end > region.len() || matches!(delivery, Delivery::ZeroCopy(_)) && !can_skip_frames
        {
            return Err("a CTS for what was not announced");
        }
        if !peek {
            self.ops[send].state = State::Serving;
            self.ops.extra_mut(send).partner = transfer;
        }
        if let Delivery::ZeroCopy(tag) = delivery {
            self.ops[send].state = State::ZeroCopy;
            self.deferred.push_back(Deferred::ZeroCopy { send, part, tag });
            return Ok(());
        } else if part.is_empty() {
            // The CTS shows that the RTS has left, but the end of its head may not have.
            let extra = self.ops.extra_mut(send);
            match (extra.missing.start, extra.rts_frame) {
                (0, _) => self.finish(send),
                (_, rts_frame) => self.sent_by(from, send, rts_frame),
            }
        } else {
            let stream = Stream { send, transfer, sent: part.start, len: part.end, peek };
            self.peers[from.index()].streams.push_back(stream);
        }
        self.add_to_backlog(from);
        Ok(())
    }

    /// Sends the next frame of the oldest requested payload. `None` if there is none, or no room.
    #[inline]
    pub(super) fn advance_stream(&mut self, wire: &mut impl Wire, to: Rank) -> Option<()> {
        let &Stream { send, transfer, sent, len: total, peek } =
            self.peers[to.index()].streams.front()?;
        if matches!(self.ops.state_with(send, to), Some(State::Announced | State::Serving)) {
            let (payload, len) = (self.ops[send].region, self.fragment(wire, to, total, sent));
            self.emit(
                wire,
                to,
                Class::Data,
                Header::Data { transfer }.with(payload.part(sent, len)),
            )?;
            if sent + len < total {
                self.peers[to.index()].streams[0].sent += len;
                return Some(());
            }
            if !peek {
                self.sent(to, send);
            }
        } else {
            let abandon = Header::Abandon { id: transfer, why: Withdrawal::Midway };
            self.emit(wire, to, Class::Control, abandon.with(Part::EMPTY))?;
        }
        self.peers[to.index()].streams.pop_front().map(drop)
    }

    /// Whether [`read_from_absent_senders`](Self::read_from_absent_senders) may have work to do.
    pub fn may_read(&self) -> bool {
        !self.readable.is_empty()
    }

    /// Reads the payloads of senders that have streamed nothing since the last call. Returns
    /// whether it read any.
    pub fn read_from_absent_senders(&mut self, wire: &impl Wire) -> bool {
        let (mut waiting, mut allowed) = (Vec::new(), LONGEST_READ);
        while allowed > 0
            && let Some((id, looks)) = self.readable.pop_front()
        {
            let op = self.ops.get(id).filter(|op| op.state == State::Fetching);
            let Some((from, region)) = op.and_then(|op| Some((op.peer()?, op.region))) else {
                continue;
            };
            let (peer, extra) = (&mut self.peers[from.index()], self.ops.extra_mut(id));
            let looks = if peer.streaming { 1 } else { looks + 1 };
            if looks > if peer.was_away { u32::from(!peer.is_away) } else { FIRST_LOOKS } {
                let range = extra.missing.end - extra.missing.len().min(allowed)..extra.missing.end;
                let read =
                    |buffer| wire.read(from, extra.partner.0, buffer, range.clone(), &region);
                if !extra.remote_buffer.is_some_and(read) {
                    continue;
                }
                (peer.was_away, peer.is_away, extra.missing.end) = (true, true, range.start);
                allowed = allowed.saturating_sub(range.len().max(SHORTEST_READ));
                if extra.missing.is_empty() {
                    self.finish_unseen(id);
                }
            }
            waiting.push((from, (id, looks)));
        }
        for (from, entry) in waiting.into_iter().rev() {
            self.peers[from.index()].streaming = false;
            self.readable.push_front(entry);
        }
        allowed < LONGEST_READ
    }
}
