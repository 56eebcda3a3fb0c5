//! How a wait spends idle time: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

use super::TICK;

/// Polls between looks at the clock while spinning.
const SPINS_PER_CLOCK: u32 = 256;
/// Until when an idle wait spins, and until when it yields, if there is a CPU for every rank.
const ROOMY: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(5));
/// The same if there is not.
const CROWDED: (Duration, Duration) = (Duration::ZERO, Duration::from_micros(300));
/// A yield that takes longer than this has let another task run.
const LONE_YIELD: Duration = Duration::from_nanos(1500);
/// One that takes longer than this has given a whole time slice to a task that does not yield back.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// How long waits then sleep where they would have yielded.
const YIELDLESS: Duration = Duration::from_millis(50);

/// Who else wants this rank's CPU.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Competition {
    /// The machine has more ranks than CPUs for them, though most may be asleep.
    pub crowded: bool,
    /// Another task was waiting at the last yield. It may be the very one that we wait for, so
    /// there is no spinning until a yield finds the CPU free again.
    pub contended: bool,
    /// Beside a task that computes, each yield costs milliseconds, but a sleeper that is woken gets
    /// the CPU back at once. So until this time there are no yields.
    yieldless_until: Option<Instant>,
}

impl Competition {
    pub fn new(crowded: bool) -> Self {
        Self { crowded, ..Self::default() }
    }

    /// Yields, and returns what that has shown.
    pub fn give_way(self) -> Self {
        let before = Instant::now();
        std::thread::yield_now();
        match before.elapsed() {
            away if away > LOST_SLICE => {
                Self { contended: true, yieldless_until: Some(before + away + YIELDLESS), ..self }
            }
            away => Self { contended: away > LONE_YIELD, ..self },
        }
    }

    fn may_yield(&self, now: Instant) -> bool {
        self.yieldless_until.is_none_or(|until| now >= until)
    }
}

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
    competition: Competition,
    spins_left: u32,
    idle_since: Option<Instant>,
    deadline: Option<Instant>,
    reported: bool,
}

impl Backoff {
    #[inline]
    pub fn new(competition: Competition, deadline: Option<Instant>) -> Self {
        let spins = !competition.contended && deadline.is_none();
        let spins_left = if spins { SPINS_PER_CLOCK } else { 0 };
        Self { competition, spins_left, idle_since: None, deadline, reported: false }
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
        let (spin_until, yield_until) = if self.competition.crowded { CROWDED } else { ROOMY };
        if left.is_zero() {
            Pause::GiveUp
        } else if moved || idle < spin_until && !self.competition.contended {
            self.spins_left = Self::new(self.competition, self.deadline).spins_left;
            Pause::Spin
        } else if idle < yield_until && self.competition.may_yield(now) {
            Pause::Yield
        } else if !self.reported && !stall_report.is_zero() && idle >= stall_report {
            self.reported = true;
            Pause::Report
        } else {
            Pause::Sleep(left.min(TICK))
        }
    }
}
