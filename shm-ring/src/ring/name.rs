//! Meeting by name, through an abstract Unix socket, which leaves no file behind.
//!
//! Anyone can bind or reach such a socket, so each side asks the kernel who the other is.
#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::wait::Deadline;
use crate::origin::Uninherited;
use crate::{Error, Result, Segment, descriptor};

const LONGEST_NAME: usize = 80;
/// How often a joiner looks for a name that is not yet offered.
pub(super) const RETRY: Duration = Duration::from_millis(5);
/// A joiner with no answer asks again after this long, in case the member that took its call stopped.
const ASK_AGAIN: Duration = Duration::from_millis(250);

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
        Ok(Self {
            listener: listen(name).map_err(failed("offer", name))?,
            name: name.into(),
            segment,
        })
    }

    /// Hands the ring to one caller of [`Ring::join`](crate::Ring::join), and turns away other
    /// users meanwhile. `None` waits without limit.
    pub fn admit(&self, timeout: Option<Duration>) -> Result<()> {
        self.serve(Deadline::after(timeout)).map_err(failed("admit anyone to", &self.name))
    }

    fn serve(&self, deadline: Deadline) -> io::Result<()> {
        loop {
            await_input(self.listener.as_fd(), deadline)?;
            let Some(joiner) = accept(self.listener.as_fd())? else { continue };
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

/// How a process came to a name.
pub(super) enum Meeting {
    /// The name was free, and is now bound to this socket.
    First(Uninherited),
    /// The segment, and the name's socket unless the ring is on [`Offer`].
    Admitted(OwnedFd, Option<Uninherited>),
}

/// Asks for the ring that has this name, or takes the name if it is free.
pub(super) fn meet(name: &str, timeout: Option<Duration>) -> Result<Meeting> {
    let attempt = |deadline| match Uninherited::new(|| listen(name).map(OwnedFd::from)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            Ok(ask(name, deadline)?.map(|(segment, listener)| Meeting::Admitted(segment, listener)))
        }
        bound => Ok(Some(Meeting::First(bound?))),
    };
    retry(timeout, attempt).map_err(failed("open", name))
}

/// Asks for the ring that has this name, until there is one. Gives what [`Meeting::Admitted`] has.
pub(super) fn request(
    name: &str,
    timeout: Option<Duration>,
) -> Result<(OwnedFd, Option<Uninherited>)> {
    retry(timeout, |deadline| ask(name, deadline)).map_err(failed("join", name))
}

/// The next caller, unless there is none or it is another user.
pub(super) fn accept(listener: BorrowedFd<'_>) -> io::Result<Option<UnixStream>> {
    let joiner = match net::accept_with(listener, SocketFlags::CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        accepted => UnixStream::from(accepted?),
    };
    Ok(descriptor::same_user(&joiner)?.then_some(joiner))
}

fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&address(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn retry<R>(
    timeout: Option<Duration>,
    attempt: impl Fn(Deadline) -> io::Result<Option<R>>,
) -> io::Result<R> {
    let deadline = Deadline::after(timeout);
    loop {
        if let Some(outcome) = attempt(Deadline::after(Some(deadline.remaining().min(ASK_AGAIN))))?
        {
            return Ok(outcome);
        }
        match deadline.remaining() {
            Duration::ZERO => {
                return Err(io::Error::new(ErrorKind::TimedOut, "nobody answers to it"));
            }
            remaining => std::thread::sleep(remaining.min(RETRY)),
        }
    }
}

/// `None` if nobody has the name, or its holder does not answer in time or dies meanwhile.
fn ask(name: &str, deadline: Deadline) -> io::Result<Option<(OwnedFd, Option<Uninherited>)>> {
    let Some(host) = connect(&address(name)?)? else { return Ok(None) };
    if !descriptor::same_user(&host)? {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "another user offers it"));
    }
    let receive = || {
        if await_input(host.as_fd(), deadline).is_err() {
            // Either the answer is here after this, or the host learns that we have given up.
            host.shutdown(Shutdown::Read)?;
        }
        Uninherited::new(|| descriptor::receive(&host))
    };
    let answer = receive().and_then(|first| {
        let is_listener = FileType::from_raw_mode(fstat(&first)?.st_mode) == FileType::Socket;
        let (segment, listener) =
            if is_listener { (receive()?, Some(first)) } else { (first, None) };
        Ok((segment.as_fd().try_clone_to_owned()?, listener))
    });
    match answer {
        Err(e) if matches!(e.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

/// A blocking connect would wait without limit once the host's backlog is full.
fn connect(address: &SocketAddr) -> io::Result<Option<UnixStream>> {
    let address =
        SocketAddrUnix::new_abstract_name(address.as_abstract_name().unwrap_or_default())?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) => Ok(Some(socket.into())),
        Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
        Err(error) => Err(error.into()),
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
