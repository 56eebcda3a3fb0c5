//! A tokio service with many calls in flight, timeouts, and a worker whose death is an error to its
//! callers.
//!
//! ```text
//! cargo build --release --bins --example rpc
//! target/release/nearwire run -n 4 --keep-going -- target/release/examples/rpc --kill 2
//! ```
//!
//! Every rank serves, and rank 0 also calls, from many tasks. A call's number is the tag of its
//! answer, so each task receives its own, and nothing has to sort the answers out.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use futures_lite::StreamExt;
use nearwire::{AsyncEndpoint, Endpoint, Error, Rank, Source, Tag};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Call a service on every rank from many tasks at once, and check the answers
#[derive(Parser)]
struct Options {
    /// How many tasks make calls
    #[arg(long, default_value_t = 1000)]
    tasks: u64,
    /// How many calls each task makes
    #[arg(long, default_value_t = 100)]
    calls: u64,
    /// Have this worker killed in the middle of its work
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u32).range(1..))]
    kill: Option<u32>,
}

#[derive(Serialize, Deserialize)]
enum Call {
    /// Is answered with the sum.
    Add(Vec<u64>),
    /// Is answered with zero, after this long.
    Nap(Duration),
    Stop,
}

const CALL: Tag = Tag(0);
const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let ep = Endpoint::from_env()?.into_tokio()?;
    let lifespan = (options.kill == Some(ep.rank().0)).then_some(options.tasks);
    let lead = async { if ep.rank() == Rank(0) { lead(&ep, &options).await } else { Ok(()) } };
    tokio::try_join!(serve(&ep, lifespan), lead)?;
    Ok(ep.close()?)
}

/// Answers calls until it is told to stop, or is killed after `lifespan` of them.
async fn serve(ep: &AsyncEndpoint, lifespan: Option<u64>) -> Result<()> {
    let mut calls = ep.values::<(u64, Call)>(Source::Any, CALL);
    let mut served = 0;
    while let Some(next) = calls.next().await {
        let ((number, call), status) = match next {
            // Without its callers a worker has no purpose, but it can do without other workers.
            Err(Error::PeerFailed(failure)) if failure.rank != Rank(0) => continue,
            next => next?,
        };
        served += 1;
        if lifespan == Some(served) {
            kill_process(getpid(), Signal::KILL)?;
        }
        match call {
            Call::Add(terms) => {
                ep.send_value(status.source, Tag(number), &terms.iter().sum::<u64>()).await?;
            }
            Call::Nap(time) => {
                let ep = ep.clone();
                tokio::spawn(async move {
                    sleep(time).await;
                    ep.send_value(status.source, Tag(number), &0u64).await
                });
            }
            Call::Stop => break,
        }
    }
    Ok(())
}

/// Gives the answer, or `None` if that takes longer than `limit`.
async fn call(
    ep: &AsyncEndpoint,
    worker: Rank,
    call: Call,
    limit: Duration,
) -> nearwire::Result<Option<u64>> {
    static NEXT: AtomicU64 = AtomicU64::new(CALL.0 + 1);
    let number = NEXT.fetch_add(1, Relaxed);
    ep.send_value(worker, CALL, &(number, call)).await?;
    match timeout(limit, ep.recv_value(worker, Tag(number))).await {
        Ok(answer) => Ok(Some(answer?.0)),
        Err(_) => {
            // A dropped receive loses no message, so the late answer would stay queued for ever.
            let ep = ep.clone();
            tokio::spawn(async move { ep.recv_value::<u64>(worker, Tag(number)).await });
            Ok(None)
        }
    }
}

/// Makes `calls` calls, each to the next worker that is alive. Gives how many it had to repeat.
async fn caller(ep: AsyncEndpoint, task: u64, calls: u64) -> Result<u64> {
    let (mut workers, mut repeated) = ((0..ep.size()).map(Rank).collect::<Vec<_>>(), 0);
    for nth in 0..calls {
        let answer = loop {
            let worker = workers[(task + nth) as usize % workers.len()];
            match call(&ep, worker, Call::Add(vec![task, nth]), PATIENCE).await {
                Err(Error::PeerFailed(_)) => workers.retain(|&other| other != worker),
                answer => break answer?,
            }
            repeated += 1;
        };
        ensure!(answer == Some(task + nth), "{task} + {nth} was answered with {answer:?}");
    }
    Ok(repeated)
}

async fn lead(ep: &AsyncEndpoint, &Options { tasks, calls, .. }: &Options) -> Result<()> {
    let (nap, last) = (Duration::from_secs(1), Rank(ep.size() - 1));
    match call(ep, last, Call::Nap(nap), nap / 100).await? {
        None => println!("a slow call timed out"),
        Some(_) => bail!("a slow call was answered too soon"),
    }

    let started = Instant::now();
    let callers: JoinSet<_> = (0..tasks).map(|task| caller(ep.clone(), task, calls)).collect();
    let repeated = callers.join_all().await.into_iter().sum::<Result<u64>>()?;
    println!("{} calls were answered rightly in {:.1?}", tasks * calls, started.elapsed());
    for failure in ep.failures()? {
        println!("{failure}; {repeated} calls went to other workers");
    }

    for worker in (0..ep.size()).map(Rank) {
        match ep.send_value(worker, CALL, &(0u64, Call::Stop)).await {
            Err(Error::PeerFailed(_)) => {}
            sent => sent?,
        }
    }
    Ok(())
}
