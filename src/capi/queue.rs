//! The queue of completions, which takes the place of callbacks: the host runs its own code after
//! the call has returned, so nothing re-enters the engine.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::envelope::{array, conclude, nw_match, nw_status, select};
use super::handle::{Host, nw_endpoint};
use super::loan::nw_memory;
use super::request::nw_request;
use super::result::nw_result::{self, NW_OK};
use super::result::{null, required};
use crate::buffer::Region;
use crate::endpoint::allocate;
use crate::engine::Handler;
use crate::protocol::{Protocol, Target};
use crate::{Error, Result, View};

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
    endpoint.enter(|host| {
        array(completions, capacity, "completions")?;
        let mut unwanted = 0;
        let count = required(count.or((capacity == 0).then_some(&mut unwanted)), "count")?;
        (*count, host.burst) = (0, 0);
        host.endpoint.progress()?;

        let Host { endpoint, inbox, .. } = host;
        if endpoint.sole().is_some_and(|it| !it.protocol.has_news() && !inbox.any.load(Relaxed)) {
            return Ok(NW_OK);
        }
        let mut engine = endpoint.observe()?;
        for nth in 0..capacity {
            // SAFETY: the caller has room for `capacity` completions.
            let slot = unsafe { &mut *completions.add(nth).cast::<MaybeUninit<nw_completion>>() };
            let result = if let Some((word, status)) = engine.protocol.next_success() {
                slot.write(nw_completion::new(word, false, |_| Ok(status))).result
            } else if (engine.protocol.has_news() || inbox.any.load(Relaxed))
                && let Some(other) = next_other(&mut engine.protocol, inbox)
            {
                slot.write(other).result
            } else {
                break;
            };
            *count += 1;
            if result != NW_OK {
                break;
            }
        }
        Ok(NW_OK)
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
    endpoint.enter(|host| {
        if user.is_null() {
            return Err(null("user"));
        }
        let selector = select(from, &host.endpoint)?;
        let subscriber = Subscriber { inbox: host.inbox.clone(), word: user.expose_provenance() };
        let handler: Handler = Box::new(move |_, message| subscriber.hear(message.map(View::new)));
        let target = Target::Each(allocate::<u8>);
        let id = host.endpoint.engine()?.subscribe(&selector, Region::EMPTY, target, handler);
        if let Some(request) = request {
            *request = nw_request::new(host.family, id);
        }
        Ok(NW_OK)
    })
}

/// An error, or a subscription's message.
#[inline(never)]
fn next_other(protocol: &mut Protocol, inbox: &Inbox) -> Option<nw_completion> {
    let news = protocol.next_news();
    news.map(|it| nw_completion::new(it.word, it.pending, |_| it.outcome)).or_else(|| inbox.take())
}

impl nw_completion {
    #[inline(always)]
    fn new(
        word: usize,
        pending: bool,
        outcome: impl FnOnce(&mut nw_memory) -> Result<crate::Status>,
    ) -> Self {
        let (mut status, mut view) = (nw_status::default(), nw_memory::NULL);
        let result = conclude(outcome(&mut view), Some(&mut status));
        Self { user: std::ptr::with_exposed_provenance_mut(word), result, pending, status, view }
    }
}

/// What an endpoint's subscriptions have delivered, and `nw_poll` has yet to give out.
#[derive(Default)]
pub(super) struct Inbox {
    /// Only a hint to take the lock, which orders the rest.
    any: AtomicBool,
    deliveries: Mutex<VecDeque<Delivery>>,
}

struct Delivery {
    word: usize,
    pending: bool,
    message: Result<View<u8>>,
}

impl Inbox {
    fn put(&self, delivery: Delivery) {
        let mut deliveries = self.deliveries.lock().unwrap_or_else(PoisonError::into_inner);
        deliveries.push_back(delivery);
        self.any.store(true, Relaxed);
    }

    fn take(&self) -> Option<nw_completion> {
        let mut deliveries = self.deliveries.lock().unwrap_or_else(PoisonError::into_inner);
        self.any.store(deliveries.len() > 1, Relaxed);
        let Delivery { word, pending, message } = deliveries.pop_front()?;
        Some(nw_completion::new(word, pending, |view| message.map(|message| view.show(message))))
    }
}

/// The engine drops a subscription's handler when it is over, and that makes the last completion.
struct Subscriber {
    inbox: Arc<Inbox>,
    word: usize,
}

impl Subscriber {
    fn hear(&self, message: Result<View<u8>>) {
        self.inbox.put(Delivery { word: self.word, pending: true, message });
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let message = Err(Error::Cancelled);
        self.inbox.put(Delivery { word: self.word, pending: false, message });
    }
}
