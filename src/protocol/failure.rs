//! Peers that close or fail: which operations end, who is told, and which waits can never end.

use std::sync::Arc;

use super::completion::Event;
use super::frame::Header;
use super::operation::{OpId, Operation, State};
use super::peer::{Peer, PeerState};
use super::{Deferred, Protocol};
use crate::envelope::Context;
use crate::log::log;
use crate::transport::{Departure, Wire};
use crate::{Error, Failure, Group, Rank};

impl Protocol {
    /// The peers that have failed, in the order noticed.
    pub fn failures(&self) -> &[Arc<Failure>] {
        &self.failures
    }

    /// The peers that have closed or failed, in the order noticed.
    pub fn departed(&self) -> &[Rank] {
        &self.departed
    }

    pub fn has_departed(&self, rank: Rank) -> bool {
        self.departure_of(rank).is_some()
    }

    pub fn departure_of(&self, rank: Rank) -> Option<&Error> {
        self.peers[rank.index()].error()
    }

    /// Of two live ranks that have lost each other, a `shrink` can keep only one. That is the lower,
    /// unless it is the one that is cut off from all. Returns whether this rank is the one left out.
    pub fn must_give_way_to(&self, rank: Rank) -> bool {
        self.prevailing.contains(&rank)
    }

    /// Whether a message to `rank` has been sent, or is queued.
    pub fn has_written_to(&self, rank: Rank) -> bool {
        self.has_sent_to(rank) || !self.peers[rank.index()].queue.is_empty()
    }

    pub fn has_sent_to(&self, rank: Rank) -> bool {
        self.peers[rank.index()].messages_sent > 0
    }

    /// Fails every operation that needs `rank`. Its whole messages stay to be received.
    pub(super) fn on_departure(&mut self, rank: Rank, host: Arc<str>, how: Departure) {
        let peer = &mut self.peers[rank.index()];
        if peer.error().is_some() {
            return;
        }
        self.obstacles += 1;
        self.departed.push(rank);
        self.completions.push_front(Event::Recover);
        if matches!(how, Departure::Isolated(_))
            || matches!(how, Departure::Unreachable(_)) && rank < self.me
        {
            self.prevailing.insert(rank);
        }
        let error = match how {
            Departure::Closed => Error::PeerClosed { rank, host },
            Departure::Failed(cause)
            | Departure::Unreachable(cause)
            | Departure::Isolated(cause) => {
                Error::PeerFailed(Arc::new(Failure { rank, host, cause }))
            }
        };
        let Peer { window, held, in_backlog, messages_sent, messages_received, .. } = *peer;
        let (state, owed) = (PeerState::Gone(error.clone().into()), window - held);
        *peer = Peer {
            state,
            window,
            held,
            owed,
            in_backlog,
            messages_sent,
            messages_received,
            ..Peer::default()
        };
        self.budget.waiting.retain(|&other| other != rank);
        self.settle(rank);

        // The transport has given its buffers back, so the sends that it has acknowledged can finish.
        for work in std::mem::take(&mut self.deferred) {
            match work {
                Deferred::Frame(from, Header::Ack { send })
                    if from == rank && !self.is_finished(send) =>
                {
                    self.finish(send)
                }
                _ => self.deferred.push_back(work),
            }
        }
        for id in self.ops.of_peer(Some(rank)) {
            match self.ops.get(id).map(|op| op.state) {
                // A receive that is being filled ends with its transfer.
                None | Some(State::Done | State::Filling) => {}
                Some(State::Posted) => self.fail_unmatched(id, error.clone()),
                Some(_) => self.fail(id, error.clone()),
            }
        }
        let Error::PeerFailed(failure) = error else {
            return log!(DEBUG, rank = self.me.0, "{error}");
        };
        log!(ERROR, rank = self.me.0, "{failure}");
        self.failures.push(failure);
        self.counts.served = self.counts.served.wrapping_add(1);
        for id in self.ops.of_peer(None) {
            if self.has_failure_for(id) {
                self.notify(id);
            }
        }
    }

    /// Fails a receive as if it had met the last message of all, so that one which is put back still
    /// comes before the error.
    fn fail_unmatched(&mut self, id: OpId, error: Error) {
        self.record_match(id, &self.ops[id].pattern.example(), 0, u64::MAX);
        self.fail(id, error);
    }

    /// Treats a peer that the transport still has as failed.
    pub(super) fn expel(&mut self, wire: &mut impl Wire, rank: Rank, cause: &str) {
        for id in self.ops.of_peer(Some(rank)) {
            self.cancel_zero_copy(wire, id, true);
        }
        wire.disown(rank);
        self.on_departure(rank, wire.host(rank), Departure::Failed(cause.into()));
    }

