//! What the schedules cost in large jobs, beside what any algorithm must. `--nocapture` shows the table.

use std::collections::{HashMap, VecDeque};

use super::job;
use crate::Rank;
use crate::buffer::Region;
use crate::collective::Call;
use crate::collective::Kind::{self, *};
use crate::engine::schedule::{Schedule, Step};
use crate::envelope::Context;

const RANKS_PER_NODE: u32 = 50;
const LONG: usize = 4 << 20;

#[derive(Clone, Copy)]
enum Event {
    Send(u32),
    Recv(u32),
    Wait,
}

#[derive(Default)]
struct Cost {
    /// The longest chain of messages, each of which could only be sent once the one before had come.
    steps: u32,
    /// The most that any one rank sends or receives, whichever is more.
    messages: usize,
    bytes: usize,
    /// The most ranks of one node that send to other nodes.
    talkers: usize,
}

fn cost_of(kind: Kind, nodes: &[u32], block: usize) -> Cost {
    let ((members, topology), size) = (job(nodes, false), nodes.len());
    let [input, output] = kind.blocks(size, true).map(|blocks| blocks * block);
    let (input, mut output) = (vec![0u8; input], vec![0u8; output]);
    // SAFETY: the call is only planned.
    let call = unsafe { Call::new(kind, Region::of(&input), Region::of_mut(&mut output[..]), 8) };
    let (mut cost, mut schedule, mut talkers) =
        (Cost::default(), Schedule::default(), vec![0; size]);
    let events = members.iter().map(|&me| {
        assert_eq!(call.plan(&mut schedule, Context::WORLD, (&members, me), &topology), None);
        let (mut messages, mut bytes, mut talks) = ([0; 2], [0; 2], false);
        let mut count = |side: usize, peer: Rank, len: usize| {
            (messages[side], bytes[side]) = (messages[side] + 1, bytes[side] + len);
            talks |= nodes[peer.index()] != nodes[me.index()];
            peer.0
        };
        let events = schedule.steps.iter().filter_map(|step| match *step {
            Step::Send(to, span) => Some(Event::Send(count(0, to, span.len))),
            Step::Recv(from, span) => Some(Event::Recv(count(1, from, span.len))),
            Step::Reduce(from, it) => Some(Event::Recv(count(1, from, it.into.len))),
            Step::Wait => Some(Event::Wait),
            _ => None,
        });
        let events: VecDeque<_> = events.chain([Event::Wait]).collect();
        cost.messages = cost.messages.max(messages[0]).max(messages[1]);
        cost.bytes = cost.bytes.max(bytes[0]).max(bytes[1]);
        talkers[nodes[me.index()] as usize] += usize::from(talks);
        events
    });
    let steps = longest_chain(events.collect());
    Cost { steps, talkers: talkers.into_iter().max().unwrap(), ..cost }
}

/// Plays all ranks' events, with a clock in each message.
fn longest_chain(mut events: Vec<VecDeque<Event>>) -> u32 {
    let mut channels: HashMap<(u32, u32), VecDeque<u32>> = HashMap::new();
    let (mut clocks, mut awaited) = (vec![0; events.len()], vec![Vec::new(); events.len()]);
    let mut ready: VecDeque<u32> = (0..events.len() as u32).collect();
    while let Some(me) = ready.pop_front() {
        let (events, clock, awaited) =
            (&mut events[me as usize], &mut clocks[me as usize], &mut awaited[me as usize]);
        while let Some(&event) = events.front() {
            match event {
                Event::Send(to) => {
                    channels.entry((me, to)).or_default().push_back(*clock + 1);
                    ready.push_back(to);
                }
                Event::Recv(from) => awaited.push(from),
                Event::Wait => {
                    while let Some(sent) =
                        awaited.last().and_then(|&from| channels.get_mut(&(from, me))?.pop_front())
                    {
                        *clock = sent.max(*clock);
                        awaited.pop();
                    }
                    if !awaited.is_empty() {
                        break;
                    }
                }
            }
            events.pop_front();
        }
    }
    assert!(events.iter().all(VecDeque::is_empty) && channels.values().all(VecDeque::is_empty));
    clocks.into_iter().max().unwrap()
}

/// The bytes that some rank must receive or send, whatever the algorithm.
fn least_bytes(kind: Kind, size: usize, block: usize) -> usize {
    match kind {
        Barrier | SparseExchange => 0,
        Allreduce => 2 * block * (size - 1) / size,
        Broadcast | Reduce | Scan => block,
        _ => block * (size - 1),
    }
}

#[test]
fn at_1000_and_10_000_ranks_steps_are_logarithmic_and_long_vectors_near_the_bound() {
    let short = [
        Barrier,
        Broadcast,
        Reduce,
        Allreduce,
        Scan,
        Gather,
        Scatter,
        Allgather,
        ReduceScatter,
        Alltoall,
    ];
    let long = [Broadcast, Reduce, Allreduce].map(|kind| (kind, LONG));
    println!(
        "| call | block | ranks | a node | steps | log2 | messages | bytes | least | talkers |"
    );
    for (kind, block) in short.map(|kind| (kind, 8)).into_iter().chain(long) {
        for (size, per_node) in
            [(1000, 1), (1000, RANKS_PER_NODE), (10_000, 1), (10_000, RANKS_PER_NODE)]
        {
            let nodes: Vec<_> = (0..size).map(|rank| rank / per_node).collect();
            let Cost { steps, messages, bytes, talkers } = cost_of(kind, &nodes, block);
            let (log, least) =
                (size.next_power_of_two().ilog2(), least_bytes(kind, size as usize, block));
            println!(
                "| {kind:?} | {block} | {size} | {per_node} | {steps} | {log} | {messages} | {bytes} | {least} | {talkers} |"
            );
            assert!(bytes >= least && (talkers == 1 || matches!(kind, Scan | Alltoall)));
            if block == LONG {
                assert!(bytes <= least * if per_node == 1 { 3 } else { 6 });
            } else {
                assert!(steps <= log + 7 && messages <= (per_node + 2 * log) as usize);
            }
        }
    }
}
