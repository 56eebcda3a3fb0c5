//! Matching and the protocol, as a state machine that does no I/O of its own.
//!
//! Frames come in through [`Events`](crate::transport::Events), which only queues answers; they go
//! out when [`Protocol::flush`] is given a transport.
//!
//! A message goes eagerly if it is short enough and the receiver's budget has credit for it.
//! Otherwise it is announced, and the receiver pulls the payload once a receive has matched. Both
//! kinds share one ordered lane for each pair, so messages match in the order sent.
#![forbid(unsafe_code)]

mod failure;
mod frame;
#[cfg(feature = "capi")]
mod host;
mod inbound;
mod operation;
mod outbound;
mod peer;
mod queue;
mod receive;
mod report;
mod send;
mod unexpected;
mod withdraw;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

pub(crate) use frame::{Header, Label, ONE_LINE};
pub(crate) use operation::{Held, Notice, OpId, Selector, Target};
pub(crate) use peer::Mode;
pub use report::{Activity, Pending, Snapshot, Traffic, Waiting};

use crate::envelope::{Context, Envelope, Pattern};
use crate::loan::Pools;
use crate::{Error, Failure, Rank, Result, Status};
use operation::{Listener, Operations, State};
use peer::Peer;
use queue::{Keyed, Queue};
use unexpected::{Spares, Unexpected};

/// The longest message that an express send puts in one frame. Up to here, an operation would cost
/// more than it saves for both sides to copy parts at once.
pub(crate) const ONE_FRAME: usize = 16 << 10;

pub(crate) struct Protocol {
    me: Rank,
    /// What each peer may make us hold.
    allowance: u64,
    /// Messages shorter than this may go eagerly.
    eager_below: usize,
    peers: Vec<Peer>,
    ops: Operations,
    posted: Queue<Posted>,
    unexpected: Queue<Unexpected>,
    spares: Spares,
    /// The peers with output.
    listed: Vec<Rank>,
    chores: VecDeque<Chore>,
    /// In the order noticed.
    failures: Vec<Arc<Failure>>,
    /// How many of `failures` the wildcards of each context have been through.
    told: HashMap<Context, usize>,
    claims: u64,
    pub pools: Pools,
}

struct Posted {
    pattern: Pattern,
    op: OpId,
}

impl Keyed for Posted {
    #[inline]
    fn key(&self) -> Option<Envelope> {
        self.pattern.exact()
    }
}

/// Work that needs the transport, left for the next flush.
enum Chore {
    /// Ask for an announced payload.
    Pull {
        receive: OpId,
        contiguous: bool,
    },
    /// Place the first `len` bytes of a pulled send.
    Place {
        send: OpId,
        len: usize,
    },
    /// The other side has withdrawn from a placed transfer.
    Recall(OpId),
    Expel(Rank, String),
}

impl Protocol {
    /// With an `eager_limit` of zero, every message is announced.
    pub fn new(me: Rank, size: u32, allowance: u64, eager_limit: usize, pools: Pools) -> Self {
        Self {
            me,
            allowance,
            eager_below: if eager_limit == 0 { 0 } else { eager_limit.saturating_add(1) },
            peers: (0..size).map(|_| Peer::default()).collect(),
            ops: Operations::default(),
            posted: Queue::default(),
            unexpected: Queue::default(),
            spares: Spares::default(),
            listed: Vec::new(),
            chores: VecDeque::new(),
            failures: Vec::new(),
            told: HashMap::new(),
            // Far from any other rank's, so that a claim given to the wrong endpoint finds nothing.
            claims: u64::from(me.0) << 46,
            pools,
        }
    }

    /// Whether `id` is finished, or already collected.
    #[inline]
    pub fn is_finished(&self, id: OpId) -> bool {
        self.ops.get(id).is_none_or(|op| op.state == State::Done)
    }

    /// The outcome of `id` if it has one, after which the operation is forgotten.
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Result<Status>> {
        match self.ops.get(id) {
            Some(op) if op.state == State::Done => Some(self.ops.release(id)),
            Some(_) => None,
            None => Some(Err(already_collected())),
        }
    }

    /// Collects the leading operations of `ids` that have succeeded, and counts them.
    #[inline]
    pub fn collect_successes(&mut self, ids: &[OpId]) -> usize {
        let succeeded = |id: &&OpId| {
            let done =
                self.ops.get(**id).is_some_and(|op| op.state == State::Done && op.error.is_none());
            done && self.ops.release(**id).is_ok()
        };
        ids.iter().take_while(succeeded).count()
    }

    /// As [`collect`](Self::collect), with the memory that the operation owned.
    pub fn collect_held(&mut self, id: OpId) -> Option<Result<(Held, Status)>> {
        let done = self.ops.get_mut(id).filter(|op| op.state == State::Done);
        let held = done.map(|op| std::mem::take(&mut op.held)).unwrap_or_default();
        Some(self.collect(id)?.map(|status| (held, status)))
    }

    /// Whether `id` has yet to be collected.
    #[inline]
    pub fn exists(&self, id: OpId) -> bool {
        self.ops.get(id).is_some()
    }

    /// Changes whenever an operation finishes or a peer fails.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.ops.finished.wrapping_add(self.failures.len() as u64)
    }

    /// Asks for a [`Notice`] when `id` finishes, or now if it has.
    pub fn notify(&mut self, id: OpId) {
        if let Some(op) = self.ops.get_mut(id) {
            op.listener = Listener::Callbacks;
        }
        if self.is_finished(id) {
            self.ops.notices.push_back(Notice::Finished(id));
        }
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.ops.notices.is_empty()
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.ops.notices.pop_front()
    }

    /// Gives back the memory of a flood that has passed.
    pub fn trim(&mut self) {
        self.posted.trim();
        self.unexpected.trim();
    }

    /// Starts every counter that may wrap at `start`.
    #[cfg(test)]
    pub fn wind_to(&mut self, start: u64) {
        self.ops.wind_to(start);
        self.claims = start;
        self.peers.iter_mut().for_each(|peer| peer.frames_sent = start);
    }

    /// Queues a control frame.
    fn answer(&mut self, to: Rank, header: Header) {
        if self.peers[to.index()].error().is_none() {
            self.peers[to.index()].control.push_back(header);
            self.list(to);
        }
    }

    #[inline]
    fn list(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.peers[rank.index()].listed, true) {
            self.listed.push(rank);
        }
    }
}

#[cold]
fn already_collected() -> Error {
    Error::invalid("this operation's outcome has already been taken")
}
