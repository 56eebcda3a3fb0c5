//! The cases that the criterion benchmark and the table of ratios both run.
#![forbid(unsafe_code)]

#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod measure;
mod queues;

use std::time::Duration;

use measure::{batches, latency, singles};
use queues::{Crossbeam, Rtrb, ShmRing};
use shm_ring::{Mpmc, Spsc};

/// Times a number of one-way messages through one queue.
pub type Run = fn(u64) -> Duration;

/// One measurement, and each queue that it is taken of.
pub struct Case {
    pub name: &'static str,
    pub runs: Vec<(&'static str, Run)>,
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case {
        name: "latency_8",
        runs: vec![
            ("Spsc", latency::<ShmRing<Spsc>>),
            ("Mpmc", latency::<ShmRing<Mpmc>>),
            ("rtrb", latency::<Rtrb>),
            ("ArrayQueue", latency::<Crossbeam>),
            #[cfg(feature = "iceoryx2")]
            ("iceoryx2", latency::<iceoryx::Iceoryx2>),
        ],
    }];
    cases.extend(streams::<1>("stream_8", "stream_8_by_16"));
    cases.extend(streams::<8>("stream_64", "stream_64_by_16"));
    cases
}

/// The cases for items of `WORDS` 8-byte words.
fn streams<const WORDS: usize>(singly: &'static str, batched: &'static str) -> [Case; 2] {
    let singly = Case {
        name: singly,
        runs: vec![
            ("Spsc", singles::<ShmRing<Spsc>, WORDS>),
            ("Mpmc", singles::<ShmRing<Mpmc>, WORDS>),
            ("rtrb", singles::<Rtrb, WORDS>),
            ("ArrayQueue", singles::<Crossbeam, WORDS>),
        ],
    };
    let batched = Case {
        name: batched,
        runs: vec![
            ("Spsc", batches::<ShmRing<Spsc>, WORDS>),
            ("Mpmc", batches::<ShmRing<Mpmc>, WORDS>),
            ("rtrb", batches::<Rtrb, WORDS>),
            ("ArrayQueue", batches::<Crossbeam, WORDS>),
        ],
    };
    [singly, batched]
}

/// The present distance between the two CPUs, as rtrb's one-way latency.
pub fn probe() -> Duration {
    latency::<Rtrb>(4000) / 4000
}
