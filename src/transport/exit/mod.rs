//! Lets a rank that panics, or exits without closing, deliver the sends that it has completed.
//!
//! A provider may still have their packets, and a kernel may have to send a segment again. So the rank
//! *lingers* until its peers have them. At an exit a handler does that. It may run on any thread, and so
//! shares the transport under a [biased] lock.

mod biased;
mod turns;

use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use self::biased::Invitation;
pub(super) use self::biased::Owner;
use super::network::{Carrier, Network};

const PAUSE: Duration = Duration::from_millis(1);

/// How long the handler tries for a lock. Its own thread may have it, if `exit` was called in a poll.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Each transport, with the process that opened it. A forked child leaves its parent's alone.
static OPEN: Mutex<Vec<(u32, Invitation<Carrier>)>> = Mutex::new(Vec::new());

/// Shares `carrier` with the exit handler.
pub(super) fn share(carrier: Carrier) -> Owner<Carrier> {
    // Handlers run in reverse order, so the first provider's own must come before one of ours.
    static REGISTERED: [Once; 2] = [const { Once::new() }; 2];
    let registered = &REGISTERED[usize::from(matches!(carrier, Carrier::Ofi(_)))];
    // SAFETY: the handler uses nothing that an earlier one could have destroyed.
    registered.call_once(|| _ = unsafe { libc::atexit(before_exit) });
    let (owner, invitation) = biased::share(carrier);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|(_, invitation)| invitation.has_owner());
    open.push((std::process::id(), invitation));
    owner
}

extern "C" fn before_exit() {
    let Some(mut open) = patiently(|| OPEN.try_lock().ok()) else { return };
    let own = open.iter_mut().filter(|(process, _)| *process == std::process::id());
    let own: Vec<_> = own.filter_map(|(_, invitation)| invitation.accept()).collect();
    let mut ranks: Vec<_> = own.iter().filter_map(|it| patiently(|| it.try_lock())).collect();
    linger(|visit| ranks.iter_mut().for_each(|rank| visit(rank)));
}

fn patiently<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            None if began.elapsed() < LOCK_PATIENCE => std::thread::yield_now(),
            outcome => return outcome,
        }
    }
}

/// The lock is free between rounds, so that the handler takes over if another thread exits meanwhile.
impl Drop for Network {
    fn drop(&mut self) {
        linger(|visit| visit(&mut self.carrier.lock()));
    }
}

/// Ranks of one process may be waiting for each other, so every round is a visit to `each_rank`.
fn linger(mut each_rank: impl FnMut(&mut dyn FnMut(&mut Carrier))) {
    let began = Instant::now();
    loop {
        let mut stays = false;
        each_rank(&mut |rank| stays |= rank.lingers(began.elapsed()));
        if !stays {
            return;
        }
        std::thread::sleep(PAUSE);
        each_rank(&mut |rank| {
            if let Carrier::Ofi(ofi) = rank {
                ofi.poll_while_lingering();
            }
        });
    }
}
