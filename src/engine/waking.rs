//! How tasks and their driver wake each other. The loom models compile this file too.
//!
//! One lock covers the engine and the wakers. A task looks at its operation and leaves its waker
//! under that lock, and whoever finishes operations takes their wakers before letting go of it. The
//! driver rests in the same way, until a task *summons* it.
//!
//! A waker is the program's own code, which may panic, or call back into the endpoint. So none is
//! cloned, woken or dropped under the lock.
#![forbid(unsafe_code)]

use std::mem::{ManuallyDrop, swap, take};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll, Waker, ready};

#[cfg(loom)]
use super::{Mutex, MutexGuard};

/// Nothing waits while it holds this, so contenders only yield. Unlocking is then a plain store,
/// where a lock that parks would wait for the message just written to reach its ring.
#[cfg(not(loom))]
type Mutex<T> = spin::mutex::SpinMutex<T, spin::Yield>;
#[cfg(not(loom))]
use spin::mutex::SpinMutexGuard as MutexGuard;

/// The table of wakers keeps room for this many while nothing waits.
const KEPT: usize = 1 << 14;

/// What runs the operations. Each has a small key, which is its own until its task has ended it.
pub trait Operations {
    /// Gives the keys of those that have become ready since the last call.
    fn take_ready(&mut self, each: impl FnMut(usize));
}

pub struct Hub<O>(Mutex<State<O>>);

struct State<O> {
    operations: O,
    /// By key.
    tasks: Vec<Option<Waker>>,
    /// How many of `tasks` are there.
    waiting: usize,
    /// Present while the driver rests.
    driver: Option<Waker>,
    /// Whether the driver has been wanted since its last turn.
    summoned: bool,
    has_driver: bool,
}

/// The outcome of a wait that no driver is left to end.
#[derive(Debug, PartialEq)]
pub struct NoDriver;

impl<O: Operations> Hub<O> {
    pub fn new(operations: O) -> Self {
        let (tasks, waiting, driver, summoned) = Default::default();
        Self(Mutex::new(State { operations, tasks, waiting, driver, summoned, has_driver: true }))
    }

