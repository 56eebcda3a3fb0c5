//! An adapter's packets: the shared pool, and a send queue for each peer in contact.
//!
//! A record leaves at once, in a packet of its own, unless over a hundred to its peer are
//! unfinished. Then records come faster than the network takes them, and they share
//! a packet, which leaves when it is full or at the next poll.
#![forbid(unsafe_code)]

pub(super) mod connection;
pub(super) mod send_queue;
pub(super) mod sequence;

use nearwire_fabric::{Mailbox, Offer, Options, Packet, Pool, Sent};

use self::send_queue::{SendQueue, Traits};
use self::sequence::Arrival;
use super::tcp::Streams;
use super::wire::packet::{Header, Outgoing};
use crate::Rank;
use crate::transport::{Class, Job};

/// A packet that has arrived.
pub(super) enum Incoming<'a> {
    /// Through the provider, with this length.
    Pooled(&'a Packet, usize),
    /// On a stream, before the provider had connected.
    Streamed(&'a [u8]),
}

impl Incoming<'_> {
    #[inline]
    pub fn bytes<'a>(&'a self, mailbox: &'a Mailbox) -> &'a [u8] {
        match *self {
            Self::Pooled(packet, len) => &mailbox.bytes(packet)[..len],
            Self::Streamed(bytes) => bytes,
        }
    }
}

struct Contact {
    queue: SendQueue,
    /// Whether it is in [`Packets::unsent`].
    listed: bool,
    /// Nothing more is sent.
    severed: bool,
}

pub(super) struct Packets {
    pub mailbox: Mailbox,
    /// By rank.
    contacts: Vec<Option<Box<Contact>>>,
    /// The ranks that have a contact.
    pub known: Vec<Rank>,
    /// The ranks whose queues may have something to flush.
    unsent: Vec<Rank>,
    traits: Traits,
    /// The peers to ask for a handshake.
    pub unconnected: Vec<Rank>,
    /// The peers that wait for an acknowledgement, which an answer may yet carry.
    owed: Vec<Rank>,
    /// Whether the pool has had a free packet since the last tick.
    pool_had_room: bool,
    /// Queues that have failed, with the reason, for the next tick to report.
    pub faults: Vec<(Rank, String)>,
}

impl Packets {
    pub fn new(offer: &Offer, job: &Job) -> nearwire_fabric::Result<Self> {
        let (traits, packet_len) = (Traits::of(offer), offer.profile().packet_len);
        let options = Options { peers: job.size as usize, job: job.id };
        let mailbox = Mailbox::open(offer, options, Pool { packet_len, receives: 64, sends: 64 })?;
        let contacts = (0..job.size).map(|_| None).collect();
        let (known, unsent, unconnected, owed, faults) = Default::default();
        Ok(Self {
            mailbox,
            contacts,
            known,
            unsent,
            traits,
            owed,
            unconnected,
            pool_had_room: true,
            faults,
        })
    }

    pub fn max_record(&self) -> usize {
        self.mailbox.pool().packet_len - Header::LEN
    }

    /// Makes the queue to `peer`, whose endpoint is called `name`.
    #[cold]
    pub fn open(&mut self, peer: Rank, name: &[u8], job: &Job) -> Result<(), String> {
        let address = self.mailbox.insert(name).map_err(|error| error.to_string())?;
        let Job { key, rank: source, .. } = *job;
        let header =
            Header { key, source, sequence: 0, acknowledged: 0, urgent: false, trailing: false };
        let queue = SendQueue::new(peer, address, header, self.traits);
        self.contacts[peer.index()] =
            Some(Box::new(Contact { queue, listed: false, severed: false }));
        self.known.push(peer);
        self.unsent.reserve(self.known.len());
        Ok(())
    }

    #[inline]
    pub fn get(&self, peer: Rank) -> Option<&SendQueue> {
        Some(&self.contacts[peer.index()].as_ref()?.queue)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Rank) -> Option<&mut SendQueue> {
        Some(&mut self.contacts[peer.index()].as_mut()?.queue)
    }

    #[inline]
    pub fn in_flight(&self, peer: Rank) -> u64 {
        self.get(peer).map_or(0, SendQueue::in_flight)
    }

