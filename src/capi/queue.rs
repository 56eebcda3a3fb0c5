//! The queue of completions, which takes the place of callbacks: the caller runs its own code after
//! the call has returned, so nothing re-enters the engine.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::envelope::{array, conclude, nw_match, nw_status, select};
use super::handle::nw_endpoint;
use super::loan::nw_memory;
use super::request::nw_request;
use super::result::null;
use super::result::nw_result::{self, NW_OK};
use crate::Result;
use crate::engine::{Completion, Engine, Handle, Hooks, OpId, Target};

/// What an operation that was started with a `user` pointer has to report.
#[repr(C)]
pub struct nw_completion {
    /// That pointer.
    pub user: *mut c_void,
    /// The outcome.
    pub result: nw_result,
    /// Whether the operation goes on: it is a subscription, or a receive from any source that is
    /// reporting a peer's failure.
    pub pending: bool,
    /// The message, or the peer that the error is about.
    pub status: nw_status,
    /// A subscription's message, to be released. Otherwise null.
    pub view: nw_memory,
}

/// Does a bounded amount of work on every transport, without waiting. Then it writes up to
/// `capacity` completions and their `count`; with no capacity, both pointers may be null.
///
/// A completion with an error is the last of its batch, so `nw_error_message` explains it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_poll(
    endpoint: nw_endpoint,
    completions: *mut nw_completion,
    capacity: usize,
    count: Option<&mut usize>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has room for `capacity` completions.
        let batch = unsafe { Batch::new(completions, capacity, count) }?;
        if handle.is_quiet(|_| true)? { Ok(NW_OK) } else { poll(handle, batch.room, batch.count) }
    })
}

#[inline(never)]
fn poll(handle: &mut Handle, room: &mut Room, count: Option<&mut usize>) -> Result<nw_result> {
    let (mut batch, hooks) = (Batch { room, count }, handle.hooks);
    let work = |engine: &mut Engine| {
        engine.progress();
        batch.fill(engine, hooks)
    };
    handle.poll_with(work).map(|_| NW_OK)
}

/// As `nw_poll`, but first waits until there is a completion, or until `is_over(user)`. That may be
/// null, and must not use the endpoint. The count may be zero, as when a hook or another thread has
/// taken the completions.
///
/// `awaited` is null, or the request that the caller needs next, which may have ended. Its peer is
/// polled first, and its end always ends the wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_await(
    endpoint: nw_endpoint,
    awaited: Option<&nw_request>,
    is_over: Option<unsafe extern "C" fn(user: *mut c_void) -> bool>,
    user: *mut c_void,
    completions: *mut nw_completion,
    capacity: usize,
    count: Option<&mut usize>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller has room for `capacity` completions.
        let mut batch = unsafe { Batch::new(completions, capacity, count) }?;
        let id = awaited.and_then(|request| request.id_in(handle)).unwrap_or(OpId::NONE);
        let hooks = handle.hooks;
        let found = handle.with(
            #[inline(always)]
            |engine| {
                engine.spin_for_completion(id);
                batch.fill(engine, hooks)
            },
        )?;
        // SAFETY: the caller's function gets the caller's pointer.
        let is_over = move || is_over.is_some_and(|is_over| unsafe { is_over(user) });
        if found { Ok(NW_OK) } else { wait(handle, id, is_over, batch.room, batch.count) }
    })
}

#[inline(never)]
fn wait(
    handle: &mut Handle,
    id: OpId,
    is_over: impl Fn() -> bool,
    room: &mut Room,
    count: Option<&mut usize>,
) -> Result<nw_result> {
    let hooks = handle.hooks;
    handle.wait_for_completion(id, &is_over)?;
    handle.with(|engine| Batch { room, count }.fill(engine, hooks)).map(|_| NW_OK)
}

type Room = [MaybeUninit<nw_completion>];

/// A caller's room for completions. It is passed on in its parts, which then stay in registers.
struct Batch<'a> {
    room: &'a mut Room,
    count: Option<&'a mut usize>,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// There is room for `capacity` completions at `first`.
    #[inline(always)]
    unsafe fn new(
        first: *mut nw_completion,
        capacity: usize,
        mut count: Option<&'a mut usize>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let room = unsafe { &mut *array(first.cast(), capacity, "completions")? };
        match &mut count {
            Some(count) => **count = 0,
            None if capacity > 0 => return Err(null("count")),
            None => {}
        }
        Ok(Self { room, count })
    }

    /// Takes completions up to the first error. Returns whether there were any.
    #[inline(always)]
    fn fill(&mut self, engine: &mut Engine, hooks: Option<&dyn Hooks>) -> bool {
        let mut filled = 0;
        while let Some(room) = self.room.get_mut(filled) {
            if let Some((word, status)) = engine.protocol.next_plain_completion() {
                room.write(nw_completion::new(word, NW_OK, status.into()));
                filled += 1;
            } else if !engine.protocol.has_completions() {
                break;
            } else if let Some(result) = take_any(engine, hooks, room) {
                filled += 1;
                if result != NW_OK {
                    break;
                }
            }
        }
        if let Some(count) = &mut self.count {
            **count = filled;
        }
        filled > 0
    }
}

/// Writes the next completion, whatever it has to give, and returns its result.
#[inline(never)]
fn take_any(
    engine: &mut Engine,
    hooks: Option<&dyn Hooks>,
    room: &mut MaybeUninit<nw_completion>,
) -> Option<nw_result> {
    let Completion { word, outcome, pending } =
        engine.next_completion(|word, rank| hooks.is_some_and(|hooks| hooks.ends(word, rank)))?;
    let (mut status, mut view) = (nw_status::default(), nw_memory::NULL);
    // Only a subscription goes on after a success, and its messages are views.
    let outcome = outcome.map(|received| if pending { view.show(received) } else { received.1 });
    let result = conclude(outcome, Some(&mut status));
    room.write(nw_completion { pending, view, ..nw_completion::new(word, result, status) });
    Some(result)
}

/// Starts a persistent receive. `nw_poll` gives each message that it matches as a view, in order
/// for each source, and any errors. Once it is cancelled or its one source has gone, there is a
/// last completion, `NW_ERR_CANCELLED`. `request` may be null, and serves only to cancel.
#[unsafe(no_mangle)]
pub extern "C" fn nw_subscribe(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        if user.is_null() {
            return Err(null("user"));
        }
        let (from, word) = (select(from, handle)?, user.expose_provenance() as u64);
        let id = handle.with(|engine| engine.subscribe(&from, Target::view::<u8>(), word))?;
        if let Some(request) = request {
            *request = nw_request::new(handle, id);
        }
        Ok(NW_OK)
    })
}

impl nw_completion {
    #[inline(always)]
    fn new(word: u64, result: nw_result, status: nw_status) -> Self {
        let user = std::ptr::with_exposed_provenance_mut(word as usize);
        Self { user, result, pending: false, status, view: nw_memory::NULL }
    }
}
