//! Undoes what libfabric's dependencies do to the program's signal handlers.

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

/// Runs `load`, then puts back each handler that it replaced.
///
/// The psm libraries take over six signals when they are loaded, which happens with libfabric
/// itself or, for providers built as plug-ins, in the first `fi_getinfo`. Calls must not nest.
pub fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    // A second thread would otherwise save a handler that the first is about to remove.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    let saved: Vec<_> = (1..=libc::SIGSYS).map(|signal| (signal, action(signal))).collect();
    let outcome = load();
    for (signal, before) in saved {
        if action(signal).sa_sigaction != before.sa_sigaction {
            // SAFETY: this action was the program's own a moment ago.
            unsafe { libc::sigaction(signal, &before, ptr::null_mut()) };
        }
    }
    outcome
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is the default action.
    let mut action = unsafe { mem::zeroed() };
    // SAFETY: this only reads the action, into a structure of the right type.
    unsafe { libc::sigaction(signal, ptr::null(), &mut action) };
    action
}
