//! Gives each call a handle to the endpoint, and releases the GIL while it waits.
//!
//! A call that finishes at once keeps the GIL, since winning it back from a busy thread takes 5 ms.
//! One that waits releases it from the engine's wait hook, and takes it now and then to run signal
//! handlers. There is one handle, and so no lock, until two calls overlap.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use nearwire::raw::Paused;
use nearwire::{Endpoint, Error};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::gil::Guarded;
use crate::recycle::FinishedRequests;
use crate::{buffer, errors};

/// How often a wait that is awake runs signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// How often a thread looks again whether another has given it a handle.
const RETRY: Duration = Duration::from_micros(200);

pub struct Handles {
    pool: Guarded<Pool>,
    /// Asks waits to take the GIL and look at the pool. Relaxed: the GIL orders the rest.
    needs_attention: AtomicBool,
    process: u32,
    pub finished: Guarded<FinishedRequests>,
}

#[derive(Default)]
struct Pool {
    #[expect(clippy::vec_box, reason = "handles move in and out at every call")]
    idle: RefCell<Vec<Box<Handle>>>,
    /// Idle or not.
    count: Cell<usize>,
    is_closed: Cell<bool>,
    /// The waits that are running signal handlers, which may make calls of their own.
    paused: RefCell<Vec<(ThreadId, NonNull<Paused<'static>>)>>,
}

// SAFETY: each pointer in `paused` is only followed by the thread that is listed with it.
unsafe impl Send for Pool {}

impl Pool {
    fn paused_here(&self) -> Option<NonNull<Paused<'static>>> {
        let here = thread::current().id();
        self.paused.borrow().iter().rfind(|entry| entry.0 == here).map(|entry| entry.1)
    }
}

struct Handle {
    endpoint: Endpoint,
    wait: Arc<Wait>,
}

/// What a call shares with its handle's wait hook.
#[derive(Default)]
struct Wait {
    /// While the GIL is released: the thread's state, and when it last had the GIL.
    released: Cell<Option<(NonNull<ffi::PyThreadState>, Instant)>>,
    /// What has ended the wait.
    interruption: RefCell<Option<PyErr>>,
    is_closing: Cell<bool>,
}

// SAFETY: only the thread that has the handle uses its `Wait`, and `released` is empty between calls.
unsafe impl Send for Wait {}
// SAFETY: as above.
unsafe impl Sync for Wait {}

impl Handles {
    pub fn new(py: Python<'_>, endpoint: Endpoint) -> Arc<Self> {
        let (pool, needs_attention, finished) = Default::default();
        let handles =
            Arc::new(Self { pool, needs_attention, process: std::process::id(), finished });
        handles.add(py, endpoint);
        handles
    }

    /// Makes a call, which may lose the GIL and so touches no Python object. After
    /// [`Error::Deadlock`] it may be repeated.
    #[inline]
    pub fn call<R>(
        self: &Arc<Self>,
        py: Python<'_>,
        mut call: impl FnMut(&mut Endpoint) -> nearwire::Result<R>,
    ) -> PyResult<R> {
        loop {
            let mut borrowed = Borrowed { handle: Some(self.take(py)?), pool: self.pool.get(py) };
            let Handle { endpoint, wait } = &mut **borrowed.handle.as_mut().expect("it is taken");
            let outcome = call(endpoint);
            wait.take_gil();
            match outcome {
                Ok(value) => return Ok(value),
                Err(error) => self.raise_or_share(py, error, endpoint, wait)?,
            }
        }
    }

    /// As [`call`](Self::call), for one that is never repeated.
    #[inline]
    pub fn call_once<R>(
        self: &Arc<Self>,
        py: Python<'_>,
        call: impl FnOnce(&mut Endpoint) -> nearwire::Result<R>,
    ) -> PyResult<R> {
        let mut borrowed = Borrowed { handle: Some(self.take(py)?), pool: self.pool.get(py) };
        let Handle { endpoint, wait } = &mut **borrowed.handle.as_mut().expect("it is taken");
        let outcome = call(endpoint);
        wait.take_gil();
        outcome.map_err(|error| wait.exception(py, error))
    }

    /// The engine knows of other threads only by their handles, and one of them may yet end a wait.
    #[cold]
    fn raise_or_share(
        self: &Arc<Self>,
        py: Python<'_>,
        error: Error,
        endpoint: &mut Endpoint,
        wait: &Wait,
    ) -> PyResult<()> {
        let threads = || py.import("_thread")?.call_method0(intern!(py, "_count"))?.is_truthy();
        if matches!(error, Error::Deadlock(_)) && self.pool.get(py).count.get() == 1 && threads()? {
            return self.add_shared(py, endpoint.share());
        }
        Err(wait.exception(py, error))
    }

    /// Ends the calls of other threads, and leaves the job. It does nothing in a forked child.
    pub fn leave(&self, py: Python<'_>, cleanly: bool) -> PyResult<()> {
        let pool = self.pool.get(py);
        pool.is_closed.set(true);
        if self.is_forked() {
            return Ok(());
        }
        self.needs_attention.store(true, Relaxed);
        while pool.idle.borrow().len() < pool.count.get() {
            if pool.paused_here().is_some() {
                // This is a signal handler. The call under it ends, and the rank leaves at exit.
                return Ok(());
            }
            py.detach(|| thread::sleep(RETRY));
        }
        pool.count.set(0);
        self.finished.get(py).clear();
        let outcome = pool.idle.take().into_iter().try_for_each(|handle| {
            let Handle { endpoint, wait } = *handle;
            wait.is_closing.set(true);
            let outcome = if cleanly { endpoint.close() } else { endpoint.abort() };
            wait.take_gil();
            outcome.map_err(|error| wait.exception(py, error))
        });
        buffer::release_retired(py);
        outcome
    }

