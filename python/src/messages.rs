//! Sends, receives and probes of buffers.

use nearwire::{Scope, Ticket};
use numpy::PyArrayDescrMethods;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arrays::{self, Contents, Storage};
use crate::buffer::Access::{Read, Write};
use crate::buffer::{Buffer, share_memory};
use crate::envelope::{Claim, RankArg, SourceArg, TagArg, TagsArg};
use crate::errors;
use crate::group::Group;
use crate::request::{Keeping, Request, Started};
use crate::status::{self, Status};

type Object<'py> = Bound<'py, PyAny>;

#[pymethods]
impl Group {
    /// Sends the bytes of `buffer`, and returns once it may be changed.
    fn send(&self, dest: RankArg, tag: TagArg, buffer: &Object<'_>) -> PyResult<()> {
        let (to, data) = (self.group.at(dest.0), Buffer::new(buffer, Read)?);
        self.handles.call(buffer.py(), |ep| ep.send(to, tag.0, &*data.memory))
    }

    /// As `send`, but returns only once a receive has matched the message.
    fn ssend(&self, dest: RankArg, tag: TagArg, buffer: &Object<'_>) -> PyResult<()> {
        let (to, data) = (self.group.at(dest.0), Buffer::new(buffer, Read)?);
        self.handles.call(buffer.py(), |ep| ep.ssend(to, tag.0, &*data.memory))
    }

