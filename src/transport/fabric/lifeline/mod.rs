//! Tells a busy peer from a dead one, which libfabric cannot.
//!
//! A lifeline is a plain TCP connection to a listener of the peer's. Its kernel accepts it and
//! answers keepalive probes whether or not the peer polls, and ends it when the process ends. One
//! line serves both of its ranks. A rank that closes says so first, on every line or by calling the
//! peer's listener, so only a line that ends without a farewell means failure.
//!
//! A visit asks the same question once, and keeps no descriptor: it connects, and by the next tick
//! resets the connection, which the peer's kernel has not queued. So a busy peer can take any
//! number of them.

mod dial;
mod goodbye;
mod line;
mod socket;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};

pub(super) use self::dial::{Answer, Dial, Patience};
use self::line::{Heard, Line};
pub(super) use self::socket::Socket;
use super::wire::card::MAX_ADDRESSES;
use super::wire::hello::{Farewell, Hello};
use crate::Rank;
use crate::transport::Job;

/// The most callers that may stay without a hello. A peer that is turned away calls again.
const MAX_NAMELESS: usize = 128;

/// The most visits, or goodbyes, that are under way at once.
const MOST_CALLS: usize = 256;

/// How long a listener's kernel keeps a silent caller out of the backlog.
const SILENT_CALL_SECONDS: i32 = 10;

/// What a lifeline has shown. A loss may yet be followed by news of a clean close.
#[derive(Debug)]
pub(super) enum Fate {
    /// With the peer's last acknowledgement.
    Closed(Option<u32>),
    /// With how it showed.
    Lost(String),
}

enum Watch {
    /// By the line with this number.
    Held(u64),
    Dialling,
    Over,
}

pub(super) struct Lifelines {
    job: Job,
    patience: Patience,
    host_timeout: Duration,
    listeners: Vec<(Socket, SocketAddr)>,
    /// Whether their backlogs cannot hold a call from every rank.
    pub cramped: bool,
    /// Knows the listeners by their index, and the lines by their numbers, which are higher.
    readable: OwnedFd,
    lines: BTreeMap<u64, Line>,
    last_number: u64,
    nameless: BTreeSet<u64>,
    watches: HashMap<Rank, Watch>,
    dials: Vec<(Rank, Dial)>,
    /// For the transport to drain.
    pub fates: Vec<(Rank, Fate)>,
}

impl Lifelines {
    pub fn listen(
        ip: IpAddr,
        job: &Job,
        patience: Patience,
        host_timeout: Duration,
    ) -> io::Result<Self> {
        // A full backlog would make a busy rank look like a silent host, so it must hold the job.
        let backlog = std::fs::read_to_string("/proc/sys/net/core/somaxconn");
        let backlog = backlog.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(128usize);
        let count = (2 * job.size as usize).div_ceil(backlog.max(1)).min(MAX_ADDRESSES);
        let cramped = count * backlog < job.size as usize;
        let listeners = (0..count).map(|_| Socket::listen(ip)).collect::<io::Result<Vec<_>>>()?;
        let readable = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, (listener, _)) in (0..).zip(&listeners) {
            listener.defer_silent_callers(SILENT_CALL_SECONDS)?;
            epoll::add(
                &readable,
                listener,
                epoll::EventData::new_u64(index),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(Self {
            job: job.clone(),
            patience,
            host_timeout,
            listeners,
            cramped,
            readable,
            lines: BTreeMap::new(),
            last_number: MAX_ADDRESSES as u64,
            nameless: BTreeSet::new(),
            watches: HashMap::new(),
            dials: Vec::new(),
            fates: Vec::new(),
        })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners.iter().map(|&(_, address)| address).collect()
    }

    /// Whether `peer`'s end would be noticed, or has been.
    pub fn is_watching(&self, peer: Rank) -> bool {
        self.watches.contains_key(&peer)
    }

    /// Starts to watch a peer that is not watched yet.
    pub fn watch(&mut self, peer: Rank, listener: SocketAddr) {
        self.watches.insert(peer, Watch::Dialling);
        self.dials.retain(|&(visited, _)| visited != peer);
        self.dials.push((peer, Dial::new(listener, self.patience)));
    }

    /// How many peers are watched, or have been.
    pub fn watched(&self) -> usize {
        self.watches.len()
    }

    /// Finds out once whether a peer is there. Returns false if too many calls are under way.
    pub fn visit(&mut self, peer: Rank, listener: SocketAddr) -> bool {
        let room = self.dials.len() < MOST_CALLS;
        if room && self.dials.iter().all(|&(dialled, _)| dialled != peer) {
            self.dials.push((peer, Dial::new(listener, self.patience)));
        }
        room
    }

    #[cfg(test)]
    pub fn take_caller(&self) -> bool {
        self.listeners.iter().any(|(listener, _)| listener.accept().is_ok())
    }

    /// Hangs up on `peer`, now and whenever it calls. If it lives, it learns that it is given up.
    pub fn forget(&mut self, peer: Rank) {
        self.watches.insert(peer, Watch::Over);
        self.dials.retain(|&(dialled, _)| dialled != peer);
        let theirs = self.lines.iter().filter(|(_, line)| line.peer == Some(peer));
        for number in theirs.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.hang_up(number, None);
        }
    }

