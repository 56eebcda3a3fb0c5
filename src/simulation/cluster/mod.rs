//! Whole jobs of real [`Endpoint`]s in one process, with a virtual clock. A seed replays a run exactly.
//!
//! Each rank is a [`thread`], and the [`scheduler`] runs one thread at a time. Ranks of one node talk
//! through the real shared-memory transport, and the others through a simulated [`network`]. Waits,
//! timeouts and ticks take no real time, so a hang shows at once, as the clock passing its limit.

mod circles;
mod left_out;
pub mod network;
mod other_families;
mod programs;
mod recovery;
mod revocation;
mod scenario;
mod scheduler;
mod tests;
pub mod thread;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fastrand::Rng;

use self::network::Switch;
use self::scheduler::{End, Scheduler};
use crate::bootstrap::{self, Bootstrap};
use crate::{Endpoint, Settings};

/// A job to simulate.
pub struct Cluster {
    /// Decides the order of the threads, and how the network behaves.
    pub seed: u64,
    pub ranks: u32,
    /// Ranks are dealt to the nodes in turn.
    pub nodes: u32,
    pub settings: Settings,
    /// A job that takes more virtual time than this has hung.
    pub limit: Duration,
}

/// A run in which every rank has succeeded.
#[derive(Debug, PartialEq)]
pub struct Run<R> {
    /// By rank.
    pub outcomes: Vec<R>,
    pub elapsed: Duration,
    /// A hash of which thread ran when.
    pub fingerprint: u64,
}

/// What the threads of a run share.
struct Shared {
    seed: u64,
    scheduler: Scheduler,
    switch: Switch,
    is_crowded: bool,
}

impl Cluster {
    /// Runs `body` on each rank. The threads of a job that hangs are left behind, asleep.
    pub fn run<R: Send + 'static>(
        &self,
        body: impl Fn(Endpoint) -> anyhow::Result<R> + Clone + Send + 'static,
    ) -> anyhow::Result<Run<R>> {
        let mut rng = Rng::with_seed(self.seed);
        let shared = Arc::new(Shared {
            seed: self.seed,
            scheduler: Scheduler::new(rng.u64(..), self.ranks, self.limit),
            switch: Switch::new(rng.fork(), self.ranks),
            is_crowded: rng.bool(),
        });
        let mut threads = Vec::new();
        for bootstrap in bootstrap::threads(self.ranks) {
            let (rank, body) = (bootstrap.rank(), body.clone());
            let settings = self.settings.clone().node((rank.0 % self.nodes).to_string());
            let join = move || Endpoint::with_bootstrap(settings, Box::new(bootstrap));
            threads.push(thread::start_rank(shared.clone(), rank, join, move |ep| body(ep?)));
        }

        let (elapsed, fingerprint) = match shared.scheduler.await_end() {
            End::Finished { elapsed, fingerprint } => (elapsed, fingerprint),
            End::Hung(description) => bail!("the job hangs: {description}"),
        };
        let (mut outcomes, mut errors) = (Vec::new(), Vec::new());
        for (rank, thread) in threads.into_iter().enumerate() {
            match thread.join().ok().context("it has panicked").and_then(|outcome| outcome) {
                Ok(outcome) => outcomes.push(outcome),
                Err(error) => errors.push(format!("rank {rank}: {error:#}")),
            }
        }
        if !errors.is_empty() {
            bail!(errors.join("\n"));
        }
        Ok(Run { outcomes, elapsed, fingerprint })
    }
}
