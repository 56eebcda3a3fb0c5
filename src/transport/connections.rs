//! The table of connections: each peer is reached by the first transport that can.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shm::Shm;
use super::{
    Awaited, Block, Class, Events, Exposure, Frame, Link, Nap, Network, Placement, Pools,
    RemoteBuffer, SharedMemory, Transport,
};
use crate::buffer::Region;
use crate::{Rank, Result, TransportKind};

/// Polling the network can be a system call, so while it is idle and local peers are not, it is
/// polled about this often.
const IDLE_PERIOD: Duration = Duration::from_micros(25);
/// The same while they are idle too. A program that tests between short steps then pays little.
const LONE_PERIOD: Duration = Duration::from_micros(2);
/// Then the clock is read only after this many polls in a row have found nothing.
const LONE_POLLS: u32 = 64;
/// It counts as idle this long after its last frame.
const IDLE_AFTER: Duration = Duration::from_micros(500);
const MAX_STRIDE: u32 = 4096;

pub(crate) struct Connections {
    shm: Shm,
    /// Present if any peer is beyond shared memory.
    network: Option<Box<Network>>,
    pace: Pace,
}

/// Turns such a period into a count of polls, which is cheaper to follow than a clock.
struct Pace {
    countdown: u32,
    stride: u32,
    used: bool,
    /// How many polls of the network in a row have found nothing.
    fruitless: u32,
    last_poll: Instant,
    last_use: Instant,
}

impl Connections {
    pub fn new(shm: Shm, network: Option<Network>) -> Self {
        let now = Instant::now();
        let pace = Pace {
            countdown: 0,
            stride: 1,
            used: false,
            fruitless: 0,
            last_poll: now,
            last_use: now,
        };
        Self { shm, network: network.map(Box::new), pace }
    }

    pub fn route(&self, peer: Rank) -> TransportKind {
        if self.shm.reaches(peer) { TransportKind::Shm } else { TransportKind::Fabric }
    }

    pub fn network(&self) -> Option<&Network> {
        self.network.as_deref()
    }

    /// Whether `peer` is reached through shared memory.
    #[inline(always)]
    pub fn is_local(&self, peer: Rank) -> bool {
        self.shm.reaches(peer)
    }

    /// The ranks of this rank's node, in order.
    pub fn node(&self) -> Vec<Rank> {
        self.shm.ranks()
    }

    /// The node's loan pools.
    #[inline(always)]
    pub fn pools(&mut self) -> &mut Pools {
        &mut self.shm.pools
    }

    /// Whether any peer has a loan from this rank's pool.
    pub fn has_borrowers(&self) -> bool {
        self.shm.pools.has_borrowers()
    }

    /// The rank that a message from any rank is likeliest to come from. It may be none of the job's.
    #[inline(always)]
    pub fn likely_sender(&self) -> Rank {
        self.shm.only_hot_ring()
    }

    /// Takes frames from `peer` alone, for a caller that waits for it. It does nothing unless that
    /// is cheaper than a [`poll`](Self::poll). Returns whether anything moved.
    #[inline(always)]
    pub fn poll_peer(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        self.shm.poll_peer(peer, events)
    }

    /// As [`poll_peer`](Self::poll_peer), for callers that are not worth a copy of its code.
    #[inline(always)]
    pub fn drain(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        self.shm.drain(peer, events)
    }

    /// Whether [`poll_peer`](Self::poll_peer) has a frame to take.
    #[inline(always)]
    pub fn has_input(&self, peer: Rank) -> bool {
        self.shm.has_input(peer)
    }

    /// Whether a poll is known to have nothing to do. If so, this cheaper call counts as that poll.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        self.shm.is_idle() && (self.network.is_none() || self.pace.skip())
    }

    /// Follows the sleep that [`prepare_naps`](Self::prepare_naps) allowed.
    pub fn end_nap(&mut self) {
        self.shm.end_nap();
        self.hurry();
    }

    /// Has the next poll cover the network, because more time has passed than the count shows.
    #[inline]
    pub fn hurry(&mut self) {
        self.pace.countdown = 0;
    }

    /// What to sleep on: one nap for each transport. `None` if there is work.
    pub fn prepare_naps(&mut self) -> Option<[Nap; 2]> {
        let remote = self.prepare_nap();
        self.hurry();
        Some([remote?, self.shm.prepare_nap()?])
    }

    fn remote(&mut self) -> &mut Network {
        (self.pace.used, self.pace.countdown) = (true, 0);
        self.network.as_mut().expect("a job with a remote peer has a network")
    }

    #[inline(never)]
    fn send_remote(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        self.remote().send(peer, class, frame)
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut impl Events) -> bool {
        let moved = self.network.as_mut().is_some_and(|network| network.poll(events));
        self.pace.used |= moved;
        self.pace.fruitless = if moved { 0 } else { self.pace.fruitless.saturating_add(1) };
        if self.shm.has_hot_rings() {
            self.pace.restart(Instant::now(), IDLE_PERIOD);
        } else if self.pace.fruitless > LONE_POLLS {
            let now = Instant::now();
            self.pace.restart(now, LONE_PERIOD);
            if now - self.pace.last_use < IDLE_AFTER {
                self.pace.fruitless = 0;
            }
        }
        moved
    }
}

