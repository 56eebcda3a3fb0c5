//! What each frame from a peer does. Every length and name in it is checked before it is used.

use std::sync::Arc;

use super::completion::Event;
use super::frame::Header;
use super::message::Body;
use super::operation::{Listener, OpId, State};
use super::peer::PeerState;
use super::{Deferred, Protocol};
use crate::buffer::Part;
use crate::envelope::{Envelope, Label};
use crate::transport::{Departure, Events, MAX_FRAME_HEADER, Pools, Wire};
use crate::{Error, Rank, Result};

/// What a peer sent that broke the protocol.
pub(super) type Violation = &'static str;

impl Events for Protocol {
    /// Frames are best left in the transport until they are wanted: that saves a copy, and keeps their
    /// sender from running away. So a poll stops once a caller that waits has been served. If
    /// anything else has finished, it stops where it runs out of receives to fill.
    #[inline(always)]
    fn frame(&mut self, from: Rank, frame: &[u8], pools: Option<&mut Pools>) -> bool {
        !self.on_frame(from, frame, pools)
    }

    /// A long frame is taken while it arrives, so that a stream can be read straight into a
    /// receive's buffer. It becomes two frames: one for its start, and one for the rest.
    fn begin_frame(
        &mut self,
        from: Rank,
        start: &[u8],
        missing: usize,
    ) -> Option<[u8; MAX_FRAME_HEADER]> {
        let (header, payload) = Header::read_start(start, missing)?;
        let (len, more) = (payload.len() + missing, |_| Header::More);
        let rest = match header {
            _ if self.peers[from.index()].is_ignored() => Ok(Header::More),
            Header::Eager(label) => self.on_first(from, Label { len, ..label }, payload).map(more),
            Header::First(label) => self.on_first(from, label, payload).map(more),
            Header::More => self.on_more(from, payload).map(more),
            Header::Data { transfer } => self.on_data(from, transfer, payload).map(|()| header),
            // A head that no receive waits for is kept in the budget, once it is whole.
            Header::Rts { label, send, offer } => self
                .match_head(from, (label, send, offer), payload, len)?
                .map(|transfer| Header::Data { transfer }),
            _ => return None,
        };
        let rest = rest.unwrap_or_else(|violation| {
            self.on_violation(from, violation);
            Header::More
        });
        let mut header = [0; MAX_FRAME_HEADER];
        rest.with(Part::EMPTY).write(&mut header);
        Some(header)
    }

    fn fill_frame(
        &mut self,
        from: Rank,
        header: &[u8; MAX_FRAME_HEADER],
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) {
        let peer = &mut self.peers[from.index()];
        let (transfer, is_eager) = match Header::read_start(header, len) {
            _ if peer.is_ignored() => return,
            Some((Header::More, _)) if len <= peer.unassembled => (peer.assembly, true),
            Some((Header::Data { transfer }, _)) => (transfer, false),
            _ => return,
        };
        if let Some((region, at, room)) = self.next_part(from, transfer)
            && len <= room
            && let Some(filled) = region.fill(at, len, fill)
        {
            self.peers[from.index()].unassembled -= if is_eager { filled } else { 0 };
            self.advance_transfer(transfer, filled);
        }
    }

    fn zero_copy_ended(&mut self, token: u64, is_whole: bool) {
        self.on_zero_copy_end(OpId(token), is_whole);
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.on_departure(peer, host, how);
    }
}

impl Protocol {
    /// Returns whether a poll had better stop here.
    #[inline(always)]
    fn on_frame(&mut self, from: Rank, frame: &[u8], pools: Option<&mut Pools>) -> bool {
        let peer = &mut self.peers[from.index()];
        match Header::read_eager(frame) {
            Some((label, payload)) if peer.is_between_messages() => {
                peer.messages_received += 1;
                let (envelope, payload) = (label.sent_by(from), Part::Bytes(payload));
                self.fill_receive(envelope, OpId::NONE, payload)
                    .unwrap_or_else(|found| self.on_unready(from, frame, found))
            }
            _ => self
                .on_other_frame(from, frame, pools)
                .unwrap_or_else(|it| self.on_violation(from, it)),
        }
    }

    /// Reads an eager frame again, so that the usual case need not keep its parts in memory.
    #[inline(never)]
    fn on_unready(&mut self, from: Rank, frame: &[u8], found: Option<u32>) -> bool {
        let (label, payload) = Header::read_eager(frame).expect("it has been read once");
        let outcome =
            self.arrive_unready(label.sent_by(from), found, OpId::NONE, Part::Bytes(payload));
        outcome.unwrap_or_else(|violation| self.on_violation(from, violation))
    }

    #[inline(never)]
    fn on_other_frame(
        &mut self,
        from: Rank,
        frame: &[u8],
        pools: Option<&mut Pools>,
    ) -> Result<bool, Violation> {
        if self.peers[from.index()].is_ignored() {
            return Ok(false);
        }
        let (header, payload) = Header::read(frame).ok_or("a malformed frame")?;
        self.on_header(from, header, payload, pools)
    }