    pub fn has_left(&self, py: Python<'_>) -> bool {
        self.pool.get(py).count.get() == 0
    }

    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    #[inline]
    fn take(self: &Arc<Self>, py: Python<'_>) -> PyResult<Box<Handle>> {
        let pool = self.pool.get(py);
        if !pool.is_closed.get() {
            let mut idle = pool.idle.borrow_mut();
            if (pool.count.get() == 1 || idle.len() > 1)
                && let Some(handle) = idle.pop()
            {
                return Ok(handle);
            }
        }
        self.take_last(py)
    }

    /// Once calls have overlapped, one handle is kept spare, so that none need wait here again.
    #[cold]
    fn take_last(self: &Arc<Self>, py: Python<'_>) -> PyResult<Box<Handle>> {
        let pool = self.pool.get(py);
        loop {
            if self.is_forked() {
                return Err(errors::exception(py, Error::Forked));
            } else if pool.is_closed.get() {
                return Err(errors::closed(py));
            }
            let handle = pool.idle.borrow_mut().pop();
            if let Some(mut handle) = handle {
                // If the system refuses a spare, the next call to need one says so.
                let _ = self.add_shared(py, handle.endpoint.share());
                return Ok(handle);
            } else if let Some(mut paused) = pool.paused_here() {
                // SAFETY: the wait is further up this thread's stack, and does nothing until this
                // returns. Any thread may call the operations of our reductions.
                self.add_shared(py, unsafe { paused.as_mut().share() })?;
            } else {
                self.needs_attention.store(true, Relaxed);
                py.detach(|| thread::sleep(RETRY));
                py.check_signals()?;
            }
        }
    }

    fn add_shared(
        self: &Arc<Self>,
        py: Python<'_>,
        shared: nearwire::Result<Endpoint>,
    ) -> PyResult<()> {
        shared.map(|endpoint| self.add(py, endpoint)).map_err(|error| errors::exception(py, error))
    }

    fn add(self: &Arc<Self>, py: Python<'_>, mut endpoint: Endpoint) {
        let (pool, wait) = (self.pool.get(py), Arc::new(Wait::default()));
        let (handles, state) = (Arc::downgrade(self), wait.clone());
        endpoint.set_wait_hook(move |paused| state.pause(&handles, paused));
        pool.idle.borrow_mut().push(Box::new(Handle { endpoint, wait }));
        pool.count.set(pool.count.get() + 1);
    }

    /// What a wait does when it has the GIL.
    fn attend(self: &Arc<Self>, py: Python<'_>, paused: &mut Paused<'_>) -> PyResult<()> {
        let pool = self.pool.get(py);
        if !pool.is_closed.get()
            && self.needs_attention.swap(false, Relaxed)
            && pool.idle.borrow().is_empty()
        {
            // SAFETY: any thread may call the operations of our reductions.
            self.add_shared(py, unsafe { paused.share() })?;
        }
        let entry = (thread::current().id(), NonNull::from(paused).cast());
        pool.paused.borrow_mut().push(entry);
        let handled = py.check_signals();
        pool.paused.borrow_mut().retain(|&other| other != entry);
        handled
    }
}

impl Wait {
    /// The wait hook.
    fn pause(&self, handles: &Weak<Handles>, paused: &mut Paused<'_>) -> nearwire::Result<()> {
        let Some(handles) = handles.upgrade() else { return Ok(()) };
        let is_wanted = handles.needs_attention.load(Relaxed) && !self.is_closing.get();
        let since = self.released.get().map(|(_, since)| since);
        if is_wanted || since.is_some_and(|since| since.elapsed() >= SIGNAL_INTERVAL) {
            self.take_gil();
            // SAFETY: it has just been taken.
            let py = unsafe { Python::assume_attached() };
            let mut outcome = handles.attend(py, paused);
            if handles.pool.get(py).is_closed.get() && !self.is_closing.get() {
                outcome = outcome.and(Err(errors::closed(py)));
            }
            if let Err(exception) = outcome {
                self.interruption.replace(Some(exception));
            }
        }
        if self.interruption.borrow().is_some() {
            return Err(Error::Cancelled);
        } else if self.released.get().is_none() {
            // SAFETY: the call has the GIL, and touches nothing of Python's until `take_gil`.
            let thread = unsafe { ffi::PyEval_SaveThread() };
            self.released.set(NonNull::new(thread).map(|thread| (thread, Instant::now())));
        }
        Ok(())
    }

    #[inline]
    fn take_gil(&self) {
        if let Some((thread, _)) = self.released.get() {
            self.released.set(None);
            // SAFETY: this thread has released the GIL, and this was its state.
            unsafe { ffi::PyEval_RestoreThread(thread.as_ptr()) };
        }
    }

    #[cold]
    fn exception(&self, py: Python<'_>, error: Error) -> PyErr {
        self.interruption.take().unwrap_or_else(|| errors::exception(py, error))
    }
}

/// Gives a handle back, with the GIL held, even after a panic.
struct Borrowed<'a> {
    handle: Option<Box<Handle>>,
    pool: &'a Pool,
}

impl Drop for Borrowed<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            handle.wait.take_gil();
            self.pool.idle.borrow_mut().push(handle);
            // SAFETY: it has just been taken.
            buffer::release_retired(unsafe { Python::assume_attached() });
        }
    }
}
