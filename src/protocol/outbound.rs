//! Turning queued work into frames, a bounded amount for each peer at a time.

use super::frame::{Delivery, Header};
use super::operation::{Held, OpId, Operations, State, Target};
use super::peer::{Mode, Peer, PeerState, Queued};
use super::unexpected::cost;
use super::{Chore, ONE_FRAME, Protocol};
use crate::buffer::Region;
use crate::loan::Pools;
use crate::transport::{Class, Transport};
use crate::{Error, Rank};

/// The most frames from one peer's lane, and from its streams, in one flush.
const LANE_FRAMES: usize = 128;
const STREAM_FRAMES: usize = 16;

impl Protocol {
    /// Sends what there is room for. Returns whether anything moved.
    #[inline]
    pub fn flush(&mut self, wire: &mut impl Transport) -> bool {
        self.has_output() && self.flush_output(wire)
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !(self.listed.is_empty() && self.chores.is_empty())
    }

    #[inline(never)]
    fn flush_output(&mut self, wire: &mut impl Transport) -> bool {
        let mut moved = !self.chores.is_empty();
        while let Some(chore) = self.chores.pop_front() {
            self.do_chore(wire, chore);
        }
        let mut nth = 0;
        while let Some(&to) = self.listed.get(nth) {
            if self.connect_or_expel(wire, to) {
                let (peer, ops) = (&mut self.peers[to.index()], &mut self.ops);
                let mut output =
                    Output { wire, to, peer, ops, pools: &mut self.pools, moved: false };
                output.flush(self.eager_below);
                moved |= output.moved;
            }
            let peer = &mut self.peers[to.index()];
            peer.listed = peer.has_output();
            if peer.listed {
                nth += 1;
            } else {
                self.listed.swap_remove(nth);
            }
        }
        moved
    }

    /// A peer that cannot be answered would wait for ever, so it counts as failed.
    #[inline]
    fn connect_or_expel(&mut self, wire: &mut impl Transport, to: Rank) -> bool {
        if matches!(self.peers[to.index()].state, PeerState::Unconnected)
            && let Err(error) = self.connect(wire, to)
        {
            self.expel(wire, to, &error.to_string());
        }
        matches!(self.peers[to.index()].state, PeerState::Up)
    }

    fn do_chore(&mut self, wire: &mut impl Transport, chore: Chore) {
        let peer_of =
            |ops: &Operations, id, state| ops.get(id).filter(|op| op.state == state)?.peer;
        match chore {
            Chore::Pull { receive, contiguous } => {
                if let Some(from) = peer_of(&self.ops, receive, State::Pulling)
                    && self.connect_or_expel(wire, from)
                {
                    self.pull(wire, from, receive, contiguous);
                }
            }
            Chore::Place { send, len } => {
                if let Some(to) = peer_of(&self.ops, send, State::Serving) {
                    self.ops[send].state = State::Placed;
                    self.ops[send].region.place(wire, (to, send.0, send.0), len, false);
                }
            }
            Chore::Recall(id) => {
                if let Some(rank) = peer_of(&self.ops, id, State::Placed) {
                    wire.recall(id.0);
                    self.ops.fail(id, Error::Withdrawn { rank });
                }
            }
            Chore::Expel(rank, cause) => self.expel(wire, rank, &cause),
        }
    }

    fn pull(&mut self, wire: &mut impl Transport, from: Rank, receive: OpId, contiguous: bool) {
        let op = &mut self.ops[receive];
        let (send, len) = (op.remote, op.wanted());
        let placeable = contiguous && op.region.is_contiguous();
        let delivery = if matches!(op.target, Target::Peek) {
            Delivery::Peek
        } else if placeable && len >= self.peers[from.index()].link.place_from.max(1) {
            op.state = State::Placed;
            op.region.place(wire, (from, send.0, receive.0), len, true);
            Delivery::Place
        } else {
            Delivery::Stream
        };
        self.answer(from, Header::Pull { send, receive, len, delivery });
        if len == 0 {
            self.ops.filled(receive);
        }
    }
}

/// One peer's turn at the transport.
struct Output<'a, W> {
    wire: &'a mut W,
    to: Rank,
    peer: &'a mut Peer,
    ops: &'a mut Operations,
    pools: &'a mut Pools,
    moved: bool,
}

