//! Ends that are taken again, and messages that are delivered again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{iter, mem};

use shm_ring::{Broadcast, Consumer, Kind, Mpmc, Options, RecvError, Ring, Spsc};

use crate::{MOMENT, drain};

for_each_kind! {
    [spsc: Spsc, mpmc: Mpmc, broadcast: Broadcast]
    successors_go_on_where_each_end_left_off,
    only_what_was_being_read_is_marked,
    a_panic_consumes_a_message_only_if_the_consumer_goes_on,
    an_end_that_outlasts_its_peers_waits_for_the_next,
}

/// A kind whose consumer can be succeeded.
trait Resume: Kind + Sized {
    fn resume(ring: &Ring<u64, Self>) -> Consumer<u64, Self> {
        ring.consumer().unwrap()
    }
}

impl Resume for Spsc {}
impl Resume for Mpmc {}
impl Resume for Broadcast {
    fn resume(ring: &Ring<u64, Self>) -> Consumer<u64, Self> {
        ring.numbered_consumer(0).unwrap()
    }
}

fn ring_with<K: Kind>(items: &[u64]) -> Ring<u64, K> {
    let ring = Ring::with_options(Options::new(64).redeliver(true)).unwrap();
    assert_eq!(ring.producer().unwrap().try_send_batch(items), Ok(items.len()));
    ring
}

/// Sorted, because an MPMC ring redelivers at the back.
fn marked<K: Kind>(mut consumer: Consumer<u64, K>) -> Vec<(u64, bool)> {
    let next = || consumer.try_recv().ok().map(|item| (*item, item.is_redelivered()));
    let mut all: Vec<_> = iter::from_fn(next).collect();
    all.sort_unstable();
    all
}

fn successors_go_on_where_each_end_left_off<K: Resume>() {
    let ring = ring_with::<K>(&[0]);
    for i in 0..200 {
        let mut consumer = K::resume(&ring);
        ring.producer().unwrap().try_send(&(i + 1)).unwrap();
        let message = consumer.try_recv().unwrap();
        assert_eq!((*message, message.is_redelivered()), (i, false));
    }
}

fn only_what_was_being_read_is_marked<K: Resume>() {
    let ring = ring_with::<K>(&[0, 1, 2, 3]);
    let mut consumer = K::resume(&ring);
    consumer.try_recv().unwrap();
    mem::forget(consumer.try_recv_many(2).unwrap());
    drop(consumer);
    assert_eq!(marked(K::resume(&ring)), [(1, true), (2, true), (3, false)]);
}

fn a_panic_consumes_a_message_only_if_the_consumer_goes_on<K: Resume>() {
    let ring = ring_with::<K>(&[0, 1, 2, 3]);
    let mut consumer = K::resume(&ring);
    let read = AssertUnwindSafe(|| consumer.try_recv_batch(4, |&item| assert_ne!(item, 1)));
    assert!(catch_unwind(read).is_err());
    let die = AssertUnwindSafe(move || {
        let message = consumer.try_recv().unwrap();
        panic!("on purpose, at {}", *message)
    });
    assert!(catch_unwind(die).is_err());
    let rest = marked(K::resume(&ring));
    assert_eq!((rest.len(), rest[0], rest[1].0), (2, (2, true), 3));
}

fn an_end_that_outlasts_its_peers_waits_for_the_next<K: Resume>() {
    let ring = ring_with::<K>(&[]);
    let mut consumer = K::resume(&ring);
    assert_eq!(consumer.try_recv().err(), Some(RecvError::Gone));
    consumer.set_outlasts_peers(true);
    assert_eq!(consumer.recv(Some(MOMENT)).err(), Some(RecvError::Empty));
    drop(consumer);
    let mut producer = ring.producer().unwrap();
    producer.set_outlasts_peers(true);
    producer.try_send(&7).unwrap();
    assert_eq!(drain(&mut K::resume(&ring)), [7]);
}
