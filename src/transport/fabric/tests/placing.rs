//! Payloads go straight between buffers, and a buffer always comes back.

use std::time::Duration;

use super::{introduce, on_every_provider, pattern, run, run_for, start};
use crate::transport::Transport;
use crate::{Error, Rank};

on_every_provider!(
    many_payloads_arrive_in_their_own_buffers,
    a_recalled_receive_is_left_alone_and_other_transfers_finish,
    a_recalled_send_ends_the_receive_and_other_transfers_finish,
    a_peer_that_dies_in_a_transfer_harms_no_other,
);

/// More than sockets hold, so that it stays under way while one side does not poll.
const HUGE: usize = 24 << 20;

fn many_payloads_arrive_in_their_own_buffers(provider: &str) {
    let lens = (0..20).map(|key| 1 + key * 37_003);
    let mut sources: Vec<_> = (0..).zip(lens).map(|(key, len)| pattern(key, len)).collect();
    let mut targets: Vec<_> = sources.iter().map(|source| vec![0; source.len()]).collect();
    let mut job = start(provider, 2);
    for (key, target) in (0..).zip(&mut targets) {
        job[1].place(0, key, target, true);
    }
    // Some requests come before their transfer is placed, and the others after.
    run_for(&mut job, Duration::from_millis(50));
    for (key, source) in (0..20).rev().zip(sources.iter_mut().rev()) {
        job[0].place(1, key, source, false);
    }
    run(&mut job, |job| {
        assert!(job[0].log.placed.len() <= job[1].log.placed.len());
        job.iter().all(|member| member.log.placed.len() == 20)
    });
    assert!(job.iter().flat_map(|member| &member.log.placed).all(|(_, outcome)| outcome.is_ok()));
    assert!(sources == targets);
    assert!(job.iter_mut().all(|member| member.fabric.bulk.is_idle()));
}

/// Rank 0 is halfway through transfer 1 with rank 2, which has stopped polling, and through
/// transfers 2 and 3, in both directions, with rank 1.
struct Halfway {
    job: Vec<super::Member>,
    /// The source and the target of each transfer.
    buffers: [(Vec<u8>, Vec<u8>); 3],
}

impl Halfway {
    fn new(provider: &str, incoming: bool) -> Self {
        let mut buffers = [(1, HUGE), (2, 1 << 20), (3, 1 << 20)]
            .map(|(key, len)| (pattern(key, len), vec![0; len]));
        let mut job = start(provider, 3);
        introduce(&mut job, 0, 1);
        let [(source, target), others @ ..] = &mut buffers;
        let (from, to) = if incoming { (2, 0) } else { (0, 2) };
        job[to].place(from as u32, 1, target, true);
        job[from].place(to as u32, 1, source, false);
        // SAFETY: the byte is allocated, and providers write to it only on this thread.
        run(&mut job, |_| unsafe { target.as_ptr().read_volatile() } != 0);

        for ((source, target), (key, from, to)) in others.iter_mut().zip([(2, 0, 1), (3, 1, 0)]) {
            job[to].place(from as u32, key, target, true);
            job[from].place(to as u32, key, source, false);
        }
        Self { job, buffers }
    }

    fn others_finish(&mut self) {
        let done = |member: &super::Member| {
            [2, 3].iter().all(|&key| member.log.placed.contains(&(key, Ok(()))))
        };
        run(&mut self.job[..2], |awake| awake.iter().all(done));
        assert!(self.buffers[1..].iter().all(|(source, target)| source == target));
    }

    /// Lets rank 2 poll again. A transfer may complete on its side if every byte had left.
    fn rank_2_hears_and_goes_on(&mut self) {
        run(&mut self.job, |job| !job[2].log.placed.is_empty());
        match &self.job[2].log.placed[0].1 {
            Ok(()) => assert!(self.buffers[0].1 == pattern(1, HUGE)),
            Err(error) => assert_eq!(*error, Error::Withdrawn { rank: Rank(0) }),
        }
        let (source, target) = &mut self.buffers[1];
        for (key, from, to) in [(4, 0, 2), (5, 2, 0)] {
            target.fill(0);
            self.job[to].place(from as u32, key, target, true);
            self.job[from].place(to as u32, key, source, false);
            run(&mut self.job, |job| job[from].log.placed.contains(&(key, Ok(()))));
            assert!(source == target);
        }
        assert!(self.job[0].log.placed.iter().all(|&(token, _)| token != 1));
    }
}

fn a_recalled_receive_is_left_alone_and_other_transfers_finish(provider: &str) {
    let mut halfway = Halfway::new(provider, true);
    halfway.job[0].fabric.recall(1);
    halfway.buffers[0].1.fill(0);
    halfway.others_finish();
    halfway.rank_2_hears_and_goes_on();
    assert!(halfway.buffers[0].1 == vec![0; HUGE]);
}

fn a_recalled_send_ends_the_receive_and_other_transfers_finish(provider: &str) {
    let mut halfway = Halfway::new(provider, false);
    halfway.job[0].fabric.recall(1);
    halfway.buffers[0].0 = Vec::new();
    halfway.others_finish();
    halfway.rank_2_hears_and_goes_on();
}

fn a_peer_that_dies_in_a_transfer_harms_no_other(provider: &str) {
    for incoming in [true, false] {
        let mut halfway = Halfway::new(provider, incoming);
        halfway.job.pop();
        halfway.job[0].awaited.ranks.push(Rank(2));
        run(&mut halfway.job[..1], |first| !first[0].log.departed.is_empty());
        halfway.others_finish();
        assert!(halfway.job[0].fabric.bulk.is_idle());
        assert_eq!(halfway.job[0].log.placed.len(), 2);
    }
}

#[test]
fn a_piece_that_the_provider_loses_is_sent_again() {
    let (mut source, mut target) = (pattern(4, 10_000), vec![0; 10_000]);
    let mut job = start("net", 2);
    job[1].place(0, 1, &mut target, true);
    let endpoint = job[1].fabric.bulk.endpoint().unwrap();
    endpoint.cancel(1);
    let mut swallowed = false;
    run(&mut [], |_| endpoint.poll(|_| swallowed = true).is_ok() && swallowed);
    job[0].place(1, 1, &mut source, false);
    run(&mut job, |job| job.iter().all(|member| member.log.placed == [(1, Ok(()))]));
    assert!(source == target);
}

#[test]
fn transfers_past_what_the_provider_holds_are_copied() {
    const PEERS: u32 = 25;
    let mut source = pattern(9, 100_000);
    let mut targets = vec![vec![0; source.len()]; 8 * PEERS as usize];
    let mut job = start("net", PEERS as usize + 1);
    for (key, target) in (0..).zip(&mut targets) {
        job[0].place(1 + key as u32 / 8, key, target, true);
    }
    for key in 192..200 {
        job[PEERS as usize].place(0, key, &mut source, false);
    }
    run(&mut job, |job| job[PEERS as usize].log.placed.len() == 8);
    assert!(targets[192..].iter().all(|target| *target == source));
    assert!(job[PEERS as usize].fabric.bulk.endpoint().is_none());
}
