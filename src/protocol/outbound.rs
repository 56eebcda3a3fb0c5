//! Turning queued work into frames, a bounded amount for each peer at a time.

use super::frame::{Header, Offer};
use super::message::cost;
use super::operation::{Held, OpId, State};
use super::peer::{PeerState, Queued};
use super::send::Mode;
use super::{Deferred, ORDINARY, Protocol};
use crate::Rank;
use crate::buffer::Part;
use crate::transport::{Class, Frame, Wire};

/// The most frames from one peer's send queue, and from its streams, in one flush.
const QUEUE_FRAMES: usize = 128;
const STREAM_FRAMES: usize = 16;

impl Protocol {
    /// Sends what there is room for. Returns whether anything moved.
    #[inline(always)]
    pub fn flush(&mut self, wire: &mut impl Wire) -> bool {
        self.has_output() && self.flush_output(wire)
    }

    #[inline(always)]
    pub fn has_output(&self) -> bool {
        self.backlog.len() | self.deferred.len() != 0
    }

    #[inline(never)]
    fn flush_output(&mut self, wire: &mut impl Wire) -> bool {
        let mut moved = !self.deferred.is_empty();
        while let Some(work) = self.deferred.pop_front() {
            match work {
                Deferred::Request { transfer, may_skip_frames } => {
                    self.request(wire, transfer, may_skip_frames)
                }
                Deferred::ZeroCopy { send, part, tag } => {
                    self.post_zero_copy_send(wire, send, part, tag)
                }
                Deferred::Frame(from, header) => self.on_deferred_frame(wire, from, header),
                Deferred::Expel(rank, cause) => self.expel(wire, rank, &cause),
            }
        }
        let mut nth = 0;
        while let Some(&to) = self.backlog.get(nth) {
            moved |= self.connect_or_expel(wire, to) && self.flush_peer(wire, to);
            let peer = &mut self.peers[to.index()];
            peer.in_backlog = peer.has_output();
            if peer.in_backlog {
                nth += 1;
            } else {
                self.backlog.swap_remove(nth);
            }
        }
        moved
    }

    /// A peer that cannot be answered would wait for ever, so it counts as failed.
    #[inline]
    pub(super) fn connect_or_expel(&mut self, wire: &mut impl Wire, to: Rank) -> bool {
        if matches!(self.peers[to.index()].state, PeerState::Unconnected)
            && let Err(error) = self.connect(wire, to)
        {
            self.expel(wire, to, &error.to_string());
        }
        matches!(self.peers[to.index()].state, PeerState::Up)
    }

    fn flush_peer(&mut self, wire: &mut impl Wire, to: Rank) -> bool {
        let before = (self.peers[to.index()].frames_sent, self.counts.finished);
        while let Some(&header) = self.peers[to.index()].control.front() {
            if self.emit(wire, to, Class::Control, header.with(Part::EMPTY)).is_none() {
                break;
            }
            self.peers[to.index()].control.pop_front();
        }
        let _ = (0..QUEUE_FRAMES).try_for_each(|_| self.advance_queue(wire, to));
        let _ = (0..STREAM_FRAMES).try_for_each(|_| self.advance_stream(wire, to));

        let peer = &mut self.peers[to.index()];
        if peer.queue.is_empty() && self.revoked.is_empty() {
            peer.inject_below = self.eager_below.min(peer.link.max_payload + 1);
        }
        if !peer.in_flight.is_empty() {
            self.finish_transmitted(wire, to);
        }
        before != (self.peers[to.index()].frames_sent, self.counts.finished)
    }

