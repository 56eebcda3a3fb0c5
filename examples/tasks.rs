//! Counts primes in ranges of uneven cost, balanced by a work queue, and survives a worker's death.
//!
//! ```text
//! cargo build --release --bins --example tasks
//! target/release/nearwire run -n 4 --keep-going -- target/release/examples/tasks --kill 2
//! ```
//!
//! Rank 0 feeds the queue and collects the answers, and works too. A worker that dies takes its task
//! with it, so rank 0 then queues again whatever is unanswered, and ignores repeated answers.

use std::collections::{BTreeSet, VecDeque};

use anyhow::{Result, ensure};
use clap::Parser;
use nearwire::{Endpoint, Error, Rank, Source, Tag, WorkQueue};
use rustix::process::{Signal, getpid, kill_process};

/// Count primes on the ranks of one node, which take their tasks from a shared queue
#[derive(Parser)]
struct Options {
    /// Count the primes below this
    #[arg(long, default_value_t = 20_000_000)]
    below: u32,
    /// Have this worker killed as soon as it has taken a task
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u32).range(1..))]
    kill: Option<u32>,
}

/// The start and end of a range.
type Task = [u32; 2];

const ANSWER: Tag = Tag(1);
const CAPACITY: usize = 64;

fn main() -> Result<()> {
    let options = Options::parse();
    let mut ep = Endpoint::from_env()?;
    ensure!(ep.node()?.size() == ep.size(), "a work queue joins the ranks of one node only");
    let queue = ep.work_queue(CAPACITY)?;
    match ep.rank() {
        Rank(0) => lead(&mut ep, queue, options.below),
        Rank(rank) => work(&mut ep, queue, options.kill == Some(rank)),
    }
}

fn work(ep: &mut Endpoint, mut queue: WorkQueue<Task>, doomed: bool) -> Result<()> {
    queue.finish_pushing();
    while let Some(task @ [start, end]) = queue.pop(ep)? {
        if doomed {
            kill_process(getpid(), Signal::KILL)?;
        }
        match ep.send(Rank(0), ANSWER, &[start, end, count_primes(task)]) {
            // This was a repeated task, and rank 0 has all that it needs.
            Err(Error::PeerClosed { .. }) => break,
            sent => sent?,
        }
    }
    Ok(())
}

fn lead(ep: &mut Endpoint, mut queue: WorkQueue<Task>, below: u32) -> Result<()> {
    let mut waiting: VecDeque<Task> = tasks(below).collect();
    let mut unanswered = BTreeSet::new();
    let (mut primes, mut done_by) = (0, vec![0; ep.size() as usize]);
    while !(waiting.is_empty() && unanswered.is_empty()) {
        while let Some(task) = waiting.front()
            && queue.try_push(task)?
        {
            unanswered.extend(waiting.pop_front());
        }
        let (rank, task, count) = match queue.try_pop()? {
            Some(task) => (ep.rank(), task, count_primes(task)),
            None if !waiting.is_empty() => continue,
            None => match next_answer(ep) {
                Err(Error::PeerFailed(failure)) => {
                    println!("{failure}; queueing {} tasks again", unanswered.len());
                    waiting.extend(&unanswered);
                    continue;
                }
                answer => answer?,
            },
        };
        if unanswered.remove(&task) {
            primes += count;
            done_by[rank.0 as usize] += 1;
        }
    }
    println!("tasks done by each rank: {done_by:?}");
    println!("{primes} primes below {below}");
    Ok(())
}

fn next_answer(ep: &mut Endpoint) -> nearwire::Result<(Rank, Task, u32)> {
    let mut answer = [0u32; 3];
    let status = ep.recv(Source::Any, ANSWER, &mut answer)?;
    let [start, end, count] = answer;
    Ok((status.source, [start, end], count))
}

/// Ranges from 500 to 64,000 numbers wide, in turn.
fn tasks(below: u32) -> impl Iterator<Item = Task> {
    (0..8).cycle().scan(0u32, move |next, doublings| {
        let start = *next;
        *next = start.saturating_add(500 << doublings).min(below);
        (start < below).then_some([start, *next])
    })
}

fn count_primes([start, end]: Task) -> u32 {
    let is_prime = |&n: &u32| (2..=n.isqrt()).all(|divisor| n % divisor != 0);
    (start.max(2)..end).filter(is_prime).count() as u32
}
