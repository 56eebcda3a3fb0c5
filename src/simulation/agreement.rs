//! The revocation's flood and the agreement of `shrink`, on more ranks than there could be endpoints for.
//! Each link keeps its order, and a seed decides all else: when ranks join, die, and hear of deaths.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use crate::engine::recovery::agreement::{Agreement, Message, Outcome, Proposal, Terms};
use crate::engine::recovery::overlay::{Members, flood_neighbours};

struct Job {
    rng: Rng,
    size: u32,
    /// By rank, from when it joins. One that dies keeps what it has decided.
    ranks: Vec<Option<Agreement>>,
    dead: Members,
    /// The ranks that have decided and then closed, so that they answer no question.
    closed: Members,
    links: BTreeMap<(u32, u32), VecDeque<Message>>,
    /// What may happen next, in any order.
    events: Vec<Event>,
    messages: usize,
    /// Whether a rank that hears of one death hears of all so far, as the failure detector has it.
    hears_all: bool,
}

enum Event {
    Join(u32),
    Deliver(u32, u32),
}

impl Job {
    fn new(seed: u64, size: u32, dead: Members) -> Self {
        let events = (0..size).filter(|rank| !dead.contains(rank)).map(Event::Join).collect();
        let (rng, ranks) = (Rng::with_seed(seed), (0..size).map(|_| None).collect());
        let (closed, links, messages) = Default::default();
        Self { rng, size, ranks, dead, closed, links, events, messages, hears_all: seed % 2 == 1 }
    }

    fn outcome(&self, rank: u32) -> Option<&Outcome> {
        self.ranks[rank as usize].as_ref()?.outcome()
    }

    /// Gives a rank that is still at work some news, and sends its messages.
    fn tell(&mut self, rank: u32, news: impl FnOnce(&mut Agreement)) {
        let is_alive = !self.dead.contains(&rank);
        let Some(agreement) = self.ranks[rank as usize].as_mut().filter(|_| is_alive) else {
            return;
        };
        news(agreement);
        for (to, message) in agreement.poll() {
            self.links.entry((rank, to)).or_default().push_back(message);
            self.events.push(Event::Deliver(rank, to));
            self.messages += 1;
        }
    }

    /// A rank has written to its two neighbours, and knows of the deaths next to it.
    fn join(&mut self, rank: u32) {
        let beside: Members = [1, self.size - 1].map(|by| (rank + by) % self.size).into();
        let terms = Terms { departed: &beside & &self.dead, epoch: 1, revoked: BTreeSet::new() };
        let (own, others) = (Proposal { context: rank.into(), terms }, &beside - &[rank].into());
        self.ranks[rank as usize] = Some(Agreement::new((rank, self.size), own, others));
        self.tell(rank, |_| {});
    }

    /// Has one thing happen. Returns whether there was any.
    fn step(&mut self) -> bool {
        if self.events.is_empty() {
            return false;
        }
        match self.events.swap_remove(self.rng.usize(..self.events.len())) {
            Event::Join(rank) => self.join(rank),
            event @ Event::Deliver(_, to) if self.ranks[to as usize].is_none() => {
                self.events.extend((!self.dead.contains(&to)).then_some(event));
            }
            Event::Deliver(from, to) => {
                let message = self.links.get_mut(&(from, to)).and_then(VecDeque::pop_front);
                message.into_iter().for_each(|message| self.tell(to, |it| it.hear(from, message)));
            }
        }
        true
    }

    /// Some of its last messages never leave.
    fn kill(&mut self, rank: u32) {
        self.dead.insert(rank);
        for (_, link) in self.links.range_mut((rank, 0)..(rank + 1, 0)) {
            link.truncate(self.rng.usize(..=link.len()));
        }
    }

    /// `rank` learns which of those that it waits for have gone or decided. Returns whether any had.
    fn ask(&mut self, rank: u32) -> bool {
        let is_waiting = self.outcome(rank).is_none() && !self.dead.contains(&rank);
        let awaited =
            self.ranks[rank as usize].iter().filter(|_| is_waiting).flat_map(Agreement::awaited);
        let mut any = false;
        for peer in awaited.collect::<Vec<_>>() {
            if self.outcome(peer).is_some() && self.rng.bool() {
                self.closed.insert(peer);
            }
            match self.outcome(peer) {
                _ if self.dead.contains(&peer) || self.closed.contains(&peer) => {
                    let others = if self.hears_all { self.dead.clone() } else { Members::new() };
                    self.tell(rank, |it| {
                        others.into_iter().chain([peer]).for_each(|gone| it.lose(gone))
                    });
                }
                Some(Outcome::Decided(decision)) => {
                    let digest = decision.digest();
                    self.tell(rank, |it| it.hear(peer, Message::Commit { digest }));
                }
                _ => continue,
            }
            any = true;
        }
        any
    }

