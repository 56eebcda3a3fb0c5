//! Sharing the engine between threads and tasks.
//!
//! Every call takes one short lock, which a thread that spins gives up as soon as another wants it.
//! A request that is dropped has no way to the engine, and leaves its operation in the [`Signals`].

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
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
    orphans: Mutex<Orphans>,
    /// How many threads are waiting for the engine's lock.
    contenders: CachePadded<AtomicUsize>,
    /// The thread that opened the endpoint, and whether the rank's main line is ending in a panic.
    opener: (ThreadId, AtomicBool),
}

#[derive(Default)]
struct Orphans {
    /// Requests that were dropped uncollected, with the memory that their operations still use.
    left: Vec<(OpId, Orphaned)>,
    /// Where a thread may be asleep, waiting for a message that one of them gives back.
    shared: Weak<Shared>,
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
        let mut orphans = self.orphans();
        orphans.left.push((id, memory));
        self.unsettle();
        let shared = (orphans.left.len() == 1).then(|| orphans.shared.upgrade()).flatten();
        drop(orphans);
        shared.inspect(|shared| shared.rouse());
    }

    fn orphans(&self) -> MutexGuard<'_, Orphans> {
        self.orphans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn unsettle(&self) {
        self.is_unsettled.store(true, Relaxed);
    }

    #[inline(always)]
    pub(super) fn is_unsettled(&self) -> bool {
        self.is_unsettled.load(Relaxed)
    }

    pub(super) fn take_orphans(&self) -> Vec<(OpId, Orphaned)> {
        let mut orphans = self.orphans();
        self.is_unsettled.store(false, Relaxed);
        std::mem::take(&mut orphans.left)
    }

    /// Whether a panic is the cause of a handle's drop on this thread. One on the opening thread
    /// also counts for the others, which a runtime's threads drop for it as it unwinds. That lasts
    /// until the opening thread shows that it has recovered, by dropping a handle calmly.
    pub fn is_dropped_by_panic(&self) -> bool {
        let (opener, has_panicked) = &self.opener;
        if thread::current().id() == *opener {
            has_panicked.store(thread::panicking(), Relaxed);
        }
        thread::panicking() || has_panicked.load(Relaxed)
    }

    /// Counts a panic as if it had dropped a handle on the opening thread.
    #[cfg(feature = "tokio")]
    pub fn note_panic(&self) {
        self.opener.1.store(true, Relaxed);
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
    pub(super) fn new(mut engine: Box<Engine>, origin: Origin) -> Arc<Self> {
        engine.wakers.is_under_lock = true;
        let (signals, engine) = (engine.signals.clone(), SpinMutex::new(Some(engine)).into());
        let shared = Arc::new(Self { signals, engine, origin });
        shared.signals.orphans().shared = Arc::downgrade(&shared);
        shared
    }

    /// Wakes whoever sleeps on the transports, unless the engine is in use.
    fn rouse(&self) {
        let mut guard = self.origin.is_here().then(|| self.engine.try_lock()).flatten();
        guard.iter_mut().flat_map(|it| it.as_mut()).for_each(|engine| engine.threads.rouse());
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
        let mut engine = self.guard().ok()?.take_if(|engine| chosen(engine))?;
        engine.wakers.is_under_lock = false;
        Some(engine)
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
