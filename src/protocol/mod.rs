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
mod frame;
mod inbound;
mod inline;
mod matcher;
mod message;
mod operation;
mod outbound;
mod partial;
mod peer;
mod peers;
mod placement;
mod put_back;
mod receive;
mod rendezvous;
mod report;
mod reservation;
mod schedule;
mod send;
mod subscription;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

pub(crate) use completion::Completion;
pub(crate) use credit::allowance;
pub(crate) use frame::Header;
pub(crate) use inline::{Glance, InlineReceive};
pub(crate) use operation::{Held, Landing, Listener, OpId};
pub use report::{Activity, Pending, Snapshot, Traffic, Waiting};
pub(crate) use schedule::Notice;
pub(crate) use send::Mode;

use crate::envelope::Context;
use crate::{Failure, Rank};
use operation::Operations;
use peers::Peers;

pub(crate) struct Protocol {
    me: Rank,
    /// Messages shorter than this may go eagerly.
    eager_below: usize,
    peers: Peers,
    ops: Operations,
    /// Every unfinished send, and some that have finished.
    sends: VecDeque<OpId>,
    posted: matcher::Posted,
    unexpected: matcher::Unexpected,
    spares: message::Spares,
    budget: credit::Budget,
    /// The peers with output.
    backlog: Vec<Rank>,
    chores: VecDeque<Chore>,
    /// The operations that may have something to tell their listener.
    completed: VecDeque<OpId>,
    counts: completion::Counts,
    /// How many operations had finished when a poll last stopped at an unexpected message.
    finished_at_stop: u64,
    subscriptions: HashMap<OpId, subscription::Subscription>,
    /// The receives that could read their payloads themselves, and for how many looks each has waited.
    readable: Vec<(OpId, u32)>,
    detector: deadlock::Detector,
    /// Whether any peer has closed or failed.
    any_departure: bool,
    /// In the order noticed.
    failures: Vec<Arc<Failure>>,
    /// How many of `failures` the receives from any source in each context have reported.
    reported: HashMap<Context, usize>,
    /// How many contexts messages have been set aside in.
    claims: u64,
    closed: closed::Closed,
    phase: close::Phase,
    undelivered: close::Undelivered,
    agenda: schedule::Agenda,
    tasks: reservation::Tasks,
}

/// Work that needs the transport, left for the next flush.
enum Chore {
    /// Send a CTS for the message that this receive has matched.
    Request(OpId, frame::Offer),
    /// Give the transport this part of a send's payload, for the receive that has `tag`.
    Place {
        send: OpId,
        part: Range<usize>,
        tag: u64,
    },
    /// Take the buffer of a send back from the transport, and then act on the receiver's answer.
    Answered(OpId, Header),
    /// The other side has withdrawn from this operation's transfer.
    Abandoned(OpId, frame::Withdrawal),
    /// This receive, which was fetching a payload into the budget, has finished.
    Fetched(OpId),
    Expel(Rank, String),
    /// Stays for as long as the engine has schedules to attend to.
    Remind,
}

impl Protocol {
    /// With an `eager_limit` of zero, every message is announced.
    pub fn new(me: Rank, size: u32, budget: u64, eager_limit: usize) -> Self {
        let budget = credit::Budget::new(budget, size);
        let mut peers = peers::new(size, budget.allowance);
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
            spares: Default::default(),
            budget,
            backlog: Vec::new(),
            chores: VecDeque::new(),
            completed: VecDeque::new(),
            counts: Default::default(),
            finished_at_stop: 0,
            subscriptions: HashMap::new(),
            readable: Vec::new(),
            detector: Default::default(),
            any_departure: false,
            failures: Vec::new(),
            reported: HashMap::new(),
            // Far from any other rank's, so that a claim given to the wrong endpoint finds nothing.
            claims: u64::from(me.0) << 46,
            closed: Default::default(),
            phase: close::Phase::Open,
            undelivered: Default::default(),
            agenda: Default::default(),
            tasks: Default::default(),
        }
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.peers.len() as u32
    }

    /// Gives back the memory of a flood that has passed.
    pub fn trim(&mut self) {
        self.ops.trim();
        self.posted.trim();
        self.unexpected.trim();
        self.forget_finished_sends();
        self.trim_ready();
        trim(&mut self.sends);
        peers::trim(&mut self.peers);
        trim(&mut self.chores);
        trim(&mut self.completed);
        if is_oversized(self.readable.len(), self.readable.capacity()) {
            self.readable.shrink_to_fit();
        }
        if is_oversized(self.subscriptions.len(), self.subscriptions.capacity()) {
            self.subscriptions.shrink_to_fit();
        }
    }

    /// Starts every counter that may wrap at `start`.
    #[cfg(test)]
    pub fn wind_to(&mut self, start: u64) {
        self.ops.serial = start << 32;
        self.counts = completion::Counts { finished: start, served: start };
        self.claims = start;
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            (peer.frames_sent, peer.dequeued) = (start, start as u32);
        }
    }

    /// How much more heap the table of peers would take outside a unit test.
    #[cfg(test)]
    pub fn heap_saved(&self) -> usize {
        self.peers.heap_saved()
    }

    /// Queues a control frame.
    fn answer(&mut self, to: Rank, header: Header) {
        if self.peers[to.index()].error().is_none() {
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

/// Whether a table with room for `capacity` entries should shrink, now that it has `len`.
#[inline]
pub(crate) fn is_oversized(len: usize, capacity: usize) -> bool {
    capacity > 1 << 14 && len < capacity / 4
}

#[inline]
fn trim<T>(queue: &mut VecDeque<T>) {
    if is_oversized(queue.len(), queue.capacity()) {
        queue.shrink_to_fit();
    }
}
