//! Waiting for operations by their requests.

use std::cell::Cell;

use super::envelope::{NW_FOREVER, array, conclude, limit, nw_status};
use super::handle::{Host, nw_endpoint};
use super::request::{nw_request, refuse};
use super::result::nw_result::{self, NW_AGAIN, NW_OK};
use super::result::required;
use crate::endpoint::Wait;
use crate::engine::Engine;
use crate::protocol::OpId;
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
    endpoint.enter(|host| {
        let requests = std::slice::from_mut(required(request, "request")?);
        host.wait_any(requests, timeout, &mut 0, status)
    })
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
    endpoint.enter(|host| {
        // SAFETY: the caller has `count` requests there.
        let requests = unsafe { &mut *array(requests, count, "requests")? };
        host.wait_any(requests, timeout, required(index, "index")?, status)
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
    endpoint.enter(|host| {
        // SAFETY: the caller has `count` requests there.
        let requests = unsafe { &mut *array(requests, count, "requests")? };
        for (nth, request) in requests.chunks_mut(1).enumerate().filter(|(_, it)| !it[0].is_null())
        {
            // SAFETY: the caller has `count` statuses there, unless it is null.
            let status = (!statuses.is_null()).then(|| unsafe { &mut *statuses.add(nth) });
            match host.wait_any(request, NW_FOREVER, &mut 0, status)? {
                NW_OK => {}
                error => return Ok(error),
            }
        }
        Ok(NW_OK)
    })
}

impl nw_request {
    /// The outcome, after which this is null; or a wildcard's news of a failure.
    #[inline(always)]
    fn take_outcome(&mut self, engine: &mut Engine) -> Option<Result<Status>> {
        let outcome = match OpId(self.id) {
            _ if self.is_null() => return None,
            OpId::NONE => Ok(Status::default()),
            id => match engine.protocol.collect(id) {
                Some(outcome) => outcome,
                None => return engine.protocol.take_failure_for(id).map(Err),
            },
        };
        *self = Self::NULL;
        Some(outcome)
    }
}

impl Host {
    fn wait_any(
        &mut self,
        requests: &mut [nw_request],
        timeout: u64,
        index: &mut usize,
        status: Option<&mut nw_status>,
    ) -> Result<nw_result> {
        let requests = Cell::from_mut(requests).as_slice_of_cells();
        let live = || requests.iter().map(Cell::get).filter(|request| !request.is_null());
        let engine = self.endpoint.observe()?;
        if live().next().is_none() || !live().all(|it| it.is_good(self.family, &engine)) {
            return Ok(refuse());
        }
        drop(engine);

        let mut seen = None;
        let first_outcome = |engine: &mut Engine| {
            let epoch = engine.protocol.epoch();
            if seen.replace(epoch) == Some(epoch) {
                return None;
            }
            requests.iter().enumerate().find_map(|(nth, cell)| {
                let mut request = cell.get();
                let outcome = request.take_outcome(engine)?;
                cell.set(request);
                *index = nth;
                Some(outcome)
            })
        };
        let forsaken = |engine: &Engine| live().all(|it| engine.protocol.is_forsaken(OpId(it.id)));
        let wait = Wait::new("for a request", limit(timeout));
        let outcome = self.endpoint.wait_until(wait, first_outcome, forsaken)?;
        Ok(outcome.map_or(NW_AGAIN, |outcome| conclude(outcome, status)))
    }
}
