//! The way that records take to a peer: in an adapter's packets, or else on the TCP stream.
//!
//! A provider that is itself TCP carries no records. It reports a packet as sent while that can
//! still be lost with its sender, and any stronger report waits for the receiver to poll.
#![forbid(unsafe_code)]

use super::packets::Packets;
use super::tcp::{MAX_RECORD, Streams};
use super::wire::packet::{LONGEST_HEAD, Note, Outgoing};
use crate::Rank;
use crate::transport::Class;

/// However full a socket is, a long payload goes in pieces of at least this length.
const SHORTEST_PIECE: usize = 64 << 10;

pub(super) struct Routes {
    /// `None` if the provider is TCP.
    pub packets: Option<Packets>,
    pub streams: Streams,
}

impl Routes {
    /// The longest record. Every rank comes to the same length.
    pub fn max_record(&self) -> usize {
        self.packets.as_ref().map_or(MAX_RECORD, Packets::max_record)
    }

    /// The longest payload that is better sent in records than placed. A stream takes it from the
    /// sender's own buffer, and needs no answer and no second connection.
    pub fn longest_copied(&self) -> usize {
        self.packets.as_ref().map_or(4 << 20, |it| it.max_record() - LONGEST_HEAD)
    }

    /// How many of `len` bytes to put in one record. What a socket does not take has to be copied.
    pub fn fragment(&self, peer: Rank, len: usize) -> usize {
        if self.packets.is_some() || len <= SHORTEST_PIECE {
            return len;
        }
        self.streams.room(peer).clamp(SHORTEST_PIECE, len)
    }

    /// Takes a record, if there is room.
    #[inline]
    pub fn write(&mut self, peer: Rank, class: Class, record: &Outgoing<'_>) -> bool {
        match &mut self.packets {
            Some(packets) => packets.write(&mut self.streams, peer, class, record),
            None => self.streams.write(peer, class, record),
        }
    }

    /// Queues a note. It leaves with the next record to `peer`, or at the next flush.
    pub fn note(&mut self, peer: Rank, note: &Note) {
        match &mut self.packets {
            Some(packets) => packets.update(peer, |queue| queue.note(note)),
            None => self.streams.push(peer, &note.encode(), true),
        }
    }

    #[inline]
    pub fn in_flight(&self, peer: Rank) -> u64 {
        self.packets.as_ref().map_or_else(|| self.streams.in_flight(peer), |it| it.in_flight(peer))
    }

    /// Whether anything waits for room, or for a connection.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.streams.has_unsent() || self.packets.as_ref().is_some_and(Packets::has_unsent)
    }

    /// Sends all that can be sent. Returns whether anything was.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.has_unsent()
            && self.streams.flush()
                | self.packets.as_mut().is_some_and(|packets| packets.flush(&mut self.streams))
    }

    /// Sends nothing more of the program's to `peer`.
    pub fn sever(&mut self, peer: Rank) {
        self.streams.sever(peer);
        self.packets.iter_mut().for_each(|packets| packets.sever(peer));
    }

    /// A number that changes when something comes from `peer`.
    pub fn received(&self, peer: Rank) -> u64 {
        let packets = self.packets.as_ref().and_then(|packets| packets.expected(peer));
        self.streams.received(peer) + u64::from(packets.unwrap_or(0))
    }
}
