//! The embeddable ring and doorbell, against a plain queue.

use std::collections::VecDeque;

use proptest::prelude::*;
use shm_ring::raw::{Doorbell, Reader, Writer, footprint};
use shm_ring::{Error, Mapping, Segment};

const CAPACITY: usize = 4096;
const LONGEST: usize = CAPACITY / 4 + 64;

fn mapping(len: usize) -> Mapping {
    Segment::create("test", len as u64).unwrap().map(0, len).unwrap()
}

fn ring_in(mapping: &Mapping) -> (Writer, Reader) {
    // SAFETY: each test has a fresh mapping, and makes one ring in it.
    unsafe { (Writer::new(mapping, 0, CAPACITY), Reader::new(mapping, 0, CAPACITY)) }
}

fn ring() -> (Writer, Reader) {
    ring_in(&mapping(footprint(CAPACITY)))
}

/// Fills a payload with the words that its cells would start with in the given lap.
fn forge_stamps(payload: &mut [u8], body: usize, lap: usize) {
    let offset = payload.as_ptr().addr() - body;
    for (i, word) in payload.chunks_exact_mut(8).enumerate() {
        let stamp = (lap * CAPACITY + offset + i * 8) as u64 | 1;
        word.copy_from_slice(&stamp.to_ne_bytes());
    }
}

#[derive(Clone, Debug)]
enum Step {
    Write { len: usize, commit: bool, laps_ahead: usize },
    Read,
    Drain,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![4 => 0..=56usize, 1 => 57..=LONGEST];
    let write = (len, prop::bool::weighted(0.8), 0..3usize)
        .prop_map(|(len, commit, laps_ahead)| Step::Write { len, commit, laps_ahead });
    prop_oneof![12 => write, 6 => Just(Step::Read), 1 => Just(Step::Drain)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_is_a_queue_even_when_payloads_imitate_stamps(
        steps in prop::collection::vec(step(), 0..600),
    ) {
        let mapping = mapping(footprint(CAPACITY));
        let body = mapping.as_ptr().addr() + footprint(CAPACITY) - CAPACITY;
        let (mut writer, mut reader) = ring_in(&mapping);
        let (mut queue, mut lap, mut last) = (VecDeque::new(), 0, 0);
        for step in steps {
            let reads = match step {
                Step::Read => 1,
                Step::Drain => queue.len(),
                Step::Write { len, commit, laps_ahead } => {
                    let room = writer.has_room(len, CAPACITY / 16);
                    prop_assert!(room || !queue.is_empty(), "a drained ring refused {len} bytes");
                    let reservation = writer.reserve(len, CAPACITY / 16);
                    prop_assert_eq!(reservation.is_some(), room);
                    if let Some(mut payload) = reservation {
                        lap += usize::from(payload.as_ptr().addr() < last);
                        last = payload.as_ptr().addr();
                        forge_stamps(&mut payload, body, lap + laps_ahead);
                        if commit {
                            queue.push_back(payload.to_vec());
                            payload.commit();
                        }
                    }
                    0
                }
            };
            for _ in 0..reads {
                let message = reader.peek().unwrap();
                prop_assert_eq!(message.as_deref().map(<[u8]>::to_vec), queue.pop_front());
                message.map(|message| message.release());
            }
            prop_assert_eq!(reader.is_empty(), queue.is_empty());
        }
    }
}

#[test]
fn room_kept_free_is_left_for_others() {
    let (mut writer, _reader) = ring();
    let mut fill =
        |keep_free| std::iter::from_fn(|| writer.reserve(8, keep_free).map(|r| r.commit())).count();
    assert_eq!((fill(256), fill(0)), (60, 4));
}

#[test]
fn absurd_sizes_find_no_room() {
    let (mut writer, _reader) = ring();
    for (len, keep_free) in [(usize::MAX, 0), (CAPACITY, 0), (8, usize::MAX), (99, usize::MAX)] {
        assert!(!writer.has_room(len, keep_free));
        assert!(writer.reserve(len, keep_free).is_none());
    }
}

#[test]
fn a_length_past_the_end_is_an_error() {
    let mapping = mapping(footprint(CAPACITY));
    let (_writer, mut reader) = ring_in(&mapping);
    let first = mapping.as_ptr().wrapping_add(footprint(CAPACITY) - CAPACITY).cast::<u64>();
    // SAFETY: the first word of the ring's first cell, which nobody else is using.
    unsafe { first.write(4089 << 32 | 1) };
    assert!(matches!(reader.peek(), Err(Error::Corrupt { len: 4089 })));
}

#[test]
fn each_side_hears_only_when_it_asked() {
    let (mut writer, mut reader) = ring();
    assert!(writer.reader_wants_bell());
    reader.set_wants_bell(false);
    assert!(!writer.reader_wants_bell());
    for (wanted, bells) in [(false, 0), (true, 8)] {
        writer.set_wants_bell(wanted);
        (0..64).for_each(|_| writer.reserve(0, 0).unwrap().commit());
        assert_eq!((0..64).filter(|_| reader.peek().unwrap().unwrap().release()).count(), bells);
    }
}

#[test]
fn a_doorbell_names_its_writers_and_has_one_waker_for_each_sleep() {
    for writers in [3, 300, 5000] {
        // SAFETY: a fresh mapping, used for nothing else.
        let bell = unsafe { Doorbell::new(&mapping(Doorbell::footprint(writers)), 0, writers) };
        let ringers = [0, writers / 2, writers - 1];
        assert!(bell.try_sleep());
        assert_eq!(ringers.map(|writer| bell.ring(writer)), [true, false, false]);
        bell.wake();
        assert!(!bell.try_sleep());
        let mut heard = Vec::new();
        bell.answer(|writer| heard.push(writer));
        bell.answer(|writer| heard.push(writer));
        heard.sort_unstable();
        assert_eq!(heard, ringers);
        assert!(!bell.ring(1));
    }
}
