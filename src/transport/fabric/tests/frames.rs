//! Frames arrive whole, once and in order, and a peer that does not poll holds up only itself.

use std::time::{Duration, Instant};

use nearwire_fabric::Profile;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    ADAPTER, DEADLINE, Member, introduce, on_every_provider, pattern, run, run_for, start,
};
use crate::Rank;
use crate::transport::fabric::packets::send_queue::UNPACKED;
use crate::transport::fabric::packets::sequence::{WINDOW, Window};
use crate::transport::fabric::tcp::UNSENT_LIMIT;
use crate::transport::fabric::wire::packet::{Header, Outgoing, Record};
use crate::transport::{Class, MAX_FRAME_HEADER, Transport};

on_every_provider!(
    frames_of_every_size_arrive_in_order_both_ways,
    a_busy_peer_takes_a_bounded_share_and_loses_nothing,
    frames_that_have_left_need_no_more_polling_even_behind_a_flood,
    what_has_left_arrives_though_its_sender_dies_with_input_unread,
    ranks_that_begin_at_once_keep_their_order,
);

fn frames_of_every_size_arrive_in_order_both_ways(provider: &str) {
    let mut job = start(provider, 2);
    let link = job[0].fabric.connect(Rank(1)).unwrap();
    assert_eq!(link.allowance, 1001);
    let longest = link.max_payload + MAX_FRAME_HEADER;
    let lens = [0, 1, 8, longest, 40, longest.min(65_536) / 3, 3, 8000, 300];
    let frame = |index: usize| pattern(index as u64, lens[index % lens.len()]);
    // More than the window, which also crosses the wrap of the sequence numbers.
    const COUNT: usize = 900;
    let mut sent = [0, 0];
    run(&mut job, |job| {
        for (rank, sent) in sent.iter_mut().enumerate() {
            while *sent < COUNT && job[rank].send(1 - rank as u32, &frame(*sent)) {
                *sent += 1;
            }
        }
        job.iter().all(|member| member.log.frames.len() >= COUNT)
    });
    for (member, peer) in job.iter().zip([Rank(1), Rank(0)]) {
        assert!(member.log.frames.iter().cloned().eq((0..COUNT).map(|index| (peer, frame(index)))));
    }
    run(&mut job, |job| job[0].fabric.in_flight(Rank(1)) == 0);
}

fn a_busy_peer_takes_a_bounded_share_and_loses_nothing(provider: &str) {
    let mut job = start(provider, 3);
    introduce(&mut job, 0, 2);
    let (mut sent, mut refusals) = (0, 0);
    run(&mut job[..2], |awake| {
        let taken = awake[0].send(2, &pattern(sent, 8000));
        (sent, refusals) = if taken { (sent + 1, 0) } else { (sent, refusals + 1) };
        refusals > 200
    });
    assert!(sent * 8000 < u64::from(WINDOW) * 5 / 4, "{sent} frames are more than the window");
    introduce(&mut job[..2], 0, 1);

    run(&mut job, |job| job[2].log.frames.len() as u64 >= sent);
    let frames = job[2].log.frames.iter().map(|(_, frame)| frame.clone());
    assert!(frames.eq((0..sent).map(|index| pattern(index, 8000))));
}

fn frames_that_have_left_need_no_more_polling_even_behind_a_flood(provider: &str) {
    flood_and_stop_polling(provider, 8000);
}

fn flood_and_stop_polling(provider: &str, len: usize) {
    let mut job = start(provider, 2);
    introduce(&mut job, 0, 1);
    let (frame, mut sent, mut stalls) = (vec![1; len], 0, 0);
    run(&mut job[..1], |sender| {
        let taken = sender[0].fabric.in_flight(Rank(1)) == 0 && sender[0].send(1, &frame);
        (sent, stalls) = if taken { (sent + 1, 0) } else { (sent, stalls + 1) };
        stalls > 200
    });
    let left = sent - job[0].fabric.in_flight(Rank(1));
    run(&mut job[1..], |receiver| receiver[0].log.frames.len() as u64 >= left);
}

fn what_has_left_arrives_though_its_sender_dies_with_input_unread(provider: &str) {
    let mut job = start(provider, 2);
    introduce(&mut job, 0, 1);
    let sent = (0..40).take_while(|&nth| job[1].send(0, &pattern(nth, 8000))).count() as u64;
    run_for(&mut job[1..], Duration::from_millis(100));
    let left = sent - job[1].fabric.in_flight(Rank(0));
    assert!(job[0].send(1, b"unread"));
    job.pop();
    job[0].send(1, b"too late");
    run(&mut job, |job| !job[0].log.departed.is_empty());
    assert!(job[0].log.frames.len() as u64 >= left, "{} of {left}", job[0].log.frames.len());
}

