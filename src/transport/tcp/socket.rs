//! Non-blocking TCP sockets that a forked child does not inherit.
//!
//! A child that kept a listener or a connection open would hide its parent's death. So every socket
//! is listed from before it exists until after it is closed, under a lock that `fork` takes too.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

type Listed = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: RefCell<Option<Listed>> = const { RefCell::new(None) };
}

static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process has forked since it opened its first socket.
pub(crate) fn has_forked() -> bool {
    // Relaxed: the flag guards no memory.
    FORKED.load(Ordering::Relaxed)
}

fn listed() -> Listed {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKED.store(true, Ordering::Relaxed);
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

/// Whether `error` says that this process lacks descriptors or memory, and nothing of the peer.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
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
            .inspect(Self::avoid_pacing)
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

    /// Has segments leave as soon as the windows allow. BBR would space them out with a timer, and
    /// a send completes only when its last has left. That timer stays on in a connection that BBR
    /// has once had, so this comes first, and an accepted connection inherits it.
    fn avoid_pacing(&self) {
        if sockopt::tcp_congestion(self).is_ok_and(|name| name.starts_with("bbr")) {
            let _ = sockopt::set_tcp_congestion(self, "cubic")
                .or_else(|_| sockopt::set_tcp_congestion(self, "reno"));
        }
    }

    pub fn send_at_once(&self) -> io::Result<()> {
        Ok(sockopt::set_tcp_nodelay(self, true)?)
    }

    /// Has the kernel end an idle connection within `host_timeout` of the host's last sign of life.
    /// `TCP_USER_TIMEOUT` would also end one to a busy rank whose window is full.
    pub fn keep_alive(&self, host_timeout: Duration) -> io::Result<()> {
        // The kernel counts in seconds, and judges only when a probe is due.
        let seconds = host_timeout.as_secs();
        let (idle, interval) = ((seconds / 3).clamp(1, 600), (seconds / 10).clamp(1, 32_767));
        let probes = (seconds.saturating_sub(idle + 1) / interval).clamp(1, 127);
        sockopt::set_tcp_keepidle(self, Duration::from_secs(idle))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(self, probes as u32)?;
        Ok(sockopt::set_socket_keepalive(self, true)?)
    }

    /// The size of its send buffer, in which the kernel counts its own overhead.
    pub fn send_buffer(&self) -> usize {
        sockopt::socket_send_buffer_size(self).unwrap_or(0)
    }

    /// How many of the bytes written have not been put on the wire.
    #[inline]
    pub fn unsent(&self) -> u64 {
        self.queued(libc::SIOCOUTQNSD as _)
    }

    /// How many of the bytes written the peer's kernel has not acknowledged.
    pub fn unacknowledged(&self) -> u64 {
        self.queued(libc::TIOCOUTQ as _)
    }

    /// Whether bytes have left that the peer's kernel has not acknowledged.
    pub fn has_bytes_on_the_wire(&self) -> bool {
        net::getpeername(self).is_ok() && self.unacknowledged() > self.unsent()
    }

    /// The length of one of the kernel's queues: see `tcp(7)`.
    #[inline]
    fn queued(&self, request: libc::Ioctl) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the socket is open, and both requests write one `int`, or nothing if they fail.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), request, &raw mut bytes) };
        bytes as u64
    }

    /// How many bytes the peer's kernel has room for, from the first that it has not acknowledged.
    /// Zero before Linux 5.4, which does not tell.
    pub fn window(&self) -> usize {
        // SAFETY: it has only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
        // SAFETY: the socket is open, and the kernel writes at most `len` bytes.
        unsafe { libc::getsockopt(socket, level, name, (&raw mut info).cast(), &raw mut len) };
        info.tcpi_snd_wnd as usize
    }

    pub fn is_readable(&self) -> bool {
        self.is_ready(PollFlags::IN, Duration::ZERO)
    }

    /// Whether one of `events` happens within `limit`.
    pub fn is_ready(&self, events: PollFlags, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        rustix::event::poll(&mut [PollFd::new(self, events)], Some(&limit)) == Ok(1)
    }

    /// Ends the connection so that neither kernel keeps anything of it.
    pub fn reset(self) {
        let _ = sockopt::set_socket_linger(&self, Some(Duration::ZERO));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_end_of_a_connection_begins_with_bbr() {
        let (listener, address) = Socket::listen([127, 0, 0, 1].into()).unwrap();
        let caller = Socket::connect(address).unwrap();
        assert!(listener.is_ready(PollFlags::IN, Duration::from_secs(30)));
        for socket in [caller, listener.accept().unwrap()] {
            assert!(!sockopt::tcp_congestion(&socket).unwrap().starts_with("bbr"));
        }
    }
}