    /// The number of the next packet from `peer`.
    pub fn expected(&self, peer: Rank) -> Option<u32> {
        Some(self.get(peer)?.inbox.expected())
    }

    /// Changes a queue that is not severed, and remembers to flush it.
    #[inline]
    pub fn update(&mut self, peer: Rank, change: impl FnOnce(&mut SendQueue)) {
        if let Some(contact) = &mut self.contacts[peer.index()]
            && !contact.severed
        {
            change(&mut contact.queue);
            if contact.queue.has_unsent() && !std::mem::replace(&mut contact.listed, true) {
                self.unsent.push(peer);
            }
        }
    }

    /// Asks every peer to acknowledge everything at once, from now on.
    pub fn urge(&mut self) {
        (0..self.known.len()).for_each(|index| self.update(self.known[index], SendQueue::urge));
    }

    /// Gives every queue its [tick](SendQueue::tick).
    pub fn tick(&mut self) {
        // Peers that do not poll hold every packet. If memory is refused, the others wait for them.
        if !std::mem::take(&mut self.pool_had_room) && self.mailbox.available() == 0 {
            let _ = self.mailbox.add_sends(self.mailbox.pool().sends);
        }
        for index in 0..self.known.len() {
            let (peer, mut lost) = (self.known[index], false);
            self.update(peer, |queue| lost = queue.tick());
            if lost {
                self.fail(peer, "the network lost a packet from it".into());
            }
        }
    }

    /// Takes a record, if there is room.
    #[inline]
    pub fn write(
        &mut self,
        streams: &mut Streams,
        peer: Rank,
        class: Class,
        record: &Outgoing<'_>,
    ) -> bool {
        // Room that has come free goes first to the queues that wait for it. An error shows again
        // at the next poll.
        if self.get(peer).is_some_and(SendQueue::is_backed_up) && self.progress() == Ok(true) {
            self.flush(streams);
        }
        let Self { contacts, mailbox, .. } = self;
        let Some(contact) = contacts[peer.index()].as_mut().filter(|each| !each.severed) else {
            return false;
        };
        let queue = &mut contact.queue;
        let frames = record.is_frame.into();
        // A frame may rely on the notes before it.
        let Some(room) = queue
            .pack_notes(mailbox)
            .and_then(|()| queue.append(mailbox, class, record.len(), frames))
        else {
            return false;
        };
        record.write(room);
        // A peer may be waiting for a control frame, and nothing makes this rank poll again soon.
        if !queue.is_backed_up() || class == Class::Control || queue.is_ripe(mailbox) {
            self.flush_one(streams, peer);
        }
        self.update(peer, |_| {});
        true
    }

    /// Whether anything waits for room, or for the provider to connect.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Hands the provider all that it will take. Returns whether anything moved.
    pub fn flush(&mut self, streams: &mut Streams) -> bool {
        let mut unsent = std::mem::take(&mut self.unsent);
        let mut moved = false;
        unsent.retain(|&peer| {
            moved |= self.flush_one(streams, peer);
            self.contacts[peer.index()].as_mut().is_some_and(|contact| {
                contact.listed = !contact.severed && contact.queue.has_unsent();
                contact.listed
            })
        });
        // Queues take turns at being first, or early ones would take all the free room.
        if !unsent.is_empty() {
            unsent.rotate_left(1);
        }
        self.unsent = unsent;
        moved
    }

    #[inline]
    fn flush_one(&mut self, streams: &mut Streams, peer: Rank) -> bool {
        let Some(contact) = &mut self.contacts[peer.index()] else { return false };
        let flushed = contact.queue.flush(&mut self.mailbox, streams);
        if contact.queue.connection.take_wish() {
            self.unconnected.push(peer);
        }
        flushed.map_err(|error| self.fail(peer, error.to_string())) == Ok(true)
    }

    /// Has the provider connect to `peer`, which has promised to poll meanwhile.
    pub fn connect(&mut self, streams: &mut Streams, peer: Rank) {
        if let Some(contact) = self.contacts[peer.index()].as_mut().filter(|it| !it.severed)
            && let Err(error) = contact.queue.connect(&mut self.mailbox, streams)
        {
            self.fail(peer, error.to_string());
        }
        self.update(peer, |_| {});
    }

