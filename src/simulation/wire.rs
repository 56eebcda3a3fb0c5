//! A transport that does nothing by itself: frames and placements wait until a test moves them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use crate::buffer::Region;
use crate::transport::{
    Awaited, Block, Class, Events, Exposure, Frame, Link, MAX_FRAME_HEADER, RemoteBuffer,
    SharedMemory, Sleep, Transport, ZeroCopy,
};
use crate::{Rank, Result};

/// The shortest payload that goes by zero-copy transfer.
const SHORTEST_ZERO_COPY: usize = 150;

pub struct Wire {
    link: Link,
    /// How many data frames a lane takes. One more may be a control frame.
    room: usize,
    /// One for each rank that has been connected to.
    pub lanes: BTreeMap<Rank, Lane>,
    pub placements: Vec<Placed>,
}

/// One side of a transfer. Its tag is the receiver's token.
#[derive(Clone, Copy)]
#[cfg_attr(not(test), allow(dead_code))]
pub struct Placed {
    pub side: ZeroCopy,
    pub tag: u64,
    pub incoming: bool,
}

#[derive(Default)]
pub struct Lane {
    pub frames: VecDeque<Vec<u8>>,
    /// How many of the latest frames have not been reported as transmitted.
    pub untransmitted: u64,
}

impl Wire {
    pub fn new(size: u32, budget: u64, instant: bool, room: usize) -> Self {
        let link = Link {
            allowance: crate::protocol::allowance(budget, size),
            max_payload: 128,
            instant,
            shares_memory: false,
        };
        Self { link, room, lanes: BTreeMap::new(), placements: Vec::new() }
    }

    /// Takes the oldest frame that is on its way to `peer`.
    #[cfg(test)]
    pub fn take_frame(&mut self, peer: Rank) -> Option<Vec<u8>> {
        self.lanes.get_mut(&peer)?.frames.pop_front()
    }

    /// Ends the transfer into `target`, which `peer` has placed, if this side is ready. Returns this
    /// side's token, and whether the payload has arrived. About one in four fails.
    #[cfg(test)]
    pub fn fill(&mut self, peer: Rank, target: &Placed) -> Option<(u64, bool)> {
        let is_its = |it: &Placed| !it.incoming && (it.side.peer, it.tag) == (peer, target.tag);
        let source = self.placements.remove(self.placements.iter().position(is_its)?).side;
        let (len, target) = (source.buffer.len(), target.side.buffer);
        assert_eq!(len, target.len());
        let is_whole = !len.count_ones().is_multiple_of(4);
        let len = if is_whole { len } else { len / 2 };
        // SAFETY: both buffers are lent to the transports until they are reported, which is later.
        unsafe { source.buffer.cast::<u8>().copy_to(target.cast(), len) };
        Some((source.token, is_whole))
    }
}

/// Delivers a frame as a stream does that has read its header and `cut` bytes more, and then `cut`
/// again. It comes whole if it is no longer than that.
pub fn deliver(events: &mut impl Events, from: Rank, frame: &[u8], cut: usize) {
    let (start, mut rest) = frame.split_at(frame.len().min(MAX_FRAME_HEADER + cut));
    let header = (!rest.is_empty()).then(|| events.begin_frame(from, start, rest.len()));
    let Some(header) = header.flatten() else {
        events.frame(from, frame, None);
        return;
    };
    events.fill_frame(from, &header, rest.len(), &mut |room| {
        let filled =
            rest.split_off(..cut.min(room.len())).expect("the room is as long as the rest");
        room[..filled.len()].copy_from_slice(filled);
        filled.len()
    });
    if !rest.is_empty() {
        events.frame(from, &[&header, rest].concat(), None);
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

    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool {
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

    fn fragment(&mut self, _: Rank, len: usize) -> usize {
        (len / 4).max(64)
    }

    fn head_room(&mut self, peer: Rank, len: usize) -> usize {
        if self.link.instant { 0 } else { len.min(200 / (1 + self.lanes[&peer].frames.len())) }
    }

    fn in_flight(&mut self, peer: Rank) -> u64 {
        self.lanes[&peer].untransmitted
    }

    unsafe fn post_zero_copy(&mut self, side: ZeroCopy, receivers_tag: Option<u64>) -> Option<u64> {
        let (tag, incoming) = (receivers_tag.unwrap_or(side.token), receivers_tag.is_none());
        let takes = !self.link.instant && side.buffer.len() >= SHORTEST_ZERO_COPY;
        takes.then(|| self.placements.push(Placed { side, tag, incoming })).map(|()| tag)
    }

    fn cancel_zero_copy(&mut self, token: u64, _: bool) {
        self.placements.retain(|placed| placed.side.token != token);
    }

    fn poll(&mut self, _: &mut impl Events) -> bool {
        false
    }

    fn tick(&mut self, _: Instant, _: &Awaited, _: &mut impl Events) {}

    fn prepare_sleep(&mut self) -> Option<Sleep> {
        None
    }

    fn disown(&mut self, _: Rank) {}

    fn settled(&mut self) -> bool {
        true
    }

    fn close(&mut self) {}
}

impl SharedMemory for Wire {
    fn send_local(&mut self, _: Rank, _: &Frame<'_>) -> bool {
        false
    }

    fn hand_over(&mut self, _: Rank, _: Block) {
        unreachable!("its links share no memory")
    }

    fn expose(&self, _: Rank, _: u64, _: &Region) -> Option<(Exposure, RemoteBuffer)> {
        None
    }

    fn read(&self, _: Rank, _: u64, _: RemoteBuffer, _: Range<usize>, _: &Region) -> bool {
        false
    }
}
