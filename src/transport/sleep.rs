//! One sleep over the descriptors of every transport.

use std::os::fd::RawFd;
use std::time::Duration;

use super::Nap;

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
