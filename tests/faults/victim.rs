//! Stopping and killing ranks, and knowing the error that this gives the others.

use std::fmt::Debug;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, kill_process, pidfd_open, pidfd_send_signal,
};

use crate::harness::process::{Running, deadline, eventually};
use crate::prelude::*;

/// A rank's process, by a handle that cannot come to name another.
pub struct Victim(OwnedFd);

impl Victim {
    fn new(id: i32) -> Self {
        Self(pidfd_open(Pid::from_raw(id).unwrap(), PidfdFlags::empty()).unwrap())
    }

    /// Every rank's process. It is a collective, which returns once all have been found.
    pub fn all(ep: &mut Endpoint) -> Result<Vec<Self>> {
        let ids = ep.allgather(&ep.world(), &[getpid().as_raw_nonzero().get()])?;
        let all = ids.into_iter().map(Self::new).collect();
        ep.barrier(&ep.world()).map(|()| all)
    }

    /// Tells [`all_of`](Self::all_of), outside the job, that this rank is ready for the worst.
    pub fn report(rank: Rank) {
        println!("rank {rank} is process {}", std::process::id());
    }

    pub fn all_of(job: &Running, ranks: u32) -> Vec<Self> {
        let find = |rank| {
            let report = format!("rank {rank} is process ");
            let id = |line: &String| line.strip_prefix(&report)?.parse().ok();
            Self::new(eventually(&report, || job.lines(1).iter().find_map(id)))
        };
        (0..ranks).map(find).collect()
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.0, signal);
    }

    /// Returns once the process is dead.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.await_end();
    }

    pub fn await_end(&self) {
        assert!(self.ends_within(deadline()));
    }

    pub fn ends_within(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap();
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&limit)).unwrap() == 1
    }
}

/// Ends this process with no warning to anybody.
pub fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

/// Polls until this rank is killed.
pub fn await_death(ep: &mut Endpoint) -> Result<()> {
    cue::poll_until(ep, "a cue that nobody gives")
}

/// Asserts that an operation failed for the loss of `rank`, and names it and its host.
#[track_caller]
pub fn assert_lost(outcome: Result<impl Debug>, rank: Rank) {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    assert_fails!(outcome, Error::PeerFailed(_), &format!("rank {rank} on {host} failed: "));
}
