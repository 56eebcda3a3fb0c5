//! All that the engine asks of the clock and the scheduler, so that the simulation can stand in for both.
//!
//! In unit tests, `simulation::cluster::thread` takes the place of this module.

use std::os::fd::RawFd;
pub(super) use std::thread::{park_timeout, yield_now};
use std::time::Instant;

use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::transport::Sleep;

#[inline]
pub(crate) fn now() -> Instant {
    Instant::now()
}

/// A time that moves only every few milliseconds, and is much cheaper to read.
#[inline(always)]
pub(super) fn coarse_now() -> Timespec {
    clock_gettime(ClockId::MonotonicCoarse)
}

pub(super) fn unpark(thread: &std::thread::Thread) {
    thread.unpark();
}

/// Sleeps until a transport has work, the sleep's time is over, or `alarm` is readable.
pub(super) fn sleep(sleep: Sleep, alarm: Option<RawFd>) {
    sleep.run(alarm);
}
