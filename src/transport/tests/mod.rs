//! The transports between nodes on their own, over TCP and real providers on loopback.
//!
//! One thread drives all ranks of a job, so a test decides exactly who polls. A rank that is not
//! polled is busy, and one that is dropped without closing is dead.

mod crowding;
mod frames;
mod liveness;
mod starting;
mod streams;

use std::ops::DerefMut;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed};

use super::network::{Carrier, Network};
use super::ofi::Ofi;
use super::tcp::Tcp;
use crate::bootstrap::{Bootstrap, threads};
use crate::transport::{Awaited, Class, Departure, Events, Job, Pools, ZeroCopy};
use crate::{Rank, Result, Settings};

const DEADLINE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(20);

pub(super) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Makes a test of each function for plain TCP, and for each provider that needs no hardware.
macro_rules! on_every_network {
    ($($test:ident),* $(,)?) => {
        on_every_network!(plain "none" => $($test)*);
        on_every_network!(tcp "tcp" => $($test)*);
        on_every_network!(zero_copy $crate::transport::tests::zero_copy_provider() => $($test)*);
        on_every_network!(sockets "sockets" => $($test)*);
    };
    ($module:ident $provider:expr => $($test:ident)*) => {
        mod $module {
            $(#[test] fn $test() { super::$test($provider) })*
        }
    };
}
use on_every_network;

/// A provider that is given users' buffers. libfabric 1.17 had it under another name.
pub(super) fn zero_copy_provider() -> &'static str {
    if nearwire_fabric::version().unwrap() < (1, 18) { "net" } else { "tcp" }
}

/// The smallest job whose links start on TCP.
pub(super) const LARGE_JOB: usize = 18;

/// Everything that a rank has been told.
#[derive(Default)]
pub(super) struct Log {
    pub frames: Vec<(Rank, Vec<u8>)>,
    pub ended: Vec<(u64, bool)>,
    pub departed: Vec<(Rank, Arc<str>, Departure)>,
}

impl Events for Log {
    fn frame(&mut self, peer: Rank, frame: &[u8], _: Option<&mut Pools>) -> bool {
        assert!(self.departed.iter().all(|gone| gone.0 != peer), "a frame after a departure");
        self.frames.push((peer, frame.to_vec()));
        true
    }

    fn zero_copy_ended(&mut self, token: u64, is_whole: bool) {
        self.ended.push((token, is_whole));
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.departed.push((peer, host, how));
    }
}

pub(super) struct Member {
    pub network: Network,
    pub log: Log,
    pub awaited: Awaited,
    ticked: Instant,
}

impl Member {
    pub fn wire(&self) -> impl DerefMut<Target = Carrier> {
        self.network.carrier.lock()
    }

    fn poll(&mut self) -> bool {
        self.network.carrier.lock().poll(&mut self.log)
    }

    pub fn step(&mut self) {
        if !self.poll() {
            std::thread::yield_now();
        }
        if self.ticked.elapsed() > TICK {
            self.ticked = Instant::now();
            self.network.carrier.lock().tick(self.ticked, &self.awaited, &mut self.log);
        }
    }

    pub fn with_ofi<T>(&mut self, action: impl FnOnce(&mut Ofi) -> T) -> T {
        let Carrier::Ofi(ofi) = &mut *self.wire() else { panic!("it has no provider") };
        action(ofi)
    }

    fn with_tcp<T>(&mut self, action: impl FnOnce(&mut Tcp) -> T) -> T {
        match &mut *self.wire() {
            Carrier::Tcp(tcp) => action(tcp),
            Carrier::Ofi(ofi) => action(&mut ofi.tcp),
            Carrier::Simulated(_) => panic!("it has no sockets"),
        }
    }

    pub fn send(&mut self, to: u32, frame: &[u8]) -> bool {
        self.wire().connect(Rank(to)).unwrap();
        self.wire().send(Rank(to), Class::Data, &frame.into())
    }

    /// Posts `buffer`, which the test keeps for longer than the job.
    pub fn post_zero_copy(
        &mut self,
        peer: u32,
        token: u64,
        buffer: &mut [u8],
        tag: Option<u64>,
    ) -> Option<u64> {
        let (peer, buffer) = (Rank(peer), NonNull::from(buffer));
        self.wire().connect(peer).unwrap();
        // SAFETY: tests leave a buffer alone until it is reported or cancelled.
        unsafe { self.wire().post_zero_copy(ZeroCopy { peer, token, buffer }, tag) }
    }
}

/// As if its process had been killed: it waits for no peer.
impl Drop for Member {
    fn drop(&mut self) {
        if let Carrier::Ofi(ofi) = &mut *self.wire() {
            ofi.forget_links();
        }
    }
}

pub(super) fn loopback(provider: &str) -> Settings {
    Settings::default().provider(provider).interface("lo")
}

fn job_of(rank: Rank, size: u32) -> Job {
    let (host, allowance) = (format!("host{rank}").into(), 1000 + u64::from(rank.0));
    Job { rank, size, id: 1, key: 0xfeed, host, allowance }
}

/// Starts one rank for each of `settings`.
fn try_start(settings: &[Settings]) -> Vec<Result<Network>> {
    let size = settings.len() as u32;
    std::thread::scope(|scope| {
        let start = |(bootstrap, settings)| {
            let bootstrap: Box<dyn Bootstrap> = Box::new(bootstrap);
            let job = job_of(bootstrap.rank(), size);
            scope.spawn(move || Network::start(bootstrap, &job, (&[], &[]), settings))
        };
        let ranks: Vec<_> = threads(size).into_iter().zip(settings).map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

pub(super) fn start_with(settings: Settings, size: usize) -> Vec<Member> {
    let member = |network: Result<Network>| Member {
        network: network.unwrap(),
        log: Log::default(),
        awaited: Awaited::default(),
        ticked: Instant::now(),
    };
    try_start(&vec![settings; size]).into_iter().map(member).collect()
}

pub(super) fn start(provider: &str, size: usize) -> Vec<Member> {
    start_with(loopback(provider), size)
}

/// Polls `members` until `done`.
#[track_caller]
pub(super) fn run(members: &mut [Member], mut done: impl FnMut(&mut [Member]) -> bool) {
    let began = Instant::now();
    while !done(members) {
        assert!(began.elapsed() < DEADLINE, "the deadline passed");
        members.iter_mut().for_each(Member::step);
    }
}

pub(super) fn run_for(members: &mut [Member], time: Duration) {
    let began = Instant::now();
    run(members, |_| began.elapsed() > time);
}

/// Has `from` and `to` exchange a frame, so that they are connected.
pub(super) fn introduce(members: &mut [Member], from: u32, to: u32) {
    for (from, to) in [(from, to), (to, from)] {
        assert!(members[from as usize].send(to, b"hello"));
        run(members, |all| {
            all[from as usize].wire().in_flight(Rank(to)) == 0
                && all[to as usize].log.frames.pop().is_some()
        });
    }
}

/// Bytes that differ from those of any other seed, and from themselves when shifted.
pub(super) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| (index * (2 * seed + 1) + seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
