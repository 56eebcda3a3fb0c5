//! Matching, credits and rendezvous, as a state machine that reads no clock and does no I/O.
//!
//! Frames come in through [`Events`](crate::transport::Events), which only queues answers. They go
//! out when [`Protocol::flush`] is given a transport.
//!
//! A message goes eagerly if it is short enough and its sender has credit for it. Otherwise the
//! sender announces it with a request to send (RTS), and sends the payload when the receiver
//! answers with a clear to send (CTS). Both kinds share one ordered queue for each pair of ranks,
//! so messages match in the order sent.
#![forbid(unsafe_code)]

mod cancel;
mod close;
mod closed;
mod completion;
mod credit;
mod deadlock;
mod failure;
mod fill;
mod frame;
mod inbound;
mod matcher;
mod message;
mod operation;
mod outbound;
mod peer;
mod put_back;
mod receive;
mod rendezvous;
mod report;
mod revoked;
mod send;
#[cfg(test)]
mod simulation;
mod subscription;
mod table;
mod transfer;
mod zero_copy;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

pub(crate) use cancel::Orphaned;
pub(crate) use completion::{Completion, Event};
pub(crate) use credit::allowance;
pub(crate) use deadlock::PATIENT_TICKS;
pub(crate) use frame::{Header, Notice, Reach, Subject};
pub(crate) use operation::{Held, Listener, OpId, Target};
pub use report::{Activity, Pending, Snapshot, Traffic, Waiting};
pub(crate) use send::Mode;

use crate::envelope::Context;
use crate::{Error, Failure, Rank};
#[cfg(test)]
use simulation::Peers;
use table::Operations;

/// By rank.
#[cfg(not(test))]
type Peers = Vec<peer::Peer>;

pub(crate) struct Protocol {
    me: Rank,
    /// Messages shorter than this may go eagerly.
    eager_below: usize,
    peers: Peers,
    ops: Operations,
    /// Every unfinished send and flush in order, and some that have finished.
    sends: VecDeque<OpId>,
    posted: matcher::Posted,
    unexpected: matcher::Unexpected,
    /// How many messages have arrived.
    arrivals: u64,
    rematch: put_back::Rematch,
    /// The peeks that wait for a transfer.
    peeks: Vec<OpId>,
    spares: message::Spares,
    budget: credit::Budget,
    /// The peers with output.
    backlog: Vec<Rank>,
    deferred: VecDeque<Deferred>,
    completions: VecDeque<Event>,
    counts: completion::Counts,
    /// How many operations had finished when a poll last stopped at an unexpected message.
    finished_at_stop: u64,
    subscriptions: BTreeMap<OpId, subscription::Subscription>,
    /// The transfers that could read their payloads themselves, and for how many looks each has waited.
    readable: VecDeque<(OpId, u32)>,
    detector: deadlock::Detector,
    /// How many peers have departed and contexts are revoked. With none, no new receive fails.
    obstacles: usize,
    /// The peers that have closed or failed, and then only the failures, in the order noticed.
    departed: Vec<Rank>,
    failures: Vec<Arc<Failure>>,
    /// The peers that may be alive, and whose loss leaves this rank out of a `shrink` and not them.
    prevailing: HashSet<Rank>,
    revoked: HashMap<Context, Error>,
    /// The notices about revocations that the engine has yet to take.
    revocations: Vec<(Rank, Notice)>,
    /// How many of `failures` the receives from any source in each context have reported.
    reported: HashMap<Context, usize>,
    /// How many contexts messages have been set aside in.
    claims: u64,
    closed: closed::Closed,
    /// Whether a table has grown past the ordinary since all were last shrunk to fit.
    was_flooded: bool,
    phase: close::Phase,
    undelivered: close::Undelivered,
}

/// Work that needs the transport, left for the next flush.
enum Deferred {
    /// Send the CTS of this transfer.
    Request {
        transfer: OpId,
        may_skip_frames: bool,
    },
    /// Give the transport this part of a send's payload, for the transfer that has `tag`.
    ZeroCopy {
        send: OpId,
        part: Range<usize>,
        tag: u64,
    },
    /// Act on a frame that may take a buffer back from the transport, or is from this rank itself.
    Frame(Rank, Header),
    Expel(Rank, String),
}

