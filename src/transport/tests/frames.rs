//! Frames arrive whole, once and in order, and a peer that does not poll holds up only itself.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    LARGE_JOB, introduce, on_every_network, pattern, run, run_for, start, zero_copy_provider,
};
use crate::Rank;
use crate::transport::{Class, MAX_FRAME_HEADER};

on_every_network!(
    frames_of_every_size_arrive_in_order_both_ways,
    a_busy_peer_takes_a_bounded_share_and_loses_nothing,
    frames_that_have_left_need_no_more_polling_even_behind_a_flood,
    a_first_frame_leaves_though_its_receiver_has_never_polled,
    bursts_leave_without_a_poll_however_many_came_before,
    control_frames_have_room_that_data_cannot_use,
    ranks_that_begin_at_once_keep_their_order,
);

fn frames_of_every_size_arrive_in_order_both_ways(provider: &str) {
    let mut job = start(provider, 2);
    let link = job[0].wire().connect(Rank(1)).unwrap();
    assert_eq!(link.allowance, 1001);
    let longest = link.max_payload + MAX_FRAME_HEADER;
    let lens = [0, 1, 8, longest, 40, longest.min(65_536) / 3, 3, 8000, 300, 2, 5, 7, 9, 11];
    let frame = |index: usize| {
        pattern(index as u64, lens[index % lens.len()].min(if index < 900 { longest } else { 300 }))
    };
    // More than the window, and than a tag has numbers for.
    const COUNT: usize = 4200;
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
    run(&mut job, |job| job[0].wire().in_flight(Rank(1)) == 0);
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
    assert!(sent * 8000 < 5 << 20, "{sent} frames are more than the window");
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
        let taken = sender[0].wire().in_flight(Rank(1)) == 0 && sender[0].send(1, &frame);
        (sent, stalls) = if taken { (sent + 1, 0) } else { (sent, stalls + 1) };
        stalls > 200
    });
    let left = sent - job[0].wire().in_flight(Rank(1));
    run(&mut job[1..], |receiver| receiver[0].log.frames.len() as u64 >= left);
}

fn ranks_that_begin_at_once_keep_their_order(provider: &str) {
    for busy in 0..2 {
        let mut job = start(provider, LARGE_JOB);
        let job = &mut job[..2];
        for nth in 0..12 {
            assert!(job[0].send(1, &[nth]) && job[1].send(0, &[nth]));
            run_for(&mut job[1 - busy..][..1], Duration::from_millis(3));
        }
        run(job, |job| job.iter().all(|member| member.log.frames.len() == 12));
        for member in job {
            assert!(member.log.frames.iter().map(|(_, frame)| frame[0]).eq(0..12));
        }
    }
}

fn a_first_frame_leaves_though_its_receiver_has_never_polled(provider: &str) {
    let mut job = start(provider, LARGE_JOB);
    assert!(job[1].send(0, b"first") && job[1].send(0, b"second"));
    run(&mut job[1..2], |sender| sender[0].wire().in_flight(Rank(0)) == 0);
    job.truncate(1);
    run(&mut job, |receiver| receiver[0].log.frames.len() == 2);
}

fn bursts_leave_without_a_poll_however_many_came_before(provider: &str) {
    let mut job = start(provider, 2);
    introduce(&mut job, 0, 1);
    for _ in 0..40 {
        for index in 0..100u64 {
            assert!(job[0].wire().send(Rank(1), Class::Started, &index.to_le_bytes()[..].into()));
        }
        run(&mut job[1..], |receiver| receiver[0].log.frames.len() == 100);
        job[1].log.frames.clear();
    }
}

fn control_frames_have_room_that_data_cannot_use(provider: &str) {
    let mut job = start(provider, 2);
    introduce(&mut job, 0, 1);
    let taken = (0..9999).take_while(|_| job[0].send(1, &[0; 8000])).count();
    assert!((3..999).contains(&taken), "{taken}");
    assert!(job[0].wire().send(Rank(1), Class::Control, &[1; 8].as_slice().into()));
}

#[test]
fn a_frame_wakes_a_sleeping_rank() {
    for provider in ["none", "tcp", zero_copy_provider()] {
        let mut job = start(provider, 2);
        introduce(&mut job, 0, 1);
        run_for(&mut job, Duration::from_millis(100));
        super::streams::heat(&mut job, 0, 1);
        let readable = |descriptor, seconds| {
            // SAFETY: the transport keeps it open.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
            let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)).unwrap() == 1
        };
        let mut quiet = None;
        run(&mut job, |job| {
            let descriptor = job[1].wire().prepare_sleep().and_then(|sleep| sleep.descriptors[0]);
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
    for provider in ["none", "tcp", zero_copy_provider()] {
        (1300..1412).step_by(4).for_each(|len| flood_and_stop_polling(provider, len));
    }
}
