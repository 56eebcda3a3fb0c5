//! Finds the sockets that have something to read.
//!
//! Every socket is in an epoll set. That costs a tenth of a short message's latency, so the few
//! peers that keep sending are *hot*: their sockets are muted in the set, and read at every poll.
#![forbid(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{Timespec, epoll};

use super::stream::Stream;
use super::{Socket, Tcp};
use crate::Rank;

/// The set's key for listeners and anonymous callers. A connection's key is its rank.
pub(super) const CALLERS: u64 = u64::MAX;

/// The most hot peers. Each makes every poll a little slower.
const MAX_HOT: usize = 4;

/// A peer is hot after this many reads with no sleep or tick between them.
const HOT_AFTER: u32 = 16;

const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub(super) struct Poller {
    /// A socket leaves it when it is closed.
    set: OwnedFd,
    pub hot: Vec<Rank>,
    /// The peers that have been read since the last tick or sleep.
    warm: Vec<Rank>,
    /// The peers that may have something to read.
    pub readable: Vec<Rank>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { set, hot: Vec::new(), warm: Vec::new(), readable: Vec::new() })
    }

    pub fn watch(&self, socket: &Socket, key: u64) -> io::Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(key), epoll::EventFlags::IN);
        let added = epoll::add(&self.set, socket, data, flags);
        Ok(added.or_else(|_| epoll::modify(&self.set, socket, data, flags))?)
    }

    /// Changing a member of the set takes no memory, and so cannot fail.
    fn listen_for(&self, flags: epoll::EventFlags, socket: &Socket, peer: Rank) {
        let _ = epoll::modify(&self.set, socket, epoll::EventData::new_u64(peer.0.into()), flags);
    }

    /// Counts `reads` from `peer`, which may make it hot.
    #[inline]
    pub fn warm(&mut self, peer: Rank, stream: &mut Stream, reads: u32) {
        let before = stream.reads;
        stream.reads = before.saturating_add(reads);
        self.warm.extend((before == 0 && reads > 0).then_some(peer));
        if before < HOT_AFTER
            && stream.reads >= HOT_AFTER
            && let Some(socket) = stream.reader().filter(|_| self.hot.len() < MAX_HOT)
        {
            self.listen_for(epoll::EventFlags::empty(), socket, peer);
            self.hot.push(peer);
        }
    }
}

impl Tcp {
    /// Becomes readable when someone calls, or a peer that is not [hot](Self::cool) has sent.
    pub(in crate::transport) fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.set.as_fd()
    }

    /// Returns every hot peer to the set.
    pub(super) fn cool(&mut self) {
        self.poller.warm.drain(..).for_each(|peer| self.streams.open(peer).reads = 0);
        while let Some(peer) = self.poller.hot.pop() {
            let stream = self.streams.open(peer);
            for socket in stream.accepted.iter().chain(&stream.dialled) {
                self.poller.listen_for(epoll::EventFlags::IN, socket, peer);
            }
        }
    }

    /// Lists the peers in the set that have sent something as readable, and takes calls.
    pub(super) fn find_readable(&mut self) {
        let mut events = [MaybeUninit::uninit(); 256];
        let Ok((ready, _)) = epoll::wait(&self.poller.set, &mut events, Some(&AT_ONCE)) else {
            return;
        };
        // A peer that has moved to our connection has sent its first records on one of its own,
        // which must be accepted and read before ours is.
        let unread = |stream: &Stream| stream.received == 0 && stream.accepted.is_none();
        let keys = || ready.iter().map(|event| event.data.u64());
        let accept =
            keys().any(|key| key == CALLERS || unread(self.streams.open(Rank(key as u32))));
        if accept {
            self.accept();
        }
        for peer in keys().filter(|&key| key != CALLERS).map(|key| Rank(key as u32)) {
            if !(accept && self.listeners.starved && unread(self.streams.open(peer))) {
                self.poller.readable.push(peer);
            }
        }
    }
}