impl<W: Transport> Output<'_, W> {
    fn flush(&mut self, eager_below: usize) {
        while let Some(&header) = self.peer.control.front()
            && self.emit(Class::Control, header, &Region::EMPTY, 0, 0).is_some()
        {
            self.peer.control.pop_front();
        }
        for _ in 0..LANE_FRAMES {
            if self.advance_lane(eager_below).is_none() {
                break;
            }
        }
        for _ in 0..STREAM_FRAMES {
            if self.advance_stream().is_none() {
                break;
            }
        }
        let link = self.peer.link;
        if !link.instant {
            self.finish_transmitted();
        } else if self.peer.lane.is_empty() {
            self.peer.express_below = eager_below.min(link.max_payload.min(ONE_FRAME) + 1);
        }
    }

    /// Sends the next frame of the oldest message. `None` if there is none, or no room.
    #[inline]
    fn advance_lane(&mut self, eager_below: usize) -> Option<()> {
        let &Queued { op: id, label, mode, sent } = self.peer.lane.front()?;
        let Some(op) = self.ops.expecting(id, self.to, State::Queued) else {
            let withdrawn = Header::Announce { label, send: OpId::NONE, contiguous: false };
            return self.end_message(if sent == 0 { withdrawn } else { Header::Abort });
        };
        let payload = op.region;

        if let Held::Block(block) = &op.held
            && self.peer.link.shares_memory
        {
            let offset = block.offset();
            self.end_message(Header::Loan { label, offset })?;
            if let Held::Block(block) = std::mem::take(&mut self.ops[id].held) {
                self.pools.hand_over(block, self.to);
            }
            self.sent(id);
            return Some(());
        }

        let short_enough = match mode {
            Mode::Standard => label.len < eager_below,
            Mode::Buffered => eager_below > 0,
            Mode::Synchronous => false,
        };
        if sent == 0 && !(short_enough && self.peer.credit >= cost(label.len)) {
            let contiguous = payload.is_contiguous();
            self.end_message(Header::Announce { label, send: id, contiguous })?;
            self.ops[id].state = State::Announced;
            return Some(());
        }

        let len = self.peer.fragment(label.len).min(label.len - sent);
        let header = match sent {
            0 if len == label.len => Header::Whole(label),
            0 => Header::First(label),
            _ => Header::More,
        };
        self.emit(Class::Data, header, &payload, sent, len)?;
        if sent == 0 {
            self.peer.credit -= cost(label.len);
        }
        if sent + len < label.len {
            self.peer.lane[0].sent += len;
        } else {
            self.pop_lane();
            self.sent(id);
        }
        Some(())
    }

    /// Sends the oldest message's last frame, which has no payload.
    fn end_message(&mut self, header: Header) -> Option<()> {
        self.emit(Class::Data, header, &Region::EMPTY, 0, 0)?;
        self.pop_lane();
        Some(())
    }

    fn pop_lane(&mut self) {
        self.peer.lane.pop_front();
        self.peer.messages_sent += 1;
    }

    /// Sends the next frame of the oldest pulled payload. `None` if there is none, or no room.
    #[inline]
    fn advance_stream(&mut self) -> Option<()> {
        let stream = self.peer.streams.front()?;
        let (send, receive, sent, total) = (stream.send, stream.receive, stream.sent, stream.len);
        let live = |state| matches!(state, State::Announced | State::Serving);
        match self.ops.get(send).filter(|op| live(op.state)) {
            None => self.emit(Class::Control, Header::Refuse { receive }, &Region::EMPTY, 0, 0)?,
            Some(op) => {
                let (payload, len) = (op.region, self.peer.fragment(total).min(total - sent));
                self.emit(Class::Data, Header::Data { receive }, &payload, sent, len)?;
                if sent + len < total {
                    self.peer.streams[0].sent += len;
                    return Some(());
                }
                if !self.peer.streams[0].peek {
                    self.sent(send);
                }
            }
        }
        self.peer.streams.pop_front().map(drop)
    }

    #[inline(always)]
    fn emit(
        &mut self,
        class: Class,
        header: Header,
        from: &Region,
        at: usize,
        len: usize,
    ) -> Option<()> {
        let Peer { link, copier, .. } = self.peer;
        let copy = |out: &mut [u8]| {
            if link.shares_memory { copier.copy(from, at, out) } else { from.read(at, out) }
        };
        let frame_len = header.len() + len;
        self.wire
            .send(
                self.to,
                class,
                frame_len,
                #[inline(always)]
                |frame| header.write(frame, copy),
            )
            .then(|| {
                self.peer.frames_sent = self.peer.frames_sent.wrapping_add(1);
                self.moved = true;
            })
    }

    /// The transport has a send's last frame. The sender may not poll again for an hour, so the
    /// send is complete only once that frame needs nothing more of it.
    fn sent(&mut self, id: OpId) {
        if self.peer.link.instant {
            self.ops.succeed(id);
        } else {
            self.ops[id].state = State::InFlight;
            self.peer.in_flight.push_back((self.peer.frames_sent, id));
        }
    }

    fn finish_transmitted(&mut self) {
        let untransmitted = self.wire.in_flight(self.to);
        while let Some(&(last_frame, id)) = self.peer.in_flight.front()
            && self.peer.frames_sent.wrapping_sub(last_frame) >= untransmitted
        {
            self.peer.in_flight.pop_front();
            self.moved = true;
            if self.ops.expecting(id, self.to, State::InFlight).is_some() {
                self.ops.succeed(id);
            }
        }
    }
}
