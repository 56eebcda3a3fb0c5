//! One producer for many consumers.

use std::thread;

use shm_ring::{Broadcast, Consumer, Error, Options, Ring, SendError};

use crate::{drain, fill};

fn next(consumer: &mut Consumer<u64, Broadcast>) -> (u64, u64) {
    let message = consumer.try_recv().unwrap();
    (*message, message.missed())
}

#[test]
fn the_slowest_consumer_holds_the_producer_back_until_it_leaves() {
    let ring = Ring::<u64, Broadcast>::new(4).unwrap();
    let (mut producer, mut quick, slow) =
        (ring.producer().unwrap(), ring.consumer().unwrap(), ring.consumer().unwrap());
    let sent = fill(&mut producer);
    assert!(drain(&mut quick).into_iter().eq(0..sent as u64));
    assert_eq!((producer.try_send(&9), producer.consumers()), (Err(SendError::Full), 2));
    drop(slow);
    assert_eq!((fill(&mut producer), producer.consumers()), (sent, 1));
}

#[test]
fn a_newcomer_begins_with_the_next_message() {
    let ring = Ring::<u64, Broadcast>::new(4).unwrap();
    let mut producer = ring.producer().unwrap();
    for round in 0..3 {
        (0..100).for_each(|_| producer.try_send(&99).unwrap());
        let mut consumer = ring.consumer().unwrap();
        producer.try_send(&round).unwrap();
        assert_eq!(next(&mut consumer), (round, 0));
    }
}

#[test]
fn a_numbered_consumer_finds_the_last_capacity_messages_and_counts_the_rest() {
    let ring = Ring::<u64, Broadcast>::new(16).unwrap();
    let mut producer = ring.producer().unwrap();
    producer.try_send(&0).unwrap();
    assert_eq!(next(&mut ring.numbered_consumer(3).unwrap()), (0, 0));
    (1..100).for_each(|i| producer.try_send(&i).unwrap());
    let _others = [(); 7].map(|()| ring.consumer().unwrap());
    assert!(matches!(ring.consumer(), Err(Error::NoSeat { .. })), "seat 3 is kept");
    let mut consumer = ring.numbered_consumer(3).unwrap();
    assert_eq!(next(&mut consumer), (84, 83));
    assert!(drain(&mut consumer).into_iter().eq(85..100));
    for number in [3, 8, usize::MAX] {
        assert!(matches!(ring.numbered_consumer(number), Err(Error::NoSeat { .. })));
    }
}

#[test]
fn messages_that_are_being_read_stay_whole_while_a_lossy_producer_laps_them() {
    let options = Options::new(1).consumers(3).lossy(true);
    let ring = Ring::<[u64; 64], Broadcast>::with_options(options).unwrap();
    let mut consumers = [(); 3].map(|()| ring.consumer().unwrap());
    let mut accounted = [0; 3];
    for _ in 0..5 {
        let mut held = Vec::new();
        for (consumer, accounted) in consumers.iter_mut().zip(&mut accounted) {
            // A new producer each time, which has to find out which slots are spare.
            let mut producer = ring.producer().unwrap();
            (producer.sent()..).take(7).for_each(|i| producer.try_send(&[i; 64]).unwrap());
            let message = consumer.try_recv().unwrap();
            *accounted += message.missed() + 1;
            assert_eq!(*accounted, producer.sent());
            held.push((message, *accounted - 1));
        }
        let mut producer = ring.producer().unwrap();
        (producer.sent()..).take(7).for_each(|i| producer.try_send(&[i; 64]).unwrap());
        held.iter().for_each(|(message, serial)| assert_eq!(**message, [*serial; 64]));
    }
}

#[test]
fn a_numbered_consumer_does_not_go_on_from_a_casual_one_that_had_its_seat() {
    let ring = Ring::<u64, Broadcast>::with_options(Options::new(4).consumers(1)).unwrap();
    let mut casual = ring.consumer().unwrap();
    ring.producer().unwrap().try_send_batch(&[0, 1]).unwrap();
    assert_eq!(drain(&mut casual), [0, 1]);
    drop(casual);
    let mut numbered = ring.numbered_consumer(0).unwrap();
    let first = numbered.try_recv().unwrap();
    assert_eq!((*first, first.missed(), first.is_redelivered()), (0, 0, false));
}

#[test]
fn a_consumer_that_the_producer_has_counted_gets_the_next_message() {
    let ring = Ring::<u64, Broadcast>::new(4).unwrap();
    let mut producer = ring.producer().unwrap();
    for round in 0..500 {
        thread::scope(|scope| {
            let joiner = scope.spawn(|| ring.consumer().unwrap());
            while producer.consumers() == 0 {
                thread::yield_now();
            }
            producer.try_send(&round).unwrap();
            assert_eq!(next(&mut joiner.join().unwrap()), (round, 0));
        });
    }
}
