//! A descriptor that another process can make readable, and that a timer makes readable too.
//!
//! It is an epoll set of a datagram socket and a timer. The socket has a random abstract address,
//! which the sleeper leaves in the ring. A datagram says nothing but "look again", so one from a
//! stranger does no harm. The timer lets the sleeper patrol for the dead.
#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{SendFlags, SocketAddrUnix, sendto};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// The most datagrams that one reset discards, so that a flood cannot hold it.
const MOST_DISCARDED: usize = 16;

#[derive(Debug)]
pub(super) struct Waker {
    epoll: OwnedFd,
    socket: UnixDatagram,
    timer: OwnedFd,
    address: u64,
}

impl Waker {
    /// A waker that is readable at least once in each `period`.
    pub(super) fn new(period: Duration) -> io::Result<Self> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let address = u64::from_ne_bytes(random) | 1;
        let socket = UnixDatagram::bind_addr(&socket_address(address)?)?;
        socket.set_nonblocking(true)?;

        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let period = period.try_into().map_err(io::Error::other)?;
        let ticks = Itimerspec { it_interval: period, it_value: period };
        time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &ticks)?;

        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        for source in [socket.as_fd(), timer.as_fd()] {
            epoll::add(&epoll, source, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { epoll, socket, timer, address })
    }

    /// What [`wake`] needs. It is never zero.
    pub(super) fn address(&self) -> u64 {
        self.address
    }

    pub(super) fn wake(&self) {
        send(&self.socket, self.address);
    }

    /// Makes the descriptor unreadable.
    pub(super) fn reset(&self) {
        (0..MOST_DISCARDED).all(|_| self.socket.recv(&mut [0]).is_ok());
        // It fails only if the timer has not ticked.
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Makes each of these wakers readable. One that cannot be reached is left to its timer.
pub(super) fn wake(addresses: impl Iterator<Item = u64>) {
    for address in addresses {
        // A socket for each, because unread datagrams count against the socket that sent them.
        if let Ok(socket) = UnixDatagram::unbound() {
            send(&socket, address);
        }
    }
}

fn send(socket: &UnixDatagram, address: u64) {
    if let Ok(to) = SocketAddrUnix::new_abstract_name(&socket_name(address)) {
        let _ = sendto(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &to);
    }
}

fn socket_address(address: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(socket_name(address))
}

/// Built without an allocation, as a send may need it.
fn socket_name(address: u64) -> [u8; 30] {
    let mut name = *b"shm-ring/wake/0000000000000000";
    for (i, digit) in name.iter_mut().rev().take(16).enumerate() {
        *digit = b"0123456789abcdef"[(address >> (4 * i)) as usize % 16];
    }
    name
}
