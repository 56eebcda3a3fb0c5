//! Joins the failure detector to the streams, reports departures, and makes this rank's own.
#![forbid(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::Tcp;
use super::probes::End;
use crate::Rank;
use crate::transport::liveness::Action;
use crate::transport::wire::record::Record;
use crate::transport::{Awaited, Departure, Events, Nap, Transport, sleep};

/// How long a rank waits for a descriptor that it cannot do without.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(3);

/// How often a rank that is closing looks for acknowledgements, which wake nobody.
const CLOSING_NAP: Duration = Duration::from_millis(1);

/// The limit on this process's open files.
pub(super) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

impl Tcp {
    /// Finds out where `peer` listens, or else gives it up.
    #[inline]
    pub(super) fn locate(&mut self, peer: Rank) -> bool {
        if !self.streams.knows_address(peer) {
            match self.roster.listener(peer, self.job.rank) {
                Ok(listener) => self.streams.set_address(peer, listener),
                Err(reason) => self.give_up(peer, &reason),
            }
        }
        self.streams.knows_address(peer)
    }

    /// Counts `peer` as failed, and lets it know if it lives.
    #[cold]
    pub(in crate::transport) fn give_up(&mut self, peer: Rank, reason: &str) {
        self.streams.ban(peer);
        self.detector.lost(peer);
        self.fail(peer, reason);
    }

    pub(in crate::transport) fn fail(&mut self, peer: Rank, reason: &str) {
        if self.is_present(peer) {
            let cause = self.explain(peer, reason);
            self.leave(peer, Departure::Failed(cause));
        }
    }

    fn leave(&mut self, peer: Rank, how: Departure) {
        self.streams.sever(peer);
        self.roster.leave(peer, how, Instant::now());
    }

    #[cold]
    pub(super) fn hear_goodbye(&mut self, peer: Rank) {
        self.streams.heard_goodbye(peer);
        self.streams.acknowledge(peer);
        self.detector.closing(peer);
        self.leave(peer, Departure::Closed);
    }

    /// Loses every peer, and has them count this rank as failed.
    #[cold]
    pub(in crate::transport) fn break_down(&mut self, reason: &str) {
        self.streams.shut_down();
        let cause: Arc<str> = format!("{reason} (on {})", self.job.host).into();
        for peer in (0..self.job.size).map(Rank) {
            self.detector.lost(peer);
            self.leave(peer, Departure::Failed(cause.clone()));
        }
    }

    pub(super) fn check_descriptors(&mut self, now: Instant) {
        let starved = self.streams.is_starved();
        let Some(since) = self.starved_since.filter(|_| starved) else {
            return self.starved_since = starved.then_some(now);
        };
        if now >= since + DESCRIPTOR_PATIENCE {
            let (rank, limit) = (self.job.rank, descriptor_limit());
            self.break_down(&format!(
                "rank {rank} cannot reach it for want of a descriptor: raise the limit of {limit} \
                 open files with `ulimit -n`"
            ));
        }
    }

    /// Tells the detector what the streams have shown. Returns false if a peer's
    /// last words may still wait to be accepted.
    fn gather_evidence(&mut self, now: Instant) -> bool {
        self.streams.tick(now);
        let Some(ends) = self.streams.take_ends() else { return false };
        for (peer, end) in ends {
            match end {
                End::Closed => self.detector.closed(peer),
                End::Vanished => {
                    self.streams.sever(peer);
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
                    self.streams.connect(peer, Duration::ZERO);
                }
                Action::Send(peer, gossip) if self.locate(peer) => {
                    self.streams.push(peer, &Record::gossip(&gossip));
                }
                Action::Connect(_) | Action::Send(..) => {}
                // A connection may hold records yet, and will show the same in its own time.
                Action::Closed(peer) | Action::Failed(peer, _) if self.streams.is_open(peer) => {}
                Action::Closed(peer) => self.leave(peer, Departure::Closed),
                Action::Failed(peer, reason) => self.fail(peer, reason),
            }
        }
    }

    pub(super) fn report_departures(
        &mut self,
        now: Instant,
        packets: impl Fn(Rank) -> u32,
        events: &mut impl Events,
    ) {
        let received = |peer| self.streams.received(peer) + u64::from(packets(peer));
        for (peer, how) in self.roster.take_departed(now, received) {
            // Fetching the address of every rank that closes would cost the launcher N² requests.
            let mut host = self.roster.known_host(peer);
            if how != Departure::Closed {
                self.streams.ban(peer);
                self.detector.lost(peer);
                host = self.host(peer);
            }
            events.departed(peer, host, how);
        }
    }

    /// Says goodbye, and stays until the peers' kernels have that and the detector's last news.
    pub(super) fn say_goodbye(&mut self) {
        self.detector.close(Instant::now());
        loop {
            let now = Instant::now();
            self.detect(now, &Awaited::default());
            self.streams.say_goodbye();
            self.streams.flush();
            let delivered = self.streams.is_delivered();
            let heard = self.read_streams(None);
            self.streams.cool();
            if delivered && !heard && self.detector.may_leave(now) {
                return self.streams.shut_down();
            }
            if !heard {
                let descriptor = self.streams.descriptor().as_raw_fd();
                sleep([Nap::NONE; 2], Some(descriptor), CLOSING_NAP);
            }
        }
    }

    /// Adds both addresses and the provider to the reason for a failure.
    pub(in crate::transport) fn explain(&mut self, peer: Rank, reason: &str) -> Arc<str> {
        let (own, provider) = &self.origin;
        match self.roster.listener(peer, self.job.rank) {
            Ok(theirs) => format!("{reason} (from {own} to {theirs}, provider {provider})").into(),
            Err(_) => format!("{reason} (from {own}, provider {provider})").into(),
        }
    }
}
