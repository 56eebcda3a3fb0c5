//! Lets a streaming producer get ahead.
//!
//! A consumer at its producer's heels polls the very cache lines being written, and each poll stalls
//! the producer for a round trip between cores. So a consumer that catches up with a stream stands
//! back for a moment. That is tried only after a run of messages, and seldom again unless it gathers
//! a long one, so requests and replies do not pay for it.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_nanos(1000);
/// A run this long may be a stream.
const SHORT_RUN: usize = 2;
/// A pause was worth it if a run this long follows.
const LONG_RUN: usize = 24;
/// The short runs to let pass between two trials.
const TRIAL_EVERY: u32 = 64;

#[derive(Debug, Default)]
pub(super) struct Slip {
    /// Messages since the ring was last found empty.
    run: usize,
    short_runs: u32,
}

impl Slip {
    #[inline]
    pub(super) fn found_message(&mut self) {
        self.run += 1;
    }

    #[inline]
    pub(super) fn found_none(&mut self) {
        let run = std::mem::take(&mut self.run);
        if run >= SHORT_RUN {
            self.after_run(run);
        }
    }

    #[cold]
    fn after_run(&mut self, run: usize) {
        self.short_runs += 1;
        if run >= LONG_RUN || self.short_runs == TRIAL_EVERY {
            self.short_runs = 0;
            let start = Instant::now();
            while start.elapsed() < PAUSE {}
        }
    }
}
