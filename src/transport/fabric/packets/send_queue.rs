//! The packets on their way to one peer.
//!
//! Records go into the newest packet until the provider takes it, and a packet gets its header only
//! then. A queue holds a bounded number of the pool's packets, so a peer that does not poll cannot
//! starve the others.
//!
//! Some providers take no packet until a new peer has polled. Until then, packets go on the stream.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nearwire_fabric::{Address, Mailbox, Packet};

use super::sequence::{Inbox, WINDOW, Window};
use crate::Rank;
use crate::transport::Class;
use crate::transport::fabric::tcp::Streams;
use crate::transport::fabric::wire::packet::{Header, Note, Outgoing};

/// The most packets that data may hold. Control frames may hold one more, and an acknowledgement
/// another.
pub(crate) const PACKETS_FOR_DATA: usize = 16;

/// While the provider has fewer packets than this, a record does not wait for others.
pub(crate) const UNPACKED: usize = 10;

/// How long a provider has to connect. A peer that polls lets it, and then costs no descriptor.
const CONNECT_PATIENCE: Duration = Duration::from_millis(5);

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
    /// Whether it went on the stream instead.
    streamed: bool,
    completed: bool,
}

pub(crate) struct SendQueue {
    peer: Rank,
    address: Address,
    /// What every packet of this queue says of its sender.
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
    /// Whether the provider has taken a packet, and else since when it has refused.
    connected: bool,
    refused_since: Option<Instant>,
    /// Whether a packet in `posted` waits for the stream to send it.
    streaming: bool,
    pub inbox: Inbox,
}

impl SendQueue {
    pub fn new(peer: Rank, address: Address, header: Header) -> Self {
        Self {
            peer,
            address,
            header,
            drafts: VecDeque::new(),
            posted: VecDeque::new(),
            retired: 0,
            notes: VecDeque::new(),
            window: Window::new(),
            in_flight: 0,
            header_due: false,
            connected: false,
            refused_since: None,
            streaming: false,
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
        !self.drafts.is_empty() || !self.notes.is_empty() || self.header_due || self.streaming
    }

    /// Whether the peer has every record.
    pub fn is_settled(&self) -> bool {
        let empty = |draft: &Draft| draft.len == Header::LEN;
        self.window.unacknowledged() == 0 && self.notes.is_empty() && self.drafts.iter().all(empty)
    }

    /// Whether the provider has so many packets that the next should wait for more records.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.posted.len() >= UNPACKED
    }

    /// Whether the newest packet is worth sending without waiting for more records.
    #[inline]
    pub fn is_ripe(&self, mailbox: &Mailbox) -> bool {
        let half_full = |draft: &Draft| draft.len > mailbox.pool().packet_len / 2;
        self.drafts.len() > 1 || self.drafts.back().is_some_and(half_full)
    }

    /// Room for a record of `len` bytes that holds `frames` frames, if the queue may have it.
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
        self.notes.shrink_to(16);
        let remind = self.window.tick() && self.posted.is_empty();
        self.header_due |= remind || self.inbox.unreported() > 0;
        self.inbox.tick()
    }

    /// From now on, asks the peer to acknowledge everything at once.
    pub fn urge(&mut self) {
        self.header_due |= !self.header.urgent && !self.is_settled();
        self.header.urgent = true;
    }

    /// Hands the provider all that it will take. Returns whether anything moved.
    #[inline]
    pub fn flush(
        &mut self,
        mailbox: &mut Mailbox,
        streams: &mut Streams,
    ) -> nearwire_fabric::Result<bool> {
        self.pack_notes(mailbox);
        if self.header_due && self.drafts.is_empty() {
            self.begin_draft(mailbox, PACKETS_FOR_DATA + 2);
        }
        let mut moved = false;
        while let Some(Draft { packet, len, frames }) = self.drafts.pop_front() {
            let (sequence, acknowledged) = (self.window.next(), self.inbox.expected());
            let trailing = self.posted.is_empty();
            let header = Header { sequence, acknowledged, trailing, ..self.header };
            mailbox.bytes_mut(&packet)[..Header::LEN].copy_from_slice(&header.encode());
            let ordinal = self.retired.wrapping_add(self.posted.len() as u32);
            let token = u64::from(self.peer.0) << 32 | u64::from(ordinal);
            let refused = mailbox.send(packet, len, self.address, token)?;
            let streamed = refused.is_some();
            match refused {
                None => self.connected = true,
                Some(packet) if self.stream(&mailbox.bytes(&packet)[..len], streams) => {
                    mailbox.release(packet);
                }
                Some(packet) => {
                    self.drafts.push_front(Draft { packet, len, frames });
                    break;
                }
            }
            self.window.advance(len - Header::LEN);
            self.posted.push_back(Posted {
                end: self.window.next(),
                frames,
                streamed,
                completed: false,
            });
            self.inbox.mark_reported();
            (self.header_due, moved) = (false, true);
        }
        if self.streaming && streams.in_flight(self.peer) == 0 {
            self.posted.iter_mut().for_each(|posted| posted.completed |= posted.streamed);
            self.retire();
            (self.streaming, moved) = (false, true);
        }
        Ok(moved)
    }

    /// Sends a packet on the stream, if the provider is slow to connect. Returns whether it did.
    #[cold]
    fn stream(&mut self, packet: &[u8], streams: &mut Streams) -> bool {
        let taken = !self.connected
            && self.refused_since.get_or_insert_with(Instant::now).elapsed() > CONNECT_PATIENCE
            && streams.write(self.peer, Class::Data, &Outgoing::packet(packet));
        self.streaming |= taken;
        taken
    }

    /// Notes that the provider has completed the packet whose token ends in `ordinal`.
    #[inline]
    pub fn completed(&mut self, ordinal: u32) {
        if let Some(posted) = self.posted.get_mut(ordinal.wrapping_sub(self.retired) as usize) {
            posted.completed = true;
            self.retire();
        }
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
        for posted in &mut self.posted {
            if !(posted.completed || self.window.has_arrived(posted.end)) {
                break;
            }
            self.in_flight -= u64::from(std::mem::take(&mut posted.frames));
        }
        while self.posted.front().is_some_and(|each| each.completed) {
            self.posted.pop_front();
            self.retired = self.retired.wrapping_add(1);
        }
    }

    /// Gives up whatever the provider does not have. Its frames stay in flight for ever.
    pub fn discard_unsent(&mut self, mailbox: &mut Mailbox) {
        self.drafts.drain(..).for_each(|draft| mailbox.release(draft.packet));
        self.notes = VecDeque::new();
        self.header_due = false;
    }
}
