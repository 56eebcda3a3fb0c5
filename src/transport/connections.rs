//! The table of connections: each peer is reached by the first transport that can.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fabric::Fabric;
use super::shm::Shm;
use super::{
    Awaited, Block, Class, Events, Exposure, Frame, Link, Nap, Placement, RemoteBuffer, Transport,
};
use crate::buffer::Region;
use crate::{Rank, Result, TransportKind};

/// Polling the fabric can be a system call, so while it is idle and local peers are not, it is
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
    pub shm: Shm,
    /// Present if any peer is beyond shared memory.
    pub fabric: Option<Box<Fabric>>,
    pace: Pace,
}

/// Turns such a period into a count of polls, which is cheaper to follow than a clock.
struct Pace {
    countdown: u32,
    stride: u32,
    used: bool,
    /// How many polls of the fabric in a row have found nothing.
    fruitless: u32,
    last_poll: Instant,
    last_use: Instant,
}

impl Connections {
    pub fn new(shm: Shm, fabric: Option<Fabric>) -> Self {
        let now = Instant::now();
        let pace = Pace {
            countdown: 0,
            stride: 1,
            used: false,
            fruitless: 0,
            last_poll: now,
            last_use: now,
        };
        Self { shm, fabric: fabric.map(Box::new), pace }
    }

    pub fn route(&self, peer: Rank) -> TransportKind {
        if self.shm.reaches(peer) { TransportKind::Shm } else { TransportKind::Fabric }
    }

    /// Has the next poll cover the fabric, because more time has passed than the count shows.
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

    fn remote(&mut self) -> &mut Fabric {
        (self.pace.used, self.pace.countdown) = (true, 0);
        self.fabric.as_mut().expect("a job with a remote peer has a fabric")
    }

    #[inline(never)]
    fn send_remote(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        self.remote().send(peer, class, frame)
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut impl Events) -> bool {
        let moved = self.fabric.as_mut().is_some_and(|fabric| fabric.poll(events));
        self.pace.used |= moved;
        self.pace.fruitless = if moved { 0 } else { self.pace.fruitless.saturating_add(1) };
        if self.shm.has_hot_rings() {
            self.pace.restart(Instant::now(), IDLE_PERIOD);
        } else if self.pace.fruitless > LONE_POLLS {
            self.pace.restart(Instant::now(), LONE_PERIOD);
        }
        moved
    }
}

impl Pace {
    /// Counts a poll, and returns whether that may leave the fabric out.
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
        match &mut self.fabric {
            Some(fabric) if !self.shm.reaches(peer) => fabric.host(peer),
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

    fn fragment(&self, peer: Rank, len: usize) -> usize {
        let remote = self.fabric.as_ref().filter(|_| !self.shm.reaches(peer));
        remote.map_or_else(|| self.shm.fragment(peer, len), |fabric| fabric.fragment(peer, len))
    }

    fn room_to_carry(&mut self, peer: Rank, len: usize) -> Option<usize> {
        self.fabric.as_mut().filter(|_| !self.shm.reaches(peer))?.room_to_carry(peer, len)
    }

    fn in_flight(&self, peer: Rank) -> u64 {
        let remote = self.fabric.as_ref().filter(|_| !self.shm.reaches(peer));
        remote.map_or(0, |fabric| fabric.in_flight(peer))
    }

    unsafe fn place(&mut self, placement: Placement) {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { self.remote().place(placement) }
    }

    unsafe fn send_ahead(&mut self, placement: Placement) -> bool {
        // SAFETY: as in `place`.
        unsafe { self.remote().send_ahead(placement) }
    }

    #[inline]
    fn decline(&mut self, peer: Rank, key: u64) {
        if !self.shm.reaches(peer) {
            self.remote().decline(peer, key);
        }
    }

    fn recall(&mut self, token: u64) {
        self.remote().recall(token);
    }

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

    #[inline(always)]
    fn poll_peer(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        self.shm.poll_peer(peer, events)
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.shm.is_idle() && (self.fabric.is_none() || self.pace.skip())
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.shm.poll(events)
            | (self.fabric.is_some() && !self.pace.skip() && self.poll_remote(events))
    }

    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events) {
        self.shm.tick(now, awaited, events);
        if let Some(fabric) = &mut self.fabric {
            let ranks = awaited.ranks.iter().copied().filter(|&rank| !self.shm.reaches(rank));
            fabric.tick(now, &Awaited { ranks: ranks.collect(), anyone: awaited.anyone }, events);
        }
    }

    /// The fabric's half of [`prepare_naps`](Self::prepare_naps).
    fn prepare_nap(&mut self) -> Option<Nap> {
        let nothing = Nap { descriptor: None, limit: Duration::MAX };
        self.fabric.as_mut().map_or(Some(nothing), |fabric| fabric.prepare_nap())
    }

    fn end_nap(&mut self) {
        self.shm.end_nap();
        self.hurry();
    }

    fn disown(&mut self, peer: Rank) {
        if self.shm.reaches(peer) { self.shm.disown(peer) } else { self.remote().disown(peer) }
    }

    /// A frame in a ring outlives its sender, so only the fabric has any to settle.
    fn settled(&mut self) -> bool {
        self.hurry();
        self.fabric.as_mut().is_none_or(|fabric| fabric.settled())
    }

    fn close(&mut self) {
        self.shm.close();
        if let Some(fabric) = &mut self.fabric {
            fabric.close();
        }
    }
}
