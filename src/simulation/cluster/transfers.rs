//! The simulated network's zero-copy transfers. Each moves in pieces, as its receiver polls, so a
//! buffer that is freed before it has been recalled is really read or written.

use fastrand::Rng;

use crate::Rank;
use crate::transport::ZeroCopy;

/// A transfer fails at one in this many of its pieces.
const PIECES_PER_FAILURE: u32 = 16;

pub struct Transfers {
    rng: Rng,
    sides: Vec<Side>,
    last_tag: u64,
}

/// One of the two buffers of a transfer.
struct Side {
    owner: Rank,
    placement: ZeroCopy,
    tag: u64,
    is_incoming: bool,
    copied: usize,
    /// Once the transfer has ended, whether all of the payload has arrived.
    is_whole: Option<bool>,
}

// SAFETY: whoever places a buffer keeps it valid for every thread, and only one thread runs at a time.
unsafe impl Send for Side {}

impl Transfers {
    pub fn new(rng: Rng) -> Self {
        Self { rng, sides: Vec::new(), last_tag: 0 }
    }

    /// Returns the transfer's tag.
    ///
    /// # Safety
    /// The buffer stays valid until its transfer is taken as ended, recalled or forgotten.
    pub unsafe fn post_zero_copy(
        &mut self,
        owner: Rank,
        placement: ZeroCopy,
        receivers_tag: Option<u64>,
    ) -> u64 {
        self.last_tag += 1;
        let (tag, is_incoming) = (receivers_tag.unwrap_or(self.last_tag), receivers_tag.is_none());
        let has_lost_receiver = !is_incoming && self.sides.iter().all(|side| side.tag != tag);
        let is_whole = has_lost_receiver.then_some(false);
        self.sides.push(Side { owner, placement, tag, is_incoming, copied: 0, is_whole });
        tag
    }

    /// Takes a buffer back, which fails its transfer. Returns the rank at the other end.
    pub fn cancel_zero_copy(&mut self, owner: Rank, token: u64) -> Option<Rank> {
        let is_it = |side: &Side| (side.owner, side.placement.token) == (owner, token);
        let side = self.sides.remove(self.sides.iter().position(is_it)?);
        self.end(side.tag, false);
        Some(side.placement.peer)
    }

    /// Takes back every buffer that `owner` has placed for `peer`.
    pub fn forget(&mut self, owner: Rank, peer: Rank) {
        self.sides.retain(|side| (side.owner, side.placement.peer) != (owner, peer));
    }

    /// Copies a piece of the oldest transfer between two ranks, and returns whether there was one.
    pub fn advance(&mut self, from: Rank, to: Rank) -> bool {
        let pair = self.under_way(to).find(|&(source, _)| self.sides[source].owner == from);
        let Some((source, target)) = pair else { return false };
        let (source, target) = (self.sides[source].placement.buffer, &mut self.sides[target]);
        assert_eq!(source.len(), target.placement.buffer.len(), "the two sides' lengths");
        let (at, tag) = (target.copied, target.tag);
        let len = self.rng.usize(1..=source.len()).min(source.len() - at);
        // SAFETY: both buffers are valid while they are placed, and the piece lies within each.
        unsafe {
            source.cast::<u8>().add(at).copy_to(target.placement.buffer.cast().add(at), len);
        }
        target.copied += len;
        let is_whole = target.copied == source.len();
        if is_whole || self.rng.u32(..PIECES_PER_FAILURE) == 0 {
            self.end(tag, is_whole);
        }
        true
    }

    /// The tokens of `owner`'s transfers that have ended, each with whether it is whole.
    pub fn take_ended(&mut self, owner: Rank) -> Vec<(u64, bool)> {
        let ended = self.sides.extract_if(.., |it| it.owner == owner && it.is_whole.is_some());
        ended.map(|side| (side.placement.token, side.is_whole == Some(true))).collect()
    }

    pub fn needs_poll(&self, owner: Rank) -> bool {
        self.under_way(owner).next().is_some()
            || self.sides.iter().any(|side| side.owner == owner && side.is_whole.is_some())
    }

    /// The indices of the source and the target of each transfer to `receiver` that can move.
    fn under_way(&self, receiver: Rank) -> impl Iterator<Item = (usize, usize)> {
        let open = || self.sides.iter().enumerate().filter(|(_, side)| side.is_whole.is_none());
        let targets = open().filter(move |(_, side)| side.owner == receiver && side.is_incoming);
        targets.filter_map(move |(nth, target)| {
            let source = open().find(|(_, side)| side.tag == target.tag && !side.is_incoming)?;
            Some((source.0, nth))
        })
    }

    fn end(&mut self, tag: u64, is_whole: bool) {
        for side in self.sides.iter_mut().filter(|side| side.tag == tag) {
            side.is_whole.get_or_insert(is_whole);
        }
    }
}
