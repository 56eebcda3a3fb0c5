//! Random programs on three ranks, over a transport that delays and reorders all that it may. The
//! protocol must agree with the reference on every match, and deliver every byte.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::reference::Reference;
use super::wire::Wire;
use crate::buffer::Region;
use crate::envelope::{Context, Envelope, Label, Pattern};
use crate::group::Selector;
use crate::protocol::{Header, Held, Mode, OpId, Protocol, Target};
use crate::transport::Events;
use crate::{Claim, Error, Rank, Source, Status, Tag, Tags};

const SIZE: u32 = 3;
const LONGEST: usize = 900;
const UNTOUCHED: u8 = 0xff;

#[derive(Clone, Debug)]
enum Step {
    Send { to: Rank, label: Label, mode: Mode },
    Receive(Pattern, usize),
    Probe(Pattern),
    Claim(Pattern),
    ReceiveClaim(usize),
    CancelReceive(usize),
    CancelSend(usize),
    WithdrawSend(usize),
    Deliver { from: Rank, frames: usize },
    Transmit(Rank),
    Place(usize),
}

struct Message {
    from: Rank,
    to: Rank,
    envelope: Envelope,
    payload: Vec<u8>,
    op: OpId,
    mode: Mode,
    withdrawn: bool,
    cancelled: bool,
}

struct Receive {
    rank: Rank,
    op: OpId,
    buffer: Vec<u8>,
}

struct Process {
    protocol: Protocol,
    wire: Wire,
    reference: Reference,
    claims: Vec<(Claim, usize)>,
    /// For each source: its messages that have not begun to arrive.
    expected: Vec<VecDeque<usize>>,
}

struct Job {
    processes: Vec<Process>,
    messages: Vec<Message>,
    receives: Vec<Receive>,
    budget: u64,
}

impl Process {
    /// A probe or a claim that does not wait.
    fn look(&mut self, pattern: Pattern, target: Target) -> Option<(Held, Status)> {
        self.protocol.has_answer_for(&pattern.into()).then(|| {
            let id = self.protocol.post_recv(&pattern.into(), target);
            self.protocol.collect(id, true).unwrap().outcome.unwrap()
        })
    }

    fn outcome(&mut self, id: OpId) -> Option<crate::Result<Status>> {
        self.protocol.collect(id, false).map(|it| Ok(it.outcome?.1))
    }
}

impl Job {
    fn new(budget: u64, eager_limit: usize, instant: bool, room: usize, start: u64) -> Self {
        let process = |rank| {
            let mut protocol = Protocol::new(Rank(rank), SIZE, budget, eager_limit);
            protocol.wind_to(start);
            let wire = Wire::new(SIZE, budget, instant, room);
            let expected = vec![Default::default(); SIZE as usize];
            Process {
                protocol,
                wire,
                reference: Reference::default(),
                claims: Vec::new(),
                expected,
            }
        };
        Self {
            processes: (0..SIZE).map(process).collect(),
            messages: Vec::new(),
            receives: Vec::new(),
            budget,
        }
    }

    fn step(&mut self, rank: Rank, step: Step) {
        let it = &mut self.processes[rank.index()];
        match step {
            Step::Send { to, label, mode } => self.send(rank, to, label, mode),
            Step::Receive(pattern, capacity) => {
                it.reference.post(self.receives.len(), pattern);
                self.receive(rank, &pattern.into(), capacity);
            }
            Step::Probe(pattern) => {
                let expected = it.reference.probe(&pattern).map(|nth| self.messages[nth].status());
                assert_eq!(it.look(pattern, Target::PROBE).map(|found| found.1), expected);
            }
            Step::Claim(pattern) => {
                let claim = it.look(pattern, Target::CLAIM).map(|found| match found {
                    (Held::Claim(envelope), status) => Claim { envelope, status },
                    _ => panic!("a claim holds an envelope"),
                });
                let expected = it.reference.claim(&pattern);
                assert_eq!(
                    claim.as_ref().map(Claim::status),
                    expected.map(|nth| self.messages[nth].status())
                );
                it.claims.extend(claim.zip(expected));
            }
            Step::ReceiveClaim(capacity) => {
                let Some((claim, message)) = it.claims.pop() else { return };
                it.reference.matches.insert(self.receives.len(), message);
                self.receive(
                    rank,
                    &Source::from(&claim).select(Tags::ANY, SIZE).unwrap(),
                    capacity,
                );
            }
            Step::CancelReceive(nth) if !self.receives.is_empty() => {
                let nth = nth % self.receives.len();
                let it = &mut self.processes[self.receives[nth].rank.index()];
                assert_eq!(it.protocol.cancel(self.receives[nth].op), it.reference.cancel(nth));
            }
            Step::CancelSend(back) if back < self.messages.len() => {
                let nth = self.messages.len() - 1 - back;
                let Message { from, to, op, .. } = self.messages[nth];
                if self.processes[from.index()].protocol.cancel(op) {
                    self.messages[nth].cancelled = true;
                    let receiver = &mut self.processes[to.index()];
                    receiver.expected[from.index()].retain(|&other| other != nth);
                    receiver.reference.recall(nth);
                }
            }
            Step::WithdrawSend(back) => {
                let Some(message) = self.messages.iter_mut().rev().nth(back) else { return };
                let sender = &mut self.processes[message.from.index()];
                message.withdrawn |= !sender.protocol.is_finished(message.op);
                sender.protocol.withdraw(&mut sender.wire, message.op);
            }
            Step::Deliver { from, frames } => (0..frames).for_each(|_| self.deliver(from, rank)),
            Step::Transmit(to) => {
                it.wire.lanes.entry(to).and_modify(|lane| lane.untransmitted /= 2);
            }
            Step::Place(nth) => self.place(rank, nth),
            Step::CancelReceive(_) | Step::CancelSend(_) => {}
        }
        let it = &mut self.processes[rank.index()];
        it.protocol.flush(&mut it.wire);
        let held = it.protocol.snapshot(|_| None).unexpected_bytes;
        assert!(held <= self.budget, "{held} bytes are held");
        assert_eq!(it.protocol.failures(), []);
    }

