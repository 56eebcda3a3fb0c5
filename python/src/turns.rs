//! Has every collective that raises count as made, so that this rank stays in step with the others.
//!
//! PyO3 refuses a missing argument, or one of the wrong type, before any code of ours runs. So each
//! collective's method is replaced by one that takes the group's turn, and then calls PyO3's.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use nearwire::raw::Turn;
use pyo3::exceptions::{PySystemError, PyTypeError};
use pyo3::ffi::{self, PyMethodDef, PyObject};
use pyo3::prelude::*;

use crate::group::Group;

/// Replaces the methods of [`Group`] that are named. It needs [`Method`], [`Original`] and [`replace`]
/// in scope.
macro_rules! take_turns {
    ($py:expr, $($name:ident)*) => {{
        $({
            struct Marker;
            impl Method for Marker {
                const NAME: &str = stringify!($name);

                #[inline(always)]
                fn original() -> &'static std::sync::OnceLock<Original> {
                    static ORIGINAL: std::sync::OnceLock<Original> = std::sync::OnceLock::new();
                    &ORIGINAL
                }
            }
            replace::<Marker>($py)?;
        })*
        Ok(())
    }};
}
pub(crate) use take_turns;

/// A type that stands for one method, since Python gives a method's function no data of its own.
pub trait Method {
    const NAME: &str;
    fn original() -> &'static OnceLock<Original>;
}

/// The function that PyO3 has made for a method.
#[derive(Clone, Copy)]
pub enum Original {
    WithArguments(ffi::PyCFunctionFastWithKeywords),
    Without(ffi::PyCFunction),
}

const WITH_ARGUMENTS: c_int = ffi::METH_FASTCALL | ffi::METH_KEYWORDS;

pub fn replace<M: Method>(py: Python<'_>) -> PyResult<()> {
    let class = py.get_type::<Group>();
    let unexpected = || PySystemError::new_err(format!("cannot wrap the method {}", M::NAME));
    let found = definition(py, M::NAME).ok_or_else(unexpected)?;
    let original = match found.ml_flags {
        WITH_ARGUMENTS => {
            // SAFETY: the flags say which kind of function the union holds.
            Original::WithArguments(unsafe { found.ml_meth.PyCFunctionFastWithKeywords })
        }
        // SAFETY: as above.
        ffi::METH_NOARGS => Original::Without(unsafe { found.ml_meth.PyCFunction }),
        _ => return Err(unexpected()),
    };
    M::original().get_or_init(|| original);
    let ml_meth = ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: call::<M> };
    let wrapped = Box::leak(Box::new(PyMethodDef { ml_meth, ml_flags: WITH_ARGUMENTS, ..found }));
    // SAFETY: the definition lasts for ever, and the result is a new reference or null.
    let method = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyDescr_NewMethod(class.as_type_ptr(), wrapped))
    }?;
    class.setattr(M::NAME, method)
}

fn definition(py: Python<'_>, name: &str) -> Option<PyMethodDef> {
    let class = py.get_type::<Group>();
    // SAFETY: the slot is null, or has the class's methods up to one with no name. PyO3 frees neither
    // those nor their names.
    unsafe {
        let first = ffi::PyType_GetSlot(class.as_type_ptr(), ffi::Py_tp_methods);
        let first = ptr::NonNull::new(first.cast::<PyMethodDef>())?;
        let mut all = (0..).map(|nth| first.add(nth).read()).take_while(|it| !it.ml_name.is_null());
        all.find(|it| CStr::from_ptr(it.ml_name).to_bytes() == name.as_bytes())
    }
}

/// # Safety
/// Python calls it as a method of [`Group`], with the GIL.
unsafe extern "C" fn call<M: Method>(
    this: *mut PyObject,
    arguments: *const *mut PyObject,
    count: ffi::Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the caller has the GIL, and the method's descriptor has checked the class of `this`.
    let object = unsafe { Borrowed::from_ptr(Python::assume_attached(), this).cast_unchecked() };
    let group: &Group = Borrowed::<Group>::get(object);
    let turn = Turn::next_in(&group.group);
    let result = match M::original().get() {
        // SAFETY: it is called as Python would call it.
        Some(Original::WithArguments(call)) => unsafe { call(this, arguments, count, keywords) },
        // SAFETY: as above.
        Some(Original::Without(call)) if count == 0 && keywords.is_null() => unsafe {
            call(this, ptr::null_mut())
        },
        _ => ptr::null_mut(),
    };
    if result.is_null() {
        forfeit(group, turn, M::NAME);
    }
    result
}

/// Leaves an exception set. If there is none yet, a method without parameters was given arguments.
#[cold]
fn forfeit(group: &Group, turn: Turn, name: &str) {
    // SAFETY: this thread has the GIL. Unlike `attach`, this works while the interpreter finalises.
    unsafe {
        Python::attach_unchecked(|py| {
            let [mut class, mut value, mut traceback] = [ptr::null_mut(); 3];
            // `PyErr::fetch` would resume a panic that PyO3 has just turned into an exception.
            ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
            let interruption = group.forfeit(py, turn);
            ffi::PyErr_Restore(class, value, traceback);
            let surplus = || PyTypeError::new_err(format!("Group.{name}() takes no arguments"));
            if let Some(error) = interruption.or_else(|| class.is_null().then(surplus)) {
                error.restore(py);
            }
        });
    }
}

impl Group {
    /// Gives what a signal handler has raised while this thread waited for a handle.
    fn forfeit(&self, py: Python<'_>, turn: Turn) -> Option<PyErr> {
        let mut interruption = None;
        while !(self.handles.is_closed(py) || self.handles.is_forked()) {
            match self.handles.call(py, |ep| Ok(ep.forfeit(&self.group, turn))) {
                Ok(_) => break,
                Err(error) if interruption.is_some() => return Some(error),
                Err(error) => interruption = Some(error),
            }
        }
        interruption
    }
}
