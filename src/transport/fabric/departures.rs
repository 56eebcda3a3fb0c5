//! Which peers are watched, how their departure is reported, and this rank's own goodbye.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::Fabric;
use super::lifeline::Fate;
use super::roster::Standing;
use crate::Rank;
use crate::transport::{Awaited, Departure, Events, Job, Transport};

/// A wildcard opens lifelines until this many peers have had one, and visits the others in turn.
pub(super) const MOST_WATCHED: usize = 256;
/// How many ticks a round of visits takes, unless that needs more than the most in each.
const TICKS_PER_ROUND: usize = 25;
const MOST_VISITS: usize = 40;

impl Fabric {
    /// Opens lifelines to the peers that an operation, or a packet, waits for.
    pub(super) fn watch(&mut self, awaited: &Awaited) {
        let unsettled: Vec<_> = self.lanes.unsettled().collect();
        for &peer in awaited.ranks.iter().chain(&unsettled) {
            if let Some(listener) = self.unwatched_listener(peer) {
                self.lifelines.watch(peer, listener);
            }
        }
        if awaited.anyone {
            self.watch_everyone();
        }
    }

    fn watch_everyone(&mut self) {
        let beyond = (self.job.size as usize).saturating_sub(MOST_WATCHED);
        let mut visits = beyond.div_ceil(TICKS_PER_ROUND).clamp(1, MOST_VISITS);
        for peer in ranks_after(self.last_visited, self.job.size) {
            let Some(listener) = self.unwatched_listener(peer) else { continue };
            if self.lifelines.watched() < MOST_WATCHED {
                self.lifelines.watch(peer, listener);
            } else if visits > 0 && self.lifelines.visit(peer, listener) {
                (self.last_visited, visits) = (peer, visits - 1);
            } else {
                break;
            }
        }
    }

    fn unwatched_listener(&mut self, peer: Rank) -> Option<SocketAddr> {
        if self.roster.standing(peer) != Standing::Present || self.lifelines.is_watching(peer) {
            return None;
        }
        let listener = self.roster.listener(peer, self.job.rank);
        listener.map_err(|reason| self.lanes.fail(&mut self.mailbox, peer, reason)).ok()
    }

    /// Stops sending to the peers that a lifeline or the provider shows to be leaving.
    pub(super) fn learn_fates(&mut self, now: Instant) {
        self.lifelines.tend(now);
        let faults = std::mem::take(&mut self.lanes.faults).into_iter();
        let faults = faults.map(|(peer, reason)| (peer, Fate::Lost(reason)));
        for (peer, fate) in std::mem::take(&mut self.lifelines.fates).into_iter().chain(faults) {
            if self.roster.standing(peer) == Standing::Gone {
                continue;
            }
            self.lanes.sever(&mut self.mailbox, peer);
            let how = match fate {
                Fate::Closed(acknowledged) => {
                    if let (Some(lane), Some(number)) = (self.lanes.get_mut(peer), acknowledged) {
                        lane.acknowledged(number);
                    }
                    Departure::Closed
                }
                Fate::Lost(reason) => Departure::Failed(self.explain(peer, &reason)),
            };
            self.roster.leave(peer, how, now);
        }
    }

    pub(super) fn report_departures(&mut self, now: Instant, events: &mut impl Events) {
        let expecting = |peer| self.lanes.get(peer).map(|lane| lane.inbox.expected());
        for (peer, how) in self.roster.take_departed(now, expecting) {
            self.lifelines.forget(peer);
            self.bulk.abandon(peer, &mut self.lanes, events);
            // Half a packet from a lost host can keep a receive buffer for ever.
            if how != Departure::Closed && self.lanes.get(peer).is_some() {
                let _ = self.mailbox.add_receives(1);
            }
            events.departed(peer, self.host(peer), how);
        }
    }

    /// Tells every peer, in contact or not: once this process has ended, nothing else could show a
    /// peer that comes to wait for it that it did not fail.
    pub(super) fn say_goodbye(&mut self) {
        let Job { rank, size, .. } = self.job;
        let listener = |peer| match self.roster.standing(peer) {
            Standing::Present => self.roster.listener(peer, rank).ok(),
            Standing::Leaving | Standing::Gone => None,
        };
        let acknowledgement = |peer| Some(self.lanes.get(peer)?.inbox.expected());
        self.lifelines.close(ranks_after(rank, size), listener, acknowledgement);
    }

    /// Adds both addresses and the provider to the reason for a failure.
    pub(super) fn explain(&mut self, peer: Rank, reason: &str) -> Arc<str> {
        let (own, provider) = (self.ip, &self.provider);
        match self.roster.listener(peer, self.job.rank) {
            Ok(theirs) => format!("{reason} (from {own} to {theirs}, provider {provider})").into(),
            Err(_) => format!("{reason} (from {own}, provider {provider})").into(),
        }
    }
}

/// Every rank, ending with `last`. Ranks that each start from their own spread their calls out.
fn ranks_after(last: Rank, size: u32) -> impl Iterator<Item = Rank> {
    (last.0 + 1..size).chain(0..=last.0).map(Rank)
}