    fn send(&mut self, from: Rank, to: Rank, label: Label, mode: Mode) {
        let nth = self.messages.len();
        let payload: Vec<u8> = (0..label.len).map(|at| ((at + 7 * nth) % 251) as u8).collect();
        let envelope = Envelope { context: label.context, tag: label.tag, source: from };
        // SAFETY: the job keeps the vector, unchanged, for as long as it steps any protocol.
        let region = unsafe { Region::of(&payload) };
        let Process { protocol, wire, .. } = &mut self.processes[from.index()];
        let op = super::send(protocol, wire, (from, to), label, mode, &region);
        self.messages.push(Message {
            from,
            to,
            envelope,
            payload,
            op,
            mode,
            withdrawn: false,
            cancelled: false,
        });
        let receiver = &mut self.processes[to.index()];
        if from == to {
            receiver.reference.arrive(nth, envelope);
        } else {
            receiver.expected[from.index()].push_back(nth);
        }
    }

    fn receive(&mut self, rank: Rank, selector: &Selector<'_>, capacity: usize) {
        let mut buffer = vec![UNTOUCHED; capacity + 1];
        // SAFETY: the job keeps the vector, and reads it only once the operation has finished.
        let region = unsafe { Region::of_mut(&mut buffer[..capacity]) };
        let op = self.processes[rank.index()].protocol.post_recv(selector, Target::buffer(region));
        self.receives.push(Receive { rank, op, buffer });
    }

    /// A message in fragments arrives with its first.
    fn deliver(&mut self, from: Rank, to: Rank) {
        let Some(frame) = self.processes[from.index()].wire.take_frame(to) else {
            return;
        };
        let it = &mut self.processes[to.index()];
        let coming = &mut it.expected[from.index()];
        if let Header::Eager(_) | Header::Sync { .. } | Header::Rts { .. } | Header::First(_) =
            Header::read(&frame).unwrap().0
        {
            let nth = coming.pop_front().unwrap();
            it.reference.arrive(nth, self.messages[nth].envelope);
        }
        super::wire::deliver(&mut it.protocol, from, &frame, coming.len() * 23 % 150);
    }

    /// Carries out one of `rank`'s incoming placements, if its sender is ready too.
    fn place(&mut self, rank: Rank, nth: usize) {
        let placements = &self.processes[rank.index()].wire.placements;
        let Some(&target) = placements.iter().filter(|it| it.incoming).cycle().nth(nth) else {
            return;
        };
        let sender = &mut self.processes[target.side.peer.index()];
        let Some((token, is_whole)) = sender.wire.fill(rank, &target) else { return };
        // Otherwise the receiver's answer overtakes the sender's own report.
        if nth.is_multiple_of(2) {
            sender.protocol.zero_copy_ended(token, is_whole);
        }
        let receiver = &mut self.processes[rank.index()];
        receiver.wire.placements.retain(|it| it.side.token != target.side.token);
        receiver.protocol.zero_copy_ended(target.side.token, is_whole);
    }

    fn settle(&mut self) {
        let is_busy = |it: &Process| {
            it.protocol.has_output()
                || !it.wire.placements.is_empty()
                || it.wire.lanes.values().any(|lane| !lane.frames.is_empty())
        };
        for _ in 0..10_000 {
            for (rank, other) in (0..SIZE * SIZE).map(|pair| (Rank(pair / SIZE), Rank(pair % SIZE)))
            {
                self.step(rank, Step::Deliver { from: other, frames: 8 });
                self.step(rank, Step::Transmit(other));
                self.step(rank, Step::Place(other.index()));
            }
            if !self.processes.iter().any(is_busy) {
                return;
            }
        }
        panic!("the job hangs");
    }

    fn check_unmatched_synchronous_sends_are_pending(&self) {
        for (nth, message) in self.messages.iter().enumerate() {
            let matched =
                self.processes[message.to.index()].reference.matches.values().any(|&it| it == nth);
            if message.mode == Mode::Synchronous
                && !(matched || message.withdrawn || message.cancelled)
            {
                assert!(!self.processes[message.from.index()].protocol.is_finished(message.op));
            }
        }
    }

