//! How a wait spends idle time: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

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
pub(super) struct Competition {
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
pub(super) enum Pause {
    Spin,
    Yield,
    Sleep,
    /// Report a stall. A wait is told this once at most.
    Report,
}

#[derive(Default)]
pub(super) struct Backoff {
    idle_since: Option<Instant>,
    reported: bool,
}

impl Backoff {
    /// For how long nothing has moved.
    pub fn idle(&self, now: Instant) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// The pause after some polls that have, or have not, `moved` anything.
    pub fn after(
        &mut self,
        moved: bool,
        now: Instant,
        competition: Competition,
        stall_report: Duration,
    ) -> Pause {
        if moved {
            self.idle_since = None;
            return Pause::Spin;
        }
        let idle = now - *self.idle_since.get_or_insert(now);
        let (spin_until, yield_until) = if competition.crowded { CROWDED } else { ROOMY };
        if idle < spin_until && !competition.contended {
            Pause::Spin
        } else if idle < yield_until && competition.may_yield(now) {
            Pause::Yield
        } else if !self.reported && !stall_report.is_zero() && idle >= stall_report {
            self.reported = true;
            Pause::Report
        } else {
            Pause::Sleep
        }
    }
}
