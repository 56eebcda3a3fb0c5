//! Runs the detectors of a whole job, over a model of the kernels.
//!
//! As in TCP, a rank's kernel accepts connections and keeps messages whether or not the rank polls,
//! and a rank that ends resets them all. In each tick, the ranks that poll do so in a random order,
//! and what they send can be read in the next.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::detector::TURN_TIME;
use super::{Action, Detector, Gossip};
use crate::Rank;
use crate::transport::tests::seeded;

const TICK: Duration = Duration::from_millis(100);

/// A rank that is closing polls without a pause, so its steps are shorter.
const CLOSING_STEP: Duration = Duration::from_millis(10);

enum Event {
    Called,
    Gossip(Gossip),
    Goodbye,
    Hangup,
    Refused,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Polling,
    Busy,
    Closing,
    Ended,
}

struct Process {
    detector: Detector,
    state: State,
    waits_for_anyone: bool,
    /// What its kernel holds, and since which step.
    inbox: Vec<(u32, Rank, Event)>,
    /// Its connections, and whether it has said goodbye on each.
    connections: BTreeMap<Rank, bool>,
    goodbyes: BTreeSet<Rank>,
    failed: BTreeSet<Rank>,
    calls: usize,
    messages: usize,
}

struct Job {
    ranks: Vec<Process>,
    now: Instant,
    step: u32,
    seed: u64,
}

impl Job {
    fn new(size: u32, seed: u64) -> Self {
        let process = |rank| Process {
            detector: Detector::new(Rank(rank), size, 256),
            state: State::Polling,
            waits_for_anyone: false,
            inbox: Vec::new(),
            connections: BTreeMap::new(),
            goodbyes: BTreeSet::new(),
            failed: BTreeSet::new(),
            calls: 0,
            messages: 0,
        };
        Self { ranks: (0..size).map(process).collect(), now: Instant::now(), step: 0, seed }
    }

