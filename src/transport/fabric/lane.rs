//! The packets on their way to one peer.
//!
//! Records go into the newest packet until the provider takes it, and a packet gets its header only
//! then. A lane holds a bounded number of the pool's packets, so a peer that does not poll cannot
//! starve the others.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use nearwire_fabric::{Address, FLUSHING_LEN, Mailbox, Packet, Passage};

use super::sequence::{Inbox, WINDOW, Window};
use super::wire::packet::{Header, Note, Record};
use crate::transport::Class;

/// The most packets that data may hold. Control frames may hold one more, and an acknowledgement
/// and padding one more each.
pub(super) const PACKETS_FOR_DATA: usize = 6;

/// A packet that the provider does not have yet.
struct Draft {
    packet: Packet,
    len: usize,
    frames: u32,
}

/// A packet that the provider has, or that follows one which it has.
struct Posted {
    /// The sequence number after this packet.
    end: u32,
    /// How many frames in it still count as in flight.
    frames: u32,
    /// Whether the provider sends it only behind all that it has staged.
    flushes: bool,
    /// `None` until the provider has completed it.
    passage: Option<Passage>,
}

pub(super) struct Lane {
    address: Address,
    /// What every packet of this lane says of its sender.
    header: Header,
    drafts: VecDeque<Draft>,
    posted: VecDeque<Posted>,
    /// How many packets have left `posted`.
    retired: u32,
    /// Encoded notes that have found no room yet.
    notes: VecDeque<Vec<u8>>,
    window: Window,
    in_flight: u64,
    /// A header must go out, even with no records.
    header_due: bool,
    /// A packet that flushes must go out, because the provider may have staged an earlier one.
    padding_due: bool,
    pub inbox: Inbox,
}

impl Lane {
    pub fn new(address: Address, header: Header) -> Self {
        Self {
            address,
            header,
            drafts: VecDeque::with_capacity(PACKETS_FOR_DATA + 3),
            posted: VecDeque::with_capacity(PACKETS_FOR_DATA + 3),
            retired: 0,
            notes: VecDeque::new(),
            window: Window::new(),
            in_flight: 0,
            header_due: false,
            padding_due: false,
            inbox: Inbox::new(),
        }
    }

