//! The standalone rings within one process: one suite for all kinds, then what is special to each.

use std::any::TypeId;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use shm_ring::{
    Broadcast, Consumer, Error, Kind, Mpmc, Options, Producer, RecvError, Ring, Segment, SendError,
    Spsc,
};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const MOMENT: Duration = Duration::from_millis(20);

fn ends<K: Kind>(capacity: usize) -> (Producer<u64, K>, Consumer<u64, K>) {
    let ring = Ring::new(capacity).unwrap();
    (ring.producer().unwrap(), ring.consumer().unwrap())
}

fn fill<K: Kind>(producer: &mut Producer<u64, K>) -> usize {
    (0..).take_while(|i| producer.try_send(i).is_ok()).count()
}

fn drain<K: Kind>(consumer: &mut Consumer<u64, K>) -> Vec<u64> {
    iter::from_fn(|| consumer.try_recv().ok().map(|item| *item)).collect()
}

fn copy_of(fd: impl AsFd) -> OwnedFd {
    fd.as_fd().try_clone_to_owned().unwrap()
}

macro_rules! for_each_kind {
    ([] $($test:ident,)*) => {};
    ([$module:ident: $kind:ident $(, $($rest:tt)*)?] $($test:ident,)*) => {
        mod $module { $(#[test] fn $test() { super::$test::<super::$kind>() })* }
        for_each_kind! { [$($($rest)*)?] $($test,)* }
    };
}

mod broadcast;
mod packing;
mod polling;
mod successors;

for_each_kind! {
    [spsc: Spsc, mpmc: Mpmc, holding_broadcast: Broadcast]
    the_capacity_is_there_at_every_point_of_a_lap,
    a_slice_past_the_maximum_is_refused,
    a_dropped_reservation_sends_nothing_and_costs_nothing,
    batches_keep_order_and_stop_at_the_limits,
    a_wait_lasts_its_timeout,
    blocked_ends_keep_each_other_going,
    what_was_sent_arrives_before_the_notice_of_leaving,
    leaving_ends_a_wait,
    impossible_sizes_are_refused,
}

fn the_capacity_is_there_at_every_point_of_a_lap<K: Kind>() {
    for (capacity, max_len) in [(1, 0), (1, 1780), (3, 888), (55, 56), (100, 57)] {
        let ring = Ring::<[u8], K>::with_max_len(capacity, max_len).unwrap();
        let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
        for round in 0..200 {
            let len = if round % 2 == 0 { max_len } else { round * 37 % (max_len + 1) };
            let messages: Vec<_> = (0..capacity).map(|i| vec![(round + i) as u8; len]).collect();
            assert_eq!(producer.try_send_batch(&messages), Ok(capacity));
            messages.iter().for_each(|sent| assert_eq!(*consumer.try_recv().unwrap(), **sent));
        }
    }
}

fn a_slice_past_the_maximum_is_refused<K: Kind>() {
    let mut producer = Ring::<[u32], K>::with_max_len(4, 3).unwrap().producer().unwrap();
    assert_eq!(producer.send(&[0; 4], None), Err(SendError::TooLong));
    assert_eq!(producer.reserve_slice(usize::MAX, None).err(), Some(SendError::TooLong));
    assert_eq!(producer.try_send_batch(&[vec![1], vec![0; 4], vec![2]]), Ok(1));
    assert_eq!(producer.try_reserve_slice(3).unwrap().len(), 3);
}

fn a_dropped_reservation_sends_nothing_and_costs_nothing<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(2);
    (0..1000).for_each(|i| *producer.try_reserve().unwrap() = i);
    let mut reservation = producer.reserve(PATIENCE).unwrap();
    *reservation = 7;
    reservation.commit();
    assert_eq!(drain(&mut consumer), [7]);
}

fn batches_keep_order_and_stop_at_the_limits<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(40);
    let items: Vec<u64> = (0..1000).collect();
    let sent = producer.send_batch(&items, PATIENCE).unwrap();
    assert!((40..1000).contains(&sent));
    assert_eq!(producer.try_send_batch(&items), Err(SendError::Full));
    assert_eq!(producer.try_send_batch(&items[..0]), Ok(0));
    let mut received = Vec::new();
    assert_eq!(consumer.try_recv_batch(19, |&item| received.push(item)), Ok(19));
    assert_eq!(consumer.recv_batch(1000, PATIENCE, |&item| received.push(item)), Ok(sent - 19));
    assert_eq!(consumer.try_recv_batch(1, |_| ()), Err(RecvError::Empty));
    assert_eq!(received, items[..sent]);
}

