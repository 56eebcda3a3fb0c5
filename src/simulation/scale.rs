//! What a rank costs in a large job, which starts, exchanges halos, reduces, loses a rank and closes.
//!
//! Only the protocol is measured. The transports' own frames, connections and memory are not.

use super::heap;
use super::job::{Job, Setup};
use super::plan::{Call, Plan, pattern};
use crate::protocol::{Mode, Protocol};
use crate::{Rank, Settings, Tag};

/// The bytes for each neighbour, which fit in one simulated frame.
const HALO: usize = 128;

/// Each pair's message is started, then each is received, and then each send is waited for.
fn exchange(plan: &mut Plan, pairs: impl Iterator<Item = (u32, u32)>, len: usize) {
    let first = plan.messages.len();
    let tag = Tag(first as u64);
    for (from, to) in pairs {
        plan.start_send(Rank(from), Rank(to), tag, len, Mode::Standard);
    }
    for nth in first..plan.messages.len() {
        let receive = plan.start_receive(pattern(Some(plan.messages[nth].from), tag), nth..nth + 1);
        plan.push(plan.messages[nth].to, Call::WaitReceive(receive));
    }
    for nth in first..plan.messages.len() {
        plan.push(plan.messages[nth].from, Call::WaitSend(nth));
    }
}

/// Each rank has four neighbours, in a grid that wraps around.
fn exchange_halos(plan: &mut Plan, size: u32) {
    let width = size.isqrt();
    let neighbours = |rank| [1, size - 1, width, size - width].map(|by| (rank, (rank + by) % size));
    exchange(plan, (0..size).flat_map(neighbours), HALO);
}

/// An allreduce of one number by recursive doubling, after the first ranks
/// have paired up to leave a power of two.
fn allreduce(plan: &mut Plan, size: u32) {
    let core = 1 << size.ilog2();
    let pairs = size - core;
    let rank = |place| if place < pairs { 2 * place + 1 } else { place + pairs };
    exchange(plan, (0..pairs).map(|pair| (2 * pair, 2 * pair + 1)), 8);
    for step in 0..size.ilog2() {
        exchange(plan, (0..core).map(|place| (rank(place), rank(place ^ 1 << step))), 8);
    }
    exchange(plan, (0..pairs).map(|pair| (2 * pair + 1, 2 * pair)), 8);
}

/// Prints what each rank has cost, and checks how that grows with the job.
fn measure(size: u32) {
    let mut plan = Plan::new(size);
    exchange_halos(&mut plan, size);
    allreduce(&mut plan, size);
    let victim = Rank(size / 2);
    for rank in (0..size).map(Rank) {
        plan.push(rank, if rank == victim { Call::Die } else { Call::Outlive(victim) });
    }
    let Settings { unexpected_budget, eager_limit, .. } = Settings::default();
    let budget = unexpected_budget as u64;
    let mut job = Job::start(plan, Setup { budget, eager_limit, instant: true, room: 64, seed: 1 });
    job.run(|_, _| {});

    let protocols = job.processes.iter().filter_map(|it| it.protocol.as_ref());
    let before_close =
        heap::balance() + protocols.map(Protocol::heap_saved).sum::<usize>() as isize;
    job.ranks().filter(|&rank| rank != victim).for_each(|rank| job.plan.push(rank, Call::Close));
    job.run(|_, _| {});
    let heap = (before_close - heap::balance()) as usize / (size as usize - 1);

    let mean_and_most = |counts: Vec<usize>| {
        (counts.iter().sum::<usize>() as f64 / f64::from(size), counts.into_iter().max().unwrap())
    };
    let frames = mean_and_most(job.processes.iter().map(|it| it.frames_sent).collect());
    let peers = mean_and_most(job.processes.iter().map(|it| it.wire.lanes.len()).collect());
    println!("{size} ranks, each (mean, most): {frames:.1?} frames, {peers:.1?} peers");
    println!("{size} ranks, each (mean): {heap} bytes of heap");

    let messages = 4 + size.ilog2() as usize + 1;
    assert!(peers.1 <= messages && frames.1 <= 2 * messages);
    assert!(heap <= (16 << 10) + 400 * size as usize);
}

#[test]
fn a_rank_of_100_or_1000_needs_few_peers_and_little_memory() {
    [100, 1000].into_iter().for_each(measure);
}

#[test]
fn a_rank_of_10_000_needs_few_peers_and_little_memory() {
    measure(10_000);
}
