//! One peer, killed or stopped at a chosen point.

use std::os::fd::AsFd;
use std::time::Duration;

use shm_ring::{Broadcast, Kind, Mpmc, RecvError, Ring, SendError, Spsc, wait_any};

use crate::child::{self, Child, PATIENCE, wait_until};

/// Longer than several patrols.
const A_WHILE: Option<Duration> = Some(Duration::from_millis(200));

/// The child sends one message, and is killed in the middle of the next.
pub fn outlive_a_producer<K: Kind>(wrapper: &[&str]) {
    if child::role().is_some() {
        let mut producer = Ring::<u64, K>::from_fd(child::inherit()).unwrap().producer().unwrap();
        producer.try_send(&1).unwrap();
        let mut unfinished = producer.try_reserve().unwrap();
        *unfinished = 2;
        child::linger();
    }
    let ring = Ring::<u64, K>::new(4).unwrap();
    let mut consumer = ring.consumer().unwrap();
    let mut producer = Child::start_under(wrapper, 0, &[ring.as_fd()]);
    assert_eq!(*consumer.recv(PATIENCE).unwrap(), 1);
    producer.stop();
    assert_eq!(consumer.recv(A_WHILE).err(), Some(RecvError::Empty), "stopped is not dead");
    producer.kill();
    assert_eq!(consumer.recv(PATIENCE).err(), Some(RecvError::Gone));
}

#[test]
fn a_killed_spsc_producer_is_noticed_and_its_unfinished_message_is_not() {
    outlive_a_producer::<Spsc>(&[]);
}

#[test]
fn a_killed_mpmc_producer_is_noticed_and_its_unfinished_message_is_not() {
    outlive_a_producer::<Mpmc>(&[]);
}

#[test]
fn a_killed_broadcast_producer_is_noticed_and_its_unfinished_message_is_not() {
    outlive_a_producer::<Broadcast>(&[]);
}

#[test]
fn a_death_ends_a_wait_on_descriptors() {
    if child::role().is_some() {
        let mut producer =
            Ring::<u64, Spsc>::from_fd(child::inherit()).unwrap().producer().unwrap();
        producer.try_send(&1).unwrap();
        child::linger();
    }
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    let mut consumer = ring.consumer().unwrap();
    let mut producer = Child::start(0, &[ring.as_fd()]);
    consumer.recv(PATIENCE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(A_WHILE.unwrap()), producer.kill()));
        // With no timeout, only the descriptor can end the sleep.
        assert_eq!(wait_any(&mut [&mut consumer], None).unwrap(), Some(0));
    });
    assert_eq!(consumer.try_recv().err(), Some(RecvError::Gone));
}

#[test]
fn a_producer_that_only_polls_notices_a_killed_consumer() {
    if child::role().is_some() {
        let ring = Ring::<u64, Spsc>::from_fd(child::inherit()).unwrap();
        let mut consumer = ring.consumer().unwrap();
        loop {
            consumer.recv(PATIENCE).unwrap();
        }
    }
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    let mut producer = ring.producer().unwrap();
    let mut consumer = Child::start(0, &[ring.as_fd()]);
    (0..1000).for_each(|i| producer.send(&i, PATIENCE).unwrap());
    consumer.kill();
    wait_until("it is noticed", || producer.try_send(&0) == Err(SendError::Gone));
}

#[test]
fn a_blocked_producer_gets_the_slots_of_the_dead() {
    if child::role().is_some() {
        let ring = Ring::<u64, Mpmc>::from_fd(child::inherit()).unwrap();
        let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
        let _held = (producer.try_reserve().unwrap(), consumer.try_recv().unwrap());
        // Leaving the second ring tells the parent.
        drop(Ring::<u8, Spsc>::from_fd(child::inherit()).unwrap().producer());
        child::linger();
    }
    let ring = Ring::<u64, Mpmc>::new(4).unwrap();
    let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
    let ready = Ring::<u8, Spsc>::new(1).unwrap();
    producer.try_send(&0).unwrap();
    let mut hoarder = Child::start(0, &[ring.as_fd(), ready.as_fd()]);
    assert_eq!(ready.consumer().unwrap().recv(PATIENCE).err(), Some(RecvError::Gone));

    assert_eq!(producer.try_send_batch(&[1, 2, 3]), Ok(2));
    assert_eq!(producer.send(&3, A_WHILE), Err(SendError::Full), "the living keep their slots");
    hoarder.kill();
    [3, 4].iter().for_each(|item| producer.send(item, PATIENCE).unwrap());
    assert_eq!([(); 4].map(|()| *consumer.try_recv().unwrap()), [1, 2, 3, 4]);
}

#[test]
fn a_caller_that_spun_and_then_polls_seldom_notices_a_death_at_its_next_poll() {
    if child::role().is_some() {
        let mut producer =
            Ring::<u64, Spsc>::from_fd(child::inherit()).unwrap().producer().unwrap();
        producer.send(&1, PATIENCE).unwrap();
        child::linger();
    }
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    let mut consumer = ring.consumer().unwrap();
    let mut producer = Child::start(0, &[ring.as_fd()]);
    consumer.recv(PATIENCE).unwrap();
    (0..10).for_each(|_| assert_eq!(consumer.try_recv().err(), Some(RecvError::Empty)));
    producer.kill();
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert_eq!(consumer.try_recv().err(), Some(RecvError::Gone));
}