    #[inline(always)]
    pub(super) fn on_header(
        &mut self,
        from: Rank,
        header: Header,
        payload: &[u8],
        pools: Option<&mut Pools>,
    ) -> Result<bool, Violation> {
        let served = self.counts.served;
        match header {
            Header::Cts { send, .. } | Header::Ack { send }
                if self.ops.state_with(send, from) == Some(State::ZeroCopy) =>
            {
                self.deferred.push_back(Deferred::Frame(from, header));
            }
            Header::Eager(_) => return Err("a message inside another"),
            Header::Sync { label, send } => {
                let envelope = self.begin_message(from, label)?;
                return self.arrive_eager(envelope, send, Part::Bytes(payload));
            }
            Header::First(label) => self.on_first(from, label, payload)?,
            Header::More => self.on_more(from, payload)?,
            Header::Abort => self.on_abort(from)?,
            Header::Rts { label, send, offer } => {
                self.on_rts(from, (label, send, offer), payload)?
            }
            Header::Loan { label, offset } => {
                let envelope = self.begin_message(from, label)?;
                let block = pools.ok_or("a loan from another node")?.open(from, offset, label.len);
                let body = block.map_or_else(|error| Body::Lost(error.into()), Body::Lent);
                self.arrive(envelope, label.len, OpId::NONE, body);
            }
            Header::Cts { send, transfer, start, end, delivery } => {
                self.on_cts(from, (send, transfer), start..end, delivery)?
            }
            Header::Data { transfer } => self.on_data(from, transfer, payload)?,
            Header::Ack { send } => {
                use State::{Announced, Served, Serving, Unacknowledged};
                let state = self.ops.state_with(send, from);
                if matches!(state, Some(Unacknowledged | Announced | Serving | Served)) {
                    self.finish(send);
                }
            }
            Header::Retract { label, send } => {
                // A message that a receive has matched, or a claim set aside, is past taking back.
                let pattern = label.sent_by(from).into();
                if let Some(slot) = self.unexpected.search(pattern, |it| it.send == send) {
                    self.lose_message(slot, Error::Withdrawn { rank: from });
                    // It keeps its place, but out of the way of the next such search.
                    self.unexpected.move_back(slot, label.context);
                }
            }
            Header::Abandon { .. } => self.deferred.push_back(Deferred::Frame(from, header)),
            Header::Credit(bytes) => self.on_credit(from, bytes),
            Header::Reclaim => self.on_reclaim(from),
            Header::Return(bytes) => self.on_return(from, bytes)?,
            Header::Closing => self.on_closing(from),
            Header::PoolFull => self.on_pool_full(from),
            Header::Notice(notice) => {
                // Like a token, a notice is no sign of progress.
                self.detector.arrivals += 1;
                if notice.subject.is_about_revocation() {
                    self.revocations.push((from, notice));
                    self.wake_recovery();
                } else {
                    self.completions.push_front(Event::Notice(Box::new((from, notice))));
                }
            }
            Header::Token(lap) => self.on_token(lap, payload)?,
        }
        Ok(self.counts.served != served)
    }

    /// Acts on a frame that needs the transport, or that this rank has sent to itself.
    pub(super) fn on_deferred_frame(&mut self, wire: &mut impl Wire, from: Rank, header: Header) {
        match header {
            Header::Abandon { id, why } => return self.on_abandoned(wire, from, id, why),
            // The receiver's answer has overtaken the transport's own report.
            Header::Cts { send, .. } | Header::Ack { send } => {
                self.cancel_zero_copy(wire, send, true);
                self.on_zero_copy_end(send, false);
            }
            _ => {}
        }
        if let Err(violation) = self.on_header(from, header, &[], None) {
            self.on_violation(from, violation);
        }
    }

    #[inline(always)]
    pub(super) fn begin_message(
        &mut self,
        from: Rank,
        label: Label,
    ) -> Result<Envelope, Violation> {
        let peer = &mut self.peers[from.index()];
        if peer.unassembled > 0 {
            return Err("a message inside another");
        }
        peer.messages_received += 1;
        Ok(label.sent_by(from))
    }

    fn on_first(&mut self, from: Rank, label: Label, payload: &[u8]) -> Result<(), Violation> {
        let (envelope, len) = (self.begin_message(from, label)?, label.len);
        self.hold(from, len)?;
        let found = self.posted.find(&self.ops.all, &envelope);
        let transfer;
        if let Some(receive) = found.and_then(|slot| self.bind_on_arrival(slot, &envelope, len)) {
            transfer = self.transfer_to_receive(receive, OpId::NONE, len);
            self.release(from, len);
        } else {
            let store = self.transfer_to_store(envelope, OpId::NONE, len);
            transfer = store.ok_or("more than there is memory for")?;
            let slot = self.enqueue(envelope, len, OpId::NONE, Body::Arriving(transfer));
            self.ops[transfer].listener = Listener::Message(slot);
            self.offer(slot);
        }
        let peer = &mut self.peers[from.index()];
        (peer.assembly, peer.unassembled) = (transfer, len);
        self.on_more(from, payload)
    }

    fn on_more(&mut self, from: Rank, payload: &[u8]) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        let left = peer.unassembled.checked_sub(payload.len()).filter(|_| peer.unassembled > 0);
        peer.unassembled = left.ok_or("more bytes than its message has")?;
        let transfer = peer.assembly;
        self.on_data(from, transfer, payload)
    }

    fn on_abort(&mut self, from: Rank) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        let transfer = peer.assembly;
        if std::mem::take(&mut peer.unassembled) == 0 {
            return Err("the end of no message");
        } else if !self.is_finished(transfer) {
            self.fail(transfer, Error::Withdrawn { rank: from });
        }
        Ok(())
    }

    #[cold]
    pub(super) fn on_violation(&mut self, from: Rank, violation: Violation) -> bool {
        let peer = &mut self.peers[from.index()];
        (peer.state, peer.inject_below) = (PeerState::Expelled, 0);
        self.deferred.push_back(Deferred::Expel(from, format!("it sent {violation}")));
        true
    }
}
