//! Moving an announced payload, once a receive wants it.
//!
//! The receiver sends a CTS. The payload is then placed by the transport, or streamed in `Data`
//! frames. If the sender is away, a receiver on the same node reads it from the end backwards.
//!
//! Where a round trip is slow and receives have been waiting for their messages, the RTS carries the
//! start of the payload. If no receive waits for it after all, that is dropped and sent again.

use super::frame::{Delivery, Header, Offer};
use super::inbound::Violation;
use super::operation::{Kind, Listener, OpId, State};
use super::peer::Stream;
use super::{Chore, Protocol};
use crate::buffer::Part;
use crate::envelope::Envelope;
use crate::transport::{Class, Placement, Transport};
use crate::{Error, Rank};

/// The most bytes that one call reads from senders that are away.
const LONGEST_READ: usize = 4 << 20;
/// How many looks for absent senders a peer is given until it has once been found away. The ring
/// is faster for a sender that has only lost its CPU for a moment.
const FIRST_LOOKS: u32 = 32;
/// After how many RTS in a row that a receive was waiting for the next one carries payload.
const CARRY_AFTER: u8 = 2;

impl Protocol {
    /// How much of a payload of `len` bytes goes with its RTS. `None` if none of such a one does.
    pub(super) fn len_carried(
        &self,
        wire: &mut impl Transport,
        to: Rank,
        len: usize,
    ) -> Option<usize> {
        let peer = &self.peers[to.index()];
        let most = if peer.awaited_rts < CARRY_AFTER { 0 } else { peer.link.max_payload };
        (1..peer.link.place_from).contains(&len).then(|| wire.room_to_carry(to, len.min(most)))?
    }

    /// Matches an RTS that may carry payload, if a receive is waiting that takes all `len` bytes.
    pub(super) fn take_carried(
        &mut self,
        envelope: &Envelope,
        len: usize,
        send: OpId,
    ) -> Option<OpId> {
        let op = &self.ops.all[self.posted.find(&self.ops.all, envelope)? as usize];
        let (receive, is_cut) = (op.id, op.kind == Kind::Receive && op.region.len() < len);
        if is_cut || !self.bind(receive, envelope, len, false) {
            return None;
        }
        self.ops[receive].state = State::Fetching;
        let extra = self.ops.extra_mut(receive);
        (extra.remote, extra.missing) = (send, 0..len);
        self.answer(envelope.source, Header::Cts { send, receive, len, delivery: Delivery::Rest });
        Some(receive)
    }

    /// Starts to get the payload that `send` has announced, for the receive that has matched it.
    #[inline(never)]
    pub(super) fn fetch(&mut self, receive: OpId, send: OpId, offer: Offer) {
        let op = &mut self.ops[receive];
        let from = op.peer().expect("a matched receive has a peer");
        let (buffer, wanted, peek) = (op.region, op.wanted(), op.kind == Kind::Peek);
        if let Some(error) = self.peers[from.index()].error() {
            self.fail(receive, error.clone());
        } else if from != self.me {
            op.state = State::Fetching;
            let remote = offer.buffer.filter(|_| !buffer.is_consumed());
            let extra = self.ops.extra_mut(receive);
            (extra.remote, extra.missing, extra.remote_buffer) = (send, 0..wanted, remote);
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

    pub(super) fn request(&mut self, wire: &mut impl Transport, receive: OpId, offer: Offer) {
        let from =
            self.ops.get(receive).filter(|op| op.state == State::Fetching).and_then(|op| op.peer());
        let Some(from) = from.filter(|&from| self.connect_or_expel(wire, from)) else { return };
        let send = self.ops.extra_mut(receive).remote;
        let op = &mut self.ops[receive];
        let len = op.wanted();
        if len == 0 {
            return self.stop_fetching(receive);
        }
        let placeable = offer.contiguous && op.region.contiguous(len).is_some();
        let delivery = if op.kind == Kind::Peek {
            Delivery::Peek
        } else if placeable && len >= self.peers[from.index()].link.place_from {
            op.state = State::Placed;
            Placement::start(wire, (from, send.0, receive.0), (&op.region, len), true);
            Delivery::Place
        } else {
            Delivery::Stream
        };
        if offer.buffer.is_some() {
            self.readable.push((receive, 0));
        }
        self.answer(from, Header::Cts { send, receive, len, delivery });
    }

    pub(super) fn on_cts(
        &mut self,
        from: Rank,
        (send, receive): (OpId, OpId),
        len: usize,
        delivery: Delivery,
    ) -> Result<(), Violation> {
        if self.ops.state_with(send, from) != Some(State::Announced) {
            self.answer(from, Header::Abandon { id: receive, closing: false });
            return Ok(());
        }
        let is_rest = delivery == Delivery::Rest;
        let sent = if is_rest { self.ops.extra_mut(send).missing.start } else { 0 };
        let (region, peer) = (self.ops[send].region, &mut self.peers[from.index()]);
        peer.awaited_rts = if is_rest { peer.awaited_rts.saturating_add(1) } else { 0 };
        let placeable = region.contiguous(len).is_some() && len >= peer.link.place_from;
        if !(1..=region.len()).contains(&len) || delivery == Delivery::Place && !placeable {
            return Err("a CTS for what was not announced");
        }
        let peek = delivery == Delivery::Peek;
        if !peek {
            self.ops[send].state = State::Serving;
            self.ops.extra_mut(send).remote = receive;
        }
        if delivery == Delivery::Place {
            self.chores.push_back(Chore::Place { send, len });
            return Ok(());
        } else if sent < len {
            peer.streams.push_back(Stream { send, receive, sent, len, peek });
        } else {
            let rts_frame = self.ops.extra_mut(send).rts_frame;
            self.sent_by(from, send, rts_frame);
        }
        self.add_to_backlog(from);
        Ok(())
    }

    pub(super) fn place(&mut self, wire: &mut impl Transport, send: OpId, len: usize) {
        if let Some(op) = self.ops.get_mut(send).filter(|op| op.state == State::Serving)
            && let Some(to) = op.peer()
        {
            op.state = State::Placed;
            Placement::start(wire, (to, send.0, send.0), (&op.region, len), false);
        }
    }

    /// Sends the next frame of the oldest requested payload. `None` if there is none, or no room.
    #[inline]
    pub(super) fn advance_stream(&mut self, wire: &mut impl Transport, to: Rank) -> Option<()> {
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
            let abandon = Header::Abandon { id: receive, closing: false };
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

    /// Finishes a receive that has all it wants, and tells a sender that has not sent all of that.
    fn stop_fetching(&mut self, receive: OpId) {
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
    pub fn read_from_absent_senders(&mut self, wire: &impl Transport) -> bool {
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
