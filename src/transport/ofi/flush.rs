//! Finding out that a peer has everything, which a provider does not promise of a completed send.
//!
//! A rank asks before it leaves, and when a link has fallen idle. The question goes over TCP, and
//! says how much has left. So a peer that then waits in vain knows that the network has lost
//! something, as happens when a provider's connection is reset. A packet that is still in flight may
//! rightly stay with a busy sender, so there the sender judges: it keeps asking while the peer answers.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::Ofi;
use super::link::Link;
use crate::Rank;
use crate::transport::wire::note::Note;

/// After how many ticks in which nothing was sent a link is idle.
const IDLE_TICKS: u32 = 8;

/// A rank counts its wait for a packet in ticks, which pass only while it polls. So a busy one misjudges
/// nothing. This is about how far apart they are.
const TICK: Duration = Duration::from_millis(100);

/// A number of packets, and one of placed payloads.
type Counts = (u32, u32);

#[derive(Default)]
pub(super) struct Flushes {
    pub payloads_sent: u32,
    pub payloads_received: u32,
    /// What this rank has last asked about.
    asked: Counts,
    /// What had been sent at the last tick, and for how many ticks that has been all.
    idle: (Counts, u32),
    /// What the peer has asked about, and has not arrived.
    awaited_packets: Option<u32>,
    awaited_payloads: Option<u32>,
    /// What had arrived at the last tick, and for how many ticks more has been awaited.
    stalled: (Counts, u32),
    /// Whether the peer has yet to answer the last question.
    is_unanswered: bool,
    /// How many packets had left at the last answer, and for how many answers that has been all.
    stuck: (Counts, u32),
}

impl Flushes {
    #[inline]
    pub fn is_owed(&self) -> bool {
        self.awaited_packets.is_some()
    }
}

/// Counts a tick, and returns for how many the counts have been the same as `now`.
fn ticks_unchanged((before, ticks): &mut (Counts, u32), now: Counts) -> u32 {
    *ticks = if std::mem::replace(before, now) == now { ticks.saturating_add(1) } else { 0 };
    *ticks
}

fn has_reached(count: u32, goal: u32) -> bool {
    count.wrapping_sub(goal) as i32 >= 0
}

impl Ofi {
    /// Asks `peer` to confirm all that has left for it, unless it has, or has been asked.
    fn flush(&mut self, peer: Rank, asks_again: bool) {
        let link = self.links.open(peer);
        let left @ (packets, payloads) = (link.window.departed(), link.flushes.payloads_sent);
        let asked = std::mem::replace(&mut link.flushes.asked, left);
        if asks_again || payloads != asked.1 || packets != asked.0 && !link.window.is_empty() {
            link.flushes.is_unanswered = true;
            self.tcp.say(peer, &Note::Flush { packets, payloads });
        }
    }

    pub(super) fn hear_flush(&mut self, peer: Rank, (packets, payloads): Counts) {
        let link = self.links.open(peer);
        let flushes = &mut link.flushes;
        (flushes.awaited_packets, flushes.awaited_payloads) = (Some(packets), Some(payloads));
        flushes.stalled.1 = 0;
        if !std::mem::replace(&mut link.is_listed, true) {
            self.listed.push(peer);
        }
    }

    pub(super) fn hear_count(&mut self, peer: Rank, packets: u32) {
        let link = self.links.open(peer);
        link.window.confirm(packets);
        link.flushes.is_unanswered = false;
    }

    pub(super) fn answer_flush(&mut self, peer: Rank) {
        if let Some(link) = self.links.get_mut(peer)
            && link.flushes.awaited_packets.take_if(|it| has_reached(link.received, *it)).is_some()
        {
            self.report_over_tcp(peer);
        }
    }

    /// Flushes a link that is idle. If the provider `is_drained`, it also looks for losses.
    pub(super) fn tick_flushes(&mut self, peer: Rank, is_drained: bool) {
        let patience = (self.tcp.host_timeout().div_duration_f32(TICK) as u32).max(IDLE_TICKS);
        let link = self.links.open(peer);
        let flushes = &mut link.flushes;
        let (sent, received) = (
            (link.window.next(), flushes.payloads_sent),
            (link.received, flushes.payloads_received),
        );
        let is_idle = ticks_unchanged(&mut flushes.idle, sent) >= IDLE_TICKS;
        flushes.awaited_payloads.take_if(|it| has_reached(received.1, *it));
        if is_drained && ticks_unchanged(&mut flushes.stalled, received) == patience {
            if flushes.awaited_packets.is_some() {
                self.tcp.fail(peer, "the network lost a packet from it");
            } else if flushes.awaited_payloads.take().is_some() {
                self.stop_placing(peer);
            }
        }
        if is_idle {
            self.flush_idle(peer, patience);
        }
    }

    fn flush_idle(&mut self, peer: Rank, patience: u32) {
        let Link { window, flushes, .. } = self.links.open(peer);
        let is_stuck = window.in_flight() > 0;
        let asks_again = is_stuck && !flushes.is_unanswered;
        let counts = (window.departed(), window.next());
        if asks_again && ticks_unchanged(&mut flushes.stuck, counts) == patience {
            return self.tcp.fail(peer, "the network lost a packet to it");
        }
        self.flush(peer, asks_again);
    }

    /// The peers that are still there and may lack a packet. Each is asked.
    pub(super) fn flush_all(&mut self) -> Vec<Rank> {
        let mut peers = self.links.peers();
        peers.retain(|&peer| self.tcp.is_present(peer) && !self.links.open(peer).window.is_empty());
        peers.iter().for_each(|&peer| self.flush(peer, false));
        peers
    }
}
