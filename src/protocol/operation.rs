//! Sends and receives in progress. The protocol owns them, and everyone else holds only an [`OpId`].
//!
//! Once an operation is [`State::Done`], nothing touches its buffer again.

use std::any::Any;
use std::task::Waker;

use bytemuck::Pod;

use super::matcher::Links;
use crate::buffer::{Allocate, Region, allocate};
use crate::envelope::{Envelope, Label, Pattern};
use crate::transport::{Block, Exposure, RemoteBuffer};
use crate::{Error, Group, Rank, Status};

/// Names an operation by its slot and a serial number, so that a stale name finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// In no queue, and about to be given another state.
    Starting,
    /// A send at this position of its peer's send queue. It may be part of the way out.
    Queued(u32),
    /// A synchronous send that has gone eagerly, and waits for its `Ack`.
    Unacknowledged,
    /// A synchronous send to this rank itself, whose message has this slot of the unexpected queue.
    Looped(u32),
    /// A send that waits for its CTS.
    Announced,
    /// A send whose payload is going out in frames.
    Serving,
    /// A send whose payload has been placed, and that waits to hear whether it has arrived.
    Served,
    /// A send whose frames the transport has yet to transmit.
    InFlight,
    /// A receive that nothing has matched.
    Posted,
    /// A receive that an eager message of several frames is filling, or that follows a transfer.
    Filling,
    /// A receive that has matched an RTS.
    Fetching,
    /// Either side, while the transport holds its buffer.
    Placed,
    Done,
    /// The slot holds no operation, and its links lead to the next such slot.
    Vacant,
}

/// What an operation does with its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Send,
    /// Receives it into the operation's region.
    Receive,
    /// Receives it into a new vector.
    Vector,
    /// Takes the sender's loan if the message is one, and otherwise is like `Vector`.
    View,
    /// Copies as much as fits in the region, and leaves the message queued.
    Peek,
    /// Sets it aside, for a later receive that names it.
    Claim,
    /// Hides it where it is queued, until a task takes it or gives it back.
    Reserve,
    /// Sets it aside for a `View` of the subscription's own, and goes on to the next message.
    Subscribe,
    /// Has none. It stands for a schedule, whose messages are operations of their own.
    Schedule,
}

/// Where a receive puts its message.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    pub(super) kind: Kind,
    pub(super) region: Region,
    pub(super) allocate: Option<Allocate>,
}

impl Landing {
    /// Only gives the message's status.
    pub const PROBE: Self = Self::peek(Region::EMPTY);
    pub const CLAIM: Self = Self { kind: Kind::Claim, ..Self::PROBE };
    pub const RESERVE: Self = Self { kind: Kind::Reserve, ..Self::PROBE };

    #[inline(always)]
    pub const fn buffer(region: Region) -> Self {
        Self { kind: Kind::Receive, region, allocate: None }
    }

    pub const fn peek(region: Region) -> Self {
        Self { kind: Kind::Peek, region, allocate: None }
    }

    pub fn is_claim(&self) -> bool {
        self.kind == Kind::Claim
    }

    pub fn vector<T: Pod + Send>() -> Self {
        Self { kind: Kind::Vector, region: Region::for_items::<T>(), allocate: Some(allocate::<T>) }
    }

