//! What the kernel shows of a peer's life.
//!
//! Keepalive watches an idle connection. One whose bytes are not being acknowledged may lead to a
//! silent host, or only to a busy rank with a full window. A probe settles that: it connects to the
//! peer's listener and resets the connection, which the peer's kernel has not queued. A probe also
//! shows whether a connection that ended without a goodbye took its process with it.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::stream::Stream;
use super::{Answer, Dial, Patience, Tcp};
use crate::Rank;

/// A rank that closes answers every call that reached it this long before.
const NOTICE: Duration = Duration::from_millis(300);

/// How long a process that is ending may take from closing one socket to closing the last.
const EXIT_TIME: Duration = Duration::from_millis(50);

/// How long an exit may take on a crowded machine. A peer is alive if it still answers a probe after this.
const SLOW_EXIT_TIME: Duration = Duration::from_millis(300);

/// How long bytes go unacknowledged before the host is probed, and how long each attempt lasts.
const STALL: Duration = Duration::from_secs(1);

/// How a stream has ended.
#[derive(Debug)]
pub(super) enum End {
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
    pub peer: Rank,
    dial: Dial,
    due: Instant,
}

impl Tcp {
    pub(super) fn end(&mut self, peer: Rank, end: End) {
        self.streams.open(peer).end();
        self.ends.push((peer, end));
    }

    #[cold]
    pub(super) fn hung_up(&mut self, peer: Rank, error: Errno) {
        let stream = self.streams.open(peer);
        if stream.heard_goodbye {
            return self.end(peer, End::Closed);
        } else if !matches!(error, Errno::PIPE | Errno::CONNRESET) {
            // Keepalive has given up on the host.
            return self.end(peer, self.silence());
        }
        stream.noticed |= stream.accepted.is_some() || stream.received > 0;
        stream.end();
        self.probes.retain(|probe| probe.peer != peer);
        self.probe(peer, self.patience, Instant::now() + EXIT_TIME);
    }

    fn probe(&mut self, peer: Rank, patience: Patience, due: Instant) {
        let probe = self.locate(peer).map(|to| Probe { peer, dial: Dial::new(to, patience), due });
        self.probes.extend(probe);
    }

    fn silence(&self) -> End {
        End::Dead(format!("its host has been silent for {:?}", self.host_timeout))
    }

    /// Advances dials and probes, and looks for streams that have stalled.
    pub(super) fn examine_streams(&mut self, now: Instant) {
        self.cool();
        for peer in self.streams.peers(Stream::is_live) {
            self.list(peer).trim();
        }
        self.flush();
        for peer in self.streams.peers(Stream::is_open) {
            self.check_stall(peer, now);
        }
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
        let stream = self.streams.open(peer);
        let Some((waited, owed)) = stream.time_without_progress(now) else { return };
        if !stream.noticed && waited >= NOTICE && !owed {
            // A socket that is readable may have been reset long ago, while this rank was away.
            stream.noticed = stream.writer().is_some_and(|socket| !socket.is_readable());
        }
        if waited >= STALL && owed && self.probes.iter().all(|probe| probe.peer != peer) {
            let retries = self.host_timeout.as_secs().saturating_sub(3).max(1);
            let patience = Patience { timeout: STALL, retries: retries.min(1 << 30) as u32 };
            self.probe(peer, patience, now);
        }
    }

    fn probed(&mut self, peer: Rank, answer: Option<Answer>) {
        let stream = self.streams.open(peer);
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
                    return stream.acknowledged = None;
                }
                if !std::mem::replace(&mut stream.outlived, true) {
                    return self.probe(peer, self.patience, Instant::now() + SLOW_EXIT_TIME);
                }
                End::Lost("its connection was reset, or it has given this rank up".into())
            }
        };
        self.end(peer, end);
    }
}
