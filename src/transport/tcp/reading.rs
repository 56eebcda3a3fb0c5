//! Reads the streams, and delivers their records.
//!
//! A long frame is delivered as it comes. Once its start has been, the input holds only the head of
//! a frame for the rest, whose payload the kernel copies straight to where that belongs.
#![forbid(unsafe_code)]

use std::time::Instant;

use super::Tcp;
use super::input::{Input, LONG_RECORD};
use crate::Rank;
use crate::transport::liveness::PeerState;
use crate::transport::wire::record::{LONGEST_HEAD, Record};
use crate::transport::{Events, MAX_FRAME_HEADER};

/// The most reads from one peer in a poll.
const READS: usize = 16;

impl Tcp {
    /// Without `events`, it drops the records that carry the program's data. Returns whether
    /// anything came.
    #[inline]
    pub(super) fn read_streams(&mut self, mut events: Option<&mut dyn Events>) -> bool {
        self.streams.poll();
        let mut moved = false;
        while let Some((peer, mut input)) = self.streams.next_readable() {
            let mut sound = true;
            for _ in 0..READS {
                let is_wanted = self.roster.state(peer) != PeerState::Gone;
                let mut events = events.as_deref_mut().filter(|_| is_wanted);
                let Some(has_more) = self.read(peer, &mut input, events.as_deref_mut()) else {
                    break;
                };
                moved = true;
                sound = self.locate(peer) && self.take_records(peer, &mut input, events).is_some();
                if !(sound && has_more) {
                    break;
                }
            }
            self.streams.keep(peer, input);
            if !sound {
                self.give_up(peer, "it sent a malformed record");
            }
        }
        moved
    }

    /// `None` if nothing has come, and otherwise whether more is likely to have.
    #[inline]
    fn read(
        &mut self,
        peer: Rank,
        input: &mut Input,
        events: Option<&mut (dyn Events + '_)>,
    ) -> Option<bool> {
        let streams = &mut self.streams;
        let mut direct = None;
        if let (Some(events), Some((start, missing))) = (events, Record::frame_start(input.bytes()))
            && let Ok(header) = <[u8; MAX_FRAME_HEADER]>::try_from(start)
        {
            events.fill_frame(peer, &header, missing, &mut |room| {
                let read = *direct.insert(streams.read(peer, input, room));
                let filled = read.map_or(0, |(len, _)| len.min(room.len()));
                let head = Record::frame_head(header, missing - filled);
                input.bytes_mut()[..LONGEST_HEAD].copy_from_slice(&head);
                input.consume(if filled == missing { LONGEST_HEAD } else { 0 });
                filled
            });
        }
        direct.unwrap_or_else(|| streams.read(peer, input, &mut [])).map(|(_, has_more)| has_more)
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
                (Record::Gossip(gossip), _) => {
                    self.detector.hear(peer, gossip, Instant::now());
                    self.streams.acknowledge(peer);
                }
                (Record::Goodbye, _) => self.hear_goodbye(peer),
                (_, None) => {}
                (Record::Note(note), _) => self.notes.push((peer, note)),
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
