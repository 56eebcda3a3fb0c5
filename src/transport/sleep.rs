//! One sleep over the descriptors of every transport.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll;
use rustix::io::Errno;

use super::Nap;

/// The longest sleep during which a transport cannot wake the sleeper.
const BLIND_SLEEP: Duration = Duration::from_millis(2);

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

/// Adds the descriptor of `nap` to an epoll set, unless it has it. Returns the longest sleep on that
/// set which misses nothing.
pub(crate) fn include_in(set: &OwnedFd, nap: Nap) -> Result<Duration, Errno> {
    let Some(descriptor) = nap.descriptor else { return Ok(nap.limit) };
    // SAFETY: a nap's descriptor stays open as long as its transport, which has just given it.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    match epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
        Ok(()) | Err(Errno::EXIST) => Ok(nap.limit),
        // Linux nests only five sets, and a layered provider has several of its own.
        Err(Errno::LOOP) => Ok(nap.limit.min(BLIND_SLEEP)),
        Err(error) => Err(error),
    }
}
