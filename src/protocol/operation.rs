//! Sends and receives in progress. The engine owns them; everyone else holds only an [`OpId`].
//!
//! Once an operation is [`State::Done`], nothing touches its buffer again.

use std::any::Any;
use std::collections::VecDeque;

use super::queue::Slot;
use crate::buffer::Region;
use crate::envelope::{Context, Envelope, Pattern};
use crate::loan::Block;
use crate::{Error, Group, Rank, Result, Status};

/// Names an operation by its place and generation, so that a stale name finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OpId(pub u64);

impl OpId {
    /// Never names an operation. It stands for one that finished as it started.
    pub const NONE: Self = Self(0);

    /// A name that no operation has, for the `nth` receive that a scope has yet to post.
    #[inline]
    pub fn placeholder(nth: usize) -> Self {
        Self(nth as u64 + 1)
    }

    /// Undoes [`placeholder`](Self::placeholder). Real names are far larger.
    pub fn place_held(self) -> Option<usize> {
        u32::try_from(self.0).ok()?.checked_sub(1).map(|nth| nth as usize)
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline]
    fn next_generation(self) -> Self {
        const STEP: u64 = 1 << 32;
        Self(self.0.checked_add(STEP).unwrap_or(self.index() as u64 + STEP))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A send that waits its turn in the peer's lane, or is part of the way out.
    Queued,
    /// A send that waits to be pulled.
    Announced,
    /// A send whose pulled payload is going out in frames, or is about to be placed.
    Serving,
    /// A send whose frames the transport has yet to transmit.
    InFlight,
    /// A receive that nothing has matched.
    Posted(Slot),
    /// A receive that an eager message is filling.
    Filling,
    /// A receive that has matched an announcement.
    Pulling,
    /// Either side, while the transport holds its buffer.
    Placed,
    Done,
    Vacant,
}

/// Makes a vector of the receive's item type for a message of this many bytes.
pub(crate) type Allocate = fn(usize) -> Option<(Box<dyn Any + Send>, Region)>;

/// Where a receive puts its message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    /// The operation's region.
    Buffer,
    /// The region, with no error for the bytes that do not fit, and the message left queued.
    Peek,
    /// A new vector.
    Fresh(Allocate),
    /// The sender's loan if the message is one, or else a new vector.
    View(Allocate),
    /// A persistent receive, which starts one `View` receive for each message.
    Each(Allocate),
}

/// Memory that an operation owns.
#[derive(Default)]
pub(crate) enum Held {
    #[default]
    Nothing,
    Vector(Box<dyn Any + Send>),
    Block(Block),
}

impl Held {
    /// The items that a receive of type `T` has got.
    pub fn into_vec<T: bytemuck::Pod>(self) -> Vec<T> {
        match self {
            Self::Nothing => Vec::new(),
            Self::Vector(vector) => vector.downcast().map(|vector| *vector).unwrap_or_default(),
            Self::Block(block) => bytemuck::pod_collect_to_vec(block.bytes()),
        }
    }
}

/// The messages that a receive or probe asks for, and how to name their senders.
#[derive(Clone, Copy)]
pub(crate) struct Selector<'a> {
    pub pattern: Pattern,
    /// The rank that the caller gave, if it gave one.
    pub shown: Rank,
    /// The group of a wildcard.
    pub group: Option<&'a Group>,
}

impl Selector<'_> {
    pub fn status(&self, envelope: &Envelope, len: usize) -> Status {
        let source = show(self.pattern.source.map(|_| self.shown), self.group, envelope.source);
        Status { source, tag: envelope.tag, len }
    }
}

#[inline]
fn show(named: Option<Rank>, group: Option<&Group>, source: Rank) -> Rank {
    named.or_else(|| group?.rank_of(source)).unwrap_or(source)
}

/// Who hears that an operation has finished, without asking about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listener {
    Nobody,
    /// By a [`Notice`].
    Callbacks,
    /// The C API's queue of completions.
    #[cfg(feature = "capi")]
    Host,
}

pub(super) struct Operation {
    id: OpId,
    pub state: State,
    pub sending: bool,
    pub listener: Listener,
    /// What its host knows it by, if that is the listener.
    #[cfg(feature = "capi")]
    pub word: usize,
    /// The other rank of the job, unless this is a wildcard that nothing has matched.
    pub peer: Option<Rank>,
    pub region: Region,
    pub status: Status,
    pub context: Context,
    pub target: Target,
    /// The other side's operation, in a rendezvous.
    pub remote: OpId,
    /// How many pulled bytes have arrived.
    pub arrived: usize,
    /// How many of the job's failures a wildcard has been through.
    pub told: usize,
    pub group: Option<Group>,
    pub held: Held,
    pub error: Option<Error>,
}

impl Operation {
    /// Notes which message a receive has matched.
    #[inline(always)]
    pub fn record_match(&mut self, envelope: &Envelope, len: usize) {
        let named = self.peer.replace(envelope.source).map(|_| self.status.source);
        let source = show(named, self.group.as_ref(), envelope.source);
        self.status = Status { source, tag: envelope.tag, len };
    }

