//! Four producers and four consumers on one MPMC ring, stopped and killed at random.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use shm_ring::{Mapping, Message, Mpmc, Options, Ring, Segment};

use crate::child::{self, Child, wait_until};

const FAULTS: usize = 1000;
const CAPACITY: usize = 32;
const MAX_WORDS: usize = 40;
const BATCH: usize = 3;
/// A child's role is `life * 8 + place`. Places below 4 are producers', and odd ones use batches.
const PLACES: u64 = 8;
const ROLES: u64 = (FAULTS as u64 + 1) * PLACES;

type Queue = Ring<[u64], Mpmc>;

/// What happened, kept outside the ring. Sparse: each role has a row of counters and bits.
struct Ledger(Mapping);

impl Ledger {
    const ROW_WORDS: u64 = 1 << 21;
    const BYTES: u64 = ROLES * Self::ROW_WORDS * 8;

    fn open(segment: &Segment) -> Self {
        Self(segment.map(0, Self::BYTES as usize).unwrap())
    }

    fn word(&self, role: u64, index: u64) -> &AtomicU64 {
        assert!(role < ROLES && index < Self::ROW_WORDS);
        let words = self.0.as_ptr().cast::<u64>();
        // SAFETY: an aligned word of the mapping, only ever used atomically.
        unsafe { AtomicU64::from_ptr(words.add((role * Self::ROW_WORDS + index) as usize)) }
    }

    fn received(&self) -> &AtomicU64 {
        self.word(0, 0)
    }

    fn started(&self, role: u64) -> &AtomicU64 {
        self.word(role, 1)
    }

    fn sent(&self, role: u64) -> &AtomicU64 {
        self.word(role, 2)
    }

    fn seen(&self, role: u64, serial: u64) -> (&AtomicU64, u64) {
        (self.word(role, 3 + serial / 64), 1 << (serial % 64))
    }

    /// Checks that a message is whole, new, and later than the last from its producer.
    fn record(&self, words: &[u64], next_serials: &mut [u64]) {
        let (role, serial) = (words[0], words[1]);
        assert_eq!(words, message(role, serial), "torn");
        assert!(serial >= next_serials[role as usize], "out of order");
        next_serials[role as usize] = serial + 1;
        let (word, bit) = self.seen(role, serial);
        assert_eq!(word.fetch_or(bit, SeqCst) & bit, 0, "taken twice");
        self.received().fetch_add(1, SeqCst);
    }

    /// The same, except that a redelivered message need only be whole.
    fn record_marked(&self, words: &Message<'_, [u64], Mpmc>, next_serials: &mut [u64]) {
        if !words.is_redelivered() {
            return self.record(words, next_serials);
        }
        assert_eq!(**words, message(words[0], words[1]), "torn");
        let (word, bit) = self.seen(words[0], words[1]);
        word.fetch_or(bit, SeqCst);
    }

    fn lost(&self) -> usize {
        let sent = (0..ROLES).filter(|&role| role % PLACES < 4);
        sent.flat_map(|role| (0..self.sent(role).load(SeqCst)).map(move |s| self.seen(role, s)))
            .filter(|(word, bit)| word.load(SeqCst) & bit == 0)
            .count()
    }
}

/// SplitMix64.
pub fn random(mut state: u64) -> impl FnMut() -> u64 {
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
}

/// The length, and every word after the first two, are checksums of those two.
fn message(role: u64, serial: u64) -> Vec<u64> {
    let mut next = random(role << 40 | serial);
    let more = 1 + next() as usize % (MAX_WORDS - 2);
    [role, serial].into_iter().chain((0..more).map(|_| next())).collect()
}

fn batch_of(role: u64) -> usize {
    if role % 2 == 1 { BATCH } else { 1 }
}

fn produce(role: u64, ring: &Queue, ledger: &Ledger) -> ! {
    let (mut producer, mut serial) = (ring.producer().unwrap(), 0);
    ledger.started(role).store(1, SeqCst);
    loop {
        if batch_of(role) == 1 {
            let words = message(role, serial);
            let mut room = producer.reserve_slice(words.len(), None).unwrap();
            // Word by word, so that faults often find it half written.
            room.iter_mut().zip(words).for_each(|(place, word)| *place = word);
            room.commit();
            serial += 1;
        } else {
            let batch: Vec<_> = (serial..).take(BATCH).map(|s| message(role, s)).collect();
            serial += producer.send_batch(&batch, None).unwrap() as u64;
        }
        ledger.sent(role).store(serial, SeqCst);
    }
}

fn consume(role: u64, ring: &Queue, ledger: &Ledger, redeliver: bool) -> ! {
    let (mut consumer, mut next_serials) = (ring.consumer().unwrap(), vec![0; ROLES as usize]);
    ledger.started(role).store(1, SeqCst);
    loop {
        if redeliver {
            ledger.record_marked(&consumer.recv(None).unwrap(), &mut next_serials);
        } else {
            let record = |words: &[u64]| ledger.record(words, &mut next_serials);
            consumer.recv_batch(batch_of(role), None, record).unwrap();
        }
    }
}

#[test]
fn survivors_keep_moving_through_a_thousand_kills_and_stops() {
    survive(false);
}

#[test]
fn with_redelivery_a_thousand_kills_and_stops_lose_nothing() {
    survive(true);
}

fn survive(redeliver: bool) {
    if let Some(role) = child::role() {
        let ring = Queue::from_fd(child::inherit()).unwrap();
        let ledger = Ledger::open(&Segment::from_fd(child::inherit()).unwrap());
        if role % PLACES < 4 {
            produce(role, &ring, &ledger)
        } else {
            consume(role, &ring, &ledger, redeliver)
        }
    }
    let options = Options::new(CAPACITY).max_len(MAX_WORDS).redeliver(redeliver);
    let ring = Queue::with_options(options).unwrap();
    let segment = Segment::create("ledger", Ledger::BYTES).unwrap();
    let ledger = Ledger::open(&segment);
    let start = |role| {
        let child = Child::start(role, &[ring.as_fd(), segment.as_fd()]);
        wait_until("a child has joined", || ledger.started(role).load(SeqCst) == 1);
        child
    };
    let expect_progress = || {
        let goal = ledger.received().load(SeqCst) + 3 * CAPACITY as u64;
        wait_until("three laps have passed", || ledger.received().load(SeqCst) >= goal);
    };
    let taken_by = |place| if place < 4 || redeliver { 0 } else { batch_of(place) };

    let mut children: Vec<_> = (0..PLACES).map(start).collect();
    let (mut next, mut may_lose) = (random(1), (0..PLACES).map(taken_by).sum());
    for life in 1..=FAULTS as u64 {
        let place = next() % PLACES;
        let victim = &mut children[place as usize];
        if next().is_multiple_of(2) {
            victim.stop();
            expect_progress();
            victim.resume();
        } else {
            victim.kill();
            may_lose += taken_by(place);
            expect_progress();
            *victim = start(life * PLACES + place);
        }
    }

    // Nobody inherits these seats, so their slots can come back only through a patrol.
    let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
    children.iter_mut().for_each(Child::kill);
    let mut next_serials = vec![0; ROLES as usize];
    while let Ok(message) = consumer.try_recv() {
        ledger.record_marked(&message, &mut next_serials);
    }
    let lost = ledger.lost();
    println!("{} messages received, {lost} lost", ledger.received().load(SeqCst));
    assert!(lost <= may_lose, "{lost} lost, but the killed consumers held at most {may_lose}");
    assert_eq!(std::iter::from_fn(|| producer.try_send(&[]).ok()).count(), CAPACITY);
}
