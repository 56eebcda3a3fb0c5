//! What the kernel shows of a peer's life, and the goodbye that tells a close from a death.
//!
//! Keepalive watches an idle connection. One whose bytes are not being acknowledged may lead to a
//! silent host, or only to a busy rank with a full window. A probe settles that: it connects to the
//! peer's listener and resets the connection, which the peer's kernel has not queued. A probe also
//! shows whether a connection that ended without a goodbye took its process with it.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use rustix::net::sockopt;

use super::stream::{Hangup, Stream};
use super::{Answer, Dial, Patience, Streams};
use crate::Rank;
use crate::transport::wire::record::Record;

/// A rank that closes answers every call that reached it this long before.
const NOTICE: Duration = Duration::from_millis(300);

/// How long a process that is ending may take from closing one socket to closing the last.
const EXIT_TIME: Duration = Duration::from_millis(50);

/// How long bytes go unacknowledged before the host is probed, and how long each attempt lasts.
const STALL: Duration = Duration::from_secs(1);

/// How often a rank that is closing tries again to reach a host.
const CLOSING_RETRIES: u32 = 2;

/// How a stream has ended.
#[derive(Debug)]
pub(crate) enum End {
    /// After a goodbye.
    Closed,
    /// The process has ended, but may have closed without knowing of this rank's call.
    Vanished,
    /// The process has ended without closing, or its host is silent.
    Dead(String),
    /// Only this connection is lost.
    Lost(String),
}

pub(super) struct Probe {
    peer: Rank,
    dial: Dial,
    due: Instant,
}

impl Streams {
    pub(super) fn end(&mut self, peer: Rank, end: End) {
        self.stream(peer).end();
        self.ends.push((peer, end));
    }

    #[cold]
    pub(super) fn hung_up(&mut self, peer: Rank, hangup: Hangup) {
        let stream = self.stream(peer);
        match (hangup, stream.address) {
            _ if stream.heard_goodbye => self.end(peer, End::Closed),
            (Hangup::TimedOut, _) => self.end(peer, self.silence()),
            (Hangup::Ended, None) => self.end(peer, End::Vanished),
            (Hangup::Ended, Some(address)) => {
                stream.noticed |= stream.accepted.is_some() || stream.received > 0;
                stream.end();
                let (dial, due) = (Dial::new(address, self.patience), Instant::now() + EXIT_TIME);
                self.probes.retain(|probe| probe.peer != peer);
                self.probes.push(Probe { peer, dial, due });
            }
        }
    }

    fn silence(&self) -> End {
        End::Dead(format!("its host has been silent for {:?}", self.host_timeout))
    }

    /// Advances dials and probes, and looks for streams that have stalled.
    pub fn tick(&mut self, now: Instant) {
        self.cool();
        for index in 0..self.known.len() {
            let peer = self.known[index];
            self.advance_dial(peer);
            let stream = self.stream(peer);
            stream.flush();
            stream.trim();
            if stream.needs_flush() {
                self.list(peer);
            }
            self.check_stall(peer, now);
        }
        let live = |stream: &Stream| stream.is_open() || !stream.ended;
        self.known.retain(|peer| self.streams[peer.index()].as_deref().is_some_and(live));
        for mut probe in std::mem::take(&mut self.probes) {
            match if now < probe.due { None } else { probe.dial.advance(now) } {
                // A rank without descriptors cannot ask, and blames no peer that it still reaches.
                None if probe.dial.is_starved() => self.probed(probe.peer, None),
                None => self.probes.push(probe),
                answer => self.probed(probe.peer, answer),
            }
        }
    }

    fn check_stall(&mut self, peer: Rank, now: Instant) {
        let stream = self.stream(peer);
        let Some(address) = stream.address.filter(|_| stream.is_open()) else { return };
        let Some((waited, owed)) = stream.time_without_progress(now) else { return };
        if !stream.noticed && waited >= NOTICE && !owed {
            // A socket that is readable may have been reset long ago, while this rank was away.
            stream.noticed = stream.writer().is_some_and(|socket| !socket.is_readable());
        }
        if waited >= STALL && owed && self.probes.iter().all(|probe| probe.peer != peer) {
            let retries = self.host_timeout.as_secs().saturating_sub(3).max(1);
            let patience = Patience { timeout: STALL, retries: retries.min(1 << 30) as u32 };
            self.probes.push(Probe { peer, dial: Dial::new(address, patience), due: now });
        }
    }

