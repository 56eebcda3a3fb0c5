//! Sleeping in the caller's own event loop.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_AGAIN, NW_OK};
use super::result::required;

/// Gives the descriptor for an event loop to sleep on, between `nw_arm` and `nw_disarm`. It covers
/// every transport, and is open until the endpoint closes. Watch it for reading, by level or by
/// edge, and never read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn nw_descriptor(
    endpoint: nw_endpoint,
    descriptor: Option<&mut c_int>,
) -> nw_result {
    endpoint.enter(|handle| {
        *required(descriptor, "descriptor")? = handle.descriptor()?.as_raw_fd();
        Ok(NW_OK)
    })
}

/// Has the descriptor become readable when there is work, or when any other call is made, and gives
/// the longest sleep on it in nanoseconds. Returns `NW_AGAIN` if there is work already, or this call
/// has done some: poll, and try again.
#[unsafe(no_mangle)]
pub extern "C" fn nw_arm(endpoint: nw_endpoint, timeout: Option<&mut u64>) -> nw_result {
    endpoint.enter(|handle| {
        let timeout = required(timeout, "timeout")?;
        let limit = handle.arm()?;
        *timeout = limit.map_or(0, |limit| limit.as_nanos() as u64);
        Ok(if limit.is_some() { NW_OK } else { NW_AGAIN })
    })
}

/// Ends the sleep that `nw_arm` allowed. It does not poll.
#[unsafe(no_mangle)]
pub extern "C" fn nw_disarm(endpoint: nw_endpoint) -> nw_result {
    endpoint.enter(|handle| handle.disarm().map(|()| NW_OK))
}
