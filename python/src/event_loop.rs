//! What `nearwire._asyncio` needs: an endpoint's descriptor, which requests have become ready, and a
//! way to give a receive up. That module's protocols have the types.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::handles::Handles;
use crate::request::Request;

#[pymethods]
impl Request {
    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static WAIT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        WAIT.import(this.py(), "nearwire._asyncio", "wait")?.call1((this,))
    }

    /// `None`, which says that a request is no future. asyncio asks just before it makes a task to
    /// await the request, and that task must be able to give a receive up.
    #[getter]
    fn _asyncio_future_blocking<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static EXPECT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        EXPECT.import(this.py(), "nearwire._asyncio", "expect_task")?.call1((this,))
    }

    /// Ends a receive that has not been collected, so that it takes no message.
    fn _give_up(&self, py: Python<'_>) -> PyResult<()> {
        self.give_up(py)
    }

    /// The same for all requests of one endpoint, while a poller of it exists.
    fn _endpoint_key(&self) -> usize {
        Arc::as_ptr(&self.handles).addr()
    }

    fn _new_poller(&self, py: Python<'_>) -> PyResult<Poller> {
        let descriptor = self.handles.call(py, nearwire::Endpoint::descriptor)?;
        Ok(Poller { handles: self.handles.clone(), descriptor, ready: Ready::default() })
    }
}

/// Polls the endpoint of a request, for one event loop.
#[pyclass(frozen, module = "nearwire._native")]
struct Poller {
    handles: Arc<Handles>,
    descriptor: Arc<OwnedFd>,
    ready: Ready,
}

/// The keys of the requests that have become ready.
#[derive(Clone, Default)]
struct Ready(Arc<Mutex<Vec<usize>>>);

impl Ready {
    fn keys(&self) -> MutexGuard<'_, Vec<usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Watch(Ready, usize);

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.0.keys().push(self.1);
    }
}

#[pymethods]
impl Poller {
    fn fileno(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    /// Has `poll` give `key` once a wait for `request` would return at once.
    fn watch(&self, py: Python<'_>, request: &Request, key: usize) -> PyResult<()> {
        let waker = Waker::from(Arc::new(Watch(self.ready.clone(), key)));
        let ticket = request.ticket(py);
        if self.handles.call(py, |ep| ep.wake_when_ready(ticket, &waker))? {
            waker.wake();
        }
        Ok(())
    }

    /// Whether anything has moved, and the keys that have become ready.
    fn poll(&self, py: Python<'_>) -> PyResult<(bool, Vec<usize>)> {
        let moved = self.handles.call(py, nearwire::Endpoint::progress)?;
        Ok((moved, std::mem::take(&mut self.ready.keys())))
    }

    /// How many seconds the loop may sleep on the descriptor, or `None` if it should poll again.
    fn arm(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        let limit = self.handles.call(py, nearwire::Endpoint::arm)?;
        Ok(limit.filter(|_| self.ready.keys().is_empty()).map(|limit| limit.as_secs_f64()))
    }

    fn disarm(&self, py: Python<'_>) -> PyResult<()> {
        self.handles.call(py, nearwire::Endpoint::disarm)
    }
}
