//! One established lifeline, and what has been heard on it.
#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt;

use super::socket::Socket;
use crate::Rank;
use crate::transport::fabric::wire::hello::{Farewell, Hello};

/// The next thing on a line.
pub(super) enum Heard {
    Hello(Hello),
    Farewell(Farewell),
    /// The other side ended the line without a farewell, or said something else.
    End,
    /// Keepalive gave up on the host.
    Silence,
}

pub(super) struct Line {
    pub socket: Socket,
    /// `None` for a caller that has not said hello.
    pub peer: Option<Rank>,
    partial: [u8; Hello::LEN],
    filled: usize,
}

impl Line {
    /// Has the kernel end the line within `host_timeout` of the host's last sign of life.
    pub fn new(socket: Socket, peer: Option<Rank>, host_timeout: Duration) -> io::Result<Self> {
        // The kernel counts in seconds, and judges only when a probe is due.
        let seconds = host_timeout.as_secs();
        let interval = (seconds / 10).clamp(1, 60);
        let limit = seconds.saturating_sub(interval + 1).max(1).saturating_mul(1000);
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs((seconds / 3).clamp(1, 600)))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(interval))?;
        sockopt::set_tcp_user_timeout(&socket, limit.min(i32::MAX as u64) as u32)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self { socket, peer, partial: [0; Hello::LEN], filled: 0 })
    }

    /// Reads up to the end of one message, without waiting.
    pub fn listen(&mut self) -> Option<Heard> {
        let len = if self.peer.is_some() { Farewell::LEN } else { Hello::LEN };
        while self.filled < len {
            match rustix::io::read(&self.socket, &mut self.partial[self.filled..len]) {
                Ok(0) | Err(Errno::CONNRESET | Errno::PIPE) => return Some(Heard::End),
                Ok(read) => self.filled += read,
                Err(Errno::AGAIN | Errno::INTR) => return None,
                Err(_) => return Some(Heard::Silence),
            }
        }
        self.filled = 0;
        let heard = match self.peer {
            Some(_) => self.partial.first_chunk().and_then(Farewell::decode).map(Heard::Farewell),
            None => Hello::decode(&self.partial).map(Heard::Hello),
        };
        Some(heard.unwrap_or(Heard::End))
    }
}