    /// Answers calls, reads lines and advances dials, without waiting.
    pub fn tend(&mut self, now: Instant) {
        self.read();
        for (peer, mut dial) in std::mem::take(&mut self.dials) {
            let loss = match dial.advance(now) {
                None => {
                    self.dials.push((peer, dial));
                    continue;
                }
                Some(Answer::Connected(socket)) if !self.is_watching(peer) => {
                    socket.reset();
                    continue;
                }
                Some(Answer::Connected(socket)) => match self.adopt(socket, Some(peer)) {
                    Ok(number) => {
                        self.lines[&number].socket.say(&self.hello(peer));
                        self.watches.insert(peer, Watch::Held(number));
                        continue;
                    }
                    Err(error) => format!("it cannot be watched: {error}"),
                },
                Some(Answer::Unreachable(_)) if dial.is_starved() => {
                    self.dials.push((peer, Dial::new(dial.to, self.patience)));
                    continue;
                }
                Some(Answer::Refused) => "its process has ended".into(),
                Some(Answer::Unreachable(why)) => format!("its host cannot be reached: {why}"),
            };
            self.fates.push((peer, Fate::Lost(loss)));
        }
    }

    fn hello(&self, to: Rank) -> [u8; Hello::LEN] {
        Hello { key: self.job.key, from: self.job.rank, to }.encode()
    }

    fn read(&mut self) {
        let mut events = [MaybeUninit::uninit(); 256];
        let at_once = Timespec::default();
        let Ok((ready, _)) = epoll::wait(&self.readable, &mut events, Some(&at_once)) else {
            return;
        };
        for number in ready.iter().map(|event| event.data.u64()) {
            if number < self.listeners.len() as u64 {
                self.answer(number as usize);
            } else {
                self.hear(number);
            }
        }
    }

    fn answer(&mut self, listener: usize) {
        for _ in 0..self.job.size as usize + MAX_NAMELESS {
            let Ok(socket) = self.listeners[listener].0.accept() else { return };
            if let Ok(number) = self.adopt(socket, None) {
                self.nameless.insert(number);
                self.hear(number);
            }
            if self.nameless.len() > MAX_NAMELESS
                && let Some(&oldest) = self.nameless.first()
            {
                self.hang_up(oldest, Some(Farewell::Spare));
            }
        }
    }

    fn adopt(&mut self, socket: Socket, peer: Option<Rank>) -> io::Result<u64> {
        let line = Line::new(socket, peer, self.host_timeout)?;
        self.last_number += 1;
        let data = epoll::EventData::new_u64(self.last_number);
        epoll::add(&self.readable, &line.socket, data, epoll::EventFlags::IN)?;
        self.lines.insert(self.last_number, line);
        Ok(self.last_number)
    }

    fn hear(&mut self, number: u64) {
        let Some(line) = self.lines.get_mut(&number) else { return };
        let Some(heard) = line.listen() else { return };
        let fate = match (heard, line.peer) {
            (Heard::Hello(Hello { key, from, to }), _)
                if (key, to) == (self.job.key, self.job.rank) && from.0 < self.job.size =>
            {
                line.peer = Some(from);
                return self.greeted(number, from);
            }
            (_, None) => None,
            (Heard::Farewell(Farewell::Spare), Some(peer)) => {
                if matches!(self.watches.get(&peer), Some(&Watch::Held(held)) if held == number) {
                    self.watches.remove(&peer);
                }
                None
            }
            (Heard::Farewell(Farewell::Closed(ack)), Some(peer)) => Some((peer, Fate::Closed(ack))),
            (Heard::Silence, Some(peer)) => {
                let how = format!("its host has been silent for {:?}", self.host_timeout);
                Some((peer, Fate::Lost(how)))
            }
            (Heard::End | Heard::Hello(_), Some(peer)) => Some((
                peer,
                Fate::Lost(
                    "its process has ended without closing, or has given this rank up".into(),
                ),
            )),
        };
        self.fates.extend(fate);
        self.hang_up(number, None);
    }

    /// When two ranks have called each other, the line of the lower one stays.
    fn greeted(&mut self, number: u64, peer: Rank) {
        self.nameless.remove(&number);
        self.hear(number);
        match self.watches.get(&peer) {
            Some(Watch::Over) => self.hang_up(number, None),
            Some(Watch::Held(_)) if self.job.rank < peer => {
                self.hang_up(number, Some(Farewell::Spare));
            }
            _ => {
                self.dials.retain(|&(dialled, _)| dialled != peer);
                self.watches.insert(peer, Watch::Held(number));
            }
        }
    }

    fn hang_up(&mut self, number: u64, farewell: Option<Farewell>) {
        self.nameless.remove(&number);
        if let Some(line) = self.lines.remove(&number) {
            if let Some(farewell) = farewell {
                line.socket.say(&farewell.encode());
            }
            let _ = epoll::delete(&self.readable, &line.socket);
        }
    }
}