impl Protocol {
    /// With an `eager_limit` of zero, every message is announced.
    pub fn new(me: Rank, size: u32, budget: u64, eager_limit: usize) -> Self {
        let budget = credit::Budget::new(budget, size);
        let mut peers = Peers::new();
        peers.resize_with(size as usize, || peer::Peer::new(budget.allowance));
        // Sends to self are outside the budget.
        peers[me.index()].window = u64::MAX;
        Self {
            me,
            eager_below: if eager_limit == 0 { 0 } else { eager_limit.saturating_add(1) },
            peers,
            ops: Operations::new(),
            sends: VecDeque::new(),
            posted: Default::default(),
            unexpected: Default::default(),
            arrivals: 0,
            rematch: Default::default(),
            peeks: Vec::new(),
            spares: Default::default(),
            budget,
            backlog: Vec::new(),
            deferred: VecDeque::new(),
            completions: VecDeque::new(),
            counts: Default::default(),
            finished_at_stop: 0,
            subscriptions: BTreeMap::new(),
            was_flooded: false,
            readable: VecDeque::new(),
            detector: Default::default(),
            obstacles: 0,
            departed: Vec::new(),
            prevailing: HashSet::new(),
            revoked: HashMap::new(),
            revocations: Vec::new(),
            failures: Vec::new(),
            reported: HashMap::new(),
            // Far from any other rank's, so that a claim given to the wrong endpoint finds nothing.
            claims: u64::from(me.0) << 46,
            closed: Default::default(),
            phase: close::Phase::Open,
            undelivered: Default::default(),
        }
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.peers.len() as u32
    }

    /// Gives back the memory of a flood that has passed, and returns whether one has.
    pub fn trim(&mut self) -> bool {
        self.was_flooded |= self.ops.all.len().max(self.unexpected.capacity()) > ORDINARY;
        let has_shrunk = self.ops.trim();
        if has_shrunk {
            self.forget_finished_sends();
        }
        // A queue that shrank while the flood drained may have stopped just short of oversized.
        let is_over = self.was_flooded && self.ops.all.len().max(self.unexpected.len()) <= KEPT;
        if is_over {
            // The spare buffers lie all over the flood's memory, and each keeps a page resident.
            (self.was_flooded, self.spares) = Default::default();
        }
        let should_shrink = |len, capacity| is_over || is_oversized(len, capacity);
        self.posted.trim(should_shrink);
        self.rematch.trim(&self.ops);
        peer::trim(&mut self.peers, should_shrink);
        trim(&mut self.sends, should_shrink);
        trim(&mut self.deferred, should_shrink);
        trim(&mut self.completions, should_shrink);
        trim(&mut self.readable, should_shrink);
        self.unexpected.trim(should_shrink) | has_shrunk | is_over
    }

    /// Queues a control frame.
    fn answer(&mut self, to: Rank, header: Header) {
        if to == self.me {
            self.deferred.push_back(Deferred::Frame(to, header));
        } else if self.peers[to.index()].error().is_none() {
            self.peers[to.index()].control.push_back(header);
            self.add_to_backlog(to);
        }
    }

    #[inline]
    fn add_to_backlog(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.peers[rank.index()].in_backlog, true) {
            self.backlog.push(rank);
        }
    }
}

/// The table of operations always keeps this many slots.
const KEPT: usize = 1 << 12;
/// Other tables keep room for this many entries, so that ordinary bursts allocate nothing.
const ORDINARY: usize = 1 << 14;

/// Whether a table with room for `capacity` entries should shrink, now that it has `len`.
#[inline]
pub(crate) fn is_oversized(len: usize, capacity: usize) -> bool {
    capacity > ORDINARY && len < capacity / 4
}

#[inline]
fn trim<T>(queue: &mut VecDeque<T>, should_shrink: impl Fn(usize, usize) -> bool) {
    if should_shrink(queue.len(), queue.capacity()) {
        queue.shrink_to_fit();
    }
}
