//! How several threads wait on one engine.
//!
//! Of the threads that wait for longer than they spin, one is the *poller*: it goes on polling, and
//! then sleeps on the transports. The others park until their own operations finish. While threads
//! that are still spinning do the polling, the poller parks too, and only checks that they go on.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use slab::Slab;

use super::bell::Bell;
use super::{Engine, OpId, system};
use crate::Result;

/// How long the poller leaves the polling to other threads before it checks on them.
pub(super) const STANDBY: Duration = Duration::from_micros(200);
/// How long any other thread parks at a time.
const LONGEST_PARK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Threads {
    /// Ends the poller's sleep on the transports. It is opened with the second handle.
    pub sleeper: Bell,
    /// Ends an event loop's sleep on the `descriptor`.
    pub event_loop: Bell,
    pub descriptor: Option<Arc<OwnedFd>>,
    /// How many handles there are besides the first.
    other_handles: usize,
    /// Whether any number of threads may use one handle.
    is_unbounded: bool,
    /// The threads that have waited for longer than they spin.
    waiters: Slab<Thread>,
    poller: Option<usize>,
}

/// What a waiting thread knows of itself, once it is one of the [`Threads`].
pub(super) struct Waiter {
    key: usize,
    waker: Waker,
    /// The engine's count of polls when this thread last let go of the lock.
    pub polls: (u32, i32),
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        system::unpark(&self.0);
    }
}

impl Threads {
    pub fn add_handle(&mut self) -> Result<()> {
        self.sleeper.open()?;
        self.other_handles += 1;
        Ok(())
    }

    /// From now on it is not known how many threads there are, and so whether all are waiting.
    #[cfg(feature = "capi")]
    pub fn expect_any_number(&mut self) -> Result<()> {
        self.sleeper.open().map(|_| self.is_unbounded = true)
    }

    /// Returns whether there is another.
    pub fn remove_handle(&mut self) -> bool {
        self.other_handles.checked_sub(1).map(|left| self.other_handles = left).is_some()
    }

    /// Whether another thread may use the engine.
    pub fn has_company(&self) -> bool {
        self.other_handles > 0 || self.is_unbounded
    }

    /// Wakes whoever sleeps on the transports, which are about to change under them.
    #[inline(always)]
    pub fn rouse(&mut self) {
        self.sleeper.ring();
        self.event_loop.ring();
    }

    /// Returns a descriptor to sleep on besides the transports'.
    pub fn fall_asleep(&mut self) -> Option<RawFd> {
        self.sleeper.is_armed = true;
        self.sleeper.file.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// If the poller leaves, another waiter takes its place.
    fn leave(&mut self, waiter: &Waiter) {
        self.event_loop.ring();
        self.waiters.remove(waiter.key);
        self.poller.take_if(|poller| *poller == waiter.key);
        if self.poller.is_none()
            && let Some((_, next)) = self.waiters.iter().next()
        {
            system::unpark(next);
        }
    }
}

impl Engine {
    pub(super) fn enlist_waiter(&mut self) -> Waiter {
        let waker = Arc::new(Unpark(thread::current())).into();
        Waiter {
            key: self.threads.waiters.insert(thread::current()),
            waker,
            polls: self.clock.polls(),
        }
    }

    /// Takes a thread that was waiting for `ops` off the list of waiters.
    pub(super) fn discharge(&mut self, waiter: Waiter, ops: &[OpId]) {
        self.threads.leave(&waiter);
        ops.iter().for_each(|&id| self.wakers.forget(id, &waiter.waker));
    }

    /// How long `waiter` should park in place of polling, if at all. One of `ops` finishing ends that.
    pub(super) fn time_to_park(&mut self, waiter: &Waiter, ops: &[OpId]) -> Option<Duration> {
        let is_poller = *self.threads.poller.get_or_insert(waiter.key) == waiter.key;
        if is_poller && self.clock.polls() == waiter.polls {
            return None;
        }
        ops.iter().for_each(|&id| _ = self.wake_when_ready(id, &mut Some(waiter.waker.clone())));
        Some(if is_poller { STANDBY } else { LONGEST_PARK })
    }

    /// Whether the whole rank is waiting, given that `spinning` threads are besides the enlisted ones.
    pub(super) fn is_stalled(&self, spinning: usize) -> bool {
        let Threads { other_handles, is_unbounded, ref waiters, .. } = self.threads;
        let all_wait =
            !is_unbounded && (other_handles == 0 || waiters.len() + spinning > other_handles);
        !self.callbacks.is_running() && (all_wait || self.clock.is_long_idle())
    }
}