fn a_wait_lasts_its_timeout<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(2);
    let start = Instant::now();
    assert_eq!(consumer.recv(Some(MOMENT)).err(), Some(RecvError::Empty));
    assert!(start.elapsed() >= MOMENT);
    fill(&mut producer);
    assert_eq!(producer.send(&0, Some(MOMENT)), Err(SendError::Full));
    assert!(start.elapsed() >= 2 * MOMENT);
}

fn blocked_ends_keep_each_other_going<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(2);
    let dawdle = |now: bool| now.then(|| thread::sleep(Duration::from_millis(1)));
    thread::spawn(move || {
        for i in 0..10_000 {
            producer.send(&i, PATIENCE).unwrap();
            dawdle(i % 500 == 0);
        }
    });
    for i in 0..10_000 {
        assert_eq!(*consumer.recv(PATIENCE).unwrap(), i);
        dawdle(i % 500 == 250);
    }
}

fn what_was_sent_arrives_before_the_notice_of_leaving<K: Kind>() {
    let ring = Ring::<u64, K>::new(4).unwrap();
    let mut consumer = ring.consumer().unwrap();
    assert_eq!(consumer.try_recv().err(), Some(RecvError::Empty), "nobody has come yet");
    assert_eq!(ring.producer().unwrap().try_send_batch(&[1, 2]), Ok(2));
    assert_eq!(drain(&mut consumer), [1, 2]);
    assert_eq!(consumer.recv(None).err(), Some(RecvError::Gone));
}

fn leaving_ends_a_wait<K: Kind>() {
    fn drop_soon(end: impl Send + 'static) {
        thread::spawn(move || {
            thread::sleep(MOMENT);
            drop(end);
        });
    }
    let (producer, mut consumer) = ends::<K>(2);
    drop_soon(producer);
    assert_eq!(consumer.recv(PATIENCE).err(), Some(RecvError::Gone));

    let (mut producer, consumer) = ends::<K>(2);
    if TypeId::of::<K>() == TypeId::of::<Broadcast>() {
        producer.set_outlasts_peers(false);
    }
    fill(&mut producer);
    drop_soon(consumer);
    assert_eq!(producer.send(&0, PATIENCE), Err(SendError::Gone));
}

fn impossible_sizes_are_refused<K: Kind>() {
    for (capacity, max_len) in [(0, 8), (usize::MAX, 8), (8, usize::MAX)] {
        let refusal = Ring::<[u64], K>::with_max_len(capacity, max_len);
        assert!(matches!(refusal, Err(Error::Capacity { .. })));
    }
}

#[test]
fn an_spsc_ring_has_one_producer_and_one_consumer_at_a_time() {
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    let first = (ring.producer().unwrap(), ring.consumer().unwrap());
    assert!(matches!(ring.producer(), Err(Error::NoSeat { side: "producer", .. })));
    assert!(matches!(ring.consumer(), Err(Error::NoSeat { side: "consumer", .. })));
    drop(first);
    assert!(ring.producer().is_ok() && ring.consumer().is_ok());
}

