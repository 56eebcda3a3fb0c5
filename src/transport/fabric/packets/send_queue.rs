//! The packets on their way to one peer.
//!
//! Records go into the newest packet until the provider takes it, and a packet gets its header only
//! then. A queue holds a bounded number of the pool's packets, so a peer that does not poll cannot
//! starve the others.
//!
//! Packets go on the stream until the provider has connected. If it completes them early, they are
//! kept until the peer acknowledges them, and go on the stream as well if the peer is busy. Either
//! way, a frame that no longer counts as in flight does not depend on this process.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use nearwire_fabric::{Address, Mailbox, Offer, Packet, Profile};

use super::connection::Connection;
use super::sequence::{Inbox, WINDOW, Window};
use crate::Rank;
use crate::transport::Class;
use crate::transport::fabric::tcp::Streams;
use crate::transport::fabric::wire::packet::{Header, Note, Outgoing};

/// How many full packets data may hold at first. Control frames may hold one more, and an
/// acknowledgement another.
pub(crate) const PACKETS_FOR_DATA: usize = 16;

/// The least that a packet counts for in that share, in bytes.
const LIGHTEST: usize = 1 << 10;

/// While fewer packets than this are unfinished, a record does not wait for others.
pub(crate) const UNPACKED: usize = 112;

/// The pool grows to this many packets for the sake of speed.
const ROOMY_POOL: usize = 1024;

/// What a queue needs to know of the provider.
#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub profile: Profile,
    /// The longest packet to inject. That gives no completion, so an acknowledgement must serve.
    max_inject: Option<usize>,
}

impl Traits {
    pub fn of(offer: &Offer) -> Self {
        let profile = offer.profile();
        Self { profile, max_inject: profile.completes_early.then(|| offer.max_inject()) }
    }

    fn first_share(&self) -> usize {
        PACKETS_FOR_DATA.min(self.profile.most_packets)
    }
}

/// A packet that the provider does not have yet.
struct Draft {
    packet: Packet,
    len: usize,
    frames: u32,
}

/// A packet that is under way, or that follows one which is.
struct Posted {
    /// The sequence number after this packet.
    end: u32,
    /// How many frames in it still count as in flight.
    frames: u32,
    len: usize,
    place: Place,
}

enum Place {
    Provider,
    /// The provider has completed it early.
    Kept(Packet),
    Stream,
    Left,
    /// It may never arrive, and its peer has been given up.
    Abandoned,
}

pub(crate) struct SendQueue {
    peer: Rank,
    address: Address,
    traits: Traits,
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
    pub(super) connection: Connection,
    /// How many full packets data may hold, and whether it has wanted more since the last tick.
    share: usize,
    limited: bool,
    /// What `posted` counts for in that share, in bytes.
    held: usize,
    /// How many in `posted` are kept, and whether any waits for the stream to send it.
    kept: usize,
    streaming: bool,
    pub inbox: Inbox,
}

impl SendQueue {
    pub(super) fn new(peer: Rank, address: Address, header: Header, traits: Traits) -> Self {
        Self {
            peer,
            address,
            traits,
            header,
            drafts: VecDeque::new(),
            posted: VecDeque::new(),
            retired: 0,
            notes: VecDeque::new(),
            window: Window::new(),
            in_flight: 0,
            header_due: false,
            connection: Connection::new(traits.profile.connect_blocks),
            held: 0,
            kept: 0,
            share: traits.first_share(),
            limited: false,
            streaming: false,
            inbox: Inbox::new(),
        }
    }

