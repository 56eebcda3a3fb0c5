//! What each frame from a peer does. Every length and name in it is checked before it is used.

use std::sync::Arc;

use super::frame::{Delivery, Header, Label};
use super::operation::{OpId, State, Target};
use super::peer::{Assembly, PeerState, Sink, Stream};
use super::unexpected::{Body, Unexpected, cost};
use super::{Chore, Protocol};
use crate::envelope::Envelope;
use crate::transport::{Departure, Events};
use crate::{Error, Rank, Result};

/// How a peer broke the protocol.
type Violation = &'static str;

impl Events for Protocol {
    #[inline(always)]
    fn frame(&mut self, from: Rank, frame: &[u8]) {
        if self.fill_oldest_receive(from, frame).is_none()
            && let Err(violation) = self.on_frame(from, frame)
        {
            self.on_violation(from, violation);
        }
    }

    fn placed(&mut self, token: u64, outcome: Result<()>) {
        let id = OpId(token);
        match (self.ops.get(id).filter(|op| op.state == State::Placed), outcome) {
            (None, _) => {}
            (Some(op), Ok(())) if op.sending => self.ops.succeed(id),
            (Some(_), Ok(())) => self.ops.filled(id),
            (Some(_), Err(error)) => {
                self.tell_peer_of_withdrawal(id);
                self.ops.fail(id, error);
            }
        }
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.on_departure(peer, host, how);
    }
}

impl Protocol {
    /// The commonest case by far: a whole message that exactly fills the oldest posted receive.
    #[inline(always)]
    fn fill_oldest_receive(&mut self, from: Rank, frame: &[u8]) -> Option<()> {
        let (Label { context, tag, len }, payload) = Header::read_whole(frame)?;
        let envelope = Envelope { context, tag, source: from };
        let (slot, posted) = self.posted.oldest()?;
        let (id, peer) = (posted.op, &mut self.peers[from.index()]);
        let op = &mut self.ops[id];
        let fills = matches!(op.target, Target::Buffer) && op.region.len() == len;
        if !(fills && posted.pattern.matches(&envelope) && peer.is_between_messages()) {
            return None;
        }
        op.region.write(0, payload);
        op.record_match(&envelope, len);
        peer.messages_received += 1;
        self.ops.succeed(id);
        self.posted.remove(slot);
        self.return_credit(from, len);
        Some(())
    }

