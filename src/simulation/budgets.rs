//! Random programs that would end with unlimited buffering must end at any budget, with the same
//! matches. Those that would end with no buffering at all must also stay within the budget.
//!
//! A program is written as one history of the whole job, in which no call waits for a later one.
//! That history shows that the program can end, and the reference matcher says what it matches.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::job::{Job, Setup};
use super::plan::{Call, Plan, pattern};
use super::reference::Reference;
use super::wire::{Wire, deliver};
use crate::buffer::Region;
use crate::envelope::{Context, Label, Pattern};
use crate::group::Selector;
use crate::protocol::{Mode, Protocol, Target};
use crate::{Rank, Tag, Tags};

/// What an unexpected message costs at the least.
const ENVELOPE: u64 = 128;
const TAGS_PER_SENDER: u64 = 3;

struct Author {
    plan: Plan,
    random: Rng,
    eager_limit: usize,
    /// Whether calls may count on buffering, and so form cycles when the budget is full.
    cycles: bool,
    open: Vec<Rank>,
    inboxes: Vec<Reference>,
    /// For each rank, the messages that it has been sent and has no receive for.
    unreceived: Vec<Vec<usize>>,
    /// For each rank, the waits that it has put off.
    put_off: Vec<Vec<Call>>,
}

impl Author {
    fn write(size: u32, setup: Setup, cycles: bool) -> Plan {
        let mut author = Self {
            plan: Plan::new(size),
            random: Rng::with_seed(!setup.seed),
            eager_limit: setup.eager_limit,
            cycles,
            open: (0..size).map(Rank).collect(),
            inboxes: (0..size).map(|_| Reference::default()).collect(),
            unreceived: vec![Vec::new(); size as usize],
            put_off: vec![Vec::new(); size as usize],
        };
        for _ in 0..author.random.u32(1..40) {
            author.add_episode();
        }
        while let Some(&rank) = author.open.last() {
            author.close(rank);
        }
        author.plan
    }

    fn add_episode(&mut self) {
        self.random.shuffle(&mut self.open);
        let (one, other) = (self.open[0], self.open[1]);
        match self.random.u32(..16) {
            0..4 => self.send(one, other, 1),
            4..6 => self.send(one, other, 30),
            6..8 => {
                let ring = self.open[..self.random.usize(2..=self.open.len().min(8))].to_vec();
                for (nth, &rank) in ring.iter().enumerate() {
                    self.send(rank, ring[(nth + 1) % ring.len()], 12);
                }
            }
            8..11 => (0..self.random.u32(1..20)).for_each(|_| self.receive_any(one)),
            11 => self.gather(one),
            12 => self.catch_up(one),
            13 if self.open.len() > 2 => {
                self.close(one);
                if self.cycles && self.random.bool() {
                    self.plan.push(other, Call::Outlive(one));
                }
            }
            _ => self.plan.push(one, Call::Compute(self.random.u64(1..10))),
        }
    }

    fn len_and_mode(&mut self) -> (usize, Mode) {
        let longest = [40, 100, 500, 1500][self.random.usize(..4)];
        let mode = match self.random.u32(..8) {
            0 => Mode::Synchronous,
            1..3 => Mode::Buffered,
            _ => Mode::Standard,
        };
        (self.random.usize(..longest), mode)
    }

    /// Up to `most` sends of one kind. No two ranks use the same tag, so wildcards do not race.
    fn send(&mut self, from: Rank, to: Rank, most: u32) {
        let ((len, mode), style) = (self.len_and_mode(), self.random.u32(..4));
        let is_buffered = match mode {
            Mode::Standard | Mode::Blocking => self.eager_limit > 0 && len <= self.eager_limit,
            Mode::Buffered => self.eager_limit > 0,
            Mode::Synchronous => false,
        };
        for _ in 0..self.random.u32(1..=most) {
            let tag = Tag(u64::from(from.0) * TAGS_PER_SENDER + self.random.u64(..TAGS_PER_SENDER));
            let message = self.plan.start_send(from, to, tag, len, mode);
            self.inboxes[to.index()].arrive(message, self.plan.messages[message].envelope());
            self.unreceived[to.index()].push(message);
            match style {
                0 => self.plan.push(from, Call::DropSend(message)),
                1 => self.put_off[from.index()].push(Call::WaitSend(message)),
                _ if self.cycles && is_buffered => self.plan.push(from, Call::WaitSend(message)),
                _ => self.wait(from, Call::WaitSend(message)),
            }
        }
    }

