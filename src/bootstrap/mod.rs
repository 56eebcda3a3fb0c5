//! How the ranks of a job find each other before any transport exists.

use crate::{Error, Rank, Result};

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

/// Has rank 0 judge every rank's ballot, and gives all ranks its verdict, in two barriers.
///
/// If any ballot is an error, or the judge refuses, every rank gets the same reason, so a job
/// starts or fails as one.
pub(crate) fn agree(
    bootstrap: &mut dyn Bootstrap,
    topic: &str,
    ballot: Result<Vec<u8>, String>,
    judge: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, String>,
) -> Result<Vec<u8>> {
    let verdict_key = format!("{topic}v");
    bootstrap.put(topic, &encode(ballot))?;
    bootstrap.barrier()?;
    if bootstrap.rank() == Rank(0) {
        let mut ballots = Vec::new();
        for rank in (0..bootstrap.size()).map(Rank) {
            let ballot = decode(&bootstrap.get(rank, topic)?);
            ballots.push(ballot.map_err(|reason| format!("rank {rank}: {reason}")));
        }
        let verdict = ballots.into_iter().collect::<Result<_, _>>().and_then(judge);
        bootstrap.put(&verdict_key, &encode(verdict))?;
    }
    bootstrap.barrier()?;
    decode(&bootstrap.get(Rank(0), &verdict_key)?).map_err(Error::startup)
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
