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
use std::ops::Range;
use std::ptr;

use nearwire::Rank;
use nearwire::raw::Memory;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyMemoryView};
use pyo3::{ffi, intern};

use crate::arrays::{self, Contents, Storage};
use crate::buffer::{Access, Buffer};
use crate::envelope::{RankArg, SourceArg, TagArg, TagsArg};
use crate::errors;
use crate::group::Group;
use crate::messages::with_status;
use crate::request::{Keeping, Request, Started};

type Object<'py> = Bound<'py, PyAny>;

/// No pickle starts so.
const MAGIC: u64 = u64::from_le_bytes(*b"\0nwpkl5\x01");
const ALIGNMENT: usize = 64;
/// Shorter buffers are copied into the pickle, so that a small array does not keep a message alive.
const OUT_OF_BAND: usize = 16 << 10;
/// Up to this length, a copy costs less than a `memoryview`.
const CHEAP_COPY: usize = 4 << 10;

thread_local! {
    /// The large buffers of the objects that this thread is pickling, the innermost last.
    static SET_ASIDE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// An object, ready to send.
pub struct Pickled {
    memory: Memory,
    _parts: (Py<PyBytes>, Vec<u64>, Vec<Buffer>),
}

impl Pickled {
    fn new(object: &Object<'_>) -> PyResult<Self> {
        static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        static OPTIONS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        let options = OPTIONS.get_or_try_init(py, || {
            let callback = wrap_pyfunction!(stays_in_band, py)?;
            [("buffer_callback", callback)].into_py_dict(py).map(Bound::unbind)
        })?;
        let dumps = DUMPS.import(py, "pickle", "dumps")?;
        let outer = SET_ASIDE.with_borrow(Vec::len);
        let pickle = dumps.call((object, 5), Some(options.bind(py)));
        let buffers = SET_ASIDE.with_borrow_mut(|all| all.split_off(outer));
        let pickle = pickle?.cast_into::<PyBytes>()?;

        let bytes = ptr::from_ref(pickle.as_bytes()).cast_mut();
        let mut header = Vec::new();
        let memory = if buffers.is_empty() {
            // SAFETY: the bytes are kept with it, and are only read.
            unsafe { Memory::contiguous(bytes.cast(), bytes.len(), 1) }
        } else {
            let buffers = buffers.iter().filter_map(|it| it.memory.as_contiguous());
            let parts: Vec<_> = [bytes].into_iter().chain(buffers).collect();
            header.extend([MAGIC, parts.len() as u64]);
            header.extend(parts.iter().map(|part| part.len() as u64));
            let header = ptr::from_ref(bytemuck::cast_slice::<_, u8>(&header)).cast_mut();
            let pieces = [header].into_iter().chain(parts).flat_map(|it| [it, padding(it.len())]);
            // SAFETY: all of them are kept with it, and are only read.
            unsafe { Memory::pieces(pieces) }
        };
        Ok(Self { memory, _parts: (pickle.unbind(), header, buffers) })
    }

    /// Appends the message to `all`, up to a multiple of `ALIGNMENT`, and gives the bytes added.
    fn append_to(&self, all: &mut Vec<u8>) -> usize {
        let (start, len) = (all.len(), self.memory.len().next_multiple_of(ALIGNMENT));
        all.resize(start + len, 0);
        // SAFETY: these are the new bytes, which nothing else uses during the copy.
        unsafe { Memory::contiguous(all[start..].as_mut_ptr(), len, 1) }.copy_from(&self.memory);
        len
    }
}

fn padding(len: usize) -> *mut [u8] {
    static ZEROS: [u8; ALIGNMENT] = [0; ALIGNMENT];
    ptr::from_ref(&ZEROS[..len.next_multiple_of(ALIGNMENT) - len]).cast_mut()
}

/// Pickle's `buffer_callback`.
#[pyfunction]
fn stays_in_band(buffer: &Object<'_>) -> PyResult<bool> {
    let buffer = Buffer::new(&buffer.call_method0(intern!(buffer.py(), "raw"))?, Access::Read)?;
    let is_short = buffer.memory.len() < OUT_OF_BAND;
    if !is_short {
        SET_ASIDE.with_borrow_mut(|all| all.push(buffer));
    }
    Ok(is_short)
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
pub fn unpickle(
    py: Python<'_>,
    message: Vec<u8>,
    status: nearwire::Status,
) -> PyResult<Object<'_>> {
    load(py, message).map_err(|cause| match cause.is_instance_of::<PyException>(py) {
        true => errors::undecodable(py, status, cause),
        false => cause,
    })
}

fn load(py: Python<'_>, mut message: Vec<u8>) -> PyResult<Object<'_>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let loads = LOADS.import(py, "pickle", "loads")?;
    let is_bare = !message.starts_with(&MAGIC.to_ne_bytes());
    if is_bare && message.len() <= CHEAP_COPY {
        return loads.call1((PyBytes::new(py, &message),));
    } else if is_bare {
        // SAFETY: `loads` copies what it reads, and keeps no reference to the view.
        let view = unsafe {
            let (first, len) = (message.as_mut_ptr().cast(), message.len() as isize);
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyMemoryView_FromMemory(first, len, ffi::PyBUF_READ),
            )
        }?;
        return loads.call1((view,));
    }
    let parts = parts_of(&message).ok_or_else(|| PyValueError::new_err("its parts do not fit"))?;
    let first = message.as_mut_ptr();
    let storage = Bound::new(py, Storage(Contents::Bytes(message)))?;
    let mut views = parts.into_iter().map(|part| {
        let place = (first.wrapping_add(part.start), Access::Write);
        // SAFETY: the part is within the message, which nothing else uses.
        let bytes = unsafe { arrays::over(&storage, place, &[part.len()], numpy::dtype::<u8>(py)) };
        PyMemoryView::from(&bytes?)
    });
    let pickle = views.next().expect("there is at least one part")?;
    let buffers = views.collect::<PyResult<Vec<_>>>()?;
    loads.call((pickle,), Some(&[(intern!(py, "buffers"), buffers)].into_py_dict(py)?))
}

