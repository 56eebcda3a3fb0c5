//! Makes statuses and requests out of earlier ones, since making and freeing a Python object takes
//! longer than sending a short message.

use std::cell::RefCell;
use std::collections::VecDeque;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::envelope::Status;
use crate::gil::Guarded;
use crate::request::Request;

const STATUSES: usize = 256;
const REQUESTS: usize = 1024;

/// A status never changes, so equal ones may be one object. Programs repeat few of them.
#[inline]
pub fn status(py: Python<'_>, status: nearwire::Status) -> PyResult<Bound<'_, Status>> {
    type Recent = RefCell<[Option<Py<Status>>; STATUSES]>;
    static RECENT: Guarded<Recent> = Guarded::new(RefCell::new([const { None }; STATUSES]));
    let nth = (31 * status.source.index()).wrapping_add(status.tag.0 as usize) % STATUSES;
    if let Some(same) = RECENT.get(py).borrow()[nth].as_ref().filter(|it| it.get().0 == status) {
        return Ok(same.bind(py).clone());
    }
    let new = Bound::new(py, Status(status))?;
    if let Some(old) = RECENT.get(py).borrow_mut()[nth].replace(new.clone().unbind()) {
        old.drop_ref(py);
    }
    Ok(new)
}

/// An endpoint's latest requests to finish, the oldest first. None holds a Python object.
#[derive(Default)]
pub struct FinishedRequests(RefCell<VecDeque<Py<Request>>>);

impl FinishedRequests {
    #[inline]
    pub fn push(&self, request: &Bound<'_, Request>) {
        let mut all = self.0.borrow_mut();
        if all.len() == REQUESTS {
            all.pop_front();
        }
        all.push_back(request.clone().unbind());
    }

    /// One that the program no longer refers to.
    #[inline]
    pub fn take<'py>(&self, py: Python<'py>) -> Option<Bound<'py, Request>> {
        let mut all = self.0.borrow_mut();
        // SAFETY: the object is alive, and this thread has the GIL.
        let is_unused = unsafe { ffi::Py_REFCNT(all.front()?.as_ptr()) } == 1;
        is_unused.then(|| all.pop_front())?.map(|request| request.into_bound(py))
    }

    pub fn clear(&self) {
        self.0.take();
    }
}
