//! What the protocol knows of one other rank: its state, its credit, and the work queued for it.

use std::collections::VecDeque;

use super::frame::{Header, Label};
use super::operation::OpId;
use crate::Error;
use crate::buffer::Copier;
use crate::transport::Link;

/// The shortest fragment that is worth a fence of its own.
const DISTANT_FRAGMENT: usize = 16 << 10;

#[derive(Default)]
pub(super) enum PeerState {
    /// Nothing has been sent to it yet.
    #[default]
    Unconnected,
    Up,
    /// It has broken the protocol and is about to be declared failed.
    Expelled,
    /// It has closed or failed, and operations that need it get this.
    Gone(Error),
}

/// When a send may carry its payload without being asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Up to the eager limit, while there is credit.
    Standard,
    /// At any length, while there is credit.
    Buffered,
    /// Never, so it completes only once matched.
    Synchronous,
}

/// A message in the lane. It outlives a withdrawn operation, so that the receiver hears of that.
pub(super) struct Queued {
    pub op: OpId,
    pub label: Label,
    pub mode: Mode,
    /// How much of an eager payload has gone.
    pub sent: usize,
}

/// A pulled payload on its way out.
pub(super) struct Stream {
    pub send: OpId,
    pub receive: OpId,
    pub sent: usize,
    pub len: usize,
    pub peek: bool,
}

/// An eager message of several frames on its way in.
pub(super) struct Assembly {
    pub label: Label,
    pub arrived: usize,
    pub into: Sink,
}

pub(super) enum Sink {
    Receive(OpId),
    /// It was unexpected when it began. It is matched again once it is whole.
    Buffer(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Peer {
    /// Messages shorter than this may skip the lane. Zero unless the lane is empty and instant.
    pub express_below: usize,
    /// How much more of its budget the peer lets us use.
    pub credit: u64,
    /// Budget that its matched messages have freed, and that it has not heard of.
    pub owed: u64,
    /// Budget that its unexpected messages take.
    pub held: u64,
    pub messages_sent: u64,
    pub messages_received: u64,
    pub state: PeerState,
    pub link: Link,
    pub copier: Copier,
    /// Whether it is on the list of peers with output.
    pub listed: bool,
    /// Messages in the order sent. A new one never passes them.
    pub lane: VecDeque<Queued>,
    pub control: VecDeque<Header>,
    pub streams: VecDeque<Stream>,
    /// Counts frames, on a link that is not instant.
    pub frames_sent: u64,
    /// Sends that finish when the frame with this count is transmitted.
    pub in_flight: VecDeque<(u64, OpId)>,
    pub assembly: Option<Assembly>,
}

impl Peer {
    #[inline]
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
        self.assembly.is_none() && !self.is_ignored()
    }

    pub fn has_output(&self) -> bool {
        !(self.lane.is_empty()
            && self.control.is_empty()
            && self.streams.is_empty()
            && self.in_flight.is_empty())
    }

    /// How much of a payload of `len` bytes goes in each frame.
    pub fn fragment(&self, len: usize) -> usize {
        let least =
            if self.copier.is_distant() { DISTANT_FRAGMENT } else { self.link.min_fragment };
        (len / 4).next_multiple_of(64).max(least).min(self.link.max_payload)
    }
}
