//! The lanes to all peers in contact, and the choice of when their packets leave.
//!
//! The first few frames to a peer since the last poll leave at once, each in a packet of its own.
//! Later ones are a burst: they share packets, which leave when full or at the next poll.
#![forbid(unsafe_code)]

use nearwire_fabric::{Mailbox, Passage};

use super::lane::Lane;
use super::wire::packet::Note;
use crate::Rank;
use crate::transport::Class;

/// How many packets leave at once before frames count as a burst.
const UNPACKED: u32 = 3;

struct Contact {
    lane: Lane,
    /// Whether it is in [`Lanes::unsent`].
    listed: bool,
    /// Nothing more is sent.
    severed: bool,
    /// How many times it was flushed early since poll number `burst_began`.
    burst: u32,
    burst_began: u64,
}

pub(super) struct Lanes {
    /// By rank.
    contacts: Vec<Option<Box<Contact>>>,
    /// The ranks that have a contact.
    known: Vec<Rank>,
    /// The ranks whose lanes may have something to flush.
    unsent: Vec<Rank>,
    polls: u64,
    /// Lanes that have failed, with the reason, for the next tick to report.
    pub faults: Vec<(Rank, String)>,
}

impl Lanes {
    pub fn new(size: u32) -> Self {
        let contacts = (0..size).map(|_| None).collect();
        Self { contacts, known: Vec::new(), unsent: Vec::new(), polls: 0, faults: Vec::new() }
    }

    pub fn insert(&mut self, peer: Rank, lane: Lane) {
        let contact = Contact { lane, listed: false, severed: false, burst: 0, burst_began: 0 };
        self.contacts[peer.index()] = Some(Box::new(contact));
        self.known.push(peer);
        self.unsent.reserve(self.known.len());
    }

    #[inline]
    pub fn get(&self, peer: Rank) -> Option<&Lane> {
        Some(&self.contacts[peer.index()].as_ref()?.lane)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Rank) -> Option<&mut Lane> {
        Some(&mut self.contacts[peer.index()].as_mut()?.lane)
    }

    /// Changes a lane that is not severed, and remembers to flush it.
    #[inline]
    pub fn update(&mut self, peer: Rank, change: impl FnOnce(&mut Lane)) {
        if let Some(contact) = &mut self.contacts[peer.index()]
            && !contact.severed
        {
            change(&mut contact.lane);
            if contact.lane.has_unsent() && !std::mem::replace(&mut contact.listed, true) {
                self.unsent.push(peer);
            }
        }
    }

    /// Changes every lane that is not severed.
    pub fn update_all(&mut self, mut change: impl FnMut(&mut Lane)) {
        for index in 0..self.known.len() {
            self.update(self.known[index], &mut change);
        }
    }

    /// Gives every lane its [tick](Lane::tick).
    pub fn tick(&mut self, mailbox: &mut Mailbox) {
        for index in 0..self.known.len() {
            let (peer, mut lost) = (self.known[index], false);
            self.update(peer, |lane| lost = lane.tick());
            if lost {
                self.fail(mailbox, peer, "the network lost a packet from it".into());
            }
        }
        self.flush(mailbox);
    }

    /// Queues a note. It leaves with the next record to `peer`, or at the next flush.
    pub fn note(&mut self, peer: Rank, note: &Note) {
        self.update(peer, |lane| lane.note(note));
    }

    /// Has `fill` write a record of `len` bytes that holds `frames` frames, if there is room.
    #[inline]
    pub fn write(
        &mut self,
        mailbox: &mut Mailbox,
        peer: Rank,
        class: Class,
        (len, frames): (usize, u32),
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(contact) = self.contacts[peer.index()].as_mut().filter(|each| !each.severed)
        else {
            return false;
        };
        contact.lane.pack_notes(mailbox);
        let Some(room) = contact.lane.append(mailbox, class, len, frames) else { return false };
        fill(room);

        if contact.burst_began != self.polls {
            (contact.burst, contact.burst_began) = (0, self.polls);
        }
        // A peer may be waiting for a control frame, and nothing makes this rank poll again soon.
        if contact.burst < UNPACKED || class == Class::Control || contact.lane.is_ripe(mailbox) {
            contact.burst = contact.burst.saturating_add(1);
            self.flush_one(mailbox, peer);
        }
        self.update(peer, |_| {});
        true
    }

    /// Ends every burst.
    #[inline]
    pub fn begin_poll(&mut self) {
        self.polls += 1;
    }

    /// Whether anything waits for room, or for the provider to connect.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Hands the provider all that it will take. Returns whether it took anything.
    pub fn flush(&mut self, mailbox: &mut Mailbox) -> bool {
        let mut unsent = std::mem::take(&mut self.unsent);
        let mut moved = false;
        unsent.retain(|&peer| {
            moved |= self.flush_one(mailbox, peer);
            self.contacts[peer.index()].as_mut().is_some_and(|contact| {
                contact.listed = contact.lane.has_unsent();
                contact.listed
            })
        });
        // Lanes take turns at being first, or the early ones would take all the room that comes free.
        if !unsent.is_empty() {
            unsent.rotate_left(1);
        }
        self.unsent = unsent;
        moved
    }

    #[inline]
    fn flush_one(&mut self, mailbox: &mut Mailbox, peer: Rank) -> bool {
        let Some(lane) = self.get_mut(peer) else { return false };
        lane.flush(mailbox, peer.0).unwrap_or_else(|error| {
            self.fail(mailbox, peer, error.to_string());
            false
        })
    }

    /// Takes the end of a send that [`Lane::flush`] started.
    #[inline]
    pub fn sent(
        &mut self,
        mailbox: &mut Mailbox,
        token: u64,
        outcome: nearwire_fabric::Result<Passage>,
    ) {
        let peer = Rank((token >> 32) as u32);
        match (outcome, self.get_mut(peer)) {
            (Ok(passage), Some(lane)) => {
                lane.completed(token as u32, passage);
                self.update(peer, |_| {});
            }
            (Ok(_), None) => {}
            (Err(error), _) => self.fail(mailbox, peer, error.to_string()),
        }
    }

    /// Gives a peer up, because packets to or from it may have been lost.
    #[cold]
    pub fn fail(&mut self, mailbox: &mut Mailbox, peer: Rank, reason: String) {
        self.sever(mailbox, peer);
        if self.faults.iter().all(|&(failed, _)| failed != peer) {
            self.faults.push((peer, reason));
        }
    }

    /// Sends nothing more to `peer`.
    pub fn sever(&mut self, mailbox: &mut Mailbox, peer: Rank) {
        if let Some(contact) = &mut self.contacts[peer.index()] {
            contact.severed = true;
            contact.lane.discard_unsent(mailbox);
        }
    }

    /// The peers that lack some record which may still reach them.
    pub fn unsettled(&self) -> impl Iterator<Item = Rank> {
        self.known.iter().copied().filter(|peer| {
            let contact = self.contacts[peer.index()].as_ref();
            contact.is_some_and(|contact| !contact.severed && !contact.lane.is_settled())
        })
    }
}
