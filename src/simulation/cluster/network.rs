//! The simulated network between nodes. It keeps the promises of [`Transport`], and takes every
//! liberty that they leave: a seed decides its delays, its room, where it cuts frames, and which
//! zero-copy transfers fail.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{EventfdFlags, eventfd};

use super::Shared;
use super::scheduler::random_time;
use super::transfers::Transfers;
use crate::simulation::wire::deliver;
use crate::transport::{
    Awaited, Class, Departure, Events, Frame, Job, Link, Sleep, TICK, Transport, ZeroCopy,
};
use crate::{Rank, Result};

/// The most frames that one poll takes from one peer.
const FRAMES_PER_POLL: usize = 8;

/// What lies between the ranks' [`Port`]s.
pub struct Switch {
    profile: Profile,
    /// For each rank, an eventfd that is written when there may be something new for it.
    bells: Vec<OwnedFd>,
    traffic: Mutex<Traffic>,
}

/// The kind of network that a run has.
#[derive(Clone, Copy)]
struct Profile {
    latency: Duration,
    max_payload: usize,
    /// How many data frames may be on their way to one peer. One more may be a control frame.
    room: usize,
    /// Whether some frames leave only when their sender next polls.
    holds_frames: bool,
    /// Whether frames arrive in pieces, as from a stream.
    cuts_frames: bool,
    head_room: usize,
    shortest_zero_copy: usize,
}

