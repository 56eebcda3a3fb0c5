//! How often an idle network is polled, since each poll can be a system call.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::clock;

/// While local peers are busy, it is polled about this often.
const IDLE_PERIOD: Duration = Duration::from_micros(25);
/// The same while they are idle too. A program that tests between short steps then pays little.
const LONE_PERIOD: Duration = Duration::from_micros(2);
/// Then the clock is read only after this many polls in a row have found nothing.
const LONE_POLLS: u32 = 64;
/// It counts as idle this long after its last frame.
const IDLE_AFTER: Duration = Duration::from_micros(500);
const MAX_STRIDE: u32 = 4096;

/// Turns such a period into a count of polls, which is cheaper to follow than a clock.
pub(super) struct Pace {
    countdown: u32,
    stride: u32,
    used: bool,
    /// How many polls of the network in a row have found nothing.
    fruitless: u32,
    last_poll: Instant,
    last_use: Instant,
}

impl Pace {
    pub fn new() -> Self {
        let now = clock::now();
        Self { countdown: 0, stride: 1, used: false, fruitless: 0, last_poll: now, last_use: now }
    }

    /// Has the next poll cover the network.
    #[inline]
    pub fn poll_network_next(&mut self) {
        self.countdown = 0;
    }

    #[inline]
    pub fn note_use(&mut self) {
        (self.used, self.countdown) = (true, 0);
    }

    /// Counts a poll, and returns whether that may leave the network out.
    #[inline(always)]
    pub fn skip(&mut self) -> bool {
        self.countdown.checked_sub(1).inspect(|&left| self.countdown = left).is_some()
    }

    /// Counts a poll of the network, and decides when the next is.
    #[inline]
    pub fn count(&mut self, moved: bool, is_node_busy: bool) {
        self.used |= moved;
        self.fruitless = if moved { 0 } else { self.fruitless.saturating_add(1) };
        if is_node_busy || self.fruitless > LONE_POLLS {
            self.restart(if is_node_busy { IDLE_PERIOD } else { LONE_PERIOD });
        }
    }

    fn restart(&mut self, period: Duration) {
        let now = clock::now();
        if std::mem::take(&mut self.used) {
            self.last_use = now;
        }
        let elapsed = now - std::mem::replace(&mut self.last_poll, now);
        if now - self.last_use < IDLE_AFTER {
            (self.stride, self.fruitless) = (1, 0);
        } else {
            let fitting = self.stride as f32 * period.div_duration_f32(elapsed);
            self.stride = (fitting as u32).clamp(1, MAX_STRIDE.min(2 * self.stride));
        }
        self.countdown = self.stride - 1;
    }
}
