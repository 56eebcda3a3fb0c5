//! Waiting for requests to be ready, which collects none of them.

use std::sync::Arc;
use std::time::Duration;

use nearwire::{Endpoint, Ticket};
use pyo3::prelude::*;

use crate::deadline::Deadline;
use crate::handles::Handles;

/// How many looks at requests a wait takes, between polls, before it releases the GIL.
const LOOKS: usize = 128;

/// Waits until one of `tickets` is ready, and gives the first such index. A signal that has come
/// meanwhile is raised here, while a receive can still be given up.
#[inline]
pub fn until_ready(
    py: Python<'_>,
    handles: &Arc<Handles>,
    tickets: &[Ticket],
    deadline: Deadline,
) -> PyResult<Option<usize>> {
    let soon = handles.call(py, |ep| match spin(ep, tickets, deadline)? {
        None => ep.wait_any(tickets, Some(Duration::ZERO)),
        ready => Ok(ready),
    })?;
    if soon.is_some() || deadline.has_passed() {
        return Ok(soon);
    }
    let ready = handles.call(py, |ep| ep.wait_any(tickets, deadline.left()))?;
    py.check_signals().map(|()| ready)
}

/// Whether a receive has its message, or gets it within a moment. This keeps the GIL.
#[inline(always)]
pub fn succeeds_soon(
    py: Python<'_>,
    handles: &Arc<Handles>,
    ticket: Ticket,
    deadline: Deadline,
) -> PyResult<bool> {
    handles.call(py, |ep| match deadline {
        Deadline::Now => Ok(ep.is_ready(ticket)? && !ep.has_failed(ticket)?),
        _ => ep.succeeds_soon(ticket),
    })
}

/// Polls for a moment, and gives the index of the first of `tickets` to be ready.
fn spin(
    ep: &mut Endpoint,
    tickets: &[Ticket],
    deadline: Deadline,
) -> nearwire::Result<Option<usize>> {
    let polls = if matches!(deadline, Deadline::Now) { 0 } else { LOOKS / tickets.len() };
    for _ in 0..polls {
        for (index, ticket) in tickets.iter().enumerate() {
            if ep.is_ready(ticket)? {
                return Ok(Some(index));
            }
        }
        ep.progress()?;
    }
    Ok(None)
}
