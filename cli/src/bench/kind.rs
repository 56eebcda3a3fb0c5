//! The table of what can be measured. Parsing, `--help` and the reports all read it.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;

use super::bare::Bare;
use super::pair::Pair;
use super::{irregular as i, patterns as p, transfers as t};

/// Takes a size and a number of repeats, and gives the seconds for what the row counts.
type Loop = fn(&mut Pair, usize, u64) -> Result<f64>;

type BareLoop = fn(&mut Bare, &mut Pair, usize, u64) -> Result<f64>;

/// The rows that differ only in their size.
pub struct Kind {
    pub name: &'static str,
    pub time: Loop,
    /// The same on libfabric alone.
    pub bare: Option<BareLoop>,
    /// The sizes that are timed unless others are asked for.
    pub usual: &'static [usize],
    pub allowed: RangeInclusive<usize>,
    /// What the figure is, with N for the size.
    pub meaning: &'static str,
    pub unit: Unit,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Time,
    Rate,
    Bandwidth,
}

impl Kind {
    /// A kind whose figure is a time.
    const fn new(
        name: &'static str,
        time: Loop,
        usual: &'static [usize],
        allowed: RangeInclusive<usize>,
        meaning: &'static str,
    ) -> Self {
        Self { name, time, bare: None, usual, allowed, meaning, unit: Unit::Time }
    }

