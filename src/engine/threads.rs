//! Sharing the engine between threads.
//!
//! Every call takes one short lock, which a thread that spins gives up as soon as another wants it.
//! Of the threads that wait for longer than they spin, one is the *poller*: it goes on polling, and
//! then sleeps on the transports. The others park until their own operations finish. While threads
//! that are still spinning do the polling, the poller parks too, and only checks that they go on.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use crossbeam_utils::{Backoff, CachePadded};
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use super::descriptor::Descriptor;
use super::{Engine, OpId};
use crate::{Error, Result};

/// How long the poller leaves the polling to other threads before it checks on them.
pub(super) const STANDBY: Duration = Duration::from_micros(200);
/// How long any other thread parks at a time.
const LONGEST_PARK: Duration = Duration::from_secs(1);

/// What other threads tell the engine without its lock. The atomics are only hints to take a lock,
/// which orders the rest.
#[derive(Default)]
pub(crate) struct Signals {
    has_orphans: AtomicBool,
    /// Requests that were dropped unfinished, with the buffers that their operations still use.
    orphans: Mutex<Vec<(OpId, Box<dyn Send>)>>,
    /// How many threads are waiting for the engine's lock.
    contenders: CachePadded<AtomicUsize>,
}

impl Signals {
    pub fn leave_orphan(&self, id: OpId, buffer: Box<dyn Send>) {
        let mut orphans = self.orphans.lock().unwrap_or_else(PoisonError::into_inner);
        orphans.push((id, buffer));
        self.has_orphans.store(true, Relaxed);
    }

    #[inline(always)]
    pub(super) fn has_orphans(&self) -> bool {
        self.has_orphans.load(Relaxed)
    }

    pub(super) fn take_orphans(&self, mut adopt: impl FnMut(OpId, Box<dyn Send>)) {
        let mut orphans = self.orphans.lock().unwrap_or_else(PoisonError::into_inner);
        self.has_orphans.store(false, Relaxed);
        std::mem::take(&mut *orphans).into_iter().for_each(|(id, buffer)| adopt(id, buffer));
    }

    #[inline(always)]
    pub(super) fn is_lock_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// Lets the threads that want the lock have it, for a thread that would take it again at once.
    pub(super) fn let_contenders_in(&self) {
        let backoff = Backoff::new();
        while self.is_lock_wanted() && !backoff.is_completed() {
            backoff.snooze();
        }
    }
}

pub(super) struct Shared(CachePadded<Mutex<Box<Engine>>>);

impl Shared {
    pub fn new(engine: Box<Engine>) -> Self {
        Self(Mutex::new(engine).into())
    }

    pub fn into_engine(self) -> Box<Engine> {
        self.0.into_inner().into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub fn lock(&self, signals: &Signals) -> MutexGuard<'_, Box<Engine>> {
        self.0.try_lock().unwrap_or_else(|_| self.contend(signals))
    }

    #[cold]
    fn contend(&self, signals: &Signals) -> MutexGuard<'_, Box<Engine>> {
        signals.contenders.fetch_add(1, Relaxed);
        let guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        signals.contenders.fetch_sub(1, Relaxed);
        guard
    }
}

#[derive(Default)]
pub(super) struct Threads {
    /// Whether the poller sleeps on the transports, and has not been roused.
    asleep: bool,
    /// Ends that sleep. It is opened with the second handle.
    alarm: Option<OwnedFd>,
    /// How many handles there are besides the first.
    other_handles: usize,
    /// The threads that have waited for longer than they spin.
    waiters: Slab<Thread>,
    poller: Option<usize>,
    /// What an event loop sleeps on.
    pub descriptor: Descriptor,
    /// Whether a handle has been made async.
    pub has_driver: bool,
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
        self.0.unpark();
    }
}

impl Threads {
    pub fn add_handle(&mut self) -> Result<()> {
        if self.alarm.is_none() {
            let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
            self.alarm = Some(
                alarm.map_err(|error| Error::system(format!("cannot open an eventfd: {error}")))?,
            );
        }
        self.other_handles += 1;
        Ok(())
    }

    /// From now on it is not known how many threads there are, and so whether all are waiting.
    #[cfg(feature = "capi")]
    pub fn expect_any_number(&mut self) {
        self.other_handles |= 1 << (usize::BITS - 2);
    }

    pub fn remove_handle(&mut self) {
        self.other_handles = self.other_handles.saturating_sub(1);
    }

    /// Whether another thread may use the engine.
    pub fn has_company(&self) -> bool {
        self.other_handles > 0
    }

    /// Wakes whoever sleeps on the transports, which are about to change under them.
    #[inline(always)]
    pub fn rouse(&mut self) {
        self.rouse_poller();
        self.descriptor.signal();
    }

    #[inline(always)]
    pub fn rouse_poller(&mut self) {
        if self.asleep {
            self.sound_alarm();
        }
    }

    #[cold]
    fn sound_alarm(&mut self) {
        self.asleep = false;
        let _ = self.alarm.as_ref().map(|alarm| rustix::io::write(alarm, &1u64.to_ne_bytes()));
    }

    /// Returns a descriptor to sleep on besides the transports'.
    pub fn fall_asleep(&mut self) -> Option<RawFd> {
        self.asleep = true;
        self.alarm.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// Returns whether another thread has ended the sleep.
    pub fn wake_up(&mut self) -> bool {
        let roused = !std::mem::take(&mut self.asleep);
        let _ = self
            .alarm
            .as_ref()
            .filter(|_| roused)
            .map(|alarm| rustix::io::read(alarm, &mut [0; 8]));
        roused
    }

    /// If the poller leaves, another waiter takes its place.
    fn leave(&mut self, waiter: &Waiter) {
        self.descriptor.signal();
        self.waiters.remove(waiter.key);
        self.poller.take_if(|poller| *poller == waiter.key);
        if self.poller.is_none()
            && let Some((_, next)) = self.waiters.iter().next()
        {
            next.unpark();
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
        ops.iter().for_each(|&id| self.protocol.forget_waker(id, &waiter.waker));
    }

    /// How long `waiter` should park in place of polling, if at all. One of `ops` finishing ends that.
    pub(super) fn time_to_park(&mut self, waiter: &Waiter, ops: &[OpId]) -> Option<Duration> {
        let is_poller = *self.threads.poller.get_or_insert(waiter.key) == waiter.key;
        if is_poller && self.clock.polls() == waiter.polls {
            return None;
        }
        ops.iter().for_each(|&id| self.protocol.wake_on(id, &waiter.waker));
        Some(if is_poller { STANDBY } else { LONGEST_PARK })
    }

    /// Whether the whole rank is waiting, given that `spinning` threads are besides the enlisted ones.
    pub(super) fn is_stalled(&self, spinning: usize) -> bool {
        let Threads { other_handles, ref waiters, .. } = self.threads;
        let all_wait = other_handles == 0 || waiters.len() + spinning > other_handles;
        !self.callbacks.is_running() && (all_wait || self.clock.is_long_idle())
    }
}
