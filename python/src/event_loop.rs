//! What `nearwire._asyncio` needs of an endpoint: its descriptor, and which requests have become ready.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::handles::Handles;
use crate::request::Request;

/// Polls the endpoint of a request, for one event loop.
#[pyclass(frozen, module = "nearwire._native")]
pub struct Poller {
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
    #[new]
    fn new(py: Python<'_>, request: &Request) -> PyResult<Self> {
        let descriptor = request.handles.call(py, nearwire::Endpoint::descriptor)?;
        Ok(Self { handles: request.handles.clone(), descriptor, ready: Ready::default() })
    }

    /// The same for all requests of one endpoint, while a poller of it exists.
    #[staticmethod]
    fn endpoint_of(request: &Request) -> usize {
        Arc::as_ptr(&request.handles).addr()
    }

    /// Ends a receive without its message. Gives `False` if that has to wait until it is ready.
    #[staticmethod]
    fn put_back(py: Python<'_>, request: &Request) -> PyResult<bool> {
        request.put_back(py)
    }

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
