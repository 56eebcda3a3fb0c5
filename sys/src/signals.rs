//! Undoes what libfabric's dependencies do to the program's signal handlers.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr, slice};

/// Runs `load`, then puts back each handler that it replaced. A handler in code that was loaded
/// before is another thread's doing, and stays.
///
/// The psm libraries take over six signals when they are loaded, which happens with libfabric
/// itself or, for providers built as plug-ins, in the first `fi_getinfo`. Calls must not nest.
pub fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    // A second thread would otherwise save a handler that the first is about to remove.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

    let saved: Vec<_> = (1..=libc::SIGSYS).map(|signal| (signal, action(signal))).collect();
    let program = loaded_code();
    let outcome = load();
    for (signal, before) in saved {
        let handler = action(signal).sa_sigaction;
        if handler != before.sa_sigaction && !program.iter().any(|code| code.contains(&handler)) {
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

/// The addresses of every segment of the program and of the libraries that it has now, apart
/// from libfabric.
fn loaded_code() -> Vec<Range<usize>> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the linker passes a valid description, and the vector that it was given.
        let (object, all) = unsafe { (&*object, &mut *all.cast::<Vec<Range<usize>>>()) };
        // SAFETY: every object has a name, which is empty for the program.
        if unsafe { CStr::from_ptr(object.dlpi_name) }.to_string_lossy().contains("libfabric.so") {
            return 0;
        }
        // SAFETY: the description counts its program headers.
        let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        all.extend(headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = (object.dlpi_addr + header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        }));
        0
    }
    let mut all: Vec<Range<usize>> = Vec::new();
    // SAFETY: `add` takes a vector of this type, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_that_the_program_installs_meanwhile_stays() {
        extern "C" fn ours(_: c_int) {}
        let ours = ours as *const () as libc::sighandler_t;
        // SAFETY: the handler does nothing.
        keeping_signal_handlers(|| unsafe { libc::signal(libc::SIGUSR2, ours) });
        assert_eq!(action(libc::SIGUSR2).sa_sigaction, ours);
    }
}
