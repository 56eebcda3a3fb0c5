//! What is particular to plain TCP.

use std::time::{Duration, Instant};

use super::{DEADLINE, Member, introduce, pattern, run, run_for, start};
use crate::Rank;
use crate::transport::Class;

fn start_send(member: &mut Member, frame: &[u8]) -> bool {
    member.wire().send(Rank(1), Class::Started, &frame.into())
}

#[test]
fn what_has_left_arrives_though_its_sender_dies_with_input_unread() {
    let mut job = start("none", 2);
    introduce(&mut job, 0, 1);
    let sent = (0..40).take_while(|&nth| job[1].send(0, &pattern(nth, 8000))).count() as u64;
    run_for(&mut job[1..], Duration::from_millis(100));
    let left = sent - job[1].wire().in_flight(Rank(0));
    assert!(job[0].send(1, b"unread"));
    job.pop();
    job[0].send(1, b"too late");
    run(&mut job, |job| !job[0].log.departed.is_empty());
    assert!(job[0].log.frames.len() as u64 >= left, "{} of {left}", job[0].log.frames.len());
}

#[test]
fn a_lone_frame_leaves_at_once_and_a_burst_waits_for_no_receiver() {
    let mut job = start("none", 2);
    introduce(&mut job, 0, 1);
    assert!(job[0].send(1, b"lone"));
    run(&mut job[1..], |receiver| receiver[0].log.frames.pop().is_some());

    assert!((0..1000u64).all(|index| start_send(&mut job[0], &index.to_le_bytes())));
    run(&mut job[..1], |sender| sender[0].wire().in_flight(Rank(1)) == 0);
    run(&mut job[1..], |receiver| receiver[0].log.frames.len() == 1000);
}

#[test]
fn heads_for_a_busy_rank_hold_up_no_message() {
    let mut job = start("none", 2);
    let long = vec![1; 1 << 20];
    // The window grows with the traffic.
    for _ in 0..20 {
        run(&mut job, |job| job[0].send(1, &long));
        run(&mut job, |job| job[1].log.frames.pop().is_some());
    }
    let mut carried = 0;
    let head_room = |member: &Member| member.wire().head_room(Rank(1), long.len());
    while let room @ 1.. = head_room(&job[0]) {
        assert!(job[0].send(1, &long[..room]));
        carried += room;
    }
    assert!(carried > 0 && job[0].send(1, b"message"));
    run(&mut job[..1], |sender| sender[0].wire().in_flight(Rank(1)) == 0);
}

#[test]
fn the_end_of_a_burst_waits_for_no_delayed_acknowledgement() {
    let mut job = start("none", 2);
    let mut burst = |_| {
        // A kernel delays its acknowledgements once it has seen answers come quickly.
        (0..20).for_each(|_| introduce(&mut job, 0, 1));
        assert!((0..50u8).all(|index| start_send(&mut job[0], &[index])));
        let began = Instant::now();
        run(&mut job[1..], |receiver| receiver[0].log.frames.len() == 50);
        job[1].log.frames.clear();
        began.elapsed()
    };
    // Under load a few may be slow, but the kernel's timer would make most of them so.
    let delayed = (0..20).map(&mut burst).filter(|&took| took > Duration::from_millis(30)).count();
    assert!(delayed < 10, "{delayed} bursts of 20 waited");
}

/// Has `to` read from `from` often enough, with no tick, to poll that socket by itself.
pub(super) fn heat(job: &mut [Member], from: usize, to: usize) {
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
        job.iter_mut().for_each(|it| _ = it.poll());
    }
    job[rank].log.frames.clear();
}

#[test]
fn peers_that_keep_sending_hide_neither_each_other_nor_a_new_one() {
    let mut job = start("none", 12);
    (1..11).for_each(|from| heat(&mut job, from, 0));
    (1..12).for_each(|from| assert!(job[from].send(0, b"last")));
    poll_for_frames(&mut job, 0, 11);
}