struct Traffic {
    rng: Rng,
    /// By sender, and then by receiver.
    lanes: Vec<Vec<Lane>>,
    transfers: Transfers,
    /// What is to befall some ranks, and after how many more of their frames.
    accidents: HashMap<Rank, (Accident, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Accident {
    /// The rank is dead to its peers. It runs on, with no network, until its program gives up.
    Crash,
    /// Its link with this peer is lost, and both live.
    Reset(Rank),
    /// The same, but the peer takes that for a close.
    Forsake(Rank),
    /// Nothing of its reaches this peer for a tick.
    Stall(Rank),
}

/// What one rank has sent to another.
#[derive(Clone, Default)]
struct Lane {
    /// Frames that wait for their sender to poll.
    held: VecDeque<Vec<u8>>,
    /// In order, each with the time at which it arrives.
    packets: VecDeque<(Duration, Packet)>,
    /// Whether either rank has left. What is sent from then on is dropped.
    is_closed: bool,
    stalled_until: Duration,
}

#[derive(Clone)]
enum Packet {
    Frame(Vec<u8>),
    Departure(Departure),
}

impl Switch {
    pub fn new(mut rng: Rng, ranks: u32) -> Self {
        let profile = Profile {
            latency: Duration::from_micros([10, 300, 10_000][rng.usize(..3)]),
            max_payload: [1000, 8 << 10, 64 << 10][rng.usize(..3)],
            room: [2, 8, 1000][rng.usize(..3)],
            holds_frames: rng.bool(),
            cuts_frames: rng.bool(),
            head_room: [0, 500, usize::MAX][rng.usize(..3)],
            shortest_zero_copy: [100, 10_000, usize::MAX][rng.usize(..3)],
        };
        let bell = |_| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        let lanes = vec![vec![Lane::default(); ranks as usize]; ranks as usize];
        let transfers = Transfers::new(rng.fork());
        let traffic = Traffic { transfers, rng, lanes, accidents: HashMap::new() };
        Self { profile, bells: (0..ranks).map(bell).collect(), traffic: traffic.into() }
    }

    pub fn arrange(&self, rank: Rank, accident: Accident, frames: usize) {
        self.traffic.lock().unwrap().accidents.insert(rank, (accident, frames));
    }

    fn ring(&self, rank: Rank) {
        rustix::io::write(&self.bells[rank.index()], &1u64.to_ne_bytes()).unwrap();
    }
}

impl Traffic {
    fn lane(&mut self, from: Rank, to: Rank) -> &mut Lane {
        &mut self.lanes[from.index()][to.index()]
    }
}

/// One rank's end of the network.
pub struct Port {
    cluster: Arc<Shared>,
    job: Job,
}

impl Port {
    pub(super) fn new(cluster: Arc<Shared>, job: &Job) -> Self {
        Self { cluster, job: job.clone() }
    }

    fn profile(&self) -> Profile {
        self.cluster.switch.profile
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.cluster.switch.traffic.lock().unwrap()
    }

    fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let me = self.job.rank;
        (0..self.job.size).map(Rank).filter(move |&rank| rank != me)
    }

    fn transmit(&self, (from, to): (Rank, Rank), packet: Packet) {
        let mut traffic = self.traffic();
        let delay = random_time(&mut traffic.rng, self.profile().latency);
        let lane = traffic.lane(from, to);
        if !lane.is_closed {
            lane.is_closed = matches!(packet, Packet::Departure(_));
            let arrival = lane.stalled_until.max(self.cluster.scheduler.elapsed() + delay);
            lane.packets.push_back((arrival, packet));
            self.cluster.switch.ring(to);
        }
    }

    /// Returns whether there were any.
    fn transmit_held_frames(&self, peer: Rank) -> bool {
        let held = std::mem::take(&mut self.traffic().lane(self.job.rank, peer).held);
        held.into_iter()
            .map(|frame| self.transmit((self.job.rank, peer), Packet::Frame(frame)))
            .count()
            > 0
    }

    /// Delivers the next packet from `peer`, and returns whether one had arrived.
    fn receive(&mut self, peer: Rank, events: &mut impl Events) -> bool {
        let (me, now) = (self.job.rank, self.cluster.scheduler.elapsed());
        let mut traffic = self.traffic();
        let packets = &mut traffic.lane(peer, me).packets;
        if packets.front().is_none_or(|&(arrival, _)| arrival > now) {
            return false;
        } else if packets.len() >= self.profile().room / 2 {
            // The peer may be waiting for room.
            self.cluster.switch.ring(peer);
        }
        match packets.pop_front().expect("one has arrived").1 {
            Packet::Frame(frame) => {
                let is_cut = self.profile().cuts_frames && traffic.rng.bool();
                let cut = if is_cut { traffic.rng.usize(..=frame.len()) } else { frame.len() };
                drop(traffic);
                deliver(events, peer, &frame, cut);
            }
            Packet::Departure(how) => {
                traffic.transfers.forget(me, peer);
                drop(traffic);
                events.departed(peer, self.host(peer), how);
            }
        }
        true
    }

    /// Tells `peer` that this rank has gone, and takes nothing more from it.
    fn part_from(&self, peer: Rank, how: Departure) {
        self.transmit((self.job.rank, peer), Packet::Departure(how));
        let mut traffic = self.traffic();
        *traffic.lane(peer, self.job.rank) = Lane { is_closed: true, ..Lane::default() };
        traffic.transfers.forget(self.job.rank, peer);
    }

    /// Counts a frame, and has the rank's accident happen if that is due.
    fn risk_accident(&self) {
        let (me, mut traffic) = (self.job.rank, self.traffic());
        let Some((accident, frames)) = traffic.accidents.remove(&me) else { return };
        if let Some(frames) = frames.checked_sub(1) {
            traffic.accidents.insert(me, (accident, frames));
            return;
        }
        drop(traffic);
        let cause = || Arc::from("on purpose");
        let (peers, theirs, ours) = match accident {
            Accident::Stall(peer) => {
                let end = self.cluster.scheduler.elapsed() + TICK;
                return self.traffic().lane(me, peer).stalled_until = end;
            }
            Accident::Crash => {
                (self.peers().collect(), Departure::Failed(cause()), Departure::Isolated(cause()))
            }
            Accident::Forsake(peer) => {
                (vec![peer], Departure::Closed, Departure::Unreachable(cause()))
            }
            Accident::Reset(peer) => {
                (vec![peer], Departure::Unreachable(cause()), Departure::Unreachable(cause()))
            }
        };
        for peer in peers {
            self.transmit((me, peer), Packet::Departure(theirs.clone()));
            self.transmit((peer, me), Packet::Departure(ours.clone()));
        }
    }
}

impl Transport for Port {
    fn connect(&mut self, _: Rank) -> Result<Link> {
        let (allowance, max_payload) = (self.job.allowance, self.profile().max_payload);
        Ok(Link { allowance, max_payload, instant: false, shares_memory: false })
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        format!("host{peer}").into()
    }

    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
        self.risk_accident();
        let Profile { room, holds_frames, .. } = self.profile();
        let mut traffic = self.traffic();
        let holds = holds_frames && traffic.rng.bool();
        let lane = traffic.lane(self.job.rank, peer);
        if lane.held.len() + lane.packets.len() >= room + usize::from(class == Class::Control) {
            return false;
        }
        let mut bytes = vec![0; frame.len()];
        frame.write(&mut bytes);
        lane.held.push_back(bytes);
        drop(traffic);
        if !holds {
            self.transmit_held_frames(peer);
        }
        true
    }

