//! An asymmetric `SeqCst` fence: free for whoever sends, a system call for whoever goes to sleep.
//!
//! The light half only binds the compiler. The heavy half makes every running thread of every
//! registered process execute a full fence.
#![forbid(unsafe_code)]

use std::sync::atomic::{Ordering::SeqCst, compiler_fence, fence};

use rustix::thread::{MembarrierCommand, membarrier};

/// Puts this process within reach of [`heavy`]. Call it before the first commit or release.
///
/// False if the system refuses. This process and its peers may then miss a bell, and must sleep
/// only for short, fixed times.
pub fn register() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// The sleeper's half: between asking for the bell and looking one last time.
pub fn heavy() {
    fence(SeqCst);
    // Where this is refused, so was `register`, and the caller's sleeps are timed.
    let _ = membarrier(MembarrierCommand::GlobalExpedited);
}

#[inline]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}
