//! The timed loops: two threads, each pinned to its own CPU, polling. Every word is checked.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::queues::{Queue, Receiver, Sender};

const BATCH: usize = 16;

/// A ping-pong over two queues.
pub fn latency<Q: Queue<1>>(messages: u64) -> Duration {
    let ((ping, pinged), (pong, ponged)) = (Q::open(), Q::open());
    let trips = messages.div_ceil(2);
    let elapsed = on_two_cpus(
        || (ping(), ponged()),
        move |(ping, ponged)| {
            for i in 0..trips {
                while !ping.send([i]) {}
                while !ponged.recv(|ball| assert_eq!(ball[0], i)) {}
            }
        },
        || (pong(), pinged()),
        move |(pong, pinged)| {
            for _ in 0..trips {
                let mut ball = [0];
                while !pinged.recv(|item| ball = *item) {}
                while !pong.send(ball) {}
            }
        },
    );
    elapsed.mul_f64(messages as f64 / (2 * trips) as f64)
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
