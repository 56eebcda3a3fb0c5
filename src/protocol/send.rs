//! Posting a send: straight into the transport, into the peer's send queue, or to this rank itself.

use super::Protocol;
use super::frame::Header;
use super::message::{Body, cost};
use super::operation::{Held, Kind, OpId, State};
use super::peer::{PeerState, Queued};
use crate::buffer::Region;
use crate::envelope::Label;
use crate::group::Address;
use crate::log::log;
use crate::transport::{Block, Class, Frame, Wire};
use crate::{Error, Group, Rank, Result, Status};

/// When a send may complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Before it is matched, if it is within the eager limit.
    Standard,
    /// The same, for a caller that waits for it before it sends anything else.
    Blocking,
    /// Before it is matched, at any length.
    Buffered,
    /// Only once it is matched.
    Synchronous,
}

impl Mode {
    /// Other sends may follow one that is only started, and share its segment.
    pub(super) fn class(self) -> Class {
        if self == Self::Standard { Class::Started } else { Class::Data }
    }
}

impl Protocol {
    /// Hands a short message to the transport, if nothing is queued ahead of it. The send needs an
    /// operation only if its frame is still in flight, and otherwise this gives `OpId::NONE`.
    #[inline(always)]
    pub fn inject(
        &mut self,
        wire: &mut impl Wire,
        to: &Address,
        payload: &Region,
        mode: Mode,
    ) -> Option<OpId> {
        let is_taken = self.inject_with(
            to,
            payload,
            Header::Eager,
            #[inline(always)]
            |frame| wire.send(to.to, mode.class(), frame),
        );
        let is_instant = self.peers[to.to.index()].link.instant;
        is_taken
            .then(|| if is_instant { OpId::NONE } else { self.follow_injected(wire, to, payload) })
    }

    #[inline(never)]
    fn follow_injected(&mut self, wire: &mut impl Wire, to: &Address, payload: &Region) -> OpId {
        self.peers[to.to.index()].count_frame();
        if wire.in_flight(to.to) == 0 {
            return OpId::NONE;
        }
        let id = self.new_send(to, payload);
        self.sent(to.to, id);
        self.add_to_backlog(to.to);
        id
    }

    /// As [`inject`](Self::inject), but only to a rank of this node, where that completes the send.
    #[inline(always)]
    pub fn inject_local(&mut self, wire: &mut impl Wire, to: &Address, payload: &Region) -> bool {
        self.inject_with(
            to,
            payload,
            Header::Eager,
            #[inline(always)]
            |frame| wire.send_local(to.to, frame),
        )
    }

