//! Closing without losing a send, and without waiting for a receive.
//!
//! A closing rank receives nothing more. It asks its peers to fetch the payloads that it has
//! announced, as they would a starved message's, and stays until they have. Meanwhile it declines
//! what is announced to it, so that ranks which close with sends to each other all end.

use super::Protocol;
use super::frame::{Header, Withdrawal};
use super::message::Body;
use super::operation::{Kind, Listener, OpId, State};
use crate::log::log;
use crate::transport::Wire;
use crate::{Error, FailedSend, Rank, Result};

/// The most sends that an [`Error::Undelivered`] lists.
const LISTED: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Closing, with sends of its own to deliver.
    Lingering,
    /// Closing, and about to tell its peers so, which answers all that they are waiting for.
    Leaving,
}

/// The sends that have failed with nobody to hear of it.
#[derive(Default)]
pub(super) struct Undelivered {
    count: usize,
    first: Vec<FailedSend>,
}

impl Protocol {
    #[inline(always)]
    pub(super) fn is_closing(&self) -> bool {
        self.phase != Phase::Open
    }

    /// Gives up every receive. The sends go on.
    pub fn begin_close(&mut self, wire: &mut impl Wire) {
        for id in self.ops.select(|op| op.state == State::Unacknowledged) {
            if self.ops[id].peer() == Some(self.me) {
                self.fail(id, Error::PeerClosed { rank: self.me, host: wire.host(self.me) });
            } else {
                self.finish(id);
            }
        }
        self.phase = if self.oldest_send().is_none() { Phase::Leaving } else { Phase::Lingering };
        for slot in self.unexpected.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.decline(slot);
        }
        self.withdraw_where(wire, |kind| kind != Kind::Send);
        let announced = self.ops.unfinished().filter(|op| op.state == State::Announced);
        let mut peers: Vec<_> = announced.filter_map(|op| op.peer()).collect();
        peers.sort_unstable();
        peers.dedup();
        peers.into_iter().for_each(|peer| self.answer(peer, Header::Closing));
    }

    fn withdraw_where(&mut self, wire: &mut impl Wire, chosen: impl Fn(Kind) -> bool) {
        let all = self.ops.iter().filter(|op| op.kind != Kind::Compound && chosen(op.kind));
        for id in all.map(|op| op.id).collect::<Vec<_>>() {
            self.withdraw(wire, id);
        }
    }

    /// Withdraws everything, and keeps only the output that a peer may be waiting for.
    pub fn leave(&mut self, wire: &mut impl Wire) {
        self.phase = Phase::Leaving;
        self.withdraw_where(wire, |_| true);
        for rank in &self.backlog {
            let peer = &mut self.peers[rank.index()];
            peer.queue.clear();
            peer.streams.clear();
            peer.in_flight.clear();
            peer.control.retain(|header| match *header {
                Header::Cts { start, end, .. } => start == end,
                Header::Notice(notice) => notice.subject.is_about_revocation(),
                _ => matches!(header, Header::Ack { .. }),
            });
        }
    }

    /// Drops a message that this rank will never receive.
    pub(super) fn decline(&mut self, slot: u32) {
        let (from, send) = (self.unexpected[slot].envelope.source, self.unexpected[slot].send);
        if send != OpId::NONE && from != self.me && self.phase == Phase::Lingering {
            self.answer(from, Header::Abandon { id: send, why: Withdrawal::Closing });
        }
        if let Body::Arriving(transfer) = self.unexpected.remove(slot).body {
            self.ops[transfer].listener = Listener::Detached;
        }
    }

    pub(super) fn on_closing(&mut self, from: Rank) {
        let theirs = self.unexpected.iter().filter(|(_, it)| it.envelope.source == from);
        for slot in theirs.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.want_payload(slot);
        }
    }

    /// Removes a finished operation that nobody will collect.
    pub(super) fn forget(&mut self, id: OpId) {
        self.note_if_undelivered(id);
        let kept = self.ops[id].extra.as_mut().and_then(|extra| extra.kept.take());
        self.ops.remove(id);
        self.release_owner(kept);
    }

    /// Remembers the finished operation `id`, if it is a send that has failed without being cancelled or revoked.
    fn note_if_undelivered(&mut self, id: OpId) {
        let op = &self.ops[id];
        let error = self.ops.extra(id).filter(|it| !it.is_revoked).and_then(|it| it.error.as_ref());
        if let Some((to, reason)) = op.peer().zip(error)
            && op.kind == Kind::Send
            && *reason != Error::Cancelled
        {
            let send =
                FailedSend { to, tag: op.message.tag, len: op.message.len, reason: reason.clone() };
            log!(WARN, rank = self.me.0, "a send was not delivered: {send}");
            self.undelivered.count += 1;
            if self.undelivered.first.len() < LISTED {
                self.undelivered.first.push(send);
            }
        }
    }

    /// Reports, once, the failed sends that nobody can collect. After a close, that is all of them.
    pub fn take_undelivered(&mut self) -> Result<()> {
        if self.is_closing() {
            for id in self.ops.iter().map(|op| op.id).collect::<Vec<_>>() {
                self.note_if_undelivered(id);
            }
        }
        match std::mem::take(&mut self.undelivered) {
            Undelivered { count: 0, .. } => Ok(()),
            Undelivered { count, first } => Err(Error::Undelivered { count, first: first.into() }),
        }
    }
}