    /// How many of the latest frames are neither transmitted nor acknowledged.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// Whether [`Self::flush`] or [`Self::resolve_kept`] has anything to do.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.drafts.is_empty()
            || !self.notes.is_empty()
            || self.header_due
            || self.streaming
            || self.kept > 0
    }

    /// Whether the peer has every record.
    pub fn is_settled(&self) -> bool {
        let empty = |draft: &Draft| draft.len == Header::LEN;
        self.window.unacknowledged() == 0 && self.notes.is_empty() && self.drafts.iter().all(empty)
    }

    /// Whether so many packets are unfinished that the next should wait for more records.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        // Some of those posted may have arrived, and only wait to be freed.
        self.posted.len() >= UNPACKED && self.in_flight >= UNPACKED as u64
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
            self.begin_draft(mailbox, len, usize::from(class == Class::Control))?;
        }
        let draft = self.drafts.back_mut()?;
        let start = draft.len;
        draft.len += len;
        draft.frames += frames;
        self.in_flight += u64::from(frames);
        Some(&mut mailbox.bytes_mut(&draft.packet)[start..draft.len])
    }

    #[inline]
    fn begin_draft(&mut self, mailbox: &mut Mailbox, len: usize, extra: usize) -> Option<()> {
        let pool = mailbox.pool();
        if self.drafts.len() + self.held.div_ceil(pool.packet_len) >= self.share + extra {
            self.limited = true;
            return None;
        }
        // Neither a burst of short records nor a share that has grown may come out of the others'.
        let wants_more = self.share > PACKETS_FOR_DATA || len < LIGHTEST && self.held > 0;
        if mailbox.available() == 0 && wants_more && pool.sends < ROOMY_POOL {
            let _ = mailbox.add_sends(pool.sends);
        }
        self.drafts.push_back(Draft { packet: mailbox.take()?, len: Header::LEN, frames: 0 });
        Some(())
    }

    /// Queues a note, which is never refused.
    pub fn note(&mut self, note: &Note) {
        self.notes.push_back(note.encode());
    }

    /// Moves queued notes into packets. `None` if there is no room for them all.
    #[inline]
    pub fn pack_notes(&mut self, mailbox: &mut Mailbox) -> Option<()> {
        while let Some(len) = self.notes.front().map(Vec::len) {
            self.append(mailbox, Class::Control, len, 0)?.copy_from_slice(&self.notes.pop_front()?);
        }
        Some(())
    }

    /// Has the next flush acknowledge what has arrived.
    pub fn acknowledge_soon(&mut self) {
        self.header_due = true;
    }

    /// Acknowledges all that has arrived, so that a peer which closes later need not wait, and
    /// reminds a silent peer of what was sent. Returns whether a packet to this rank was lost.
    pub fn tick(&mut self) -> bool {
        self.notes.shrink_to(16);
        if !std::mem::take(&mut self.limited) {
            self.share = self.traits.first_share().max(self.share / 2);
        }
        self.connection.tick();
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
            self.begin_draft(mailbox, 0, 2);
        }
        let mut moved = false;
        while let Some(Draft { packet, len, frames }) = self.drafts.pop_front() {
            let (sequence, acknowledged) = (self.window.next(), self.inbox.expected());
            let trailing = self.posted.is_empty();
            let header = Header { sequence, acknowledged, trailing, ..self.header };
            mailbox.bytes_mut(&packet)[..Header::LEN].copy_from_slice(&header.encode());
            let place = match self.post(mailbox, packet, len)? {
                Ok(place) => place,
                Err(packet) if self.stream(&mailbox.bytes(&packet)[..len], streams) => {
                    mailbox.release(packet);
                    Place::Stream
                }
                Err(packet) => {
                    self.drafts.push_front(Draft { packet, len, frames });
                    break;
                }
            };
            self.window.advance(len - Header::LEN);
            self.held += len.max(LIGHTEST);
            self.posted.push_back(Posted { end: self.window.next(), frames, len, place });
            self.inbox.mark_reported();
            (self.header_due, moved) = (false, true);
        }
        if self.streaming && streams.in_flight(self.peer) == 0 {
            let streamed = self.posted.iter_mut().filter(|it| matches!(it.place, Place::Stream));
            streamed.for_each(|posted| posted.place = Place::Left);
            self.retire();
            (self.streaming, moved) = (false, true);
        }
        Ok(moved)
    }

    /// Gives the provider a packet, or gives that back if the provider cannot have it yet.
    #[inline]
    fn post(
        &mut self,
        mailbox: &mut Mailbox,
        packet: Packet,
        len: usize,
    ) -> nearwire_fabric::Result<Result<Place, Packet>> {
        let place = if !self.connection.is_usable() {
            return Ok(Err(packet));
        } else if self.traits.max_inject.is_some_and(|most| len <= most) {
            match mailbox.inject(&packet, len, self.address) {
                Ok(true) => self.kept += 1,
                Ok(false) => return Ok(Err(packet)),
                Err(error) => {
                    mailbox.release(packet);
                    return Err(error);
                }
            }
            Place::Kept(packet)
        } else {
            let ordinal = self.retired.wrapping_add(self.posted.len() as u32);
            let token = u64::from(self.peer.0) << 32 | u64::from(ordinal);
            if let Some(packet) = mailbox.send(packet, len, self.address, token)? {
                return Ok(Err(packet));
            }
            Place::Provider
        };
        self.connection.provider_took_one();
        Ok(Ok(place))
    }

    /// Sends a packet on the stream, if the provider is no way for it now. Returns whether it did.
    #[cold]
    fn stream(&mut self, packet: &[u8], streams: &mut Streams) -> bool {
        let taken = self.connection.gives_way_to_stream()
            && streams.write(self.peer, Class::Data, &Outgoing::packet(packet));
        self.streaming |= taken;
        taken
    }

    /// Frees the kept packets that have arrived, and sends the others on the stream if they have
    /// waited too long. Returns whether it did either.
    pub fn resolve_kept(&mut self, mailbox: &mut Mailbox, streams: &mut Streams) -> bool {
        let before = self.kept;
        if before == 0 {
            return false;
        }
        for index in 0..self.posted.len() {
            let Posted { end, len, ref place, .. } = self.posted[index];
            let Place::Kept(packet) = place else { continue };
            let next = if len == Header::LEN || self.window.has_arrived(end) {
                Place::Left
            } else if self.connection.is_overdue()
                && streams.write(
                    self.peer,
                    Class::Data,
                    &Outgoing::packet(&mailbox.bytes(packet)[..len]),
                )
            {
                self.streaming = true;
                Place::Stream
            } else {
                break;
            };
            self.let_go(mailbox, index, next);
        }
        self.retire();
        self.kept < before
    }

    /// Moves a packet to the `next` place, and frees its buffer if that was kept.
    fn let_go(&mut self, mailbox: &mut Mailbox, index: usize, next: Place) {
        if let Place::Kept(packet) = std::mem::replace(&mut self.posted[index].place, next) {
            mailbox.release(packet);
            self.kept -= 1;
        }
    }

    /// Has the provider connect now, while the peer polls, by giving it a packet.
    pub fn connect(
        &mut self,
        mailbox: &mut Mailbox,
        streams: &mut Streams,
    ) -> nearwire_fabric::Result<bool> {
        let before = std::mem::replace(&mut self.connection, Connection::Pending(None));
        self.header_due = true;
        let flushed = self.flush(mailbox, streams);
        if let Connection::Pending(_) = self.connection {
            self.connection = before;
        }
        flushed
    }

    /// Notes that the provider has completed the packet whose token ends in `ordinal`.
    #[inline]
    pub fn completed(&mut self, mailbox: &mut Mailbox, ordinal: u32, packet: Packet) {
        match self
            .posted
            .get_mut(ordinal.wrapping_sub(self.retired) as usize)
            .map(|it| &mut it.place)
        {
            Some(place @ Place::Provider) if self.traits.profile.completes_early => {
                *place = Place::Kept(packet);
                self.kept += 1;
                return;
            }
            Some(place @ Place::Provider) => *place = Place::Left,
            _ => {}
        }
        mailbox.release(packet);
        self.retire();
    }

    /// Notes that the peer has everything before `number`.
    #[inline]
    pub fn acknowledged(&mut self, number: u32) {
        let before = self.window.unacknowledged();
        self.window.acknowledge(number);
        if self.window.unacknowledged() < before {
            self.connection.acknowledged();
            self.retire();
        }
    }

    /// An acknowledgement counts as well as a completion, which some providers give only with help
    /// from a peer that may have closed since.
    #[inline]
    fn retire(&mut self) {
        for posted in &mut self.posted {
            if !(matches!(posted.place, Place::Left) || self.window.has_arrived(posted.end)) {
                break;
            }
            self.in_flight -= u64::from(std::mem::take(&mut posted.frames));
        }
        while let Some(&Posted { len, place: Place::Left, .. }) = self.posted.front() {
            // As in TCP's slow start, the share doubles with each round trip in which it is used up.
            if self.limited && 2 * self.held >= self.share * self.traits.profile.packet_len {
                self.share = self.traits.profile.most_packets.min(self.share + 1);
            }
            self.posted.pop_front();
            self.held -= len.max(LIGHTEST);
            self.retired = self.retired.wrapping_add(1);
        }
    }

    /// Gives up whatever the provider does not have. Its frames stay in flight for ever.
    pub fn discard_unsent(&mut self, mailbox: &mut Mailbox) {
        self.drafts.drain(..).for_each(|draft| mailbox.release(draft.packet));
        if self.traits.profile.completes_early {
            (0..self.posted.len()).for_each(|index| self.let_go(mailbox, index, Place::Abandoned));
        }
        self.notes = VecDeque::new();
        self.header_due = false;
    }
}