    /// Receives the oldest message that matches into the start of `buffer`. `None` matches any
    /// source or tag.
    fn recv<'py>(
        &self,
        source: SourceArg,
        tag: TagsArg,
        buffer: &Object<'py>,
    ) -> PyResult<Bound<'py, Status>> {
        let (from, mut data) = (source.within(&self.group), Buffer::new(buffer, Write)?);
        let status =
            self.handles.call(buffer.py(), |ep| ep.recv(from, tag.0, &mut *data.memory))?;
        status::shared(buffer.py(), status)
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other.
    fn send_recv<'py>(
        &self,
        dest: RankArg,
        send_tag: TagArg,
        data: &Object<'py>,
        source: SourceArg,
        recv_tag: TagsArg,
        buffer: &Object<'py>,
    ) -> PyResult<Bound<'py, Status>> {
        let (py, to, from) = (data.py(), self.group.at(dest.0), source.within(&self.group));
        let (sent, mut filled) = (Buffer::new(data, Read)?, Buffer::new(buffer, Write)?);
        if share_memory([(data, &sent), (buffer, &filled)])? {
            return Err(errors::invalid(py, "the buffers to send and to receive overlap"));
        }
        let status = self.handles.call(py, |ep| {
            ep.send_recv(to, send_tag.0, &*sent.memory, from, recv_tag.0, &mut *filled.memory)
        });
        status::shared(py, status?)
    }

    /// Starts a `send`. Leave `buffer` alone until the request has finished.
    fn start_send<'py>(&self, dest: RankArg, tag: TagArg, buffer: &Object<'py>) -> Started<'py> {
        let (py, to, data) = (buffer.py(), self.group.at(dest.0), Buffer::new(buffer, Read)?);
        // SAFETY: the request keeps the buffer.
        let started = unsafe { self.start(py, |scope| scope.send(to, tag.0, &*data.memory)) }?;
        Request::of_send(py, self, started, data)
    }

    /// Starts an `ssend`.
    fn start_ssend<'py>(&self, dest: RankArg, tag: TagArg, buffer: &Object<'py>) -> Started<'py> {
        let (py, to, data) = (buffer.py(), self.group.at(dest.0), Buffer::new(buffer, Read)?);
        // SAFETY: the request keeps the buffer.
        let started = unsafe { self.start(py, |scope| scope.ssend(to, tag.0, &*data.memory)) }?;
        Request::of_send(py, self, started, data)
    }

    /// Starts a `recv`. Keep the request: if it is dropped, the receive takes no message.
    fn start_recv<'py>(
        &self,
        source: SourceArg,
        tag: TagsArg,
        buffer: &Object<'py>,
    ) -> Started<'py> {
        let (py, from) = (buffer.py(), source.within(&self.group));
        let mut data = Buffer::new(buffer, Write)?;
        // SAFETY: the request keeps the buffer.
        let start = |ep: &mut _| unsafe {
            nearwire::Endpoint::start_raw_recv(ep, from, tag.0, &mut *data.memory)
        };
        let started = self.handles.call(py, start)?;
        Request::of(py, self, started, Keeping::Receive { _buffer: data })
    }

    /// Waits for a message that a receive would match, and leaves it queued.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    #[pyo3(text_signature = "($self, source=None, tag=None)")]
    fn probe(&self, py: Python<'_>, source: SourceArg, tag: TagsArg) -> PyResult<Status> {
        self.handles.call(py, |ep| ep.probe(source.within(&self.group), tag.0)).map(Status)
    }

    /// As `probe`, but gives `None` if there is no such message yet.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    #[pyo3(text_signature = "($self, source=None, tag=None)")]
    fn try_probe(
        &self,
        py: Python<'_>,
        source: SourceArg,
        tag: TagsArg,
    ) -> PyResult<Option<Status>> {
        Ok(self.handles.call(py, |ep| ep.try_probe(source.within(&self.group), tag.0))?.map(Status))
    }

    /// As `probe`, and sets the message aside for a receive that gives the claim as its source.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    #[pyo3(text_signature = "($self, source=None, tag=None)")]
    fn claim(&self, py: Python<'_>, source: SourceArg, tag: TagsArg) -> PyResult<Claim> {
        self.handles.call(py, |ep| ep.claim(source.within(&self.group), tag.0)).map(Claim)
    }

    /// As `claim`, but gives `None` if there is no such message yet.
    #[pyo3(signature = (source = SourceArg::Any, tag = TagsArg::ANY))]
    #[pyo3(text_signature = "($self, source=None, tag=None)")]
    fn try_claim(
        &self,
        py: Python<'_>,
        source: SourceArg,
        tag: TagsArg,
    ) -> PyResult<Option<Claim>> {
        Ok(self.handles.call(py, |ep| ep.try_claim(source.within(&self.group), tag.0))?.map(Claim))
    }

    /// Sends an array that `loan` has returned, which becomes read-only. A peer on this node gets
    /// the memory itself.
    fn send_loan(&self, dest: RankArg, tag: TagArg, loan: &Object<'_>) -> PyResult<()> {
        let (py, loan) = (loan.py(), arrays::take_loan(loan)?);
        self.handles.call(py, |ep| ep.send_loan(self.group.at(dest.0), tag.0, loan))
    }

    /// Receives a message of any length as a flat, read-only array: in place if it is a local peer's
    /// loan, or else as a copy. With `status`, it returns the array and the message's status.
    #[pyo3(signature = (source, tag, dtype = None, *, status = false))]
    fn recv_view<'py>(
        &self,
        py: Python<'py>,
        source: SourceArg,
        tag: TagsArg,
        dtype: Option<&Object<'py>>,
        status: bool,
    ) -> PyResult<Object<'py>> {
        let (from, dtype) = (source.within(&self.group), arrays::plain(py, dtype)?);
        let item = dtype.itemsize();
        let view = self.handles.call(py, |ep| ep.recv_view_of(from, tag.0, item))?;
        let (first, received) = (view.as_ptr().cast_mut(), view.status());
        let (shape, storage) =
            ([view.len() / item], Bound::new(py, Storage(Contents::View(view)))?);
        // SAFETY: the view has that many items, which do not move with it.
        let array = unsafe { arrays::over(&storage, (first, Read), &shape, dtype) }?;
        with_status(array, status.then_some(received))
    }
}

impl Group {
    /// # Safety
    /// `start` starts one operation, and the result goes to a [`Request`] with all that it borrows.
    #[inline(always)]
    pub unsafe fn start<'buffers>(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&mut Scope<'_, 'buffers>) -> nearwire::Result<Ticket>,
    ) -> PyResult<nearwire::Request<u8>> {
        // SAFETY: the caller's promise.
        self.handles.call(py, |ep| unsafe { ep.start_raw(start) })
    }
}

/// `value`, or else the pair of it and a status.
pub fn with_status(value: Object<'_>, status: Option<nearwire::Status>) -> PyResult<Object<'_>> {
    let py = value.py();
    match status {
        Some(status) => (value, Status(status)).into_bound_py_any(py),
        None => Ok(value),
    }
}
