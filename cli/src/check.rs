//! `nearwire check`: every pair of ranks exchanges messages, and every byte is compared.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use nearwire::{Endpoint, Rank, Tag, TransportKind};
use serde_json::json;

use crate::{complain, say};

/// Test that the ranks of a job can all talk, under any launcher
///
/// Every pair exchanges verified messages from 0 B to 4 MiB, or less past 16 ranks. Rank 0 lists
/// the network device that each rank took, and ends with a line that starts with "ok:" and counts
/// the pairs on each transport. On any failure the exit status is not zero.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  nearwire run -n 4 --nodes 2 -- nearwire check
  srun --mpi=pmix --nodes 2 --ntasks-per-node 4 nearwire check")]
pub struct Options {
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

const LONGEST: usize = 4 << 20;
/// Lengths that take each path: one cell, several, several frames, and a rendezvous.
const LENGTHS: [usize; 8] = [0, 1, 8, 250, 4097, 65536, 65537, 1_000_003];
/// The most that a rank receives at once.
const BATCH_BYTES: usize = 16 << 20;

pub fn run(options: &Options) -> Result<()> {
    let mut ep = Endpoint::from_env()?;
    let (rank, size) = (ep.rank(), ep.size());
    let early_notices = ep.notices()?;
    if rank == Rank(0) {
        early_notices.iter().for_each(complain);
    }

    let longest = longest_message(size);
    let pairs = exercise(&mut ep, longest).and_then(|()| count_pairs(&mut ep));
    let [shm, fabric] = pairs.with_context(|| format!("rank {rank}"))?;
    let provider = ep.provider()?;
    let (devices, notices) = gather_devices(&mut ep)?;
    ep.close()?;
    notices.iter().filter(|notice| !early_notices.contains(notice)).for_each(complain);

    if rank == Rank(0) && options.json {
        let mut result = json!({
            "ok": true, "ranks": size, "shm_pairs": shm, "fabric_pairs": fabric,
            "longest_message": longest, "provider": provider, "notices": notices,
        });
        if provider.is_some() {
            let entries = devices.iter().map(|([host, device, reason], ranks)| {
                json!({ "host": host, "device": device, "reason": reason, "ranks": ranks })
            });
            result["devices"] = entries.collect();
        }
        say(result)?;
    } else if rank == Rank(0) {
        if let Some(provider) = provider {
            let aside = if provider == "none" { " (plain TCP)" } else { "" };
            say(format_args!("provider: {provider}{aside}"))?;
        }
        for ([host, device, reason], ranks) in devices {
            let ranks: Vec<_> = ranks.iter().map(u32::to_string).collect();
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            say(format_args!("  {device} on {host}, for {noun} {}: {reason}", ranks.join(" ")))?;
        }
        say(format_args!("ok: {size} ranks, {shm} shm pairs, {fabric} fabric pairs"))?;
    }
    Ok(())
}

/// The ranks that have each host, device and reason.
type Devices = BTreeMap<[String; 3], Vec<u32>>;

/// Tells rank 0 of every rank's device, and of all their notices without repeats.
fn gather_devices(ep: &mut Endpoint) -> Result<(Devices, Vec<String>)> {
    const REPORT: Tag = Tag(u64::MAX);
    let (mut devices, mut notices) = (Devices::new(), Vec::new());
    let Some(device) = ep.device()? else { return Ok((devices, notices)) };
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let own = serde_json::to_vec(&([host, device.name, device.reason], ep.notices()?))?;
    let mut sent = ep.start_send(Rank(0), REPORT, own);
    for rank in 0..if ep.rank() == Rank(0) { ep.size() } else { 0 } {
        let (report, _) = ep.recv_vec::<u8>(Rank(rank), REPORT)?;
        let (device, theirs): (_, Vec<String>) = serde_json::from_slice(&report)?;
        devices.entry(device).or_default().push(rank);
        notices.extend(theirs);
    }
    ep.wait(&mut sent)?;
    notices.sort();
    notices.dedup();
    Ok((devices, notices))
}

/// Past 16 ranks, the whole job moves about as much as 16 would.
fn longest_message(ranks: u32) -> usize {
    (LONGEST * 16 * 16 / (ranks as usize).pow(2)).clamp(256, LONGEST)
}

fn exercise(ep: &mut Endpoint, longest: usize) -> Result<()> {
    let noise = Noise::new(longest, ep.size());
    for len in LENGTHS.into_iter().filter(|&len| len < longest).chain([longest]) {
        let batch = (BATCH_BYTES / len.max(1)).min(64) as u32;
        for first in (0..ep.size()).step_by(batch as usize) {
            exchange(ep, &noise, len, first..ep.size().min(first + batch))?;
        }
    }
    Ok(())
}

/// Sends to the ranks at these distances ahead, and receives from those as far behind.
fn exchange(ep: &mut Endpoint, noise: &Noise, len: usize, distances: Range<u32>) -> Result<()> {
    let (me, size, tag) = (ep.rank(), ep.size(), Tag(len as u64));
    let behind = distances.clone().map(|distance| Rank((me.0 + size - distance) % size));
    let mut inboxes: Vec<_> = behind.map(|from| (from, vec![0u8; len])).collect();
    let statuses = ep.scope(|scope| {
        let receives = inboxes.iter_mut().map(|(from, inbox)| scope.recv(*from, tag, inbox));
        let tickets = receives.collect::<Result<Vec<_>, _>>()?;
        for to in distances.map(|distance| Rank((me.0 + distance) % size)) {
            scope.send(to, tag, noise.message(me, to, len))?;
        }
        tickets.into_iter().map(|ticket| scope.wait(ticket)).collect::<Result<Vec<_>, _>>()
    })?;

    for ((from, inbox), status) in inboxes.into_iter().zip(statuses) {
        let arrived = (status.source, status.tag, status.len);
        ensure!(arrived == (from, tag, len), "{len} bytes from rank {from} came as {status:?}");
        let expected = noise.message(from, me, len);
        if inbox != expected {
            let at = inbox.iter().zip(expected).take_while(|(got, want)| got == want).count();
            bail!("a message of {len} bytes from rank {from} is wrong at byte {at}");
        }
    }
    Ok(())
}

/// The job's unordered pairs on shared memory and on the fabric. It ends once all ranks have passed.
fn count_pairs(ep: &mut Endpoint) -> Result<[u64; 2]> {
    let mut pairs = [0; 2];
    for peer in (0..ep.rank().0).map(Rank) {
        pairs[usize::from(ep.transport(peer)? == Some(TransportKind::Fabric))] += 1;
    }
    ep.allreduce(&ep.world(), &mut pairs, |a, b| a + b)?;
    Ok(pairs)
}

/// Random bytes that all ranks share. Each message starts at a place that its ranks and length fix.
struct Noise {
    bytes: Vec<u8>,
    ranks: usize,
}

impl Noise {
    const STARTS: usize = 65_521;

    fn new(longest: usize, ranks: u32) -> Self {
        let mut bytes = vec![0; longest + Self::STARTS];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        Self { bytes, ranks: ranks as usize }
    }

    fn message(&self, from: Rank, to: Rank, len: usize) -> &[u8] {
        &self.bytes[(from.index() * self.ranks + to.index() + len) % Self::STARTS..][..len]
    }
}
