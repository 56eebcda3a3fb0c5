//! Waiting on one ring for one frame, with cache lines fetched before they are needed.
//!
//! A line takes longer between two cores than all the code of a short send and its receive, so
//! latency is the number of trips that cannot overlap. A short message is often answered at once
//! by one like it, and taking the lines for that answer overlaps with reading the message.
#![forbid(unsafe_code)]

use shm_ring::raw::prefetch;

use super::Shm;
use crate::Rank;
use crate::buffer::{LINE, LONG_COPY};

/// The longest frame that shares a cache line with the ring's own word.
const ONE_LINE: usize = 56;
/// The longest payload whose lines are polled along with the first. With more, the polling keeps
/// taking them from the writer before it has filled them all.
const POLLED_LEN: usize = 20 * LINE;
/// About how many lines a writer fills during one pause.
const LINES_PER_PAUSE: usize = 5;
/// A longer answer may be written past the caches, and then has no use for its lines.
const ANSWERED_BELOW: usize = ONE_LINE + LONG_COPY;

/// How many lines ahead a run of receives fetches.
const RUN_AHEAD: usize = 4;

/// What follows a receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    /// The program's own code, which may answer.
    Answer,
    /// More receives at once, so the lines behind the frame are worth fetching.
    Run,
    /// More receives, for a host whose sender is slow enough to be held up by that.
    #[cfg(feature = "capi")]
    Stream,
}

/// What a receiver knows of the frame that it waits for.
#[derive(Clone, Copy)]
pub(crate) struct Expectation {
    /// How many times to look for it.
    pub spins: u32,
    pub then: Then,
    /// The most payload that it has beyond its first line.
    pub overflow: usize,
}

/// Asks for all lines of a frame at once, where the stores would ask for only a few at a time.
#[inline(always)]
pub(super) fn take_lines(frame: &[u8]) {
    if (ONE_LINE + 8 * LINE..ANSWERED_BELOW).contains(&frame.len()) {
        frame[ONE_LINE..].chunks(LINE).for_each(|line| prefetch::to_write(line.as_ptr()));
    }
}

impl Shm {
    /// Looks for the next frame from `peer`, and removes it if `take` wants it.
    #[inline(always)]
    pub fn take_next<R>(
        &mut self,
        peer: Rank,
        Expectation { spins, then, overflow }: Expectation,
        take: impl FnOnce(&[u8]) -> Option<R>,
    ) -> Option<R> {
        let neighbour = self.neighbours.get_mut(peer.index())?.as_mut().filter(|it| it.hot)?;
        neighbour.active = true;
        let reader = neighbour.reader.as_mut()?;
        let last = then == Then::Answer;
        let polled = if last && overflow <= POLLED_LEN { overflow.div_ceil(LINE) } else { 0 };
        if then == Then::Run {
            reader.prefetch_ahead(RUN_AHEAD);
        }
        // A look that pauses is slower, by about four times for each line.
        let spins = if polled > 1 { spins.div_ceil(4 * polled as u32) } else { spins };
        for _ in 0..spins {
            let Some(frame) = reader.peek().ok()? else {
                (1..polled + 1).for_each(|line| reader.prefetch_ahead(line));
                if polled > 1 {
                    // Gives the writer time to fill them all, once it has them.
                    (0..polled.div_ceil(LINES_PER_PAUSE)).for_each(|_| std::hint::spin_loop());
                }
                continue;
            };
            let answer = neighbour.writer.as_ref().filter(|_| last && frame.len() < ANSWERED_BELOW);
            let one_line = overflow == 0 || frame.len() <= ONE_LINE;
            if let Some(writer) = answer.filter(|_| one_line) {
                writer.prefetch_ahead(0);
            }
            let taken = take(&frame)?;
            // Only now, or the peer's polling would take them back during the copy.
            if let Some(writer) = answer.filter(|_| !one_line) {
                let lines = (frame.len() - ONE_LINE).div_ceil(LINE);
                (1..lines + 1).for_each(|line| writer.prefetch_ahead(line));
                writer.prefetch_ahead(0);
            }
            if frame.release() {
                self.ring(peer, self.room_bell());
            }
            return Some(taken);
        }
        None
    }

    /// After a message of `len` bytes, takes the lines that the `nth` next ones like it will need.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn expect_more(&self, peer: Rank, len: usize, nth: std::ops::Range<usize>) {
        if let Some(Some(neighbour)) = self.neighbours.get(peer.index())
            && let Some(writer) = neighbour.writer.as_ref().filter(|_| len < ONE_LINE)
        {
            nth.for_each(|cells| writer.prefetch_ahead(cells));
        }
    }
}
