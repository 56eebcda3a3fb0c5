//! What the protocol knows of one other rank: its state, its credit, and the work queued for it.

use std::collections::VecDeque;

use super::frame::Header;
use super::message::cost;
use super::operation::OpId;
use super::send::Mode;
use crate::Error;
use crate::envelope::Label;
use crate::transport::Link;

/// Room for this many entries in a queue is no sign of a flood.
const SHORT_QUEUE: usize = 8;

#[derive(Default)]
pub(super) enum PeerState {
    /// Nothing has been sent to it yet.
    #[default]
    Unconnected,
    Up,
    /// It has broken the protocol and is about to be declared failed.
    Expelled,
    /// It has closed or failed, and operations that need it get this.
    Gone(Box<Error>),
}

/// A message in a send queue. It outlives a withdrawn operation, so that the receiver hears of that.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    /// `OpId::NONE` once it is cancelled, which the receiver never hears of.
    pub op: OpId,
    /// That of its operation, by which the queue is sorted.
    pub number: u64,
    pub label: Label,
    pub mode: Mode,
    /// How much of an eager payload has gone.
    pub sent: usize,
}

/// A requested payload on its way out.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub send: OpId,
    pub transfer: OpId,
    pub sent: usize,
    pub len: usize,
    pub peek: bool,
}

#[derive(Default)]
pub(super) struct Peer {
    /// Messages shorter than this may be injected. Zero unless the send queue is empty.
    pub inject_below: usize,
    /// How much more of its budget the peer lets us use.
    pub credit: u64,
    /// The part of our budget that is the peer's: its credit, and the two amounts below.
    pub window: u64,
    /// What its unexpected messages take.
    pub held: u64,
    /// What its matched messages have freed, and it has not heard of.
    pub owed: u64,
    pub messages_sent: u64,
    pub messages_received: u64,
    pub state: PeerState,
    pub link: Link,
    pub in_backlog: bool,
    /// Whether it is on the budget's list of peers that may have credit to spare.
    pub may_have_spare: bool,
    /// Whether a `Data` frame has come since the last look for senders that are away.
    pub streaming: bool,
    /// Whether a payload has ever been read from it directly.
    pub was_away: bool,
    /// Whether one has been read since its last `Data` frame, so that it is probably away still.
    pub is_away: bool,
    /// Messages in the order sent. A new one never passes them.
    pub queue: VecDeque<Queued>,
    pub control: VecDeque<Header>,
    pub streams: VecDeque<Stream>,
    /// Counts frames, on a link that is not instant.
    pub frames_sent: u64,
    /// Sends that finish when the frame with this count is transmitted.
    pub in_flight: VecDeque<(u64, OpId)>,
    /// The transfer of the eager message that is on its way in, and how many of its bytes are to come.
    pub assembly: OpId,
    pub unassembled: usize,
    /// Its starved messages, by slot and send, in order. Some may have been matched since.
    pub starved: VecDeque<(u32, OpId)>,
}

impl Peer {
    pub fn new(window: u64) -> Self {
        Self { window, ..Self::default() }
    }

    #[inline(always)]
    pub fn error(&self) -> Option<&Error> {
        match &self.state {
            PeerState::Gone(error) => Some(error),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn is_ignored(&self) -> bool {
        !matches!(self.state, PeerState::Unconnected | PeerState::Up)
    }

    /// Whether its next frame may begin a message.
    #[inline(always)]
    pub fn is_between_messages(&self) -> bool {
        !self.is_ignored() && self.unassembled == 0
    }

    /// Notes that a message of `len` bytes no longer needs its credit.
    #[inline(always)]
    pub fn owe(&mut self, len: usize) {
        self.owed += cost(len);
    }

    /// Credit goes back in batches.
    #[inline(always)]
    pub fn is_credit_due(&self) -> bool {
        self.owed > self.window / 4
    }

    #[inline(always)]
    pub fn count_frame(&mut self) {
        self.frames_sent = self.frames_sent.wrapping_add(1);
    }

    pub fn has_output(&self) -> bool {
        !(self.queue.is_empty()
            && self.control.is_empty()
            && self.streams.is_empty()
            && self.in_flight.is_empty())
    }

    /// How many entries its queues have, and how many they have room for.
    fn occupancy(&self) -> [(usize, usize); 5] {
        fn of<T>(queue: &VecDeque<T>) -> (usize, usize) {
            (queue.len(), queue.capacity())
        }
        let Self { queue, control, streams, in_flight, starved, .. } = self;
        [of(queue), of(control), of(streams), of(in_flight), of(starved)]
    }

    fn shrink_queues(&mut self) {
        self.queue.shrink_to_fit();
        self.control.shrink_to_fit();
        self.streams.shrink_to_fit();
        self.in_flight.shrink_to_fit();
        self.starved.shrink_to_fit();
    }
}

/// Gives back the memory of a flood that has passed, however many peers it was spread over.
pub(super) fn trim(peers: &mut super::Peers, should_shrink: impl Fn(usize, usize) -> bool) {
    let queues = peers.iter().flat_map(Peer::occupancy);
    let (len, capacity) = queues.fold((0, 0), |(len, capacity), queue| {
        (len + queue.0, capacity + queue.1.saturating_sub(SHORT_QUEUE))
    });
    if should_shrink(len, capacity) {
        peers.iter_mut().for_each(Peer::shrink_queues);
    }
}
