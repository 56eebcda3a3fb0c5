//! Reads the streams, and delivers their records.
//!
//! A long frame is delivered as it comes. Once its start has been, the input holds only the head of
//! a frame for the rest, whose payload the kernel copies straight to where that belongs.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Tcp;
use super::input::{Input, LONG_RECORD};
use crate::Rank;
use crate::transport::liveness::PeerState;
use crate::transport::wire::record::{Control, LONGEST_HEAD, Record};
use crate::transport::{Events, MAX_FRAME_HEADER};

/// The most reads from one peer in a poll.
const READS: u32 = 16;

/// While hot peers have something at every poll, the others are looked for at one in this many.
const HOT_POLLS: u32 = 4;

/// A stream that has been quiet for this long, with a read unanswered, is acknowledged. The rest of
/// the peer's burst leaves only then, and the kernel by itself would wait for 40 ms.
const ACK_DELAY: Duration = Duration::from_micros(25);

impl Tcp {
    /// Without `events`, it drops the records that carry the program's data. Returns whether
    /// anything came.
    #[inline]
    pub(super) fn read_streams(&mut self, mut events: Option<&mut dyn Events>) -> bool {
        if !self.read_lately.is_empty() && Instant::now() >= self.acks_due {
            self.acknowledge_reads(true);
        }
        self.poller.readable.extend(&self.poller.hot);
        let moved = self.read_listed(events.as_deref_mut());
        self.hot_polls = if moved { (self.hot_polls + 1) % HOT_POLLS } else { 0 };
        if self.hot_polls > 0 {
            return true;
        }
        self.find_readable();
        self.read_listed(events) | moved
    }

    fn read_listed(&mut self, mut events: Option<&mut (dyn Events + '_)>) -> bool {
        let mut moved = false;
        while let Some(peer) = self.poller.readable.pop() {
            let is_wanted = self.roster.state(peer) != PeerState::Gone;
            moved |= self.read_stream(peer, events.as_deref_mut().filter(|_| is_wanted));
        }
        moved
    }

    #[inline]
    fn read_stream(&mut self, peer: Rank, mut events: Option<&mut (dyn Events + '_)>) -> bool {
        let kept = &mut self.streams.open(peer).input;
        let mut input =
            std::mem::take(if kept.bytes().is_empty() { &mut self.spare } else { kept });
        let mut reads = 0;
        while let Some(has_more) = self.read(peer, &mut input, events.as_deref_mut()) {
            reads += 1;
            if self.take_records(peer, &mut input, events.as_deref_mut()).is_none() {
                self.give_up(peer, "it sent a malformed record");
            } else if !has_more || reads == READS {
                break;
            }
        }
        let stream = self.streams.open(peer);
        if input.bytes().is_empty() {
            self.spare = input;
        } else if stream.is_open() {
            stream.input = input;
        }
        if reads > 0 && stream.last_seen.is_none() {
            if self.read_lately.is_empty() {
                self.acks_due = Instant::now() + ACK_DELAY;
            }
            stream.last_seen = Some(stream.received);
            self.read_lately.push(peer);
        }
        self.poller.warm(peer, stream, reads);
        reads > 0
    }

    /// Has the kernel acknowledge the reads that no write has answered.
    pub(super) fn acknowledge_reads(&mut self, only_quiet: bool) {
        self.read_lately.retain(|&peer| {
            let stream = self.streams.open(peer);
            let is_quiet = stream.last_seen.take() == Some(stream.received);
            let waits = stream.unanswered && only_quiet && !is_quiet;
            stream.last_seen = waits.then_some(stream.received);
            if stream.unanswered && !waits {
                stream.acknowledge();
            }
            waits
        });
        self.acks_due = Instant::now() + ACK_DELAY;
    }

    /// `None` if nothing has come, and otherwise whether more is likely to have.
    #[inline]
    fn read(
        &mut self,
        peer: Rank,
        input: &mut Input,
        events: Option<&mut (dyn Events + '_)>,
    ) -> Option<bool> {
        let (stream, mut direct) = (self.streams.open(peer), None);
        if let (Some(events), Some((start, missing))) = (events, Record::frame_start(input.bytes()))
            && let Ok(header) = <[u8; MAX_FRAME_HEADER]>::try_from(start)
        {
            events.fill_frame(peer, &header, missing, &mut |room| {
                let read = *direct.insert(stream.read(input, room));
                let filled = read.ok().flatten().map_or(0, |(len, _)| len.min(room.len()));
                let head = Record::frame_head(header, missing - filled);
                input.bytes_mut()[..LONGEST_HEAD].copy_from_slice(&head);
                input.consume(if filled == missing { LONGEST_HEAD } else { 0 });
                filled
            });
        }
        let read = direct.unwrap_or_else(|| stream.read(input, &mut []));
        read.map_err(|error| self.hung_up(peer, error)).ok()?.map(|(_, has_more)| has_more)
    }

    /// Takes all that can be used from `input`. `None` if that makes no sense.
    #[inline]
    fn take_records(
        &mut self,
        peer: Rank,
        input: &mut Input,
        mut events: Option<&mut (dyn Events + '_)>,
    ) -> Option<()> {
        let mut records = Record::whole(input.bytes());
        let mut used = records.len();
        while !records.is_empty() {
            match (Record::take(&mut records)?, events.as_deref_mut()) {
                (Record::Control(Control::Gossip(gossip)), _) => {
                    self.detector.hear(peer, gossip, Instant::now());
                    self.streams.open(peer).acknowledge();
                }
                (Record::Control(Control::Goodbye), _) => self.hear_goodbye(peer),
                (_, None) => {}
                (Record::Control(Control::Note(note)), _) => self.notes.push((peer, note)),
                (Record::Frame(frame), Some(events)) => _ = events.frame(peer, frame, None),
            }
        }
        if let Some((start, missing)) = Record::frame_start(&input.bytes()[used..])
            && start.len() > MAX_FRAME_HEADER
            && start.len() + missing >= LONG_RECORD
            && let Some(header) = events.and_then(|it| it.begin_frame(peer, start, missing))
        {
            used = input.bytes().len() - LONGEST_HEAD;
            input.bytes_mut()[used..].copy_from_slice(&Record::frame_head(header, missing));
        }
        input.consume(used);
        Some(())
    }
}
