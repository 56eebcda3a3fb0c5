//! What is particular to libfabric: switching to the provider, losses, and buffers that come back.

use std::time::{Duration, Instant};

use nearwire_fabric::HEADROOM;

use super::Ofi;
use crate::Rank;
use crate::transport::table::PeerTable;
use crate::transport::tests::{
    LARGE_JOB, Member, introduce, loopback, pattern, run, run_for, start, start_with,
    zero_copy_provider,
};
use crate::transport::wire::note::Lane;
use crate::transport::wire::tag::{Kind, Tag, USED_BITS};
use crate::transport::{Departure, TICK};

/// More than sockets hold, so that it stays under way while one side does not poll.
const HUGE: usize = 24 << 20;

impl Ofi {
    pub(in crate::transport) fn has_switched(&self, peer: Rank) -> bool {
        self.links.get(peer).is_some_and(|link| link.switched_to.is_some())
    }

    pub(in crate::transport) fn forget_links(&mut self) {
        self.links = PeerTable::new(0);
    }
}

/// How many bytes of frames rank 0 has sent to rank 1 over TCP.
fn streamed(job: &mut [Member]) -> u64 {
    job[0].with_ofi(|ofi| ofi.tcp.streams.open(Rank(1)).due)
}

#[test]
fn in_a_small_job_no_frame_goes_over_tcp() {
    for provider in ["tcp", "sockets"] {
        let mut job = start(provider, LARGE_JOB - 1);
        introduce(&mut job, 0, 1);
        assert_eq!(streamed(&mut job), 0);
    }
}

/// The receiver reads its stream only now and then, so the first packets overtake frames.
#[test]
fn in_a_large_job_a_link_switches_once_and_keeps_its_order() {
    for provider in ["tcp", "sockets"] {
        let mut job = start(provider, LARGE_JOB);
        let (job, mut sent) = (&mut job[..2], 0u32);
        let frame = |nth: u32| [&[7; HEADROOM][..], &nth.to_le_bytes()].concat();
        let mut send = |job: &mut [Member]| {
            sent += u32::from(job[0].send(1, &frame(sent)));
            sent
        };
        send(job);
        run(job, |job| {
            send(job);
            job[1].with_ofi(|ofi| ofi.polls_to_streams = ofi.polls_to_streams.max(50));
            job[0].with_ofi(|ofi| ofi.has_switched(Rank(1)))
        });
        let (before, count) = (streamed(job), (0..50).map(|_| send(job)).max().unwrap());
        run(job, |job| job[1].log.frames.len() == count as usize);
        assert!(job[1].log.frames.iter().zip(0..count).all(|(it, nth)| it.1 == frame(nth)));
        assert!(before > 0 && streamed(job) == before);
    }
}

#[test]
fn packets_from_outside_the_job_are_dropped() {
    for provider in ["tcp", "sockets"] {
        let mut job = start(provider, 2);
        introduce(&mut job, 0, 1);
        job[0].with_ofi(|ofi| {
            let link = ofi.links.open(Rank(1));
            let (to, number) = (link.address(Lane::Packets).unwrap(), link.window.next());
            let next =
                Tag { source: Rank(0), kind: Kind::Frame, number, received: 0, shorthand: 0 };
            let strangers = Tag { source: Rank(2), ..next };
            for tag in [next.encode(ofi.key ^ (USED_BITS + 1)), strangers.encode(ofi.key)] {
                assert!(ofi.mailbox.send(to, tag, u64::MAX >> 1, 0..1).unwrap());
            }
        });
        assert!(job[0].send(1, b"real"));
        run(&mut job, |job| !job[1].log.frames.is_empty());
        assert_eq!(job[1].log.frames, [(Rank(0), b"real".to_vec())]);
    }
}

