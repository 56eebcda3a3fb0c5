//! Looking at a message without receiving it.

use std::ffi::c_void;

use super::envelope::{conclude, limit, nw_match, nw_status, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_AGAIN};
use super::result::required;
use crate::Result;
use crate::engine::{Handle, Held, Target};

/// Waits for a message that a receive would match, and gives its source, tag and full length.
#[unsafe(no_mangle)]
pub extern "C" fn nw_probe(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    timeout: u64,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        if timeout == 0 && handle.has_nothing_for(&select(from, handle)?)? {
            return Ok(NW_AGAIN);
        }
        probe(handle, from, timeout, status)
    })
}

/// Apart, so that a probe which finds nothing saves no registers.
#[inline(never)]
fn probe(
    handle: &mut Handle,
    from: Option<&nw_match>,
    timeout: u64,
    status: Option<&mut nw_status>,
) -> Result<nw_result> {
    let found = handle.recv_within(&select(from, handle)?, Target::PROBE, limit(timeout));
    Ok(found.transpose().map_or(NW_AGAIN, |found| conclude(found.map(|it| it.1), status)))
}

/// As `nw_probe`, and sets the message aside. From then on only a receive with the match written
/// to `claimed`, which is not `from`, sees it. It stays queued until there is one.
#[unsafe(no_mangle)]
pub extern "C" fn nw_claim(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    timeout: u64,
    claimed: Option<&mut nw_match>,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        let (claimed, selector) = (required(claimed, "claimed")?, select(from, handle)?);
        if timeout == 0 && handle.has_nothing_for(&selector)? {
            return Ok(NW_AGAIN);
        }
        let context = from.map_or(0, |from| from.context);
        let keep = |(held, status)| {
            if let Held::Claim(envelope) = held {
                let (source, tag, claim) = (envelope.source.0, envelope.tag.0, envelope.context.0);
                *claimed = nw_match { source, tag, claim, ignore: 0, context };
            }
            status
        };
        let found = handle.recv_within(&selector, Target::CLAIM, limit(timeout));
        Ok(found.transpose().map_or(NW_AGAIN, |found| conclude(found.map(keep), status)))
    })
}

/// As `nw_probe` with no timeout, and copies as much of the message's start as fits in `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_peek(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the operation ends before this call returns.
        let (buffer, from) = (unsafe { region(buffer, capacity) }?, select(from, handle)?);
        let peeked = handle.recv_held(&from, Target::peek(buffer));
        Ok(conclude(peeked.map(|it| it.1), status))
    })
}