    /// Fails a new receive that nothing can match. One from any source starts after the failures
    /// that its context has already reported.
    #[cold]
    pub(super) fn check_new_receive(&mut self, id: OpId) {
        let pattern = self.ops[id].pattern;
        if self.refuse_if_revoked(id) {
            return;
        }
        match pattern.source {
            _ if pattern.context.is_claimed() => {
                self.fail_unmatched(
                    id,
                    Error::invalid("the claimed message was already received, or has another tag"),
                );
            }
            Some(rank) => {
                if let Some(error) = self.peers[rank.index()].error() {
                    self.fail_unmatched(id, error.clone());
                }
            }
            None if self.failures.is_empty() => {}
            None => self.ops.extra_mut(id).reported = self.reported_in(pattern.context),
        }
    }

    /// Whether `id` is a pending receive from any source that has a failure to report.
    #[inline(always)]
    pub(super) fn has_failure_for(&self, id: OpId) -> bool {
        !self.failures.is_empty() && self.unreported_by(id).is_some()
    }

    /// Whether a new receive that finds no message would have an error to report.
    #[cold]
    pub(super) fn has_error_for(
        &self,
        context: Context,
        source: Option<Rank>,
        group: Option<&Group>,
    ) -> bool {
        match source {
            _ if context.is_claimed() || self.revoked.contains_key(&context) => true,
            Some(rank) => self.peers[rank.index()].error().is_some(),
            None => self.next_failure(self.reported_in(context), group).is_some(),
        }
    }

    /// The next failure that the pending receive `id` has not reported.
    pub(super) fn take_failure_for(&mut self, id: OpId) -> Option<Error> {
        let nth = self.unreported_by(id)?;
        self.ops.extra_mut(id).reported = nth + 1;
        let reported = self.reported.entry(self.ops[id].pattern.context).or_default();
        *reported = (*reported).max(nth + 1);
        Some(Error::PeerFailed(self.failures[nth].clone()))
    }

    fn reported_in(&self, context: Context) -> usize {
        self.reported.get(&context).copied().unwrap_or(0)
    }

    #[inline(never)]
    pub(super) fn unreported_by(&self, id: OpId) -> Option<usize> {
        self.ops.get(id).filter(|op| is_pending_wildcard(op))?;
        let extra = self.ops.extra(id);
        self.next_failure(extra.map_or(0, |it| it.reported), extra.and_then(|it| it.group.as_ref()))
    }

    fn next_failure(&self, reported: usize, group: Option<&Group>) -> Option<usize> {
        let concerns = |rank| group.is_none_or(|group| group.rank_of(rank).is_some());
        (reported..self.failures.len()).find(|&nth| concerns(self.failures[nth].rank))
    }

    /// The unfinished operations.
    pub fn pending(&self) -> Vec<OpId> {
        self.ops.select(|_| true)
    }

    /// The peers that unfinished work depends on, with repeats. `None` stands for any rank.
    pub fn awaited(&mut self) -> impl Iterator<Item = Option<Rank>> {
        self.backlog.iter().copied().map(Some).chain(self.ops.peers())
    }

    /// The peer of `id` if that is a receive or a probe with no message. It may be `None`, for any.
    pub fn awaited_by(&self, id: OpId) -> Option<Option<Rank>> {
        self.ops.get(id).filter(|op| op.state == State::Posted).map(Operation::peer)
    }

    /// Whether no other rank can ever finish `id`.
    pub fn would_deadlock(&self, id: OpId) -> bool {
        let group = self.ops.extra(id).and_then(|extra| extra.group.as_ref());
        !self.is_finished(id) && self.is_alone(self.ops[id].peer(), group)
    }

    /// Whether no other rank is left among `peer`, or else `group`, or else the job.
    pub fn is_alone(&self, peer: Option<Rank>, group: Option<&Group>) -> bool {
        let absent = |rank: Rank| {
            rank == self.me
                || self.peers.get(rank.index()).is_none_or(|peer| peer.error().is_some())
        };
        match (peer, group) {
            (Some(rank), _) => absent(rank),
            (None, Some(group)) => group.members().iter().copied().all(absent),
            (None, None) => (0..self.peers.len() as u32).map(Rank).all(absent),
        }
    }
}

fn is_pending_wildcard(op: &Operation) -> bool {
    op.state == State::Posted && op.peer().is_none()
}