    /// Lets the provider make progress, and takes the sends that have ended. Returns whether any had.
    #[inline]
    pub fn progress(&mut self) -> nearwire_fabric::Result<bool> {
        self.mailbox.progress()?;
        let mut moved = false;
        while let Some(Sent { packet, token, outcome }) = self.mailbox.next_sent() {
            let peer = Rank((token >> 32) as u32);
            match (outcome, &mut self.contacts[peer.index()]) {
                (Ok(()), Some(contact)) => {
                    contact.queue.completed(&mut self.mailbox, token as u32, packet);
                    self.update(peer, |_| {});
                }
                (outcome, _) => {
                    self.mailbox.release(packet);
                    outcome.unwrap_or_else(|error| self.fail(peer, error.to_string()));
                }
            }
            moved = true;
        }
        self.pool_had_room |= self.mailbox.available() > 0;
        Ok(moved)
    }

    /// Has `deliver` take the records of a packet, and of those that waited for it, when their turn
    /// comes. `None` if the packet makes no sense.
    #[inline]
    pub fn accept(
        &mut self,
        header: Header,
        packet: &Incoming<'_>,
        mut deliver: impl FnMut(&[u8]) -> Option<()>,
    ) -> Option<()> {
        let records = &packet.bytes(&self.mailbox)[Header::LEN..];
        let queue = &mut self.contacts[header.source.index()].as_mut()?.queue;
        queue.acknowledged(header.acknowledged);
        if header.trailing {
            queue.inbox.sent_before(header.sequence);
        }
        if !records.is_empty() {
            match queue.inbox.arrive(header.sequence, records) {
                Arrival::Due => deliver(records)?,
                Arrival::Early | Arrival::Repeated => {}
                Arrival::Impossible => return None,
            }
            while let Some(records) = queue.inbox.take_due() {
                deliver(&records)?;
            }
            if self.traits.profile.completes_early && self.owed.last() != Some(&header.source) {
                self.owed.push(header.source);
            }
        }
        self.update(header.source, |queue| {
            if queue.inbox.owes_report(header.urgent) {
                queue.acknowledge_soon();
            }
        });
        Some(())
    }

    /// Acknowledges what earlier polls have delivered, to peers whose sends complete only then.
    #[inline]
    pub fn acknowledge_owed(&mut self) {
        while let Some(peer) = self.owed.pop() {
            self.update(peer, |queue| {
                if queue.inbox.unreported() > 0 {
                    queue.acknowledge_soon();
                }
            });
        }
    }

    /// Frees kept packets, or sends them again. It is for a poll that has read the acknowledgements.
    #[inline]
    pub fn resolve_kept(&mut self, streams: &mut Streams) -> bool {
        self.unsent.iter().fold(false, |moved, peer| {
            let contact = self.contacts[peer.index()].as_mut();
            moved | contact.is_some_and(|it| it.queue.resolve_kept(&mut self.mailbox, streams))
        })
    }

    /// Half a packet from a lost host can keep a receive buffer for ever.
    pub fn replace_receive(&mut self, lost: Rank) {
        if self.get(lost).is_some() {
            let _ = self.mailbox.add_receives(1);
        }
    }

    /// Gives a peer up, because packets to or from it may have been lost.
    #[cold]
    pub fn fail(&mut self, peer: Rank, reason: String) {
        self.sever(peer);
        if self.faults.iter().all(|&(failed, _)| failed != peer) {
            self.faults.push((peer, reason));
        }
    }

    /// Sends nothing more to `peer`.
    pub fn sever(&mut self, peer: Rank) {
        if let Some(contact) = &mut self.contacts[peer.index()] {
            contact.severed = true;
            contact.queue.discard_unsent(&mut self.mailbox);
        }
    }

    /// The peers that lack some record which may still reach them.
    pub fn unsettled(&self) -> impl Iterator<Item = Rank> {
        self.known.iter().copied().filter(|peer| {
            let contact = self.contacts[peer.index()].as_ref();
            contact.is_some_and(|contact| !contact.severed && !contact.queue.is_settled())
        })
    }
}