    /// Adds a wait. One for a send comes after the receive, and is left out if there can be none.
    fn wait(&mut self, rank: Rank, call: Call) {
        if let Call::WaitSend(message) = call {
            while !self.plan.messages[message].wanted {
                if !self.open.contains(&self.plan.messages[message].to) {
                    return;
                }
                self.receive_like(message);
            }
        }
        self.plan.push(rank, call);
    }

    fn catch_up(&mut self, rank: Rank) {
        for call in std::mem::take(&mut self.put_off[rank.index()]) {
            self.wait(rank, call);
        }
    }

    fn receive_any(&mut self, rank: Rank) {
        if let Some(&message) = self.random.choice(&self.unreceived[rank.index()]) {
            self.receive_like(message);
        }
    }

    /// Adds a receive that matches `message`, though it may get an earlier one.
    fn receive_like(&mut self, message: usize) {
        let super::plan::Message { from, to, label, .. } = self.plan.messages[message];
        let pattern = match self.random.u32(..4) {
            0 => pattern(None, label.tag),
            1 => pattern(Some(from), Tags::ANY),
            _ => pattern(Some(from), label.tag),
        };
        let matched = self.inboxes[to.index()].claim(&pattern).unwrap();
        self.unreceived[to.index()].retain(|&other| other != matched);
        let wait = Call::WaitReceive(self.plan.start_receive(pattern, matched..matched + 1));
        match self.random.u32(..4) {
            0 => self.put_off[to.index()].push(wait),
            _ => self.plan.push(to, wait),
        }
    }

    /// Several ranks race to send to `root`, which takes their messages as they come.
    fn gather(&mut self, root: Rank) {
        let (first, (len, mode)) = (self.plan.messages.len(), self.len_and_mode());
        let tag = Tag(1 << 32 | first as u64);
        for &from in self.open.iter().filter(|&&rank| rank != root).take(12) {
            for _ in 0..self.random.u32(1..5) {
                let message = self.plan.start_send(from, root, tag, len, mode);
                self.plan.push(from, Call::WaitSend(message));
            }
        }
        let racing = first..self.plan.messages.len();
        for _ in racing.clone() {
            let receive = self.plan.start_receive(pattern(None, tag), racing.clone());
            self.plan.push(root, Call::WaitReceive(receive));
        }
    }

    /// The rank may leave messages unreceived, and sends that it has not waited for.
    fn close(&mut self, rank: Rank) {
        let left = if self.random.u32(..4) == 0 { self.random.usize(..20) } else { 0 };
        while self.unreceived[rank.index()].len() > left {
            self.receive_any(rank);
        }
        if self.random.bool() {
            self.put_off[rank.index()].retain(|call| matches!(call, Call::WaitReceive(_)));
        }
        self.catch_up(rank);
        self.plan.push(rank, Call::Close);
        self.open.retain(|&other| other != rank);
    }
}

/// What docs/guide.md says that a short message is charged.
fn charge(len: usize) -> u64 {
    ENVELOPE + if len > 32 { len.next_power_of_two() as u64 } else { 0 }
}

/// The messages that a rank holds fit its budget. Beyond that, it has only an envelope for each
/// send that a peer has started and not finished.
fn assert_within(budget: u64, job: &Job, rank: Rank) {
    let Some(protocol) = &job.processes[rank.index()].protocol else { return };
    let snapshot = protocol.snapshot(|_| None);
    assert!(snapshot.unexpected_bytes <= budget, "rank {rank} is over its budget:\n{snapshot}");
    let unpaid = snapshot.unexpected_count.saturating_sub((budget / ENVELOPE) as usize);
    assert!(unpaid == 0 || unpaid <= job.unfinished_sends_to(rank), "rank {rank}:\n{snapshot}");

    // The same without the protocol's own accounts: a finished send is buffered, or has a receive.
    if job.plan.calls[rank.index()].front() != Some(&Call::Close) {
        let [sent, wanted] = job.lengths_sent_and_wanted(rank).map(|it| it.into_iter().map(charge));
        assert!(sent.sum::<u64>() <= budget + wanted.sum::<u64>(), "rank {rank}:\n{snapshot}");
    }
}

