//! A transport that does nothing by itself: frames and placements wait until a test moves them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use crate::transport::{
    Awaited, Class, Events, Frame, Link, MAX_FRAME_HEADER, Nap, Placement, Transport,
};
use crate::{Rank, Result};

pub struct Wire {
    link: Link,
    /// How many data frames a lane takes. One more may be a control frame.
    room: usize,
    /// One for each rank that has been connected to.
    pub lanes: BTreeMap<Rank, Lane>,
    pub placements: Vec<Placement>,
    /// The tokens of those that were sent ahead, and the payloads of peers that have been declined.
    pub ahead: Vec<u64>,
    declined: Vec<(Rank, u64)>,
}

#[derive(Default)]
pub struct Lane {
    pub frames: VecDeque<Vec<u8>>,
    /// How many of the latest frames have not been reported as transmitted.
    pub untransmitted: u64,
}

impl Wire {
    pub fn new(size: u32, budget: u64, instant: bool, room: usize) -> Self {
        let place_from = if instant { usize::MAX } else { 300 };
        let link = Link {
            allowance: crate::protocol::allowance(budget, size),
            max_payload: 128,
            instant,
            shares_memory: false,
            place_from,
        };
        Self {
            link,
            room,
            lanes: BTreeMap::new(),
            placements: Vec::new(),
            ahead: Vec::new(),
            declined: Vec::new(),
        }
    }

    /// Takes the oldest frame that is on its way to `peer`.
    #[cfg(test)]
    pub fn take_frame(&mut self, peer: Rank) -> Option<Vec<u8>> {
        self.lanes.get_mut(&peer)?.frames.pop_front()
    }

    /// Fills `target`, which `peer` has placed, if this side is ready. Returns this side's token.
    #[cfg(test)]
    pub fn fill(&mut self, peer: Rank, target: &Placement) -> Option<u64> {
        let nth = self.placements.iter().position(|it| !it.incoming && it.key == target.key)?;
        if self.ahead.contains(&target.key)
            && self.placements[nth].buffer.len() != target.buffer.len()
        {
            return None;
        }
        let source = self.placements.remove(nth);
        self.ahead.retain(|&token| token != source.token);
        assert_eq!((source.peer, source.buffer.len()), (peer, target.buffer.len()));
        // SAFETY: both buffers are lent to the transports until they are reported, which is later.
        unsafe { source.buffer.cast::<u8>().copy_to(target.buffer.cast(), source.buffer.len()) };
        Some(source.token)
    }

    /// Whether any transfer is under way. One that is ahead is not, until it is matched.
    #[cfg(test)]
    pub fn is_placing(&self) -> bool {
        self.placements.len() > self.ahead.len() || !self.declined.is_empty()
    }

    /// Takes back what this rank, `me`, has sent ahead to `peer` in vain. Returns the tokens.
    #[cfg(test)]
    pub fn take_unwanted(&mut self, me: Rank, peer: Rank, theirs: &mut Self) -> Vec<u64> {
        let is_unwanted = |sent: &&Placement| {
            let is_shorter = |it: &Placement| {
                (it.peer, it.key, it.incoming) == (me, sent.key, true)
                    && it.buffer.len() < sent.buffer.len()
            };
            sent.peer == peer
                && self.ahead.contains(&sent.token)
                && (theirs.declined.contains(&(me, sent.key))
                    || theirs.placements.iter().any(is_shorter))
        };
        let tokens: Vec<_> =
            self.placements.iter().filter(is_unwanted).map(|it| it.token).collect();
        theirs.declined.retain(|&(from, _)| from != me);
        tokens.iter().for_each(|&token| self.recall(token));
        tokens
    }
}

/// Delivers a frame as a stream does that has read its header and `cut` bytes more, and then `cut`
/// again. It comes whole if it is no longer than that.
pub fn deliver(events: &mut impl Events, from: Rank, frame: &[u8], cut: usize) {
    let (start, mut rest) = frame.split_at(frame.len().min(MAX_FRAME_HEADER + cut));
    let header = (!rest.is_empty()).then(|| events.begin_frame(from, start, rest.len()));
    let Some(header) = header.flatten() else { return events.frame(from, frame) };
    events.fill_frame(from, &header, rest.len(), &mut |room| {
        let filled =
            rest.split_off(..cut.min(room.len())).expect("the room is as long as the rest");
        room[..filled.len()].copy_from_slice(filled);
        filled.len()
    });
    if !rest.is_empty() {
        events.frame(from, &[&header, rest].concat());
    }
}

impl Transport for Wire {
    fn connect(&mut self, peer: Rank) -> Result<Link> {
        self.lanes.entry(peer).or_default();
        Ok(self.link)
    }

    fn host(&mut self, _: Rank) -> Arc<str> {
        "simulated".into()
    }

    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool {
        let lane = self.lanes.get_mut(&peer).expect("a send follows a connect");
        if lane.frames.len() >= self.room + usize::from(class == Class::Control) {
            return false;
        }
        let mut bytes = vec![0xee; frame.len()];
        frame.write(&mut bytes);
        lane.frames.push_back(bytes);
        lane.untransmitted += u64::from(!self.link.instant);
        true
    }

    fn fragment(&self, _: Rank, len: usize) -> usize {
        (len / 4).max(64)
    }

    fn room_to_carry(&mut self, peer: Rank, len: usize) -> Option<usize> {
        (!self.link.instant).then(|| len.min(200 / (1 + self.lanes[&peer].frames.len())))
    }

    fn in_flight(&self, peer: Rank) -> u64 {
        self.lanes[&peer].untransmitted
    }

    unsafe fn place(&mut self, placement: Placement) {
        self.placements.push(placement);
    }

    /// Takes about half of the payloads.
    unsafe fn send_ahead(&mut self, placement: Placement) -> bool {
        let takes = placement.buffer.len().count_ones().is_multiple_of(2);
        self.placements.extend(takes.then_some(placement));
        self.ahead.extend(takes.then_some(placement.token));
        takes
    }

    fn decline(&mut self, peer: Rank, key: u64) {
        self.declined.extend((!self.link.instant).then_some((peer, key)));
    }

    fn recall(&mut self, token: u64) {
        self.ahead.retain(|&ahead| ahead != token);
        self.placements.retain(|placement| placement.token != token);
    }

    fn poll(&mut self, _: &mut impl Events) -> bool {
        false
    }

    fn tick(&mut self, _: Instant, _: &Awaited, _: &mut impl Events) {}

    fn prepare_nap(&mut self) -> Option<Nap> {
        None
    }

    fn settled(&mut self) -> bool {
        true
    }

    fn close(&mut self) {}
}
