//! The cases that the criterion benchmark and the table of ratios both run.
#![deny(unsafe_code)]

mod frames;
#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod measure;
mod queues;

use std::time::Duration;

use frames::Frames;
use measure::{batches, latency, lone, nearly_full, singles};
use queues::{Crossbeam, Rtrb, ShmRing};
use shm_ring::{Mpmc, Spsc};

/// Times a number of one-way messages through one queue.
pub type Run = fn(u64) -> Duration;

/// One measurement, and each queue that it is taken of.
pub struct Case {
    pub name: String,
    /// The messages in one round of the table.
    pub messages: u64,
    pub runs: Vec<(&'static str, Run)>,
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut cases = vec![ping_pong::<1>(), ping_pong::<3>(), ping_pong::<32>(), ping_pong::<512>()];
    #[cfg(feature = "iceoryx2")]
    cases[0].runs.push(("iceoryx2", latency::<iceoryx::Iceoryx2, 1>));
    cases.push(Case {
        name: "lone_8".into(),
        messages: 5000,
        runs: vec![
            ("Spsc", lone::<ShmRing<Spsc>>),
            ("Mpmc", lone::<ShmRing<Mpmc>>),
            ("rtrb", lone::<Rtrb>),
            ("ArrayQueue", lone::<Crossbeam>),
        ],
    });
    let all = [streams::<1>(), streams::<3>(), streams::<8>(), streams::<32>(), streams::<512>()];
    cases.extend(all.into_iter().flatten());
    cases.extend(broadcasts::<1, 1024>("8"));
    cases.extend(broadcasts::<{ 1 << 17 }, 16>("1M"));
    cases.push(Case {
        name: "nearly_full".into(),
        messages: 200_000,
        runs: vec![("Mpmc_1024", nearly_full::<1024>), ("Mpmc_65536", nearly_full::<65536>)],
    });
    cases
}

/// Fewer of the longer messages, so that each round takes about as long.
fn scaled(messages: u64, words: usize) -> u64 {
    messages / (words as u64 / 32).clamp(1, 10)
}

/// The latency for items of `WORDS` 8-byte words.
fn ping_pong<const WORDS: usize>() -> Case {
    Case {
        name: format!("latency_{}", WORDS * 8),
        messages: scaled(20_000, WORDS),
        runs: vec![
            ("Spsc", latency::<ShmRing<Spsc>, WORDS>),
            ("Mpmc", latency::<ShmRing<Mpmc>, WORDS>),
            ("rtrb", latency::<Rtrb, WORDS>),
            ("ArrayQueue", latency::<Crossbeam, WORDS>),
        ],
    }
}

/// The rates for items of `WORDS` 8-byte words.
fn streams<const WORDS: usize>() -> [Case; 2] {
    let singly = Case {
        name: format!("stream_{}", WORDS * 8),
        messages: scaled(200_000, WORDS),
        runs: vec![
            ("Spsc", singles::<ShmRing<Spsc>, WORDS>),
            ("Mpmc", singles::<ShmRing<Mpmc>, WORDS>),
            ("rtrb", singles::<Rtrb, WORDS>),
            ("ArrayQueue", singles::<Crossbeam, WORDS>),
        ],
    };
    let batched = Case {
        name: format!("{}_by_16", singly.name),
        messages: singly.messages,
        runs: vec![
            ("Spsc", batches::<ShmRing<Spsc>, WORDS>),
            ("Mpmc", batches::<ShmRing<Mpmc>, WORDS>),
            ("rtrb", batches::<Rtrb, WORDS>),
            ("ArrayQueue", batches::<Crossbeam, WORDS>),
        ],
    };
    [singly, batched]
}

/// Publish-subscribe of frames of `WORDS` words, with room for `DEPTH` of them.
fn broadcasts<const WORDS: usize, const DEPTH: usize>(size: &str) -> [Case; 2] {
    let ping_pong = Case {
        name: format!("pubsub_latency_{size}"),
        messages: 10_000,
        runs: vec![
            ("Broadcast", latency::<Frames<WORDS, DEPTH, false>, 1>),
            ("lossy", latency::<Frames<WORDS, DEPTH, true>, 1>),
            #[cfg(feature = "iceoryx2")]
            ("iceoryx2", latency::<iceoryx::Frames<WORDS, DEPTH>, 1>),
        ],
    };
    let stream = Case {
        name: format!("pubsub_stream_{size}"),
        messages: 20_000,
        runs: vec![
            ("Broadcast", singles::<Frames<WORDS, DEPTH, false>, 1>),
            #[cfg(feature = "iceoryx2")]
            ("iceoryx2", singles::<iceoryx::Frames<WORDS, DEPTH>, 1>),
        ],
    };
    [ping_pong, stream]
}

/// The present distance between the two CPUs, as rtrb's one-way latency.
pub fn probe() -> Duration {
    latency::<Rtrb, 1>(4000) / 4000
}
