//! All that the engine asks of the clock and the scheduler, so that the simulation can stand in for both.
//!
//! In unit tests, `simulation::cluster::thread` takes the place of this module.

use std::os::fd::RawFd;
pub(super) use std::thread::{park_timeout, yield_now};
use std::time::Instant;

use crate::transport::Sleep;
pub(super) use crate::transport::coarse_now;

#[inline]
pub(crate) fn now() -> Instant {
    Instant::now()
}

pub(super) fn unpark(thread: &std::thread::Thread) {
    thread.unpark();
}

/// Sleeps until a transport has work, the sleep's time is over, or `alarm` is readable.
pub(super) fn sleep(sleep: Sleep, alarm: Option<RawFd>) {
    sleep.run(alarm);
}
