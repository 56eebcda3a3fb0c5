//! Watches a running job: answers its PMI requests, notes how each rank ends, and ends the rest.
#![forbid(unsafe_code)]

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};

use super::lifeline::{Interrupt, Signals};
use super::pmi::{MAX_LINE, Replies, Server};
use super::spawn::spawn;
use super::{Options, placement};
use crate::complain;

/// How long the other ranks have to notice a failure and say what it meant to them.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// How long a rank has between a request to stop and SIGKILL.
const TIME_TO_STOP: Duration = Duration::from_secs(3);

struct Rank {
    /// Until it has been waited for.
    process: Option<Pid>,
    socket: Option<UnixStream>,
    /// The start of its next request.
    unread: Vec<u8>,
}

pub struct Job {
    ranks: Vec<Rank>,
    server: Server,
    keep_going: bool,
    status: u8,
    /// Whether the ranks have been told to stop, after which their ends are no news.
    stopping: bool,
    /// What to send the remaining ranks, and when.
    next_signal: Option<(Instant, Signal)>,
}

impl Job {
    pub fn start(options: &Options) -> Result<Self> {
        let size = options.ranks as usize;
        let mut cpus = placement::plan(size, options.pin).into_iter();
        let start = |rank| {
            let (process, socket) = spawn(options, rank, cpus.next())?;
            Ok(Rank { process: Some(process), socket: Some(socket), unread: Vec::new() })
        };
        Ok(Self {
            ranks: (0..options.ranks).map(start).collect::<Result<_>>()?,
            server: Server::new(size),
            keep_going: options.keep_going,
            status: 0,
            stopping: false,
            next_signal: None,
        })
    }

    pub fn watch(mut self, signals: &Signals) -> Result<ExitCode> {
        while self.ranks.iter().any(|rank| rank.process.is_some()) {
            let (signalled, talking) = self.wait(signals)?;
            talking.into_iter().for_each(|rank| self.serve(rank));
            if signalled {
                if let Some(interrupt) = signals.next()? {
                    self.interrupt(interrupt);
                }
                self.reap();
            }
            if let Some((_, signal)) = self.next_signal.take_if(|(due, _)| *due <= Instant::now()) {
                if !self.stopping {
                    complain("ending the other ranks (--keep-going would let them finish)");
                }
                self.stop(Some(signal));
            }
        }
        Ok(ExitCode::from(self.status))
    }

    /// Returns whether a signal is pending, and which ranks' sockets are readable.
    fn wait(&self, signals: &Signals) -> Result<(bool, Vec<usize>)> {
        let sockets = self.ranks.iter().enumerate();
        let sockets = sockets.filter_map(|(at, rank)| Some((at, rank.socket.as_ref()?.as_fd())));
        let (ranks, fds): (Vec<_>, Vec<_>) = sockets.unzip();
        let fds = [signals.as_fd()].into_iter().chain(fds);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = match self.next_signal {
            Some((due, _)) => due.saturating_duration_since(Instant::now()).try_into()?,
            None => PollTimeout::NONE,
        };
        match poll(&mut fds, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = |fd: &PollFd| fd.any() != Some(false);
        let talking = ranks.into_iter().zip(&fds[1..]).filter(|(_, fd)| ready(fd));
        Ok((ready(&fds[0]), talking.map(|(rank, _)| rank).collect()))
    }

    fn serve(&mut self, index: usize) {
        let rank = &mut self.ranks[index];
        let Some(socket) = &mut rank.socket else { return };
        let mut bytes = [0; MAX_LINE];
        match socket.read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Ok(0) | Err(_) => return self.hang_up(index),
            Ok(len) => rank.unread.extend(&bytes[..len]),
        }
        while let Some(end) = self.ranks[index].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = self.ranks[index].unread.drain(..=end).collect();
            let replies = self.server.request(index, &String::from_utf8_lossy(&line));
            self.send(replies);
        }
        if self.ranks[index].unread.len() > MAX_LINE {
            complain(format_args!("rank {index} sent a PMI request of over {MAX_LINE} bytes"));
            self.hang_up(index);
        }
    }

    /// A client waits for each reply, so a socket without room for one is not a client's.
    fn send(&mut self, replies: Replies) {
        for (rank, line) in replies {
            let Some(socket) = &mut self.ranks[rank].socket else { continue };
            if socket.write_all(line.as_bytes()).is_err() {
                self.hang_up(rank);
            }
        }
    }

    fn hang_up(&mut self, rank: usize) {
        self.ranks[rank].socket = None;
        let replies = self.server.leave(rank);
        self.send(replies);
    }

    fn reap(&mut self) {
        while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
            let process = Some(Pid::from_raw(process.as_raw_nonzero().get()));
            // Any other process is an orphan that a rank left.
            if let Some(rank) = self.ranks.iter().position(|rank| rank.process == process) {
                self.ranks[rank].process = None;
                self.judge(rank, status);
                self.hang_up(rank);
            }
        }
    }

    fn judge(&mut self, rank: usize, status: WaitStatus) {
        let (code, fate) = match (status.exit_status(), status.terminating_signal()) {
            _ if self.stopping => return,
            (Some(code @ 1..), _) => (code, format!("exited with status {code}")),
            (_, Some(number)) => match Signal::try_from(number) {
                Ok(signal) => (128 + number, format!("was killed by {signal} (signal {number})")),
                Err(_) => (128 + number, format!("was killed by signal {number}")),
            },
            _ => return,
        };
        complain(format_args!("rank {rank} {fate}"));
        // The highest, because a crash outranks the errors that it causes in other ranks.
        self.status = self.status.max(code as u8);
        if !self.keep_going {
            self.next_signal.get_or_insert((Instant::now() + TIME_TO_NOTICE, Signal::SIGTERM));
        }
    }

    fn interrupt(&mut self, Interrupt { signal, from_terminal }: Interrupt) {
        if !self.stopping {
            self.status = 128 + signal as u8;
            self.stop((!from_terminal).then_some(signal));
        }
    }

    fn stop(&mut self, signal: Option<Signal>) {
        for process in self.ranks.iter().filter_map(|rank| rank.process) {
            let _ = kill(process, signal);
        }
        self.stopping = true;
        self.next_signal = Some((Instant::now() + TIME_TO_STOP, Signal::SIGKILL));
    }
}