fn ranks_that_begin_at_once_keep_their_order(provider: &str) {
    for busy in 0..2 {
        let mut job = start(provider, 2);
        for nth in 0..12 {
            assert!(job[0].send(1, &[nth]) && job[1].send(0, &[nth]));
            run_for(&mut job[1 - busy..][..1], Duration::from_millis(3));
        }
        run(&mut job, |job| job.iter().all(|member| member.log.frames.len() == 12));
        for member in job {
            assert!(member.log.frames.iter().map(|(_, frame)| frame[0]).eq(0..12));
        }
    }
}

#[test]
fn a_first_frame_leaves_though_its_receiver_has_never_polled() {
    for provider in ["net", "tcp;ofi_rxm", ADAPTER] {
        let mut job = start(provider, 2);
        assert!(job[1].send(0, b"first") && job[1].send(0, b"second"));
        run(&mut job[1..], |sender| sender[0].fabric.in_flight(Rank(0)) == 0);
        job.pop();
        run(&mut job, |receiver| receiver[0].log.frames.len() == 2);
    }
}

#[test]
fn packets_from_outside_the_job_are_dropped() {
    [ADAPTER, "sockets"].into_iter().for_each(drops_strays);
}

fn drops_strays(provider: &str) {
    let mut job = start(provider, 2);
    let sequence = Window::new().next();
    let honest = Header {
        key: 0xfeed,
        source: Rank(0),
        sequence,
        acknowledged: 0,
        urgent: false,
        trailing: false,
    };
    let frame = Outgoing::frame(b"stray".as_slice().into()).to_vec();
    let headers = [Header { key: 1, ..honest }, Header { source: Rank(2), ..honest }];
    let mut strays = headers.map(|header| [&header.encode()[..], &frame].concat()).to_vec();
    strays.push(b"GET /".to_vec());

    let name = job[1].mailbox().name().to_vec();
    let to = job[0].mailbox().insert(&name).unwrap();
    for stray in strays {
        let mut unsent = job[0].mailbox().take();
        run(&mut job, |job| {
            let (mailbox, packet) = (job[0].mailbox(), unsent.take().unwrap());
            mailbox.bytes_mut(&packet)[..stray.len()].copy_from_slice(&stray);
            unsent = mailbox.send(packet, stray.len(), to, 0).unwrap();
            unsent.is_none()
        });
    }
    assert!(job[0].send(1, b"real"));
    run(&mut job, |job| !job[1].log.frames.is_empty());
    assert_eq!(job[1].log.frames, [(Rank(0), b"real".to_vec())]);
}

#[test]
fn a_lone_frame_leaves_at_once_and_a_burst_waits_for_no_receiver() {
    let mut job = start("net", 2);
    introduce(&mut job, 0, 1);
    assert!(job[0].send(1, b"lone"));
    run(&mut job[1..], |receiver| receiver[0].log.frames.pop().is_some());

    assert!((0..1000u64).all(|index| job[0].send(1, &index.to_le_bytes())));
    run(&mut job[..1], |sender| sender[0].fabric.in_flight(Rank(1)) == 0);
    run(&mut job[1..], |receiver| receiver[0].log.frames.len() == 1000);
}

#[test]
fn a_burst_leaves_without_another_call() {
    for (provider, burst) in [("net", 2000), (ADAPTER, UNPACKED)] {
        let mut job = start(provider, 2);
        introduce(&mut job, 0, 1);
        run_for(&mut job, Duration::from_millis(100));
        assert!((0..burst).all(|index| job[0].send(1, &index.to_le_bytes())));
        run(&mut job[1..], |receiver| receiver[0].log.frames.len() == burst);
    }
}

#[test]
fn what_announcements_carry_to_a_busy_rank_holds_up_no_message() {
    let mut job = start("net", 2);
    let long = vec![1; 1 << 20];
    // The window grows with the traffic.
    for _ in 0..20 {
        run(&mut job, |job| job[0].send(1, &long));
        run(&mut job, |job| job[1].log.frames.pop().is_some());
    }
    let mut carried = 0;
    while let room @ 1.. = job[0].fabric.room_to_carry(Rank(1), long.len()).unwrap() {
        assert!(job[0].send(1, &long[..room]));
        carried += room;
    }
    assert!(carried > 0 && job[0].send(1, b"message"));
    run(&mut job[..1], |sender| sender[0].fabric.in_flight(Rank(1)) == 0);
}

