//! What each frame from a peer does. Every length and name in it is checked before it is used.

use std::sync::Arc;

use super::frame::{Header, Withdrawal};
use super::message::{Body, Message};
use super::operation::{OpId, State};
use super::peer::{Assembly, PeerState, Sink};
use super::{Chore, Protocol};
use crate::buffer::Part;
use crate::envelope::{Envelope, Label};
use crate::transport::{Departure, Events, MAX_FRAME_HEADER, Pools};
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

    fn begin_frame(
        &mut self,
        from: Rank,
        start: &[u8],
        missing: usize,
    ) -> Option<[u8; MAX_FRAME_HEADER]> {
        let rest = self.on_frame_start(from, start, missing)?.unwrap_or_else(|violation| {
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
        self.fill_in_place(from, header, len, fill);
    }

    fn placed(&mut self, token: u64, is_whole: bool) {
        self.on_placed(OpId(token), is_whole);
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
                if self.ops.state_with(send, from) == Some(State::Placed) =>
            {
                self.chores.push_back(Chore::Answered(send, header));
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
                self.arrive(Message::new(envelope, label.len, OpId::NONE, body));
            }
            Header::Cts { send, receive, start, end, delivery } => {
                self.on_cts(from, (send, receive), start..end, delivery)?
            }
            Header::Data { receive } => self.on_data(from, receive, payload)?,
            Header::Ack { send } => {
                use State::{Announced, Served, Serving, Unacknowledged};
                let state = self.ops.state_with(send, from);
                if matches!(state, Some(Unacknowledged | Announced | Serving | Served)) {
                    self.finish(send);
                }
            }
            Header::Retract { label, send } => self.on_retract(label.sent_by(from), send),
            Header::Abandon { id, why } => {
                if self.ops.state_with(id, from).is_some() {
                    self.chores.push_back(Chore::Abandoned(id, why));
                }
            }
            Header::Credit(bytes) => self.on_credit(from, bytes),
            Header::Reclaim => self.on_reclaim(from),
            Header::Return(bytes) => self.on_return(from, bytes)?,
            Header::Closing => self.on_closing(from),
            Header::PoolFull => self.on_pool_full(from),
            Header::Notice(notice) => self.on_notice(from, notice),
            Header::Token(lap) => self.on_token(lap, payload)?,
        }
        Ok(self.counts.served != served)
    }

    #[inline(always)]
    pub(super) fn begin_message(
        &mut self,
        from: Rank,
        label: Label,
    ) -> Result<Envelope, Violation> {
        let peer = &mut self.peers[from.index()];
        if peer.assembly.is_some() {
            return Err("a message inside another");
        }
        peer.messages_received += 1;
        Ok(label.sent_by(from))
    }

    pub(super) fn on_first(
        &mut self,
        from: Rank,
        label: Label,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let envelope = self.begin_message(from, label)?;
        self.hold(from, label.len)?;
        let into = match self
            .posted
            .find(&self.ops.all, &envelope)
            .map(|slot| self.ops.all[slot as usize].id)
        {
            Some(id) if self.bind(id, &envelope, label.len, false) => {
                self.ops[id].state = State::Filling;
                Sink::Receive(id)
            }
            _ => Sink::Buffer(self.spares.take(label.len).ok_or("more than there is memory for")?),
        };
        self.peers[from.index()].assembly = Some(Assembly { label, arrived: 0, into }.into());
        self.on_more(from, payload)
    }

    pub(super) fn on_more(&mut self, from: Rank, payload: &[u8]) -> Result<(), Violation> {
        let slot = &mut self.peers[from.index()].assembly;
        let assembly = slot.as_mut().ok_or("a fragment of no message")?;
        if payload.len() > assembly.label.len - assembly.arrived {
            return Err("more bytes than its message has");
        }
        let is_filling = |id| self.ops.state_with(id, from) == Some(State::Filling);
        match &mut assembly.into {
            Sink::Buffer(buffer) => buffer.extend_from_slice(payload),
            &mut Sink::Receive(id) if is_filling(id) => {
                self.ops[id].region.write(assembly.arrived, payload)
            }
            Sink::Receive(_) => {}
        }
        self.advance_assembly(from, payload.len());
        Ok(())
    }

    /// Notes that `len` more bytes of the message that `First` began have been stored.
    pub(super) fn advance_assembly(&mut self, from: Rank, len: usize) {
        let slot = &mut self.peers[from.index()].assembly;
        slot.iter_mut().for_each(|assembly| assembly.arrived += len);
        match slot.take_if(|it| it.arrived == it.label.len).map(|it| *it) {
            None => {}
            Some(Assembly { label, into: Sink::Buffer(buffer), .. }) => {
                self.arrive(Message::new(
                    label.sent_by(from),
                    label.len,
                    OpId::NONE,
                    Body::Copied(buffer),
                ));
            }
            Some(Assembly { label, into: Sink::Receive(id), .. }) => {
                if self.ops.state_with(id, from) == Some(State::Filling) {
                    self.finish_receive(id);
                }
                self.release(from, label.len);
            }
        }
    }

    fn on_abort(&mut self, from: Rank) -> Result<(), Violation> {
        let assembly = self.peers[from.index()].assembly.take();
        let Assembly { label, into, .. } = *assembly.ok_or("the end of no message")?;
        self.release(from, label.len);
        match into {
            Sink::Receive(id) => self.chores.push_back(Chore::Abandoned(id, Withdrawal::Midway)),
            Sink::Buffer(_) => {
                self.arrive(Message::new(
                    label.sent_by(from),
                    label.len,
                    OpId::NONE,
                    withdrawn_by(from),
                ));
            }
        }
        Ok(())
    }

    /// A message that a receive has matched, or a claim set aside, is past taking back.
    fn on_retract(&mut self, envelope: Envelope, send: OpId) {
        if let Some(slot) = self.unexpected.search(envelope.into(), |it| it.send == send) {
            let message = &mut self.unexpected[slot];
            let (len, body) =
                (message.len, std::mem::replace(&mut message.body, withdrawn_by(envelope.source)));
            message.send = OpId::NONE;
            self.free_body(envelope.source, len, body);
        }
    }

    #[cold]
    pub(super) fn on_violation(&mut self, from: Rank, violation: Violation) -> bool {
        let peer = &mut self.peers[from.index()];
        (peer.state, peer.inject_below) = (PeerState::Expelled, 0);
        self.chores.push_back(Chore::Expel(from, format!("it sent {violation}")));
        true
    }
}

pub(super) fn withdrawn_by(rank: Rank) -> Body {
    Body::Lost(Error::Withdrawn { rank }.into())
}
