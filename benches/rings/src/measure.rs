//! The timed loops: two threads, each pinned to its own CPU, polling. Every word is checked.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use shm_ring::{Mpmc, Ring};

use crate::queues::{Queue, Receiver, Sender};

const BATCH: usize = 16;

/// A ping-pong over two queues.
pub fn latency<Q: Queue<WORDS>, const WORDS: usize>(messages: u64) -> Duration {
    let ((ping, pinged), (pong, ponged)) = (Q::open(), Q::open());
    let trips = messages.div_ceil(2);
    let elapsed = on_two_cpus(
        || (ping(), ponged()),
        move |(ping, ponged)| {
            for i in 0..trips {
                while !ping.send([i; WORDS]) {}
                while !ponged.recv(|ball| check(ball, i)) {}
            }
        },
        || (pong(), pinged()),
        move |(pong, pinged)| {
            for _ in 0..trips {
                let mut ball = [0; WORDS];
                while !pinged.recv(|item| ball = *item) {}
                while !pong.send(ball) {}
            }
        },
    );
    elapsed.mul_f64(messages as f64 / (2 * trips) as f64)
}

/// A ping-pong in which each message comes after an uneven silence, which is not counted. The
/// processor cannot guess when to fetch the item, so each cache line on its way shows.
pub fn lone<Q: Queue<1>>(messages: u64) -> Duration {
    let ((ping, pinged), (pong, ponged)) = (Q::open(), Q::open());
    let (trips, epoch, total) = (messages.div_ceil(2), Instant::now(), &AtomicU64::new(0));
    on_two_cpus(
        || (ping(), ponged()),
        move |(ping, ponged)| {
            let trip = |i| (send_time(ping, epoch, i), time_taken(ponged, epoch)).1;
            total.fetch_add((0..trips).map(trip).sum(), Relaxed);
        },
        || (pong(), pinged()),
        move |(pong, pinged)| {
            let trip = |i| (time_taken(pinged, epoch), send_time(pong, epoch, trips + i)).0;
            total.fetch_add((0..trips).map(trip).sum(), Relaxed);
        },
    );
    Duration::from_nanos(total.load(Relaxed)).mul_f64(messages as f64 / (2 * trips) as f64)
}

/// Waits from one to two microseconds, as `seed` decides, and sends the time.
fn send_time(sender: &mut impl Sender<1>, epoch: Instant, seed: u64) {
    let now = || epoch.elapsed().as_nanos() as u64;
    let due = now() + 1000 + (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54);
    while now() < due {}
    assert!(sender.send([now()]));
}

/// The nanoseconds that the next message took.
fn time_taken(receiver: &mut impl Receiver<1>, epoch: Instant) -> u64 {
    let mut sent = 0;
    while !receiver.recv(|item| sent = item[0]) {}
    epoch.elapsed().as_nanos() as u64 - sent
}

/// A one-way stream, an item at a time.
pub fn singles<Q: Queue<WORDS>, const WORDS: usize>(messages: u64) -> Duration {
    let (sender, receiver) = Q::open();
    on_two_cpus(
        receiver,
        move |receiver| {
            for i in 0..messages {
                while !receiver.recv(|item| check(item, i)) {}
            }
        },
        sender,
        move |sender| {
            for i in 0..messages {
                while !sender.send([i; WORDS]) {}
            }
        },
    )
}

/// A one-way stream, in batches.
pub fn batches<Q: Queue<WORDS>, const WORDS: usize>(messages: u64) -> Duration {
    let (sender, receiver) = Q::open();
    on_two_cpus(
        receiver,
        move |receiver| {
            let mut next = 0;
            while next < messages {
                receiver.recv_batch(BATCH, |item| {
                    check(item, next);
                    next += 1;
                });
            }
        },
        sender,
        move |sender| {
            for first in (0..messages).step_by(BATCH) {
                let batch: [_; BATCH] = std::array::from_fn(|i| [first + i as u64; WORDS]);
                let mut unsent = &batch[..BATCH.min((messages - first) as usize)];
                while !unsent.is_empty() {
                    unsent = &unsent[sender.send_batch(unsent)..];
                }
            }
        },
    )
}

/// One thread on a full MPMC ring: takes a message, fails to send while it holds it, and then sends.
pub fn nearly_full<const SLOTS: usize>(messages: u64) -> Duration {
    let ring = Ring::<u64, Mpmc>::new(SLOTS).unwrap();
    let (mut producer, mut consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
    (0..SLOTS as u64).for_each(|i| producer.try_send(&i).unwrap());
    let start = Instant::now();
    for i in 0..messages {
        let (held, next) = (consumer.try_recv().unwrap(), i + SLOTS as u64);
        assert!(*held == i && producer.try_send(&next).is_err());
        drop(held);
        producer.try_send(&next).unwrap();
    }
    start.elapsed()
}

#[inline]
fn check(item: &[u64], expected: u64) {
    assert!(item.iter().fold(0, |wrong, word| wrong | (word ^ expected)) == 0, "a wrong item");
}

/// The time that `timed` takes beside `partner`. Their ends are made and dropped untimed.
fn on_two_cpus<A, B>(
    timed_ends: impl FnOnce() -> A + Send,
    timed: impl FnOnce(&mut A) + Send,
    partner_ends: impl FnOnce() -> B + Send,
    partner: impl FnOnce(&mut B) + Send,
) -> Duration {
    let barrier = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| on_cpu(1, &barrier, partner_ends, partner));
        scope.spawn(|| on_cpu(0, &barrier, timed_ends, timed)).join().unwrap()
    })
}

fn on_cpu<E>(
    nth: usize,
    barrier: &Barrier,
    make: impl FnOnce() -> E,
    work: impl FnOnce(&mut E),
) -> Duration {
    pin(nth);
    let mut ends = make();
    barrier.wait();
    let start = Instant::now();
    work(&mut ends);
    let elapsed = start.elapsed();
    barrier.wait();
    elapsed
}

fn pin(nth: usize) {
    let allowed = sched_getaffinity(None).unwrap();
    let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(nth);
    let mut only = CpuSet::new();
    only.set(cpu.expect("the benchmark needs two CPUs"));
    sched_setaffinity(None, &only).unwrap();
}
