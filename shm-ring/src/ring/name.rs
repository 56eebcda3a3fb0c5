//! Meeting by name, through an abstract Unix socket, which leaves no file behind.
//!
//! Anyone can bind or reach such a socket, so each side asks the kernel who the other is.
#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::wait::Deadline;
use crate::{Error, Result, Segment, descriptor};

const LONGEST_NAME: usize = 80;
/// How often a joiner looks for a name that is not yet offered.
const RETRY: Duration = Duration::from_millis(5);

/// A ring on offer under a name, which is free again once this is dropped or the process ends,
/// and the same has happened in any forked child.
///
/// Its descriptor is readable while a process waits to be admitted.
#[derive(Debug)]
pub struct Offer {
    name: String,
    listener: UnixListener,
    segment: Segment,
}

impl Offer {
    pub(super) fn new(name: &str, segment: Segment) -> Result<Self> {
        let listen = || {
            let listener = UnixListener::bind_addr(&address(name)?)?;
            listener.set_nonblocking(true)?;
            Ok(listener)
        };
        Ok(Self { listener: listen().map_err(failed("offer", name))?, name: name.into(), segment })
    }

    /// Hands the ring to one caller of [`Ring::join`](crate::Ring::join), and turns away other
    /// users meanwhile. `None` waits without limit.
    pub fn admit(&self, timeout: Option<Duration>) -> Result<()> {
        self.serve(Deadline::after(timeout)).map_err(failed("admit anyone to", &self.name))
    }

    fn serve(&self, deadline: Deadline) -> io::Result<()> {
        loop {
            await_input(self.listener.as_fd(), deadline)?;
            let joiner = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                accepted => accepted?.0,
            };
            if !descriptor::same_user(&joiner)? {
                continue;
            }
            match descriptor::send(&joiner, self.segment.as_fd()) {
                // That joiner has given up.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                sent => return sent,
            }
        }
    }
}

impl AsFd for Offer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// Asks for the segment that is offered under `name`.
pub(super) fn request(name: &str, timeout: Option<Duration>) -> Result<OwnedFd> {
    let deadline = Deadline::after(timeout);
    let ask = || {
        let host = connect(&address(name)?, deadline)?;
        if !descriptor::same_user(&host)? {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "another user offers it"));
        }
        await_input(host.as_fd(), deadline)?;
        descriptor::receive(&host)
    };
    ask().map_err(failed("join", name))
}

/// A blocking connect would wait without limit once the host's backlog is full.
fn connect(address: &SocketAddr, deadline: Deadline) -> io::Result<UnixStream> {
    let address =
        SocketAddrUnix::new_abstract_name(address.as_abstract_name().unwrap_or_default())?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    loop {
        match net::connect(&socket, &address) {
            Ok(()) => return Ok(socket.into()),
            Err(Errno::CONNREFUSED | Errno::AGAIN) => {}
            Err(error) => return Err(error.into()),
        }
        match deadline.remaining() {
            Duration::ZERO => return Err(io::Error::new(ErrorKind::TimedOut, "nobody offers it")),
            remaining => std::thread::sleep(remaining.min(RETRY)),
        }
    }
}

fn await_input(fd: BorrowedFd<'_>, deadline: Deadline) -> io::Result<()> {
    loop {
        // A wait too long for a timespec has no limit.
        let timeout = deadline.remaining().try_into().ok();
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref()) {
            Ok(0) => return Err(ErrorKind::TimedOut.into()),
            Ok(_) => return Ok(()),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn address(name: &str) -> io::Result<SocketAddr> {
    if name.len() > LONGEST_NAME {
        let reason = format!("a name has at most {LONGEST_NAME} bytes");
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    let user = rustix::process::geteuid().as_raw();
    SocketAddr::from_abstract_name(format!("shm-ring/{user}/{name}"))
}

fn failed(action: &'static str, name: &str) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Name { action, name: name.into(), source }
}
