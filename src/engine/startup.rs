//! Start-up: agree on the job, share a segment on each node, and open the fabric if it is needed.
//!
//! Each step ends in an agreement, so the ranks start together or all fail with one reason.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use rustix::thread::CpuSet;

use super::Engine;
use super::backoff::Competition;
use super::clock::Clock;
use super::schedule::Schedules;
use crate::bootstrap::{Bootstrap, agree};
use crate::envelope::Context;
use crate::log::log;
use crate::protocol::{OpId, Protocol, allowance};
use crate::topology::NodeMap;
use crate::transport::shm::meeting::{Meeting, Member};
use crate::transport::shm::{Node, Shm};
use crate::transport::{Connections, Job, Network, WIRE_VERSION};
use crate::{Error, Rank, Result, Settings, TransportKind};

const CPU_WORDS: usize = CpuSet::MAX_CPU / 64;

/// Takes part in start-up only to say why this rank cannot, so that no other waits for it.
#[cfg(feature = "capi")]
pub(crate) fn decline(bootstrap: &mut dyn Bootstrap, reason: &Error) {
    let _ = agree(bootstrap, "job", Err(reason.to_string()), found_job);
}

impl Engine {
    pub(super) fn start(settings: Settings, mut bootstrap: Box<dyn Bootstrap>) -> Result<Self> {
        if let Some(level) = settings.log {
            // This fails if the program has a subscriber of its own, which then gets the events.
            let _ = tracing_subscriber::fmt()
                .with_max_level(level)
                .with_writer(std::io::stderr)
                .try_init();
        }
        let (job, [crowded, all_crowded]) = agree_on_job(&mut *bootstrap, &settings)?;
        #[cfg(test)]
        let [crowded, all_crowded] =
            super::system::is_crowded().map_or([crowded, all_crowded], |it| [it; 2]);
        let (mut shm, mut nodes) = share_node(&mut *bootstrap, &job, &settings)?;
        nodes.is_crowded = all_crowded;
        let (node, rank, size) = (shm.node.ranks(), job.rank.0, job.size);
        log!(
            INFO,
            rank,
            size,
            host = &*job.host,
            local_ranks = node.len(),
            crowded,
            "joined the job"
        );

        let one_node = node.len() == job.size as usize;
        let fabric_first = settings.transports.first() == Some(&TransportKind::Fabric);
        let (fabric, bootstrap) = if job.size == 1 || one_node && !fabric_first {
            (None, Some(bootstrap))
        } else if !settings.transports.contains(&TransportKind::Fabric) {
            return Err(Error::startup(
                "the job spans several nodes, but NEARWIRE_TRANSPORTS does not allow the fabric",
            ));
        } else {
            let left_out = if fabric_first { &[][..] } else { &node };
            match Network::start(bootstrap, &job, (&node, left_out), &settings) {
                Ok(fabric) => (Some(fabric), None),
                Err(error) if one_node => {
                    log!(WARN, rank, "using shared memory, since the fabric failed: {error}");
                    (None, None)
                }
                Err(error) => return Err(error),
            }
        };
        if fabric.is_some() && fabric_first {
            shm.stand_down();
        }
        let provider = fabric.as_ref().map(|network| network.provider.as_str());
        let shared_memory = provider.is_none() || !fabric_first;
        log!(INFO, rank, shared_memory, provider, "chose the transports");

        Ok(Self {
            protocol: Protocol::new(
                job.rank,
                size,
                settings.unexpected_budget as u64,
                settings.eager_limit,
            ),
            wire: Connections::new(shm, fabric),
            schedules: Schedules::new(nodes),
            groups: Default::default(),
            recovery: Default::default(),
            signals: Default::default(),
            callbacks: Default::default(),
            threads: Default::default(),
            wakers: Default::default(),
            tasks: Default::default(),
            closing: None,
            clock: Clock::new(size),
            competition: Competition::new(crowded),
            settings,
            rank: job.rank,
            last_send: OpId::NONE,
            contexts_founded: 0,
            _bootstrap: bootstrap,
        })
    }
}

/// What each rank tells rank 0 first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    /// First in every version, so that a mismatch can be named.
    version: u32,
    /// How many CPUs' worth of time its cgroup allows, or `u32::MAX`.
    quota: u32,
    transports: u32,
    /// Too little of the key to give it away.
    key_digest: u32,
    /// The same for ranks that compete for the same CPUs, whatever their node's label.
    machine: u64,
    cpus: [u64; CPU_WORDS],
}

impl Introduction {
    fn new(settings: &Settings) -> Self {
        let affinity = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        let mut cpus = [0; CPU_WORDS];
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)) {
            cpus[cpu / 64] |= 1 << (cpu % 64);
        }
        let usable = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            version: WIRE_VERSION,
            quota: if usable < affinity.count() { usable } else { u32::MAX },
            transports: settings
                .transports
                .iter()
                .fold(0, |all, &kind| all << 4 | (kind as u32 + 1)),
            key_digest: settings
                .job_key
                .as_ref()
                .map_or(0, |key| (digest(key.as_bytes()) >> 112) as u32 + 1),
            machine: digest(&boot) as u64,
            cpus,
        }
    }

    fn read(bytes: &[u8]) -> Result<Self, String> {
        match bytes.first_chunk().map(|version| u32::from_le_bytes(*version)) {
            Some(version) if version != WIRE_VERSION => Err(format!(
                "it speaks version {version} of nearwire, and rank 0 version {WIRE_VERSION}"
            )),
            _ => {
                bytemuck::try_pod_read_unaligned(bytes).map_err(|_| "its card is malformed".into())
            }
        }
    }
}

