//! Looking at a message without receiving it.

use std::ffi::c_void;

use super::envelope::{conclude, limit, nw_match, nw_status, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_AGAIN};
use super::result::required;
use crate::protocol::Protocol;
use crate::{Claim, Error};

/// Waits for a message that a receive would match, and gives its source, tag and full length.
#[unsafe(no_mangle)]
pub extern "C" fn nw_probe(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    timeout: u64,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|host| {
        let selector = select(from, &host.endpoint)?;
        let found = host.endpoint.look_for(&selector, limit(timeout), Protocol::probe);
        Ok(found.transpose().map_or(NW_AGAIN, |found| conclude(found, status)))
    })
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
    endpoint.enter(|host| {
        let (claimed, selector) = (required(claimed, "claimed")?, select(from, &host.endpoint)?);
        let context = from.map_or(0, |from| from.context);
        let keep = |Claim { envelope, status }| {
            let (source, tag, claim) = (envelope.source.0, envelope.tag.0, envelope.context.0);
            *claimed = nw_match { source, tag, claim, ignore: 0, context };
            status
        };
        let found = host.endpoint.look_for(&selector, limit(timeout), Protocol::claim);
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
    endpoint.enter(|host| {
        let endpoint = &mut host.endpoint;
        // SAFETY: the operation ends before this call returns.
        let (buffer, selector) = (unsafe { region(buffer, capacity) }?, select(from, endpoint)?);
        let peeked = endpoint
            .look_for(&selector, None, |protocol, selector| protocol.peek(selector, buffer))
            .and_then(|id| id.ok_or(Error::Cancelled))
            .and_then(|id| endpoint.finish(id, "in a peek", Protocol::collect));
        Ok(conclude(peeked, status))
    })
}