    fn head_room(&mut self, _: Rank, len: usize) -> usize {
        len.min(self.profile().head_room)
    }

    fn in_flight(&mut self, peer: Rank) -> u64 {
        self.traffic().lane(self.job.rank, peer).held.len() as u64
    }

    unsafe fn post_zero_copy(
        &mut self,
        placement: ZeroCopy,
        receivers_tag: Option<u64>,
    ) -> Option<u64> {
        if receivers_tag.is_none() && placement.buffer.len() < self.profile().shortest_zero_copy {
            return None;
        }
        self.cluster.switch.ring(placement.peer);
        // SAFETY: the caller's promise is passed on, and this port forgets its transfers as it is dropped.
        Some(unsafe {
            self.traffic().transfers.post_zero_copy(self.job.rank, placement, receivers_tag)
        })
    }

    fn cancel_zero_copy(&mut self, token: u64, _: bool) {
        if let Some(peer) = self.traffic().transfers.cancel_zero_copy(self.job.rank, token) {
            self.cluster.switch.ring(peer);
        }
    }

    fn poll(&mut self, events: &mut impl Events) -> bool {
        let mut moved = false;
        for peer in self.peers() {
            moved |= self.transmit_held_frames(peer);
            let most = self.traffic().rng.usize(1..=FRAMES_PER_POLL);
            moved |= (0..most).take_while(|_| self.receive(peer, events)).count() > 0;
            if self.traffic().transfers.advance(peer, self.job.rank) {
                self.cluster.switch.ring(peer);
                moved = true;
            }
        }
        let ended = self.traffic().transfers.take_ended(self.job.rank);
        ended.iter().for_each(|&(token, is_whole)| events.zero_copy_ended(token, is_whole));
        moved || !ended.is_empty()
    }

    fn tick(&mut self, _: Instant, _: &Awaited, _: &mut impl Events) {}

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        let (me, now) = (self.job.rank, self.cluster.scheduler.elapsed());
        let bell = &self.cluster.switch.bells[me.index()];
        let _ = rustix::io::read(bell, &mut [0; 8]);
        let (mut traffic, mut limit) = (self.traffic(), TICK);
        for peer in self.peers() {
            if !traffic.lane(me, peer).held.is_empty() {
                return None;
            } else if let Some((arrival, _)) = traffic.lane(peer, me).packets.front() {
                limit = limit.min(arrival.checked_sub(now)?);
            }
        }
        (!traffic.transfers.needs_poll(me)).then(|| Sleep::on(bell.as_raw_fd(), limit))
    }

    fn disown(&mut self, peer: Rank) {
        self.part_from(peer, Departure::Isolated("it has given up on this rank".into()));
    }

    fn settled(&mut self) -> bool {
        self.peers().all(|peer| self.in_flight(peer) == 0)
    }

    fn close(&mut self) {
        self.peers().for_each(|peer| self.part_from(peer, Departure::Closed));
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let how = Departure::Failed("it has gone without closing".into());
        self.peers().for_each(|peer| self.part_from(peer, how.clone()));
    }
}