#[test]
fn the_end_of_a_burst_waits_for_no_delayed_acknowledgement() {
    let mut job = start("net", 2);
    let mut burst = |_| {
        // A kernel delays its acknowledgements once it has seen answers come quickly.
        (0..20).for_each(|_| introduce(&mut job, 0, 1));
        assert!((0..50u8).all(|index| job[0].send(1, &[index])));
        let began = Instant::now();
        run(&mut job[1..], |receiver| receiver[0].log.frames.len() == 50);
        job[1].log.frames.clear();
        began.elapsed()
    };
    // Under load a few may be slow, but the kernel's timer would make most of them so.
    let delayed = (0..20).map(&mut burst).filter(|&took| took > Duration::from_millis(30)).count();
    assert!(delayed < 10, "{delayed} bursts of 20 waited");
}

#[test]
fn control_frames_have_room_that_data_cannot_use() {
    let mut job = start("sockets", 2);
    let full = vec![0; job[0].fabric.routes.max_record() - Record::PREFIX];
    let taken = (0..99).take_while(|_| job[0].send(1, &full)).count();
    assert_eq!(taken, Profile::of("sockets").most_packets);
    assert!(job[0].fabric.send(Rank(1), Class::Control, [1; 8].as_slice().into()));

    let mut job = start("net", 2);
    let taken = (0..999).take_while(|_| job[0].send(1, &full)).count();
    assert!((UNSENT_LIMIT as usize / full.len()..99).contains(&taken), "{taken}");
    assert!(job[0].fabric.send(Rank(1), Class::Control, [1; 8].as_slice().into()));
}

#[test]
fn the_pool_grows_only_when_busy_peers_hold_all_of_it() {
    let mut job = start("sockets", 26);
    let before = job[0].mailbox().pool().sends;
    introduce(&mut job, 0, 1);
    run_for(&mut job[..2], Duration::from_millis(100));
    assert_eq!(job[0].mailbox().pool().sends, before);

    for busy in 2..26 {
        while job[0].send(busy, &[0; 8000]) {}
    }
    assert!(!job[0].send(1, b"starved"));
    run(&mut job[..2], |awake| awake[0].send(1, b"served"));
    run(&mut job[..2], |awake| !awake[1].log.frames.is_empty());
    assert_eq!(job[0].mailbox().pool().sends, 2 * before);
}

/// Has `to` read from `from` often enough, with no tick, to poll that socket by itself.
fn heat(job: &mut [Member], from: usize, to: usize) {
    for _ in 0..40 {
        assert!(job[from].send(to as u32, b"again"));
        poll_for_frames(job, to, 1);
    }
}

/// Polls, with no tick, until `rank` has had `count` frames, and forgets them.
fn poll_for_frames(job: &mut [Member], rank: usize, count: usize) {
    let began = Instant::now();
    while job[rank].log.frames.len() < count {
        assert!(began.elapsed() < DEADLINE, "only {:?} came", job[rank].log.frames);
        job.iter_mut().for_each(|it| _ = it.fabric.poll(&mut it.log));
    }
    job[rank].log.frames.clear();
}

#[test]
fn peers_that_keep_sending_hide_neither_each_other_nor_a_new_one() {
    let mut job = start("net", 12);
    (1..11).for_each(|from| heat(&mut job, from, 0));
    (1..12).for_each(|from| assert!(job[from].send(0, b"last")));
    poll_for_frames(&mut job, 0, 11);
}

#[test]
fn a_frame_wakes_a_sleeping_rank() {
    for provider in ["net", "tcp;ofi_rxm"] {
        let mut job = start(provider, 2);
        introduce(&mut job, 0, 1);
        run_for(&mut job, Duration::from_millis(100));
        heat(&mut job, 0, 1);
        let readable = |descriptor, seconds| {
            // SAFETY: the transport keeps it open.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
            let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)).unwrap() == 1
        };
        let mut quiet = None;
        run(&mut job, |job| {
            let descriptor = job[1].fabric.prepare_nap().and_then(|nap| nap.descriptor);
            quiet = descriptor.filter(|&descriptor| !readable(descriptor, 0));
            quiet.is_some()
        });
        assert!(job[0].send(1, b"wake up"));
        assert!(readable(quiet.unwrap(), 30), "{provider}");
    }
}

/// The socket fills up exactly between two packets only at some lengths. These include one for
/// Ethernet's segments, with which `scripts/checks/full/providers` runs this test.
#[test]
fn frames_that_have_left_need_no_more_polling_when_the_socket_is_full() {
    for provider in ["net", "tcp;ofi_rxm"] {
        (1300..1412).step_by(4).for_each(|len| flood_and_stop_polling(provider, len));
    }
}
