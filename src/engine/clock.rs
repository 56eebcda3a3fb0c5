//! The engine's slow work, and how polls find time for it without reading a precise clock.
//!
//! Polls count down to a look at the coarse clock, which needs no system call. Only when that has
//! moved is the precise clock read.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::{Duration, Instant};

use rustix::time::Timespec;

use super::{Engine, system};
use crate::Rank;
use crate::protocol::PATIENT_TICKS;
use crate::transport::{Awaited, TICK, Transport};

/// A sender that has streamed nothing for this long is away, and its payloads are read directly.
pub(super) const ABSENCE: Duration = Duration::from_micros(300);
/// While polls come quickly, a wait looks at the clock after this many.
const POLLS_PER_LOOK: i32 = 64;
/// A call that does not wait counts as this many, since the next may be a long time coming.
const POLLS_PER_CALL: i32 = 8;
/// A program with less time than this between its fruitless looks does nothing but poll.
const SPINNING_LOOK: Duration = Duration::from_micros(80);
pub(super) const PATIENCE: Duration = TICK.saturating_mul(PATIENT_TICKS as u32);

pub(super) struct Clock {
    countdown: i32,
    looks: u32,
    /// Whether a call that does not wait has moved anything since the last look.
    moved: bool,
    /// Set when such calls keep finding nothing on a crowded machine.
    pub should_yield: bool,
    /// How many looks since the last tick have followed such calls.
    fruitless_looks: u32,
    /// How long those calls have left the CPU to others.
    pub yielded: Duration,
    /// Whether the only thread has slept in a wait since the last tick, which reports its own stall.
    pub slept: bool,
    coarse_time: Timespec,
    next_tick: Instant,
    next_read: Instant,
    pub ticks: u64,
    /// The last tick by which an operation had finished, and how many had in all.
    last_activity: (u64, u64),
    /// Whether the program has asked since the last tick about any rank, and then about each.
    probed: Vec<bool>,
    /// The sources that it keeps asking about.
    streaks: BTreeMap<Option<Rank>, Streak>,
}

/// The ticks at which a program has probed a source, or given up on it, with no long pause.
struct Streak {
    first: u64,
    last: u64,
    longest_pause: u64,
}

impl Clock {
    pub fn new(size: u32) -> Self {
        Self {
            countdown: 0,
            looks: 0,
            moved: false,
            should_yield: false,
            fruitless_looks: 0,
            yielded: Duration::ZERO,
            slept: false,
            coarse_time: system::coarse_now(),
            next_tick: system::now(),
            next_read: system::now(),
            ticks: 0,
            last_activity: (0, 0),
            probed: vec![false; size as usize + 1],
            streaks: BTreeMap::new(),
        }
    }

    /// Counts a poll of a wait, and returns whether it is time to look at the clock.
    #[inline(always)]
    pub fn count_poll(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown <= 0
    }

    fn restart(&mut self, countdown: i32) {
        (self.looks, self.countdown) = (self.looks.wrapping_add(1), countdown);
    }

    /// Changes with every poll.
    pub fn polls(&self) -> (u32, i32) {
        (self.looks, self.countdown)
    }

    /// Has `source` watched for a while, as it would be for a pending receive.
    #[inline(always)]
    pub fn note_probe(&mut self, source: Option<Rank>) {
        self.probed[source.map_or(0, |rank| rank.index() + 1)] = true;
    }

    /// Whether nothing has finished for so long that the rank counts as stalled, whatever it does.
    pub fn is_long_idle(&self) -> bool {
        self.ticks - self.last_activity.0 >= PATIENT_TICKS
    }

    /// Starts a tick, and returns whether the program has been polling in vain.
    fn count_tick(&mut self, activity: u64) -> bool {
        self.ticks += 1;
        let is_idle = activity == self.last_activity.1;
        if !is_idle {
            self.last_activity = (self.ticks, activity);
        }
        let polling = SPINNING_LOOK * take(&mut self.fruitless_looks) + take(&mut self.yielded);
        !take(&mut self.slept) && (is_idle && polling >= TICK * 4 / 5 || self.is_long_idle())
    }

    /// Notes this tick's probes, and gives the sources that the program has long been asking about.
    fn long_probed(&mut self, probed: &[Option<Rank>]) -> Vec<Option<Rank>> {
        let now = self.ticks;
        // A wait that outlasts such a pause is a blocked call for long enough to prove a cycle.
        self.streaks.retain(|_, it| now - it.last <= 2 * PATIENT_TICKS);
        for &source in probed {
            let new = Streak { first: now, last: now, longest_pause: 0 };
            let it = self.streaks.entry(source).or_insert(new);
            (it.last, it.longest_pause) = (now, it.longest_pause.max(now - it.last));
        }
        let is_long =
            |it: &Streak| it.last - it.first >= PATIENT_TICKS && now - it.last <= it.longest_pause;
        self.streaks.iter().filter(|(_, it)| is_long(it)).map(|(&source, _)| source).collect()
    }

    fn take_probed(&mut self) -> Vec<Option<Rank>> {
        let sources = [None].into_iter().chain((0..).map(|rank| Some(Rank(rank))));
        sources
            .zip(&mut self.probed)
            .filter_map(|(source, it)| take(it).then_some(source))
            .collect()
    }
}

