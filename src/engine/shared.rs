//! Sharing the engine between threads and tasks.
//!
//! Every call takes one short lock, which a thread that spins gives up as soon as another wants it.
//! A request that is dropped has no way to the engine, and leaves its operation in the [`Signals`].

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crossbeam_utils::{Backoff, CachePadded};
use shm_ring::Origin;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::{Engine, Handle, OpId, Orphaned, system};
use crate::{Error, Result};

/// What other threads tell the engine without its lock. The atomics are only hints to take a lock,
/// which orders the rest.
pub(crate) struct Signals {
    /// Names the engine, unlike any other of this process.
    pub number: u64,
    /// Whether anything has been given up since the engine last [settled](Engine::settled).
    is_unsettled: AtomicBool,
    /// Requests that were dropped uncollected, with the memory that their operations still use.
    orphans: Mutex<Vec<(OpId, Orphaned)>>,
    /// How many threads are waiting for the engine's lock.
    contenders: CachePadded<AtomicUsize>,
    /// The thread that opened the endpoint, and whether a panic of its own has dropped a handle.
    opener: (ThreadId, AtomicBool),
}

impl Default for Signals {
    fn default() -> Self {
        let (is_unsettled, orphans, contenders) = Default::default();
        let opener = (thread::current().id(), false.into());
        Self { number: Handle::fresh_number(), is_unsettled, orphans, contenders, opener }
    }
}

impl Signals {
    pub fn leave_orphan(&self, id: OpId, memory: Orphaned) {
        let mut orphans = self.orphans.lock().unwrap_or_else(PoisonError::into_inner);
        orphans.push((id, memory));
        self.unsettle();
    }

    pub(super) fn unsettle(&self) {
        self.is_unsettled.store(true, Relaxed);
    }

    #[inline(always)]
    pub(super) fn is_unsettled(&self) -> bool {
        self.is_unsettled.load(Relaxed)
    }

    pub(super) fn take_orphans(&self) -> Vec<(OpId, Orphaned)> {
        let mut orphans = self.orphans.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_unsettled.store(false, Relaxed);
        std::mem::take(&mut *orphans)
    }

    /// Whether a panic is the cause of a handle's drop on this thread. One on the opening thread
    /// also counts for the others, which a runtime's threads drop for it as it unwinds.
    pub fn is_dropped_by_panic(&self) -> bool {
        let (opener, has_panicked) = &self.opener;
        let is_opener = || thread::current().id() == *opener;
        if thread::panicking() && is_opener() {
            has_panicked.store(true, Relaxed);
        }
        thread::panicking() || has_panicked.load(Relaxed) && !is_opener()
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

type Guard<'a> = SpinMutexGuard<'a, Option<Box<Engine>>>;

pub(crate) struct Shared {
    /// Absent once the last handle has taken it. Nothing waits while it holds this lock, so
    /// contenders only yield. Unlocking is then a plain store, where a lock that parks would wait
    /// for the message just written to reach its ring.
    engine: CachePadded<SpinMutex<Option<Box<Engine>>>>,
    pub signals: Arc<Signals>,
    origin: Origin,
}

impl Shared {
    pub(super) fn new(engine: Box<Engine>, origin: Origin) -> Self {
        Self {
            signals: engine.signals.clone(),
            engine: SpinMutex::new(Some(engine)).into(),
            origin,
        }
    }

    /// As [`Handle::with`].
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.lock(
            true,
            #[inline(always)]
            |engine| work(engine.settled()),
        )
    }

    /// Runs `work` under the lock, and then wakes those that it has served. A thread or an event
    /// loop that sleeps on the transports wakes only with `rouse`.
    #[inline(always)]
    pub fn lock<R>(&self, rouse: bool, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        let mut guard = self.guard()?;
        let Some(engine) = &mut *guard else { return Err(Error::Forked) };
        if rouse {
            engine.threads.rouse();
        }
        let outcome = work(engine);
        if engine.protocol.peek_event().is_some() || engine.wakers.are_due() {
            unlock_and_wake(guard);
        }
        Ok(outcome)
    }

    /// Takes the engine from under the lock for good, if it is `chosen`.
    pub(super) fn take_if(&self, chosen: impl FnOnce(&mut Engine) -> bool) -> Option<Box<Engine>> {
        self.guard().ok()?.take_if(|engine| chosen(engine))
    }

    #[inline(always)]
    fn guard(&self) -> Result<Guard<'_>> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        Ok(self.engine.try_lock().unwrap_or_else(|| self.contend()))
    }

    #[cold]
    fn contend(&self) -> Guard<'_> {
        self.signals.contenders.fetch_add(1, Relaxed);
        let backoff = Backoff::new();
        loop {
            if let Some(guard) =
                (!self.engine.is_locked()).then(|| self.engine.try_lock()).flatten()
            {
                self.signals.contenders.fetch_sub(1, Relaxed);
                return guard;
            }
            if backoff.is_completed() { system::yield_now() } else { backoff.snooze() }
        }
    }
}

#[inline(never)]
fn unlock_and_wake(mut guard: Guard<'_>) {
    let due = guard.as_mut().map(|engine| engine.take_due_wakers());
    drop(guard);
    due.into_iter().flatten().for_each(super::wakers::wake);
}