/// Returns a job in which the provider has lost a packet of `len` bytes from rank 1.
fn lose_a_packet(len: usize, host_timeout: Duration) -> Vec<Member> {
    let mut job = start_with(loopback("tcp").host_timeout(host_timeout), 2);
    job[1].with_ofi(|ofi| ofi.profile.window_bytes = 4000);
    introduce(&mut job, 0, 1);
    assert!(job[1].send(0, &vec![7; len]));
    job[0].with_ofi(|ofi| {
        run(&mut [], |_| {
            ofi.mailbox.progress().unwrap();
            ofi.mailbox.next_received().is_some_and(|(_, bytes)| bytes.len() >= len)
        });
    });
    job
}

#[test]
fn a_packet_that_the_provider_loses_fails_both_ranks_even_past_the_window() {
    for len in [99, 5000] {
        let mut job = lose_a_packet(len, Duration::from_secs(1));
        run(&mut job, |job| job.iter().all(|member| !member.log.departed.is_empty()));
        let Departure::Failed(cause) = &job[1].log.departed[0].2 else { panic!("not failed") };
        assert!(cause.contains("lost a packet to it"), "{cause}");
    }
}

/// Both ask again as soon as they have an answer.
#[test]
fn a_rank_that_is_closing_or_lingering_finds_the_loss_too() {
    let mut job = lose_a_packet(99, Duration::from_secs(1));
    let (peer, closing) = job.split_at_mut(1);
    run(peer, |_| {
        closing[0].step();
        closing[0].wire().settled()
    });

    let mut job = lose_a_packet(99, Duration::from_secs(1));
    let (peer, lingering) = job.split_at_mut(1);
    run(peer, |_| {
        lingering[0].with_ofi(Ofi::poll_while_lingering);
        !lingering[0].wire().lingers(Duration::ZERO)
    });
}

/// These ranks tick five times too fast, so three seconds are half of their host timeout.
#[test]
fn a_packet_may_be_late_for_as_long_as_a_host_may_be_silent() {
    let mut job = lose_a_packet(99, Duration::from_secs(30));
    run_for(&mut job, Duration::from_secs(3));
    assert!(job[1].with_ofi(|ofi| ofi.tcp.is_present(Rank(0))));
}

#[test]
fn a_prefix_that_repeats_is_left_out_of_the_packet() {
    let mut job = start("tcp", 2);
    introduce(&mut job, 0, 1);
    let lens = [(1, 40), (2, 40), (1, 40), (1, 16), (1, 15)].map(|(seed, len)| {
        assert!(job[0].send(1, &pattern(seed, len)));
        let mut found = None;
        job[1].with_ofi(|ofi| {
            run(&mut [], |_| {
                let _ = ofi.mailbox.has_received() || ofi.mailbox.progress().unwrap();
                found = ofi.mailbox.next_received().map(|it| it.1.len() - HEADROOM);
                found.is_some()
            });
        });
        found.unwrap()
    });
    assert_eq!(lens, [40, 40, 24, 0, 15]);
}

/// There are more prefixes than slots.
#[test]
fn prefixes_that_were_left_out_come_back() {
    let mut random = fastrand::Rng::with_seed(1);
    let frame = |nth| [pattern(random.u64(..12), 16), pattern(nth, random.usize(..2000))].concat();
    let (frames, mut job) = (Vec::from_iter((0..3000).map(frame)), start("tcp", 2));
    frames.iter().for_each(|frame| run(&mut job, |job| job[0].send(1, frame)));
    run(&mut job, |job| job[1].log.frames.len() == frames.len());
    assert!(job[1].log.frames.iter().map(|it| &it.1).eq(&frames));
}

#[test]
fn a_rank_that_lingers_touches_no_posted_buffer_and_keeps_what_comes() {
    let mut pair = buffers(1, 100_000);
    let mut job = start(zero_copy_provider(), 2);
    post_zero_copy(&mut job, (0, 1), 1, &mut pair);
    assert!(job[0].send(1, b"for later") && job[1].send(0, b"last"));
    let (peer, lingerer) = job.split_at_mut(1);
    let began = Instant::now();
    run(peer, |_| {
        let stays = lingerer[0].with_ofi(|ofi| {
            ofi.poll_while_lingering();
            ofi.lingers(Duration::ZERO)
        });
        !stays && began.elapsed() > 3 * TICK
    });
    assert!(pair.1 == vec![0; 100_000]);
    run(&mut job, |job| job[1].log.ended == [(1, true)] && !job[1].log.frames.is_empty());
}

