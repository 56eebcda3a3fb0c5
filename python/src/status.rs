//! The status of a message, as a Python object.

use std::cell::RefCell;

use nearwire::{Rank, Tag};
use pyo3::prelude::*;

use crate::gil::Guarded;

/// How many recent statuses are kept to be given out again.
const STATUSES: usize = 256;
static RECENT: Guarded<RefCell<[Option<Py<Status>>; STATUSES]>> =
    Guarded::new(RefCell::new([const { None }; STATUSES]));

/// What a message carried: its `source`, its `tag`, and its length as `nbytes`.
#[pyclass(frozen, eq, module = "nearwire")]
#[derive(PartialEq)]
pub struct Status(pub nearwire::Status);

#[pymethods]
impl Status {
    /// The sender's rank, in the group that the call named.
    #[getter]
    fn source(&self) -> u32 {
        self.0.source.0
    }

    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag.0
    }

    /// The message's length in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len
    }

    #[new]
    fn new(source: u32, tag: u64, nbytes: usize) -> Self {
        Self(nearwire::Status { source: Rank(source), tag: Tag(tag), len: nbytes })
    }

    fn __getnewargs__(&self) -> (u32, u64, usize) {
        (self.source(), self.tag(), self.nbytes())
    }

    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, nbytes={})", self.source(), self.tag(), self.nbytes())
    }
}

/// A status never changes, so equal ones may be one object. Programs repeat few of them, and
/// making and freeing a Python object takes longer than sending a short message.
#[inline(always)]
pub fn shared(py: Python<'_>, status: nearwire::Status) -> PyResult<Bound<'_, Status>> {
    let nth = (31 * status.source.index()).wrapping_add(status.tag.0 as usize) % STATUSES;
    if let Some(same) = RECENT.get(py).borrow()[nth].as_ref().filter(|it| it.get().0 == status) {
        return Ok(same.bind(py).clone());
    }
    replace_recent(py, nth, status)
}

#[inline(never)]
fn replace_recent(
    py: Python<'_>,
    nth: usize,
    status: nearwire::Status,
) -> PyResult<Bound<'_, Status>> {
    let new = Bound::new(py, Status(status))?;
    if let Some(old) = RECENT.get(py).borrow_mut()[nth].replace(new.clone().unbind()) {
        old.drop_ref(py);
    }
    Ok(new)
}
