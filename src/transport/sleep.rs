//! One sleep over the descriptors of every transport.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::io::Errno;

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

/// Adds the descriptors of `naps` to an epoll set, unless it has them.
pub(crate) fn include_in(set: &OwnedFd, naps: [Nap; 2]) -> Result<(), Errno> {
    naps.iter().filter_map(|nap| nap.descriptor).try_for_each(|descriptor| {
        // SAFETY: a nap's descriptor stays open as long as its transport, which has just given it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        match epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(Errno::EXIST) => Ok(()),
            added => added,
        }
    })
}
