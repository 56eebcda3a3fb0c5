//! Finding out that a peer has everything, which a provider does not promise of a completed send.
//!
//! A rank asks before it leaves, and when a link has fallen idle. Question and answer go over TCP. If
//! the peer keeps answering that it lacks something, the network has lost that, as happens when a
//! provider's connection is reset. Only answers count, so a peer that is busy is never misjudged.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::{Ofi, POLLS_PER_DRAIN};
use crate::Rank;
use crate::log::print;
use crate::transport::wire::note::{Lane, Note};
use crate::transport::{Awaited, TICK, Transport};

/// After how many ticks in which nothing was confirmed a rank asks.
const IDLE_TICKS: u32 = 8;

#[derive(Default)]
pub(super) struct Flushes {
    /// How many zero-copy payloads have left, have been confirmed, and have come from the peer.
    pub payloads_sent: u32,
    payloads_confirmed: u32,
    pub payloads_received: u32,
    /// The count of packets in this rank's unanswered question, and in the peer's.
    asked: Option<u32>,
    pub awaited: Option<u32>,
    /// Whether an answer has come since the last tick. A rank that is leaving asks again at once.
    is_answered: bool,
    /// By lane, how much had been confirmed at the last tick, and for how many that has been too little.
    stalls: [(u32, u32); 2],
}

impl Ofi {
    /// Asks `peer` to confirm all that has been sent to it, unless it has been asked.
    fn flush(&mut self, peer: Rank) {
        let link = self.links.open(peer);
        let packets = link.window.next();
        if link.flushes.asked.replace(packets) != Some(packets) {
            self.tcp.say(peer, Note::Flush { packets });
        }
    }

    /// The peers that are still there and may lack a packet. Each is asked.
    pub(super) fn flush_all(&mut self) -> Vec<Rank> {
        let peers = self.present_peers(|link| !link.window.is_empty());
        peers.iter().for_each(|&peer| self.flush(peer));
        peers
    }

    /// Acts on `note` if it is a question or an answer, and returns whether it is.
    pub(super) fn hear_flush(&mut self, peer: Rank, note: &Note) -> bool {
        let link = self.links.open(peer);
        match *note {
            Note::Flush { packets } => {
                link.flushes.awaited = Some(packets);
                link.list(peer, &mut self.listed);
            }
            Note::Received { packets, payloads } => {
                link.window.confirm(packets);
                (link.flushes.asked, link.flushes.is_answered) = (None, true);
                link.flushes.payloads_confirmed = payloads;
            }
            _ => return false,
        }
        true
    }

    /// Answers `peer`, if all that it has asked about is here, or if the answer `is_due` anyway.
    pub(super) fn answer_flush(&mut self, peer: Rank, is_due: bool) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let is_here = |packets: &mut u32| link.received.wrapping_sub(*packets) as i32 >= 0;
        if link.flushes.awaited.take_if(|packets| is_due || is_here(packets)).is_some() {
            self.report_over_tcp(peer);
        }
    }

    pub(super) fn report_over_tcp(&mut self, peer: Rank) {
        let link = self.links.open(peer);
        (link.told, link.owes_report) = (link.received, false);
        let (packets, payloads) = (link.received, link.flushes.payloads_received);
        self.tcp.say(peer, Note::Received { packets, payloads });
    }

    /// Counts a tick, and returns whether something on this `lane` has been lost.
    pub(super) fn has_lost(&mut self, peer: Rank, lane: Lane) -> bool {
        let link = self.links.open(peer);
        let (sent, confirmed) = match lane {
            Lane::Packets => (link.window.next(), link.window.confirmed()),
            Lane::Payloads if link.has_stopped_zero_copy => return false,
            Lane::Payloads => (link.flushes.payloads_sent, link.flushes.payloads_confirmed),
        };
        let (before, ticks) = &mut link.flushes.stalls[lane as usize];
        // A payload may be confirmed before the provider has completed its send.
        if std::mem::replace(before, confirmed) != confirmed
            || sent.wrapping_sub(confirmed) as i32 <= 0
        {
            *ticks = 0;
        } else if link.flushes.asked.is_none() || link.flushes.is_answered {
            *ticks += 1;
        }
        let ticks = *ticks;
        if ticks >= IDLE_TICKS {
            self.flush(peer);
        }
        TICK * ticks.saturating_sub(IDLE_TICKS) > self.tcp.host_timeout
    }

    /// The part of a tick that touches no user's buffer.
    pub(super) fn tick_packets(&mut self, now: Instant, awaited: &Awaited) {
        self.ticked = now;
        for peer in self.present_peers(|_| true) {
            self.answer_flush(peer, true);
            if self.has_lost(peer, Lane::Packets) {
                self.tcp.fail(peer, "the network lost a packet to it");
            }
            self.links.open(peer).flushes.is_answered = false;
        }
        let packets = |peer| self.links.get(peer).map_or(0, |link| link.received);
        self.tcp.tick_beside(now, awaited, packets, &mut self.deferred);
    }

    /// Whether a peer may lack something. Once a rank that is ending has `waited` for long, it says so.
    pub(in crate::transport) fn lingers(&mut self, waited: Duration) -> bool {
        let Some(&peer) = self.flush_all().first() else { return self.tcp.lingers(waited) };
        if let Some(after) = self.stall_report.take_if(|after| waited > *after) {
            print(&format!(
                "nearwire: rank {} has waited {after:?} to end, for rank {peer} to poll and take \
                 its last messages\n",
                self.tcp.job.rank
            ));
        }
        true
    }

    /// Polls all but the endpoint that has users' buffers, which may have been freed. What arrives is
    /// kept, since a later exit handler may still use the transport.
    pub(in crate::transport) fn poll_while_lingering(&mut self) {
        self.tcp.poll(&mut self.deferred);
        let mut notes = std::mem::take(&mut self.tcp.notes);
        notes.retain(|(peer, note)| !self.hear_flush(*peer, note));
        (self.tcp.notes, self.polls_to_streams) = (notes, 0);
        let _ = (0..POLLS_PER_DRAIN).any(|_| !self.deferring(Self::poll_packets));
        self.deferring(Self::attend_to_links);
        if self.ticked.elapsed() > TICK {
            self.tick_packets(Instant::now(), &Awaited::default());
        }
    }
}
