//! The clock by which transports pace themselves. In a simulated job it is the simulation's.

#[cfg(test)]
pub(super) use crate::simulation::cluster::thread::now;

#[cfg(not(test))]
#[inline]
pub(super) fn now() -> std::time::Instant {
    std::time::Instant::now()
}
