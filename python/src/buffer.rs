//! The memory of a Python object, held so that it can be neither freed nor resized.

use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use nearwire::raw::Memory;
use numpy::npyffi::{
    self, NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_WRITEABLE, NPY_TYPES, PyDataType_ELSIZE,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::buffer::ElementType;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// It drops its fields itself, since the compiler's code for that is slow for the usual array.
pub struct Buffer {
    pub memory: ManuallyDrop<Memory>,
    owner: ManuallyDrop<Owner>,
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_any(_: Memory, _: Owner) {}

        match &mut *self.owner {
            // SAFETY: nothing uses the reference again, or drops it.
            Owner::Contiguous(array) => unsafe { std::ptr::drop_in_place(array) },
            // SAFETY: nothing uses the fields again, or drops them.
            _ => unsafe {
                drop_any(ManuallyDrop::take(&mut self.memory), ManuallyDrop::take(&mut self.owner));
            },
        }
    }
}

enum Owner {
    /// NumPy takes longer to export an array than a short message takes to send.
    Array(Py<PyUntypedArray>),
    /// An array whose memory has no list of strides to free.
    Contiguous(Py<PyUntypedArray>),
    Export(Export),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// NumPy's letter for a kind of number, if the bytes are in this machine's order, and else zero.
pub type Kind = u8;

const FOREIGN_ORDERS: &[u8] = if cfg!(target_endian = "little") { b">!" } else { b"<" };

impl Buffer {
    #[inline(always)]
    pub fn new(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let Some(array) = as_plain_array(object) else {
            return Self::of_any(object, access);
        };
        // SAFETY: the array is alive, and so is its dtype.
        let (fields, dtype) = unsafe { (&*fields(array), &(*(*fields(array)).descr).fields) };
        let writable = if access == Access::Write { NPY_ARRAY_WRITEABLE } else { 0 };
        let is_numbers = (0..NPY_TYPES::NPY_OBJECT as i32).contains(&dtype.type_num);
        if !is_numbers || !fields.flags & (NPY_ARRAY_C_CONTIGUOUS | writable) != 0 {
            return Self::of_any(object, access);
        }
        // SAFETY: the reference keeps the items where they are. As with any buffer that Python lends
        // out, it is for the program to leave them alone.
        let memory = unsafe {
            let item = PyDataType_ELSIZE(object.py(), fields.descr) as usize;
            let count = if let [count] = *array.shape() { count } else { array.len() };
            Memory::contiguous(fields.data.cast(), count * item, item)
        };
        Ok(Self::owning(memory, Owner::Contiguous(array.clone().unbind())))
    }

    #[inline(always)]
    fn owning(memory: Memory, owner: Owner) -> Self {
        Self { memory: ManuallyDrop::new(memory), owner: ManuallyDrop::new(owner) }
    }

    /// Anything but a contiguous array of numbers that allows the access.
    #[inline(never)]
    fn of_any(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        if access == Access::Write && object.cast().is_ok_and(hides_fields) {
            let text = "cannot receive into some of a record's fields: the others would be lost";
            return Err(PyBufferError::new_err(text));
        }
        let Ok(array) = object.cast_exact::<PyUntypedArray>() else {
            return Self::export(object, access);
        };
        let (dtype, fields) = (array.dtype(), fields(array));
        // SAFETY: the array is alive.
        let (first, flags) = unsafe { ((*fields).data.cast(), (*fields).flags) };
        check(object, access, flags & NPY_ARRAY_WRITEABLE == 0, dtype.has_object())?;
        // SAFETY: as in `new`.
        let memory =
            unsafe { Memory::array(first, dtype.itemsize(), array.shape(), array.strides()) };
        Ok(Self::owning(memory, Owner::Array(array.clone().unbind())))
    }

