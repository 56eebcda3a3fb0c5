//! Sends and receives that are over when the call returns.

use std::ffi::c_void;

use super::envelope::{conclude, mode, nw_address, nw_match, nw_status, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_OK};
use crate::protocol::{Held, Mode, Protocol, Target};

/// Sends `len` bytes, and returns once they may be changed and need nothing more of this rank.
/// A long message waits for its receive, and with `NW_SYNCHRONOUS` in `flags` so does any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_send(
    endpoint: nw_endpoint,
    to: nw_address,
    data: *const c_void,
    len: usize,
    flags: u32,
) -> nw_result {
    endpoint.enter(|host| {
        // SAFETY: the operation ends before this call returns.
        let (payload, mode) = (unsafe { region(data, len) }?, mode(flags)?);
        let outgoing = to.resolve(&host.endpoint, len)?;
        if mode != Mode::Standard || !host.endpoint.send_express(&outgoing, &payload) {
            host.endpoint.send_and_wait(outgoing, mode, (payload, Held::Nothing))?;
        }
        Ok(NW_OK)
    })
}

/// Receives the oldest message that matches into the start of `buffer`. Here as everywhere,
/// `status` may be null. A receive from any source reports each peer's failure once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_recv(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|host| {
        let endpoint = &mut host.endpoint;
        // SAFETY: the operation ends before this call returns.
        let (buffer, selector) = (unsafe { region(buffer, capacity) }?, select(from, endpoint)?);
        let express = endpoint.sole().and_then(|it| it.receive_express(&selector, &buffer));
        Ok(conclude(
            express.map_or_else(|| endpoint.receive_and_wait(selector, buffer), Ok),
            status,
        ))
    })
}

/// Sends and receives at once, so that ranks in a ring cannot block each other.
///
/// If the send fails, that is the error, and the receive is cancelled unless it has matched. The
/// status is always the receive's, and after a cancel its source is `NW_ANY_SOURCE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_send_recv(
    endpoint: nw_endpoint,
    to: nw_address,
    data: *const c_void,
    len: usize,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|host| {
        let endpoint = &mut host.endpoint;
        // SAFETY: both operations end before this call returns.
        let (payload, buffer) = unsafe { (region(data, len)?, region(buffer, capacity)?) };
        let (outgoing, selector) = (to.resolve(endpoint, len)?, select(from, endpoint)?);
        let receive = endpoint.engine()?.receive(&selector, buffer, Target::Buffer);
        if !endpoint.send_express(&outgoing, &payload)
            && let Err(error) =
                endpoint.send_and_wait(outgoing, Mode::Standard, (payload, Held::Nothing))
        {
            endpoint.engine()?.protocol.cancel(receive);
            conclude(endpoint.finish(receive, "in a receive", Protocol::collect), status);
            return Err(error);
        }
        Ok(conclude(endpoint.finish(receive, "in a receive", Protocol::collect), status))
    })
}