    /// Drops what it holds, and takes its outcome.
    #[inline(never)]
    fn clear(&mut self) -> Result<Status> {
        (self.group, self.held) = (None, Held::Nothing);
        self.error.take().map_or(Ok(self.status), Err)
    }

    /// How many bytes of its message a receive has room for.
    #[inline]
    pub fn wanted(&self) -> usize {
        self.status.len.min(self.region.len())
    }
}

/// Something for a callback to hear.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    Finished(OpId),
    /// A persistent receive has matched a message from `source`, and `child` receives it.
    Spawned {
        parent: OpId,
        child: OpId,
        source: Rank,
    },
    PeerFailed,
}

#[derive(Default)]
pub(super) struct Operations {
    all: Vec<Operation>,
    vacant: Vec<u32>,
    /// Counts the operations that have finished, so that a wait for many can skip idle rounds.
    pub finished: u64,
    pub notices: VecDeque<Notice>,
    /// The operations that may have something to tell their host.
    #[cfg(feature = "capi")]
    pub news: VecDeque<OpId>,
}

impl Operations {
    /// Whether there is no operation at all, finished or not.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.len() == self.vacant.len()
    }

    /// Starts an operation. A vacant one holds nothing, so only plain fields need setting.
    #[inline(always)]
    pub fn start(&mut self, sending: bool, region: Region) -> (OpId, &mut Operation) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let op = &mut self.all[index as usize];
        (op.state, op.sending, op.region) = (State::Queued, sending, region);
        op.listener = Listener::Nobody;
        (op.id, op)
    }

    #[inline]
    pub fn get(&self, id: OpId) -> Option<&Operation> {
        self.all.get(id.index()).filter(|op| op.id == id && op.state != State::Vacant)
    }

    #[inline]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Operation> {
        self.all.get_mut(id.index()).filter(|op| op.id == id && op.state != State::Vacant)
    }

    /// The operation, if it is still in `state` with `peer`. This checks a name from a frame.
    #[inline]
    pub fn expecting(&mut self, id: OpId, peer: Rank, state: State) -> Option<&mut Operation> {
        self.get_mut(id).filter(|op| op.state == state && op.peer == Some(peer))
    }

    #[inline(always)]
    pub fn succeed(&mut self, id: OpId) {
        let op = &mut self.all[id.index()];
        op.state = State::Done;
        self.finished = self.finished.wrapping_add(1);
        match op.listener {
            Listener::Nobody => {}
            Listener::Callbacks => self.notices.push_back(Notice::Finished(id)),
            #[cfg(feature = "capi")]
            Listener::Host => self.news.push_back(id),
        }
    }

    #[cold]
    pub fn fail(&mut self, id: OpId, error: Error) {
        self[id].error = Some(error);
        self.succeed(id);
    }

    /// Finishes a receive that has all the bytes it has room for.
    #[inline]
    pub fn filled(&mut self, id: OpId) {
        let op = &self[id];
        if op.status.len > op.region.len() && matches!(op.target, Target::Buffer) {
            self.fail(id, Error::Truncated { status: op.status, capacity: op.region.len() });
        } else {
            self.succeed(id);
        }
    }

    /// Forgets a finished operation, and returns its outcome.
    #[inline(always)]
    pub fn release(&mut self, id: OpId) -> Result<Status> {
        self.vacant.push(id.index() as u32);
        let op = &mut self.all[id.index()];
        (op.id, op.state) = (id.next_generation(), State::Vacant);
        let plain = op.error.is_none() && op.group.is_none() && matches!(op.held, Held::Nothing);
        if plain { Ok(op.status) } else { op.clear() }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = (OpId, &Operation)> {
        let all = if self.is_empty() { &[] } else { &self.all[..] };
        all.iter()
            .filter(|op| !matches!(op.state, State::Done | State::Vacant))
            .map(|op| (op.id, op))
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = u32::try_from(self.all.len()).expect("fewer than 2^32 operations are pending");
        self.all.push(Operation {
            id: OpId(index.into()).next_generation(),
            state: State::Vacant,
            sending: false,
            listener: Listener::Nobody,
            #[cfg(feature = "capi")]
            word: 0,
            peer: None,
            region: Region::EMPTY,
            status: Status::default(),
            context: Context::WORLD,
            target: Target::Buffer,
            remote: OpId::NONE,
            arrived: 0,
            told: 0,
            group: None,
            held: Held::Nothing,
            error: None,
        });
        index
    }

    /// Moves every vacant operation, and the count of finished ones, close to `start`.
    #[cfg(test)]
    pub fn wind_to(&mut self, start: u64) {
        self.finished = start;
        for _ in 0..8 {
            let index = self.grow();
            self.all[index as usize].id =
                OpId(u64::from((start as u32).max(1)) << 32 | u64::from(index));
            self.vacant.push(index);
        }
    }
}

impl std::ops::Index<OpId> for Operations {
    type Output = Operation;

    #[inline]
    fn index(&self, id: OpId) -> &Operation {
        &self.all[id.index()]
    }
}

impl std::ops::IndexMut<OpId> for Operations {
    #[inline]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        &mut self.all[id.index()]
    }
}
