//! Tells a process from the children that it forks, and holds `fork` off for a moment.

use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

/// Forks between the first process and this one. Relaxed: written only while a child has one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Held across each `fork`. Not a `Mutex`, whose guard cannot pass from one handler to the next.
static FORK_LOCK: AtomicBool = AtomicBool::new(false);

/// The process in which a value was made. A handle that keeps one can be inert in a forked child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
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

fn watch_forks() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers only touch atomics and yield, which is allowed in a forked child.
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
    unlock();
}