#[test]
fn a_held_slot_pins_only_itself_and_a_forgotten_one_returns_with_its_end() {
    let ring = Ring::<u64, Mpmc>::new(4).unwrap();
    let [mut producer, mut careless_producer] = [(); 2].map(|()| ring.producer().unwrap());
    let [mut consumer, mut careless_consumer] = [(); 2].map(|()| ring.consumer().unwrap());
    mem::forget(careless_producer.try_reserve().unwrap());
    producer.try_send(&9).unwrap();
    mem::forget(careless_consumer.try_recv().unwrap());
    for _ in 0..5 {
        assert_eq!((fill(&mut producer), drain(&mut consumer)), (2, vec![0, 1]));
    }
    drop((careless_producer, careless_consumer));
    assert_eq!(fill(&mut producer), 4);
}

#[test]
fn a_panic_in_a_batch_costs_no_slot() {
    let (mut producer, mut consumer) = ends::<Mpmc>(8);
    fill(&mut producer);
    let read = AssertUnwindSafe(|| consumer.try_recv_batch(8, |_| panic!("on purpose")));
    assert!(catch_unwind(read).is_err());
    assert_eq!(fill(&mut producer), 8);
}

#[test]
fn the_wrong_ring_is_refused_by_name() {
    fn fault<R>(opened: Result<R, Error>) -> &'static str {
        match opened {
            Err(Error::Mismatch { what, .. }) => what,
            _ => panic!("not refused as a mismatch"),
        }
    }
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    assert_eq!(fault(Ring::<u64, Mpmc>::from_fd(copy_of(&ring))), "kind");
    assert_eq!(fault(Ring::<[u64], Spsc>::from_fd(copy_of(&ring))), "payload");
    assert_eq!(fault(Ring::<u32, Spsc>::from_fd(copy_of(&ring))), "item size");
    let tiny = Segment::create("test", 8).unwrap();
    assert_eq!(fault(Ring::<u64, Spsc>::from_fd(copy_of(tiny))), "length");

    for (word, what) in [(5, "length"), (1, "version"), (0, "magic number")] {
        File::from(copy_of(&ring)).write_all_at(&9999u64.to_ne_bytes(), word * 8).unwrap();
        assert_eq!(fault(Ring::<u64, Spsc>::from_fd(copy_of(&ring))), what);
    }
}

#[test]
fn a_name_has_one_owner_and_waits_are_bounded() {
    fn kind<R>(outcome: Result<R, Error>) -> ErrorKind {
        match outcome {
            Err(Error::Name { source, .. }) => source.kind(),
            _ => panic!("not refused for its name"),
        }
    }
    let name = format!("bounded-{}", std::process::id());
    let join = || Ring::<u64, Spsc>::join(&name, Some(MOMENT));
    let ring = Ring::<u64, Spsc>::new(4).unwrap();
    assert_eq!(kind(join()), ErrorKind::TimedOut);
    let offer = ring.offer(&name).unwrap();
    assert_eq!(kind(ring.offer(&name)), ErrorKind::AddrInUse);
    assert_eq!(kind(ring.offer(&"x".repeat(81))), ErrorKind::InvalidInput);
    assert_eq!(kind(join()), ErrorKind::TimedOut);
    assert_eq!(kind(offer.admit(Some(MOMENT))), ErrorKind::TimedOut, "that joiner gave up");
}

#[test]
fn a_name_that_is_open_can_be_joined_but_not_opened_differently() {
    let name = format!("open-{}", std::process::id());
    let open = |capacity| Ring::<u64, Spsc>::open(&name, Options::new(capacity), PATIENCE);
    let maker = open(4).unwrap();
    assert!(matches!(open(5), Err(Error::Mismatch { what: "options", .. })));
    let joiner = Ring::<u64, Spsc>::join(&name, PATIENCE).unwrap();
    drop(maker);
    joiner.producer().unwrap().try_send(&7).unwrap();
    assert_eq!(drain(&mut open(4).unwrap().consumer().unwrap()), [7]);
    drop(joiner);
    assert_eq!(open(5).unwrap().capacity(), 5);
}
