//! How a wait spends idle time: it spins, then yields, then sleeps.

use std::time::{Duration, Instant};

use super::system;

/// Until when an idle wait spins, and until when it yields, if there is a CPU for every rank.
const ROOMY: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(5));
/// The same if there is not.
const CROWDED: (Duration, Duration) = (Duration::ZERO, Duration::from_micros(300));
/// A yield that takes longer than this has let another task run.
const LONE_YIELD: Duration = Duration::from_nanos(1500);
/// One that takes longer than this has given a whole time slice to a task that does not yield back.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// Not so if it is within this many of the usual turns, as when the other ranks copy long messages.
const USUAL_TURNS: u32 = 64;
/// How long waits then sleep where they would have yielded: at first, and at most. It doubles each
/// time, so that one passing task does not slow the ranks for long.
const YIELDLESS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));
/// It starts afresh once no slice has been lost for this long after its end.
const FORGIVEN: Duration = Duration::from_millis(5);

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
    /// How long the last such time was.
    yieldless: Duration,
    /// A moving average of the yields, in which those that lasted a whole slice count as nothing.
    usual_turn: Duration,
}

impl Competition {
    pub fn new(crowded: bool) -> Self {
        Self { crowded, ..Self::default() }
    }

    /// Yields, and returns what that has shown.
    pub fn give_way(self) -> Self {
        let before = system::now();
        system::yield_now();
        self.after_yield(before, system::now() - before)
    }

    fn after_yield(mut self, before: Instant, away: Duration) -> Self {
        let is_lost = away > LOST_SLICE.max(self.usual_turn * USUAL_TURNS);
        let turn = if away <= LOST_SLICE { away } else { Duration::ZERO };
        self.usual_turn = (self.usual_turn * 7 + turn) / 8;
        if !is_lost {
            return Self { contended: away > LONE_YIELD, ..self };
        }
        let is_repeat = self.yieldless_until.is_some_and(|until| before < until + FORGIVEN);
        let last = if is_repeat { self.yieldless } else { Duration::ZERO };
        let yieldless = (2 * last).clamp(YIELDLESS.0, YIELDLESS.1);
        let yieldless_until = Some(before + away + yieldless);
        Self { contended: true, yieldless_until, yieldless, ..self }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slices_that_are_lost_again_and_again_stop_the_yielding_for_long() {
        let (start, slice) = (system::now(), Duration::from_millis(3));
        let lose = |it: Competition, _| it.after_yield(start, slice);
        let yields_soon = |it: Competition| it.may_yield(start + slice + 10 * YIELDLESS.0);
        assert!(yields_soon(lose(Competition::new(true), 0)));
        let beside_a_hog = (0..8).fold(Competition::new(true), lose);
        assert!(!yields_soon(beside_a_hog) && beside_a_hog.may_yield(start + slice + YIELDLESS.1));
        let later = start + slice + YIELDLESS.1 + FORGIVEN;
        assert!(beside_a_hog.after_yield(later, slice).may_yield(later + slice + YIELDLESS.0));
    }

    #[test]
    fn a_slice_among_long_turns_is_not_lost_unless_slices_keep_going() {
        let (start, slice) = (system::now(), Duration::from_millis(3));
        let after = |it: Competition, count: u32, away: Duration| {
            (0..count).fold(it, |it, _| it.after_yield(start, away))
        };
        let [short, long] =
            [5, 300].map(|turn| after(Competition::new(true), 50, Duration::from_micros(turn)));
        assert!(!after(short, 1, slice).may_yield(start + slice));
        assert!(after(long, 4, slice).may_yield(start + slice));
        assert!(!after(long, 20, slice).may_yield(start + slice));
    }
}
