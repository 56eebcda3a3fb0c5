//! Blocking: spin, then yield, then sleep on a futex.

use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};

use crate::protocol::signal::{self, Signal};
use crate::raw::fence;
use crate::raw::region::Region;

const SPIN_FOR: Duration = Duration::from_micros(5);
const YIELD_UNTIL: Duration = Duration::from_micros(100);
/// While spinning, the attempts between two readings of the clock.
const ATTEMPTS_PER_READING: u32 = 16;

/// The moment at which a wait gives up, if there is one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub(super) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub(super) fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }
}

/// A signal, with the system calls that sleep on it and wake its sleepers.
#[derive(Debug)]
pub(super) struct Bell(pub(super) Signal<Region<{ signal::HEAD }>>);

impl Bell {
    pub(super) fn wake_all(&self) {
        // Cannot fail on a mapped, aligned word.
        let _ = futex::wake(self.futex(), Flags::empty(), i32::MAX as u32);
    }

    fn sleep(&self, armed: u64, limit: Duration) {
        // However it ends, the caller looks again.
        let _ =
            futex::wait(self.futex(), Flags::empty(), armed as u32, limit.try_into().ok().as_ref());
    }

    /// The low half of the signal's word.
    fn futex(&self) -> &AtomicU32 {
        const { assert!(cfg!(target_endian = "little")) };
        // SAFETY: aligned, and lives as long as `self`. Only the kernel reads it at this width.
        unsafe { AtomicU32::from_ptr(self.0.word().as_ptr().cast()) }
    }
}

/// What to do after a failed attempt.
pub(super) enum Step {
    Retry,
    /// Ask to be woken, and issue the heavy fence. The next attempt is the last look before a sleep.
    Arm,
    /// Sleep for no longer than this.
    Sleep(Duration),
    GiveUp,
}

/// The progress of one blocking call.
pub(super) struct Wait {
    timeout: Duration,
    /// Set by the first failure, so that a call that succeeds at once never reads the clock.
    start: Option<Instant>,
    spins_left: u32,
    is_armed: bool,
    /// The bell's word when `pause` last armed it.
    armed_at: u64,
}

impl Wait {
    #[inline]
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::MAX);
        Self { timeout, start: None, spins_left: 0, is_armed: false, armed_at: 0 }
    }

    /// Follows a failed attempt. It does the spinning and the yielding itself.
    pub(super) fn step(&mut self) -> Step {
        if self.spins_left > 0 {
            self.spins_left -= 1;
            return Step::Retry;
        }
        let now = Instant::now();
        let waited = now - *self.start.get_or_insert(now);
        if waited >= self.timeout {
            return Step::GiveUp;
        }
        if waited >= YIELD_UNTIL {
            self.is_armed = !self.is_armed;
            return if self.is_armed { Step::Arm } else { Step::Sleep(self.timeout - waited) };
        }
        if waited < SPIN_FOR {
            self.spins_left = ATTEMPTS_PER_READING;
        } else {
            std::thread::yield_now();
        }
        Step::Retry
    }

    /// Passes the time after a failed attempt. A sleep lasts no longer than `nap`. False once the
    /// time is up.
    pub(super) fn pause(&mut self, bell: &Bell, nap: Duration) -> bool {
        match self.step() {
            Step::Retry => {}
            Step::Arm => {
                self.armed_at = bell.0.arm();
                fence::heavy();
            }
            Step::Sleep(limit) => bell.sleep(self.armed_at, nap.min(limit)),
            Step::GiveUp => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::sync::{Arc, mpsc};
    use std::thread;

    use super::*;
    use crate::Segment;

    /// Through a ring, the patrol's short naps would hide a bell that did not work.
    #[test]
    fn a_bell_ends_the_sleep_of_every_waiter() {
        fence::register();
        let segment = Segment::create("test", 4096).unwrap();
        let bell = || Bell(Signal(Region::new(&segment.map(0, 4096).unwrap(), 0, 8)));
        let (news, (woke, awake)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        for _ in 0..2 {
            let (bell, news, woke) = (bell(), news.clone(), woke.clone());
            thread::spawn(move || {
                let mut wait = Wait::new(None);
                while !news.load(Relaxed) {
                    wait.pause(&bell, Duration::from_secs(3600));
                }
                woke.send(())
            });
        }
        thread::sleep(Duration::from_millis(50));
        news.store(true, Relaxed);
        if bell().0.notify() {
            bell().wake_all();
        }
        (0..2).for_each(|_| awake.recv_timeout(Duration::from_secs(30)).unwrap());
    }
}