impl Pace {
    /// Counts a poll, and returns whether that may leave the network out.
    #[inline(always)]
    fn skip(&mut self) -> bool {
        self.countdown.checked_sub(1).inspect(|&left| self.countdown = left).is_some()
    }

    fn restart(&mut self, now: Instant, period: Duration) {
        if std::mem::take(&mut self.used) {
            self.last_use = now;
        }
        let elapsed = now - std::mem::replace(&mut self.last_poll, now);
        self.stride = if now - self.last_use < IDLE_AFTER {
            1
        } else {
            let fitting = self.stride as f32 * period.div_duration_f32(elapsed);
            (fitting as u32).clamp(1, MAX_STRIDE.min(2 * self.stride))
        };
        self.countdown = self.stride - 1;
    }
}

impl Transport for Connections {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        if self.shm.reaches(peer) { self.shm.connect(peer) } else { self.remote().connect(peer) }
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        match &mut self.network {
            Some(network) if !self.shm.reaches(peer) => network.host(peer),
            _ => self.shm.host(peer),
        }
    }

    #[inline(always)]
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        if self.shm.reaches(peer) {
            self.shm.send(peer, class, frame)
        } else {
            self.send_remote(peer, class, frame)
        }
    }

    /// Only shared memory has instant links, so the frame can stay in registers.
    #[inline(always)]
    fn inject(&mut self, peer: Rank, frame: Frame<'_>) -> bool {
        self.shm.inject(peer, frame)
    }

    fn fragment(&self, peer: Rank, len: usize) -> usize {
        let remote = self.network.as_ref().filter(|_| !self.shm.reaches(peer));
        remote.map_or_else(|| self.shm.fragment(peer, len), |network| network.fragment(peer, len))
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        if self.shm.reaches(peer) { 0 } else { self.remote().head_room(peer, len) }
    }

    #[inline]
    fn in_flight(&self, peer: Rank) -> u64 {
        let remote = self.network.as_ref().filter(|_| !self.shm.reaches(peer));
        remote.map_or(0, |network| network.in_flight(peer))
    }

    unsafe fn place(&mut self, placement: Placement, receivers_tag: Option<u64>) -> Option<u64> {
        if self.shm.reaches(placement.peer) {
            return None;
        }
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { self.remote().place(placement, receivers_tag) }
    }

    fn recall(&mut self, token: u64, is_under_way: bool) {
        self.network.iter_mut().for_each(|network| network.recall(token, is_under_way));
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.shm.poll(events)
            | (self.network.is_some() && !self.pace.skip() && self.poll_remote(events))
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.shm.tick(now, awaited, events);
        if let Some(network) = &mut self.network {
            let ranks = awaited.ranks.iter().copied().filter(|&rank| !self.shm.reaches(rank));
            network.tick(now, &Awaited { ranks: ranks.collect(), anyone: awaited.anyone }, events);
        }
    }

    /// The network's half of [`prepare_naps`](Self::prepare_naps).
    fn prepare_nap(&mut self) -> Option<Nap> {
        self.network.as_mut().map_or(Some(Nap::NONE), |network| network.prepare_nap())
    }

    fn disown(&mut self, peer: Rank) {
        if self.shm.reaches(peer) { self.shm.disown(peer) } else { self.remote().disown(peer) }
    }

    /// A frame in a ring outlives its sender, so only the network has any to settle.
    fn settled(&mut self) -> bool {
        self.hurry();
        self.network.as_mut().is_none_or(|network| network.settled())
    }

    fn close(&mut self) {
        self.shm.close();
        if let Some(network) = &mut self.network {
            network.close();
        }
    }
}

impl SharedMemory for Connections {
    fn hand_over(&mut self, peer: Rank, block: Block) {
        self.shm.hand_over(peer, block);
    }

    fn expose(&self, peer: Rank, key: u64, payload: &Region) -> Option<(Exposure, RemoteBuffer)> {
        self.shm.expose(peer, key, payload)
    }

    fn read(
        &self,
        peer: Rank,
        key: u64,
        from: RemoteBuffer,
        range: Range<usize>,
        into: &Region,
    ) -> bool {
        self.shm.read(peer, key, from, range, into)
    }
}
