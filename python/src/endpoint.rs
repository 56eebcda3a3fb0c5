//! Joining and leaving the job, and the calls that belong to no group.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use numpy::PyArrayDescrMethods;
use pyo3::exceptions::{PyBaseException, PySystemExit};
use pyo3::prelude::*;

use crate::arrays::{self, Contents, Storage};
use crate::buffer::Access;
use crate::errors;
use crate::gil::Guarded;
use crate::group::Group;
use crate::handles::Handles;

/// Every endpoint that may be open. None closes for want of a reference, since only at exit is it
/// known whether the program has failed.
static OPENED: Guarded<RefCell<Vec<Arc<Handles>>>> = Guarded::new(RefCell::new(Vec::new()));
/// Whether `nearwire._exit` has been given [`leave_all`].
static LEAVES_AT_EXIT: Guarded<Cell<bool>> = Guarded::new(Cell::new(false));

/// Joins the job that started this process, or else one of a single rank. It is the group of all ranks.
#[pyclass(frozen, extends = Group, module = "nearwire")]
pub struct Endpoint(Arc<Handles>);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python<'_>) -> PyResult<PyClassInitializer<Self>> {
        arrays::load_numpy(py)?;
        // A forked child would speak on its parent's connection to the launcher.
        if OPENED.get(py).borrow().iter().any(|it| it.is_forked()) {
            return Err(errors::exception(py, nearwire::Error::Forked));
        }
        if !LEAVES_AT_EXIT.get(py).replace(true) {
            let leave_all = wrap_pyfunction!(leave_all, py)?;
            py.import("nearwire._exit")?.call_method1("leave_at_exit", (leave_all,))?;
        }
        let endpoint = py.detach(nearwire::Endpoint::from_env);
        let endpoint = endpoint.map_err(|error| errors::exception(py, error))?;
        let (group, handles) = (endpoint.world(), Handles::new(py, endpoint));
        let mut opened = OPENED.get(py).borrow_mut();
        opened.retain(|it| !it.has_left(py));
        opened.push(handles.clone());
        let world = Group { handles: handles.clone(), group };
        Ok(PyClassInitializer::from(world).add_subclass(Self(handles)))
    }

    /// The group of the ranks that share memory with this one.
    fn node(this: &Bound<'_, Self>) -> PyResult<Group> {
        this.as_super().get().derive(this.py(), nearwire::Endpoint::node)
    }

    /// An uncleared array in shared memory, to fill and give to `send_loan`. It waits for room.
    #[pyo3(signature = (shape, dtype = None))]
    fn loan<'py>(
        &self,
        py: Python<'py>,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (shape, dtype) = (&arrays::shape(shape)?, arrays::plain(py, dtype)?);
        let len = shape.iter().fold(dtype.itemsize(), |len, &more| len.saturating_mul(more));
        let (pin, mut loan) = self.0.call(py, |ep| {
            let loan = ep.loan::<u8>(len)?;
            Ok((ep.pin(&loan)?, loan))
        })?;
        let first = loan.as_mut_ptr();
        let storage = Storage(Contents::Loan(Guarded::new(Cell::new(Some(loan))), pin));
        // SAFETY: the loan has that many bytes, which its pin keeps after it has been sent.
        unsafe { arrays::over(&Bound::new(py, storage)?, (first, Access::Write), shape, dtype) }
    }

    /// Moves unfinished operations on, without waiting. Returns whether anything happened.
    fn progress(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.call(py, nearwire::Endpoint::progress)
    }

    /// Returns once every send that was started before it has completed.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, nearwire::Endpoint::flush)
    }

    /// A `PeerFailed` for each rank that is known to have failed, in the order noticed.
    fn failures(&self, py: Python<'_>) -> PyResult<Vec<Py<PyBaseException>>> {
        let failures = self.0.call(py, nearwire::Endpoint::failures)?;
        Ok(failures.iter().map(|it| errors::peer_failed(py, it).into_value(py)).collect())
    }

    /// Delivers unfinished sends, and leaves the job. Calls that other threads are in raise `Closed`.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.leave(py, true)
    }

    /// Leaves the job at once, as a rank that has failed.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.0.leave(py, false)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes, or aborts after an exception other than a successful `sys.exit`.
    #[pyo3(signature = (_class, exception, _traceback, /))]
    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let is_clean = exception.is_none()
            || exception.is_instance_of::<PySystemExit>()
                && !exception.getattr("code")?.is_truthy()?;
        self.0.leave(exception.py(), is_clean)
    }
}

/// Closes or aborts every endpoint. As when one is dropped in Rust, errors are discarded.
#[pyfunction]
fn leave_all(py: Python<'_>, cleanly: bool) {
    let opened = OPENED.get(py).borrow().clone();
    opened.iter().for_each(|handles| drop(handles.leave(py, cleanly)));
}
