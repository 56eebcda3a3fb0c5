//! The connections to all peers: making them, and writing and reading them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::dial::{Answer, Dial, Patience};
use super::input::Input;
use super::listener::Listeners;
use super::poller::Poller;
use super::probes::{End, Probe};
use super::socket::{self, Socket};
use super::stream::Stream;
use crate::Rank;
use crate::transport::wire::hello::Hello;
use crate::transport::{Class, Frame, Job};

/// How long a first send waits for the peer's kernel to accept, so that it can leave at once.
const FIRST_SEND_PATIENCE: Duration = Duration::from_millis(2);

/// A stream that has been quiet for this long, with a read unanswered, is acknowledged. The rest of
/// the peer's burst leaves only then, and the kernel by itself would wait for 40 ms.
const ACK_DELAY: Duration = Duration::from_micros(25);

/// The streams to all peers.
pub(crate) struct Streams {
    job: Job,
    pub(super) patience: Patience,
    pub(super) host_timeout: Duration,
    pub(super) listeners: Listeners,
    pub(super) poller: Poller,
    /// By rank.
    pub(super) streams: Vec<Option<Box<Stream>>>,
    /// The ranks that have a stream which has not ended.
    pub(super) known: Vec<Rank>,
    /// The ranks whose streams may have something to flush.
    pub(super) unsent: Vec<Rank>,
    /// The ranks that may have something to read.
    pub(super) readable: Vec<Rank>,
    /// The ranks that have been read from lately, and when to look for those that have gone quiet.
    read_lately: Vec<Rank>,
    acks_due: Instant,
    /// The buffer for reading. A stream keeps it for as long as it holds part of a record.
    spare: Input,
    pub(super) probes: Vec<Probe>,
    pub(super) ends: Vec<(Rank, End)>,
}

impl Streams {
    pub fn listen(
        ip: IpAddr,
        job: &Job,
        patience: Patience,
        host_timeout: Duration,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        Ok(Self {
            job: job.clone(),
            patience,
            host_timeout,
            listeners: Listeners::open(ip, job.size as usize, &poller)?,
            poller,
            streams: (0..job.size).map(|_| None).collect(),
            known: Vec::new(),
            unsent: Vec::new(),
            readable: Vec::new(),
            read_lately: Vec::new(),
            acks_due: Instant::now(),
            spare: Input::default(),
            probes: Vec::new(),
            ends: Vec::new(),
        })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.sockets.iter().map(|&(_, address)| address).collect()
    }

    /// Whether the listeners' backlogs cannot hold a call from every rank.
    pub fn is_cramped(&self) -> bool {
        self.listeners.cramped
    }

    #[inline]
    pub(super) fn get(&self, peer: Rank) -> Option<&Stream> {
        self.streams[peer.index()].as_deref()
    }

    #[inline]
    pub(super) fn stream(&mut self, peer: Rank) -> &mut Stream {
        self.streams[peer.index()].get_or_insert_with(|| {
            self.known.push(peer);
            let mut stream = Box::<Stream>::default();
            stream.yields = self.job.rank > peer;
            stream
        })
    }

    #[inline]
    pub fn knows_address(&self, peer: Rank) -> bool {
        self.get(peer).is_some_and(|stream| stream.address.is_some())
    }

    /// Says where `peer` listens. Nothing is sent.
    pub fn set_address(&mut self, peer: Rank, listener: SocketAddr) {
        self.stream(peer).address = Some(listener);
    }

    /// Whether a connection to `peer` is established.
    pub fn is_open(&self, peer: Rank) -> bool {
        self.get(peer).is_some_and(Stream::is_open)
    }

    /// How many bytes have come from `peer`.
    pub fn received(&self, peer: Rank) -> u64 {
        self.get(peer).map_or(0, |stream| stream.received)
    }