    fn receive_the_rest(&mut self) {
        for rank in (0..SIZE).map(Rank) {
            while !self.processes[rank.index()].claims.is_empty() {
                self.step(rank, Step::ReceiveClaim(LONGEST));
            }
            for context in [Context(0), Context(2)] {
                let all = Pattern { context, tags: Tags::ANY, source: None };
                while self.processes[rank.index()].reference.probe(&all).is_some() {
                    self.step(rank, Step::Receive(all, LONGEST));
                }
                self.step(rank, Step::Probe(all));
            }
        }
    }

    fn check_outcomes(mut self) {
        for (nth, Receive { rank, op, buffer }) in self.receives.iter().enumerate() {
            let it = &mut self.processes[rank.index()];
            let outcome = it.outcome(*op);
            let Some(message) =
                it.reference.matches.get(&nth).map(|&message| &self.messages[message])
            else {
                assert_eq!(outcome, (!it.reference.cancel(nth)).then_some(Err(Error::Cancelled)));
                assert!(buffer.iter().all(|&byte| byte == UNTOUCHED));
                continue;
            };
            if message.withdrawn && outcome == Some(Err(Error::Withdrawn { rank: message.from })) {
                continue;
            }
            let (status, capacity) = (message.status(), buffer.len() - 1);
            let fits = status.len <= capacity;
            assert_eq!(
                outcome,
                Some(if fits { Ok(status) } else { Err(Error::Truncated { status, capacity }) })
            );
            let (filled, rest) = buffer.split_at(status.len.min(capacity));
            assert_eq!(filled, &message.payload[..filled.len()]);
            assert!(rest.iter().all(|&byte| byte == UNTOUCHED));
        }
        for message in self.messages.iter().filter(|message| message.op != OpId::NONE) {
            let expected = if message.withdrawn || message.cancelled {
                Err(Error::Cancelled)
            } else {
                Ok(message.status())
            };
            assert_eq!(self.processes[message.from.index()].outcome(message.op), Some(expected));
        }
        for it in &self.processes {
            assert_eq!(it.protocol.snapshot(|_| None).unexpected_bytes, 0);
        }
    }
}

impl Message {
    fn status(&self) -> Status {
        Status { source: self.from, tag: self.envelope.tag, len: self.payload.len() }
    }
}

fn rank() -> impl Strategy<Value = Rank> {
    (0..SIZE).prop_map(Rank)
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![0..40usize, 0..200usize, 0..=LONGEST];
    let context = || prop_oneof![5 => Just(Context(0)), 1 => Just(Context(2))];
    let tag = || prop_oneof![8 => 0..5u64, 1 => Just(u64::MAX)].prop_map(Tag);
    let pattern = || {
        let mask = prop_oneof![6 => Just(u64::MAX), 1 => Just(0), 1 => Just(1)];
        (context(), tag(), mask, prop::option::weighted(0.8, rank())).prop_map(
            |(context, tag, mask, source)| Pattern {
                context,
                tags: Tags::masked(tag, mask),
                source,
            },
        )
    };
    let mode = prop_oneof![6 => Just(Mode::Standard), 1 => Just(Mode::Buffered), 1 => Just(Mode::Synchronous)];
    prop_oneof![
        10 => (rank(), context(), tag(), len(), mode)
            .prop_map(|(to, context, tag, len, mode)| Step::Send { to, label: Label { context, tag, len }, mode }),
        8 => (pattern(), prop_oneof![Just(LONGEST), len()]).prop_map(|(it, room)| Step::Receive(it, room)),
        2 => pattern().prop_map(Step::Probe),
        2 => pattern().prop_map(Step::Claim),
        1 => len().prop_map(Step::ReceiveClaim),
        2 => any::<usize>().prop_map(Step::CancelReceive),
        1 => (0..8usize).prop_map(Step::CancelSend),
        1 => (0..30usize).prop_map(Step::WithdrawSend),
        20 => (rank(), 1..5usize).prop_map(|(from, frames)| Step::Deliver { from, frames }),
        3 => rank().prop_map(Step::Transmit),
        3 => (0..4usize).prop_map(Step::Place),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The counters start just below a power of two at which a narrower one would wrap.
    #[test]
    fn random_programs_agree_with_the_reference_matcher(
        budget in prop_oneof![Just(0u64), 100..12_000u64, Just(1 << 20)],
        eager_limit in prop_oneof![Just(0usize), Just(100), Just(500)],
        instant: bool,
        room in 1..20usize,
        start in prop::sample::select(vec![0, (1 << 16) - 2, (1 << 31) - 2, (1 << 32) - 2, u64::MAX - 1]),
        steps in prop::collection::vec((rank(), step()), 0..700),
    ) {
        let mut job = Job::new(budget, eager_limit, instant, room, start);
        for (rank, step) in steps {
            job.step(rank, step);
        }
        job.settle();
        job.check_unmatched_synchronous_sends_are_pending();
        job.receive_the_rest();
        job.settle();
        job.check_outcomes();
    }
}
