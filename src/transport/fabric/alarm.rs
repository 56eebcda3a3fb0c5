//! One descriptor that wakes a sleeping rank for any traffic, and how long it may be trusted.
#![forbid(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::io::Errno;

use crate::transport::Nap;

const FIRST_NAP: Duration = Duration::from_micros(50);

/// The longest nap when something may happen that no descriptor shows.
const BLIND_NAP: Duration = Duration::from_millis(10);

/// The longest nap otherwise: the failure detector runs between naps.
const LONGEST_NAP: Duration = Duration::from_millis(100);

pub(super) struct Alarm {
    set: OwnedFd,
    /// Doubles with each nap in which nothing has moved.
    backoff: Duration,
}

impl Alarm {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { set: epoll::create(epoll::CreateFlags::CLOEXEC)?, backoff: FIRST_NAP })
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
        self.backoff = FIRST_NAP;
    }

    /// A nap of full length if the descriptor shows all that can happen, and else a short one.
    pub fn nap(&mut self, shows_all: bool) -> Nap {
        let limit = if shows_all { LONGEST_NAP } else { self.backoff };
        self.backoff = (self.backoff * 2).min(BLIND_NAP);
        Nap { descriptor: Some(self.set.as_raw_fd()), limit }
    }
}