    pub fn view<T: Pod + Send>() -> Self {
        Self { kind: Kind::View, ..Self::vector::<T>() }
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

/// Who takes an operation's outcome, if the caller that posted it will not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listener {
    Nobody,
    /// The reader of the completion queue, who also hears of failures that the operation outlives.
    Queue,
    /// The same, but a receive from any source ends with the first failure.
    Callback,
    /// Nobody ever will, so the operation is forgotten as it finishes.
    Detached,
    /// The subscription that the operation's word names.
    Subscription,
    /// The budget, for the unexpected message whose slot is the operation's word.
    Budget,
    /// The schedule that the operation's word names.
    Schedule,
    /// An async task, which is woken and then collects it.
    Task,
}

/// All that a short message needs. A posted receive is also its own node in the matcher's queue.
pub(crate) struct Operation {
    pub id: OpId,
    pub region: Region,
    /// Exact once a receive has matched. The source of a send's pattern is its destination.
    pub pattern: Pattern,
    /// The message's length. That of a receive is set when it matches.
    pub len: usize,
    /// What the listener knows the operation by.
    pub word: u64,
    pub links: Links,
    pub state: State,
    /// The source in its status.
    pub shown: Rank,
    pub kind: Kind,
    pub listener: Listener,
    /// Whether a caller has waited for it, so that a poll should stop once it has finished.
    pub watched: bool,
    pub has_extra: bool,
}

/// The parts of an operation that a short message has no use for.
#[derive(Default)]
pub(super) struct Extra {
    pub error: Option<Error>,
    pub held: Held,
    /// Memory that the operation's region points into.
    pub kept: Option<Box<dyn Send>>,
    pub allocate: Option<Allocate>,
    /// The group of a receive from any source.
    pub group: Option<Group>,
    /// How many of the job's failures a receive from any source has been through.
    pub reported: usize,
    /// The threads that sleep until it finishes.
    pub wakers: Vec<Waker>,
    /// The other side's operation, in a rendezvous.
    pub remote: OpId,
    /// The part of a requested payload that has yet to come. For a send, all that follows its head.
    pub missing: std::ops::Range<usize>,
    /// How many frames had been sent to the peer, with a send's RTS.
    pub rts_frame: u64,
    /// The receive that first matched the message, if this one follows another.
    pub first_receive: Option<OpId>,
    pub exposure: Option<Exposure>,
    pub remote_buffer: Option<RemoteBuffer>,
    /// Its slot keeps the table from shrinking, and so is not handed to the next operation.
    retire: bool,
}

impl Operation {
    /// The other rank of the job, unless this is a wildcard that nothing has matched.
    #[inline(always)]
    pub fn peer(&self) -> Option<Rank> {
        self.pattern.source
    }

    pub fn label(&self) -> Label {
        Label { context: self.pattern.context, tag: self.pattern.example().tag, len: self.len }
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        Status { source: self.shown, tag: self.pattern.example().tag, len: self.len }
    }

    /// Notes which message a receive has matched.
    #[inline(always)]
    pub fn record_match(&mut self, envelope: &Envelope, len: usize) {
        if self.pattern.source.is_none() {
            (self.pattern.source, self.shown) = (Some(envelope.source), envelope.source);
        }
        (self.pattern.tags, self.len) = (envelope.tag.into(), len);
    }

    /// How many bytes of its message a receive has room for.
    #[inline]
    pub fn wanted(&self) -> usize {
        self.len.min(self.region.len())
    }
}

/// A slab written by hand: a slot's name shows whether it is in use, which saves a test on each access.
pub(super) struct Operations {
    pub all: Vec<Operation>,
    /// By slot. Those of operations that do not claim one are at their default.
    extras: Vec<Extra>,
    /// The first vacant slot.
    vacant: u32,
    /// The latest serial number, in the high half.
    pub serial: u64,
}

impl Operations {
    pub fn new() -> Self {
        Self { all: Vec::new(), extras: Vec::new(), vacant: Links::NONE.next, serial: 0 }
    }

    #[inline(always)]
    pub fn start(
        &mut self,
        kind: Kind,
        pattern: Pattern,
        shown: Rank,
        region: Region,
    ) -> &mut Operation {
        let slot = self.vacant as usize;
        let op = if slot < self.all.len() {
            &mut self.all[slot]
        } else {
            grow(&mut self.all, &mut self.vacant)
        };
        self.serial = self.serial.wrapping_add(1 << 32);
        op.id = OpId(self.serial | u64::from(std::mem::replace(&mut self.vacant, op.links.next)));
        (op.pattern, op.shown, op.region, op.state) = (pattern, shown, region, State::Starting);
        (op.kind, op.listener, op.watched, op.has_extra) = (kind, Listener::Nobody, false, false);
        op
    }

