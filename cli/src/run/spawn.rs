//! Starts one rank, with its environment, its CPUs and its end of a PMI socket.

use std::env;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::Options;

/// Returns the rank's process and the launcher's end of its socket.
pub fn spawn(options: &Options, rank: u32, cpus: Option<CpuSet>) -> Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()
        .with_context(|| format!("no socket for rank {rank} (each needs one: see ulimit -n)"))?;
    ours.set_nonblocking(true)?;

    let program = &options.command[0];
    let mut command = Command::new(program);
    command
        .args(&options.command[1..])
        .env("PMI_FD", theirs.as_raw_fd().to_string())
        .env("PMI_RANK", rank.to_string())
        .env("PMI_SIZE", options.ranks.to_string());
    // These describe a job with no launcher, and would override this one.
    for variable in ["NEARWIRE_RENDEZVOUS", "NEARWIRE_RANK", "NEARWIRE_SIZE"] {
        command.env_remove(variable);
    }
    if rank > 0 {
        command.stdin(Stdio::null());
    }
    if let Some(nodes) = options.nodes {
        let node = u64::from(rank) * u64::from(nodes) / u64::from(options.ranks);
        command.env("NEARWIRE_NODE", format!("node{node}"));
        if env::var_os("NEARWIRE_INTERFACE").is_none_or(|name| name.is_empty()) {
            command.env("NEARWIRE_INTERFACE", "lo");
        }
    }

    let prepare = move || {
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if let Some(cpus) = &cpus {
            sched_setaffinity(Pid::from_raw(0), cpus)?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` only makes system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
    let child = command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
    Ok((Pid::from_raw(child.id() as i32), ours))
}
