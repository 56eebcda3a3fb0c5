//! Joins the failure detector to the streams, reports departures, and makes this rank's own.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::Fabric;
use super::alarm::Sight;
use super::detector::Action;
use super::roster::Standing;
use super::tcp::End;
use super::wire::packet::Record;
use crate::Rank;
use crate::transport::{Awaited, Departure, Events, Nap, Transport, sleep};

/// How long a rank waits for a descriptor that it cannot do without.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(3);

/// How often a rank that is closing looks for acknowledgements, which wake nobody.
const CLOSING_NAP: Duration = Duration::from_millis(1);

/// The limit on this process's open files.
pub(super) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

impl Fabric {
    /// Connects to the peers that an operation, or a packet, waits for.
    pub(super) fn watch(&mut self, awaited: &Awaited) {
        let unsettled: Vec<_> = self.routes.packets.iter().flat_map(|it| it.unsettled()).collect();
        for &peer in awaited.ranks.iter().chain(&unsettled) {
            if self.roster.standing(peer) == Standing::Present && self.locate(peer) {
                self.routes.streams.connect(peer, Duration::ZERO);
            }
        }
    }

    /// Finds out where `peer` listens, or else gives it up.
    #[inline]
    pub(super) fn locate(&mut self, peer: Rank) -> bool {
        if !self.routes.streams.knows_address(peer) {
            match self.roster.listener(peer, self.job.rank) {
                Ok(listener) => self.routes.streams.set_address(peer, listener),
                Err(reason) => self.give_up(peer, &reason),
            }
        }
        self.routes.streams.knows_address(peer)
    }

    /// Counts `peer` as failed, and lets it know if it lives.
    #[cold]
    pub(super) fn give_up(&mut self, peer: Rank, reason: &str) {
        self.routes.streams.ban(peer);
        self.detector.lost(peer);
        self.fail(peer, reason);
    }

    fn fail(&mut self, peer: Rank, reason: &str) {
        if self.roster.standing(peer) == Standing::Present {
            let cause = self.explain(peer, reason);
            self.leave(peer, Departure::Failed(cause));
        }
    }

    pub(super) fn leave(&mut self, peer: Rank, how: Departure) {
        self.routes.sever(peer);
        self.roster.leave(peer, how, Instant::now());
    }

    /// Loses every peer, and has them count this rank as failed.
    #[cold]
    pub(super) fn break_down(&mut self, reason: &str) {
        self.routes.streams.shut_down();
        let cause: Arc<str> = format!("{reason} (on {})", self.job.host).into();
        for peer in (0..self.job.size).map(Rank) {
            self.detector.lost(peer);
            self.leave(peer, Departure::Failed(cause.clone()));
        }
    }

    /// When descriptors run out, the provider's are freed first: payloads can be copied instead.
    pub(super) fn check_descriptors(&mut self, now: Instant) {
        let streams = &self.routes.streams;
        let starved = streams.is_starved()
            || self.bulk.is_using_provider() && streams.descriptor().try_clone_to_owned().is_err();
        let Some(since) = self.starved_since.filter(|_| starved) else {
            return self.starved_since = starved.then_some(now);
        };
        self.bulk.stop_using_provider();
        if now >= since + DESCRIPTOR_PATIENCE {
            let (rank, limit) = (self.job.rank, descriptor_limit());
            self.break_down(&format!(
                "rank {rank} cannot reach it for want of a descriptor: raise the limit of {limit} \
                 open files with `ulimit -n`"
            ));
        }
    }

    /// Tells the detector what the streams and the provider have shown. Returns false if a peer's
    /// last words may still wait to be accepted.
    fn gather_evidence(&mut self, now: Instant) -> bool {
        self.routes.streams.tick(now);
        let faults =
            self.routes.packets.as_mut().map(|packets| std::mem::take(&mut packets.faults));
        for (peer, reason) in faults.unwrap_or_default() {
            self.fail(peer, &reason);
        }
        let Some(ends) = self.routes.streams.take_ends() else { return false };
        for (peer, end) in ends {
            match end {
                End::Closed => self.detector.closed(peer),
                End::Vanished => {
                    self.routes.sever(peer);
                    self.detector.vanished(peer, now);
                }
                End::Lost(reason) => self.give_up(peer, &reason),
                End::Dead(reason) => {
                    self.fail(peer, &reason);
                    self.detector.failed(peer, "it is dead");
                }
            }
        }
        true
    }

    /// Gives the detector its turn, and does what it says.
    pub(super) fn detect(&mut self, now: Instant, awaited: &Awaited) {
        if !self.gather_evidence(now) {
            return;
        }
        for action in self.detector.poll(now, &awaited.ranks, awaited.anyone) {
            match action {
                Action::Connect(peer) if self.locate(peer) => {
                    self.routes.streams.connect(peer, Duration::ZERO);
                }
                Action::Send(peer, gossip) if self.locate(peer) => {
                    self.routes.streams.push(peer, &Record::gossip(&gossip), false);
                }
                Action::Connect(_) | Action::Send(..) => {}
                // A connection may hold records yet, and will show the same in its own time.
                Action::Closed(peer) | Action::Failed(peer, _)
                    if self.routes.streams.is_open(peer) => {}
                Action::Closed(peer) => self.leave(peer, Departure::Closed),
                Action::Failed(peer, reason) => self.fail(peer, reason),
            }
        }
    }

    pub(super) fn report_departures(&mut self, now: Instant, events: &mut impl Events) {
        for (peer, how) in self.roster.take_departed(now, |peer| self.routes.received(peer)) {
            self.bulk.abandon(peer, events);
            // Fetching the address of every rank that closes would cost the launcher N² requests.
            let mut host = self.roster.known_host(peer);
            if how != Departure::Closed {
                self.routes.streams.ban(peer);
                self.detector.lost(peer);
                self.routes.packets.iter_mut().for_each(|packets| packets.replace_receive(peer));
                host = self.host(peer);
            }
            events.departed(peer, host, how);
        }
    }

    /// Says goodbye, and stays until the peers' kernels have that and the detector's last news.
    pub(super) fn say_goodbye(&mut self) {
        self.bulk.discard_all();
        self.bulk.stop_using_provider();
        self.detector.close(Instant::now());
        for &peer in self.routes.packets.iter().flat_map(|packets| &packets.known) {
            self.routes.streams.connect(peer, Duration::ZERO);
        }
        loop {
            let now = Instant::now();
            self.detect(now, &Awaited::default());
            let packets = self.routes.packets.as_ref();
            self.routes.streams.say_goodbye(|peer| packets?.expected(peer));
            self.routes.streams.flush();
            let delivered = self.routes.streams.is_delivered();
            let heard = self.read_streams(None);
            self.routes.streams.cool();
            if delivered && !heard && self.detector.may_leave(now) {
                return self.routes.streams.shut_down();
            }
            if !heard {
                let nap = Nap { descriptor: None, limit: CLOSING_NAP };
                sleep([self.alarm.nap(Sight::All), nap], None, CLOSING_NAP);
            }
        }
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
