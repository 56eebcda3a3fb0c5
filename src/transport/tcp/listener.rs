//! The listeners, and the callers that have not yet shown the job key.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::poller::{CALLERS, Poller};
use super::socket::{Socket, is_shortage};
use crate::Rank;
use crate::transport::Job;
use crate::transport::wire::card::MAX_ADDRESSES;
use crate::transport::wire::hello;

/// The most callers that may stay without a hello. A peer that is turned away calls again.
const MAX_ANONYMOUS: usize = 128;

/// How long a listener's kernel keeps a silent caller out of the backlog.
const SILENT_CALL_SECONDS: i32 = 10;

pub(super) struct Listeners {
    pub sockets: Vec<(Socket, SocketAddr)>,
    /// The oldest first, with the part of its hello that has come.
    anonymous: VecDeque<(Socket, Vec<u8>)>,
    /// Whether the backlogs cannot hold a call from every rank.
    pub cramped: bool,
    /// Whether a caller waits because this process has no descriptor for it.
    pub starved: bool,
}

impl Listeners {
    pub fn open(ip: IpAddr, ranks: usize, poller: &Poller) -> io::Result<Self> {
        // A full backlog would make a busy rank look like a silent host, so it must hold the job.
        let backlog = std::fs::read_to_string("/proc/sys/net/core/somaxconn");
        let backlog = backlog.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(128usize);
        let count = (2 * ranks).div_ceil(backlog.max(1)).min(MAX_ADDRESSES);
        let sockets = (0..count).map(|_| Socket::listen(ip)).collect::<io::Result<Vec<_>>>()?;
        for (socket, _) in &sockets {
            socket.defer_silent_callers(SILENT_CALL_SECONDS)?;
            poller.watch(socket, CALLERS)?;
        }
        let cramped = count * backlog < ranks;
        Ok(Self { sockets, anonymous: VecDeque::new(), cramped, starved: false })
    }

    /// Takes every waiting call, and returns the connections of ranks that have said hello.
    pub fn accept(&mut self, job: &Job, poller: &Poller) -> Vec<(Rank, Socket)> {
        let mut greeted = Vec::new();
        let mut hear = |(socket, mut bytes): (Socket, Vec<u8>)| {
            let mut room = [0; hello::LEN];
            match rustix::net::recv(&socket, &mut room[bytes.len()..], RecvFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => return None,
                Ok((read, _)) => bytes.extend_from_slice(&room[bytes.len()..][..read]),
            }
            if bytes.len() < hello::LEN {
                return Some((socket, bytes));
            }
            greeted.push((hello::caller(&bytes, job)?, socket));
            None
        };
        self.anonymous = self.anonymous.drain(..).filter_map(&mut hear).collect();
        self.starved = false;
        for (listener, _) in &self.sockets {
            for _ in 0..job.size as usize + MAX_ANONYMOUS {
                match listener.accept() {
                    Ok(socket) => {
                        let silent = hear((socket, Vec::new()));
                        let watched = |caller: &(_, _)| poller.watch(&caller.0, CALLERS).is_ok();
                        self.anonymous.extend(silent.filter(watched));
                    }
                    Err(error) => {
                        // Without a descriptor, `accept` fails even if nobody is calling.
                        self.starved |= is_shortage(&error) && listener.is_readable();
                        break;
                    }
                }
                if self.anonymous.len() > MAX_ANONYMOUS {
                    self.anonymous.pop_front();
                }
            }
        }
        greeted
    }
}