    #[inline(always)]
    fn inject_with(
        &mut self,
        to: &Address,
        payload: &Region,
        header: impl FnOnce(Label) -> Header,
        send: impl FnOnce(&Frame<'_>) -> bool,
    ) -> bool {
        let (peer, len) = (&mut self.peers[to.to.index()], payload.len());
        let Some(credit) = peer.credit.checked_sub(cost(len)).filter(|_| len < peer.inject_below)
        else {
            return false;
        };
        let sent = send(&header(to.label(len)).with(payload.part(0, len)));
        if sent {
            peer.credit = credit;
            peer.messages_sent += 1;
        }
        sent
    }

    /// Whether a message would be announced only for want of credit, which a poll may bring.
    pub fn is_short_of_credit(&self, to: Rank, len: usize) -> bool {
        let peer = &self.peers[to.index()];
        len < self.eager_below && matches!(peer.state, PeerState::Up) && peer.credit < cost(len)
    }

    /// Starts a send that was not injected. `loan` is the block of this rank's pool that `payload`
    /// is in, if any. Returns `OpId::NONE` if the send is complete and needed no operation.
    pub fn start_send(
        &mut self,
        wire: &mut impl Wire,
        to: &Address,
        payload: &Region,
        mode: Mode,
        loan: Option<Block>,
    ) -> OpId {
        if !self.revoked.is_empty() && self.revoked.contains_key(&to.context) {
            let id = self.new_send(to, payload);
            self.refuse_if_revoked(id);
            return id;
        } else if to.to == self.me {
            return self.send_to_self(to, payload, mode, loan);
        }
        let id = self.new_send(to, payload);
        let sync = |label| Header::Sync { label, send: id };
        if let Some(block) = loan {
            self.ops.extra_mut(id).held = Held::Block(block);
        } else if mode == Mode::Synchronous
            && self.inject_with(
                to,
                payload,
                sync,
                #[inline(always)]
                |frame| wire.send(to.to, Class::Data, frame),
            )
        {
            self.peers[to.to.index()].count_frame();
            self.ops[id].state = State::Unacknowledged;
            return id;
        }
        match self.connect(wire, to.to) {
            Ok(()) => {
                let peer = &mut self.peers[to.to.index()];
                self.ops[id].state = State::Queued;
                peer.queue.push_back(Queued {
                    op: id,
                    number: self.ops[id].number,
                    label: to.label(payload.len()),
                    mode,
                    sent: 0,
                });
                peer.inject_below = 0;
                self.add_to_backlog(to.to);
            }
            Err(error) => self.fail(id, error),
        }
        id
    }

    /// An operation for a send that needed none, so that a listener can hear of it.
    pub fn finished_send(&mut self, to: &Address, payload: &Region) -> OpId {
        let id = self.new_send(to, payload);
        self.finish(id);
        id
    }

    #[inline]
    pub(super) fn connect(&mut self, wire: &mut impl Wire, to: Rank) -> Result<()> {
        let peer = &mut self.peers[to.index()];
        match &peer.state {
            PeerState::Up | PeerState::Expelled => {}
            PeerState::Gone(error) => return Err(Error::clone(error)),
            PeerState::Unconnected => {
                peer.link = wire.connect(to)?;
                (peer.state, peer.credit) = (PeerState::Up, peer.link.allowance);
                log!(DEBUG, rank = self.me.0, peer = to.0, link = ?peer.link, "connected");
            }
        }
        Ok(())
    }

    #[inline]
    fn new_send(&mut self, to: &Address, payload: &Region) -> OpId {
        let pattern = to.label(0).sent_by(to.to).into();
        let op = self.ops.start(Kind::Send, pattern, *payload);
        (op.shown, op.message) =
            (to.shown, Status { source: to.to, tag: to.tag, len: payload.len() });
        let id = op.id;
        self.add_to_sends(id)
    }

    #[inline(always)]
    fn add_to_sends(&mut self, id: OpId) -> OpId {
        if self.sends.len() == self.sends.capacity() {
            self.forget_finished_sends();
            self.sends.reserve(self.sends.len().max(64));
        }
        self.sends.push_back(id);
        id
    }

    /// Starts an operation that [`oldest_send`](Self::oldest_send) finishes once every send so far
    /// has completed. `OpId::NONE` if they have.
    pub fn start_flush(&mut self, world: &Group) -> OpId {
        let Some(_) = self.oldest_send() else { return OpId::NONE };
        let id = self.start_compound(world);
        self.add_to_sends(id)
    }

    /// The oldest unfinished send that is older than `flush`.
    pub fn awaited_by_flush(&mut self, flush: OpId) -> Option<OpId> {
        self.oldest_send().filter(|_| !self.is_finished(flush))
    }

    /// The oldest unfinished send. The flushes that are older finish.
    pub fn oldest_send(&mut self) -> Option<OpId> {
        loop {
            let &id = self.sends.front()?;
            match self.ops.get(id).filter(|op| op.state != State::Done).map(|op| op.kind) {
                Some(Kind::Send) => return Some(id),
                Some(_) => self.finish(id),
                None => {}
            }
            self.sends.pop_front();
        }
    }

    #[cold]
    pub(super) fn forget_finished_sends(&mut self) {
        self.sends.retain(|&id| self.ops.get(id).is_some_and(|op| op.state != State::Done));
    }

    /// Nobody else could ever make room, so only a synchronous send waits for its receive.
    fn send_to_self(
        &mut self,
        to: &Address,
        payload: &Region,
        mode: Mode,
        loan: Option<Block>,
    ) -> OpId {
        let label @ Label { len, .. } = to.label(payload.len());
        let envelope = label.sent_by(self.me);
        let me = &mut self.peers[self.me.index()];
        me.messages_sent += 1;
        me.messages_received += 1;

        let mut id = OpId::NONE;
        if let Some(block) = loan {
            self.arrive(envelope, len, id, Body::Lent(block));
            return id;
        } else if mode == Mode::Synchronous {
            id = self.new_send(to, payload);
            self.ops[id].state = State::Unacknowledged;
        }
        if let Err(refusal) = self.arrive_eager(envelope, id, payload.part(0, len)) {
            id = if id == OpId::NONE { self.new_send(to, payload) } else { id };
            self.fail(id, Error::system(format_args!("a send to self is {refusal}: {len} bytes")));
        } else if id != OpId::NONE {
            self.ops.extra_mut(id).slot = self.unexpected.newest();
        }
        id
    }
}
