//! Joins the failure detector to the streams, reports departures, and makes this rank's own.
#![forbid(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::probes::End;
use super::stream::Stream;
use super::{Dial, Socket, Tcp};
use crate::Rank;
use crate::transport::liveness::Action;
use crate::transport::wire::record::Control;
use crate::transport::{Awaited, Departure, Events, Sleep, Transport};

/// How long a rank waits for a descriptor that it cannot do without.
const DESCRIPTOR_PATIENCE: Duration = Duration::from_secs(3);

/// How often a rank that is closing looks for acknowledgements, which wake nobody.
const CLOSING_SLEEP: Duration = Duration::from_millis(1);

/// How often it tries again to reach a host.
const CLOSING_RETRIES: u32 = 2;

/// The longest that a rank which ends without closing waits for a host to acknowledge what has left.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// The limit on this process's open files.
pub(super) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

impl Tcp {
    /// As [`Transport::tick`]. A peer is not reported while its count of `packets` still rises.
    pub(in crate::transport) fn tick_beside(
        &mut self,
        now: Instant,
        awaited: &Awaited,
        packets: impl Fn(Rank) -> u32,
        events: &mut impl Events,
    ) {
        for &peer in &awaited.ranks {
            if self.is_present(peer) {
                self.dial(peer, Duration::ZERO);
            }
        }
        self.detect(now, awaited);
        self.check_descriptors(now);
        let bytes = |peer| self.streams.get(peer).map_or(0, |stream| stream.received);
        // A provider may report a reset first, but only the probe tells whether the peer lives.
        let has_hung_up = |peer| self.streams.get(peer).is_some_and(|stream| !stream.is_open());
        let is_probed = |peer| has_hung_up(peer) && self.probes.iter().any(|it| it.peer == peer);
        let received = |peer| bytes(peer) + u64::from(packets(peer));
        for (peer, how) in self.roster.take_departed(now, received, is_probed) {
            // Fetching the address of every rank that closes would cost the launcher N² requests.
            let mut host = self.roster.known_host(peer);
            if how != Departure::Closed {
                self.give_up(peer, "it has failed");
                host = self.host(peer);
            }
            events.departed(peer, host, how);
        }
        self.flush();
    }

    /// Counts `peer` as failed, and hangs up on it, now and whenever it calls. So if it lives, it learns
    /// that it is given up.
    #[cold]
    pub(super) fn give_up(&mut self, peer: Rank, reason: &str) {
        let stream = self.streams.open(peer);
        stream.end();
        stream.banned = true;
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
        self.streams.get_mut(peer).map(Stream::sever);
        self.roster.leave(peer, how, Instant::now());
    }

    /// `peer` is closing, and will hang up once its last bytes are acknowledged.
    #[cold]
    pub(super) fn hear_goodbye(&mut self, peer: Rank) {
        let stream = self.streams.open(peer);
        stream.heard_goodbye = true;
        stream.acknowledge();
        self.detector.closing(peer);
        self.leave(peer, Departure::Closed);
    }

    /// Loses every peer, and has them count this rank as failed.
    #[cold]
    pub(in crate::transport) fn break_down(&mut self, reason: &str) {
        self.shut_down();
        let cause: Arc<str> = format!("{reason} (on {})", self.job.host).into();
        for peer in (0..self.job.size).map(Rank) {
            self.detector.lost(peer);
            self.leave(peer, Departure::Isolated(cause.clone()));
        }
    }

    /// Refuses every caller from now on, and hangs up on every peer.
    fn shut_down(&mut self) {
        self.listeners.sockets.clear();
        self.streams.peers(Stream::is_live).into_iter().for_each(|it| self.streams.open(it).end());
    }

    fn check_descriptors(&mut self, now: Instant) {
        let mut dials = self.unsent.iter().filter_map(|&it| self.streams.get(it)?.dial.as_ref());
        let starved = self.listeners.starved || dials.any(Dial::is_starved);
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

    /// Tells the detector what the streams have shown, and does what it says.
    fn detect(&mut self, now: Instant, awaited: &Awaited) {
        self.examine_streams(now);
        // A peer's own call may hold its last records and its goodbye. So nothing is concluded before
        // every call has been accepted and read.
        self.accept();
        if self.listeners.starved {
            return;
        }
        for (peer, end) in std::mem::take(&mut self.ends) {
            match end {
                _ if self.is_open(peer) => {}
                End::Closed => self.detector.closed(peer),
                End::Vanished => self.detector.vanished(peer, now),
                End::Lost(reason) => {
                    let cause = self.explain(peer, &reason);
                    self.leave(peer, Departure::Unreachable(cause));
                    self.give_up(peer, &reason);
                }
                End::Dead(reason) => {
                    self.fail(peer, &reason);
                    self.detector.failed(peer, "it is dead");
                }
            }
        }
        for action in self.detector.poll(now, &awaited.ranks, awaited.anyone) {
            match action {
                Action::Connect(peer) => self.dial(peer, Duration::ZERO),
                Action::Send(peer, gossip) => self.push(peer, &Control::Gossip(gossip)),
                // A connection may hold records yet, and will show the same in its own time.
                Action::Closed(peer) | Action::Failed(peer, _) if self.is_open(peer) => {}
                Action::Closed(peer) => self.leave(peer, Departure::Closed),
                Action::Failed(peer, reason) => self.fail(peer, reason),
            }
        }
    }

    /// Says goodbye, and stays until the peers' kernels have that and the detector's last news.
    pub(super) fn say_goodbye(&mut self) {
        self.detector.close(Instant::now());
        loop {
            let now = Instant::now();
            self.detect(now, &Awaited::default());
            let is_due = |it: &Stream| (it.is_open() || it.dial.is_some()) && !it.said_goodbye;
            for peer in self.streams.peers(is_due) {
                let stream = self.list(peer);
                stream.dial.iter_mut().for_each(|dial| dial.limit_retries(CLOSING_RETRIES));
                stream.said_goodbye = true;
                stream.push(&Control::Goodbye.record());
            }
            self.flush();
            let undelivered = self.streams.peers(|stream| match &stream.dial {
                Some(dial) => !dial.is_starved(),
                None => stream.is_open() && !stream.delivered().1,
            });
            let heard = self.read_streams(None);
            self.cool();
            if undelivered.is_empty() && !heard && self.detector.may_leave(now) {
                return self.shut_down();
            } else if !heard {
                Sleep::on(self.descriptor().as_raw_fd(), CLOSING_SLEEP).run(None);
            }
        }
    }

    /// A connection that is closed with input unread is reset, and a segment that the network has
    /// dropped is then never sent again. So a rank stays while any is on the wire. That takes no
    /// polling by the peers.
    pub(in crate::transport) fn lingers(&self, waited: Duration) -> bool {
        let is_on_the_wire = |it: &Stream| it.writer().is_some_and(Socket::has_bytes_on_the_wire);
        waited < EXIT_PATIENCE && !self.streams.peers(is_on_the_wire).is_empty()
    }

    /// Adds both addresses and the provider to the reason for a failure.
    pub(in crate::transport) fn explain(&mut self, peer: Rank, reason: &str) -> Arc<str> {
        let (own, provider) = &self.origin;
        match self.roster.listener(peer) {
            Ok(theirs) => format!("{reason} (from {own} to {theirs}, provider {provider})").into(),
            Err(_) => format!("{reason} (from {own}, provider {provider})").into(),
        }
    }
}
