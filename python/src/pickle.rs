//! Any object as one message, by pickle protocol 5.
//!
//! A message is a bare pickle, unless the object has large buffers. Those are sent from where they
//! are, and the receiver's arrays lie in the message itself:
//!
//! ```text
//! MAGIC | number of parts | each part's length | the pickle | each buffer
//! ```
//!
//! Numbers have 64 bits, and each part starts at a multiple of `ALIGNMENT`.

use std::cell::RefCell;
use std::ops::{Deref, Range};
use std::ptr;

use nearwire::raw::Memory;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyMemoryView};
use pyo3::{ffi, intern};

use crate::arrays::{self, Contents, Message, Storage};
use crate::buffer::{Access, Buffer};
use crate::errors;
use crate::gil::Guarded;

type Object<'py> = Bound<'py, PyAny>;

/// No pickle starts so.
const MAGIC: u64 = u64::from_le_bytes(*b"\0nwpkl5\x01");
const ALIGNMENT: usize = 64;
/// Shorter buffers are copied into the pickle, so that a small array does not keep a message alive.
const OUT_OF_BAND: usize = 16 << 10;
/// Up to this length, a copy costs less than a `memoryview`.
const CHEAP_COPY: usize = 4 << 10;

/// A pickler is not kept after a pickle this long.
const LONGEST_KEPT: usize = 64 << 10;
/// Up to this length, a pickle leaves a memo that is quick to clear.
const SHORT: usize = 512;

/// A `pickle.Pickler`, which is used again: making one takes longer than pickling a small object.
struct Pickler {
    dump: Py<PyAny>,
    clear_memo: Py<PyAny>,
    output: Py<Output>,
    /// Its memo never shrinks, and takes as long to clear as it did after its longest pickle.
    longest: usize,
}

impl Pickler {
    fn new(py: Python<'_>) -> PyResult<Self> {
        static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let output = Bound::new(py, Output::default())?;
        let callback = output.getattr(intern!(py, "stays_in_band"))?;
        let options = [(intern!(py, "buffer_callback"), callback)].into_py_dict(py)?;
        let pickler = CLASS.import(py, "pickle", "Pickler")?.call((&output, 5), Some(&options))?;
        Ok(Self {
            dump: pickler.getattr(intern!(py, "dump"))?.unbind(),
            clear_memo: pickler.getattr(intern!(py, "clear_memo"))?.unbind(),
            output: output.unbind(),
            longest: 0,
        })
    }

    /// An object's pickle, and the large buffers that are not in it.
    fn dump(object: &Object<'_>) -> PyResult<(Pickle, Vec<Buffer>)> {
        // Another thread, or the object itself, may pickle meanwhile, and then makes its own.
        static IDLE: Guarded<RefCell<Option<Pickler>>> = Guarded::new(RefCell::new(None));
        let py = object.py();
        let mut pickler = IDLE.get(py).take().map_or_else(|| Self::new(py), Ok)?;
        call_with(pickler.dump.bind(py), object)?;
        let (pickle, buffers) = pickler.output.get().0.get(py).take();
        pickler.longest = pickler.longest.max(pickle.len());
        if pickler.longest <= (4 * pickle.len()).clamp(SHORT, LONGEST_KEPT) {
            pickler.clear_memo.call0(py)?;
            IDLE.get(py).replace(Some(pickler));
        }
        Ok((pickle, buffers))
    }
}

/// What a pickler has written. Most pickles come in one piece, which is not copied.
#[derive(Default)]
enum Pickle {
    #[default]
    Empty,
    Whole(PyBackedBytes),
    Joined(Vec<u8>),
}

impl Pickle {
    #[inline]
    fn append(&mut self, piece: Bound<'_, PyBytes>) -> PyResult<()> {
        match self {
            Self::Empty => *self = Self::Whole(piece.into()),
            Self::Whole(first) => {
                let mut joined = Vec::new();
                extend(&mut joined, first)?;
                extend(&mut joined, piece.as_bytes())?;
                *self = Self::Joined(joined);
            }
            Self::Joined(joined) => extend(joined, piece.as_bytes())?,
        }
        Ok(())
    }
}

fn extend(joined: &mut Vec<u8>, bytes: &[u8]) -> PyResult<()> {
    joined.try_reserve(bytes.len()).map_err(|_| errors::no_memory(bytes.len()))?;
    joined.extend_from_slice(bytes);
    Ok(())
}

impl Deref for Pickle {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Empty => &[],
            Self::Whole(bytes) => bytes,
            Self::Joined(bytes) => bytes,
        }
    }
}

/// A pickler's file, and the buffers that it has set aside.
#[pyclass(frozen, module = "nearwire._native")]
#[derive(Default)]
struct Output(Guarded<RefCell<(Pickle, Vec<Buffer>)>>);

#[pymethods]
impl Output {
    #[pyo3(signature = (data, /))]
    fn write(&self, data: &Object<'_>) -> PyResult<()> {
        // Only a long `bytearray` comes as it is.
        let piece = match data.cast_exact::<PyBytes>() {
            Ok(bytes) => bytes.clone(),
            Err(_) => data.py().get_type::<PyBytes>().call1((data,))?.cast_into()?,
        };
        self.0.get(data.py()).borrow_mut().0.append(piece)
    }

    fn stays_in_band(&self, buffer: &Object<'_>) -> PyResult<bool> {
        let py = buffer.py();
        let buffer = Buffer::new(&buffer.call_method0(intern!(py, "raw"))?, Access::Read)?;
        let is_short = buffer.memory.len() < OUT_OF_BAND;
        if !is_short {
            self.0.get(py).borrow_mut().1.push(buffer);
        }
        Ok(is_short)
    }
}