/// A source, and a target of its length.
fn buffers(seed: u64, len: usize) -> (Vec<u8>, Vec<u8>) {
    (pattern(seed, len), vec![0; len])
}

/// Starts both sides of a transfer, under one token.
fn post_zero_copy(
    job: &mut [Member],
    (from, to): (u32, u32),
    token: u64,
    pair: &mut (Vec<u8>, Vec<u8>),
) {
    let tag = job[to as usize].post_zero_copy(from, token, &mut pair.1, None).unwrap();
    job[from as usize].post_zero_copy(to, token, &mut pair.0, Some(tag)).unwrap();
}

#[test]
fn many_payloads_arrive_in_their_own_buffers() {
    let mut pairs: Vec<_> = (0..20).map(|it| buffers(it, 300_000 + it as usize * 37_003)).collect();
    let mut job = start(zero_copy_provider(), 2);
    let receive = |(token, pair): (u64, &mut (_, Vec<u8>))| {
        job[1].post_zero_copy(0, token, &mut pair.1, None)
    };
    let tags: Vec<_> = (0..).zip(&mut pairs).map(receive).collect();
    for (token, (pair, tag)) in pairs.iter_mut().zip(tags).enumerate().rev() {
        job[0].post_zero_copy(1, token as u64, &mut pair.0, Some(tag.unwrap())).unwrap();
    }
    run(&mut job, |job| job.iter().all(|member| member.log.ended.len() == 20));
    assert!(job.iter().flat_map(|member| &member.log.ended).all(|&(_, is_whole)| is_whole));
    assert!(pairs.iter().all(|(source, target)| source == target));
}

/// Rank 0 is halfway through transfer 1 with rank 2, which has stopped polling, and through
/// transfers 2 and 3, in both directions, with rank 1.
struct Halfway {
    job: Vec<Member>,
    pairs: [(Vec<u8>, Vec<u8>); 3],
}

impl Halfway {
    fn new(incoming: bool) -> Self {
        let mut pairs = [buffers(1, HUGE), buffers(2, 1 << 20), buffers(3, 1 << 20)];
        let mut job = start(zero_copy_provider(), 3);
        post_zero_copy(&mut job, if incoming { (2, 0) } else { (0, 2) }, 1, &mut pairs[0]);
        // SAFETY: the byte is allocated, and providers write to it only on this thread.
        run(&mut job, |_| unsafe { pairs[0].1.as_ptr().read_volatile() } != 0);
        post_zero_copy(&mut job, (0, 1), 2, &mut pairs[1]);
        post_zero_copy(&mut job, (1, 0), 3, &mut pairs[2]);
        Self { job, pairs }
    }

    /// Each of the others ends on both sides, and its receiver is told the truth.
    fn others_end(&mut self) {
        let outcome = |it: &Member, token| it.log.ended.iter().find(|it| it.0 == token).copied();
        let has_both = |member: &Member| outcome(member, 2).and(outcome(member, 3)).is_some();
        run(&mut self.job[..2], |awake| awake.iter().all(has_both));
        for (token, receiver) in [(2, 1), (3, 0)] {
            let (source, target) = &self.pairs[token as usize - 1];
            assert!(
                outcome(&self.job[receiver], token) == Some((token, false)) || source == target
            );
        }
    }

    fn rank_2_hears_and_frames_still_pass(&mut self) {
        run(&mut self.job, |job| !job[2].log.ended.is_empty());
        introduce(&mut self.job, 0, 2);
        assert!(self.job[0].network.notices().concat().contains("long messages are copied"));
        run(&mut self.job, |job| {
            job[2].with_ofi(|ofi| ofi.links.open(Rank(0)).has_stopped_zero_copy)
        });
    }
}

