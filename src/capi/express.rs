//! Short messages with no operation behind them, for a host that keeps requests of its own.

use std::ffi::c_void;

use super::envelope::{conclude, nw_address, nw_match, nw_status, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_AGAIN, NW_OK};
use crate::transport::shm::Then;

/// A host's own stores between two sends queue up behind the ring's, which waits for its cache
/// line. So from the `BURST`th send in a row, this many lines are taken early.
const AHEAD: usize = 3;
const BURST: usize = 3;

/// Sends a short message if that can be done here and now. Otherwise it does nothing, and returns
/// `NW_AGAIN`. Repeating it need not help, so go on with `nw_send` or `nw_start_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_try_send(
    endpoint: nw_endpoint,
    to: nw_address,
    data: *const c_void,
    len: usize,
) -> nw_result {
    endpoint.enter(|host| {
        // SAFETY: the bytes are only read during this call.
        let payload = unsafe { region(data, len) }?;
        let outgoing = to.resolve(&host.endpoint, len)?;
        let Some(engine) = host.endpoint.sole() else { return Ok(NW_AGAIN) };
        if !engine.send_express(outgoing.to, outgoing.label, &payload) {
            return Ok(NW_AGAIN);
        }
        host.burst = host.burst.saturating_add(1);
        if host.burst >= BURST {
            let first = if host.burst == BURST { 1 } else { AHEAD };
            engine.wire.shm.expect_more(outgoing.to, len, first..AHEAD + 1);
        }
        Ok(NW_OK)
    })
}

/// Receives a short message if it is the next from a local peer, and nothing else is pending.
/// With `linger`, it looks for a microsecond or two. Otherwise it is like `nw_try_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_try_recv(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    linger: bool,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|host| {
        // SAFETY: the bytes are only written during this call.
        let buffer = unsafe { region(buffer, capacity) }?;
        let selector = select(from, &host.endpoint)?;
        // With no send since the last receive, this is a stream, and no answer will follow.
        let answered = std::mem::take(&mut host.burst) > 0 && linger;
        let then = if answered { Then::Answer } else { Then::Stream };
        let engine = host.endpoint.sole();
        let taken = engine.and_then(|it| it.take_from_ring(&selector, &buffer, linger, then));
        Ok(taken.map_or(NW_AGAIN, |taken| conclude(Ok(taken), status)))
    })
}
