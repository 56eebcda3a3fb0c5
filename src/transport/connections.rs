//! The table of connections: each peer is reached by the first transport that can.

use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::Carrier;
use super::shm::Shm;
use super::{
    Awaited, Block, Class, Events, Exposure, Frame, Link, Nap, Network, Placement, Pools,
    RemoteBuffer, SharedMemory, Transport,
};
use crate::buffer::Region;
use crate::{Rank, Result};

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
        self.shm.node.ranks()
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
        self.shm.only_hot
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

    /// The network, which the next poll covers because it is in use.
    #[inline]
    fn remote(&mut self) -> Option<impl DerefMut<Target = Carrier>> {
        (self.pace.used, self.pace.countdown) = (true, 0);
        Some(self.network.as_ref()?.carrier.lock())
    }

    /// Makes a `call` on the transport that reaches `peer`.
    #[inline(always)]
    fn with<R>(&mut self, peer: Rank, call: impl FnOnce(&mut dyn Transport) -> R) -> R {
        if !self.shm.reaches(peer)
            && let Some(mut remote) = self.remote()
        {
            return call(&mut **remote);
        }
        call(&mut self.shm)
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut impl Events) -> bool {
        let moved = self.network.as_ref().is_some_and(|it| it.carrier.lock().poll(events));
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
        self.with(peer, |it| it.connect(peer))
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.with(peer, |it| it.host(peer))
    }

    #[inline(always)]
    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        self.with(
            peer,
            #[inline(always)]
            |it| it.send(peer, class, frame),
        )
    }

    fn fragment(&mut self, peer: Rank, len: usize) -> usize {
        self.with(peer, |it| it.fragment(peer, len))
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        self.with(peer, |it| it.head_room(peer, len))
    }

    fn in_flight(&mut self, peer: Rank) -> u64 {
        self.with(peer, |it| it.in_flight(peer))
    }

    unsafe fn place(&mut self, placement: Placement, receivers_tag: Option<u64>) -> Option<u64> {
        // SAFETY: the caller's promise is passed on unchanged.
        self.with(placement.peer, |it| unsafe { it.place(placement, receivers_tag) })
    }

    fn recall(&mut self, token: u64, is_under_way: bool) {
        self.remote().iter_mut().for_each(|it| it.recall(token, is_under_way));
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.shm.poll(events)
            | (self.network.is_some() && !self.pace.skip() && self.poll_remote(events))
    }

    /// The network's transports have no cheaper way to poll one peer.
    #[inline(always)]
    fn poll_peer(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        self.shm.poll_peer(peer, events)
    }

    #[inline(always)]
    fn has_input(&self, peer: Rank) -> bool {
        self.shm.has_input(peer)
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.shm.is_idle() && (self.network.is_none() || self.pace.skip())
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.shm.tick(now, awaited, events);
        self.network.iter().for_each(|it| it.carrier.lock().tick(now, awaited, events));
    }

    /// The network's half of [`prepare_naps`](Self::prepare_naps).
    fn prepare_nap(&mut self) -> Option<Nap> {
        self.network.as_ref().map_or(Some(Nap::NONE), |it| it.carrier.lock().prepare_nap())
    }

    fn disown(&mut self, peer: Rank) {
        self.with(peer, |it| it.disown(peer));
    }

    fn settled(&mut self) -> bool {
        self.shm.settled() && self.remote().is_none_or(|mut it| it.settled())
    }

    fn close(&mut self) {
        self.shm.close();
        self.remote().iter_mut().for_each(|it| it.close());
    }
}

impl SharedMemory for Connections {
    #[inline(always)]
    fn send_local(&mut self, peer: Rank, frame: &Frame<'_>) -> bool {
        self.shm.send(peer, Class::Data, frame)
    }

    fn hand_over(&mut self, peer: Rank, block: Block) {
        self.shm.pools.hand_over(block, peer);
    }

    fn expose(&self, peer: Rank, key: u64, payload: &Region) -> Option<(Exposure, RemoteBuffer)> {
        let payload = payload.contiguous(payload.len()).filter(|_| self.shm.reaches(peer))?;
        Some(self.shm.expose(key, payload))
    }

    fn read(
        &self,
        peer: Rank,
        key: u64,
        from: RemoteBuffer,
        range: Range<usize>,
        into: &Region,
    ) -> bool {
        self.shm.read((peer, key), from, range, into)
    }
}