/// As `call1`, which makes a tuple in the stable ABI.
#[inline]
fn call_with<'py>(function: &Object<'py>, argument: &Object<'py>) -> PyResult<Object<'py>> {
    let (py, end) = (function.py(), ptr::null_mut::<ffi::PyObject>());
    // SAFETY: both are alive, the list ends with null, and the result is a new reference or null.
    unsafe {
        let result = ffi::PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(py, result)
    }
}

/// An object's message, in parts that have not been joined.
pub struct Parts {
    /// Empty for a bare pickle.
    header: Vec<u64>,
    pickle: Pickle,
    buffers: Vec<Buffer>,
}

impl Parts {
    pub fn new(object: &Object<'_>) -> PyResult<Self> {
        let (pickle, buffers) = Pickler::dump(object)?;
        let mut header = Vec::new();
        if !buffers.is_empty() {
            header.extend([MAGIC, 1 + buffers.len() as u64, pickle.len() as u64]);
            header.extend(buffers.iter().map(|it| it.memory.len() as u64));
        }
        Ok(Self { header, pickle, buffers })
    }

    /// The whole message, if it is only a pickle.
    pub fn bare(&self) -> Option<&[u8]> {
        self.buffers.is_empty().then_some(&*self.pickle)
    }

    /// The message's runs of bytes, in order.
    pub fn pieces(&self) -> Vec<&[u8]> {
        if let Some(pickle) = self.bare() {
            return vec![pickle];
        }
        let buffers = self.buffers.iter().filter_map(|it| it.memory.as_contiguous());
        // SAFETY: the buffers keep their bytes in place, and the program leaves them alone.
        let buffers = buffers.map(|bytes| unsafe { &*bytes });
        let parts =
            [bytemuck::cast_slice(&self.header), &self.pickle[..]].into_iter().chain(buffers);
        parts.flat_map(|part| [part, padding(part.len())]).collect()
    }
}

/// An object, ready to send.
pub struct Pickled {
    pub memory: Memory,
    _parts: Parts,
}

impl Pickled {
    pub fn new(object: &Object<'_>) -> PyResult<Self> {
        let parts = Parts::new(object)?;
        // SAFETY: the parts are kept with it, do not move with it, and are only read.
        let memory = unsafe {
            if let Some(pickle) = parts.bare() {
                Memory::contiguous(pickle.as_ptr().cast_mut(), pickle.len(), 1)
            } else {
                Memory::pieces(parts.pieces().into_iter().map(|it| ptr::from_ref(it).cast_mut()))
            }
        };
        Ok(Self { memory, _parts: parts })
    }
}

fn padding(len: usize) -> &'static [u8] {
    static ZEROS: [u8; ALIGNMENT] = [0; ALIGNMENT];
    &ZEROS[..len.next_multiple_of(ALIGNMENT) - len]
}

/// Where the pickle and each buffer lie in a message that starts with `MAGIC`, if they fit in it.
fn parts_of(message: &[u8]) -> Option<Vec<Range<usize>>> {
    let mut words = message.as_chunks().0.iter().skip(1).map(|&word| usize::from_ne_bytes(word));
    let count = words.next().filter(|count| (1..=words.len()).contains(count))?;
    let mut end = 8 * (2 + count);
    let part = |len| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.checked_add(len).filter(|&end| end <= message.len())?;
        Some(start..end)
    };
    words.take(count).map(part).collect()
}

/// The object in a message.
pub fn unpickle<'py>(
    py: Python<'py>,
    message: &Message,
    status: nearwire::Status,
) -> PyResult<Object<'py>> {
    load(py, message).map_err(|cause| match cause.is_instance_of::<PyException>(py) {
        true => errors::undecodable(py, status, cause),
        false => cause,
    })
}

/// As [`unpickle`], for a message with no status to name.
pub fn load<'py>(py: Python<'py>, message: &Message) -> PyResult<Object<'py>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let loads = LOADS.import(py, "pickle", "loads")?;
    let is_bare = !message.starts_with(&MAGIC.to_ne_bytes());
    if is_bare && message.len() <= CHEAP_COPY {
        return call_with(loads, &PyBytes::new(py, message));
    } else if is_bare {
        // SAFETY: `loads` copies what it reads, and keeps no reference to the view.
        let view = unsafe {
            let (first, len) = (message.as_ptr().cast_mut().cast(), message.len() as isize);
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyMemoryView_FromMemory(first, len, ffi::PyBUF_READ),
            )
        }?;
        return call_with(loads, &view);
    }
    let parts = parts_of(message).ok_or_else(|| PyValueError::new_err("its parts do not fit"))?;
    let first = message.as_ptr().cast_mut();
    let storage = Bound::new(py, Storage(Contents::Bytes(message.clone())))?;
    let mut views = parts.into_iter().map(|part| {
        let place = (first.wrapping_add(part.start), Access::Write);
        // SAFETY: the part is within the message, which only its arrays use from here on.
        let bytes = unsafe { arrays::over(&storage, place, &[part.len()], numpy::dtype::<u8>(py)) };
        PyMemoryView::from(&bytes?)
    });
    let pickle = views.next().expect("there is at least one part")?;
    let buffers = views.collect::<PyResult<Vec<_>>>()?;
    loads.call((pickle,), Some(&[(intern!(py, "buffers"), buffers)].into_py_dict(py)?))
}
