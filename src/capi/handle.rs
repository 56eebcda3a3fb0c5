//! Handles of endpoints: numbers that are never reused, so a stale one is known without a lock.
//!
//! A handle names a slot of a fixed table, and is good while that slot holds the same number.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::result::nw_result::{self, NW_ERR_HANDLE};
use super::result::{explain, guard};
use crate::engine::Handle;
use crate::{Error, Result};

/// The most handles that a process may have open at once.
pub const NW_MAX_HANDLES: usize = 4096;

/// A handle to one rank's connection to its job. Zero is the null handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_endpoint {
    id: u64,
}

struct Slot {
    id: AtomicU64,
    handle: AtomicPtr<Handle>,
}

static SLOTS: [Slot; NW_MAX_HANDLES] = [const { Slot::vacant() }; NW_MAX_HANDLES];

impl Slot {
    const fn vacant() -> Self {
        Self { id: AtomicU64::new(0), handle: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline(always)]
    fn of(id: u64) -> &'static Self {
        &SLOTS[id as usize % NW_MAX_HANDLES]
    }
}

impl nw_endpoint {
    pub(super) const NULL: Self = Self { id: 0 };

    pub(super) fn new(handle: Handle) -> Result<Self> {
        let handle = Box::into_raw(Box::new(handle));
        let first = Handle::fresh_number() * NW_MAX_HANDLES as u64;
        for id in first..first + NW_MAX_HANDLES as u64 {
            let slot = Slot::of(id);
            // Acquire: pairs with the swap in `take`, before which the slot's number was cleared.
            if slot.handle.compare_exchange(ptr::null_mut(), handle, Acquire, Relaxed).is_ok() {
                // Release: pairs with the load in `slot`.
                slot.id.store(id, Release);
                return Ok(Self { id });
            }
        }
        // SAFETY: the box was made above, and no slot has it.
        drop(unsafe { Box::from_raw(handle) });
        Err(Error::system(format_args!("a process may have {NW_MAX_HANDLES} handles open")))
    }

    /// Runs the body of a call.
    #[inline(always)]
    pub(super) fn enter(self, body: impl FnOnce(&mut Handle) -> Result<nw_result>) -> nw_result {
        let Some(slot) = self.slot() else { return self.refuse() };
        guard(|| {
            let on_panic = Discard(self);
            let (handle, mut view) =
                (slot.handle.load(Relaxed), MaybeUninit::<ManuallyDrop<Handle>>::uninit());
            // SAFETY: the slot has this handle's box. Handles come only from C, which uses each on
            // one thread at a time unless it is concurrent. A call that calls back lends it first.
            let outcome = body(unsafe {
                if (*handle).is_concurrent() { view.write((*handle).view()) } else { &mut *handle }
            });
            std::mem::forget(on_panic);
            outcome
        })
    }

    /// Runs `hook` from inside a call that has `handle`, so that it may make calls of its own.
    pub(super) fn lend<R>(self, handle: &mut Handle, hook: impl FnOnce() -> R) -> R {
        let slot = self.slot().filter(|_| !handle.is_concurrent());
        // Relaxed: one thread has the handle. The address is the same, but borrowed from this call.
        let outer = slot.map(|slot| (slot, slot.handle.swap(handle, Relaxed)));
        let outcome = hook();
        if let Some((slot, outer)) = outer {
            slot.handle.store(outer, Relaxed);
        }
        outcome
    }

    /// Makes the handle stale, and gives what it stood for.
    pub(super) fn take(self) -> Option<Box<Handle>> {
        let slot = self.slot()?;
        // Relaxed: this only picks one of several threads that close the same handle.
        slot.id.compare_exchange(self.id, 0, Relaxed, Relaxed).ok()?;
        // Release: pairs with the exchange in `new`.
        let handle = slot.handle.swap(ptr::null_mut(), Release);
        // SAFETY: `new` made the box, and with the number cleared nobody else reaches it.
        Some(unsafe { Box::from_raw(handle) })
    }

    #[cold]
    pub(super) fn refuse(self) -> nw_result {
        let how = if self.id == 0 { "is null" } else { "has been closed, or was never open" };
        explain(NW_ERR_HANDLE, format_args!("the endpoint's handle {how}"))
    }

    #[inline(always)]
    fn slot(self) -> Option<&'static Slot> {
        // Acquire: pairs with the store in `new`.
        Some(Slot::of(self.id)).filter(|slot| self.id != 0 && slot.id.load(Acquire) == self.id)
    }
}

/// A panic leaves the engine in doubt. Dropped while it unwinds, the endpoint waits for nothing,
/// and its peers see a failure.
struct Discard(nw_endpoint);

impl Drop for Discard {
    fn drop(&mut self) {
        let Some(slot) = self.0.slot() else { return };
        // SAFETY: the slot has this handle's box, and the call that was using it has unwound.
        let handle = unsafe { &*slot.handle.load(Relaxed) };
        if handle.is_concurrent() || handle.hooks.is_some() {
            // Other calls may be using it, so it is only made stale. Relaxed: nothing is freed.
            slot.id.store(0, Relaxed);
        } else {
            drop(self.0.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::super::result::nw_error_message;
    use super::*;
    use crate::{Endpoint, Settings, Source, Tag, bootstrap};

    #[test]
    fn a_panic_is_an_error_that_closes_the_handle_and_fails_the_rank() {
        let join = |it| Endpoint::with_bootstrap(Settings::default(), Box::new(it)).unwrap();
        let mut bootstraps = bootstrap::threads(2).into_iter();
        let (mine, theirs) = (bootstraps.next().unwrap(), bootstraps.next().unwrap());
        let peer = std::thread::spawn(move || join(theirs).recv(Source::Any, Tag(0), &mut 0u8));
        let handle = Handle::with_bootstrap(Settings::default(), Box::new(mine)).unwrap();
        let handle = nw_endpoint::new(handle).unwrap();

        assert_eq!(handle.enter(|_| panic!("on purpose")), nw_result::NW_ERR_INTERNAL);
        // SAFETY: the message is a C string until this thread's next error.
        assert_eq!(unsafe { CStr::from_ptr(nw_error_message()) }, c"a bug in nearwire: on purpose");
        assert_eq!(handle.enter(|_| Ok(nw_result::NW_OK)), NW_ERR_HANDLE);
        assert!(matches!(peer.join().unwrap(), Err(Error::PeerFailed(_))));
    }
}