fn size() -> impl Strategy<Value = u32> {
    prop_oneof![4 => 2..5u32, 2 => 5..10u32, 1 => 10..40u32]
}

prop_compose! {
    fn setup()(
        budget in prop_oneof![1 => Just(0), 4 => 100..4000u64, 4 => 4000..40_000u64, 1 => Just(1 << 40)],
        eager_limit in prop_oneof![1 => Just(0usize), 2 => Just(100), 5 => Just(500)],
        instant: bool,
        room in 1..20usize,
        seed: u64,
    ) -> Setup {
        Setup { budget, eager_limit, instant, room, seed }
    }
}

proptest! {
    // A smaller seed gives no simpler program, so failures are not shrunk.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn a_program_that_ends_with_unlimited_buffering_ends_at_any_budget(size in size(), setup in setup()) {
        Job::start(Author::write(size, setup, true), setup).run(|_, _| {});
    }

    #[test]
    fn a_program_with_no_cycle_stays_within_the_budget(size in size(), setup in setup()) {
        let mut job = Job::start(Author::write(size, setup, false), setup);
        job.run(|job, rank| assert_within(setup.budget, job, rank));
    }
}

#[test]
fn a_rank_whose_frames_wait_only_for_the_transport_is_not_stalled() {
    let (me, peer) = (Rank(0), Rank(1));
    let (mut wire, mut protocol) = (Wire::new(2, 0, false, 1), Protocol::new(me, 2, 0, 100));
    let label = Label { context: Context::WORLD, tag: Tag(0), len: 0 };
    let sends = [(); 2].map(|()| {
        super::send(&mut protocol, &mut wire, (me, peer), label, Mode::Standard, &Region::EMPTY)
    });
    protocol.flush(&mut wire);
    // Each announcement fills the lane, and a token would follow once that is empty.
    protocol.set_wants_loan(true);
    let sends_token = [(); 2].map(|()| {
        wire.take_frame(peer).expect("an announcement");
        protocol.on_stall(&mut wire, &sends, &[], 0);
        let has_sent = !wire.lanes[&peer].frames.is_empty();
        protocol.flush(&mut wire);
        has_sent
    });
    assert_eq!(sends_token, [false, true]);
}

/// Rank 1, with its wire, once its budget has asked for the payload of the message that this selects.
fn fetching_a_message() -> (Protocol, Wire, Selector<'static>) {
    // With a third rank, there is room to fetch it twice.
    const BUDGET: u64 = 8000;
    static PAYLOAD: [u8; 600] = [7; 600];
    let [from, to] = [Rank(0), Rank(1)];
    let [(mut out, mut sender), (mut back, mut receiver)] =
        [from, to].map(|me| (Wire::new(3, BUDGET, true, 9), Protocol::new(me, 3, BUDGET, 1000)));
    // SAFETY: the array lasts for ever, and nothing writes to it.
    let payload = unsafe { Region::of(&PAYLOAD) };
    // It costs more than the allowance, so it is announced.
    let label = Label { context: Context::WORLD, tag: Tag(0), len: payload.len() };
    super::send(&mut sender, &mut out, (from, to), label, Mode::Standard, &payload);
    sender.flush(&mut out);
    deliver(&mut receiver, from, &out.take_frame(to).expect("an announcement"), label.len);
    receiver.flush(&mut back);
    assert_eq!(receiver.snapshot(|_| None).unexpected_bytes, charge(label.len));
    (receiver, back, Pattern::from(label.sent_by(from)).into())
}

#[test]
fn a_message_that_is_matched_while_the_budget_fetches_it_frees_its_room_at_once() {
    let (mut receiver, mut wire, message) = fetching_a_message();
    receiver.post_recv(&message, Target::vector::<u8>());
    receiver.flush(&mut wire);
    assert_eq!(receiver.snapshot(|_| None).unexpected_bytes, 0);
}

#[test]
fn a_message_that_is_given_back_while_the_budget_fetches_it_is_fetched_once() {
    let (mut receiver, mut wire, message) = fetching_a_message();
    let held = receiver.snapshot(|_| None).unexpected_bytes;
    let receive = receiver.post_recv(&message, Target::vector::<u8>());
    assert!(receiver.put_back(&mut wire, receive));
    receiver.rematch(&mut wire);
    receiver.flush(&mut wire);
    assert_eq!(receiver.snapshot(|_| None).unexpected_bytes, held);
}
