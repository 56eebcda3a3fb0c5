//! Starting and cancelling operations. A request is the engine's own name for an
//! operation, beside that of its endpoint. A name comes again only after 2^32 operations.

use std::ffi::c_void;

use super::envelope::{NW_MAY_FINISH, mode, nw_address, nw_match, region, select};
use super::handle::nw_endpoint;
use super::result::nw_result::{self, NW_ERR_HANDLE, NW_FINISHED, NW_OK};
use super::result::{explain, null, required};
use crate::buffer::Region;
use crate::engine::{Engine, Handle, Listener, OpId, Target};
use crate::{Error, Result};

/// A handle to a send or receive that has been started. All zeros is the null handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_request {
    endpoint: u64,
    id: u64,
}

/// Starts a send. `data` must not change until it has finished.
///
/// With a `user` that is not null, `nw_poll` reports the end under that pointer, and `request` may
/// be null. Otherwise wait for `request`. An operation that could not be started reports nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_send(
    endpoint: nw_endpoint,
    to: nw_address,
    data: *const c_void,
    len: usize,
    flags: u32,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let payload = unsafe { region(data, len) }?;
        start_send(handle, to, payload, flags, Report::new(user, request, None)?)
    })
}

/// Starts a receive. `buffer` is nearwire's until it has finished. The rest is as for a send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_recv(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    buffer: *mut c_void,
    capacity: usize,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let buffer = unsafe { region(buffer, capacity) }?;
        start_recv(handle, from, buffer, Report::new(user, request, None)?)
    })
}

/// Cancels a receive that nothing has matched, or a send of which nothing has left, and says
/// whether it could. Either way the operation still reports its end, as `NW_ERR_CANCELLED` if so.
#[unsafe(no_mangle)]
pub extern "C" fn nw_cancel(
    endpoint: nw_endpoint,
    request: nw_request,
    cancelled: Option<&mut bool>,
) -> nw_result {
    endpoint.enter(|handle| {
        let Some(id) = request.live_id(handle)? else { return Ok(refuse()) };
        let done = handle.cancel(id)?;
        if let Some(cancelled) = cancelled {
            *cancelled = done;
        }
        Ok(NW_OK)
    })
}

/// Gives up a receive that has not reported its end, even if it has matched, and makes `request`
/// null. It reports nothing more and takes no message: one that it had goes back to its place in the
/// queue, or to a later receive that has not reported its end either. The buffer is free, and may
/// hold some of that message. A synchronous send that it had matched still completes.
///
/// This is `NW_ERR_INVALID`, and does nothing, for any other operation, for a receive that is
/// truncated, and for one that has begun to unpack its message through a packer. A later receive
/// that is like that keeps its own message.
#[unsafe(no_mangle)]
pub extern "C" fn nw_put_back(
    endpoint: nw_endpoint,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        let request = required(request, "request")?;
        if let Some(id) = request.id_in(handle)
            && handle.put_back(id)?
        {
            *request = nw_request::NULL;
            return Ok(NW_OK);
        }
        let refusal = || Error::invalid("this is no receive, or its message cannot be put back");
        request.live_id(handle)?.map_or_else(|| Ok(refuse()), |_| Err(refusal()))
    })
}

/// Cancels every unmatched receive that accepts nothing outside `from`, and counts them.
#[unsafe(no_mangle)]
pub extern "C" fn nw_cancel_receives(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    count: Option<&mut usize>,
) -> nw_result {
    endpoint.enter(|handle| {
        let pattern = select(from, handle)?.pattern;
        let cancelled = handle.with(|engine| engine.protocol.cancel_receives(&pattern))?;
        if let Some(count) = count {
            *count = cancelled;
        }
        Ok(NW_OK)
    })
}

impl nw_request {
    pub(super) const NULL: Self = Self { endpoint: 0, id: 0 };

    #[inline(always)]
    pub(super) fn new(handle: &Handle, id: OpId) -> Self {
        Self { endpoint: handle.number(), id: id.0 }
    }

    #[inline(always)]
    pub(super) fn is_null(&self) -> bool {
        self.endpoint == 0
    }

    /// A request of the same endpoint for another operation.
    pub(super) fn naming(self, id: OpId) -> Self {
        Self { id: id.0, ..self }
    }

    pub(super) fn id(&self) -> OpId {
        OpId(self.id)
    }

    /// The operation, if this is one of `handle`'s. A send that finished as it started has `NONE`.
    #[inline(always)]
    pub(super) fn id_in(&self, handle: &Handle) -> Option<OpId> {
        (self.endpoint == handle.number()).then_some(self.id())
    }

    /// As [`id_in`](Self::id_in), unless the operation has reported its end.
    pub(super) fn live_id(&self, handle: &mut Handle) -> Result<Option<OpId>> {
        let id = self.id_in(handle);
        handle.with(|engine| id.filter(|&id| id == OpId::NONE || engine.protocol.exists(id)))
    }
}

#[cold]
pub(super) fn refuse() -> nw_result {
    explain(NW_ERR_HANDLE, "the request is null, has reported its end, or is another endpoint's")
}

/// Where an operation's end is to be reported: under a word, through a request, or both.
pub(super) struct Report<'a> {
    word: u64,
    request: Option<&'a mut nw_request>,
    /// What the operation's region points into.
    kept: Option<Box<dyn Send>>,
}

impl<'a> Report<'a> {
    #[inline(always)]
    pub fn new(
        user: *mut c_void,
        request: Option<&'a mut nw_request>,
        kept: Option<Box<dyn Send>>,
    ) -> Result<Self> {
        if user.is_null() && request.is_none() {
            return Err(null("request"));
        }
        Ok(Self { word: user.expose_provenance() as u64, request, kept })
    }

    /// The request is written before the engine is released, and so before any thread can hear
    /// of the operation's end.
    #[inline(always)]
    pub fn attach(self, engine: &mut Engine, request: nw_request) -> nw_result {
        if let Some(out) = self.request {
            *out = request;
        }
        if let Some(kept) = self.kept {
            engine.protocol.keep_with(request.id(), kept);
        }
        if self.word != 0 {
            engine.protocol.listen(request.id(), Listener::Queue(self.word));
        }
        NW_OK
    }
}

#[inline(always)]
pub(super) fn start_send(
    handle: &mut Handle,
    to: nw_address,
    payload: Region,
    flags: u32,
    report: Report<'_>,
) -> Result<nw_result> {
    let (to, mode, endpoint) =
        (to.resolve(handle)?, mode(flags & !NW_MAY_FINISH)?, handle.number());
    handle.with(
        #[inline(always)]
        |engine| {
            let mut id = engine.post_send(&to, &payload, mode);
            if flags & NW_MAY_FINISH != 0
                && (id == OpId::NONE || engine.protocol.collect_plain(id).is_some())
            {
                return NW_FINISHED;
            }
            if id == OpId::NONE && report.word != 0 {
                id = engine.protocol.finished_send(&to, &payload);
            }
            report.attach(engine, nw_request { endpoint, id: id.0 })
        },
    )
}

#[inline(always)]
pub(super) fn start_recv(
    handle: &mut Handle,
    from: Option<&nw_match>,
    buffer: Region,
    report: Report<'_>,
) -> Result<nw_result> {
    let (from, endpoint) = (select(from, handle)?, handle.number());
    handle.with(
        #[inline(always)]
        |engine| {
            let id = engine.post_recv(&from, Target::buffer(buffer));
            report.attach(engine, nw_request { endpoint, id: id.0 })
        },
    )
}
