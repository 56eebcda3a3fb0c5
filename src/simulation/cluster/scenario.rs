//! What the scenarios of recovery share.

use std::time::Duration;

use anyhow::Result;

use super::{Cluster, thread};
use crate::{Endpoint, Rank, Settings, Tag};

pub const TAG: Tag = Tag(0);

/// Each rank is given the seed too.
pub fn check(seeds: u64, (ranks, nodes): (u32, u32), body: fn(Endpoint, u64) -> Result<()>) {
    check_with(Settings::default(), seeds, (ranks, nodes), body);
}

pub fn check_with(
    settings: Settings,
    seeds: u64,
    (ranks, nodes): (u32, u32),
    body: fn(Endpoint, u64) -> Result<()>,
) {
    for seed in 0..seeds {
        let (settings, limit) = (settings.clone(), Duration::from_secs(30));
        let run = Cluster { seed, ranks, nodes, settings, limit }.run(move |ep| body(ep, seed));
        run.unwrap_or_else(|error| panic!("seed {seed}: {error:#}"));
    }
}

pub fn sleep(millis: u64) {
    thread::poll([], Duration::from_millis(millis));
}

pub fn poll_for(ep: &mut Endpoint, millis: u64) -> Result<()> {
    for _ in 0..millis / 10 {
        sleep(10);
        (0..10).try_for_each(|_| ep.progress().map(drop))?;
    }
    Ok(())
}

pub fn other(ep: &Endpoint) -> Rank {
    Rank(1 - ep.rank().0)
}
