//! The usual end of a short message: it is copied into the posted receive that it matches.

use std::collections::VecDeque;

use super::Protocol;
use super::completion::{Counts, Event};
use super::frame::Header;
use super::matcher::Posted;
use super::operation::Operation;
use super::peer::Peer;
use super::table::Changes;
use crate::buffer::{Part, Region};
use crate::envelope::{Envelope, Pattern};
use crate::{Rank, Status};

/// The parts of the protocol that this touches. With no others borrowed, a loop over a ring's
/// frames keeps them in registers.
pub(crate) struct Filler<'a> {
    from: Rank,
    peer: &'a mut Peer,
    ops: &'a mut [Operation],
    posted: &'a mut Posted,
    changes: &'a mut Changes,
    arrivals: &'a mut u64,
    counts: &'a mut Counts,
    completions: &'a mut VecDeque<Event>,
}

impl Protocol {
    /// For the messages of `from`. [`return_credit`](Self::return_credit) must follow.
    #[inline(always)]
    pub(super) fn filler(&mut self, from: Rank) -> Filler<'_> {
        let Self { peers, ops, posted, arrivals, counts, completions, .. } = self;
        let (peer, changes) = (&mut peers[from.index()], &mut ops.changes);
        Filler { from, peer, ops: &mut ops.all, posted, changes, arrivals, counts, completions }
    }

    /// The same, if there is such a rank and its next frame may begin a message.
    #[inline(always)]
    pub fn filler_if_between_messages(&mut self, from: Rank) -> Option<Filler<'_>> {
        self.peers.get(from.index())?.is_between_messages().then(|| self.filler(from))
    }
}

impl Filler<'_> {
    /// Takes a frame if it is a whole message whose receive has room for it. Then it gives whether
    /// no caller was waiting for that receive.
    #[inline(always)]
    pub fn take(&mut self, frame: &[u8]) -> Option<bool> {
        let (label, payload) = Header::read_eager(frame)?;
        let is_served = self.fill(&label.sent_by(self.from), Part::Bytes(payload)).ok()?;
        self.peer.messages_received += 1;
        Some(!is_served)
    }

    /// Takes a frame for a receive that has yet to be posted, if it would be that receive's at once.
    #[inline(always)]
    pub fn take_for(&mut self, pattern: &Pattern, buffer: &Region, frame: &[u8]) -> Option<Status> {
        let (label, payload) = Header::read_eager(frame)?;
        let envelope = label.sent_by(self.from);
        if !pattern.matches(&envelope)
            || self.posted.find(self.ops, &envelope).is_some()
            || !buffer.write_whole(Part::Bytes(payload))
        {
            return None;
        }
        self.peer.owe(label.len);
        self.peer.messages_received += 1;
        self.counts.finished = self.counts.finished.wrapping_add(1);
        Some(Status { source: self.from, tag: label.tag, len: label.len })
    }

    /// Finishes the receive that a message matches, and gives whether a caller was waiting for it.
    /// If that needs more than a copy, the error is its slot.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        envelope: &Envelope,
        payload: Part<'_>,
    ) -> Result<bool, Option<u32>> {
        let (slot, len) = (self.posted.find(self.ops, envelope).ok_or(None)?, payload.len());
        let op = &self.ops[slot as usize];
        if !(op.kind.takes_payload() && op.region.write_whole(payload)) {
            return Err(Some(slot));
        }
        self.posted.remove(self.ops, slot);
        let op = &mut self.ops[slot as usize];
        *self.arrivals += 1;
        self.changes.record_match(op, envelope, len, *self.arrivals);
        self.peer.owe(len);
        Ok(self.counts.finish(op) && self.counts.tell(op, self.completions))
    }
}
