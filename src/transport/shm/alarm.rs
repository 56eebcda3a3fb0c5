//! Wakes a sleeping rank through a descriptor, so that one `poll` covers the fabric as well.
//!
//! Each rank binds an abstract datagram socket, which costs one descriptor however many peers it
//! has. A datagram carries nothing, so a stranger's can only end a sleep early.
#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::Rank;

/// More datagrams than a socket queues by default.
const MOST_QUEUED: usize = 1024;

pub(super) struct Alarm {
    job: u128,
    own: UnixDatagram,
    sender: UnixDatagram,
}

impl Alarm {
    pub fn new(job: u128, me: Rank) -> io::Result<Self> {
        let own = UnixDatagram::bind_addr(&address(job, me)?)?;
        own.set_nonblocking(true)?;
        Ok(Self { job, own, sender: sender()? })
    }

    pub fn descriptor(&self) -> RawFd {
        self.own.as_raw_fd()
    }

    /// If this fails, the rank has gone, or has datagrams queued, or wakes at its sleep's limit.
    #[cold]
    pub fn wake(&mut self, rank: Rank) {
        let Ok(address) = address(self.job, rank) else { return };
        // Unread datagrams count against their sender, so waking hundreds of ranks can fill it.
        if self
            .sender
            .send_to_addr(&[], &address)
            .is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
            && let Ok(fresh) = sender()
        {
            self.sender = fresh;
            let _ = self.sender.send_to_addr(&[], &address);
        }
    }

    pub fn silence(&self) {
        (0..MOST_QUEUED).map_while(|_| self.own.recv(&mut []).ok()).for_each(drop);
    }
}

fn sender() -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn address(job: u128, rank: Rank) -> io::Result<SocketAddr> {
    let name = [b"nearwire/".as_slice(), &job.to_le_bytes(), &rank.0.to_le_bytes()];
    let mut bytes = [0; 29];
    bytes.iter_mut().zip(name.into_iter().flatten()).for_each(|(to, from)| *to = *from);
    SocketAddr::from_abstract_name(bytes)
}
