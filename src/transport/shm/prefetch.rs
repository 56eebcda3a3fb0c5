//! Fetching a link's cache lines before they are needed, going by what the link has carried so far.
//!
//! A line takes longer between two cores than all the code of a short send and its receive, so
//! latency is the number of trips that cannot overlap. Traffic on a link comes in *turns*: a run of
//! frames one way, and then a run the other way. Each turn is expected to be like the last one in
//! its direction.
#![forbid(unsafe_code)]

use shm_ring::raw::{Reader, Writer, prefetch};

use crate::buffer::{LINE, LONG_COPY};

/// The longest frame that shares a cache line with the ring's own word.
const ONE_LINE: usize = 56;
/// The longest turn whose lines are all polled. With more, the polling keeps taking them from the
/// writer before it has filled them.
const POLLED_LINES: usize = 21;
/// About how many lines a writer fills during one pause.
const LINES_PER_PAUSE: usize = 5;
/// Longer frames may be written past the caches, and then have no use for their lines.
const CACHED_LINES: usize = LONG_COPY / LINE;
/// How far ahead of itself the writer of a stream takes lines.
const WRITE_AHEAD: usize = 16;
/// How far ahead the reader of a stream fetches them.
const READ_AHEAD: usize = 4;
/// A frame that follows this many lines in its turn is part of a stream.
const STREAM: usize = 2;

#[derive(Default)]
pub(super) struct Prefetcher {
    sent: Turn,
    received: Turn,
}

#[derive(Default)]
struct Turn {
    /// The lines so far, or zero during a turn the other way.
    lines: usize,
    /// The lines of the last whole turn.
    expected: usize,
}

impl Turn {
    /// Counts a frame, which ends the `other` turn. Returns whether it is part of a stream.
    #[inline(always)]
    fn count(&mut self, lines: usize, other: &mut Self) -> bool {
        let before = self.lines;
        if before == 0 {
            *other = Self { lines: 0, expected: other.lines };
        }
        self.lines = before + lines;
        before >= STREAM
    }
}

#[inline(always)]
fn lines_of(len: usize) -> usize {
    (len + 2 * LINE - ONE_LINE - 1) / LINE
}

impl Prefetcher {
    /// Asks for all lines of a frame at once, where the stores would ask for only a few at a time.
    #[inline(always)]
    pub fn before_writing(frame: &[u8]) {
        if (9 * LINE..ONE_LINE + LONG_COPY).contains(&frame.len()) {
            frame[ONE_LINE..].chunks(LINE).for_each(|line| prefetch::to_write(line.as_ptr()));
        }
    }

    /// In a stream, takes the lines that later frames will need, well ahead of the reader.
    #[inline(always)]
    pub fn after_sending(&mut self, len: usize, writer: &Writer) {
        let lines = lines_of(len);
        if self.sent.count(lines, &mut self.received) && lines <= CACHED_LINES {
            take(writer, WRITE_AHEAD, lines);
        }
    }

    /// Takes the lines for the answer when the peer's turn seems to be over, and otherwise fetches
    /// more of that turn. Any sooner, the peer's polling would take the lines back.
    #[inline(always)]
    pub fn after_receiving(&mut self, len: usize, reader: &Reader, writer: &Option<Writer>) {
        let is_stream = self.received.count(lines_of(len), &mut self.sent);
        if self.received.lines == self.received.expected {
            if let Some(writer) = writer.as_ref().filter(|_| self.sent.expected <= CACHED_LINES) {
                take(writer, 0, self.sent.expected);
            }
        } else if is_stream {
            reader.prefetch_ahead(READ_AHEAD);
        }
    }

    /// Polls the rest of the expected turn's lines along with its first, so that they come together.
    #[inline(always)]
    pub fn while_waiting(&self, reader: &Reader) {
        let lines = self.received.expected.wrapping_sub(self.received.lines);
        if (2..=POLLED_LINES).contains(&lines) {
            (1..lines).for_each(|line| reader.prefetch_ahead(line));
            if lines > 2 {
                // Gives the writer time to fill them all, once it has them.
                (0..(lines - 1).div_ceil(LINES_PER_PAUSE)).for_each(|_| std::hint::spin_loop());
            }
        }
    }
}

/// Takes `count` lines for writing, from `first` on. The first is taken last, as it is written last.
#[inline(always)]
fn take(writer: &Writer, first: usize, count: usize) {
    (1..count).for_each(|line| writer.prefetch_ahead(first + line));
    writer.prefetch_ahead(first);
}
