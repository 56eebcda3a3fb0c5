//! For a runtime that is built on nearwire, such as an MPI: its hooks, threads and contexts.

use std::ffi::{CStr, c_char, c_void};

use super::envelope::{NW_ANY_SOURCE, nw_match, region};
use super::group::nw_group;
use super::handle::nw_endpoint;
use super::request::{nw_request, refuse};
use super::result::nw_result::{self, NW_ERR_TRUNCATED, NW_OK};
use super::result::{explain, required};
use crate::collective::broadcast_up_to;
use crate::engine::{Engine, Handle, Hooks};
use crate::envelope::{Context, Pattern};
use crate::{Error, Rank, Tag, Tags};

/// The room for a description in a stall report.
const DESCRIPTION: usize = 256;

/// A runtime's functions. Any may be null, and only `progress` may use the endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_hooks {
    /// Passed to each function.
    pub user: *mut c_void,
    /// Does the runtime's other work. Every wait that lasts more than a microsecond or two calls it
    /// between polls, and between sleeps, which then last at most 2 ms or a sixteenth of the wait.
    /// It returns true to keep the wait from sleeping. It may make any call but `nw_close`,
    /// `nw_set_hooks` and `nw_allow_threads`.
    pub progress: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    /// Writes a C string that names a peer, tag and context in a stall report, or else nothing.
    /// For a collective in a group from `nw_make_group`, the tag has all its bits set.
    pub describe: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            envelope: *const nw_match,
            text: *mut c_char,
            capacity: usize,
        ),
    >,
    /// Says whether a receive from any source, which was started with the pointer `operation`,
    /// ends with the failure of `rank`. If not, it reports that and goes on.
    pub ends:
        Option<unsafe extern "C" fn(user: *mut c_void, operation: *mut c_void, rank: u32) -> bool>,
}

/// Gives this handle its hooks, once, before any `nw_allow_threads`. They are copied.
#[unsafe(no_mangle)]
pub extern "C" fn nw_set_hooks(endpoint: nw_endpoint, hooks: Option<&nw_hooks>) -> nw_result {
    endpoint.enter(|handle| {
        let functions = *required(hooks, "hooks")?;
        if handle.hooks.is_some() || handle.is_concurrent() {
            return Err(Error::invalid("hooks are set once, before `nw_allow_threads`"));
        }
        handle.hooks = Some(Box::leak(Box::new(Runtime { functions, endpoint })));
        Ok(NW_OK)
    })
}

/// From now on calls take a lock, and any number of threads may use this one handle at once, for
/// anything but `nw_close`. Hooks and packers may then be called on any of them.
#[unsafe(no_mangle)]
pub extern "C" fn nw_allow_threads(endpoint: nw_endpoint) -> nw_result {
    endpoint.enter(|handle| handle.make_concurrent().map(|()| NW_OK))
}

/// Says that no receive is pending in `context`, and none will be until `nw_reopen_context`. Its
/// messages are dropped, and a send that is waiting for its receive gets `NW_ERR_WITHDRAWN`. So are
/// those that come later, at least until 512 more contexts have been closed.
#[unsafe(no_mangle)]
pub extern "C" fn nw_close_context(endpoint: nw_endpoint, context: u32) -> nw_result {
    let context = Context::numbered(context);
    let close = |engine: &mut Engine| (engine.protocol.close_context(context), engine.flush());
    endpoint.enter(|handle| handle.with(close).map(|_| NW_OK))
}

/// Keeps the messages that come for `context` from now on. It need not have been closed.
#[unsafe(no_mangle)]
pub extern "C" fn nw_reopen_context(endpoint: nw_endpoint, context: u32) -> nw_result {
    let context = Context::numbered(context);
    let reopen = |engine: &mut Engine| (engine.protocol.reopen_context(context), engine.flush());
    endpoint.enter(|handle| handle.with(reopen).map(|_| NW_OK))
}

/// Ends a send or receive now, whatever its peer does, and frees its buffer. Unless it had finished
/// already, it reports `NW_ERR_CANCELLED`. A peer that has matched it, or does later, gets
/// `NW_ERR_WITHDRAWN` unless it has the whole message. A collective is refused.
#[unsafe(no_mangle)]
pub extern "C" fn nw_withdraw(endpoint: nw_endpoint, request: nw_request) -> nw_result {
    endpoint.enter(|handle| {
        let Some(id) = request.live_id(handle)? else { return Ok(refuse()) };
        handle.with(|engine| {
            if engine.protocol.is_compound(id) {
                return Err(Error::invalid("a collective cannot be withdrawn"));
            }
            engine.protocol.withdraw(&mut engine.wire, id);
            engine.flush();
            Ok(NW_OK)
        })?
    })
}

/// As a blocking `nw_broadcast`, but only `root` knows the length, which is its `capacity`. Every member
/// makes this call. The rest of a longer buffer is left alone. A shorter one is filled, and that member
/// alone gets `NW_ERR_TRUNCATED`. Either way `len`, unless it is null, gets the root's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_broadcast_up_to(
    endpoint: nw_endpoint,
    group: nw_group,
    root: u32,
    data: *mut c_void,
    capacity: usize,
    len: Option<&mut usize>,
) -> nw_result {
    group.enter_collective(endpoint, |handle, group| {
        // SAFETY: the caller has `capacity` bytes there, and the collective ends before this returns.
        let data = unsafe { region(data, capacity) }?;
        // SAFETY: the region is contiguous, and the caller's to write.
        let sent = unsafe { broadcast_up_to(handle, group, Rank(root), data) }?;
        len.into_iter().for_each(|len| *len = sent);
        Ok(if sent <= capacity { NW_OK } else { truncated(sent, capacity) })
    })
}

#[cold]
fn truncated(sent: usize, capacity: usize) -> nw_result {
    let reason = format!("a broadcast of {sent} bytes was cut to the buffer's {capacity}");
    explain(NW_ERR_TRUNCATED, reason)
}

struct Runtime {
    functions: nw_hooks,
    endpoint: nw_endpoint,
}

// SAFETY: the header says that hooks run on whichever threads use the handle.
unsafe impl Send for Runtime {}
// SAFETY: as above.
unsafe impl Sync for Runtime {}

impl Hooks for Runtime {
    fn progress(&self, handle: &mut Handle) -> bool {
        let nw_hooks { user, progress, .. } = self.functions;
        // SAFETY: the caller's function gets the caller's pointer.
        progress.is_some_and(|progress| self.endpoint.lend(handle, || unsafe { progress(user) }))
    }

    fn describe(&self, peer: Option<Rank>, tags: Tags, context: Context) -> Option<String> {
        let tags = if context.is_collective() { Tag(u64::MAX).into() } else { tags };
        let envelope = nw_match {
            source: peer.map_or(NW_ANY_SOURCE, |rank| rank.0),
            context: context.number()?,
            tag: Pattern { context, tags, source: peer }.example().tag.0,
            ignore: !tags.mask(),
            claim: 0,
        };
        let (describe, mut text) = (self.functions.describe?, [0u8; DESCRIPTION]);
        // SAFETY: the text has the room stated.
        unsafe { describe(self.functions.user, &envelope, text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).ok().filter(|text| !text.is_empty())?;
        Some(text.to_string_lossy().into())
    }

    fn ends(&self, word: u64, rank: Rank) -> bool {
        let nw_hooks { user, ends, .. } = self.functions;
        let operation = std::ptr::with_exposed_provenance_mut(word as usize);
        // SAFETY: the caller's function gets the caller's pointers.
        ends.is_some_and(|ends| unsafe { ends(user, operation, rank.0) })
    }
}
