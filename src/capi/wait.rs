//! Waiting for operations by their requests.

use std::ops::ControlFlow::{Break, Continue};

use super::envelope::{NW_FOREVER, array, conclude, limit, nw_status};
use super::handle::nw_endpoint;
use super::request::{nw_request, refuse};
use super::result::nw_result::{self, NW_AGAIN, NW_OK};
use super::result::required;
use crate::engine::{Completion, Handle, OpId, Wait};
use crate::{Result, Status};

/// Waits for an operation, returns its outcome, and makes `request` null.
///
/// A request that is not null afterwards is still pending: after `NW_AGAIN`, after
/// `NW_ERR_DEADLOCK`, and when a receive from any source reports a peer's failure.
#[unsafe(no_mangle)]
pub extern "C" fn nw_wait(
    endpoint: nw_endpoint,
    request: Option<&mut nw_request>,
    timeout: u64,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| wait(handle, required(request, "request")?, timeout, status))
}

/// As `nw_wait`, for whichever request is first to have an outcome, and gives its `index`. Null
/// requests are skipped, but not all may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_any(
    endpoint: nw_endpoint,
    requests: *mut nw_request,
    count: usize,
    timeout: u64,
    index: Option<&mut usize>,
    status: Option<&mut nw_status>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has `count` requests there.
        let requests = unsafe { &mut *array(requests, count, "requests")? };
        wait_any(handle, requests, timeout, required(index, "index")?, status)
    })
}

/// As `nw_wait` with no timeout, for each request that is not null. It stops at the first error,
/// and may then be repeated. `statuses` is null, or has room for `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_all(
    endpoint: nw_endpoint,
    requests: *mut nw_request,
    count: usize,
    statuses: *mut nw_status,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has `count` requests there.
        let requests = unsafe { &mut *array(requests, count, "requests")? };
        for (nth, request) in requests.iter_mut().enumerate().filter(|(_, it)| !it.is_null()) {
            // SAFETY: the caller has `count` statuses there, unless it is null.
            let status = (!statuses.is_null()).then(|| unsafe { &mut *statuses.add(nth) });
            match wait(handle, request, NW_FOREVER, status)? {
                NW_OK => {}
                error => return Ok(error),
            }
        }
        Ok(NW_OK)
    })
}

#[inline(always)]
fn wait(
    handle: &mut Handle,
    request: &mut nw_request,
    timeout: u64,
    status: Option<&mut nw_status>,
) -> Result<nw_result> {
    let begun = match request.id_in(handle) {
        Some(OpId::NONE) => Break(Some(Status::default())),
        Some(id) => handle.begin_wait(id, limit(timeout))?,
        None => Continue(()),
    };
    match begun {
        Break(None) => Ok(NW_AGAIN),
        Break(Some(done)) => {
            *request = nw_request::NULL;
            Ok(conclude(Ok(done), status))
        }
        Continue(()) => wait_any(handle, std::slice::from_mut(request), timeout, &mut 0, status),
    }
}

#[inline(never)]
fn wait_any(
    handle: &mut Handle,
    requests: &mut [nw_request],
    timeout: u64,
    index: &mut usize,
    status: Option<&mut nw_status>,
) -> Result<nw_result> {
    let live = || requests.iter().enumerate().filter(|(_, request)| !request.is_null());
    let mut any = false;
    for (_, request) in live() {
        any = request.live_id(handle)?.is_some();
        if !any {
            break;
        }
    }
    if !any {
        return Ok(refuse());
    }
    let ready = handle.wait_for_first(
        live().map(|(_, it)| it.id()),
        Wait::new("for a request", limit(timeout)),
    )?;
    let Some((nth, id)) = ready.and_then(|ready| live().nth(ready)).map(|(nth, it)| (nth, it.id()))
    else {
        return Ok(NW_AGAIN);
    };
    let completion = match id {
        OpId::NONE => Some(Completion { word: 0, outcome: Ok(Default::default()), pending: false }),
        id => handle.with(|engine| engine.protocol.collect(id, false))?,
    };
    // Another thread may have put an earlier message back, for which the receive now waits.
    let Some(completion) = completion else {
        return wait_any(handle, requests, timeout, index, status);
    };
    *index = nth;
    if !completion.pending {
        requests[nth] = nw_request::NULL;
    }
    Ok(conclude(completion.outcome.map(|it| it.1), status))
}
