//! The transport over plain TCP, with one connection to each peer. It needs no libfabric.
//!
//! The peer's kernel accepts a connection, takes its bytes and answers keepalive whether or not the
//! peer polls, and ends it when the process ends. So a short send need not wait for a busy peer,
//! and a busy peer can be told from a dead one ([`probes`]). The libfabric transport keeps one of
//! these for the same two reasons.

mod connecting;
mod departures;
mod dial;
mod input;
mod listener;
mod poller;
mod probes;
mod reading;
mod socket;
mod stream;

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use self::dial::{Answer, Dial, Patience};
use self::input::Input;
use self::listener::Listeners;
use self::poller::Poller;
use self::probes::{End, Probe};
pub(super) use self::socket::{Socket, has_forked};
use self::stream::{MAX_RECORD, Stream};
use super::liveness::{Detector, PeerState, Roster};
use super::sleep::{Idleness, Sight};
use super::table::PeerTable;
use super::wire::card::Address;
use super::wire::note::Note;
use super::wire::record::{Control, LONGEST_HEAD};
use super::{Awaited, Class, Events, Frame, Job, Link, Sleep, Transport};
use crate::error::Failure;
use crate::{Error, Rank, Result, Settings};

/// How long a first send waits for the peer's kernel to accept, so that it can leave at once.
const FIRST_SEND_PATIENCE: Duration = Duration::from_millis(2);

/// However full a socket is, a long payload goes in pieces of at least this length.
const SHORTEST_PIECE: usize = 64 << 10;

/// The longest head. It outlasts a round trip, and an unexpected one is cheap to keep.
const LONGEST_MESSAGE_HEAD: usize = 512 << 10;

/// The most busy ranks that one which waits for anyone watches, if it has descriptors to spare.
const MAX_REACH: u64 = 256;

pub(crate) struct Tcp {
    pub(super) job: Job,
    pub(super) roster: Roster,
    pub(super) streams: PeerTable<Stream>,
    /// The notes that have come for the libfabric transport.
    pub(super) notes: Vec<(Rank, Note)>,
    /// For how long a host may be silent.
    pub(super) host_timeout: Duration,
    patience: Patience,
    /// This rank's address and the job's provider, for error messages.
    origin: (IpAddr, String),
    listeners: Listeners,
    poller: Poller,
    /// How many polls in a row have read only hot peers.
    hot_polls: u32,
    /// The ranks whose streams may have something to flush.
    unsent: Vec<Rank>,
    /// The ranks that have been read from lately, and when to look for those that have gone quiet.
    read_lately: Vec<Rank>,
    acks_due: Instant,
    /// The buffer for reading. A stream keeps it for as long as it holds part of a record.
    spare: Input,
    probes: Vec<Probe>,
    /// The streams that have ended, and that the detector has yet to hear of.
    ends: Vec<(Rank, End)>,
    detector: Detector,
    idleness: Idleness,
    /// Since when this process has lacked a descriptor that it needs.
    starved_since: Option<Instant>,
    closing: bool,
}

impl Tcp {
    /// Listens on `ip`, for a job that uses this `provider`.
    pub(super) fn listen(
        (ip, provider): (IpAddr, &str),
        roster: Roster,
        job: &Job,
        settings: &Settings,
    ) -> io::Result<Self> {
        let max_reach = (departures::descriptor_limit() / 4).min(MAX_REACH) as usize;
        let poller = Poller::new()?;
        Ok(Self {
            job: job.clone(),
            roster,
            streams: PeerTable::new(job.size),
            notes: Vec::new(),
            host_timeout: settings.host_timeout,
            patience: settings.into(),
            origin: (ip, provider.into()),
            listeners: Listeners::open(ip, job.size as usize, &poller)?,
            poller,
            hot_polls: 0,
            unsent: Vec::new(),
            read_lately: Vec::new(),
            acks_due: Instant::now(),
            spare: Input::default(),
            probes: Vec::new(),
            ends: Vec::new(),
            detector: Detector::new(job.rank, job.size, max_reach),
            idleness: Idleness::default(),
            starved_since: None,
            closing: false,
        })
    }

    /// What peers need to reach this rank.
    pub(super) fn address(&self) -> Address {
        let listeners = self.listeners.sockets.iter().map(|&(_, address)| address).collect();
        Address { allowance: self.job.allowance, host: self.job.host.clone(), listeners }
    }