    fn random(&mut self, below: usize) -> usize {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) as usize % below
    }

    fn post(&mut self, from: Rank, to: Rank, event: Event) {
        let sent = matches!(event, Event::Gossip(_) | Event::Goodbye);
        self.ranks[from.index()].messages += usize::from(sent);
        if self.ranks[to.index()].state != State::Ended {
            self.ranks[to.index()].inbox.push((self.step, from, event));
        }
    }

    fn connect(&mut self, me: Rank, peer: Rank) {
        if let Entry::Vacant(connection) = self.ranks[me.index()].connections.entry(peer) {
            connection.insert(false);
            self.ranks[me.index()].calls += 1;
            match self.ranks[peer.index()].state {
                State::Ended => self.post(peer, me, Event::Refused),
                _ => self.post(me, peer, Event::Called),
            }
        }
    }

    fn end(&mut self, me: Rank) {
        let process = &mut self.ranks[me.index()];
        process.state = State::Ended;
        let callers = std::mem::take(&mut process.inbox).into_iter().map(|(_, from, _)| from);
        let peers: BTreeSet<_> = callers.chain(process.connections.keys().copied()).collect();
        peers.into_iter().for_each(|peer| self.post(me, peer, Event::Hangup));
    }

    fn close(&mut self, me: usize) {
        self.ranks[me].state = State::Closing;
        self.ranks[me].detector.close(self.now);
    }

    fn poll(&mut self, me: Rank) {
        let (now, step) = (self.now, self.step);
        let process = &mut self.ranks[me.index()];
        let arrived = process.inbox.partition_point(|&(sent, ..)| sent < step);
        for (_, peer, event) in process.inbox.drain(..arrived) {
            match event {
                Event::Called => _ = process.connections.entry(peer).or_default(),
                Event::Gossip(gossip) => process.detector.hear(peer, gossip, now),
                Event::Goodbye => {
                    process.goodbyes.insert(peer);
                    process.detector.closing(peer);
                }
                _ if process.goodbyes.contains(&peer) => process.detector.closed(peer),
                Event::Hangup => process.detector.failed(peer, "it has hung up"),
                Event::Refused => process.detector.vanished(peer, now),
            }
        }
        // What it sent in its last step has been acknowledged by now.
        let closing = process.state == State::Closing;
        let all_told = process.connections.values().all(|&told| told);
        if closing && all_told && process.detector.may_leave(now) && process.inbox.is_empty() {
            return self.end(me);
        }
        for action in process.detector.poll(now, &[], process.waits_for_anyone) {
            match action {
                Action::Connect(peer) => self.connect(me, peer),
                Action::Send(peer, gossip) => self.post(me, peer, Event::Gossip(gossip)),
                Action::Closed(_) => {}
                Action::Failed(peer, _) => _ = self.ranks[me.index()].failed.insert(peer),
            }
        }
        if closing {
            let connections = self.ranks[me.index()].connections.iter_mut();
            let untold = connections
                .filter_map(|(&peer, told)| (!std::mem::replace(told, true)).then_some(peer));
            for peer in untold.collect::<Vec<_>>() {
                self.post(me, peer, Event::Goodbye);
            }
        }
    }

    /// Takes steps until `done`, which must be within `limit`. Returns how many it took.
    #[track_caller]
    fn run(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> u32 {
        let (began, first) = (self.now, self.step);
        while !done(self) {
            assert!(self.now - began <= limit, "it takes over {limit:?}");
            let closing = self.ranks.iter().any(|process| process.state == State::Closing);
            self.now += if closing { CLOSING_STEP } else { TICK };
            self.step += 1;
            let mut order: Vec<_> = (0..self.ranks.len()).collect();
            (1..order.len()).for_each(|last| order.swap(last, self.random(last + 1)));
            for me in order {
                if matches!(self.ranks[me].state, State::Polling | State::Closing) {
                    self.poll(Rank(me as u32));
                }
            }
        }
        self.step - first
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.run(time + TICK, |job| job.now >= end);
    }

    fn polling(&self) -> impl Iterator<Item = &Process> {
        self.ranks.iter().filter(|process| process.state == State::Polling)
    }

    fn nobody_is_closing(&mut self) -> bool {
        self.ranks.iter().all(|process| process.state != State::Closing)
    }

    /// The most connections of any rank so far, and the most messages since the last call.
    fn cost(&mut self) -> (usize, usize) {
        let connections = self.ranks.iter().map(|process| process.connections.len()).max();
        let messages = self.ranks.iter_mut().map(|it| std::mem::take(&mut it.messages)).max();
        (connections.unwrap(), messages.unwrap())
    }
}

const SECOND: Duration = Duration::from_secs(1);

/// A job starts, loses a rank, and closes. Prints the greatest cost of each to any rank.
fn life_of_a_job(size: u32) {
    let (mut job, log) = (Job::new(size, 1), size.ilog2() as usize + 1);
    job.run_for(2 * TICK);
    let start = job.cost();

    let dead = Rank(size / 3);
    job.end(dead);
    let ticks = job.run(SECOND, |job| job.polling().all(|it| it.failed.contains(&dead)));
    job.run_for(3 * TICK);
    let death = job.cost();

    (0..size).filter(|&rank| rank != dead.0).for_each(|rank| job.close(rank as usize));
    let steps = job.run(TURN_TIME, Job::nobody_is_closing);
    let close = job.cost();

    println!(
        "{size} ranks, as (connections, messages): start {start:?}, a death {death:?} in {ticks} \
         ticks, close {close:?} in {steps} steps"
    );
    assert!(job.ranks.iter().all(|process| process.failed.iter().all(|&rank| rank == dead)));
    assert!(start.0 <= 2 * log + 8 && start.1 == 0);
    assert!(death.0 <= start.0 + 1 && death.1 <= 2 * death.0);
    assert!(close.0 <= 4 * log + 8 && close.1 <= 16 * log);
}

