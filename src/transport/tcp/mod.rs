//! The transport over plain TCP, with one connection to each peer. It needs no libfabric.
//!
//! The peer's kernel accepts a connection, takes its bytes and answers keepalive whether or not the
//! peer polls, and ends it when the process ends. So a short send need not wait for a busy peer,
//! and a busy peer can be told from a dead one ([`probes`]). The libfabric transport keeps one of
//! these for the same two reasons.

mod departures;
mod dial;
mod input;
mod listener;
mod poller;
mod probes;
mod reading;
mod socket;
mod stream;
mod streams;

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use self::dial::{Answer, Dial, Patience};
pub(super) use self::socket::{Socket, has_forked};
use self::stream::MAX_RECORD;
pub(super) use self::streams::Streams;
use super::liveness::{Detector, PeerState, Roster};
use super::sleep::{Idleness, Sight};
use super::wire::note::Note;
use super::wire::record::{LONGEST_HEAD, Record};
use super::{Awaited, Class, Events, Frame, Job, Link, Nap, Transport};
use crate::error::Failure;
use crate::{Error, Rank, Result};

/// However full a socket is, a long payload goes in pieces of at least this length.
const SHORTEST_PIECE: usize = 64 << 10;

/// The longest head. It outlasts a round trip, and an unexpected one is cheap to keep.
const LONGEST_MESSAGE_HEAD: usize = 512 << 10;

/// The most busy ranks that one which waits for anyone watches, if it has descriptors to spare.
const MAX_REACH: u64 = 256;

pub(crate) struct Tcp {
    pub(super) streams: Streams,
    pub(super) roster: Roster,
    /// The notes that have come for the libfabric transport.
    pub(super) notes: Vec<(Rank, Note)>,
    detector: Detector,
    job: Job,
    /// This rank's address and the job's provider, for error messages.
    origin: (IpAddr, String),
    idleness: Idleness,
    /// Since when this process has lacked a descriptor that it needs.
    starved_since: Option<Instant>,
    closing: bool,
}

impl Tcp {
    pub(super) fn new(
        streams: Streams,
        roster: Roster,
        job: &Job,
        origin: (IpAddr, String),
    ) -> Self {
        let max_reach = (departures::descriptor_limit() / 4).min(MAX_REACH) as usize;
        Self {
            streams,
            roster,
            notes: Vec::new(),
            detector: Detector::new(job.rank, job.size, max_reach),
            job: job.clone(),
            origin,
            idleness: Idleness::default(),
            starved_since: None,
            closing: false,
        }
    }

    /// Whether `peer` is this transport's, and has not been seen to leave.
    #[inline]
    pub(super) fn is_present(&self, peer: Rank) -> bool {
        self.roster.state(peer) == PeerState::Present
    }

    /// For how long a host may be silent.
    pub(super) fn host_timeout(&self) -> Duration {
        self.streams.host_timeout
    }

    /// Sends a note, which is never refused.
    pub(super) fn say(&mut self, peer: Rank, note: &Note) {
        if self.locate(peer) {
            self.streams.push(peer, &Record::note(note));
            self.streams.flush();
        }
    }

    /// As [`Transport::tick`]. A peer is not reported while its count of `packets` still rises.
    pub(super) fn tick_beside(
        &mut self,
        now: Instant,
        awaited: &Awaited,
        packets: impl Fn(Rank) -> u32,
        events: &mut impl Events,
    ) {
        for &peer in &awaited.ranks {
            if self.is_present(peer) && self.locate(peer) {
                self.streams.connect(peer, Duration::ZERO);
            }
        }
        self.detect(now, awaited);
        self.check_descriptors(now);
        self.report_departures(now, packets, events);
        self.streams.flush();
    }

    /// Prepares for a sleep on the streams' descriptor, and says how much that shows. `None` if
    /// there is work.
    pub(super) fn arm(&mut self) -> Option<Sight> {
        self.streams.acknowledge_reads(false);
        self.streams.cool();
        let moved = self.streams.flush();
        let is_sending = self.closing || self.streams.has_unsent();
        (!moved).then_some(if is_sending { Sight::Arrivals } else { Sight::All })
    }
}

impl Transport for Tcp {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let allowance = self.roster.address(peer).map(|it| it.allowance).map_err(|reason| {
            let (host, cause) = (self.host(peer), self.explain(peer, &reason));
            Error::PeerFailed(Failure { rank: peer, host, cause }.into())
        })?;
        self.locate(peer);
        // A stream that is made after its peer has left would never empty.
        if !self.is_present(peer) {
            self.streams.sever(peer);
        }
        let max_payload = MAX_RECORD - LONGEST_HEAD;
        Ok(Link { allowance, max_payload, instant: false, shares_memory: false })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.roster.address(peer).map_or_else(|_| "an unknown host".into(), |it| it.host.clone())
    }

    #[inline]
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        self.streams.write(peer, class, frame)
    }

    /// What a socket does not take has to be copied.
    fn fragment(&self, peer: Rank, len: usize) -> usize {
        if len <= SHORTEST_PIECE { len } else { self.streams.room(peer).clamp(SHORTEST_PIECE, len) }
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        self.streams.spare_window(peer, len.min(LONGEST_MESSAGE_HEAD))
    }

    #[inline]
    fn in_flight(&self, peer: Rank) -> u64 {
        self.streams.in_flight(peer)
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let moved = self.streams.flush() | self.read_streams(Some(events));
        if moved {
            self.idleness.end();
        }
        moved
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.tick_beside(now, awaited, |_| 0, events);
    }

    fn prepare_nap(&mut self) -> Option<Nap> {
        let sight = self.arm()?;
        Some(self.idleness.nap(self.streams.descriptor().as_raw_fd(), sight))
    }

    fn disown(&mut self, peer: Rank) {
        self.roster.strike_off(peer);
        self.give_up(peer, "it has broken the protocol");
    }

    fn settled(&mut self) -> bool {
        self.closing = true;
        self.streams.flush();
        self.streams.is_settled()
    }

    fn close(&mut self) {
        self.say_goodbye();
    }
}
