//! Gives each call a handle to the endpoint, and releases the GIL while it waits.
//!
//! A call that finishes at once keeps the GIL, since winning it back from a busy thread takes 5 ms.
//! One that waits releases it from the engine's wait hook, and takes it now and then to run signal
//! handlers. It leaves a spare handle for any other thread, so a program without threads has one
//! handle, and takes no lock.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use nearwire::raw::Paused;
use nearwire::{Endpoint, Error};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::gil::Guarded;
use crate::{buffer, errors};

/// How often a wait that is awake runs signal handlers.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// How often a thread looks again whether another has given it a handle.
const RETRY: Duration = Duration::from_micros(200);

pub type Combine<'a> = dyn FnMut(&mut Paused<'_>, [&[u8]; 2]) -> nearwire::Result<Vec<u8>> + 'a;

pub struct Handles {
    pool: Guarded<Pool>,
    /// Asks waits to take the GIL and look at the pool. Relaxed: the GIL orders the rest.
    needs_attention: AtomicBool,
    process: u32,
}

#[derive(Default)]
struct Pool {
    #[expect(clippy::vec_box, reason = "handles move in and out at every call")]
    idle: RefCell<Vec<Box<Handle>>>,
    /// Idle or not. A handle counts until it has finished closing, since it uses buffers till then.
    count: Cell<usize>,
    /// Whether calls are refused.
    is_closed: Cell<bool>,
    /// Whether a thread has taken all the handles, to close them.
    is_leaving: Cell<bool>,
    /// Whether a thread that Python did not start, and so does not count, has needed a handle.
    has_foreign_threads: Cell<bool>,
    /// The waits that are running signal handlers or operations, which may make calls of their own.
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
        let (pool, needs_attention) = Default::default();
        let handles = Arc::new(Self { pool, needs_attention, process: std::process::id() });
        handles.add(py, endpoint);
        handles
    }

    /// Makes a call, which may lose the GIL and so touches no Python object.
    #[inline(always)]
    pub fn call<R>(
        self: &Arc<Self>,
        py: Python<'_>,
        call: impl FnOnce(&mut Endpoint) -> nearwire::Result<R>,
    ) -> PyResult<R> {
        let mut borrowed = Borrowed { handle: Some(self.take(py)?), pool: self.pool.get(py) };
        let Handle { endpoint, wait } = &mut **borrowed.handle.as_mut().expect("it is taken");
        let outcome = call(endpoint);
        wait.take_gil();
        let outcome = outcome.map_err(|error| wait.exception(py, error));
        // The same as its drop, which the compiler does not inline.
        ManuallyDrop::new(borrowed).give_back(py);
        outcome
    }

    /// As [`call`](Self::call), for a reduction. `call` is given a function that runs `combine` with the
    /// GIL, as a signal handler is run. What that raises is the outcome.
    pub fn call_combining(
        self: &Arc<Self>,
        py: Python<'_>,
        combine: impl Fn([&[u8]; 2]) -> PyResult<Vec<u8>>,
        call: impl FnOnce(&mut Endpoint, &mut Combine<'_>) -> nearwire::Result<()>,
    ) -> PyResult<()> {
        let mut borrowed = Borrowed { handle: Some(self.take(py)?), pool: self.pool.get(py) };
        let Handle { endpoint, wait } = &mut **borrowed.handle.as_mut().expect("it is taken");
        let mut raised = None;
        let outcome = call(endpoint, &mut |paused, operands| {
            wait.take_gil();
            self.while_paused(py, paused, || combine(operands)).map_err(|exception| {
                raised = Some(exception);
                Error::Cancelled
            })
        });
        wait.take_gil();
        match (wait.interruption.take().or(raised), outcome) {
            (Some(exception), _) => Err(exception),
            (None, outcome) => outcome.map_err(|error| errors::exception(py, error)),
        }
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
            // In a signal handler, the call under it ends, and the rank leaves at exit. An abort
            // does not wait for another thread's close, which waits for other ranks.
            if pool.paused_here().is_some() || !cleanly && pool.is_leaving.get() {
                return Ok(());
            }
            py.detach(|| thread::sleep(RETRY));
            if pool.is_leaving.get() {
                py.check_signals()?;
            }
        }
        pool.is_leaving.set(true);
        let mut outcome = Ok(());
        for handle in pool.idle.take() {
            let Handle { endpoint, wait } = *handle;
            wait.is_closing.set(true);
            let left = if cleanly { endpoint.close() } else { endpoint.abort() };
            wait.take_gil();
            outcome = outcome.and(left.map_err(|error| wait.exception(py, error)));
        }
        pool.count.set(0);
        buffer::release_retired(py);
        outcome
    }

    pub fn is_closed(&self, py: Python<'_>) -> bool {
        self.pool.get(py).is_closed.get()
    }

    /// Whether the engine has gone, and so uses no buffer any more.
    pub fn has_left(&self, py: Python<'_>) -> bool {
        self.pool.get(py).count.get() == 0
    }

    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    #[inline(always)]
    fn take(self: &Arc<Self>, py: Python<'_>) -> PyResult<Box<Handle>> {
        let pool = self.pool.get(py);
        let handle = if pool.is_closed.get() { None } else { pool.idle.borrow_mut().pop() };
        handle.map_or_else(|| self.obtain(py), Ok)
    }

    /// Has one of the waits share its handle.
    #[cold]
    fn obtain(self: &Arc<Self>, py: Python<'_>) -> PyResult<Box<Handle>> {
        let pool = self.pool.get(py);
        loop {
            if self.is_forked() {
                return Err(errors::exception(py, Error::Forked));
            } else if pool.is_closed.get() {
                return Err(errors::closed(py));
            }
            let handle = pool.idle.borrow_mut().pop();
            if let Some(handle) = handle {
                return Ok(handle);
            } else if let Some(mut paused) = pool.paused_here() {
                // SAFETY: the wait is further up this thread's stack, and does nothing until this
                // returns. Any thread may call the operations of our reductions.
                self.add_shared(py, unsafe { paused.as_mut().share() })?;
            } else {
                pool.has_foreign_threads.set(true);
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

    /// Runs the program's code, which may make calls of its own.
    fn while_paused<R>(
        &self,
        py: Python<'_>,
        paused: &mut Paused<'_>,
        code: impl FnOnce() -> R,
    ) -> R {
        let pool = self.pool.get(py);
        let entry = (thread::current().id(), NonNull::from(paused).cast());
        pool.paused.borrow_mut().push(entry);
        let _unlist = Unlist(pool, entry);
        code()
    }

    /// Keeps a spare handle just while there are other threads. The engine knows of them only by
    /// their handles, and without any it can tell that nobody is left to end a wait.
    fn fit_to_threads(self: &Arc<Self>, py: Python<'_>, paused: &mut Paused<'_>) -> PyResult<()> {
        static COUNT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let pool = self.pool.get(py);
        let has_threads = pool.has_foreign_threads.get()
            || COUNT.import(py, "_thread", "_count")?.call0()?.is_truthy()?;
        if pool.is_closed.get() {
            return Err(errors::closed(py));
        }
        self.needs_attention.store(false, Relaxed);
        if !has_threads {
            pool.count.set(pool.count.get() - pool.idle.borrow().len());
            pool.idle.borrow_mut().clear();
        } else if pool.idle.borrow().is_empty() {
            // SAFETY: any thread may call the operations of our reductions.
            self.add_shared(py, unsafe { paused.share() })?;
        }
        Ok(())
    }
}

impl Wait {
    /// The wait hook.
    fn pause(&self, handles: &Weak<Handles>, paused: &mut Paused<'_>) -> nearwire::Result<()> {
        let Some(handles) = handles.upgrade() else { return Ok(()) };
        let (is_closing, is_over) = (self.is_closing.get(), paused.is_over());
        let is_wanted = is_over || !is_closing && handles.needs_attention.load(Relaxed);
        if !is_wanted && self.released.get().is_some_and(|it| it.1.elapsed() < SIGNAL_INTERVAL) {
            return Ok(());
        }
        self.take_gil();
        // SAFETY: it has just been taken.
        let py = unsafe { Python::assume_attached() };
        if self.interruption.borrow().is_none() {
            let mut outcome = handles.while_paused(py, paused, || py.check_signals());
            if !(is_closing || is_over) {
                outcome = outcome.and_then(|()| handles.fit_to_threads(py, paused));
            }
            self.interruption.replace(outcome.err());
        }
        if self.interruption.borrow().is_some() {
            return Err(Error::Cancelled);
        } else if !is_over {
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

/// Takes a wait off the list of paused ones, even after a panic.
struct Unlist<'a>(&'a Pool, (ThreadId, NonNull<Paused<'static>>));

impl Drop for Unlist<'_> {
    fn drop(&mut self) {
        self.0.paused.borrow_mut().retain(|&other| other != self.1);
    }
}

/// Gives a handle back, with the GIL held, even after a panic.
struct Borrowed<'a> {
    handle: Option<Box<Handle>>,
    pool: &'a Pool,
}

impl Borrowed<'_> {
    #[inline(always)]
    fn give_back(&mut self, py: Python<'_>) {
        if let Some(handle) = self.handle.take() {
            self.pool.idle.borrow_mut().push(handle);
            buffer::release_retired(py);
        }
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if let Some(handle) = &self.handle {
            handle.wait.take_gil();
            // SAFETY: it has just been taken.
            self.give_back(unsafe { Python::assume_attached() });
        }
    }
}
