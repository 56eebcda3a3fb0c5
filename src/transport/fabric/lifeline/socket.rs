//! Non-blocking TCP sockets that a forked child does not inherit.
//!
//! A child that kept a listener or a lifeline open would hide its parent's death. So every socket
//! is listed from before it exists until after it is closed, under a lock that `fork` takes too.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

type Listed = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: RefCell<Option<Listed>> = const { RefCell::new(None) };
}

fn listed() -> Listed {
    static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.replace(Some(listed())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut open)) = FORKING.try_with(RefCell::take) {
        for descriptor in open.drain(..) {
            // SAFETY: it is open, and the child never uses or drops an inherited transport.
            unsafe { rustix::io::close(descriptor) };
        }
    }
}

#[derive(Debug)]
pub(crate) struct Socket(Option<OwnedFd>);

impl Socket {
    fn adopt(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers only lock, unlock and close, which a child may do.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut listed = listed();
        let descriptor = open()?;
        listed.push(descriptor.as_raw_fd());
        Ok(Self(Some(descriptor)))
    }

    fn new(ip: IpAddr) -> io::Result<Self> {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Self::adopt(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
    }

    /// Listens on a free port of `ip`, with the longest backlog that the kernel allows.
    pub fn listen(ip: IpAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = Self::new(ip)?;
        net::bind(&socket, &SocketAddr::new(ip, 0))?;
        net::listen(&socket, i32::MAX)?;
        let address = socket.local_address()?;
        Ok((socket, address))
    }

    /// Has the kernel hold a connection back until its caller has spoken, or for `seconds`.
    pub fn defer_silent_callers(&self, seconds: libc::c_int) -> io::Result<()> {
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT);
        let (value, len) = ((&raw const seconds).cast(), size_of_val(&seconds) as libc::socklen_t);
        // SAFETY: the socket is open, and the option takes an `int`.
        let set = unsafe { libc::setsockopt(self.as_fd().as_raw_fd(), level, name, value, len) };
        if set == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Starts to connect.
    pub fn connect(to: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(to.ip())?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::adopt(|| net::accept_with(self, FLAGS))
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(net::getsockname(self)?.try_into()?)
    }

    /// Ends the connection so that neither kernel keeps anything of it.
    pub fn reset(self) {
        let _ = net::sockopt::set_socket_linger(&self, Some(Duration::ZERO));
    }

    /// Sends a few bytes. They always fit, and a connection that has ended shows when it is read.
    pub fn say(&self, bytes: &[u8]) {
        let _ = net::send(self, bytes, SendFlags::NOSIGNAL);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let (mut listed, descriptor) = (listed(), self.as_fd().as_raw_fd());
        listed.retain(|&each| each != descriptor);
        self.0 = None;
    }
}
