//! One sleep over the descriptors of every transport, and how long it may last.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use super::{Nap, TICK};

/// The longest sleep during which a transport cannot wake the sleeper.
const BLIND_SLEEP: Duration = Duration::from_millis(2);

const FIRST_NAP: Duration = Duration::from_micros(50);

/// For how long a transfer that only polls can move keeps its rank awake. Then its peer is away.
const TRANSFER_TIME: Duration = Duration::from_secs(1);

/// Returns when a descriptor is readable, a limit is reached, or a signal arrives.
pub(crate) fn sleep(naps: [Nap; 2], also: Option<RawFd>, limit: Duration) {
    let limit = naps.iter().map(|nap| nap.limit).fold(limit, Duration::min);
    let timeout =
        libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    let mut watched = [naps[0].descriptor, naps[1].descriptor, also].map(|fd| libc::pollfd {
        fd: fd.unwrap_or(-1),
        events: libc::POLLIN,
        revents: 0,
    });
    // SAFETY: the array and the timeout outlive the call, and the count is the array's.
    unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, std::ptr::null()) };
}

/// Adds the descriptor of `nap` to an epoll set, unless it has it. Returns the longest sleep on that
/// set which misses nothing.
pub(crate) fn include_in(set: &OwnedFd, nap: Nap) -> Result<Duration, Errno> {
    let Some(descriptor) = nap.descriptor else { return Ok(nap.limit) };
    // SAFETY: a nap's descriptor stays open as long as its transport, which has just given it.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    match add_to_set(set, descriptor) {
        Ok(()) => Ok(nap.limit),
        // Linux nests only five sets, and a layered provider has several of its own.
        Err(Errno::LOOP) => Ok(nap.limit.min(BLIND_SLEEP)),
        Err(error) => Err(error),
    }
}

pub(super) fn add_to_set(set: &OwnedFd, descriptor: BorrowedFd<'_>) -> Result<(), Errno> {
    match epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Err(Errno::EXIST) => Ok(()),
        added => added,
    }
}

/// How much of what may happen a transport's descriptor shows, the most first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sight {
    All,
    /// Not that there is room to send, or that a provider's timer is due.
    Arrivals,
    /// The provider cannot wake a sleeper.
    Nothing,
    /// Nor does it say that it is moving a payload, which it does only while it is polled.
    NotEvenProgress,
}

/// When the first nap since anything moved began.
#[derive(Default)]
pub(super) struct Idleness(Option<Instant>);

impl Idleness {
    /// Notes whether a poll has `moved` anything, and returns that.
    #[inline]
    pub fn end_if(&mut self, moved: bool) -> bool {
        self.0.take_if(|_| moved);
        moved
    }

    /// A nap that is the shorter, the less the descriptor shows and the later something has moved.
    pub fn nap(&mut self, descriptor: RawFd, sight: Sight) -> Nap {
        let idle = self.0.get_or_insert_with(Instant::now).elapsed();
        let limit = match sight {
            // The failure detector runs between naps.
            Sight::All => TICK,
            Sight::Arrivals => idle.clamp(FIRST_NAP, Duration::from_millis(10)),
            Sight::NotEvenProgress if idle < TRANSFER_TIME => Duration::ZERO,
            _ => (idle / 8).clamp(FIRST_NAP, Duration::from_micros(2500)),
        };
        Nap { descriptor: Some(descriptor), limit }
    }
}
