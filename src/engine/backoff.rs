//! How a wait spends idle time: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

use super::TICK;

/// Polls between looks at the clock while spinning.
const SPINS_PER_CLOCK: u32 = 256;
/// Until when an idle wait spins, and until when it yields, with a CPU to itself.
const ROOMY: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(5));
/// The same where its spinning would take time from the rank or thread that it waits for.
const CROWDED: (Duration, Duration) = (Duration::ZERO, Duration::from_micros(300));

/// What to do before the next poll.
pub(crate) enum Pause {
    Spin,
    Yield,
    /// For no longer than this.
    Sleep(Duration),
    /// Report a stall. A wait is told this once at most.
    Report,
    /// The deadline has passed.
    GiveUp,
}

pub(crate) struct Backoff {
    crowded: bool,
    spins_left: u32,
    idle_since: Option<Instant>,
    deadline: Option<Instant>,
    reported: bool,
}

impl Backoff {
    #[inline]
    pub fn new(crowded: bool, deadline: Option<Instant>) -> Self {
        let spins_left = if crowded || deadline.is_some() { 0 } else { SPINS_PER_CLOCK };
        Self { crowded, spins_left, idle_since: None, deadline, reported: false }
    }

    /// The pause after a poll that has, or has not, `moved` anything.
    #[inline]
    pub fn after(&mut self, moved: bool, stall_report: Duration) -> Pause {
        if moved {
            self.idle_since = None;
        }
        if self.spins_left > 0 {
            self.spins_left -= 1;
            return Pause::Spin;
        }
        self.by_the_clock(moved, stall_report)
    }

    /// Puts off the next sleep.
    pub fn stay_awake(&mut self) {
        self.idle_since = None;
    }

    #[cold]
    fn by_the_clock(&mut self, moved: bool, stall_report: Duration) -> Pause {
        let now = Instant::now();
        let left = self.deadline.map_or(TICK, |deadline| deadline - now);
        let idle = now - *self.idle_since.get_or_insert(now);
        let (spin_until, yield_until) = if self.crowded { CROWDED } else { ROOMY };
        if left.is_zero() {
            Pause::GiveUp
        } else if moved || idle < spin_until {
            self.spins_left = Self::new(self.crowded, self.deadline).spins_left;
            Pause::Spin
        } else if idle < yield_until {
            Pause::Yield
        } else if !self.reported && !stall_report.is_zero() && idle >= stall_report {
            self.reported = true;
            Pause::Report
        } else {
            Pause::Sleep(left.min(TICK))
        }
    }
}
