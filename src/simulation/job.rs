//! Runs a plan on the shipped protocol, making the calls that the engine would make for it.
//!
//! The ranks take turns in a seeded random order. Time passes only when none can move: then each
//! rank that waits is told that it is stalled, and once that moves nothing either, a tick goes by.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;

use super::plan::{Call, Plan, pattern};
use super::wire::{Wire, deliver};
use crate::buffer::Region;
use crate::protocol::{OpId, Orphaned, Protocol, Target};
use crate::transport::{Departure, Events, Transport};
use crate::{Error, Rank, Tag};

/// A job hangs if no call has returned for this many ticks.
const PATIENCE: u64 = 2000;

/// What the ranks and their links are like.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub budget: u64,
    pub eager_limit: usize,
    pub instant: bool,
    pub room: usize,
    pub seed: u64,
}

pub struct Process {
    /// `None` once the rank has left.
    pub protocol: Option<Protocol>,
    pub wire: Wire,
    pub frames_sent: usize,
    departure: Option<Departure>,
    /// The ranks that it has exchanged frames with or waited for, until it hears that they have left.
    contacts: BTreeSet<Rank>,
    /// What the current call still waits for, last first. `None` until that call has begun.
    awaited: Option<Vec<OpId>>,
    computes_until: u64,
    is_runnable: bool,
}

pub struct Job {
    pub processes: Vec<Process>,
    pub plan: Plan,
    /// The operation and the buffer of each send and receive that has started.
    sends: HashMap<usize, (OpId, Vec<u8>)>,
    receives: HashMap<usize, (OpId, Vec<u8>)>,
    received: Vec<bool>,
    runnable: Vec<Rank>,
    random: Rng,
    tick: u64,
    last_return: u64,
}

