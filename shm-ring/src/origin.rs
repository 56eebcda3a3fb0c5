//! Tells a process from the children that it forks, and holds `fork` off for a moment.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Forks between the first process and this one. Relaxed: written only while a child has one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Held across each `fork`. Not a `Mutex`, whose guard cannot pass from one handler to the next.
static FORK_LOCK: AtomicBool = AtomicBool::new(false);

/// The descriptors that a forked child closes. Locked only under `FORK_LOCK`, so it never waits.
static UNINHERITED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

/// The process in which a value was made. A handle that keeps one can be inert in a forked child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// No process.
    pub(crate) const NOWHERE: Self = Self(u32::MAX);

    /// The calling process.
    pub fn here() -> Self {
        watch_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// False in a child forked since [`Origin::here`]. Costs one load.
    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// Runs `work` while no thread forks, so that no child inherits a descriptor that it opens briefly.
pub(crate) fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    lock();
    let result = work();
    unlock();
    result
}

/// A descriptor that is closed in every forked child.
#[derive(Debug)]
pub(crate) struct Uninherited {
    fd: RawFd,
    origin: Origin,
}

impl Uninherited {
    /// Adopts what `open` returns. No thread can fork meanwhile, so `open` must not block.
    pub(crate) fn new<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        without_fork(|| {
            let fd = open()?.into_raw_fd();
            uninherited().push(fd);
            Ok(Self { fd, origin: Origin::here() })
        })
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.origin.is_here(), "the descriptor was closed by a fork");
        // SAFETY: in the process that opened it, it is open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if self.origin.is_here() {
            without_fork(|| {
                // SAFETY: in the process that opened it, it is ours alone, and not used again.
                let fd = unsafe { OwnedFd::from_raw_fd(self.fd) };
                uninherited().retain(|&listed| listed != fd.as_raw_fd());
            });
        }
    }
}

fn uninherited() -> MutexGuard<'static, Vec<RawFd>> {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers only touch atomics, yield and close, all allowed in a forked child.
        let status = unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(enter_child)) };
        assert_eq!(status, 0, "no memory to register a fork handler");
    });
}

extern "C" fn lock() {
    // Acquire: pairs with the store in `unlock`.
    while FORK_LOCK.swap(true, Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    // Release: pairs with the swap in `lock`.
    FORK_LOCK.store(false, Release);
}

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Relaxed);
    for fd in uninherited().drain(..) {
        // SAFETY: its `Uninherited` is from another generation now, and will not touch it.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
    }
    unlock();
}
