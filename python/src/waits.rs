//! Waiting for several requests. A call collects only the receives whose outcomes it hands over.

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::deadline::{Deadline, timed_out};
use crate::errors;
use crate::ready::{succeeds_soon, until_ready};
use crate::request::Request;

/// Waits for all of `requests`, and gives their results, or raises the first error among them.
/// After a timeout, a signal or a failed request, the other receives have taken no message yet.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub fn wait_all<'py>(
    py: Python<'py>,
    requests: &Bound<'py, PyAny>,
    timeout: Option<f64>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let (deadline, requests) = (Deadline::after(py, timeout)?, list_of(requests)?);
    // During a wait, another thread may give a receive up, and so make a ready one pending again.
    while !all_succeed_soon(&requests, deadline)? {
        requests.iter().try_for_each(|request| wait_without_taking(request, deadline))?;
        for request in requests.iter().filter(|it| !it.get().is_open_receive(py)) {
            request.get().result(py)?;
        }
        if deadline.has_passed() && !all_succeed_soon(&requests, Deadline::Now)? {
            return Err(timed_out());
        }
    }
    let mut results = Vec::with_capacity(requests.len());
    for request in &requests {
        Request::finish(request, Deadline::Never)?;
        results.push(request.get().result(py)?);
    }
    Ok(results)
}

/// Whether every request can be collected without a wait or an error. No other thread runs meanwhile.
#[inline]
fn all_succeed_soon(requests: &[Bound<'_, Request>], deadline: Deadline) -> PyResult<bool> {
    // Messages tend to come in the order of their receives, so the polls for the last often do for all.
    // If they do not, going on from the first gives each message a moment of its own.
    if let [_, .., last] = requests
        && let (py, it) = (last.py(), last.get())
        && it.is_open_receive(py)
    {
        succeeds_soon(py, &it.handles, it.ticket(py), deadline)?;
    }
    for request in requests {
        let (py, it) = (request.py(), request.get());
        let succeeds = it.has_succeeded(py)
            || it.is_open_receive(py) && succeeds_soon(py, &it.handles, it.ticket(py), deadline)?;
        if !succeeds {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Finishes `request`, but leaves a receive that succeeds uncollected.
fn wait_without_taking(request: &Bound<'_, Request>, deadline: Deadline) -> PyResult<()> {
    let (py, it) = (request.py(), request.get());
    let ticket = it.ticket(py);
    if !it.is_open_receive(py) {
        Request::finish(request, deadline)?;
    } else if until_ready(py, &it.handles, &[ticket], deadline)?.is_some()
        && it.handles.call(py, |ep| ep.has_failed(ticket))?
    {
        Request::finish(request, Deadline::Now)?;
    }
    Ok(())
}

/// Waits until one of `requests` has finished, and gives the first such index. That one has taken
/// its message, and its `wait` gives the outcome at once.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub fn wait_any(
    py: Python<'_>,
    requests: &Bound<'_, PyAny>,
    timeout: Option<f64>,
) -> PyResult<usize> {
    let (deadline, requests) = (Deadline::after(py, timeout)?, list_of(requests)?);
    let first = requests.first().ok_or_else(|| errors::invalid(py, "there are no requests"))?;
    let tickets: Vec<_> = requests.iter().map(|request| request.get().ticket(py)).collect();
    // As in `wait_all`, one that was ready may be pending again.
    loop {
        let index = until_ready(py, &first.get().handles, &tickets, deadline)?;
        let index = index.ok_or_else(timed_out)?;
        if Request::finish(&requests[index], Deadline::Now)? {
            return Ok(index);
        }
    }
}

fn list_of<'py>(requests: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Request>>> {
    let mut all = Vec::with_capacity(requests.cast::<PyList>().map_or(0, |list| list.len()));
    for request in requests.try_iter()? {
        all.push(request?.cast_into_exact()?);
    }
    Ok(all)
}
