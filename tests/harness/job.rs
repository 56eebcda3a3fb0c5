//! Both halves of a test's job: starting and judging it, and being one of its ranks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use nearwire::{Endpoint, Rank, Result, Tag};
use tempfile::TempDir;

use super::cue;
use super::process::{Ended, NEARWIRE, Running};

/// How a job's ranks are connected.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Shm,
    /// Each rank is a node.
    Fabric,
    /// Two nodes, the first with the larger half of the ranks.
    Mixed,
    /// As `Shm`, and every message waits for its receive.
    ShmRendezvous,
    /// As `Fabric`, and every message waits for its receive.
    FabricRendezvous,
}

/// This process's rank, if it is one.
pub fn rank() -> Option<Rank> {
    env::var_os(cue::DIRECTORY)?;
    Some(Rank(env::var("PMI_RANK").unwrap().parse().unwrap()))
}

pub fn has_passed(ended: &Ended, rank: u32) -> bool {
    ended.stdout.contains(&format!("rank {rank} passed\n"))
}

pub struct Job {
    layout: Layout,
    variables: Vec<(&'static str, OsString)>,
    /// What runs the launcher.
    wrapper: Vec<String>,
    keep_going: bool,
    cues: Option<TempDir>,
}

impl Job {
    pub fn new(layout: Layout) -> Self {
        let cues = rank().is_none().then(|| TempDir::new().unwrap());
        let job = Self { layout, variables: vec![], wrapper: vec![], keep_going: false, cues };
        // Should a test hang, its output says where.
        let job = job.set("NEARWIRE_STALL_REPORT", "20s");
        if job.is_eager() { job } else { job.set("NEARWIRE_EAGER_LIMIT", "0") }
    }

    /// Whether a short message is sent before its receive is posted.
    pub fn is_eager(&self) -> bool {
        !matches!(self.layout, Layout::ShmRendezvous | Layout::FabricRendezvous)
    }

    /// Whether all ranks are on one node.
    pub fn is_local(&self) -> bool {
        matches!(self.layout, Layout::Shm | Layout::ShmRendezvous)
    }

    /// Sets an environment variable for the ranks.
    pub fn set(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// Has a command such as `prlimit` start the launcher.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper = wrapper.iter().map(|&word| word.into()).collect();
        self
    }

    pub fn keep_going(mut self) -> Self {
        self.keep_going = true;
        self
    }

    /// A directory that lasts as long as the job, and has nothing in it but its cues.
    pub fn directory(&self) -> PathBuf {
        self.cues.as_ref().map_or_else(cue::directory, |cues| cues.path().into())
    }

    /// Gives the ranks a [`cue`] from outside the job.
    pub fn give(&self, cue: &str) {
        std::fs::write(self.directory().join(cue), "").unwrap();
    }

    /// Runs `body` on each rank. All must get through it, and none closes until all have.
    pub fn all(self, ranks: u32, body: impl FnOnce(&mut Endpoint) -> Result<()>) -> Ended {
        self.run(ranks, &[], |mut ep| {
            body(&mut ep)?;
            ep.barrier(&ep.world())?;
            ep.close()
        })
    }

    /// Runs a scenario of two parts, each of which is given the rank that plays the other. In a
    /// mixed job, one endpoint receives from a local sender, and then again from a remote one.
    pub fn pair(
        self,
        sender: impl FnOnce(&mut Endpoint, Rank) -> Result<()>,
        mut receiver: impl FnMut(&mut Endpoint, Rank) -> Result<()>,
    ) {
        let ranks = if self.layout == Layout::Mixed { 3 } else { 2 };
        self.all(ranks, |ep| {
            let (stage, turn) = (ep.duplicate(&ep.world())?, Tag(0));
            if ep.rank() == Rank(0) {
                for peer in (1..ranks).map(Rank) {
                    ep.ssend(stage.at(peer), turn, b"")?;
                    receiver(ep, peer)?;
                    cue::poll_until(ep, "the sender is done")?;
                }
            } else {
                ep.recv_vec::<u8>(stage.at(Rank(0)), turn)?;
                sender(ep, Rank(0))?;
                cue::give("the sender is done");
            }
            // Until now, a sender that has had its turn sends nothing.
            ep.broadcast::<u8>(&stage, Rank(0), &mut [])
        });
    }

    /// Runs `body` on each rank. All must get through it but the `doomed`, whom the rest outlive.
    pub fn run(
        self,
        ranks: u32,
        doomed: &[u32],
        body: impl FnOnce(Endpoint) -> Result<()>,
    ) -> Ended {
        self.run_unjoined(ranks, doomed, || body(Endpoint::from_env()?))
    }

    /// As [`run`](Self::run), with ranks that have yet to join the job.
    pub fn run_unjoined(
        self,
        ranks: u32,
        doomed: &[u32],
        body: impl FnOnce() -> Result<()>,
    ) -> Ended {
        let job = Self { keep_going: self.keep_going || !doomed.is_empty(), ..self };
        let ended = job.start(ranks, body).finish();
        let failed: Vec<_> = (0..ranks).filter(|&rank| !has_passed(&ended, rank)).collect();
        assert!(
            failed == doomed && (ended.code == Some(0)) == doomed.is_empty(),
            "ranks {failed:?} did not pass, and the status is {:?}\n{}",
            ended.code,
            ended.stderr
        );
        ended
    }

    /// Starts the job. In a rank, this runs `body` instead, and exits.
    pub fn start(&self, ranks: u32, body: impl FnOnce() -> Result<()>) -> Running {
        let Some(rank) = rank() else { return Running::start(&mut self.command(ranks)) };
        body().unwrap_or_else(|error| panic!("rank {rank}: {error}"));
        println!("rank {rank} passed");
        std::process::exit(0)
    }

    fn command(&self, ranks: u32) -> Command {
        let mut words = self.wrapper.iter().map(String::as_str).chain([NEARWIRE]);
        let mut command = Command::new(words.next().unwrap());
        // Pinned, the jobs of tests that run at once would all crowd the first CPUs.
        command.args(words).args(["run", "--pin", "none", "-n", &ranks.to_string()]);
        if !self.is_local() {
            let nodes = if self.layout == Layout::Mixed { 2 } else { ranks };
            command.args(["--nodes", &nodes.to_string()]);
        }
        command.args(self.keep_going.then_some("--keep-going"));
        command.arg("--").arg(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap()]);
        command.args(["--include-ignored", "--nocapture", "--quiet"]);
        command.envs(self.variables.iter().cloned()).stdin(std::process::Stdio::null());
        command.env(cue::DIRECTORY, self.directory());
        command
    }
}
