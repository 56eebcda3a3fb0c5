//! One sleep over the descriptors of every transport, and how long it may last.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use super::TICK;

/// The longest sleep during which a transport cannot wake the sleeper.
const BLIND_SLEEP: Duration = Duration::from_millis(2);

const FIRST_SLEEP: Duration = Duration::from_micros(50);

/// For how long a transfer that only polls can move keeps its rank awake. Then its peer is away.
const TRANSFER_TIME: Duration = Duration::from_secs(1);

/// How a rank with nothing to do may sleep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sleep {
    /// One becomes readable when there is work. They stay open as long as their transports do.
    pub descriptors: [Option<RawFd>; 2],
    /// The longest sleep that misses nothing which they do not show.
    pub limit: Duration,
}

impl Sleep {
    pub fn on(descriptor: RawFd, limit: Duration) -> Self {
        Self { descriptors: [Some(descriptor), None], limit }
    }

    /// Joins the sleeps of two transports.
    pub(super) fn and(self, other: Self) -> Self {
        let descriptors = [self.descriptors[0], other.descriptors[0]];
        Self { descriptors, ..self.at_most(other.limit) }
    }

    pub fn at_most(self, limit: Duration) -> Self {
        Self { limit: self.limit.min(limit), ..self }
    }

    /// Returns when a descriptor or the `alarm` is readable, at the limit, or on a signal.
    pub fn run(self, alarm: Option<RawFd>) {
        let Self { descriptors: [first, second], limit } = self;
        let timeout =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        let watch =
            |fd: Option<_>| libc::pollfd { fd: fd.unwrap_or(-1), events: libc::POLLIN, revents: 0 };
        let mut watched = [first, second, alarm].map(watch);
        // SAFETY: the array and the timeout outlive the call, and the count is the array's.
        unsafe {
            libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, std::ptr::null())
        };
    }

    /// Adds its descriptors to an epoll set, unless that has them. Returns the longest sleep on the
    /// set which misses nothing.
    pub fn include_in(self, set: &OwnedFd) -> Result<Duration, Errno> {
        self.descriptors.into_iter().flatten().try_fold(self.limit, |limit, descriptor| {
            // SAFETY: it stays open as long as its transport, which has just given it.
            match add_to_set(set, unsafe { BorrowedFd::borrow_raw(descriptor) }) {
                // Linux nests only five sets, and a layered provider has several of its own.
                Err(Errno::LOOP) => Ok(limit.min(BLIND_SLEEP)),
                added => added.map(|()| limit),
            }
        })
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

/// When the first sleep since anything moved began.
#[derive(Default)]
pub(super) struct Idleness(Option<Instant>);

impl Idleness {
    /// Notes whether a poll has `moved` anything, and returns that.
    #[inline]
    pub fn end_if(&mut self, moved: bool) -> bool {
        self.0.take_if(|_| moved);
        moved
    }

    /// A sleep that is short if the descriptor shows little, or something has just moved.
    pub fn sleep(&mut self, descriptor: RawFd, sight: Sight) -> Sleep {
        let idle = self.0.get_or_insert_with(Instant::now).elapsed();
        let limit = match sight {
            // The failure detector runs between sleeps.
            Sight::All => TICK,
            Sight::Arrivals => idle.clamp(FIRST_SLEEP, Duration::from_millis(10)),
            Sight::NotEvenProgress if idle < TRANSFER_TIME => Duration::ZERO,
            _ => (idle / 8).clamp(FIRST_SLEEP, Duration::from_micros(2500)),
        };
        Sleep::on(descriptor, limit)
    }
}
