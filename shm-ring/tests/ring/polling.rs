//! Descriptors, and waiting for several ends.

use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use shm_ring::{Broadcast, Kind, Mpmc, RecvError, Spsc, wait_any};

use crate::{MOMENT, PATIENCE, copy_of, drain, ends, fill};

for_each_kind! {
    [spsc: Spsc, mpmc: Mpmc, broadcast: Broadcast]
    a_send_makes_the_consumers_descriptor_readable,
    room_makes_the_producers_descriptor_readable,
    a_loop_on_a_descriptor_gets_every_message_and_the_notice_of_leaving,
}

fn is_readable(fd: impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() == 1
}

/// `fail` makes the descriptor unreadable, and `cure` readable at once, every time. The timer may
/// make it readable at any moment, so it need only be seen unreadable in some rounds.
fn check_edges(fd: &OwnedFd, mut fail: impl FnMut(), mut cure: impl FnMut()) {
    assert!(is_readable(fd, Duration::ZERO), "no call has failed yet");
    let rounds = (0..100).filter(|_| {
        fail();
        let was_quiet = !is_readable(fd, Duration::ZERO);
        cure();
        assert!(is_readable(fd, Duration::ZERO));
        was_quiet
    });
    assert!(rounds.count() > 0);
}

fn a_send_makes_the_consumers_descriptor_readable<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(4);
    let fd = copy_of(consumer.descriptor().unwrap());
    check_edges(&fd, || _ = drain(&mut consumer), || producer.try_send(&1).unwrap());
}

fn room_makes_the_producers_descriptor_readable<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(4);
    let fd = copy_of(producer.descriptor().unwrap());
    check_edges(&fd, || _ = fill(&mut producer), || _ = drain(&mut consumer));
}

fn a_loop_on_a_descriptor_gets_every_message_and_the_notice_of_leaving<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(4);
    let fd = copy_of(consumer.descriptor().unwrap());
    thread::spawn(move || (0..2000).for_each(|i| producer.send(&i, PATIENCE).unwrap()));
    let mut received = Vec::new();
    loop {
        match consumer.try_recv() {
            Ok(item) => received.push(*item),
            Err(RecvError::Empty) => assert!(is_readable(&fd, PATIENCE.unwrap())),
            Err(error) => break assert_eq!(error, RecvError::Gone),
        }
    }
    assert!(received.into_iter().eq(0..2000));
}

#[test]
fn a_wait_for_several_ends_names_the_one_that_is_ready() {
    let ((mut first_in, mut first), (second_in, mut second)) =
        (ends::<Spsc>(4), ends::<Broadcast>(4));
    let (mut third, mut third_out) = ends::<Mpmc>(4);
    fill(&mut third);
    let start = Instant::now();
    assert_eq!(wait_any(&mut [&mut first, &mut second, &mut third], Some(MOMENT)).unwrap(), None);
    assert!(start.elapsed() >= MOMENT);

    let mut expect = |index, act: Box<dyn FnOnce() + Send + '_>| {
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(MOMENT), act()));
            let ready = wait_any(&mut [&mut first, &mut second, &mut third], PATIENCE);
            assert_eq!(ready.unwrap(), Some(index));
        });
        (drain(&mut first), fill(&mut third))
    };
    assert_eq!(expect(0, Box::new(|| first_in.try_send(&7).unwrap())), (vec![7], 0));
    assert_eq!(expect(2, Box::new(|| _ = third_out.try_recv())), (vec![], 1));
    expect(1, Box::new(|| drop(second_in)));
}

#[test]
fn ends_that_stay_ready_take_turns() {
    let [(mut first, _a), (mut second, _b), (mut third, _c)] = [(); 3].map(|()| ends::<Spsc>(4));
    let mut turns = [0; 3];
    for _ in 0..30 {
        turns[wait_any(&mut [&mut first, &mut second, &mut third], None).unwrap().unwrap()] += 1;
    }
    assert!(turns.iter().all(|&count| count >= 8), "{turns:?}");
}

/// An async task that holds one across an `await` may be moved so.
#[test]
fn a_message_or_a_reservation_can_be_finished_on_another_thread() {
    let (mut producer, mut consumer) = ends::<Spsc>(4);
    let mut room = producer.try_reserve().unwrap();
    *room = 7;
    thread::scope(|scope| _ = scope.spawn(move || room.commit()));
    let message = consumer.try_recv().unwrap();
    thread::scope(|scope| _ = scope.spawn(move || assert_eq!(*message, 7)));
    assert_eq!(drain(&mut consumer), []);
}