    /// What the user should hear, if the listeners' backlogs cannot hold a call from every rank.
    pub(super) fn notice(&self) -> Option<String> {
        let Job { host, size, .. } = &self.job;
        self.listeners.cramped.then(|| {
            format!(
                "net.core.somaxconn on {host} is too low for {size} ranks: raise it, or a rank that \
                 does not poll for long may count as failed"
            )
        })
    }

    /// Whether `peer` is this transport's, and has not been seen to leave.
    #[inline]
    pub(super) fn is_present(&self, peer: Rank) -> bool {
        self.roster.state(peer) == PeerState::Present
    }

    /// Whether a connection to `peer` is established.
    pub(super) fn is_open(&self, peer: Rank) -> bool {
        self.streams.get(peer).is_some_and(Stream::is_open)
    }

    /// Sends a note, which is never refused.
    pub(super) fn say(&mut self, peer: Rank, note: Note) {
        self.push(peer, &Control::Note(note));
        self.flush();
    }

    /// Queues a record, which is never refused.
    fn push(&mut self, peer: Rank, record: &Control) {
        self.dial(peer, Duration::ZERO);
        self.list(peer).push(&record.record());
    }

    /// The stream to `peer`, which polls will flush.
    #[inline]
    fn list(&mut self, peer: Rank) -> &mut Stream {
        let stream = self.streams.open(peer);
        self.unsent.extend((!std::mem::replace(&mut stream.listed, true)).then_some(peer));
        stream
    }

    /// Whether anything waits for room, or for a connection.
    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends all that the kernel will take, and ends every burst. Returns whether anything left.
    fn flush(&mut self) -> bool {
        let (mut unsent, mut moved) = (std::mem::take(&mut self.unsent), false);
        unsent.retain(|&peer| {
            self.advance_dial(peer);
            let stream = self.streams.open(peer);
            moved |= stream.flush();
            stream.listed = stream.needs_flush();
            stream.listed
        });
        self.unsent = unsent;
        moved
    }

    /// Prepares for a sleep on the [descriptor](Self::descriptor), and says how much that shows.
    /// `None` if there is work.
    pub(super) fn arm(&mut self) -> Option<Sight> {
        self.acknowledge_reads(false);
        self.cool();
        let moved = self.flush();
        (!moved).then_some(if self.closing || self.has_unsent() {
            Sight::Arrivals
        } else {
            Sight::All
        })
    }
}

impl Transport for Tcp {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        let allowance = self.roster.address(peer).map(|it| it.allowance).map_err(|reason| {
            let (host, cause) = (self.host(peer), self.explain(peer, &reason));
            Error::PeerFailed(Failure { rank: peer, host, cause }.into())
        })?;
        // A stream that is made after its peer has left would never empty.
        let (is_present, stream) = (self.is_present(peer), self.streams.open(peer));
        if !is_present {
            stream.sever();
        }
        let max_payload = MAX_RECORD - LONGEST_HEAD;
        Ok(Link { allowance, max_payload, instant: false, shares_memory: false })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.roster.address(peer).map_or_else(|_| "an unknown host".into(), |it| it.host.clone())
    }

    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        self.dial(peer, FIRST_SEND_PATIENCE);
        self.list(peer).write(class, frame)
    }

    /// What a socket does not take has to be copied.
    fn fragment(&mut self, peer: Rank, len: usize) -> usize {
        let mut room = || self.streams.open(peer).room(usize::MAX);
        if len <= SHORTEST_PIECE { len } else { room().clamp(SHORTEST_PIECE, len) }
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        self.streams.open(peer).spare_window(len.min(LONGEST_MESSAGE_HEAD))
    }

    fn in_flight(&mut self, peer: Rank) -> u64 {
        self.streams.get(peer).map_or(0, Stream::in_flight)
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let moved = (self.has_unsent() && self.flush()) | self.read_streams(Some(events));
        self.idleness.end_if(moved)
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.tick_beside(now, awaited, |_| 0, events);
    }

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        let sight = self.arm()?;
        Some(self.idleness.sleep(self.descriptor().as_raw_fd(), sight))
    }

    fn disown(&mut self, peer: Rank) {
        self.roster.strike_off(peer);
        self.give_up(peer, "it has broken the protocol");
    }

    fn settled(&mut self) -> bool {
        self.closing = true;
        self.flush();
        self.unsent.iter().filter_map(|&peer| self.streams.get(peer)).all(Stream::is_settled)
    }

    fn close(&mut self) {
        self.say_goodbye();
    }
}