    const fn given_as(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    const fn or_bare(self, bare: BareLoop) -> Self {
        Self { bare: Some(bare), ..self }
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        [TRANSFERS, PATTERNS, IRREGULAR].into_iter().flatten()
    }

    /// The least time that one round takes.
    pub fn round(&self) -> Duration {
        let is_transfer = TRANSFERS.iter().any(|kind| kind.name == self.name);
        Duration::from_millis(if is_transfer { 20 } else { 5 })
    }
}

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub const LATENCY: &Kind = &TRANSFERS[0];
pub const STREAM: &Kind = &TRANSFERS[2];

/// The rows of benches/peers/mpi_bench.c, and two that are timed only when they are asked for.
#[rustfmt::skip]
pub const TRANSFERS: &[Kind] = &[
    Kind::new("latency", t::latency, &[8, 256, 4096, 65536, MIB], 0..=GIB,
        "half a round trip of N bytes").or_bare(Bare::latency),
    Kind::new("rate", t::rate, &[8], 0..=GIB,
        "messages of N bytes, in windows of 64").given_as(Unit::Rate)
        .or_bare(|bare, pair, len, repeats| bare.windows(pair, len, repeats, t::RATE_WINDOW)),
    Kind::new("stream", t::stream, &[65536, MIB], 0..=GIB,
        "bandwidth in messages of N bytes, in windows of up to 16").given_as(Unit::Bandwidth)
        .or_bare(|bare, pair, len, repeats| bare.windows(pair, len, repeats, t::STREAM_WINDOW)),
    Kind::new("posted", t::posted, &[4096], 1..=MIB,
        "a message, with N receives posted in reverse order"),
    Kind::new("early", t::early, &[4096], 1..=MIB,
        "a message, with N unexpected and received in reverse order"),
    Kind::new("wake", t::wake, &[], 1..=10_000,
        "a round trip to a rank that has waited for N ms"),
    Kind::new("loan", t::loan, &[], 8..=GIB,
        "half a round trip of a loan of N bytes, of which one word is touched"),
];

/// The rows of benches/peers/patterns.c.
#[rustfmt::skip]
pub const PATTERNS: &[Kind] = &[
    Kind::new("posted_ping", p::posted_ping, &[8], 0..=GIB,
        "half a round trip of N bytes, with the receive posted first"),
    Kind::new("any_ping", p::any_ping, &[8], 0..=GIB,
        "half a round trip of N bytes, from any source and of any tag"),
    Kind::new("sync_ping", p::sync_ping, &[8], 0..=GIB,
        "half a round trip of N bytes, with synchronous sends"),
    Kind::new("probe_ping", p::probe_ping, &[200], 0..=GIB,
        "half a round trip of N bytes, claimed and then received"),
    Kind::new("reply", p::reply, &[1000], 0..=GIB,
        "a request of 16 bytes and its reply of N bytes"),
    Kind::new("exchange", p::exchange, &[8, 1000, 20_000, 400_000], 8..=GIB,
        "N bytes each way at once"),
    Kind::new("halo", p::halo, &[512, 32768], 8..=128 * MIB,
        "six faces of up to N bytes each way at once"),
    Kind::new("persistent", p::persistent, &[512], 8..=128 * MIB,
        "a halo of up to N bytes a face, through persistent requests"),
    Kind::new("column", p::column, &[8000], 8..=8 * MIB,
        "an exchange of N bytes that lie 8 at a time, 1 KiB apart"),
    Kind::new("face", p::face, &[262_144], 512..=128 * MIB,
        "an exchange of N bytes that lie 512 at a time, 4 KiB apart"),
    Kind::new("oneway", p::oneway, &[8, 600], 0..=GIB,
        "a message of N bytes, in a stream of blocking calls"),
    Kind::new("mixed", p::mixed, &[16384], 8..=32 * MIB,
        "a message of up to N bytes, in windows of 32 mixed sizes"),
    Kind::new("wildcard", p::wildcard, &[1000], 1..=MIB,
        "a message, with N any-source receives posted in reverse order"),
    Kind::new("idle_test", p::idle, &[1], 1..=MIB,
        "a test that finds nothing, with N posted"),
    Kind::new("idle_probe", p::idle, &[0], 0..=0,
        "a probe that finds nothing"),
    Kind::new("self", p::to_self, &[64], 0..=GIB,
        "N bytes sent and received within one rank"),
    Kind::new("barrier", p::barrier, &[0], 0..=0,
        "a barrier"),
    Kind::new("allreduce", p::allreduce, &[8, 8000, 2_000_000], 8..=GIB,
        "a sum of N bytes of integers, into another buffer"),
    Kind::new("bcast", p::broadcast, &[100_000], 0..=GIB,
        "a broadcast of N bytes, from each rank in turn"),
    Kind::new("allgather", p::allgather, &[4000], 0..=GIB,
        "an allgather of N bytes a rank"),
    Kind::new("alltoall", p::alltoall, &[250_000], 0..=GIB,
        "an alltoall of N bytes for each rank"),
];

/// The rows of benches/peers/irregular.c.
#[rustfmt::skip]
pub const IRREGULAR: &[Kind] = &[
    Kind::new("jitter", i::jitter, &[600, 50_000], 8..=GIB,
        "half a round trip, each message of a random length up to N bytes"),
    Kind::new("farm", i::farm, &[3000], 64..=GIB,
        "a request found by a wildcard probe, and an answer of up to N bytes"),
    Kind::new("waitany", i::wait_any, &[400], 8..=32 * MIB,
        "a message of up to N bytes, for any of 16 posted receives"),
    Kind::new("testsome", i::test_some, &[400], 8..=32 * MIB,
        "a message of up to N bytes each way, for 16 receives that are polled"),
    Kind::new("sweep", i::sweep, &[2400], 8..=GIB,
        "a step of a wavefront with faces of up to N bytes, which turns every five"),
    Kind::new("cold", i::cold, &[240, 12_000], 8..=128 * MIB,
        "three faces of N bytes each way and a sum, with cold caches"),
    Kind::new("overlap", i::overlap, &[150_000], 8..=128 * MIB,
        "an exchange of N bytes, started before a pass over other data"),
    Kind::new("indexed", i::indexed, &[30_000], 8..=32 * MIB,
        "an exchange of N bytes that lie in runs of 8 to 200, at random places"),
    Kind::new("buffered", i::buffered, &[320], 8..=GIB,
        "half a round trip of N bytes, for which MPI uses its buffered send"),
    Kind::new("bulk", i::bulk, &[6_000_000], 8..=GIB,
        "an exchange of an array of N bytes"),
    Kind::new("alltoallv", i::alltoallv, &[2000, 900_000], 8..=GIB,
        "an alltoall of random lengths up to N bytes"),
    Kind::new("allgatherv", i::allgatherv, &[700], 8..=GIB,
        "an allgather of random lengths up to N bytes"),
    Kind::new("iallreduce", i::started_allreduce, &[24], 8..=GIB,
        "a sum of N bytes of integers, started and then waited for"),
    Kind::new("neighbor", i::neighbours, &[1600], 8..=GIB,
        "N bytes to and from each neighbour on a ring"),
    Kind::new("maxloc", i::maxloc, &[16], 8..=GIB,
        "the greatest of the ranks' numbers, with its location"),
    Kind::new("inplace", i::in_place, &[480_000], 8..=GIB,
        "a sum of N bytes of integers, in place"),
    Kind::new("reduce", i::reduce, &[56_000], 8..=GIB,
        "a sum of N bytes of integers, for each rank in turn"),
    Kind::new("split", i::split, &[0], 0..=0,
        "a group is split off, used once and dropped"),
];
