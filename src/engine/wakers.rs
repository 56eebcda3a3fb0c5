//! The threads and tasks that sleep until an operation has something to report.
//!
//! A waker is the program's own code, which may panic, or call back into the endpoint. So none is
//! cloned, woken or dropped under the engine's lock. The same goes for the drop of a buffer's
//! [`Owner`], which therefore travels as a waker.
#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::{Engine, Handle, OpId, Orphaned};
use crate::Result;
use crate::log::contain;
use crate::protocol::is_oversized;

#[derive(Default)]
pub(super) struct Wakers {
    /// By the slot of their operation.
    waiting: Vec<Vec<Waker>>,
    count: usize,
    /// Those to wake once the lock is released, the last first.
    pub due: Vec<Waker>,
    pub is_under_lock: bool,
}

/// A value of the program's that keeps an operation's memory alive.
pub(crate) struct Owner<T>(Option<Mutex<T>>);

impl<T: Send + 'static> Owner<T> {
    pub fn of_orphan(value: T) -> Orphaned {
        Orphaned::Owner(Box::new(Arc::new(Self(Some(value.into()))).into()))
    }
}

impl<T> Wake for Owner<T> {
    fn wake(self: Arc<Self>) {}
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}

impl Wakers {
    pub fn waiting(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    #[inline]
    pub fn has(&self, id: OpId, waker: &Waker) -> bool {
        let all = self.waiting.get(id.slot() as usize);
        all.is_some_and(|all| all.iter().any(|other| other.will_wake(waker)))
    }

    #[inline]
    pub fn add(&mut self, id: OpId, waker: Waker) {
        let slot = id.slot() as usize;
        if slot >= self.waiting.len() {
            self.waiting.resize_with(slot + 1, Vec::new);
        }
        self.waiting[slot].push(waker);
        self.count += 1;
    }

    /// Takes the waker of an operation that only one task waits for.
    #[inline]
    pub fn take(&mut self, id: OpId) -> Option<Waker> {
        self.waiting.get_mut(id.slot() as usize)?.pop().inspect(|_| self.count -= 1)
    }

    /// Removes a waker of the engine's own.
    pub fn forget(&mut self, id: OpId, waker: &Waker) {
        if let Some(all) = self.waiting.get_mut(id.slot() as usize) {
            self.count -= all.extract_if(.., |other| other.will_wake(waker)).count();
        }
    }

    #[inline]
    pub fn make_due(&mut self, slot: u32) {
        while let Some(waker) = self.take(OpId(slot.into())) {
            self.due.push(waker);
        }
    }

    /// Drops an [`Owner`], once the lock is released if there is one.
    pub fn release(&mut self, owner: Waker) {
        if self.is_under_lock {
            self.due.push(owner);
        }
    }

    pub fn make_all_due(&mut self) {
        self.due.extend(std::mem::take(&mut self.waiting).into_iter().flatten());
        self.count = 0;
    }

    pub fn trim(&mut self) {
        if self.count == 0 && is_oversized(0, self.waiting.len()) {
            self.waiting = Vec::new();
            self.due.shrink_to_fit();
        }
    }
}

impl Engine {
    /// Whether a wait for `id` would return at once. If not, this takes `waker` unless it has its
    /// like, and wakes it when the wait would.
    pub(super) fn wake_when_ready(&mut self, id: OpId, waker: &mut Option<Waker>) -> bool {
        let is_ready = self.protocol.wake_when_ready(id);
        if let Some(waker) = waker.take_if(|waker| !is_ready && !self.wakers.has(id, waker)) {
            self.wakers.add(id, waker);
        }
        is_ready
    }

    /// In the order in which their operations finished. One alone takes no allocation.
    #[inline]
    pub(super) fn take_due_wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.dispatch();
        let first = self.wakers.due.pop();
        first.into_iter().chain(self.wakers.due.drain(..).rev().collect::<Vec<_>>())
    }
}

impl Handle {
    /// As [`Engine::wake_when_ready`]. A poll stops once `id` has finished.
    pub fn wake_when_ready(&mut self, id: OpId, waker: &Waker) -> Result<bool> {
        let mut waker = Some(waker.clone());
        // Only calls that take the lock look for wakers.
        let shared = self.put_under_lock()?;
        shared.with(|engine| engine.protocol.watch(id) || engine.wake_when_ready(id, &mut waker))
    }
}

/// A waker's panic goes no further, where it would cost other tasks their wakes or their messages.
pub(super) fn wake(waker: Waker) {
    contain(|| waker.wake());
}