    /// Runs `work`, and wakes the tasks that it has made ready.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut O) -> R) -> R {
        Self::finish(
            self.0.lock(),
            #[inline(always)]
            |state, _| work(&mut state.operations),
        )
    }

    /// As [`with`](Self::with), for a task that gives up waiting under `key`.
    pub fn give_up<R>(&self, key: &mut Option<usize>, work: impl FnOnce(&mut O) -> R) -> R {
        let mut stale = None;
        let outcome = Self::finish(self.0.lock(), |state, _| {
            stale = key.take().and_then(|key| state.tasks.get_mut(key)?.take());
            state.waiting -= usize::from(stale.is_some());
            work(&mut state.operations)
        });
        discard(stale);
        outcome
    }

    /// As [`with`](Self::with), once the task that waits under `key` has been woken.
    ///
    /// Until then a poll only renews its waker. Were it to rouse the driver, the two would keep each
    /// other awake for ever when they are parts of one task.
    #[inline(always)]
    pub fn resume<R>(
        &self,
        key: &mut Option<usize>,
        cx: &Context<'_>,
        mut work: impl FnMut(&mut O) -> R,
    ) -> Poll<R> {
        let mut spare = None;
        loop {
            let polled = Self::finish(
                self.0.lock(),
                #[inline(always)]
                |state, _| match key.and_then(|key| state.tasks.get_mut(key)?.as_mut()) {
                    None => {
                        *key = None;
                        Some(Poll::Ready(work(&mut state.operations)))
                    }
                    Some(left) if left.will_wake(cx.waker()) => Some(Poll::Pending),
                    Some(left) => spare.as_mut().map(|new| swap(left, new)).map(|()| Poll::Pending),
                },
            );
            if let Some(polled) = polled {
                discard(spare);
                return polled;
            }
            spare = Some(cx.waker().clone());
        }
    }

    /// Polls a future. `attempt` gives its outcome, or else the key to wait under, which is kept
    /// in `key`.
    #[inline(always)]
    pub fn poll<R>(
        &self,
        key: &mut Option<usize>,
        cx: &Context<'_>,
        mut attempt: impl FnMut(&mut O) -> Result<R, usize>,
    ) -> Poll<Result<R, NoDriver>> {
        match ready!(self.resume(key, cx, &mut attempt)) {
            Ok(outcome) => Poll::Ready(Ok(outcome)),
            Err(_) => self.wait(key, cx, attempt),
        }
    }

    /// As [`poll`](Self::poll), for a future that has no key, and will probably have to wait. It
    /// clones the waker before its attempt, so that it can leave it under the same lock.
    #[inline(always)]
    pub fn wait<R>(
        &self,
        key: &mut Option<usize>,
        cx: &Context<'_>,
        attempt: impl FnOnce(&mut O) -> Result<R, usize>,
    ) -> Poll<Result<R, NoDriver>> {
        let mut waker = Some(cx.waker().clone());
        let polled = Self::finish(
            self.0.lock(),
            #[inline(always)]
            |state, due| match attempt(&mut state.operations) {
                Ok(outcome) => Poll::Ready(Ok(outcome)),
                Err(_) if !state.has_driver => Poll::Ready(Err(NoDriver)),
                Err(wanted) => {
                    if wanted >= state.tasks.len() {
                        state.tasks.resize_with(wanted + 1, || None);
                    }
                    swap(&mut state.tasks[wanted], &mut waker);
                    (*key, state.waiting) = (Some(wanted), state.waiting + 1);
                    state.summon(due);
                    Poll::Pending
                }
            },
        );
        discard(waker);
        polled
    }

    /// Has the driver take another turn.
    pub fn summon(&self) {
        Self::finish(self.0.lock(), State::summon);
    }

    /// The driver's turn, unless a task has the lock. `work` is told whether any task has needed
    /// the driver since its last turn.
    pub fn drive<R>(&self, work: impl FnOnce(&mut O, bool) -> R) -> Option<R> {
        let state = self.0.try_lock()?;
        let mut stale = None;
        let outcome = Self::finish(state, |state, _| {
            if state.waiting == 0 && state.tasks.len() > KEPT {
                state.tasks = Vec::new();
            }
            stale = state.driver.take();
            work(&mut state.operations, take(&mut state.summoned) || state.waiting > 0)
        });
        drop(stale);
        Some(outcome)
    }

    /// Ready once the driver has been summoned since its last turn.
    pub fn rest(&self, cx: &Context<'_>) -> Poll<()> {
        let mut waker = Some(cx.waker().clone());
        Self::finish(self.0.lock(), |state, _| {
            if state.summoned {
                return Poll::Ready(());
            }
            swap(&mut state.driver, &mut waker);
            Poll::Pending
        })
    }

    /// Ends every wait, now and later, because the driver has gone.
    pub fn lose_driver(&self) {
        let _stale = Self::finish(self.0.lock(), |state, due| {
            (state.has_driver, state.waiting) = (false, 0);
            take(&mut state.tasks).into_iter().for_each(|waker| due.push(waker));
            state.driver.take()
        });
    }

    /// Runs `work`, lets go of the lock, and wakes whoever is due.
    #[inline(always)]
    fn finish<R>(
        state: MutexGuard<'_, State<O>>,
        work: impl FnOnce(&mut State<O>, &mut Due) -> R,
    ) -> R {
        let mut due = Due::default();
        // Declared last, the guard is dropped first, even by a panic.
        let mut state = state;
        let outcome = work(&mut state, &mut due);
        let State { operations, tasks, waiting, .. } = &mut *state;
        operations.take_ready(|key| {
            let waker = tasks.get_mut(key).and_then(Option::take);
            *waiting -= usize::from(waker.is_some());
            due.push(waker);
        });
        outcome
    }
}

impl<O> State<O> {
    #[inline(always)]
    fn summon(&mut self, due: &mut Due) {
        self.summoned = true;
        due.push(self.driver.take());
    }
}

/// Wakers that are woken when this is dropped. One alone takes no allocation.
///
/// Its `drop` leaves nothing behind, and `ManuallyDrop` saves the call that would check that.
#[derive(Default)]
struct Due(ManuallyDrop<Option<(Waker, Vec<Waker>)>>);

impl Due {
    #[inline(always)]
    fn push(&mut self, waker: Option<Waker>) {
        match (&mut *self.0, waker) {
            (_, None) => {}
            (Some((_, others)), Some(waker)) => others.push(waker),
            (none, Some(first)) => _ = none.get_or_insert((first, Vec::new())),
        }
    }
}

impl Drop for Due {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((first, others)) = self.0.take() {
            wake_all(first, others);
        }
    }
}

#[inline(never)]
fn wake_all(first: Waker, others: Vec<Waker>) {
    contain(|| first.wake());
    others.into_iter().for_each(|waker| contain(|| waker.wake()));
}

#[inline(always)]
fn discard(waker: Option<Waker>) {
    if let Some(waker) = waker {
        contain(|| drop(waker));
    }
}

/// A waker's panic goes no further, where it would cost other tasks their wakes or their messages.
fn contain(call: impl FnOnce()) {
    // The payload is leaked, since its drop is the program's code too.
    std::mem::forget(catch_unwind(AssertUnwindSafe(call)));
}
