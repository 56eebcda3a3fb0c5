//! Starting and cancelling operations. A request is the engine's own name for an
//! operation, which is never reused, beside that of its endpoint.

use std::ffi::c_void;

use super::envelope::{mode, nw_address, nw_match, region, select};
use super::handle::{Host, nw_endpoint};
use super::result::nw_result::{self, NW_ERR_HANDLE, NW_OK};
use super::result::{explain, null};
use crate::Result;
use crate::buffer::Region;
use crate::engine::Engine;
use crate::protocol::{Held, Mode, OpId, Target};

/// A handle to a send or receive that has been started. All zeros is the null handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_request {
    endpoint: u64,
    pub(super) id: u64,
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
    endpoint.enter(|host| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let payload = (unsafe { region(data, len) }?, Held::Nothing);
        host.start_send(to, payload, flags, Report::new(user, request)?)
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
    endpoint.enter(|host| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let buffer = unsafe { region(buffer, capacity) }?;
        host.start_receive(from, buffer, None, Report::new(user, request)?)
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
    endpoint.enter(|host| {
        let mut engine = host.endpoint.engine()?;
        if !request.is_good(host.family, &engine) {
            return Ok(refuse());
        }
        let done = engine.protocol.cancel(OpId(request.id));
        if let Some(cancelled) = cancelled {
            *cancelled = done;
        }
        Ok(NW_OK)
    })
}

/// Cancels every unmatched receive that accepts nothing outside `from`, and counts them.
#[unsafe(no_mangle)]
pub extern "C" fn nw_cancel_receives(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    count: Option<&mut usize>,
) -> nw_result {
    endpoint.enter(|host| {
        let pattern = select(from, &host.endpoint)?.pattern;
        let cancelled = host.endpoint.engine()?.protocol.cancel_receives(&pattern);
        if let Some(count) = count {
            *count = cancelled;
        }
        Ok(NW_OK)
    })
}

impl nw_request {
    pub(super) const NULL: Self = Self { endpoint: 0, id: 0 };

    #[inline(always)]
    pub(super) fn new(family: u64, id: OpId) -> Self {
        Self { endpoint: family, id: id.0 }
    }

    pub(super) fn is_null(&self) -> bool {
        self.endpoint == 0
    }

    /// A send that finished as it started has no operation.
    pub(super) fn is_good(&self, family: u64, engine: &Engine) -> bool {
        let id = OpId(self.id);
        self.endpoint == family && (id == OpId::NONE || engine.protocol.exists(id))
    }
}

#[cold]
pub(super) fn refuse() -> nw_result {
    explain(NW_ERR_HANDLE, "the request is null, has reported its end, or is another endpoint's")
}

/// Where an operation's end is to be reported: under a word, through a request, or both.
pub(super) struct Report<'a> {
    word: usize,
    request: Option<&'a mut nw_request>,
}

impl<'a> Report<'a> {
    #[inline(always)]
    pub fn new(user: *mut c_void, request: Option<&'a mut nw_request>) -> Result<Self> {
        if user.is_null() && request.is_none() {
            return Err(null("request"));
        }
        Ok(Self { word: user.expose_provenance(), request })
    }

    #[inline(always)]
    fn attach(self, family: u64, id: OpId, engine: &mut Engine) -> nw_result {
        if self.word != 0 {
            engine.protocol.report_to_host(id, self.word);
        }
        if let Some(request) = self.request {
            *request = nw_request::new(family, id);
        }
        NW_OK
    }
}

impl Host {
    #[inline(always)]
    pub(super) fn start_send(
        &mut self,
        to: nw_address,
        payload: (Region, Held),
        flags: u32,
        report: Report<'_>,
    ) -> Result<nw_result> {
        let (outgoing, mode) = (to.resolve(&self.endpoint, payload.0.len())?, mode(flags)?);
        let (mut engine, to, label) = (self.endpoint.engine()?, outgoing.to, outgoing.label);
        let may_skip = report.word == 0 && mode == Mode::Standard;
        let id = match may_skip && engine.send_express(to, label, &payload.0) {
            true => OpId::NONE,
            false => engine.send((to, outgoing.shown), label, mode, payload),
        };
        Ok(report.attach(self.family, id, &mut engine))
    }

    #[inline(always)]
    pub(super) fn start_receive(
        &mut self,
        from: Option<&nw_match>,
        buffer: Region,
        held: Option<Held>,
        report: Report<'_>,
    ) -> Result<nw_result> {
        let selector = select(from, &self.endpoint)?;
        let mut engine = self.endpoint.engine()?;
        let id = engine.receive(&selector, buffer, Target::Buffer);
        if let Some(held) = held {
            engine.protocol.keep_with(id, held);
        }
        Ok(report.attach(self.family, id, &mut engine))
    }
}