    /// Sends the next frame of the oldest message. `None` if there is none, or no room.
    #[inline]
    fn advance_queue(&mut self, wire: &mut impl Wire, to: Rank) -> Option<()> {
        let peer = &self.peers[to.index()];
        let &Queued { op: id, label, mode, sent, .. } = peer.queue.front()?;
        if id == OpId::NONE {
            self.dequeue(to, 0);
            return Some(());
        }
        if self.ops.state_with(id, to) != Some(State::Queued) {
            let withdrawn = Header::Rts { label, send: OpId::NONE, offer: Offer::default() };
            return self.end_message(wire, to, if sent == 0 { withdrawn } else { Header::Abort });
        }
        if let Some(Held::Block(block)) = self.ops.extra(id).map(|extra| &extra.held)
            && peer.link.shares_memory
        {
            self.end_message(wire, to, Header::Loan { label, offset: block.offset() })?;
            if let Held::Block(block) = std::mem::take(&mut self.ops.extra_mut(id).held) {
                wire.hand_over(to, block);
            }
            self.sent(to, id);
            return Some(());
        }

        let (payload, one_frame) = (self.ops[id].region, label.len <= peer.link.max_payload);
        let may_go_eagerly = match mode {
            Mode::Standard | Mode::Blocking => label.len < self.eager_below,
            Mode::Buffered => self.eager_below > 0,
            Mode::Synchronous => label.len < self.eager_below && one_frame && !self.is_closing(),
        };
        if sent == 0 && !(may_go_eagerly && peer.credit >= cost(label.len)) {
            let starved = may_go_eagerly && mode != Mode::Synchronous || self.is_closing();
            // Deep in a flood, letting the receiver read each payload would double a send's memory.
            let is_deep = starved && self.sends.len() > ORDINARY;
            let exposed = (!is_deep).then(|| wire.expose(to, id.0, &payload));
            let (exposure, buffer) = exposed.flatten().unzip();
            let head = if starved { 0 } else { self.head_len(wire, to, label.len) };
            let offer = Offer { contiguous: payload.contiguous(0).is_some(), starved, buffer };
            let rts = Header::Rts { label, send: id, offer }.with(payload.part(0, head));
            self.emit(wire, to, Class::Data, rts)?;
            if head > 0 {
                self.peers[to.index()].credit -= cost(head);
            }
            self.dequeue(to, 1);
            if exposure.is_some() || head > 0 {
                let extra = self.ops.extra_mut(id);
                (extra.exposure, extra.missing) = (exposure, head..label.len);
                extra.rts_frame = self.peers[to.index()].frames_sent;
            }
            self.ops[id].state = State::Announced;
            return Some(());
        }

        let len = if one_frame { label.len } else { self.fragment(wire, to, label.len, sent) };
        let header = match sent {
            0 if mode == Mode::Synchronous => Header::Sync { label, send: id },
            0 if len == label.len => Header::Eager(label),
            0 => Header::First(label),
            _ => Header::More,
        };
        self.emit(wire, to, mode.class(), header.with(payload.part(sent, len)))?;
        let peer = &mut self.peers[to.index()];
        if sent == 0 {
            peer.credit -= cost(label.len);
        }
        if sent + len < label.len {
            peer.queue[0].sent += len;
            return Some(());
        }
        self.dequeue(to, 1);
        if mode == Mode::Synchronous {
            self.ops[id].state = State::Unacknowledged;
        } else {
            self.sent(to, id);
        }
        Some(())
    }

    /// Sends the oldest message's last frame, which has no payload.
    fn end_message(&mut self, wire: &mut impl Wire, to: Rank, header: Header) -> Option<()> {
        self.emit(wire, to, Class::Data, header.with(Part::EMPTY))?;
        self.dequeue(to, 1);
        Some(())
    }

    fn dequeue(&mut self, to: Rank, messages_sent: u64) {
        let peer = &mut self.peers[to.index()];
        peer.queue.pop_front();
        peer.messages_sent += messages_sent;
    }

    /// The length of the next fragment of a payload of `len` bytes, of which some have been `sent`.
    pub(super) fn fragment(
        &self,
        wire: &mut impl Wire,
        to: Rank,
        len: usize,
        sent: usize,
    ) -> usize {
        wire.fragment(to, len).min(self.peers[to.index()].link.max_payload).min(len - sent)
    }

    /// `None` if the transport has no room.
    #[inline(never)]
    pub(super) fn emit(
        &mut self,
        wire: &mut impl Wire,
        to: Rank,
        class: Class,
        frame: Frame<'_>,
    ) -> Option<()> {
        wire.send(to, class, &frame).then(|| self.peers[to.index()].count_frame())
    }

    /// The transport has a send's last frame. The sender may not poll again for an hour, so the
    /// send is complete only once that frame needs nothing more of it.
    pub(super) fn sent(&mut self, to: Rank, id: OpId) {
        self.sent_by(to, id, self.peers[to.index()].frames_sent);
    }

    /// The same, for a send whose `last_frame` may have had others behind it since.
    #[inline(always)]
    pub(super) fn sent_by(&mut self, to: Rank, id: OpId, last_frame: u64) {
        let peer = &mut self.peers[to.index()];
        if peer.link.instant {
            return self.finish(id);
        }
        self.ops[id].state = State::InFlight;
        let age = |frame| peer.frames_sent.wrapping_sub(frame);
        let older = peer.in_flight.iter().rposition(|&(frame, _)| age(frame) >= age(last_frame));
        peer.in_flight.insert(older.map_or(0, |index| index + 1), (last_frame, id));
    }

    fn finish_transmitted(&mut self, wire: &mut impl Wire, to: Rank) {
        let (untransmitted, frames_sent) = (wire.in_flight(to), self.peers[to.index()].frames_sent);
        while let Some(&(last_frame, id)) = self.peers[to.index()].in_flight.front()
            && frames_sent.wrapping_sub(last_frame) >= untransmitted
        {
            self.peers[to.index()].in_flight.pop_front();
            if self.ops.state_with(id, to) == Some(State::InFlight) {
                self.finish(id);
            }
        }
    }
}
