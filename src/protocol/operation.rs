//! Sends and receives in progress. The protocol owns them, and everyone else holds only an [`OpId`].
//!
//! Once an operation has left the table, nothing touches its buffer again.

use std::any::Any;
use std::ops::Range;

use bytemuck::Pod;

use super::cancel::Orphaned;
use super::matcher::Links;
use crate::buffer::{Allocate, Region, allocate};
use crate::envelope::{Envelope, Label, Pattern};
use crate::transport::{Block, Exposure, RemoteBuffer};
use crate::{Error, Group, Rank, Status};

/// Names an operation by its slot and a serial number, so that a stale name finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OpId(pub u64);

impl OpId {
    /// Never names an operation. It stands for a send that finished as it was posted.
    pub const NONE: Self = Self(u64::MAX);

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 as u32
    }
}

impl Default for OpId {
    fn default() -> Self {
        Self::NONE
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// In no queue, and about to be given another state.
    Starting,
    /// A send in its peer's send queue. It may be part of the way out.
    Queued,
    /// A synchronous send that has gone eagerly, and waits for its `Ack`.
    Unacknowledged,
    /// A send that waits for its CTS.
    Announced,
    /// A send whose payload is going out in frames.
    Serving,
    /// A send whose zero-copy transfer has ended, and that waits to hear whether it has arrived.
    Served,
    /// A send whose frames the transport has yet to transmit.
    InFlight,
    /// A receive that nothing has matched.
    Posted,
    /// A receive that has matched, and waits for a transfer.
    Filling,
    /// A transfer whose payload is coming in frames.
    Fetching,
    /// A send or a transfer, while the transport holds its buffer.
    ZeroCopy,
    Done,
    /// The slot holds no operation, and its links lead to the next such slot.
    #[default]
    Vacant,
}

/// What an operation does with its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Receives it into the operation's region, or else into a vector if it can allocate one.
    #[default]
    Receive,
    /// The same, but takes the sender's loan if the message is one.
    View,
    /// Copies as much as fits in the region, and leaves the message queued.
    Peek,
    /// Sets it aside, for a later receive that names it.
    Claim,
    /// Sets it aside for a `View` of the subscription's own, and goes on to the next message.
    Subscribe,
    Send,
    /// Gathers a payload that does not come in one frame, for a receive or for the unexpected queue.
    Transfer,
    /// Has none. It stands for other operations: those of a schedule, or the sends before a flush.
    Compound,
}

impl Kind {
    #[inline(always)]
    pub fn takes_payload(self) -> bool {
        matches!(self, Self::Receive | Self::View)
    }

    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::View | Self::Peek | Self::Claim)
    }
}

/// What a receive does with its message, and where it puts the payload.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(super) kind: Kind,
    pub(super) region: Region,
    pub(super) allocate: Option<Allocate>,
}

impl Target {
    /// Only gives the message's status.
    pub const PROBE: Self = Self::peek(Region::EMPTY);
    pub const CLAIM: Self = Self { kind: Kind::Claim, ..Self::PROBE };

    #[inline(always)]
    pub const fn buffer(region: Region) -> Self {
        Self { kind: Kind::Receive, region, allocate: None }
    }

    pub const fn peek(region: Region) -> Self {
        Self { kind: Kind::Peek, region, allocate: None }
    }

    /// A message that is too long for `region` gets a new vector.
    #[inline(always)]
    pub fn buffer_or_vector<T: Pod + Send>(region: Region) -> Self {
        Self { kind: Kind::Receive, region, allocate: Some(allocate::<T>) }
    }

    pub fn vector<T: Pod + Send>() -> Self {
        Self::buffer_or_vector::<T>(Region::for_items::<T>())
    }

    pub fn view<T: Pod + Send>() -> Self {
        Self { kind: Kind::View, ..Self::vector::<T>() }
    }

    pub fn takes_payload(&self) -> bool {
        self.kind.takes_payload()
    }

    /// Takes only messages that are a whole number of items of this size.
    pub fn with_item(self, item: usize) -> Self {
        Self { region: self.region.with_item(item), ..self }
    }
}

/// What a receive gives its caller, besides a status.
#[derive(Default)]
pub(crate) enum Held {
    #[default]
    Nothing,
    Vector(Box<dyn Any + Send>),
    Block(Block),
    /// The envelope under which a claimed message is queued.
    Claim(Envelope),
}