    /// How many of the latest frames to `peer` are not on the wire.
    #[inline]
    pub fn in_flight(&self, peer: Rank) -> u64 {
        self.get(peer).map_or(0, Stream::in_flight)
    }

    /// How many bytes of the stream to `peer` reach to the end of its last frame.
    pub fn frames_end(&self, peer: Rank) -> u64 {
        self.get(peer).map_or(0, |stream| stream.due)
    }

    /// How large the kernel makes the send buffer of a new connection to `peer`.
    pub fn first_buffer(&self, peer: Rank) -> usize {
        self.get(peer).map_or(0, |stream| stream.first_buffer)
    }

    /// About how many more bytes the kernel would take for `peer`.
    pub fn room(&self, peer: Rank) -> usize {
        self.get(peer).map_or(0, Stream::room)
    }

    /// How many of `len` bytes can be written to `peer` and hold up nothing, even if it is busy.
    pub fn spare_window(&mut self, peer: Rank, len: usize) -> usize {
        self.stream(peer).spare_window(len)
    }

    /// Starts to connect to `peer`, unless that has been done, and waits for at most `limit`.
    pub fn connect(&mut self, peer: Rank, limit: Duration) {
        let patience = self.patience;
        let stream = self.stream(peer);
        if let (Some(address), None) = (stream.address, &stream.dial)
            && !(stream.is_open() || stream.ended)
        {
            stream.dial = Some(Dial::new(address, patience));
            self.advance_dial(peer);
            if let Some(dial) = &self.stream(peer).dial {
                dial.wait(limit);
                self.advance_dial(peer);
            }
        }
    }

    #[cold]
    pub(super) fn advance_dial(&mut self, peer: Rank) {
        let Some(mut dial) = self.stream(peer).dial.take() else { return };
        let end = match dial.advance(Instant::now()) {
            None => return self.stream(peer).dial = Some(dial),
            // A listener that hangs up before the hello has taken this rank for a stranger.
            Some(Answer::Connected(socket)) if socket.is_readable() => {
                return self.stream(peer).dial = Some(Dial::new(dial.to, self.patience));
            }
            Some(Answer::Connected(socket)) => match self.adopt(&socket, peer) {
                Ok(()) => {
                    socket
                        .say(&Hello { key: self.job.key, from: self.job.rank, to: peer }.encode());
                    return self.stream(peer).dialled = Some(socket);
                }
                Err(error) => End::Lost(format!("it cannot be watched: {error}")),
            },
            Some(Answer::Refused) => End::Vanished,
            // A rank that is closing has not tried for long enough to tell others of a death.
            Some(Answer::Unreachable(why)) => {
                let end = if self.stream(peer).said_goodbye { End::Lost } else { End::Dead };
                end(format!("its host cannot be reached: {why}"))
            }
        };
        self.end(peer, end);
    }

    fn adopt(&mut self, socket: &Socket, peer: Rank) -> io::Result<()> {
        self.stream(peer).first_buffer = socket.send_buffer();
        socket.keep_alive(self.host_timeout)?;
        socket.send_at_once()?;
        self.poller.watch(socket, peer.0.into())
    }

    /// Takes every waiting call. One from a rank that has ended may still hold its last records.
    #[cold]
    pub(super) fn accept(&mut self) {
        for (peer, socket) in self.listeners.accept(&self.job, &self.poller) {
            let stream = self.stream(peer);
            if stream.accepted.is_none() && !stream.banned && self.adopt(&socket, peer).is_ok() {
                if self.stream(peer).ended && !self.known.contains(&peer) {
                    self.known.push(peer);
                }
                let stream = self.stream(peer);
                (stream.accepted, stream.dial) = (Some(socket), None);
                self.readable.push(peer);
                self.list(peer);
            }
        }
    }

    /// Takes a frame, if there is room.
    #[inline]
    pub fn write(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        if !self.is_open(peer) {
            self.connect(peer, FIRST_SEND_PATIENCE);
        }
        let taken = self.stream(peer).write(class, frame);
        self.list(peer);
        taken
    }

