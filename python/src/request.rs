//! Operations that have been started, and the memory that they keep alive.
//!
//! A receive's outcome stays with the engine until the call that hands it to the program *collects*
//! it. Up to then the receive can be given up, and takes no message. So a wait first waits for the
//! receive to be ready, which can be interrupted, and collects it as its last step.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::sync::Arc;

use nearwire::Ticket;
use pyo3::exceptions::{PyBaseException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::arrays::Message;
use crate::buffer::{Buffer, Retiring};
use crate::deadline::{Deadline, timed_out};
use crate::gil::Guarded;
use crate::group::Group;
use crate::handles::Handles;
use crate::operands::Operands;
use crate::pickle::{Pickled, unpickle};
use crate::ready::until_ready;
use crate::scalars::Returned;
use crate::status::{self, Status};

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
    Send {
        _data: Buffer,
    },
    Receive {
        _buffer: Buffer,
    },
    SendPickled {
        _pickle: Box<Pickled>,
    },
    ReceivePickled,
    /// With what it returns, if its data was a scalar.
    Collective(Box<Operands>, Option<Returned>),
}

impl Keeping {
    fn is_receive(&self) -> bool {
        matches!(self, Self::Receive { .. } | Self::ReceivePickled)
    }
}

enum State {
    /// Not yet collected, though it may be ready.
    Pending(nearwire::Request<u8>, Keeping),
    /// With the status of a receive.
    Done(Option<nearwire::Status>),
    /// Kept until it has been unpickled, which a signal may interrupt.
    Arrived(Message, nearwire::Status),
    Unpickled(Py<PyAny>, nearwire::Status),
    Returned(Returned),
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
        let ticket = started.ticket();
        let Some(request) = take_unused(py, &group.handles) else {
            return Self::new(py, group, ticket, State::Pending(started, keeping));
        };
        request.get().ticket.get(py).set(ticket);
        let mut state = request.get().state.get(py).borrow_mut();
        // An unused request is `Done`, which owns nothing. Not dropping it saves a copy of the new state.
        std::mem::forget(std::mem::replace(&mut *state, State::Pending(started, keeping)));
        drop(state);
        Ok(request)
    }

    /// As [`of`](Self::of), for a send of `data`, which may have finished as it started.
    #[inline(always)]
    pub fn of_send<'py>(
        py: Python<'py>,
        group: &Group,
        started: nearwire::Request<u8>,
        data: Buffer,
    ) -> Started<'py> {
        if started.buffer().is_none() {
            return Self::of(py, group, started, Keeping::Send { _data: data });
        }
        let request = match take_unused(py, &group.handles) {
            Some(request) => {
                request.get().ticket.get(py).set(started.ticket());
                if let State::Done(status) = &mut *request.get().state.get(py).borrow_mut() {
                    *status = None;
                }
                request
            }
            None => Self::new(py, group, started.ticket(), State::Done(None))?,
        };
        keep_for_reuse(&request);
        Ok(request)
    }

    #[inline(never)]
    fn new<'py>(py: Python<'py>, group: &Group, ticket: Ticket, state: State) -> Started<'py> {
        let (ticket, state) = (Guarded::new(ticket.into()), Guarded::new(state.into()));
        Bound::new(py, Self { handles: group.handles.clone(), ticket, state })
    }

    pub fn ticket(&self, py: Python<'_>) -> Ticket {
        self.ticket.get(py).get()
    }

    /// Whether this is a receive that has not been collected, and that no call is waiting for.
    #[inline]
    pub fn is_open_receive(&self, py: Python<'_>) -> bool {
        match self.state.get(py).try_borrow().as_deref() {
            Ok(State::Pending(request, keeping)) => {
                keeping.is_receive() && request.buffer().is_none()
            }
            _ => false,
        }
    }

    /// Whether the outcome has been collected, and is no error.
    #[inline]
    pub fn has_succeeded(&self, py: Python<'_>) -> bool {
        let state = self.state.get(py).try_borrow();
        state.is_ok_and(|state| !matches!(*state, State::Pending(..) | State::Failed(_)))
    }

    #[inline]
    fn state<'a>(&'a self, py: Python<'a>) -> PyResult<RefMut<'a, State>> {
        let busy = |_| PyRuntimeError::new_err("another call is waiting for this request");
        self.state.get(py).try_borrow_mut().map_err(busy)
    }

    /// Waits, collects the outcome, and says whether there was one. An error leaves it pending.
    #[inline(always)]
    pub fn finish(this: &Bound<'_, Self>, deadline: Deadline) -> PyResult<bool> {
        let mut state = this.get().state(this.py())?;
        match *state {
            State::Pending(..) => Self::finish_pending(this, &mut state, deadline),
            _ => Ok(true),
        }
    }

    fn finish_pending(
        this: &Bound<'_, Self>,
        state: &mut State,
        deadline: Deadline,
    ) -> PyResult<bool> {
        let (py, handles) = (this.py(), &this.get().handles);
        let State::Pending(request, keeping) = state else { return Ok(true) };
        let outcome = loop {
            let outcome = handles.call(py, |ep| match deadline {
                Deadline::Now => ep.test(request),
                _ if keeping.is_receive() => ep.test_soon(request),
                _ => match deadline.left() {
                    None => ep.wait(request).map(Some),
                    Some(timeout) => ep.wait_timeout(request, timeout),
                },
            });
            if let (&Ok(Some(status)), Keeping::Receive { .. }) = (&outcome, &*keeping) {
                *state = State::Done(Some(status));
                keep_for_reuse(this);
                return Ok(true);
            }
            if !matches!(outcome, Ok(None)) || deadline.has_passed() {
                break outcome;
            }
            until_ready(py, handles, &[request.ticket()], deadline)?;
        };
        if request.buffer().is_none() {
            return outcome.map(|_| false);
        }
        let finished = match (outcome, keeping) {
            (Err(error), _) => State::Failed(error.into_value(py)),
            (Ok(Some(status)), Keeping::ReceivePickled) => {
                let message = state.take().and_then(|(request, _)| request.into_buffer());
                State::Arrived(message.unwrap_or_default().into(), status)
            }
            (_, Keeping::Collective(operands, returned)) => {
                operands.deliver();
                returned.take().map_or(State::Done(None), State::Returned)
            }
            _ => State::Done(None),
        };
        *state = finished;
        if matches!(*state, State::Done(_)) {
            keep_for_reuse(this);
        }
        Ok(true)
    }

    #[inline(always)]
    pub fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let state = self.state(py)?;
        match &*state {
            State::Pending(..) => Err(timed_out()),
            State::Done(None) => Ok(py.None().into_bound(py)),
            State::Done(Some(status)) => status::shared(py, *status).map(Bound::into_any),
            &State::Arrived(ref message, status) => {
                let message = message.clone();
                drop(state);
                self.unpickle(py, message, status)
            }
            State::Unpickled(object, _) => Ok(object.bind(py).clone()),
            State::Returned(returned) => returned.value(py),
            State::Failed(exception) => {
                Err(PyErr::from_value(exception.bind(py).clone().into_any()))
            }
        }
    }

    #[inline(never)]
    fn unpickle<'py>(
        &self,
        py: Python<'py>,
        message: Message,
        status: nearwire::Status,
    ) -> PyResult<Bound<'py, PyAny>> {
        let object = unpickle(py, &message, status)?;
        *self.state(py)? = State::Unpickled(object.clone().unbind(), status);
        Ok(object)
    }

    /// Ends an [open](Self::is_open_receive) receive, whose message returns to its place in the queue.
    pub fn give_up(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_open_receive(py)
            && !self.handles.is_closed(py)
            && !self.handles.is_forked()
            && let State::Pending(request, _) = &mut *self.state(py)?
        {
            self.handles.call(py, |ep| ep.put_back(request))?;
        }
        Ok(())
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
    /// Waits, and gives a receive's status or unpickled object, or what a collective returns. After
    /// `timeout` seconds it raises `TimeoutError`, and the request goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait<'py>(this: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        Self::finish(this, Deadline::after(this.py(), timeout)?)?;
        this.get().result(this.py())
    }

    /// Polls once, and says whether the request has finished. If it has failed, this raises.
    fn test(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(Self::finish(this, Deadline::Now)? && this.get().result(this.py()).map(|_| true)?)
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
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.state.get_mut().get_mut(), State::Pending(..)) {
            return;
        }
        let has_left = Python::attach(|py| {
            // `drop_with` would give a receive up only at the next call, and would read its message
            // out of a buffer that the program may have changed by then.
            self.give_up(py).unwrap_or_else(|error| error.write_unraisable(py, None));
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

/// The latest requests to finish, the oldest first. None holds a Python object. New requests are made
/// out of them, since making and freeing a Python object takes longer than sending a short message.
static FINISHED: Guarded<RefCell<VecDeque<Py<Request>>>> =
    Guarded::new(RefCell::new(VecDeque::new()));
const MOST_FINISHED: usize = 1024;

#[inline]
fn keep_for_reuse(request: &Bound<'_, Request>) {
    let mut finished = FINISHED.get(request.py()).borrow_mut();
    if finished.len() == MOST_FINISHED {
        finished.pop_front();
    }
    finished.push_back(request.clone().unbind());
}

/// A finished request of this endpoint that the program no longer refers to.
#[inline]
fn take_unused<'py>(py: Python<'py>, handles: &Arc<Handles>) -> Option<Bound<'py, Request>> {
    let mut finished = FINISHED.get(py).borrow_mut();
    // SAFETY: the object is alive, and this thread has the GIL.
    let is_unused = unsafe { ffi::Py_REFCNT(finished.front()?.as_ptr()) } == 1;
    let request = is_unused.then(|| finished.pop_front())??.into_bound(py);
    Arc::ptr_eq(&request.get().handles, handles).then_some(request)
}