    fn export(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let export = Export::new(object).map_err(|cause| unsuitable(object, cause))?;
        let ffi::Py_buffer { buf, len, itemsize, readonly, ndim, shape, strides, .. } = *export.0;
        // The names of a record's fields stand between colons.
        let mut codes = export.format().to_bytes().split(|&code| code == b':').step_by(2);
        check(object, access, readonly != 0, codes.any(|codes| codes.contains(&b'O')))?;
        let (first, item, ndim) = (buf.cast(), itemsize as usize, ndim as usize);
        // SAFETY: as in `new`, for as long as the export lasts. Both lists have `ndim` entries.
        let memory = unsafe {
            if shape.is_null() || strides.is_null() {
                Memory::contiguous(first, len as usize, item)
            } else {
                let shape = slice::from_raw_parts(shape.cast(), ndim);
                Memory::array(first, item, shape, slice::from_raw_parts(strides, ndim))
            }
        };
        Ok(Self::owning(memory, Owner::Export(export)))
    }

    #[inline]
    pub fn kind(&self, py: Python<'_>) -> Kind {
        match &*self.owner {
            Owner::Contiguous(array) | Owner::Array(array) => {
                // SAFETY: the array is alive, and so is its dtype.
                let dtype = unsafe { &(*(*fields(array.bind(py))).descr).fields };
                if dtype.byteorder as u8 == FOREIGN_ORDERS[0] { 0 } else { dtype.kind as u8 }
            }
            Owner::Export(view) => kind_of(view.format()),
        }
    }

    /// Its dtype, if it is an array or has plain numbers in either byte order.
    pub fn dtype<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArrayDescr>> {
        let view = match &*self.owner {
            Owner::Contiguous(array) | Owner::Array(array) => return Some(array.bind(py).dtype()),
            Owner::Export(view) => view,
        };
        // SAFETY: the export holds a reference to its object, if it has one.
        let object = unsafe { Borrowed::from_ptr_or_opt(py, view.0.obj) };
        if let Some(array) = object.and_then(|it| it.cast::<PyUntypedArray>().ok()) {
            return Some(array.dtype());
        }
        let (order, code) = match view.format().to_bytes() {
            [order, code @ ..] if FOREIGN_ORDERS.contains(order) => (FOREIGN_ORDERS[0], code),
            [b'@' | b'=' | b'<' | b'>' | b'!', code @ ..] | code => (b'=', code),
        };
        let kind = char::from(Some(kind_of(&CString::new(code).ok()?)).filter(|&it| it != 0)?);
        PyArrayDescr::new(py, format!("{}{kind}{}", char::from(order), self.memory.item())).ok()
    }

    /// Whether both are contiguous and share a byte.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let both = self.memory.as_contiguous().zip(other.memory.as_contiguous());
        both.is_some_and(|(one, other)| {
            one.addr().max(other.addr()) < (one.addr() + one.len()).min(other.addr() + other.len())
        })
    }
}

/// As `cast_exact`, which looks NumPy's class up every time.
#[inline(always)]
pub fn as_plain_array<'a, 'py>(
    object: &'a Bound<'py, PyAny>,
) -> Option<&'a Bound<'py, PyUntypedArray>> {
    /// Null until an array has been seen. Relaxed: it is only compared.
    static CLASS: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(std::ptr::null_mut());
    let class = object.get_type_ptr();
    if class == CLASS.load(Relaxed) {
        // SAFETY: that is the class of arrays, which is static.
        return Some(unsafe { object.cast_unchecked() });
    }
    object.cast_exact().ok().inspect(|_| CLASS.store(class, Relaxed))
}

#[inline]
pub fn fields(array: &Bound<'_, PyUntypedArray>) -> *mut npyffi::PyArrayObject_fields {
    // SAFETY: it is an array.
    unsafe { npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) }
}