    /// Queues a record, which is never refused.
    pub fn push(&mut self, peer: Rank, record: &[u8]) {
        self.connect(peer, Duration::ZERO);
        self.stream(peer).push(record);
        self.list(peer);
    }

    #[inline]
    pub(super) fn list(&mut self, peer: Rank) {
        if !std::mem::replace(&mut self.stream(peer).listed, true) {
            self.unsent.push(peer);
        }
    }

    /// Whether anything waits for room, or for a connection.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends all that the kernel will take, and ends every burst. Returns whether anything left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.has_unsent() && self.flush_unsent()
    }

    fn flush_unsent(&mut self) -> bool {
        let mut unsent = std::mem::take(&mut self.unsent);
        let mut moved = false;
        unsent.retain(|&peer| {
            if self.stream(peer).dial.is_some() {
                self.advance_dial(peer);
            }
            let stream = self.stream(peer);
            stream.end_burst();
            moved |= stream.flush();
            stream.listed = stream.needs_flush();
            stream.listed
        });
        self.unsent = unsent;
        moved
    }

    /// Whether all that the program has sent, and that can still arrive, is on the wire.
    pub fn is_settled(&self) -> bool {
        self.unsent.iter().all(|&peer| self.get(peer).is_none_or(Stream::is_settled))
    }

    /// Has the kernel acknowledge the reads that no write has answered.
    pub fn acknowledge_reads(&mut self, only_quiet: bool) {
        let mut peers = std::mem::take(&mut self.read_lately);
        peers.retain(|&peer| {
            let stream = self.stream(peer);
            let is_quiet = stream.last_seen.take() == Some(stream.received);
            let waits = stream.unanswered && only_quiet && !is_quiet;
            stream.last_seen = waits.then_some(stream.received);
            if stream.unanswered && !waits {
                self.acknowledge(peer);
            }
            waits
        });
        (self.read_lately, self.acks_due) = (peers, Instant::now() + ACK_DELAY);
    }

    /// Finds the peers that have sent something, for [`Self::next_readable`].
    #[inline]
    pub fn poll(&mut self) {
        if !self.read_lately.is_empty() && Instant::now() >= self.acks_due {
            self.acknowledge_reads(true);
        }
        self.find_readable();
    }

    /// The next peer that may have sent something, with all its bytes that have not been used. They
    /// must be [given back](Self::keep).
    #[inline]
    pub fn next_readable(&mut self) -> Option<(Rank, Input)> {
        let peer = self.readable.pop()?;
        let input = std::mem::take(&mut self.stream(peer).input);
        Some((peer, if input.bytes().is_empty() { std::mem::take(&mut self.spare) } else { input }))
    }

    /// As [`Input::read`]. `None` if nothing has come.
    #[inline]
    pub fn read(
        &mut self,
        peer: Rank,
        input: &mut Input,
        first: &mut [u8],
    ) -> Option<(usize, bool)> {
        let read = self.stream(peer).read(input, first);
        let read = read.map_err(|hangup| self.hung_up(peer, hangup)).ok()??;
        if self.read_lately.is_empty() {
            self.acks_due = Instant::now() + ACK_DELAY;
        }
        let stream = self.stream(peer);
        if stream.last_seen.is_none() {
            stream.last_seen = Some(stream.received);
            self.read_lately.push(peer);
        }
        self.warm(peer);
        Some(read)
    }

    /// Takes back what [`Self::next_readable`] gave.
    #[inline]
    pub fn keep(&mut self, peer: Rank, input: Input) {
        if input.bytes().is_empty() {
            self.spare = input;
        } else if self.is_open(peer) {
            self.stream(peer).input = input;
        }
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        let sockets = || self.streams.iter().flatten().filter_map(|stream| stream.writer());
        socket::linger(|| sockets().any(socket::has_bytes_on_the_wire));
    }
}
