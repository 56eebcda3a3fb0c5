//! The queue of completions, which takes the place of callbacks: the caller runs its own code after
//! the call has returned, so nothing re-enters the engine.

use std::ffi::c_void;

use super::envelope::{array, conclude, nw_match, nw_status, select};
use super::handle::nw_endpoint;
use super::loan::nw_memory;
use super::request::nw_request;
use super::result::nw_result::{self, NW_OK};
use super::result::{null, required};
use crate::engine::{Completion, Landing};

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
        array(completions, capacity, "completions")?;
        let mut unwanted = 0;
        let count = required(count.or((capacity == 0).then_some(&mut unwanted)), "count")?;
        *count = 0;
        let polled = handle.poll_with(|engine| {
            engine.progress();
            while *count < capacity
                && let Some(completion) = engine.next_completion().map(nw_completion::from)
            {
                let result = completion.result;
                // SAFETY: the caller has room for `capacity` completions.
                unsafe { completions.add(*count).write(completion) };
                *count += 1;
                if result != NW_OK {
                    break;
                }
            }
            *count > 0
        });
        polled.map(|_| NW_OK)
    })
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
        let id = handle.with(|engine| engine.subscribe(&from, Landing::view::<u8>(), word))?;
        if let Some(request) = request {
            *request = nw_request::new(handle, id);
        }
        Ok(NW_OK)
    })
}

impl From<Completion> for nw_completion {
    #[inline(always)]
    fn from(Completion { word, outcome, pending }: Completion) -> Self {
        let (mut status, mut view) = (nw_status::default(), nw_memory::NULL);
        let result = conclude(outcome.map(|received| view.show(received)), Some(&mut status));
        Self {
            user: std::ptr::with_exposed_provenance_mut(word as usize),
            result,
            pending,
            status,
            view,
        }
    }
}
