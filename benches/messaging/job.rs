//! The processes of a benchmark. Rank 1 does the other half of each row; the rest stay idle.

use std::env;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::Duration;

use nearwire::{Endpoint, Group, Rank, Settings, Tag};
use nearwire_cli::bench::{Pair, Row};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use crate::interruption;

/// As text: a row and a count of repeats, or [`INTERRUPT`], or nothing, which ends the job.
const ORDER: Tag = Tag(u64::MAX - 1);
const HELLO: Tag = Tag(u64::MAX - 2);
const INTERRUPT: &str = "interrupt";

/// What this process was allowed before it pinned itself.
static CPUS: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap());

/// How many ranks share rank 0's node, and how many are on another.
#[derive(Clone, Copy)]
pub struct Shape {
    pub local: u32,
    pub remote: u32,
}

/// Starts on first use, so that a benchmark that is filtered out costs nothing.
pub struct Job {
    shape: Shape,
    running: Option<Running>,
}

pub struct Running {
    endpoint: Endpoint,
    pair: Group,
    others: Vec<Child>,
    _rendezvous: TempDir,
}

impl Job {
    pub fn new(shape: Shape) -> Self {
        Self { shape, running: None }
    }

    pub fn started(&mut self) -> &mut Running {
        self.running.get_or_insert_with(|| start(self.shape))
    }
}

impl Running {
    /// The seconds for each thing that `row` counts.
    pub fn time(&mut self, row: Row, repeats: u64) -> f64 {
        self.endpoint.send(Rank(1), ORDER, format!("{row} {repeats}").as_bytes()).unwrap();
        row.time(&mut Pair::new(&mut self.endpoint, self.pair.clone()), repeats).unwrap()
    }

    /// How long a message from rank 2 waits before rank 0, busy with rank 1, takes it in.
    pub fn interrupt(&mut self) -> Duration {
        for rank in [Rank(2), Rank(1)] {
            self.endpoint.send(rank, ORDER, INTERRUPT.as_bytes()).unwrap();
        }
        interruption::run(&mut self.endpoint).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for rank in 1..self.endpoint.size() {
            self.endpoint.send(Rank(rank), ORDER, b"").unwrap();
        }
        while self.others.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
            self.endpoint.progress().unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(self.others.iter_mut().all(|child| child.wait().unwrap().success()));
    }
}

fn start(Shape { local, remote }: Shape) -> Running {
    sched_setaffinity(None, &CPUS).unwrap();
    let (size, rendezvous) = (local + remote, TempDir::new().unwrap());
    let spawn = |rank: u32| {
        Command::new(env::current_exe().unwrap())
            .env("NEARWIRE_RENDEZVOUS", rendezvous.path())
            .env("NEARWIRE_SIZE", size.to_string())
            .env("NEARWIRE_RANK", rank.to_string())
            .env("NEARWIRE_NODE", if rank < local { "near" } else { "far" })
            .spawn()
            .unwrap()
    };
    let others = (1..size).map(spawn).collect();

    let settings = Settings::from_env().unwrap().rendezvous(rendezvous.path());
    let (endpoint, pair) = join(settings.size(size).rank(0).node("near"));
    Running { endpoint, pair, others, _rendezvous: rendezvous }
}

/// Joins the job, pins the two ranks that work, and connects them to all the others. Gives their group.
fn join(settings: Settings) -> (Endpoint, Group) {
    let mut endpoint = Endpoint::new(settings.interface("lo")).unwrap();
    let (rank, size) = (endpoint.rank(), endpoint.size());
    if rank.0 < 2 {
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| CPUS.is_set(cpu));
        let mut own = CpuSet::new();
        own.set(cpus.nth(rank.index()).expect("a benchmark needs two CPUs"));
        sched_setaffinity(None, &own).unwrap();
    }
    for peer in (0..size).map(Rank).filter(|&peer| peer != rank && peer.min(rank).0 < 2) {
        endpoint.send_recv(peer, HELLO, &0u8, peer, HELLO, &mut 0u8).unwrap();
    }
    let pair = endpoint.split(&endpoint.world(), (rank.0 < 2).into(), 0).unwrap();
    (endpoint, pair)
}

pub fn serve_if_started_as_a_rank() -> bool {
    if env::var_os("NEARWIRE_RANK").is_none() {
        return false;
    }
    let (mut endpoint, pair) = join(Settings::from_env().unwrap());
    loop {
        let order = String::from_utf8(endpoint.recv_vec(Rank(0), ORDER).unwrap().0).unwrap();
        if let Some((row, repeats)) = order.split_once(' ') {
            let (row, repeats): (Row, _) = (row.parse().unwrap(), repeats.parse().unwrap());
            row.time(&mut Pair::new(&mut endpoint, pair.clone()), repeats).unwrap();
        } else if order == INTERRUPT {
            interruption::run(&mut endpoint).unwrap();
        } else {
            return true;
        }
    }
}
