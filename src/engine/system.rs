//! All that the engine asks of the clock and the scheduler, so that the simulation can stand in for both.

use std::os::fd::RawFd;
pub(super) use std::thread::{park_timeout, yield_now};
use std::time::Instant;

use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::transport::Nap;

#[inline]
pub(super) fn now() -> Instant {
    Instant::now()
}

/// A time that moves only every few milliseconds, and is much cheaper to read.
#[inline(always)]
pub(super) fn coarse_now() -> Timespec {
    clock_gettime(ClockId::MonotonicCoarse)
}

/// Sleeps until a transport has work, the nap's time is over, or `alarm` is readable.
pub(super) fn sleep(nap: Nap, alarm: Option<RawFd>) {
    nap.sleep(alarm);
}
