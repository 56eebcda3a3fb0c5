//! NumPy arrays over nearwire's memory: loans, views and received pickles. Each array's base owns
//! the memory, which so lasts as long as anything refers to it.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

use nearwire::raw::Pin;
use nearwire::{Loan, View};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::buffer::{Access, fields};
use crate::errors;
use crate::gil::Guarded;

/// A message that has arrived. The arrays that are unpickled from it share it.
pub type Message = Arc<Vec<u8>>;
pub type Dtype<'py> = Bound<'py, PyArrayDescr>;

/// Owns the memory of an array.
#[pyclass(frozen, module = "nearwire")]
pub struct Storage(pub Contents);

#[expect(dead_code, reason = "most are only kept")]
pub enum Contents {
    /// The pin outlasts the loan, which goes when it is sent.
    Loan(Guarded<Cell<Option<Loan<u8>>>>, Pin),
    View(View<u8>),
    Bytes(Message),
}

/// Imports NumPy and loads its C API. Whatever uses that API without an endpoint must call this first.
///
/// rust-numpy loads the API at its first use, and panics at any exception, such as that of Ctrl-C.
/// Python code runs only while it finds the API's module, which it remembers. So that step comes first
/// here, through a function that returns the exception.
pub fn load_numpy(py: Python<'_>) -> PyResult<()> {
    static LOADED: PyOnceLock<()> = PyOnceLock::new();
    let load = || numpy::get_array_module(py).map(|_| drop(numpy::dtype::<f64>(py)));
    LOADED.get_or_try_init(py, load).copied()
}

/// A length, or a sequence of them.
pub fn shape(lengths: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    lengths.extract().map(|len| vec![len]).or_else(|_: PyErr| lengths.extract()).map_err(|_| {
        errors::invalid(lengths.py(), format!("{lengths} is no length, or sequence of lengths"))
    })
}

/// The type that `dtype` names, by default `float64`, if that is plain data.
pub fn plain<'py>(py: Python<'py>, dtype: Option<&Bound<'py, PyAny>>) -> PyResult<Dtype<'py>> {
    let dtype =
        dtype.map_or_else(|| Ok(numpy::dtype::<f64>(py)), |it| PyArrayDescr::new(py, it))?;
    if dtype.has_object() || dtype.itemsize() == 0 {
        return Err(PyTypeError::new_err(format!("{dtype} is not plain data of a fixed size")));
    }
    Ok(dtype)
}

/// An array of `shape` that starts at `first`.
///
/// # Safety
/// `storage` owns all of its bytes, and allows `access`.
pub unsafe fn over<'py>(
    storage: &Bound<'py, Storage>,
    (first, access): (*mut u8, Access),
    shape: &[usize],
    dtype: Dtype<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, flags) = (storage.py(), if access == Access::Write { NPY_ARRAY_WRITEABLE } else { 0 });
    // SAFETY: the caller's promise. NumPy checks the shape, and takes both references.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            shape.len().try_into()?,
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            first.cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), storage.clone().into_ptr());
        Ok(array)
    }
}

/// Takes the loan that `array` is the whole of, and makes the array read-only.
pub fn take_loan(array: &Bound<'_, PyAny>) -> PyResult<Loan<u8>> {
    let py = array.py();
    let mut chain = vec![];
    let mut base = array.clone();
    while let Ok(array) = base.cast::<PyUntypedArray>() {
        chain.push(array.clone());
        base = array.getattr(pyo3::intern!(py, "base"))?;
    }
    let storage = base.cast::<Storage>().ok().zip(chain.first());
    let Some((Contents::Loan(slot, _), array)) = storage.map(|(it, array)| (&it.get().0, array))
    else {
        return Err(PyTypeError::new_err("send_loan needs an array that loan has returned"));
    };
    let loan = slot.get(py).take();
    let loan = loan.ok_or_else(|| errors::invalid(py, "this loan has been sent already"))?;
    if !array.is_c_contiguous() || array.len() * array.dtype().itemsize() != loan.len() {
        slot.get(py).set(Some(loan));
        return Err(errors::invalid(py, "a loan is sent whole, and this is another view of it"));
    }
    for array in &chain {
        // SAFETY: the array is alive, and this is all that `PyArray_CLEARFLAGS` does.
        unsafe { (*fields(array)).flags &= !NPY_ARRAY_WRITEABLE };
    }
    Ok(loan)
}
