//! How the ranks of a job find each other before any transport exists.
//!
//! [`Endpoint::from_env`](crate::Endpoint::from_env) finds the [`Launcher`] by itself. A program
//! whose ranks can already talk wraps that in an [`Exchange`], and ranks that are threads of one
//! process use [`threads()`].

mod directory;
mod exchange;
mod launcher;
mod pmi;
mod pmi_wire;
mod pmix;
#[cfg(test)]
mod tests;
mod threads;

pub use exchange::Exchange;
#[cfg(feature = "capi")]
pub(crate) use exchange::MAX_CONTRIBUTION;
pub use launcher::Launcher;
pub(crate) use launcher::detect;
pub use threads::threads;

use crate::{Error, Rank, Result};

/// The longest value, in bytes, that a rank may [`put`](Bootstrap::put).
pub const MAX_VALUE: usize = 16 << 10;

/// The longest key, in bytes.
pub const MAX_KEY: usize = 32;

/// A key-value store and a barrier shared by the ranks of a job, as launchers provide.
///
/// Dropping it tells the launcher that this rank is done with it.
pub trait Bootstrap: Send {
    /// This process's rank.
    fn rank(&self) -> Rank;

    /// How many ranks the job has.
    fn size(&self) -> u32;

    /// Publishes `value` under this rank's `key`, which is short, alphanumeric and used once.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for every rank, and makes all that they have put visible.
    fn barrier(&mut self) -> Result<()>;

    /// What `rank` put under `key` before an earlier barrier. It must not need `rank`'s help:
    /// that process may be busy or gone.
    fn get(&mut self, rank: Rank, key: &str) -> Result<Vec<u8>>;
}

/// Has rank 0 judge every rank's proposal, and gives all ranks its decision, in two barriers.
///
/// If any proposal is an error, or the judge refuses, every rank gets the same reason, so a job
/// starts or fails as one.
pub(crate) fn agree(
    bootstrap: &mut dyn Bootstrap,
    topic: &str,
    proposal: Result<Vec<u8>, String>,
    judge: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, String>,
) -> Result<Vec<u8>> {
    let decision_key = format!("{topic}v");
    bootstrap.put(topic, &encode(proposal))?;
    bootstrap.barrier()?;
    if bootstrap.rank() == Rank(0) {
        let mut proposals = Vec::new();
        for rank in (0..bootstrap.size()).map(Rank) {
            let proposal = decode(&bootstrap.get(rank, topic)?);
            proposals.push(proposal.map_err(|reason| format!("rank {rank}: {reason}")));
        }
        let decision = proposals.into_iter().collect::<Result<_, _>>().and_then(judge);
        bootstrap.put(&decision_key, &encode(decision))?;
    }
    bootstrap.barrier()?;
    decode(&bootstrap.get(Rank(0), &decision_key)?).map_err(Error::startup)
}

fn encode(outcome: Result<Vec<u8>, String>) -> Vec<u8> {
    match outcome {
        Ok(value) => [b"+", &value[..]].concat(),
        Err(reason) => [b"-", reason.as_bytes()].concat(),
    }
}

fn decode(bytes: &[u8]) -> Result<Vec<u8>, String> {
    match bytes {
        [b'+', value @ ..] => Ok(value.to_vec()),
        [b'-', reason @ ..] => Err(String::from_utf8_lossy(reason).into_owned()),
        _ => Err("its start-up record is not one of nearwire's".into()),
    }
}

fn check_entry(key: &str, value: &[u8]) -> Result<()> {
    if !(1..=MAX_KEY).contains(&key.len()) || !key.bytes().all(|b| b.is_ascii_alphanumeric()) {
        return Err(Error::invalid(format!("key {key:?} is not 1 to {MAX_KEY} letters or digits")));
    }
    match value.len() {
        ..=MAX_VALUE => Ok(()),
        len => Err(Error::invalid(format!("{key} has {len} bytes: the limit is {MAX_VALUE}"))),
    }
}

fn check_place(rank: Rank, size: u32) -> Result<()> {
    const MOST: u32 = crate::envelope::Context::MAX_RANKS;
    if rank.0 < size && size <= MOST {
        return Ok(());
    }
    Err(Error::startup(format!(
        "there is no rank {rank} of {size}: ranks count from 0, and a job has at most {MOST}"
    )))
}

/// Feeds `bytes` to every parser of start-up traffic, for the fuzzer.
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let reply = pmi_wire::Reply::read(&mut &bytes[..], "get_result");
    let mut value = Vec::new();
    let _ = reply.and_then(|reply| pmi_wire::join(&mut value, reply.field("value")?));
    assert!(value.len() <= MAX_VALUE);
    for (key, value) in exchange::entries(bytes).unwrap_or_default() {
        assert!(key.len() <= MAX_KEY && value.len() <= MAX_VALUE);
    }
    let _ = directory::Letter::parse(bytes);
}