fn load_each<'py>(py: Python<'py>, mut all: &[u8], lens: &[usize]) -> PyResult<Object<'py>> {
    let objects = lens.iter().map(|&len| load(py, all.split_off(..len).unwrap_or(&[]).to_vec()));
    Ok(PyList::new(py, objects.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

#[pymethods]
impl Group {
    /// Sends any object that can be pickled, for `recv_pickled`.
    fn send_pickled(&self, dest: RankArg, tag: TagArg, obj: &Object<'_>) -> PyResult<()> {
        let (to, data) = (self.group.at(dest.0), Pickled::new(obj)?);
        self.handles.call(obj.py(), |ep| ep.send(to, tag.0, &data.memory))
    }

    /// Receives an object. With `status`, it returns the object and the message's status.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY, *, status = false))]
    fn recv_pickled<'py>(
        &self,
        py: Python<'py>,
        source: SourceArg,
        tag: TagsArg,
        status: bool,
    ) -> PyResult<Object<'py>> {
        let from = source.within(&self.group);
        let (message, received) = self.handles.call(py, |ep| ep.recv_vec(from, tag.0))?;
        with_status(unpickle(py, message, received)?, status.then_some(received))
    }

    /// Starts a `send_pickled`. Leave the object's arrays alone until the request has finished.
    fn start_send_pickled<'py>(
        &self,
        dest: RankArg,
        tag: TagArg,
        obj: &Object<'py>,
    ) -> Started<'py> {
        let (py, to, data) = (obj.py(), self.group.at(dest.0), Pickled::new(obj)?);
        // SAFETY: the request keeps the pickle.
        let started = unsafe { self.start(py, |scope| scope.send(to, tag.0, &data.memory)) }?;
        Request::of(py, self, started, Keeping::SendPickled { _pickle: Box::new(data) })
    }

    /// Starts a `recv_pickled`, whose object is the request's result.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    fn start_recv_pickled<'py>(
        &self,
        py: Python<'py>,
        source: SourceArg,
        tag: TagsArg,
    ) -> Started<'py> {
        let from = source.within(&self.group);
        let started = self.handles.call_once(py, |ep| Ok(ep.start_recv_vec(from, tag.0)))?;
        Request::of(py, self, started, Keeping::ReceivePickled)
    }

    /// Gives every member the `obj` of `root`.
    #[pyo3(signature = (root, obj = None))]
    fn broadcast_pickled<'py>(
        &self,
        py: Python<'py>,
        root: RankArg,
        obj: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (group, obj) = (&self.group, obj.unwrap_or_else(|| py.None().into_bound(py)));
        let (mut message, is_root) = (Vec::new(), root.0 == group.rank());
        let mut len = [if is_root { Pickled::new(&obj)?.append_to(&mut message) } else { 0 }];
        self.handles.call_once(py, |ep| {
            ep.broadcast(group, root.0, &mut len)?;
            message.resize(len[0], 0);
            ep.broadcast(group, root.0, &mut message)
        })?;
        if is_root { Ok(obj) } else { load(py, message) }
    }

    /// Gives `root` a list of every member's `obj`, and the others `None`.
    fn gather_pickled<'py>(
        &self,
        root: RankArg,
        obj: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let (all, lens) = self.gather_bytes(Some(root.0), obj)?;
        (root.0 == self.group.rank()).then(|| load_each(obj.py(), &all, &lens)).transpose()
    }

    /// Gives every member a list of every member's `obj`.
    fn allgather_pickled<'py>(&self, obj: &Object<'py>) -> PyResult<Object<'py>> {
        let (all, lens) = self.gather_bytes(None, obj)?;
        load_each(obj.py(), &all, &lens)
    }

    /// Gives each member its own of the `objs` of `root`.
    #[pyo3(signature = (root, objs = None))]
    fn scatter_pickled<'py>(
        &self,
        py: Python<'py>,
        root: RankArg,
        objs: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (group, mut all, mut lens) = (&self.group, Vec::new(), Vec::new());
        if let Some(objs) = objs.filter(|_| root.0 == group.rank()) {
            for obj in objs.try_iter()? {
                lens.push(Pickled::new(&obj?)?.append_to(&mut all));
            }
        }
        let message = self.handles.call_once(py, |ep| {
            let mut len = [0];
            ep.scatter(group, root.0, &lens, &mut len)?;
            let mut message = vec![0; len[0]];
            ep.scatterv(group, root.0, &all, &lens, &mut message).map(|()| message)
        })?;
        load(py, message)
    }
}

impl Group {
    /// Every member's pickle and its length, for `root` or else for all.
    fn gather_bytes(
        &self,
        root: Option<Rank>,
        obj: &Object<'_>,
    ) -> PyResult<(Vec<u8>, Vec<usize>)> {
        let (group, mut own) = (&self.group, Vec::new());
        let len = [Pickled::new(obj)?.append_to(&mut own)];
        self.handles.call_once(obj.py(), |ep| {
            let mut lens = vec![0; group.members().len()];
            match root {
                Some(root) => ep.gather(group, root, &len, &mut lens),
                None => ep.allgather_into(group, &len, &mut lens),
            }?;
            let mut all = vec![0; lens.iter().sum()];
            match root {
                Some(root) => ep.gatherv(group, root, &own, &mut all, &lens),
                None => ep.allgatherv(group, &own, &mut all, &lens),
            }?;
            Ok((all, lens))
        })
    }
}
