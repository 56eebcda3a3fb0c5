//! The clock by which transports pace themselves. In a simulated job it is the simulation's.

#[cfg(test)]
pub(super) use crate::simulation::cluster::thread::{coarse_now, now};

#[cfg(not(test))]
#[inline]
pub(super) fn now() -> std::time::Instant {
    std::time::Instant::now()
}

/// A time that moves only every few milliseconds, and is much cheaper to read. The processes of a
/// machine can compare it.
#[cfg(not(test))]
#[inline(always)]
pub(crate) fn coarse_now() -> rustix::time::Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse)
}