    #[inline(always)]
    fn on_whole(&mut self, from: Rank, label: Label, payload: &[u8]) -> Result<(), Violation> {
        let envelope = self.begin_message(from, label)?;
        if let Some(id) = self.match_posted(&envelope, label.len, |_| false) {
            self.ops[id].region.write(0, payload);
            self.ops.filled(id);
            self.return_credit(from, label.len);
        } else {
            self.hold(from, label.len)?;
            let body = self.spares.body_for(label.len);
            let slot = self.unexpected.push(Unexpected { envelope, len: label.len, body });
            self.unexpected.get_mut(slot).fill(payload);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_frame(&mut self, from: Rank, frame: &[u8]) -> Result<(), Violation> {
        if self.peers[from.index()].is_ignored() {
            return Ok(());
        }
        let (header, payload) = Header::read(frame).ok_or("a malformed frame")?;
        match header {
            Header::Whole(label) => self.on_whole(from, label, payload)?,
            Header::First(label) => self.on_first(from, label, payload)?,
            Header::More => self.on_more(from, payload)?,
            Header::Abort => self.on_abort(from)?,
            Header::Announce { label, send, contiguous } => {
                let body = match send {
                    OpId::NONE => Body::Lost(Error::Withdrawn { rank: from }),
                    _ => Body::Announced { send, contiguous },
                };
                let envelope = self.begin_message(from, label)?;
                self.arrive(Unexpected { envelope, len: label.len, body });
            }
            Header::Loan { label, offset } => {
                let envelope = self.begin_message(from, label)?;
                let body =
                    self.pools.open(from, offset, label.len).map_or_else(Body::Lost, Body::Lent);
                self.arrive(Unexpected { envelope, len: label.len, body });
            }
            Header::Pull { send, receive, len, delivery } => {
                self.on_pull(from, (send, receive), len, delivery)?;
            }
            Header::Data { receive } => self.on_data(from, receive, payload)?,
            Header::Refuse { receive } => self.on_withdrawal(from, receive, &[State::Pulling]),
            Header::Abandon { send } => {
                self.on_withdrawal(from, send, &[State::Announced, State::Serving]);
            }
            Header::Credit(bytes) => {
                let peer = &mut self.peers[from.index()];
                let credit = peer.credit.checked_add(bytes).filter(|&c| c <= peer.link.allowance);
                peer.credit = credit.ok_or("more credit than was taken")?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn begin_message(&mut self, from: Rank, label: Label) -> Result<Envelope, Violation> {
        let peer = &mut self.peers[from.index()];
        if peer.assembly.is_some() {
            return Err("a message inside another");
        }
        peer.messages_received += 1;
        Ok(Envelope { context: label.context, tag: label.tag, source: from })
    }

    fn on_first(&mut self, from: Rank, label: Label, payload: &[u8]) -> Result<(), Violation> {
        let envelope = self.begin_message(from, label)?;
        self.hold(from, label.len)?;
        let into = match self.match_posted(&envelope, label.len, |_| false) {
            Some(id) => {
                self.ops[id].state = State::Filling;
                Sink::Receive(id)
            }
            None => Sink::Buffer(self.spares.take(label.len).unwrap_or_default()),
        };
        self.peers[from.index()].assembly = Some(Assembly { label, arrived: 0, into });
        self.on_more(from, payload)
    }

    fn on_more(&mut self, from: Rank, payload: &[u8]) -> Result<(), Violation> {
        let slot = &mut self.peers[from.index()].assembly;
        let assembly = slot.as_mut().ok_or("a fragment of no message")?;
        if payload.len() > assembly.label.len - assembly.arrived {
            return Err("more bytes than its message has");
        }
        match &mut assembly.into {
            Sink::Buffer(buffer) => buffer.extend_from_slice(payload),
            Sink::Receive(id) => {
                if let Some(op) = self.ops.expecting(*id, from, State::Filling) {
                    op.region.write_fragment(assembly.arrived, payload);
                }
            }
        }
        assembly.arrived += payload.len();
        let Some(Assembly { label, into, .. }) = slot.take_if(|it| it.arrived == it.label.len)
        else {
            return Ok(());
        };
        match into {
            Sink::Buffer(buffer) => {
                let envelope = Envelope { context: label.context, tag: label.tag, source: from };
                self.arrive(Unexpected { envelope, len: label.len, body: Body::Copied(buffer) });
            }
            Sink::Receive(id) => {
                self.let_go(from, label.len);
                if self.ops.expecting(id, from, State::Filling).is_some() {
                    self.ops.filled(id);
                }
            }
        }
        Ok(())
    }

    fn on_abort(&mut self, from: Rank) -> Result<(), Violation> {
        let assembly = self.peers[from.index()].assembly.take();
        let Assembly { label, into, .. } = assembly.ok_or("the end of no message")?;
        self.let_go(from, label.len);
        match into {
            Sink::Receive(id) => self.on_withdrawal(from, id, &[State::Filling]),
            Sink::Buffer(_) => {
                let envelope = Envelope { context: label.context, tag: label.tag, source: from };
                let body = Body::Lost(Error::Withdrawn { rank: from });
                self.arrive(Unexpected { envelope, len: label.len, body });
            }
        }
        Ok(())
    }

    fn on_pull(
        &mut self,
        from: Rank,
        (send, receive): (OpId, OpId),
        len: usize,
        delivery: Delivery,
    ) -> Result<(), Violation> {
        let Some(op) = self.ops.expecting(send, from, State::Announced) else {
            self.answer(from, Header::Refuse { receive });
            return Ok(());
        };
        let peer = &mut self.peers[from.index()];
        let placeable = op.region.is_contiguous() && len >= peer.link.place_from.max(1);
        if len > op.region.len() || delivery == Delivery::Place && !placeable {
            return Err("a pull for what was not announced");
        }
        let peek = delivery == Delivery::Peek;
        if !peek {
            (op.state, op.remote) = (State::Serving, receive);
        }
        if delivery == Delivery::Place {
            self.chores.push_back(Chore::Place { send, len });
        } else if len > 0 {
            peer.streams.push_back(Stream { send, receive, sent: 0, len, peek });
            self.list(from);
        } else if !peek {
            self.ops.succeed(send);
        }
        Ok(())
    }

    fn on_data(&mut self, from: Rank, receive: OpId, payload: &[u8]) -> Result<(), Violation> {
        let Some(op) = self.ops.expecting(receive, from, State::Pulling) else { return Ok(()) };
        if payload.len() > op.wanted() - op.arrived {
            return Err("more bytes than were pulled");
        }
        op.region.write_fragment(op.arrived, payload);
        op.arrived += payload.len();
        if op.arrived == op.wanted() {
            self.ops.filled(receive);
        }
        Ok(())
    }

    fn on_withdrawal(&mut self, from: Rank, id: OpId, states: &[State]) {
        match self.ops.get(id).filter(|op| op.peer == Some(from)).map(|op| op.state) {
            Some(State::Placed) => self.chores.push_back(Chore::Recall(id)),
            Some(state) if states.contains(&state) => {
                self.ops.fail(id, Error::Withdrawn { rank: from });
            }
            _ => {}
        }
    }

    #[cold]
    fn on_violation(&mut self, from: Rank, violation: Violation) {
        let peer = &mut self.peers[from.index()];
        (peer.state, peer.express_below) = (PeerState::Expelled, 0);
        self.chores.push_back(Chore::Expel(from, format!("it sent {violation}")));
    }

    /// Charges an eager message to its sender's allowance.
    #[inline]
    fn hold(&mut self, from: Rank, len: usize) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        let held = peer.held.checked_add(cost(len)).filter(|&held| held <= self.allowance);
        peer.held = held.ok_or("more than its allowance")?;
        Ok(())
    }

    /// Undoes [`hold`](Self::hold).
    #[inline]
    pub(super) fn let_go(&mut self, from: Rank, len: usize) {
        self.peers[from.index()].held -= cost(len);
        self.return_credit(from, len);
    }

    /// Credit goes back in batches, so a sender always has three quarters of what is free.
    #[inline(always)]
    pub(super) fn return_credit(&mut self, from: Rank, len: usize) {
        let peer = &mut self.peers[from.index()];
        peer.owed += cost(len);
        if peer.owed > self.allowance / 4 {
            self.send_credit(from);
        }
    }

    #[cold]
    fn send_credit(&mut self, to: Rank) {
        let owed = std::mem::take(&mut self.peers[to.index()].owed);
        self.answer(to, Header::Credit(owed));
    }
}
