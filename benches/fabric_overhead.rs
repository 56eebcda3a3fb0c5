//! What nearwire costs over a bare libfabric ping-pong on the same provider, on loopback.
//!
//! Two pinned threads take turns at both, so each ratio compares rounds that ran side by side.
//! The bare side is `fi_tsend`, `fi_trecv` and `fi_cq_read` on the program's own buffers.
//! `NEARWIRE_PROVIDER` or `FI_PROVIDER` chooses the provider.

use std::time::{Duration, Instant};

use nearwire::bootstrap::threads;
use nearwire::{Endpoint, Rank, Settings, Tag, TransportKind};
use nearwire_fabric::{Address, Options, Transfer};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PING: Tag = Tag(1);
const PAGE: usize = 4096;
const ROUNDS: usize = 15;
/// Each length in bytes, with the round trips in a round.
const SIZES: [(usize, u32); 5] =
    [(8, 1000), (256, 1000), (4096, 1000), (65536, 300), (1 << 20, 40)];

/// A libfabric endpoint with nothing on top.
struct Bare {
    endpoint: nearwire_fabric::Endpoint,
    peer: Address,
}

impl Bare {
    fn open(ours: &mut Endpoint, peer: Rank) -> Result<Self> {
        let provider = ours.provider()?.ok_or("the fabric did not start")?;
        let offers = nearwire_fabric::discover()?;
        let loopback = Some([127, 0, 0, 1].into());
        let offer = offers.iter().find(|each| each.provider() == provider && each.ip() == loopback);
        let options = Options { peers: 2, job: 0 };
        let mut endpoint = nearwire_fabric::Endpoint::open(offer.ok_or("no offer")?, options)?;
        ours.send(peer, PING, endpoint.name())?;
        let mut name = endpoint.name().to_vec();
        ours.recv(peer, PING, &mut name[..])?;
        Ok(Self { peer: endpoint.insert(&name)?, endpoint })
    }

    /// One round trip, with the receive posted first.
    fn trip(&mut self, first: bool, [incoming, outgoing]: &mut [&mut [u8]; 2]) -> Result<()> {
        let transfer = |buffer: &mut [u8]| Transfer { buffer: buffer.into(), tag: 1, token: 0 };
        // SAFETY: the buffers are borrowed until both completions, and an error ends the process.
        assert!(unsafe { self.endpoint.receive_tagged(transfer(incoming)) }?);
        let (mut sent, mut completions) = (false, 0);
        while completions < 2 {
            if !sent && (first || completions == 1) {
                // SAFETY: as above.
                sent = unsafe { self.endpoint.send_tagged(transfer(outgoing), self.peer) }?;
            }
            self.endpoint.poll(|completion| {
                completion.outcome.expect("a transfer on loopback");
                completions += 1;
            })?;
        }
        Ok(())
    }
}

fn our_trip(
    ours: &mut Endpoint,
    peer: Rank,
    [incoming, outgoing]: &mut [&mut [u8]; 2],
) -> Result<()> {
    if peer == Rank(1) {
        ours.send(peer, PING, &outgoing[..])?;
    }
    ours.recv(peer, PING, &mut incoming[..])?;
    if peer == Rank(0) {
        ours.send(peer, PING, &outgoing[..])?;
    }
    Ok(())
}

/// Half a round trip.
fn time(trips: u32, mut trip: impl FnMut() -> Result<()>) -> Result<Duration> {
    trip()?;
    let began = Instant::now();
    (0..trips).try_for_each(|_| trip())?;
    Ok(began.elapsed() / (2 * trips))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn measure(mut ours: Endpoint) -> Result<()> {
    let (first, peer) = (ours.rank() == Rank(0), Rank(1 - ours.rank().0));
    let mut bare = Bare::open(&mut ours, peer)?;
    if first {
        println!("provider {}", ours.provider()?.unwrap_or_default());
        println!("| bytes | bare, µs | nearwire, µs | cost |\n|---|---|---|---|");
    }
    for (len, trips) in SIZES {
        let mut memory = [1u8, 2].map(|byte| vec![byte; len + PAGE]);
        let mut buffers = memory.each_mut().map(|memory| {
            // On some processors the kernel copies much more slowly from the start of a page.
            let start = (PAGE / 2).wrapping_sub(memory.as_ptr().addr()) % PAGE;
            &mut memory[start..][..len]
        });
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let alone = time(trips, || bare.trip(first, &mut buffers))?;
            let layered = time(trips, || our_trip(&mut ours, peer, &mut buffers))?;
            rounds.push([alone, layered].map(|time| time.as_secs_f64() * 1e6));
        }
        if first {
            let [alone, layered] = [0, 1].map(|side| median(rounds.iter().map(|each| each[side])));
            let cost =
                median(rounds.iter().map(|[alone, layered]| 100.0 * (layered / alone - 1.0)));
            println!("| {len} | {alone:.2} | {layered:.2} | {cost:+.1}% |");
        }
    }
    Ok(ours.close()?)
}

fn main() -> Result<()> {
    let settings = Settings::from_env()?.transports([TransportKind::Fabric]).interface("lo");
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    if cpus.len() < 2 {
        return Err("this benchmark needs two CPUs".into());
    }
    std::thread::scope(|scope| {
        for (bootstrap, cpu) in threads(2).into_iter().zip(cpus) {
            let settings = settings.clone();
            let rank = move || {
                let mut own = CpuSet::new();
                own.set(cpu);
                sched_setaffinity(None, &own)?;
                measure(Endpoint::with_bootstrap(settings, Box::new(bootstrap))?)
            };
            scope.spawn(|| {
                if let Err(error) = rank() {
                    // The other thread would spin for ever.
                    eprintln!("{error}");
                    std::process::exit(1);
                }
            });
        }
    });
    Ok(())
}
