//! Lets a rank that panics, or exits without closing, deliver the sends that it has completed.
//!
//! The provider may still have their packets, so it is polled until the peers have them all. At an exit
//! a handler does that. It may run on any thread, and so shares the transport under a [biased] lock.

use std::ops::DerefMut;
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use super::Ofi;
use super::biased::{self, Invitation, Owner};
use super::deferred::Deferred;
use crate::log::print;
use crate::transport::{Awaited, Transport};

/// How often a rank that lingers polls, and how often it looks for its peers' deaths.
const PAUSE: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_millis(100);

/// How long the handler tries for a lock. Its own thread may have it, if `exit` was called in a poll.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) type SharedWithExit = Owner<Ofi>;

/// Each transport, with the process that opened it. A forked child leaves its parent's alone.
static OPEN: Mutex<Vec<(u32, Invitation<Ofi>)>> = Mutex::new(Vec::new());

pub(crate) fn share_with_exit(ofi: Ofi) -> SharedWithExit {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler is registered after the provider's own, and so runs before those do.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(before_exit) });
    let (shared, invitation) = biased::share(ofi);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|(_, ofi)| ofi.has_owner());
    open.push((std::process::id(), invitation));
    shared
}

extern "C" fn before_exit() {
    let Some(mut open) = patiently(|| OPEN.try_lock().ok()) else { return };
    let own = open.iter_mut().filter(|(process, _)| *process == std::process::id());
    let own: Vec<_> = own.filter_map(|(_, ofi)| ofi.accept()).collect();
    // Ranks of one process may be waiting for each other, so they linger together.
    let mut lingering: Vec<_> = own.iter().filter_map(|ofi| patiently(|| ofi.try_lock())).collect();
    linger(&mut lingering);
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

impl Ofi {
    /// Whether a peer may lack a packet. Once it has `waited` for long, it says so.
    fn has_to_stay(&mut self, waited: Duration) -> bool {
        let Some(&peer) = self.flush_all().first() else { return false };
        if let Some(after) = self.stall_report.take_if(|after| waited > *after) {
            print(&format!(
                "nearwire: rank {} has waited {after:?} to end, for rank {peer} to poll and take \
                 its last messages\n",
                self.rank
            ));
        }
        true
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        linger(&mut [self]);
    }
}

/// Stays until the peers of these `ranks` have every packet. No user's buffer is touched, and what
/// arrives meanwhile is kept, since a later exit handler may still use the endpoint.
fn linger(ranks: &mut [impl DerefMut<Target = Ofi>]) {
    let mut kept: Vec<_> = ranks.iter().map(|_| Deferred::default()).collect();
    ranks.iter_mut().for_each(|ofi| ofi.is_lingering = true);
    let (began, mut ticked) = (Instant::now(), Instant::now());
    // Each rank is asked in each round, since that is also what asks its peers.
    while ranks.iter_mut().fold(false, |any, ofi| any | ofi.has_to_stay(began.elapsed())) {
        let (now, mut moved) = (Instant::now(), false);
        let is_tick = now > ticked + TICK;
        for (ofi, kept) in ranks.iter_mut().zip(&mut kept) {
            ofi.polls_to_streams = 0;
            moved |= ofi.poll(kept);
            if is_tick {
                ticked = now;
                ofi.tick(now, &Awaited::default(), kept);
            }
        }
        if !moved {
            std::thread::sleep(PAUSE);
        }
    }
    for (ofi, mut kept) in ranks.iter_mut().zip(kept) {
        kept.0.append(&mut ofi.deferred.0);
        let postponed = std::mem::take(&mut ofi.postponed);
        ofi.tcp.notes.extend(postponed);
        (ofi.deferred, ofi.is_lingering) = (kept, false);
    }
}