#[test]
fn start_a_death_and_close_cost_each_of_100_ranks_few_connections() {
    life_of_a_job(100);
}

#[test]
fn start_a_death_and_close_cost_each_of_1_000_ranks_few_connections() {
    life_of_a_job(1000);
}

#[test]
fn start_a_death_and_close_cost_each_of_10_000_ranks_few_connections() {
    life_of_a_job(10_000);
}

#[test]
fn news_of_a_death_goes_round_busy_ranks() {
    let mut job = Job::new(1000, 2);
    job.run_for(TICK);
    for _ in 0..1000 {
        let busy = job.random(1000);
        job.ranks[busy].state = State::Busy;
    }
    job.end(Rank(500));
    job.run(2 * SECOND, |job| job.polling().all(|it| it.failed == [Rank(500)].into()));
}

#[test]
fn a_rank_that_waits_for_anyone_watches_in_place_of_busy_ranks() {
    let mut job = Job::new(200, 3);
    job.ranks[1..].iter_mut().for_each(|process| process.state = State::Busy);
    job.ranks[0].waits_for_anyone = true;
    job.run_for(2 * SECOND);
    job.end(Rank(101));
    job.run(SECOND, |job| job.ranks[0].failed == [Rank(101)].into());
}

#[test]
fn a_rank_that_waits_among_ranks_that_poll_makes_no_more_calls() {
    let mut job = Job::new(200, 4);
    job.run_for(2 * TICK);
    let (before, _) = job.cost();
    job.ranks.iter_mut().for_each(|process| process.waits_for_anyone = true);
    job.run_for(5 * SECOND);
    let (connections, messages) = job.cost();
    assert!(connections == before && messages <= 20, "{connections}, {messages}");
}

#[test]
fn a_busy_rank_is_sent_news_only_once() {
    let mut job = Job::new(64, 5);
    job.ranks[0].state = State::Busy;
    for rank in 20..40 {
        job.end(Rank(rank));
        job.run_for(3 * TICK);
    }
    let from_rank_1 = job.ranks[0].inbox.iter().filter(|(_, from, _)| *from == Rank(1));
    assert_eq!(from_rank_1.filter(|(.., event)| matches!(event, Event::Gossip(_))).count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..seeded() })]

    /// Most ranks close, at once or over some time, while others poll or compute and one may die.
    #[test]
    fn survivors_learn_exactly_who_closed_and_who_died(
        size in 2..150usize,
        survivors in 1..5usize,
        closing_each_step in prop_oneof![1..8usize, Just(150)],
        (busy, dies, seed) in any::<(bool, bool, u64)>(),
    ) {
        let mut job = Job::new(size as u32, seed);
        let mut order: Vec<_> = (0..size).collect();
        (1..size).for_each(|last| order.swap(last, job.random(last + 1)));
        let (survivors, leavers) = order.split_at(survivors.min(size - 1));
        let (dead, closers) = leavers.split_at(dies.into());
        let dead: BTreeSet<_> = dead.iter().map(|&rank| Rank(rank as u32)).collect();

        let state = if busy { State::Busy } else { State::Polling };
        survivors.iter().for_each(|&rank| job.ranks[rank].state = state);
        dead.iter().for_each(|&rank| job.end(rank));
        for some in closers.chunks(closing_each_step) {
            some.iter().for_each(|&rank| job.close(rank));
            job.run_for(CLOSING_STEP);
        }
        job.run(TURN_TIME, Job::nobody_is_closing);
        survivors.iter().for_each(|&rank| job.ranks[rank].state = State::Polling);
        job.run_for(4 * SECOND);

        for process in job.polling() {
            prop_assert_eq!(&process.failed, &dead);
            let closed = process.detector.news.closed.without(&Default::default());
            prop_assert_eq!(closed.len(), closers.len());
        }
        let calls: usize = job.ranks.iter().map(|process| process.calls).sum();
        prop_assert!(calls <= size * (2 * size.ilog2() as usize + 12), "{calls} calls");
    }
}
