//! Which peers are watched, how their departure is reported, and this rank's own goodbye.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::Fabric;
use super::lifeline::Fate;
use super::roster::Standing;
use crate::Rank;
use crate::transport::{Awaited, Departure, Events, Transport};

/// In a larger job, a rank concerns itself only with the peers that it names or has heard from.
const EVERYONE_UP_TO: u32 = 256;

impl Fabric {
    /// The `index`th of the peers that a wildcard receive watches, and that hear of a close.
    fn acquaintance(&self, index: usize) -> Option<Rank> {
        if self.job.size <= EVERYONE_UP_TO {
            (index < self.job.size as usize).then_some(Rank(index as u32))
        } else {
            self.lanes.known().get(index).copied()
        }
    }

    /// Opens lifelines to the peers that an operation, or a packet, waits for.
    pub(super) fn watch(&mut self, awaited: &Awaited) {
        awaited.ranks.iter().for_each(|&peer| self.watch_one(peer));
        let mut indices = 0..if awaited.anyone { usize::MAX } else { 0 };
        while let Some(peer) = indices.next().and_then(|index| self.acquaintance(index)) {
            self.watch_one(peer);
        }
        let unwatched = self.lanes.unsettled().filter(|&peer| !self.lifelines.is_watching(peer));
        unwatched.collect::<Vec<_>>().into_iter().for_each(|peer| self.watch_one(peer));
    }

    fn watch_one(&mut self, peer: Rank) {
        if self.roster.standing(peer) == Standing::Present && !self.lifelines.is_watching(peer) {
            match self.roster.card(peer) {
                Ok(card) => self.lifelines.watch(peer, card.listener_for(self.job.rank)),
                Err(reason) => self.lanes.fail(&mut self.mailbox, peer, reason),
            }
        }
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

    pub(super) fn say_goodbye(&mut self) {
        let mut peers: Vec<_> = (0..).map_while(|index| self.acquaintance(index)).collect();
        peers.retain(|&peer| self.roster.standing(peer) == Standing::Present);
        let listeners = peers.into_iter().filter_map(|peer| {
            Some((peer, self.roster.card(peer).ok()?.listener_for(self.job.rank)))
        });
        self.lifelines.close(listeners, |peer| Some(self.lanes.get(peer)?.inbox.expected()));
    }

    /// Adds both addresses and the provider to the reason for a failure.
    pub(super) fn explain(&mut self, peer: Rank, reason: &str) -> Arc<str> {
        let (own, provider) = (self.ip, &self.provider);
        match self.roster.card(peer).map(|card| card.listener_for(self.job.rank)) {
            Ok(theirs) => format!("{reason} (from {own} to {theirs}, provider {provider})").into(),
            Err(_) => format!("{reason} (from {own}, provider {provider})").into(),
        }
    }
}