impl Held {
    /// The items that a receive of type `T` has got.
    pub fn into_vec<T: Pod>(self) -> Vec<T> {
        match self {
            Self::Nothing | Self::Claim(_) => Vec::new(),
            Self::Vector(vector) => vector.downcast().map(|vector| *vector).unwrap_or_default(),
            Self::Block(block) => bytemuck::pod_collect_to_vec(block.bytes()),
        }
    }
}

/// Who takes an operation's outcome.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Listener {
    /// Whoever has its id, by asking for it.
    #[default]
    Caller,
    /// The program, which reads it from the completion queue under this word.
    Queue(u64),
    /// The program, as a message of this subscription.
    Subscription(OpId),
    /// The engine's schedule with this key.
    Schedule(usize),
    /// One of the engine's agreements.
    Recovery,
    /// Nobody ever will, so the operation is forgotten as it finishes.
    Detached,
    /// Of a transfer: the receive that has matched its message.
    Receive(OpId),
    /// Of a transfer: the unexpected message in this slot.
    Message(u32),
    /// Of a transfer: the same, but it brings only the start of the payload, for a peek.
    Head(u32),
}

/// All that a short message needs. A posted receive is also its own node in the matcher's queue.
#[derive(Default)]
pub(crate) struct Operation {
    pub id: OpId,
    pub region: Region,
    /// What it has asked for. The source of a send's pattern is its destination.
    pub pattern: Pattern,
    /// Its message's source, tag and length, once it has one. A transfer's length is what it fetches.
    pub message: Status,
    /// Its place in the order of posting, and its message's in the order of arrival.
    pub number: u64,
    pub arrival: u64,
    pub allocate: Option<Allocate>,
    pub listener: Listener,
    pub(super) extra: Option<Box<Extra>>,
    pub links: Links,
    /// The rank that its status shows, if the pattern names one.
    pub shown: Rank,
    pub state: State,
    pub kind: Kind,
    pub flags: Flags,
    /// Whether its slot is on the table's list of those that have started, and of those that have matched.
    pub is_listed: [bool; 2],
    /// Whether the next operation may take its slot with no further work.
    pub is_usual: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Flags {
    /// A caller has waited for it, so a poll should stop once it has finished.
    pub watched: bool,
    pub has_waker: bool,
    /// Its end needs more than a change of state: it has any of these, a listener or an [`Extra`].
    pub must_notify: bool,
}

/// The parts of an operation that a short message has no use for.
#[derive(Default)]
pub(super) struct Extra {
    pub error: Option<Error>,
    /// Whether the error is that of a message which the receive has taken.
    pub is_lost: bool,
    /// Whether its group has been revoked. A flush or a close then does not report it, and its message
    /// is never put back.
    pub is_revoked: bool,
    /// A vector here is the memory of the operation's region, and no caller can see it.
    pub held: Held,
    /// Other memory that the operation's region points into.
    pub kept: Option<Orphaned>,
    /// The group of a receive from any source.
    pub group: Option<Group>,
    /// How many of the job's failures a receive from any source has been through.
    pub reported: usize,
    /// A receive's transfer, or the other rank's operation for a transfer or a send.
    pub partner: OpId,
    /// The part of a transfer's payload that has yet to come. For a send, all that follows its head.
    pub missing: Range<usize>,
    /// How many frames had been sent to the peer, with a send's RTS.
    pub rts_frame: u64,
    pub exposure: Option<Exposure>,
    pub remote_buffer: Option<RemoteBuffer>,
    /// For a synchronous send to this rank itself, where its message may be queued.
    pub slot: u32,
}

impl Operation {
    /// The other rank of the job, unless this is a wildcard that has no payload on its way.
    #[inline(always)]
    pub fn peer(&self) -> Option<Rank> {
        self.pattern.source.or((self.state == State::Filling).then_some(self.message.source))
    }

    /// That of the message which a receive has matched.
    pub fn envelope(&self) -> Envelope {
        self.label().sent_by(self.message.source)
    }

    pub fn label(&self) -> Label {
        Label { context: self.pattern.context, tag: self.message.tag, len: self.message.len }
    }

    /// A receive from any member of a group has yet to translate the source.
    #[inline(always)]
    pub fn status(&self) -> Status {
        let source = self.pattern.source.map_or(self.message.source, |_| self.shown);
        Status { source, ..self.message }
    }

    /// Whether a receive that has matched has too little room for its message.
    #[inline(always)]
    pub fn is_truncated(&self) -> bool {
        self.message.len > self.region.len() && self.kind.takes_payload() && self.allocate.is_none()
    }
}
