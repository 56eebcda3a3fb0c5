//! One producer and its consumers, stopped, killed and restarted at random, on each ring that has
//! one producer. Every consumer accounts for every message, across all its lives.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use shm_ring::{Broadcast, Consumer, Kind, Mapping, Options, Producer, Ring, Segment, Spsc};

use crate::chaos::random;
use crate::child::{self, Child, wait_until};

const FAULTS: u64 = 200;
const CAPACITY: usize = 16;
/// A child's role is `life * PLACES + place`. Place 0 is the producer's. Odd lives use batches.
const PLACES: u64 = 4;

/// A serial number and its checksums. It is short enough to be copied beside the tail.
type Item = [u64; 5];

fn item(serial: u64) -> Item {
    let mut next = random(serial);
    [serial, next(), next(), next(), next()]
}

/// What happened, kept outside the ring.
struct Ledger(Mapping);

impl Ledger {
    fn word(&self, index: u64) -> &AtomicU64 {
        assert!(index * 8 < self.0.len() as u64);
        // SAFETY: an aligned word of the mapping, only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast::<u64>().add(index as usize)) }
    }

    /// One more than the role of the last child to have joined.
    fn started(&self) -> &AtomicU64 {
        self.word(0)
    }

    /// One more than the last serial number that a consumer's place has seen.
    fn next(&self, place: u64) -> &AtomicU64 {
        self.word(place)
    }

    fn redelivered(&self) -> &AtomicU64 {
        self.word(PLACES)
    }

    fn missed(&self) -> &AtomicU64 {
        self.word(PLACES + 1)
    }
}

fn batch_of(role: u64) -> usize {
    if role / PLACES % 2 == 1 { 3 } else { 1 }
}

fn produce<K: Kind>(role: u64, mut producer: Producer<Item, K>, mut serial: u64) -> ! {
    producer.set_outlasts_peers(true);
    loop {
        let mut room = producer.reserve_many(batch_of(role), None).unwrap();
        for place in room.iter_mut() {
            *place = item(serial);
            serial += 1;
        }
        room.commit();
    }
}

fn consume<K: Kind>(role: u64, mut consumer: Consumer<Item, K>, ledger: &Ledger, lossy: bool) -> ! {
    consumer.set_outlasts_peers(true);
    let (next, mut consumed) = (ledger.next(role % PLACES), None);
    loop {
        let batch = consumer.recv_many(batch_of(role), None).unwrap();
        let (first, missed) = (batch[0][0], batch.missed());
        match consumed {
            Some(consumed) => {
                assert!(first == consumed + missed && (lossy || missed == 0), "a gap")
            }
            None => assert!(first - missed <= next.load(SeqCst), "lost in a restart"),
        }
        if first.is_multiple_of(8) {
            // So that many faults find a message being read.
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
        for (i, (found, serial)) in batch.iter().zip(first..).enumerate() {
            let is_repeat = next.fetch_max(serial + 1, SeqCst) > serial;
            assert!(!is_repeat || i < batch.redelivered(), "it came again unmarked");
            assert_eq!(*found, item(serial), "torn");
        }
        ledger.redelivered().fetch_add(batch.redelivered() as u64, SeqCst);
        ledger.missed().fetch_add(missed, SeqCst);
        consumed = Some(first + batch.len() as u64);
    }
}

/// What differs between the kinds.
struct Setting<K: Kind> {
    consumers: u64,
    lossy: bool,
    consumer: fn(&Ring<Item, K>, usize) -> Consumer<Item, K>,
    sent: fn(&Producer<Item, K>) -> u64,
}

/// Returns the number of messages missed.
fn survive<K: Kind>(Setting { consumers, lossy, consumer, sent }: Setting<K>) -> u64 {
    if let Some(role) = child::role() {
        let ring = Ring::<Item, K>::from_fd(child::inherit()).unwrap();
        let ledger = Ledger(Segment::from_fd(child::inherit()).unwrap().map(0, 4096).unwrap());
        if role % PLACES == 0 {
            let producer = ring.producer().unwrap();
            let serial = sent(&producer);
            ledger.started().store(role + 1, SeqCst);
            produce(role, producer, serial);
        }
        let consumer = consumer(&ring, (role % PLACES - 1) as usize);
        ledger.started().store(role + 1, SeqCst);
        consume(role, consumer, &ledger, lossy);
    }
    let ring = Ring::<Item, K>::with_options(Options::new(CAPACITY).lossy(lossy)).unwrap();
    let segment = Segment::create("ledger", 4096).unwrap();
    let ledger = Ledger(segment.map(0, 4096).unwrap());
    let start = |role| {
        let child = Child::start(role, &[ring.as_fd(), segment.as_fd()]);
        wait_until("a child has joined", || ledger.started().load(SeqCst) == role + 1);
        child
    };
    let expect_progress_except = |absent| {
        for next in (1..=consumers).filter(|&place| place != absent).map(|place| ledger.next(place))
        {
            let goal = next.load(SeqCst) + 100;
            wait_until("a consumer has moved on", || next.load(SeqCst) >= goal);
        }
    };

    let mut children: Vec<_> = (0..=consumers).map(start).collect();
    let mut random = random(3);
    for life in 1..=FAULTS {
        let place = random() % (consumers + 1);
        let victim = &mut children[place as usize];
        if random().is_multiple_of(2) {
            victim.stop();
            if lossy && place != 0 {
                expect_progress_except(place);
            }
            victim.resume();
        } else {
            victim.kill();
            // Half the time the successor comes before anyone has noticed.
            if place != 0 && random().is_multiple_of(2) {
                expect_progress_except(place);
            }
            *victim = start(life * PLACES + place);
        }
        expect_progress_except(0);
    }
    children.iter_mut().for_each(Child::kill);
    let [redelivered, missed] = [ledger.redelivered(), ledger.missed()].map(|sum| sum.load(SeqCst));
    println!("{} sent, {redelivered} redelivered, {missed} missed", ledger.next(1).load(SeqCst));
    missed
}

fn broadcast(lossy: bool) -> Setting<Broadcast> {
    let sent = Producer::<Item, Broadcast>::sent;
    Setting {
        consumers: 3,
        lossy,
        consumer: |ring, number| ring.numbered_consumer(number).unwrap(),
        sent,
    }
}

#[test]
fn an_spsc_ring_loses_nothing_through_kills_and_stops() {
    let sent = Producer::<Item, Spsc>::sent;
    assert_eq!(
        survive(Setting {
            consumers: 1,
            lossy: false,
            consumer: |ring, _| ring.consumer().unwrap(),
            sent
        }),
        0
    );
}

#[test]
fn a_broadcast_is_held_back_only_by_the_living_through_kills_and_stops() {
    assert!(survive(broadcast(false)) > 0, "the dead were never passed");
}

#[test]
fn a_lossy_broadcast_is_held_back_by_nobody_through_kills_and_stops() {
    assert!(survive(broadcast(true)) > 0, "nobody was ever lapped");
}