    fn probed(&mut self, peer: Rank, answer: Option<Answer>) {
        let stream = self.stream(peer);
        let end = match answer {
            _ if stream.banned => return,
            Some(Answer::Unreachable(_)) => self.silence(),
            Some(Answer::Refused) if !stream.is_open() && stream.noticed => {
                End::Dead("its process has ended without closing".into())
            }
            Some(Answer::Refused) if !stream.is_open() => End::Vanished,
            answer => {
                if let Some(Answer::Connected(socket)) = answer {
                    socket.reset();
                }
                if stream.is_open() {
                    return stream.restart_clock();
                }
                End::Lost("its connection was reset, or it has given this rank up".into())
            }
        };
        self.end(peer, end);
    }

    /// The streams that have ended since the last call. A peer's own call may hold its last records
    /// and its goodbye, so nothing is reported before every call has been accepted and read.
    pub fn take_ends(&mut self) -> Option<Vec<(Rank, End)>> {
        self.accept();
        if self.listeners.starved {
            return None;
        }
        let mut ends = std::mem::take(&mut self.ends);
        ends.retain(|&(peer, _)| !self.is_open(peer));
        Some(ends)
    }

    /// Whether a caller, or a frame, waits because this process has no descriptor to spare.
    pub fn is_starved(&self) -> bool {
        let starved = |stream: &Stream| stream.dial.as_ref().is_some_and(Dial::is_starved);
        self.listeners.starved
            || self.unsent.iter().any(|&peer| self.get(peer).is_some_and(starved))
    }

    /// Sends no more frames to `peer`.
    pub fn sever(&mut self, peer: Rank) {
        if let Some(stream) = &mut self.streams[peer.index()] {
            stream.sever();
        }
    }

    /// Hangs up on `peer`, now and whenever it calls. If it lives, it learns that it is given up.
    pub fn ban(&mut self, peer: Rank) {
        let stream = self.stream(peer);
        stream.end();
        stream.banned = true;
    }

    /// Notes that `peer` is closing, and will hang up once its last bytes are acknowledged.
    pub fn heard_goodbye(&mut self, peer: Rank) {
        let stream = self.stream(peer);
        stream.heard_goodbye = true;
        stream.sever();
    }

    /// Has the kernel acknowledge at once what has come from `peer`.
    pub fn acknowledge(&mut self, peer: Rank) {
        let stream = self.stream(peer);
        stream.unanswered = false;
        if let Some(socket) = stream.reader() {
            let _ = sockopt::set_tcp_quickack(socket, true);
        }
    }

    /// Says goodbye to the peers that are connected or being dialled and have not had one.
    pub fn say_goodbye(&mut self) {
        self.accept();
        for index in 0..self.known.len() {
            let peer = self.known[index];
            let stream = self.stream(peer);
            if let Some(dial) = &mut stream.dial {
                dial.limit_retries(CLOSING_RETRIES);
            }
            if (stream.is_open() || stream.dial.is_some()) && !stream.said_goodbye {
                stream.said_goodbye = true;
                self.push(peer, &Record::GOODBYE);
            }
        }
    }

    /// Whether the peers' kernels have acknowledged everything, as far as they can be reached.
    pub fn is_delivered(&self) -> bool {
        self.known.iter().filter_map(|&peer| self.get(peer)).all(|stream| match &stream.dial {
            Some(dial) => dial.is_starved(),
            None => !stream.is_open() || stream.delivered().1,
        })
    }

    /// Refuses every caller from now on, and hangs up on every peer.
    pub fn shut_down(&mut self) {
        self.listeners.sockets.clear();
        self.streams.iter_mut().flatten().for_each(|stream| stream.end());
    }
}