    /// How many of the latest frames are neither transmitted nor acknowledged.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// Whether [`Self::flush`] has anything to do.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.drafts.is_empty() || !self.notes.is_empty() || self.header_due || self.padding_due
    }

    /// Whether the peer has every record.
    pub fn is_settled(&self) -> bool {
        let empty = |draft: &Draft| draft.len == Header::LEN;
        self.window.unacknowledged() == 0 && self.notes.is_empty() && self.drafts.iter().all(empty)
    }

    /// Whether the newest packet is worth sending without waiting for more records.
    #[inline]
    pub fn is_ripe(&self, mailbox: &Mailbox) -> bool {
        let half_full = |draft: &Draft| draft.len > mailbox.pool().packet_len / 2;
        self.drafts.len() > 1 || self.drafts.back().is_some_and(half_full)
    }

    /// Room for a record of `len` bytes that holds `frames` frames, if the lane may have it.
    #[inline]
    pub fn append<'m>(
        &mut self,
        mailbox: &'m mut Mailbox,
        class: Class,
        len: usize,
        frames: u32,
    ) -> Option<&'m mut [u8]> {
        if self.window.unacknowledged() >= WINDOW {
            return None;
        }
        if self.drafts.back().is_none_or(|draft| draft.len + len > mailbox.pool().packet_len) {
            self.begin_draft(mailbox, PACKETS_FOR_DATA + usize::from(class == Class::Control))?;
        }
        let draft = self.drafts.back_mut()?;
        let start = draft.len;
        draft.len += len;
        draft.frames += frames;
        self.in_flight += u64::from(frames);
        Some(&mut mailbox.bytes_mut(&draft.packet)[start..draft.len])
    }

    #[inline]
    fn begin_draft(&mut self, mailbox: &mut Mailbox, limit: usize) -> Option<()> {
        if self.drafts.len() + self.posted.len() >= limit {
            return None;
        }
        self.drafts.push_back(Draft { packet: mailbox.take()?, len: Header::LEN, frames: 0 });
        Some(())
    }

    /// Queues a note, which is never refused.
    pub fn note(&mut self, note: &Note) {
        self.notes.push_back(note.encode());
    }

    /// Moves queued notes into packets, as far as there is room.
    #[inline]
    pub fn pack_notes(&mut self, mailbox: &mut Mailbox) {
        while let Some(note) = self.notes.pop_front() {
            let Some(room) = self.append(mailbox, Class::Control, note.len(), 0) else {
                return self.notes.push_front(note);
            };
            room.copy_from_slice(&note);
        }
    }

    /// Has the next flush acknowledge what has arrived.
    pub fn acknowledge_soon(&mut self) {
        self.header_due = true;
    }

    /// Acknowledges all that has arrived, so that a peer which closes later need not wait, and
    /// reminds a silent peer of what was sent. Returns whether a packet to this rank was lost.
    pub fn tick(&mut self) -> bool {
        let remind = self.window.tick() && self.posted.is_empty();
        self.header_due |= remind || self.inbox.unreported() > 0;
        self.inbox.tick()
    }

    /// From now on, asks the peer to acknowledge everything at once.
    pub fn urge(&mut self) {
        self.header_due |= !self.header.urgent && !self.is_settled();
        self.header.urgent = true;
    }

    /// Hands the provider all that it will take. Returns whether it took anything.
    #[inline]
    pub fn flush(&mut self, mailbox: &mut Mailbox, peer: u32) -> nearwire_fabric::Result<bool> {
        self.pack_notes(mailbox);
        if self.padding_due {
            self.pad(mailbox);
        }
        if self.header_due && self.drafts.is_empty() {
            self.begin_draft(mailbox, PACKETS_FOR_DATA + 2);
        }
        let before = self.posted.len();
        while let Some(Draft { packet, len, frames }) = self.drafts.pop_front() {
            let (sequence, acknowledged) = (self.window.next(), self.inbox.expected());
            let trailing = self.posted.is_empty();
            let header = Header { sequence, acknowledged, trailing, ..self.header };
            mailbox.bytes_mut(&packet)[..Header::LEN].copy_from_slice(&header.encode());
            let ordinal = self.retired.wrapping_add(self.posted.len() as u32);
            let token = u64::from(peer) << 32 | u64::from(ordinal);
            if let Some(packet) = mailbox.send(packet, len, self.address, token)? {
                self.drafts.push_front(Draft { packet, len, frames });
                break;
            }
            self.window.advance(len - Header::LEN);
            let (end, flushes) = (self.window.next(), len >= FLUSHING_LEN);
            self.posted.push_back(Posted { end, frames, flushes, passage: None });
            self.inbox.mark_reported();
            self.header_due = false;
        }
        Ok(self.posted.len() > before)
    }

    /// Makes the next packet long enough to flush the provider's staging buffer.
    #[cold]
    fn pad(&mut self, mailbox: &mut Mailbox) {
        if self.drafts.is_empty() {
            self.begin_draft(mailbox, PACKETS_FOR_DATA + 3);
        }
        let Some(draft) = self.drafts.front_mut() else { return };
        if draft.len < FLUSHING_LEN {
            let start = draft.len;
            draft.len = FLUSHING_LEN + Record::PREFIX;
            Record::padding(&mut mailbox.bytes_mut(&draft.packet)[start..draft.len]);
        }
        self.padding_due = false;
    }

    /// Notes that the provider has completed the packet whose token ends in `ordinal`.
    #[inline]
    pub fn completed(&mut self, ordinal: u32, passage: Passage) {
        let nth = ordinal.wrapping_sub(self.retired) as usize;
        let Some(posted) = self.posted.get_mut(nth) else { return };
        // Nobody waits for a packet that has no frame in flight.
        let doubtful = passage == Passage::Doubtful && posted.frames > 0;
        posted.passage = Some(if doubtful { Passage::Doubtful } else { Passage::Left });
        self.padding_due |= doubtful && !self.posted.range(nth..).any(|later| later.flushes);
        self.retire();
    }

    /// Notes that the peer has everything before `number`.
    #[inline]
    pub fn acknowledged(&mut self, number: u32) {
        self.window.acknowledge(number);
        self.retire();
    }

    /// An acknowledgement counts as well as a completion, which some providers give only with help
    /// from a peer that may have closed since.
    #[inline]
    fn retire(&mut self) {
        let flushed = self.posted.iter().rposition(|each| each.flushes && each.passage.is_some());
        for (nth, posted) in self.posted.iter_mut().enumerate() {
            let left = posted.passage == Some(Passage::Left)
                || posted.passage.is_some() && flushed > Some(nth);
            if !(left || self.window.has_arrived(posted.end)) {
                break;
            }
            self.in_flight -= u64::from(std::mem::take(&mut posted.frames));
        }
        while self.posted.front().is_some_and(|each| each.passage.is_some() && each.frames == 0) {
            self.posted.pop_front();
            self.retired = self.retired.wrapping_add(1);
        }
        let doubtful = |each: &Posted| each.passage == Some(Passage::Doubtful) && each.frames > 0;
        self.padding_due = self.padding_due && self.posted.iter().any(doubtful);
    }

    /// Gives up whatever the provider does not have. Its frames stay in flight for ever.
    pub fn discard_unsent(&mut self, mailbox: &mut Mailbox) {
        self.drafts.drain(..).for_each(|draft| mailbox.release(draft.packet));
        self.notes.clear();
        (self.header_due, self.padding_due) = (false, false);
    }
}
