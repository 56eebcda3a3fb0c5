//! One descriptor that wakes a sleeping rank for any traffic, and how long it may be trusted.
#![forbid(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use crate::transport::Nap;

const FIRST_NAP: Duration = Duration::from_micros(50);

/// For how long a transfer that only polls can move keeps its rank awake. Then its peer is away.
const TRANSFER_TIME: Duration = Duration::from_secs(1);

/// How much of what may happen the descriptor shows, the most first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sight {
    All,
    /// Not that a window has opened, or that a provider's timer is due.
    Arrivals,
    /// The provider cannot wake a sleeper.
    Nothing,
    /// Nor does it say that it is moving a payload, which it does only while it is polled.
    NotEvenProgress,
}

pub(super) struct Alarm {
    set: OwnedFd,
    /// When the first nap since anything moved began.
    idle_since: Option<Instant>,
}

impl Alarm {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { set: epoll::create(epoll::CreateFlags::CLOEXEC)?, idle_since: None })
    }

    /// Makes `descriptor` wake the sleeper. Returns whether it will.
    pub fn include(&self, descriptor: Option<BorrowedFd<'_>>) -> bool {
        descriptor.is_some_and(|descriptor| {
            let data = epoll::EventData::new_u64(0);
            let added = epoll::add(&self.set, descriptor, data, epoll::EventFlags::IN);
            matches!(added, Ok(()) | Err(Errno::EXIST))
        })
    }

    pub fn exclude(&self, descriptor: Option<BorrowedFd<'_>>) {
        if let Some(descriptor) = descriptor {
            let _ = epoll::delete(&self.set, descriptor);
        }
    }

    #[inline]
    pub fn something_moved(&mut self) {
        self.idle_since = None;
    }

    /// A nap that is the shorter, the less the descriptor shows and the later something has moved.
    pub fn nap(&mut self, sight: Sight) -> Nap {
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        let limit = match sight {
            // The failure detector runs between naps.
            Sight::All => Duration::from_millis(100),
            Sight::Arrivals => idle.clamp(FIRST_NAP, Duration::from_millis(10)),
            Sight::NotEvenProgress if idle < TRANSFER_TIME => Duration::ZERO,
            _ => (idle / 8).clamp(FIRST_NAP, Duration::from_micros(2500)),
        };
        Nap { descriptor: Some(self.set.as_raw_fd()), limit }
    }
}
