//! Decides how each record of a burst leaves. A segment costs about five times what it costs to
//! hand the kernel a record to hold, and gathering records here costs next to nothing.
//!
//! No thread sends what is gathered if the program goes away to compute. So records are gathered
//! only for a program that has polled straight after each of its latest bursts.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// Records that follow each other closer than this come faster than the kernel can send them.
const GAP: Duration = Duration::from_micros(5);

/// How many records of a burst leave before any is gathered.
const UNAIDED: u32 = 8;

/// After how many such bursts in a row a poll is expected. Each disappointment multiplies it.
const HABIT: u32 = 16;

/// A gathered record that waits this long was not held up by an interrupt or a page fault.
const LONG_WAIT: Duration = Duration::from_millis(1);

/// The most records that leave one by one, for a program that waits for each. Then it starts again.
const MAX_SINGLES: u32 = 128;

/// What to do with a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    /// Send it at once.
    Now,
    /// Give it to the kernel, which joins it to others and sends them when the segment before is
    /// acknowledged (Nagle's algorithm).
    Nagle,
    /// Keep it until the next poll.
    Gather,
}

/// The records written to one peer since the last poll or pause.
#[derive(Default)]
pub(super) struct Burst {
    records: u32,
    /// When the kernel was last given one.
    handed_over: Option<Instant>,
    /// Gathering lasts until the coarse clock, which is cheaper to read, moves on from this time.
    coarse_time: Timespec,
    /// How many records after the first leave at once.
    singles: u32,
    /// How many long bursts in a row a poll has followed at once.
    streak: u32,
    /// How often gathered records have had to wait.
    disappointments: u32,
}

impl Burst {
    #[inline]
    fn unaided(&self) -> u32 {
        if self.streak >= HABIT.saturating_pow(1 + self.disappointments) {
            UNAIDED
        } else {
            u32::MAX
        }
    }

    /// Counts a record. Unless it is gathered, [`Self::handed_over`] must follow.
    #[inline]
    pub fn next(&mut self) -> Pace {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let same_tick = std::mem::replace(&mut self.coarse_time, now) == now;
        let follows = match self.records > self.unaided() {
            true => same_tick,
            false => self.handed_over.is_some_and(|last| last.elapsed() < GAP),
        };
        self.records = if follows { self.records.saturating_add(1) } else { 1 };
        match self.records {
            records if records <= 1 + self.singles => Pace::Now,
            records if records <= self.unaided() => Pace::Nagle,
            _ => Pace::Gather,
        }
    }

    #[inline]
    pub fn handed_over(&mut self) {
        self.handed_over = Some(Instant::now());
    }

    /// Notes that the program polls, and learns from when it does.
    #[inline]
    pub fn end(&mut self) {
        let (records, Some(last)) = (std::mem::take(&mut self.records), self.handed_over.take())
        else {
            return;
        };
        match records.saturating_sub(1 + self.singles) {
            0 if records == 1 => {}
            // The program waited for the first record that was held back, as blocking sends do.
            1 => self.singles = (2 * self.singles + 1) % (2 * MAX_SINGLES - 1),
            _ => {
                self.singles = 0;
                let gathered = records.saturating_sub(self.unaided());
                if records > UNAIDED && last.elapsed() < GAP * gathered.max(4) {
                    self.streak = self.streak.saturating_add(1);
                } else if records > UNAIDED {
                    self.disappointments += u32::from(gathered > 0 && last.elapsed() > LONG_WAIT);
                    self.streak = 0;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pace of each record, in a burst that no pause of this thread has cut short.
    fn paces(burst: &mut Burst, records: u32) -> Vec<Pace> {
        loop {
            (burst.records, burst.handed_over) = (0, None);
            let record = |_| {
                let pace = burst.next();
                burst.handed_over = Instant::now().checked_add(Duration::from_secs(60));
                pace
            };
            let paces = (0..records).map(record).collect();
            if burst.records == records {
                return paces;
            }
        }
    }

    #[test]
    fn records_are_gathered_only_for_a_program_that_always_polls_straight_after_a_burst() {
        let mut burst = Burst::default();
        let unaided = [vec![Pace::Now], vec![Pace::Nagle; 2000]].concat();
        for habit in [HABIT, HABIT * HABIT] {
            for _ in 0..habit {
                assert_eq!(paces(&mut burst, 2001), unaided);
                burst.end();
            }
            assert_eq!(paces(&mut burst, 64), [&unaided[..8], &[Pace::Gather; 56]].concat());
            burst.handed_over();
            std::thread::sleep(2 * LONG_WAIT);
            burst.end();
        }
    }

    #[test]
    fn a_program_that_waits_for_each_record_has_ever_more_of_them_sent_at_once() {
        let mut burst = Burst::default();
        for at_once in [1, 2, 4, 8, 16, 32, 64, 128, 1, 2] {
            let paces = paces(&mut burst, at_once + 1);
            assert_eq!(paces, [vec![Pace::Now; at_once as usize], vec![Pace::Nagle]].concat());
            burst.end();
        }
        // A poll with nothing held back shows that it has stopped waiting for each.
        assert_eq!(paces(&mut burst, 3), [Pace::Now; 3]);
        burst.end();
        assert_eq!(paces(&mut burst, 2), [Pace::Now, Pace::Nagle]);
    }
}
