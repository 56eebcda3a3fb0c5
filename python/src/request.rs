//! Operations that have been started, and the memory that they keep alive.

use std::cell::{Cell, RefCell, RefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire::Ticket;
use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::types::PyList;
use pyo3::{PyTraverseError, PyVisit};

use crate::buffer::{Buffer, Retiring};
use crate::collective::Operands;
use crate::envelope::Status;
use crate::gil::Guarded;
use crate::group::Group;
use crate::handles::Handles;
use crate::pickle::{Message, Pickled, unpickle};
use crate::{errors, recycle};

/// A send, a receive or a collective that is under way. Wait for it, or `await` it.
///
/// If it is dropped before a wait has seen it finish, a receive takes no message, and anything else
/// goes on.
#[pyclass(frozen, generic, module = "nearwire")]
pub struct Request {
    pub handles: Arc<Handles>,
    /// Apart from the state, so that a request can be cancelled while another call waits for it.
    ticket: Guarded<Cell<Ticket>>,
    state: Guarded<RefCell<State>>,
}

pub type Started<'py> = PyResult<Bound<'py, Request>>;

/// What an operation uses until it has finished.
pub enum Keeping {
    Send { _data: Buffer },
    Receive { _buffer: Buffer },
    SendPickled { _pickle: Box<Pickled> },
    ReceivePickled,
    Collective(Box<Operands>),
}

impl Keeping {
    fn is_receive(&self) -> bool {
        matches!(self, Self::Receive { .. } | Self::ReceivePickled)
    }
}

enum State {
    Pending(nearwire::Request<u8>, Keeping),
    /// With the status of a receive.
    Done(Option<nearwire::Status>),
    /// Kept until it has been unpickled, which a signal may interrupt.
    Arrived(Message, nearwire::Status),
    Unpickled(Py<PyAny>, nearwire::Status),
    Failed(Py<PyBaseException>),
}

impl Request {
    #[inline(always)]
    pub fn of<'py>(
        py: Python<'py>,
        group: &Group,
        started: nearwire::Request<u8>,
        keeping: Keeping,
    ) -> Started<'py> {
        let (ticket, finished) = (started.ticket(), group.handles.finished.get(py));
        let is_sent = matches!(keeping, Keeping::Send { .. }) && started.buffer().is_some();
        let state = if is_sent { State::Done(None) } else { State::Pending(started, keeping) };
        let request = if let Some(request) = finished.take(py) {
            request.get().ticket.get(py).set(ticket);
            *request.get().state(py)? = state;
            request
        } else {
            let (ticket, state) = (Guarded::new(ticket.into()), Guarded::new(state.into()));
            Bound::new(py, Self { handles: group.handles.clone(), ticket, state })?
        };
        if is_sent {
            finished.push(&request);
        }
        Ok(request)
    }

    pub fn ticket(&self, py: Python<'_>) -> Ticket {
        self.ticket.get(py).get()
    }

    #[inline]
    fn state<'a>(&'a self, py: Python<'a>) -> PyResult<RefMut<'a, State>> {
        let busy = |_| PyRuntimeError::new_err("another call is waiting for this request");
        self.state.get(py).try_borrow_mut().map_err(busy)
    }

    /// Waits, and says whether the request has finished. An error leaves it pending.
    #[inline]
    fn finish(this: &Bound<'_, Self>, timeout: Option<Duration>) -> PyResult<bool> {
        let (py, handles) = (this.py(), &this.get().handles);
        let mut state = this.get().state(py)?;
        let State::Pending(request, keeping) = &mut *state else { return Ok(true) };
        let outcome = handles.call(py, |ep| match timeout {
            None => ep.wait(request).map(Some),
            Some(timeout) => ep.wait_timeout(request, timeout),
        });
        if request.buffer().is_none() {
            return outcome.map(|_| false);
        }
        *state = match (outcome, keeping) {
            (Err(error), _) => State::Failed(error.into_value(py)),
            (Ok(status), Keeping::Receive { .. }) => State::Done(status),
            (Ok(Some(status)), Keeping::ReceivePickled) => {
                let message = state.take().and_then(|(request, _)| request.into_buffer());
                State::Arrived(message.unwrap_or_default().into(), status)
            }
            (_, Keeping::Collective(operands)) => {
                operands.deliver();
                State::Done(None)
            }
            _ => State::Done(None),
        };
        if matches!(*state, State::Done(_)) {
            handles.finished.get(py).push(this);
        }
        Ok(true)
    }

    #[inline]
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let state = self.state(py)?;
        match &*state {
            State::Pending(..) => Err(timed_out()),
            State::Done(None) => Ok(py.None().into_bound(py)),
            State::Done(Some(status)) => recycle::status(py, *status).map(Bound::into_any),
            &State::Arrived(ref message, status) => {
                let message = message.clone();
                drop(state);
                let object = unpickle(py, &message, status)?;
                *self.state(py)? = State::Unpickled(object.clone().unbind(), status);
                Ok(object)
            }
            State::Unpickled(object, _) => Ok(object.bind(py).clone()),
            State::Failed(exception) => {
                Err(PyErr::from_value(exception.bind(py).clone().into_any()))
            }
        }
    }

    /// Ends a receive without its message. Gives `false` if that has to wait for the transfer's end.
    pub fn put_back(&self, py: Python<'_>) -> PyResult<bool> {
        let mut state = self.state(py)?;
        let State::Pending(request, keeping) = &mut *state else { return Ok(true) };
        if !keeping.is_receive() || self.handles.is_closed(py) || self.handles.is_forked() {
            return Ok(true);
        }
        self.handles.call(py, |ep| Ok(ep.is_ready(&*request)? | ep.put_back(request)?))
    }
}

