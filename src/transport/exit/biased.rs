//! A value that one owner uses all the time, and that the exit handler may visit from any thread.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{compiler_fence, fence};
use std::sync::{Arc, Weak};

use rustix::thread::{MembarrierCommand, membarrier};

use super::turns::{Side, Turns};

struct Shared<T> {
    turns: Turns,
    /// Whether the system lets a visitor make the owner's fence for it.
    is_asymmetric: bool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a `Turn`, of which there is one at a time.
unsafe impl<T: Send> Sync for Shared<T> {}

/// It is not `Sync`, so only one thread at a time is the owner.
pub(crate) struct Owner<T>(Arc<Shared<T>>, PhantomData<Cell<()>>);

/// What becomes a [`Visitor`] while the owner lasts.
pub(super) struct Invitation<T>(Weak<Shared<T>>);

/// It borrows the invitation, so there is only one.
pub(super) struct Visitor<'a, T>(Arc<Shared<T>>, PhantomData<&'a mut Cell<()>>);

pub(crate) struct Turn<'a, T>(&'a Shared<T>, Side, PhantomData<&'a mut T>);

pub(super) fn share<T>(value: T) -> (Owner<T>, Invitation<T>) {
    let is_asymmetric = shm_ring::raw::fence::register();
    let shared = Arc::new(Shared { turns: Turns::default(), is_asymmetric, value: value.into() });
    let invitation = Invitation(Arc::downgrade(&shared));
    (Owner(shared, PhantomData), invitation)
}

impl<T> Owner<T> {
    #[inline(always)]
    pub fn lock(&self) -> Turn<'_, T> {
        let light = || {
            if self.0.is_asymmetric {
                compiler_fence(SeqCst)
            } else {
                fence(SeqCst)
            };
            true
        };
        while !self.0.turns.try_enter(Side::Owner, light) {
            std::thread::yield_now();
        }
        Turn(&self.0, Side::Owner, PhantomData)
    }
}

impl<T> Invitation<T> {
    pub fn has_owner(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn accept(&mut self) -> Option<Visitor<'_, T>> {
        Some(Visitor(self.0.upgrade()?, PhantomData))
    }
}

impl<T> Visitor<'_, T> {
    pub fn try_lock(&self) -> Option<Turn<'_, T>> {
        let heavy = || {
            fence(SeqCst);
            !self.0.is_asymmetric || membarrier(MembarrierCommand::GlobalExpedited).is_ok()
        };
        let is_inside = self.0.turns.try_enter(Side::Visitor, heavy);
        is_inside.then(|| Turn(&*self.0, Side::Visitor, PhantomData))
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other turn begins until this one is dropped.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.turns.leave(self.1);
    }
}