impl Engine {
    /// Whether a call that does not wait would find nothing to do. If so, this counts as its poll.
    #[inline(always)]
    pub(super) fn is_quiet(&mut self) -> bool {
        !self.protocol.has_work() && self.wire.is_idle() && {
            self.clock.countdown -= POLLS_PER_CALL;
            self.clock.countdown > 0 || self.is_quiet_after_look()
        }
    }

    #[inline(never)]
    fn is_quiet_after_look(&mut self) -> bool {
        let is_quiet = !self.competition.crowded && self.may_put_off_slow_work();
        self.clock.fruitless_looks += u32::from(is_quiet);
        is_quiet
    }

    /// Counts a call that has polled without waiting. Returns whether anything has moved in it.
    #[inline(always)]
    pub(super) fn count_progress(&mut self, moved: bool) -> bool {
        if moved {
            self.clock.moved = true;
        }
        self.clock.countdown -= POLLS_PER_CALL;
        if self.clock.countdown > 0 { moved } else { self.look_between_calls() | moved }
    }

    #[inline(never)]
    fn look_between_calls(&mut self) -> bool {
        if !take(&mut self.clock.moved) {
            self.clock.should_yield = self.competition.crowded;
            self.clock.fruitless_looks += 1;
        }
        self.look_at_clock()
    }

    /// Looks at the coarse clock, and returns whether it still stands where it did.
    #[inline(always)]
    pub(super) fn may_put_off_slow_work(&mut self) -> bool {
        let stands = system::coarse_now() == self.clock.coarse_time;
        self.clock.restart(if stands { POLLS_PER_LOOK } else { 0 });
        stands
    }

    /// Returns whether anything moved.
    #[inline]
    pub(super) fn look_at_clock(&mut self) -> bool {
        let (clock, coarse_time) = (&mut self.clock, system::coarse_now());
        if std::mem::replace(&mut clock.coarse_time, coarse_time) == coarse_time {
            clock.restart(POLLS_PER_LOOK);
            return false;
        }
        // Polls may be far apart, so the next one looks too.
        clock.restart(0);
        self.wire.poll_network_next();
        self.do_what_is_due(system::now()) | self.poll()
    }

    /// How long the rank may sleep before slow work is due.
    pub(super) fn longest_sleep(&self) -> Duration {
        if self.protocol.may_read() { ABSENCE } else { TICK }
    }

    #[inline(never)]
    pub(super) fn do_what_is_due(&mut self, now: Instant) -> bool {
        let mut moved = false;
        if self.protocol.may_read() && now >= self.clock.next_read {
            moved = self.protocol.read_from_absent_senders(&self.wire);
            self.clock.next_read = if moved { now } else { now + ABSENCE };
        }
        // A sleep lasts a whole tick, and the next must be due when it ends.
        if now + TICK / 10 >= self.clock.next_tick {
            self.clock.next_tick = now + TICK;
            moved |= self.tick(now);
        }
        self.flush() | moved
    }

    /// Tells the protocol if the rank is stalled: in all that it does, or in calls that have lasted.
    fn look_for_deadlock(&mut self, probed: &[Option<Rank>]) {
        let is_idle = self.clock.count_tick(self.protocol.activity());
        let (ticks, long_probed) = (self.clock.ticks, self.clock.long_probed(probed));
        if self.protocol.suspects_deadlock() {
            self.watch_awaited_schedules();
        }
        let blocked =
            self.protocol.long_blocked(!self.callbacks.is_empty(), !long_probed.is_empty());
        // A handler that is still at work on one message may be about to free the budget.
        let is_handling = self.callbacks.is_running() && self.clock.last_activity.0 < ticks;
        if is_idle && self.protocol.suspects_deadlock() && self.is_stalled(1) {
            self.protocol.on_stall(&mut self.wire, &self.protocol.pending(), probed, ticks);
        } else if let Some(blocked) = blocked.filter(|_| !is_handling) {
            self.protocol.on_stall(&mut self.wire, &blocked, &long_probed, ticks);
        }
    }

    #[cold]
    fn tick(&mut self, now: Instant) -> bool {
        let probed = self.clock.take_probed();
        let before = (self.protocol.finished(), self.protocol.failures().len());
        self.look_for_deadlock(&probed);
        self.protocol.set_wants_loan(false);

        let mut awaited = Awaited::default();
        if self.wire.network().is_some() {
            for source in self.protocol.awaited().chain(probed).filter(|&it| it != Some(self.rank))
            {
                awaited.anyone |= source.is_none();
                awaited.ranks.extend(source.filter(|rank| awaited.ranks.last() != Some(rank)));
            }
            awaited.ranks.sort_unstable();
            awaited.ranks.dedup();
        }
        self.wire.tick(now, &awaited, &mut self.protocol);
        self.tick_recovery();
        self.tick_schedules();
        self.protocol.drop_closed_messages();
        self.wakers.trim();
        if self.protocol.trim() {
            release_free_memory();
        }
        before != (self.protocol.finished(), self.protocol.failures().len())
    }
}

/// glibc keeps the small blocks that a flood has freed, hundreds of megabytes of them, unless it is asked.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only returns pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0)
    };
}