/// Returns the job, and whether this rank's machine is crowded, and every rank's.
fn agree_on_job(bootstrap: &mut dyn Bootstrap, settings: &Settings) -> Result<(Job, [bool; 2])> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    if rank.0 >= size || size > Context::MAX_RANKS {
        let most = Context::MAX_RANKS;
        return Err(Error::startup(format!("rank {rank} of {size} is impossible, or over {most}")));
    }
    let proposal =
        settings.validate().map(|()| bytemuck::bytes_of(&Introduction::new(settings)).into());
    let decision =
        agree(bootstrap, "job", proposal.clone().map_err(|error| error.to_string()), found_job);
    let decision = proposal.and(decision)?;
    let all_crowded =
        (0..size).all(|it| matches!(read_decision(&decision, Rank(it)), Some((_, true))));
    let ([id, random_key], crowded) = read_decision(&decision, rank)
        .ok_or_else(|| Error::startup("rank 0's description of the job is malformed"))?;
    let key = settings.job_key.as_ref().map_or(random_key, |key| digest(key.as_bytes()));
    let host = rustix::system::uname().nodename().to_string_lossy().into();
    let allowance = allowance(settings.unexpected_budget as u64, size);
    Ok((Job { rank, size, id, key, host, allowance }, [crowded, all_crowded]))
}

/// Rank 0's decision: a random name and key, and a bit for each rank whose machine is crowded.
pub(crate) fn found_job(proposals: Vec<Vec<u8>>) -> Result<Vec<u8>, String> {
    let mut ranks: Vec<Introduction> = Vec::new();
    for (rank, proposal) in proposals.iter().enumerate() {
        let it = Introduction::read(proposal).map_err(|reason| format!("rank {rank}: {reason}"))?;
        let first = ranks.first().unwrap_or(&it);
        if it.transports != first.transports {
            return Err(format!("NEARWIRE_TRANSPORTS differs between rank 0 and rank {rank}"));
        } else if it.key_digest != first.key_digest {
            return Err(format!("NEARWIRE_JOB_KEY differs between rank 0 and rank {rank}"));
        }
        ranks.push(it);
    }

    let mut machines: HashMap<u64, (u32, [u64; CPU_WORDS])> = HashMap::new();
    for it in &ranks {
        let (count, cpus) = machines.entry(it.machine).or_default();
        *count += 1;
        cpus.iter_mut().zip(it.cpus).for_each(|(all, own)| *all |= own);
    }
    let mut decision = vec![0; 32 + ranks.len().div_ceil(8)];
    rustix::rand::getrandom(&mut decision[..32], rustix::rand::GetRandomFlags::empty())
        .map_err(|error| format!("cannot draw a job key: {error}"))?;
    for (rank, it) in ranks.iter().enumerate() {
        let (count, cpus) = machines[&it.machine];
        let cpus: u32 = cpus.iter().map(|word| word.count_ones()).sum();
        decision[32 + rank / 8] |= u8::from(count > cpus.min(it.quota)) << (rank % 8);
    }
    Ok(decision)
}

/// The job's name and key, and whether `rank`'s machine is crowded.
pub(crate) fn read_decision(decision: &[u8], rank: Rank) -> Option<([u128; 2], bool)> {
    let (random, crowded) = decision.split_first_chunk::<32>()?;
    let crowded = crowded.get(rank.index() / 8)? >> (rank.0 % 8) & 1 == 1;
    Some((bytemuck::pod_read_unaligned(random), crowded))
}

/// A rank that may not use shared memory is a node by itself, with a segment for its loans.
fn share_node(
    bootstrap: &mut dyn Bootstrap,
    job: &Job,
    settings: &Settings,
) -> Result<(Shm, NodeMap)> {
    let me = Member::new(job, settings);
    let meeting = if job.size > 1 && settings.transports.contains(&TransportKind::Shm) {
        Meeting::begin(job, digest(settings.node.as_deref().unwrap_or_default().as_bytes()), &me)
    } else {
        Ok(Meeting::Alone)
    };
    bootstrap.barrier()?;
    let shared = meeting
        .and_then(|meeting| meeting.finish(job, me))
        .map_err(|error| Error::system(format!("cannot share memory on {}: {error}", job.host)))
        .and_then(|(roster, segment)| Node::attach(roster, segment, job.rank))
        .and_then(|node| Shm::new(node, job));
    let proposal = shared
        .as_ref()
        .map(|shm| shm.node.ranks()[0].0.to_le_bytes().into())
        .map_err(Error::to_string);
    let nodes = agree(bootstrap, "node", proposal, |labels| Ok(NodeMap::encode(&labels)))?;
    let malformed = || Error::startup("rank 0's description of the nodes is malformed");
    Ok((shared?, NodeMap::decode(&nodes).ok_or_else(malformed)?))
}

/// FNV-1a, which unlike the standard hasher is the same in every build. The last round spreads
/// the final bytes over the high bits.
pub(super) fn digest(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = 0x0000_0000_0100_0000_0000_0000_0000_013b;
    let padded = bytes.iter().chain(&[0; 16]);
    padded.fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME))
}