/// Whether this is a view such as `records[["x", "z"]]`, whose items are still whole records.
fn hides_fields(array: &Bound<'_, PyUntypedArray>) -> bool {
    let dtype = array.dtype();
    let Some(names) = dtype.names() else { return false };
    let base = array.getattr("base").ok().and_then(|it| it.cast_into::<PyUntypedArray>().ok());
    let size = |name: &String| dtype.get_field(name).map_or(0, |(field, _)| field.itemsize());
    names.iter().map(size).sum::<usize>() < dtype.itemsize()
        && base.is_some_and(|base| {
            let all = base.dtype().names().unwrap_or_default();
            all.len() > names.len() && names.iter().all(|name| all.contains(name))
                || hides_fields(&base)
        })
}

/// Whether two buffers share a byte. NumPy tells that from strided views that only interleave.
pub fn share_memory(both: [(&Bound<'_, PyAny>, &Buffer); 2]) -> PyResult<bool> {
    static SHARE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let [(object, buffer), (other_object, other)] = both;
    if buffer.memory.as_contiguous().and(other.memory.as_contiguous()).is_some() {
        return Ok(buffer.overlaps(other));
    }
    SHARE.import(object.py(), "numpy", "shares_memory")?.call1((object, other_object))?.is_truthy()
}

/// PyO3's own buffer refuses those with no shape or strides, such as scalars and those of `ctypes`.
struct Export(Box<ffi::Py_buffer>);

// SAFETY: any thread may release a buffer, with the GIL.
unsafe impl Send for Export {}

impl Export {
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: both are valid, and the box keeps the view in place, which may point at itself.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) }
        {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    fn format(&self) -> &CStr {
        // SAFETY: it is a C string that lasts as long as the export.
        if self.0.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(self.0.format) } }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view is filled, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

fn kind_of(format: &CStr) -> Kind {
    match (format.to_bytes(), ElementType::from_format(format)) {
        ([order, ..], _) if FOREIGN_ORDERS.contains(order) => 0,
        ([b'Z', _] | [_, b'Z', _], _) => b'c',
        (_, ElementType::SignedInteger { .. }) => b'i',
        (_, ElementType::UnsignedInteger { .. }) => b'u',
        (_, ElementType::Float { .. }) => b'f',
        (_, ElementType::Bool) => b'b',
        _ => 0,
    }
}

#[inline]
fn check(
    object: &Bound<'_, PyAny>,
    access: Access,
    is_read_only: bool,
    has_objects: bool,
) -> PyResult<()> {
    if has_objects {
        let text = "this array holds Python objects, and not plain data: use send_pickled";
        Err(PyTypeError::new_err(text))
    } else if is_read_only && access == Access::Write {
        let class = object.get_type().name()?;
        Err(PyBufferError::new_err(format!("cannot receive into a read-only {class}")))
    } else {
        Ok(())
    }
}

#[cold]
fn unsuitable(object: &Bound<'_, PyAny>, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<PyTypeError>(object.py()) {
        return cause;
    }
    let class = object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!(
        "a {class} has no buffer: give an array, or use send_pickled and recv_pickled"
    ))
}

/// Python objects that the engine keeps. It may drop them without the GIL and in the middle of a call,
/// where no destructor can run, so they are only released after that call.
pub struct Retiring(pub Option<Box<dyn Send>>);

static RETIRED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
/// Relaxed: it is only a hint to take the lock.
static ANY_RETIRED: AtomicBool = AtomicBool::new(false);

impl Drop for Retiring {
    fn drop(&mut self) {
        RETIRED.lock().unwrap_or_else(PoisonError::into_inner).extend(self.0.take());
        ANY_RETIRED.store(true, Relaxed);
    }
}

#[inline(always)]
pub fn release_retired(_: Python<'_>) {
    #[cold]
    fn release() {
        ANY_RETIRED.store(false, Relaxed);
        let retired = std::mem::take(&mut *RETIRED.lock().unwrap_or_else(PoisonError::into_inner));
        drop(retired);
    }

    if ANY_RETIRED.load(Relaxed) {
        release();
    }
}