    #[inline(always)]
    pub fn get(&self, id: OpId) -> Option<&Operation> {
        self.all.get(id.slot() as usize).filter(|op| op.id == id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Operation> {
        self.all.get_mut(id.slot() as usize).filter(|op| op.id == id)
    }

    /// The state of `id`, if it is an operation with `peer`. This checks a name from a frame.
    #[inline]
    pub fn state_with(&self, id: OpId, peer: Rank) -> Option<State> {
        self.get(id).filter(|op| op.peer() == Some(peer)).map(|op| op.state)
    }

    #[inline]
    pub fn extra(&self, id: OpId) -> Option<&Extra> {
        self.get(id).filter(|op| op.has_extra).map(|_| &self.extras[id.slot() as usize])
    }

    pub fn extra_mut(&mut self, id: OpId) -> &mut Extra {
        self[id].has_extra = true;
        let slot = id.slot() as usize;
        if slot >= self.extras.len() {
            self.extras.resize_with(slot + 1, Extra::default);
        }
        &mut self.extras[slot]
    }

    /// Forgets an operation, and returns what it had out of line.
    #[inline(always)]
    pub fn remove(&mut self, id: OpId) -> Option<Extra> {
        let op = &mut self.all[id.slot() as usize];
        op.links.next = std::mem::replace(&mut self.vacant, id.slot());
        (op.id, op.state) = (OpId::NONE, State::Vacant);
        op.has_extra.then(|| self.take_extra(id.slot() as usize))
    }

    /// For the slot that has just been vacated.
    fn take_extra(&mut self, slot: usize) -> Extra {
        if self.extras[slot].retire {
            self.vacant = self.all[slot].links.next;
        }
        std::mem::take(&mut self.extras[slot])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Operation> {
        self.all.iter().filter(|op| op.state != State::Vacant)
    }

    /// Leaves out those that stand for schedules.
    pub fn unfinished(&self) -> impl Iterator<Item = &Operation> {
        self.iter().filter(|op| op.state != State::Done && op.kind != Kind::Schedule)
    }

    /// The names of the unfinished operations that are `chosen`.
    pub fn select(&self, chosen: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        self.unfinished().filter(|op| chosen(op)).map(|op| op.id).collect()
    }

    /// The receive that first matched the message which `id` has.
    pub fn first_receive(&self, id: OpId) -> OpId {
        self.extra(id).and_then(|extra| extra.first_receive).unwrap_or(id)
    }

    /// Drops the vacant slots at the end, and has new operations take the lowest slots.
    pub fn trim(&mut self) {
        let slots = self.all.len();
        let is_pinned =
            self.all.last().and_then(|op| self.extra(op.id)).is_some_and(|it| it.retire);
        if !super::is_oversized(0, slots) || is_pinned || self.iter().nth(slots / 16).is_some() {
            return;
        }
        let len =
            self.all.iter().rposition(|op| op.state != State::Vacant).map_or(0, |last| last + 1);
        self.all.truncate(len);
        self.all.shrink_to_fit();
        self.extras.truncate(len);
        self.extras.shrink_to_fit();
        self.vacant = Links::NONE.next;
        for slot in (0..len).rev() {
            let op = &mut self.all[slot];
            if op.state == State::Vacant {
                op.links.next = std::mem::replace(&mut self.vacant, slot as u32);
            } else if slot > slots / 16 {
                let id = op.id;
                self.extra_mut(id).retire = true;
            }
        }
    }
}

/// Adds a vacant slot, and makes it the first.
#[cold]
fn grow<'a>(all: &'a mut Vec<Operation>, vacant: &mut u32) -> &'a mut Operation {
    *vacant = u32::try_from(all.len() + 1).expect("fewer than 2^32 operations are pending") - 1;
    all.push(Operation {
        id: OpId::NONE,
        region: Region::EMPTY,
        pattern: Envelope::default().into(),
        len: 0,
        word: 0,
        links: Links::NONE,
        state: State::Vacant,
        shown: Rank(0),
        kind: Kind::Send,
        listener: Listener::Nobody,
        watched: false,
        has_extra: false,
    });
    &mut all[*vacant as usize]
}

/// For names that are known to be good.
impl std::ops::Index<OpId> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Operation {
        &self.all[id.slot() as usize]
    }
}

impl std::ops::IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        &mut self.all[id.slot() as usize]
    }
}