impl State {
    fn take(&mut self) -> Option<(nearwire::Request<u8>, Keeping)> {
        match std::mem::replace(self, Self::Done(None)) {
            Self::Pending(request, keeping) => Some((request, keeping)),
            _ => None,
        }
    }
}

#[pymethods]
impl Request {
    /// Waits, and gives a receive's status or unpickled object, and otherwise `None`. After
    /// `timeout` seconds it raises `TimeoutError`, and the request goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait<'py>(this: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        Self::finish(this, duration(this.py(), timeout)?)?;
        this.get().result(this.py())
    }

    /// Polls once, and says whether the request has finished. If it has failed, this raises.
    fn test(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(Self::finish(this, Some(Duration::ZERO))?
            && this.get().result(this.py()).map(|_| true)?)
    }

    /// Cancels the operation as if it had never been started, and says whether that was possible.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let ticket = self.ticket(py);
        self.handles.call(py, |ep| ep.cancel(ticket))
    }

    /// A receive's status, once a wait or a test has seen the request succeed.
    #[getter]
    fn status(&self, py: Python<'_>) -> Option<Status> {
        match *self.state.get(py).try_borrow().ok()? {
            State::Done(Some(status)) | State::Arrived(_, status) | State::Unpickled(_, status) => {
                Some(Status(status))
            }
            _ => None,
        }
    }

    /// A failed request's exception refers to the frames that raised it, and so often to the request.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // SAFETY: the collector has the GIL, and no Python object is touched.
        match self.state.get(unsafe { Python::assume_attached() }).try_borrow().as_deref() {
            Ok(State::Unpickled(object, _)) => visit.call(object),
            Ok(State::Failed(exception)) => visit.call(exception),
            _ => Ok(()),
        }
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static WAIT: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        WAIT.import(this.py(), "nearwire._asyncio", "wait")?.call1((this,))
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.state.get_mut().get_mut(), State::Pending(..)) {
            return;
        }
        let has_left = Python::attach(|py| {
            self.put_back(py).map_or_else(|error| error.write_unraisable(py, None), drop);
            self.handles.has_left(py)
        });
        if let Some((request, keeping)) = self.state.get_mut().get_mut().take()
            && request.buffer().is_none()
            && !has_left
        {
            request.drop_with(Retiring(Some(Box::new(keeping))));
        }
    }
}

/// Waits for all of `requests`, and gives their results, or raises the first error among them.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub fn wait_all<'py>(
    py: Python<'py>,
    requests: &Bound<'py, PyAny>,
    timeout: Option<f64>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let deadline = duration(py, timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
    let requests = collect(requests)?;
    for request in &requests {
        Request::finish(request, deadline.map(|deadline| deadline - Instant::now()))?;
    }
    let mut results = Vec::with_capacity(requests.len());
    for request in &requests {
        results.push(request.get().result(py)?);
    }
    Ok(results)
}

/// Waits until one of `requests` has finished, and gives the first such index. Its `wait` gives the
/// outcome at once.
#[pyfunction]
#[pyo3(signature = (requests, timeout = None))]
pub fn wait_any(
    py: Python<'_>,
    requests: &Bound<'_, PyAny>,
    timeout: Option<f64>,
) -> PyResult<usize> {
    let (timeout, requests) = (duration(py, timeout)?, collect(requests)?);
    let first = requests.first().ok_or_else(|| errors::invalid(py, "there are no requests"))?;
    let tickets: Vec<_> = requests.iter().map(|request| request.get().ticket(py)).collect();
    // A look first keeps the GIL if one is ready.
    let ready =
        first.get().handles.call(py, |ep| match ep.wait_any(&tickets, Some(Duration::ZERO))? {
            None => ep.wait_any(&tickets, timeout),
            ready => Ok(ready),
        });
    let index = ready?.ok_or_else(timed_out)?;
    Request::finish(&requests[index], Some(Duration::ZERO))?;
    Ok(index)
}

fn collect<'py>(requests: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Request>>> {
    let mut all = Vec::with_capacity(requests.cast::<PyList>().map_or(0, |list| list.len()));
    for request in requests.try_iter()? {
        all.push(request?.cast_into_exact()?);
    }
    Ok(all)
}

/// `None` for a time too long to tell from for ever.
fn duration(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    if seconds.is_some_and(f64::is_nan) {
        return Err(errors::invalid(py, "the timeout is not a number"));
    }
    Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok()))
}

fn timed_out() -> PyErr {
    PyTimeoutError::new_err("the timeout has passed with a request still pending")
}