    /// Runs until nothing more can happen, and checks that all have decided the same.
    fn finish(&mut self) -> Proposal {
        loop {
            while self.step() {}
            if (0..self.size).filter(|&rank| self.ask(rank)).count() == 0 {
                break;
            }
        }
        let living = || (0..self.size).filter(|rank| !self.dead.contains(rank));
        let first = living().next().and_then(|rank| self.outcome(rank));
        let Some(Outcome::Decided(decision)) = first else { panic!("the first has {first:?}") };
        assert!(living().all(|rank| self.outcome(rank).is_some()));
        assert!((0..self.size).filter_map(|rank| self.outcome(rank)).all(|it| Some(it) == first));
        assert!(decision.terms.departed.is_subset(&self.dead));
        decision.clone()
    }
}

#[test]
fn all_that_decide_have_the_same_survivors_whoever_dies_meanwhile() {
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(1..20);
        let spared = rng.u32(..size);
        let dead: Members = (0..size).filter(|&it| it != spared && rng.u32(..8) == 0).collect();
        let mut job = Job::new(seed, size, dead.clone());
        for _ in 0..rng.usize(..5) {
            for _ in 0..rng.u32(..8 * size) {
                _ = if rng.u32(..4) == 0 { job.ask(rng.u32(..size)) } else { job.step() };
            }
            // The root's death is the hardest.
            let root = (0..size).find(|rank| !job.dead.contains(rank));
            let victim = root.filter(|_| rng.bool()).unwrap_or(rng.u32(..size));
            if victim != spared {
                job.kill(victim);
            }
        }
        let has_lost_more = job.dead != dead;
        let decision = job.finish();
        assert!(has_lost_more || decision.terms.departed == dead, "seed {seed}");
    }
}

#[test]
fn two_live_members_that_take_each_other_for_dead_are_not_given_different_groups() {
    for seed in 0..2000 {
        let mut job = Job::new(seed, 3 + seed as u32 % 4, Members::new());
        (0..job.size).for_each(|rank| job.join(rank));
        let run = |job: &mut Job, steps| {
            (0..steps).all(|_| {
                job.events.retain(|it| matches!(it, Event::Deliver(from, to) if from + to != 1));
                job.step()
            })
        };
        job.tell(0, |it| it.lose(1));
        run(&mut job, seed / 4 % 40);
        job.tell(1, |it| it.lose(0));
        run(&mut job, u64::MAX);
        let decided = |rank| job.outcome(rank).filter(|it| matches!(it, Outcome::Decided(_)));
        let decisions: Vec<_> = (0..job.size).filter_map(decided).collect();
        assert!(decisions.iter().all(|it| *it == decisions[0]), "seed {seed}: {decisions:?}");
    }
}

/// Prints the figures of the manual.
#[test]
fn ten_thousand_ranks_shrink_with_few_messages_and_connections() {
    const SIZE: u32 = 10_000;
    let cases: [(_, Members); 4] = [
        ("nobody", [].into()),
        ("rank 0", [0].into()),
        ("a node of 50", (4000..4050).collect()),
        ("100 scattered ranks", (0..SIZE).step_by(100).map(|it| it + it / 100).collect()),
    ];
    for (name, dead) in cases {
        let mut job = Job::new(1, SIZE, dead.clone());
        assert_eq!(job.finish().terms.departed, dead);
        let mut peers = vec![Members::new(); SIZE as usize];
        for &(from, to) in job.links.keys().filter(|link| !dead.contains(&link.1)) {
            peers[from as usize].insert(to);
            peers[to as usize].insert(from);
        }
        let most = |peers: &[Members]| peers.iter().map(Members::len).max().unwrap();
        let (agreement, agreement_peers) = (job.messages as f64 / f64::from(SIZE), most(&peers));

        let (mut heard, mut unsent, mut notices) = (Members::from([1]), vec![1], 0);
        while let Some(from) = unsent.pop() {
            for to in flood_neighbours(from, SIZE, |rank| dead.contains(&rank)) {
                peers[from as usize].insert(to);
                peers[to as usize].insert(from);
                unsent.extend(heard.insert(to).then_some(to));
                notices += 1;
            }
        }
        assert_eq!(heard.len() + dead.len(), SIZE as usize);
        let (flood, mean) = (
            f64::from(notices) / f64::from(SIZE),
            peers.iter().map(Members::len).sum::<usize>() / heard.len(),
        );
        println!(
            "{name} lost: agreement {agreement:.1} messages a rank, at most {agreement_peers} peers; \
             revocation {flood:.1}; in all {mean} peers, and at most {}",
            most(&peers)
        );
        assert!(agreement < 30.0 && agreement_peers <= 28 && flood <= 28.0 && most(&peers) <= 56);
    }
}
