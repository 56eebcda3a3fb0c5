//! Lets the other end of a stream get ahead.
//!
//! An end at its peer's heels polls the very cache lines being written, and each poll stalls the peer
//! for a round trip between cores. So an end that catches up with a stream stands back for a moment.
//! It tries that now and then, and ever more seldom unless a long run of messages follows, so requests
//! and replies hardly pay for it.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Payload;
use crate::Kind;

/// The short runs to let pass before a trial. It doubles after each trial, up to the second figure.
const TRIAL_AFTER: [u32; 2] = [16, 4096];
/// A lead of this many bytes keeps an end's prefetching clear of its peer's lines.
const LEAD: usize = 32 << 10;

#[derive(Debug)]
pub(super) struct Slip {
    /// The end's count of messages when it last caught up.
    run_start: u64,
    short_runs: u32,
    trial_after: u32,
    /// An end that finds no more slots than this is at its peer's heels.
    close: usize,
    /// A pause was worth it if a run this long follows.
    long_run: u64,
    pause: Duration,
}

impl Slip {
    /// For an end that has passed `count` messages. Longer items need a longer pause, and fewer of
    /// them make a lead. A small ring needs a shorter pause, or the peer would run out of it.
    pub(super) fn new<T: Payload + ?Sized, K: Kind>(capacity: usize, count: u64) -> Self {
        let lead = LEAD / T::ITEM_SIZE;
        // A peer that swaps for each slot needs longer to gain the same lead.
        let shortest = if K::RECLAIM.is_some() { 4000 } else { 1500 };
        let nanos = (T::ITEM_SIZE * 3 / 2).clamp(shortest, 6000).min(capacity * 6);
        Self {
            run_start: count,
            short_runs: 0,
            trial_after: TRIAL_AFTER[0],
            close: lead.min(128).min(capacity / 8),
            long_run: (lead as u64 / 2).clamp(4, 24),
            pause: Duration::from_nanos(nanos as u64),
        }
    }

    /// Follows a look that found this many messages, or free slots, after `count` in all.
    #[inline]
    pub(super) fn found(&mut self, found: usize, count: u64) {
        let run = count.wrapping_sub(self.run_start);
        if found <= self.close && run > 0 {
            self.run_start = count;
            self.caught_up(run);
        }
    }

    fn caught_up(&mut self, run: u64) {
        self.short_runs += 1;
        if run >= self.long_run {
            self.trial_after = TRIAL_AFTER[0];
        } else if self.short_runs >= self.trial_after {
            self.trial_after = TRIAL_AFTER[1].min(2 * self.trial_after);
        } else {
            return;
        }
        self.short_runs = 0;
        let start = Instant::now();
        while start.elapsed() < self.pause {}
    }
}
