//! Items side by side, batches in place, and alignment.

use bytemuck::{Pod, Zeroable};
use proptest::prelude::*;
use shm_ring::{Broadcast, Error, Kind, Mpmc, Options, Ring, Spsc};

use crate::{copy_of, drain, ends};

for_each_kind! {
    [spsc: Spsc, mpmc: Mpmc, broadcast: Broadcast]
    a_batch_is_one_slice_for_both_ends,
    a_partial_commit_sends_the_first_items_and_costs_no_slot,
    messages_have_the_alignment_of_their_type,
    messages_have_the_alignment_that_was_asked_for,
    any_mixture_of_calls_keeps_the_order,
    lone_slices_of_every_short_length_arrive_whole,
}

fn a_batch_is_one_slice_for_both_ends<K: Kind>() {
    let ring = Ring::<[u8; 3], K>::new(128).unwrap();
    let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
    let items: Vec<_> = (0..10).map(|i| [i; 3]).collect();
    let mut room = producer.try_reserve_many(10).unwrap();
    room.copy_from_slice(&items);
    let written = room.as_ptr();
    assert!(consumer.try_recv().is_err());
    room.commit();
    let batch = consumer.try_recv_many(99).unwrap();
    assert_eq!((&*batch, batch.as_ptr()), (&*items, written));
}

fn a_partial_commit_sends_the_first_items_and_costs_no_slot<K: Kind>() {
    let (mut producer, mut consumer) = ends::<K>(64);
    for round in 0..500 {
        let mut room = producer.try_reserve_many(4).unwrap();
        room.fill(round);
        let count = room.len().min(round as usize % 3);
        room.commit_first(count);
        assert_eq!(drain(&mut consumer), vec![round; count]);
    }
    assert_eq!(producer.try_send_batch(&[0; 64]), Ok(64));
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
struct Vector([u8; 32]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

fn messages_have_the_alignment_of_their_type<K: Kind>() {
    fn check<T: Pod, K: Kind>() {
        let (items, slices) =
            (Ring::<T, K>::new(2).unwrap(), Ring::<[T], K>::with_max_len(2, 3).unwrap());
        let (mut item_in, mut item_out) = (items.producer().unwrap(), items.consumer().unwrap());
        let (mut slice_in, mut slice_out) =
            (slices.producer().unwrap(), slices.consumer().unwrap());
        for _ in 0..9 {
            item_in.try_reserve().unwrap().commit();
            assert!(std::ptr::from_ref::<T>(&item_out.try_recv().unwrap()).is_aligned());
            slice_in.try_reserve_slice(1).unwrap().commit();
            assert!(slice_out.try_recv().unwrap().as_ptr().is_aligned());
        }
    }
    check::<Vector, K>();
    check::<Page, K>();
    let loose = Ring::<[u8; 4096], K>::new(2).unwrap();
    let refusal = Ring::<Page, K>::from_fd(copy_of(&loose));
    assert!(matches!(refusal, Err(Error::Mismatch { what: "alignment", .. })));
}

fn messages_have_the_alignment_that_was_asked_for<K: Kind>() {
    for align in [64, 128, 4096] {
        let ring = Ring::<[u8; 24], K>::with_options(Options::new(16).align(align)).unwrap();
        let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
        for count in [1, 3, 1, 16, 1] {
            let sent: Vec<_> = (0..count).map(|i| [i; 24]).collect();
            assert_eq!(producer.try_send_batch(&sent), Ok(sent.len()));
            for item in sent {
                let batch = consumer.try_recv_many(9).unwrap();
                assert_eq!((&*batch, batch.as_ptr().addr() % align), (&[item][..], 0));
            }
        }
    }
}

fn any_mixture_of_calls_keeps_the_order<K: Kind>() {
    let calls = prop::collection::vec((0..6, 1..40usize), 0..200);
    let config = ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(50)
    };
    proptest!(config, |(capacity in 1..50usize, calls in calls)| {
        let (mut producer, mut consumer) = ends::<K>(capacity);
        let (mut sent, mut received) = (0, Vec::new());
        for (call, most) in calls {
            let (had_room, waiting) = (sent - received.len() < capacity, sent - received.len());
            let items: Vec<u64> = (sent as u64..).take(most).collect();
            let moved = match call {
                0 => producer.try_send(&items[0]).map_or(0, |()| 1),
                1 => producer.try_send_batch(&items).unwrap_or(0),
                2 => producer.try_reserve_many(most).map_or(0, |mut room| {
                    let count = room.len();
                    room.copy_from_slice(&items[..count]);
                    room.commit();
                    count
                }),
                3 => consumer.try_recv().map(|item| received.push(*item)).map_or(0, |()| 1),
                4 => consumer.try_recv_batch(most, |&item| received.push(item)).unwrap_or(0),
                _ => consumer.try_recv_many(most).map_or(0, |batch| {
                    received.extend(&*batch);
                    batch.len()
                }),
            };
            let had_to_move = if call < 3 { had_room } else { waiting > 0 };
            prop_assert!(moved <= most && (moved > 0 || !had_to_move));
            sent += if call < 3 { moved } else { 0 };
        }
        received.extend(drain(&mut consumer));
        prop_assert!(received.into_iter().eq(0..sent as u64));
    });
}

fn lone_slices_of_every_short_length_arrive_whole<K: Kind>() {
    let ring = Ring::<[u8], K>::with_max_len(4, 100).unwrap();
    let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
    for len in (0..=100).chain((0..100).rev()) {
        let message: Vec<u8> = (len..2 * len).collect();
        producer.try_send(&message).unwrap();
        assert_eq!(*consumer.try_recv().unwrap(), message);
    }
}

#[test]
fn options_that_do_not_suit_are_refused() {
    let four = Options::new(4);
    let wrong = [
        four.max_len(1),
        four.align(0),
        four.align(24),
        four.align(1 << 20),
        four.lossy(true),
        four.consumers(2),
    ];
    for options in wrong {
        assert!(matches!(Ring::<u8, Spsc>::with_options(options), Err(Error::Options(_))));
    }
    assert!(matches!(Ring::<[u8], Spsc>::with_options(four), Err(Error::Options(_))));
    for consumers in [0, 2049] {
        let refusal = Ring::<u8, Broadcast>::with_options(four.consumers(consumers));
        assert!(matches!(refusal, Err(Error::Options(_))));
    }
}

#[test]
fn a_batch_of_pointers_as_long_as_their_items_sends_the_items() {
    let (mut producer, mut consumer) = crate::ends::<Spsc>(8);
    assert_eq!(producer.try_send_batch(&[&1, &2]), Ok(2));
    assert_eq!(producer.try_send_batch(&[Box::new(3), Box::new(4)]), Ok(2));
    assert_eq!(crate::drain(&mut consumer), [1, 2, 3, 4]);
}
