//! Sees to it that no process of a job outlives the launcher, even if that is killed outright.
//!
//! The launcher is two processes: a front, which the user started, and its child, the supervisor,
//! which starts the ranks. Both adopt orphans. The supervisor kills what is left of the job when it
//! ends, and the front does so if the supervisor is killed.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use nix::libc::SI_KERNEL;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

/// A request to stop.
#[derive(Clone, Copy)]
pub struct Interrupt {
    pub signal: Signal,
    /// Whether a terminal sent it, to the whole process group.
    pub from_terminal: bool,
}

/// The signals that reach the supervisor. Its descriptor is readable when there is one.
pub struct Signals {
    queue: SignalFd,
    front: Pid,
}

impl Signals {
    /// Waits for a signal. Any but an interrupt gives `None`, and means that a child may have ended.
    pub fn next(&self) -> Result<Option<Interrupt>> {
        let info = self.queue.read_signal()?.context("no signal to read")?;
        if self.front != getpid() && self.front != getppid() {
            bail!("the launcher was killed, so the job ends");
        }
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let interrupt = Interrupt { signal, from_terminal: info.ssi_code == SI_KERNEL };
        Ok(matches!(signal, Signal::SIGINT | Signal::SIGTERM).then_some(interrupt))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// Runs `job` in the supervisor. Both processes return, with the same status.
pub fn supervise(job: impl FnOnce(&Signals) -> Result<ExitCode>) -> Result<ExitCode> {
    // SAFETY: no handler is installed. An inherited SIG_IGN would discard the ranks' statuses.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let mut watched = SigSet::from(Signal::SIGCHLD);
    watched.extend([Signal::SIGINT, Signal::SIGTERM].into_iter().filter(|&it| !is_ignored(it)));
    watched.thread_block()?;
    let queue = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    let signals = Signals { queue, front: getpid() };
    prctl::set_child_subreaper(true)?;
    // A shell's children stay across exec, such as the reader in `> >(tee log)`.
    let inherited: Vec<_> = children().collect();
    // SAFETY: the process has one thread, so the child may do anything.
    match unsafe { fork() }.context("cannot start the job's supervisor")? {
        ForkResult::Parent { child } => relay(&signals, child).inspect_err(|_| sweep(&inherited)),
        ForkResult::Child => {
            // These end the front, and the supervisor must live to clean up.
            SigSet::from_iter([Signal::SIGHUP, Signal::SIGQUIT]).thread_block()?;
            prctl::set_child_subreaper(true)?;
            prctl::set_pdeathsig(Signal::SIGCHLD)?;
            // The front may have died already: have the first wait look.
            kill(getpid(), Signal::SIGCHLD)?;
            let outcome = catch_unwind(AssertUnwindSafe(|| job(&signals)));
            sweep(&[]);
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }
}

/// A script's background jobs ignore SIGINT, but a blocked signal is queued even so.
fn is_ignored(which: Signal) -> bool {
    // SAFETY: no handler is installed.
    let ignored = matches!(unsafe { signal(which, SigHandler::SigDfl) }, Ok(SigHandler::SigIgn));
    // SAFETY: as above.
    ignored && unsafe { signal(which, SigHandler::SigIgn) }.is_ok()
}

/// The front's whole life: passes interrupts on until the supervisor ends.
fn relay(signals: &Signals, supervisor: Pid) -> Result<ExitCode> {
    loop {
        if let Some(Interrupt { signal, from_terminal: false }) = signals.next()? {
            kill(supervisor, signal)?;
        }
        match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(_, status) => return Ok(ExitCode::from(status as u8)),
            WaitStatus::Signaled(_, signal, _) => bail!("the job's supervisor got {signal}"),
            _ => {}
        }
    }
}

/// Kills all children but the `spared`. Each death hands this process the next generation.
fn sweep(spared: &[Pid]) {
    loop {
        let doomed = children().filter(|child| !spared.contains(child));
        let killed: Vec<_> = doomed.filter(|&child| kill(child, Signal::SIGKILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = waitpid(child, None);
        }
    }
}

/// This process's children. An id stays theirs until this process waits for it.
fn children() -> impl Iterator<Item = Pid> {
    let list = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    let ids: Vec<_> = list.split_whitespace().filter_map(|id| id.parse().ok()).collect();
    // /proc may number processes for another PID namespace; waiting tells which ids are ours.
    let ours = |&id: &Pid| {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(id), peek) != Err(nix::Error::ECHILD)
    };
    ids.into_iter().map(Pid::from_raw).filter(ours)
}