impl Job {
    pub fn start(plan: Plan, setup: Setup) -> Self {
        let size = plan.calls.len() as u32;
        let process = |rank| Process {
            protocol: Some(Protocol::new(Rank(rank), size, setup.budget, setup.eager_limit)),
            wire: Wire::new(size, setup.budget, setup.instant, setup.room),
            frames_sent: 0,
            departure: None,
            contacts: BTreeSet::new(),
            awaited: None,
            computes_until: 0,
            is_runnable: false,
        };
        Self {
            processes: (0..size).map(process).collect(),
            sends: HashMap::new(),
            receives: HashMap::new(),
            received: vec![false; plan.messages.len()],
            plan,
            runnable: Vec::new(),
            random: Rng::with_seed(setup.seed),
            tick: 0,
            last_return: 0,
        }
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.processes.len() as u32).map(Rank)
    }

    /// Runs until every call has returned. `inspect` sees each rank after each of its turns.
    pub fn run(&mut self, mut inspect: impl FnMut(&Self, Rank)) {
        while self.plan.calls.iter().any(|calls| !calls.is_empty()) {
            let stuck = || self.plan.calls.iter().map(|calls| calls.front()).collect::<Vec<_>>();
            assert!(self.tick < self.last_return + PATIENCE, "the job hangs in {:?}", stuck());
            self.tick += 1;
            self.ranks().for_each(|rank| self.wake(rank));
            while !self.runnable.is_empty() {
                while !self.runnable.is_empty() {
                    let rank = self.runnable.swap_remove(self.random.usize(..self.runnable.len()));
                    self.processes[rank.index()].is_runnable = false;
                    self.take_turn(rank);
                    inspect(self, rank);
                }
                self.ranks().for_each(|rank| self.stall(rank));
            }
        }
    }

    pub fn unfinished_sends_to(&self, rank: Rank) -> usize {
        let is_unfinished = |&(&nth, &(op, _)): &(&usize, &(OpId, _))| {
            let message = &self.plan.messages[nth];
            let sender = self.processes[message.from.index()].protocol.as_ref();
            message.to == rank && sender.is_some_and(|sender| !sender.is_finished(op))
        };
        self.sends.iter().filter(is_unfinished).count()
    }

    /// The lengths of the messages to `rank` whose sends have finished, and of those that it has
    /// started a receive for.
    pub fn lengths_sent_and_wanted(&self, rank: Rank) -> [Vec<usize>; 2] {
        let messages = &self.plan.messages;
        let sent = self.sends.iter().filter(|&(&nth, &(op, _))| {
            let sender = self.processes[messages[nth].from.index()].protocol.as_ref();
            sender.is_none_or(|sender| sender.is_finished(op))
        });
        let wanted = self.receives.keys().map(|&nth| self.plan.receives[nth].candidates.start);
        let len = |nth: usize| (messages[nth].to == rank).then_some(messages[nth].label.len);
        [sent.filter_map(|it| len(*it.0)).collect(), wanted.filter_map(len).collect()]
    }

    fn is_present(&self, rank: Rank) -> bool {
        let it = &self.processes[rank.index()];
        it.protocol.is_some() && it.computes_until <= self.tick
    }

    fn wake(&mut self, rank: Rank) {
        if self.is_present(rank) && !self.processes[rank.index()].is_runnable {
            self.processes[rank.index()].is_runnable = true;
            self.runnable.push(rank);
        }
    }

    fn stall(&mut self, rank: Rank) {
        let Process { protocol, wire, awaited, .. } = &mut self.processes[rank.index()];
        if let (Some(protocol), Some([.., op])) = (protocol, awaited.as_deref())
            && protocol.suspects_deadlock()
        {
            let frames = |wire: &Wire| wire.lanes.values().map(|it| it.frames.len()).sum::<usize>();
            let before = frames(wire);
            protocol.on_stall(wire, &[*op], &[], self.tick);
            if protocol.flush(wire) || frames(wire) != before {
                self.wake(rank);
            }
        }
    }

    fn take_turn(&mut self, rank: Rank) {
        let mut moved = self.flush(rank);
        for peer in self.processes[rank.index()].contacts.clone() {
            moved |= self.poll(rank, peer);
        }
        moved |= self.flush(rank);
        for _ in 0..self.random.u32(1..8) {
            moved |= self.is_present(rank) && self.call(rank) | self.flush(rank);
        }
        if moved {
            self.wake(rank);
        }
    }

    /// Sends what `rank` has room for, and wakes the ranks that have something to take from it.
    fn flush(&mut self, rank: Rank) -> bool {
        let Process { protocol: Some(protocol), wire, contacts, .. } =
            &mut self.processes[rank.index()]
        else {
            return false;
        };
        let moved = protocol.flush(wire);
        let busy = wire.lanes.iter().filter(|(_, lane)| !lane.frames.is_empty()).map(|it| *it.0);
        let placed = wire.placements.iter().filter(|it| !it.incoming).map(|it| it.side.peer);
        let peers: Vec<_> = busy.chain(placed).collect();
        contacts.extend(&peers);
        for peer in peers {
            self.processes[peer.index()].contacts.insert(rank);
            self.wake(peer);
        }
        moved
    }

    /// Gives `rank` some of what `peer` has for it. Returns whether there was anything.
    fn poll(&mut self, rank: Rank, peer: Rank) -> bool {
        let [me, other] = self.processes.get_disjoint_mut([rank.index(), peer.index()]).unwrap();
        let (protocol, mut moved) = (me.protocol.as_mut().unwrap(), false);
        for frame in (0..self.random.u32(1..8)).map_while(|_| other.wire.take_frame(rank)) {
            deliver(protocol, peer, &frame, usize::from(other.frames_sent as u8) * 7 % 150);
            (other.frames_sent, moved) = (other.frames_sent + 1, true);
        }
        other.wire.lanes.entry(rank).and_modify(|lane| {
            lane.untransmitted = lane.untransmitted.min(lane.frames.len() as u64);
        });
        let placements = me.wire.placements.clone();
        for target in placements.iter().filter(|it| it.incoming && it.side.peer == peer) {
            if let Some((token, is_whole)) = other.wire.fill(rank, target) {
                other.protocol.as_mut().unwrap().zero_copy_ended(token, is_whole);
                me.wire.cancel_zero_copy(target.side.token, true);
                protocol.zero_copy_ended(target.side.token, is_whole);
                moved = true;
            }
        }
        if let Some(how) = other.departure.clone().filter(|_| !moved) {
            me.wire.placements.retain(|it| it.side.peer != peer);
            me.wire.lanes.entry(peer).and_modify(|lane| lane.frames.clear());
            me.contacts.remove(&peer);
            protocol.departed(peer, me.wire.host(peer), how);
            return true;
        }
        if moved {
            self.wake(peer);
        }
        moved
    }

    /// Goes on with `rank`'s current call. Returns whether that has begun or returned.
    fn call(&mut self, rank: Rank) -> bool {
        let Some(&call) = self.plan.calls[rank.index()].front() else { return false };
        let begun = self.processes[rank.index()].awaited.take();
        let is_new = begun.is_none();
        let mut awaited = begun.unwrap_or_else(|| self.begin(rank, call));
        let protocol = self.processes[rank.index()].protocol.as_mut().unwrap();
        let last = awaited.last().copied().unwrap_or(OpId::NONE);
        while awaited.pop_if(|op| protocol.watch(*op)).is_some() {}
        if !(awaited.is_empty() && self.end(rank, call, last)) {
            self.processes[rank.index()].awaited = Some(awaited);
            return is_new;
        }
        self.plan.calls[rank.index()].pop_front();
        self.last_return = self.tick;
        true
    }

    /// Returns the operations that the call waits for.
    fn begin(&mut self, rank: Rank, call: Call) -> Vec<OpId> {
        let it = &mut self.processes[rank.index()];
        let (protocol, wire) = (it.protocol.as_mut().unwrap(), &mut it.wire);
        match call {
            Call::StartSend(nth) => {
                let message = &self.plan.messages[nth];
                let (route, bytes) = ((rank, message.to), payload(nth, message.label.len));
                // SAFETY: the job keeps the vector, unchanged, for as long as it steps any protocol.
                let region = unsafe { Region::of(&bytes) };
                let op = super::send(protocol, wire, route, message.label, message.mode, &region);
                self.sends.insert(nth, (op, bytes));
            }
            Call::StartReceive(nth) => {
                let receive = &self.plan.receives[nth];
                let mut buffer = vec![0u8; self.plan.messages[receive.candidates.start].label.len];
                // SAFETY: the job keeps the vector, and reads it only once the operation has finished.
                let target = Target::buffer(unsafe { Region::of_mut(&mut buffer[..]) });
                let op = protocol.post_recv(&receive.pattern.into(), target);
                self.receives.insert(nth, (op, buffer));
            }
            Call::DropSend(nth) => {
                protocol.detach(wire, self.sends[&nth].0, Orphaned::Other(Box::new(())))
            }
            Call::Compute(ticks) => it.computes_until = self.tick + ticks,
            Call::WaitSend(nth) => return vec![self.sends[&nth].0],
            Call::WaitReceive(nth) => return vec![self.receives[&nth].0],
            Call::Outlive(peer) => {
                it.contacts.insert(peer);
                let nothing = pattern(Some(peer), Tag(u64::MAX));
                return vec![protocol.post_recv(&nothing.into(), Target::PROBE)];
            }
            Call::Close => {
                protocol.begin_close(wire);
                return protocol.pending();
            }
            Call::Die => {}
        }
        Vec::new()
    }

    /// Checks the outcome of a call whose last operation was `op`. Returns whether it may return.
    fn end(&mut self, rank: Rank, call: Call, op: OpId) -> bool {
        let it = &mut self.processes[rank.index()];
        let (protocol, messages) = (it.protocol.as_mut().unwrap(), &self.plan.messages);
        match call {
            Call::WaitSend(nth) if op != OpId::NONE => {
                match protocol.collect(op, true).unwrap().outcome {
                    Err(Error::PeerClosed { .. }) if !messages[nth].wanted => {}
                    outcome => assert_eq!(outcome.map(|it| it.1), Ok(messages[nth].status())),
                }
            }
            Call::WaitReceive(nth) => {
                let status = protocol.collect(op, true).unwrap().outcome.unwrap().1;
                let is_next =
                    |&it: &usize| messages[it].from == status.source && !self.received[it];
                let message = self.plan.receives[nth].candidates.clone().find(is_next);
                let message = message.expect("a receive got a message that was not meant for it");
                assert_eq!(status, messages[message].status());
                assert_eq!(self.receives[&nth].1, payload(message, status.len));
                self.received[message] = true;
            }
            Call::Outlive(peer) => {
                let has_died = matches!(
                    protocol.collect(op, true).unwrap().outcome,
                    Err(Error::PeerFailed(_))
                );
                let departure = self.processes[peer.index()].departure.as_ref().unwrap();
                assert_eq!(has_died, *departure != Departure::Closed);
            }
            Call::Close => {
                protocol.leave(&mut it.wire);
                protocol.flush(&mut it.wire);
                if protocol.has_output() || it.wire.lanes.values().any(|it| !it.frames.is_empty()) {
                    return false;
                }
                let unwanted = || messages.iter().filter(|it| it.from == rank && !it.wanted);
                if let Err(error) = protocol.take_undelivered() {
                    let is_excused = matches!(error, Error::Undelivered { count, .. } if count <= unwanted().count());
                    assert!(is_excused, "{error}");
                }
                self.depart(rank, Departure::Closed);
            }
            Call::Die => self.depart(rank, Departure::Failed("it was killed".into())),
            _ => {}
        }
        true
    }

    /// Ranks hear of a departure only if they have dealings with the rank that has left.
    fn depart(&mut self, rank: Rank, how: Departure) {
        let it = &mut self.processes[rank.index()];
        it.wire.placements.clear();
        (it.protocol, it.departure) = (None, Some(how));
        it.contacts.clone().into_iter().for_each(|peer| self.wake(peer));
    }
}

/// The bytes of the plan's `nth` message.
fn payload(nth: usize, len: usize) -> Vec<u8> {
    let mut bytes = nth.to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}
