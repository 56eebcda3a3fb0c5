//! The transport on its own, over real providers on loopback.
//!
//! One thread drives all ranks of a job, so a test decides exactly who polls. A rank that is not
//! polled is busy, and one that is dropped without closing is dead.

mod crowding;
mod frames;
mod liveness;
mod placing;
mod starting;

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_fabric::Mailbox;
use proptest::test_runner::{Config, RngSeed};

use super::Fabric;
use crate::bootstrap::{Bootstrap, threads};
use crate::transport::{Awaited, Class, Departure, Events, Job, Placement, Transport};
use crate::{Rank, Result, Settings};

const DEADLINE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(20);

pub(super) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Makes a test of each function for each provider that needs no hardware.
macro_rules! on_every_provider {
    ($($test:ident),* $(,)?) => {
        on_every_provider!(net "net": $($test)*);
        on_every_provider!(tcp_rxm "tcp;ofi_rxm": $($test)*);
        on_every_provider!(net_rxm "net;ofi_rxm": $($test)*);
        on_every_provider!(sockets "sockets": $($test)*);
    };
    ($module:ident $provider:literal: $($test:ident)*) => {
        mod $module {
            $(#[test] fn $test() { super::$test($provider) })*
        }
    };
}
use on_every_provider;

/// Stands in for an adapter: it carries packets, and connects only to a rank that polls.
const ADAPTER: &str = "net;ofi_rxm";

/// Everything that a rank has been told.
#[derive(Default)]
struct Log {
    frames: Vec<(Rank, Vec<u8>)>,
    placed: Vec<(u64, Result<()>)>,
    departed: Vec<(Rank, Arc<str>, Departure)>,
}

impl Events for Log {
    fn frame(&mut self, peer: Rank, frame: &[u8]) {
        assert!(self.departed.iter().all(|gone| gone.0 != peer), "a frame after a departure");
        self.frames.push((peer, frame.to_vec()));
    }

    fn placed(&mut self, token: u64, outcome: Result<()>) {
        self.placed.push((token, outcome));
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.departed.push((peer, host, how));
    }
}

struct Member {
    fabric: Fabric,
    log: Log,
    awaited: Awaited,
    ticked: Instant,
}

impl Member {
    fn step(&mut self) {
        if !self.fabric.poll(&mut self.log) {
            std::thread::yield_now();
        }
        if self.ticked.elapsed() > TICK {
            self.ticked = Instant::now();
            self.fabric.tick(self.ticked, &self.awaited, &mut self.log);
        }
    }

    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.fabric.routes.packets.as_mut().unwrap().mailbox
    }

    fn send(&mut self, to: u32, frame: &[u8]) -> bool {
        self.fabric.connect(Rank(to)).unwrap();
        self.fabric.send(Rank(to), Class::Data, frame.into())
    }

    /// Places `buffer`, under a token equal to `key`. The test keeps it for longer than the job.
    fn place(&mut self, peer: u32, key: u64, buffer: &mut [u8], incoming: bool) {
        let (peer, buffer) = (Rank(peer), NonNull::from(buffer));
        self.fabric.connect(peer).unwrap();
        // SAFETY: tests leave a buffer alone until it is reported or recalled.
        unsafe { self.fabric.place(Placement { peer, key, token: key, buffer, incoming }) };
    }
}

fn loopback(provider: &str) -> Settings {
    Settings::default().provider(provider).interface("lo")
}

fn job_of(rank: Rank, size: u32) -> Job {
    let (host, allowance) = (format!("host{rank}").into(), 1000 + u64::from(rank.0));
    Job { rank, size, id: 1, key: 0xfeed, host, allowance }
}

/// Starts one rank for each of `settings`.
fn try_start(settings: &[Settings]) -> Vec<Result<Fabric>> {
    let size = settings.len() as u32;
    std::thread::scope(|scope| {
        let start = |(bootstrap, settings)| {
            let bootstrap: Box<dyn Bootstrap> = Box::new(bootstrap);
            let job = job_of(bootstrap.rank(), size);
            scope.spawn(move || Fabric::start(bootstrap, &job, &[], settings))
        };
        let ranks: Vec<_> = threads(size).into_iter().zip(settings).map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn start_with(settings: Settings, size: usize) -> Vec<Member> {
    let member = |fabric: Result<Fabric>| Member {
        fabric: fabric.unwrap(),
        log: Log::default(),
        awaited: Awaited::default(),
        ticked: Instant::now(),
    };
    try_start(&vec![settings; size]).into_iter().map(member).collect()
}

fn start(provider: &str, size: usize) -> Vec<Member> {
    start_with(loopback(provider), size)
}

/// Polls `members` until `done`.
#[track_caller]
fn run(members: &mut [Member], mut done: impl FnMut(&mut [Member]) -> bool) {
    let began = Instant::now();
    while !done(members) {
        assert!(began.elapsed() < DEADLINE, "the deadline passed");
        members.iter_mut().for_each(Member::step);
    }
}

fn run_for(members: &mut [Member], time: Duration) {
    let began = Instant::now();
    run(members, |_| began.elapsed() > time);
}

/// Has `from` and `to` exchange a frame, so that the provider has connected them.
fn introduce(members: &mut [Member], from: u32, to: u32) {
    for (from, to) in [(from, to), (to, from)] {
        assert!(members[from as usize].send(to, b"hello"));
        run(members, |all| {
            all[from as usize].fabric.in_flight(Rank(to)) == 0
                && all[to as usize].log.frames.pop().is_some()
        });
    }
}

/// Bytes that differ from those of any other seed, and from themselves when shifted.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| (index * (2 * seed + 1) + seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
