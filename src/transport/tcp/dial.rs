//! Connecting to a listener, with retries. Only the peer's kernel has to answer.
#![forbid(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::{getpeername, sockopt};

use super::socket::{Socket, is_shortage};
use crate::Settings;

/// How long to try a host that does not answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    /// For each attempt.
    pub timeout: Duration,
    pub retries: u32,
}

impl From<&Settings> for Patience {
    fn from(settings: &Settings) -> Self {
        Self { timeout: settings.connect_timeout, retries: settings.connect_retries }
    }
}

/// How a dial ended.
pub(crate) enum Answer {
    Connected(Socket),
    /// The host is there, and nothing listens.
    Refused,
    /// With what the attempts met.
    Unreachable(String),
}

pub(crate) struct Dial {
    pub to: SocketAddr,
    patience: Patience,
    socket: Option<Socket>,
    attempts: u32,
    /// When the latest attempt began.
    began: Option<Instant>,
    last_error: Option<io::Error>,
}

impl Dial {
    pub fn new(to: SocketAddr, patience: Patience) -> Self {
        Self { to, patience, socket: None, attempts: 0, began: None, last_error: None }
    }

    /// Whether the first attempt has failed.
    pub fn is_slow(&self) -> bool {
        self.attempts > 1 || self.last_error.is_some()
    }

    /// Whether it is this process that lacks descriptors or memory, which says nothing of the host.
    pub fn is_starved(&self) -> bool {
        self.last_error.as_ref().is_some_and(is_shortage)
    }

    pub fn limit_retries(&mut self, most: u32) {
        self.patience.retries = self.patience.retries.min(most);
    }

    /// Waits for the attempt under way to end, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        if let Some(socket) = self.socket.as_ref().filter(|_| !limit.is_zero()) {
            socket.is_ready(PollFlags::OUT, limit);
        }
    }

    /// Does what is due, without waiting. An attempt is looked at before it is timed out, so it
    /// does not matter how long ago the last call was. One that finds no descriptor is not counted.
    pub fn advance(&mut self, now: Instant) -> Option<Answer> {
        if let Some(answer) = self.check() {
            return Some(answer);
        }
        let Patience { timeout, retries } = self.patience;
        if self.began.is_some_and(|began| now.saturating_duration_since(began) < timeout) {
            return None;
        }
        if self.attempts > retries {
            let met = self.last_error.as_ref().map_or("no answer".into(), io::Error::to_string);
            let attempts = self.attempts;
            return Some(Answer::Unreachable(format!(
                "{met} in {attempts} attempts of {timeout:?}"
            )));
        }
        self.socket = None;
        self.last_error.take_if(|error| is_shortage(error));
        let connecting = Socket::connect(self.to);
        if !connecting.as_ref().is_err_and(is_shortage) {
            (self.attempts, self.began) = (self.attempts + 1, Some(now));
        }
        match connecting {
            Ok(socket) => self.socket = Some(socket),
            Err(error) => return self.failed(error),
        }
        self.check()
    }

    fn check(&mut self) -> Option<Answer> {
        let socket = self.socket.take()?;
        if getpeername(&socket).is_ok() {
            // The kernel may pick a local port that has just fallen free, and connect it to itself.
            let echo = socket.local_address().is_ok_and(|local| local == self.to);
            return Some(if echo { Answer::Refused } else { Answer::Connected(socket) });
        }
        if let Err(error) | Ok(Err(error)) = sockopt::socket_error(&socket) {
            return self.failed(error.into());
        }
        self.socket = Some(socket);
        None
    }

    fn failed(&mut self, error: io::Error) -> Option<Answer> {
        let refused = error.kind() == io::ErrorKind::ConnectionRefused;
        self.last_error = Some(error);
        refused.then_some(Answer::Refused)
    }
}