#[test]
fn a_cancelled_receive_is_left_alone_and_other_transfers_end() {
    let mut halfway = Halfway::new(true);
    halfway.job[0].wire().cancel_zero_copy(1, true);
    halfway.pairs[0].1.fill(0);
    halfway.others_end();
    halfway.rank_2_hears_and_frames_still_pass();
    assert!(halfway.pairs[0].1 == vec![0; HUGE]);
}

#[test]
fn a_cancelled_send_fails_its_receive_and_other_transfers_end() {
    let mut halfway = Halfway::new(false);
    halfway.job[0].wire().cancel_zero_copy(1, true);
    halfway.pairs[0].0 = Vec::new();
    halfway.others_end();
    halfway.rank_2_hears_and_frames_still_pass();
    assert_eq!(halfway.job[2].log.ended, [(1, false)]);
}

#[test]
fn a_peer_that_dies_in_a_transfer_harms_no_other() {
    for incoming in [true, false] {
        let mut halfway = Halfway::new(incoming);
        halfway.job.pop();
        halfway.job[0].awaited.ranks.push(Rank(2));
        run(&mut halfway.job[..1], |first| !first[0].log.departed.is_empty());
        halfway.others_end();
        assert!(halfway.job[0].with_ofi(|ofi| ofi.payloads.is_idle()));
    }
}

#[test]
fn a_receive_whose_sender_never_starts_is_cancelled_and_later_ones_still_go_zero_copy() {
    let mut pair = buffers(1, 1 << 20);
    let mut job = start(zero_copy_provider(), 2);
    job[1].post_zero_copy(0, 1, &mut pair.1, None).unwrap();
    job[1].wire().cancel_zero_copy(1, false);
    run_for(&mut job, Duration::from_millis(50));
    post_zero_copy(&mut job, (0, 1), 2, &mut pair);
    run(&mut job, |job| job[1].log.ended.contains(&(2, true)));
    assert!(pair.0 == pair.1);
}

#[test]
fn a_payload_that_the_provider_loses_fails_its_receive() {
    let (mut pair, mut elsewhere) = (buffers(4, 300_000), vec![0; 300_000]);
    let mut job = start(zero_copy_provider(), 2);
    let tag = job[1].post_zero_copy(0, 1, &mut pair.1, None).unwrap();
    // It goes to a receive that the transport does not know of.
    let swallow =
        nearwire_fabric::Transfer { buffer: (&mut elsewhere[..]).into(), tag: 1, token: 9 };
    // SAFETY: the buffer outlives the job, and nothing else uses it.
    job[1]
        .with_ofi(|ofi| unsafe { ofi.payloads.endpoint().unwrap().receive_tagged(swallow) })
        .unwrap();
    assert_ne!(tag, 1);
    job[0].post_zero_copy(1, 1, &mut pair.0, Some(1)).unwrap();
    run(&mut job, |job| !job[1].log.ended.is_empty());
    assert_eq!(job[1].log.ended, [(1, false)]);
}

#[test]
fn transfers_past_what_the_provider_holds_are_refused_on_either_side() {
    let mut source = pattern(9, 300_000);
    let mut targets = vec![vec![0; source.len()]; 200];
    let mut job = start(zero_copy_provider(), 3);
    let receive =
        |(token, target): (u64, &mut Vec<u8>)| job[0].post_zero_copy(1, token, target, None);
    assert_eq!((0..).zip(&mut targets[1..]).filter_map(receive).count(), 192);

    let tag = job[2].post_zero_copy(0, 1, &mut targets[0], None);
    assert_eq!(job[0].post_zero_copy(2, 200, &mut source, tag), None);
    run(&mut job, |job| job[2].log.ended == [(1, false)]);
    assert!(job[2].with_ofi(|ofi| !ofi.links.open(Rank(0)).has_stopped_zero_copy));
}
