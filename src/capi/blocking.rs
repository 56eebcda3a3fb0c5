//! Sends and receives that are over when the call returns.

use std::ffi::c_void;

use super::envelope::{conclude, mode, nw_address, nw_match, nw_status, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_AGAIN, NW_OK};
use crate::engine::Target;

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
    endpoint.enter(|handle| {
        // SAFETY: the operation ends before this call returns.
        let (payload, mode) = (unsafe { region(data, len) }?, mode(flags)?);
        handle.send(&to.resolve(handle)?, &payload, mode).map(|()| NW_OK)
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
    endpoint.enter(|handle| {
        // SAFETY: the operation ends before this call returns.
        let (buffer, from) = (unsafe { region(buffer, capacity) }?, select(from, handle)?);
        Ok(conclude(handle.recv(&from, &buffer), status))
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
    endpoint.enter(|handle| {
        // SAFETY: both operations end before this call returns.
        let (payload, buffer) = unsafe { (region(data, len)?, region(buffer, capacity)?) };
        let (to, from) = (to.resolve(handle)?, select(from, handle)?);
        let mut unsent = None;
        let code =
            conclude(handle.exchange((&to, &payload), (&from, &buffer), Some(&mut unsent)), status);
        unsent.map_or(Ok(code), Err)
    })
}

/// Sends a short message if that can be done here and now. Otherwise it does nothing, and returns
/// `NW_AGAIN`. Repeating it need not help, so go on with `nw_send` or `nw_start_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_try_send(
    endpoint: nw_endpoint,
    to: nw_address,
    data: *const c_void,
    len: usize,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the bytes are only read during this call.
        let (payload, to) = (unsafe { region(data, len) }?, to.resolve(handle)?);
        handle.with(
            #[inline(always)]
            |engine| if engine.inject(&to, &payload) { NW_OK } else { NW_AGAIN },
        )
    })
}

/// Polls, and receives the oldest message that matches if all of it is here and fits. With
/// `linger`, it polls for a microsecond or two. Otherwise it is like `nw_try_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_try_recv(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    linger: bool,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the bytes are only written during this call.
        let (buffer, from) = (unsafe { region(buffer, capacity) }?, select(from, handle)?);
        let received = handle.with(|engine| {
            (0..if linger { 200 } else { 1 }).find(|_| engine.look_for(&from))?;
            engine.protocol.has_whole(&from.pattern, buffer.len()).then_some(())?;
            let id = engine.post_recv(&from, Target::buffer(buffer));
            engine.protocol.collect_plain(id)
        })?;
        Ok(received.map_or(NW_AGAIN, |it| conclude(Ok(it), status)))
    })
}
