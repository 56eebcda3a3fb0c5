//! Starting a send: straight into the transport, into the peer's lane, or to this rank itself.

use super::Protocol;
use super::frame::{Header, Label};
use super::operation::{Held, OpId, State};
use super::peer::{Mode, PeerState, Queued};
use super::unexpected::{Body, Unexpected, cost};
use crate::buffer::Region;
use crate::envelope::Envelope;
use crate::loan::Block;
use crate::transport::{Class, Transport};
use crate::{Error, Rank, Result, Status};

impl Protocol {
    /// Sends a short message with no operation behind it, if it can complete here and now.
    #[inline(always)]
    pub fn send_express(
        &mut self,
        wire: &mut impl Transport,
        to: Rank,
        label: Label,
        payload: &Region,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(to.index()) else { return false };
        if label.len >= peer.express_below {
            return false;
        }
        if peer.credit < cost(label.len) {
            return false;
        }
        let (len, payload) = (Header::Whole(label).len() + label.len, *payload);
        let copier = &mut peer.copier;
        let sent = wire.send(
            to,
            Class::Data,
            len,
            #[inline(always)]
            move |frame| {
                Header::Whole(label).write(
                    frame,
                    #[inline(always)]
                    |out| copier.copy(&payload, 0, out),
                );
            },
        );
        if !sent {
            return false;
        }
        peer.credit -= cost(label.len);
        peer.messages_sent += 1;
        true
    }

    /// As [`send_express`](Self::send_express), for a block of this rank's pool, which it gives
    /// back if the send cannot complete here and now.
    #[inline(always)]
    pub fn lend_express(
        &mut self,
        wire: &mut impl Transport,
        to: Rank,
        label: Label,
        block: Block,
    ) -> Option<Block> {
        let (peer, header) =
            (&mut self.peers[to.index()], Header::Loan { label, offset: block.offset() });
        let clear = peer.express_below > 0 && peer.link.shares_memory;
        if !(clear && wire.send(to, Class::Data, header.len(), |frame| header.write(frame, |_| {})))
        {
            return Some(block);
        }
        peer.messages_sent += 1;
        self.pools.hand_over(block, to);
        None
    }

    /// Whether a message would be announced only for want of credit, which a poll may bring.
    pub fn is_short_of_credit(&self, to: Rank, len: usize) -> bool {
        let peer = &self.peers[to.index()];
        matches!(peer.state, PeerState::Up) && peer.credit < cost(len)
    }

    /// Starts a send of `payload`, which `held` may own. `shown` is the sender in its status.
    pub fn send(
        &mut self,
        wire: &mut impl Transport,
        (to, shown): (Rank, Rank),
        label: Label,
        mode: Mode,
        (payload, held): (Region, Held),
    ) -> OpId {
        let (id, op) = self.ops.start(true, payload);
        (op.peer, op.context, op.held) = (Some(to), label.context, held);
        op.status = Status { source: shown, tag: label.tag, len: label.len };
        if to == self.me {
            self.send_to_self(id, label, mode);
        } else if let Err(error) = self.connect(wire, to) {
            self.ops.fail(id, error);
        } else {
            let peer = &mut self.peers[to.index()];
            peer.express_below = 0;
            peer.lane.push_back(Queued { op: id, label, mode, sent: 0 });
            self.list(to);
        }
        id
    }

    pub(super) fn connect(&mut self, wire: &mut impl Transport, to: Rank) -> Result<()> {
        let peer = &mut self.peers[to.index()];
        match &peer.state {
            PeerState::Up | PeerState::Expelled => {}
            PeerState::Gone(error) => return Err(error.clone()),
            PeerState::Unconnected => {
                peer.link = wire.connect(to)?;
                (peer.state, peer.credit) = (PeerState::Up, peer.link.allowance);
            }
        }
        Ok(())
    }

    /// Nobody else could ever make room, so only a synchronous send waits for its receive.
    fn send_to_self(&mut self, send: OpId, label: Label, mode: Mode) {
        let envelope = Envelope { context: label.context, tag: label.tag, source: self.me };
        let me = &mut self.peers[self.me.index()];
        me.messages_sent += 1;
        me.messages_received += 1;

        let op = &mut self.ops[send];
        op.state = State::Announced;
        let body = match std::mem::take(&mut op.held) {
            Held::Block(block) => {
                self.ops.succeed(send);
                Body::Lent(block)
            }
            other => {
                op.held = other;
                Body::Announced { send, contiguous: false }
            }
        };
        let Some(mut message) = self.offer(Unexpected { envelope, len: label.len, body }) else {
            return;
        };
        if mode != Mode::Synchronous && matches!(message.body, Body::Announced { .. }) {
            let Some(mut copy) = self.spares.take(label.len) else {
                let refusal = format!("cannot allocate {} bytes for a send to self", label.len);
                return self.ops.fail(send, Error::system(refusal));
            };
            copy.resize(label.len, 0);
            self.ops[send].region.read(0, &mut copy);
            self.ops.succeed(send);
            message.body = Body::Copied(copy);
        }
        self.unexpected.push(message);
    }
}
