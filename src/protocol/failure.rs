//! Peers that close or fail: which operations end, who is told, and which waits are hopeless.

use std::sync::Arc;

use super::Protocol;
use super::operation::{Notice, OpId, Selector, State};
use super::peer::{Peer, PeerState};
use crate::envelope::Context;
use crate::transport::{Awaited, Departure, Transport};
use crate::{Error, Failure, Group, Rank};

impl Protocol {
    /// The peers that have failed, in the order noticed.
    pub fn failures(&self) -> &[Arc<Failure>] {
        &self.failures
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
        let closed = how == Departure::Closed;
        let error = match how {
            Departure::Closed => Error::PeerClosed { rank, host },
            Departure::Failed(cause) => {
                let failure = Arc::new(Failure { rank, host, cause });
                self.failures.push(failure.clone());
                self.ops.notices.push_back(Notice::PeerFailed);
                Error::PeerFailed(failure)
            }
        };
        let Peer { held, listed, messages_sent, messages_received, .. } = *peer;
        let state = PeerState::Gone(error.clone());
        *peer = Peer { state, held, listed, messages_sent, messages_received, ..Peer::default() };
        if closed {
            self.pools.note_closed(rank);
        }
        #[cfg(feature = "capi")]
        if !closed {
            self.alert_host();
        }

        for (id, state) in self.operations_with(rank) {
            if let State::Posted(slot) = state {
                self.posted.remove(slot);
            }
            self.ops.fail(id, error.clone());
        }
    }

    /// Treats a peer that the transport still has as failed.
    pub(super) fn expel(&mut self, wire: &mut impl Transport, rank: Rank, cause: &str) {
        for (id, state) in self.operations_with(rank) {
            if state == State::Placed {
                wire.recall(id.0);
            }
        }
        wire.disown(rank);
        self.on_departure(rank, wire.host(rank), Departure::Failed(cause.into()));
    }

    fn operations_with(&self, rank: Rank) -> Vec<(OpId, State)> {
        let with_rank = self.ops.unfinished().filter(|(_, op)| op.peer == Some(rank));
        with_rank.map(|(id, op)| (id, op.state)).collect()
    }

    /// The peers that unfinished work depends on.
    pub fn awaited(&self) -> Awaited {
        let mut awaited = Awaited { ranks: self.listed.clone(), anyone: false };
        for (_, op) in self.ops.unfinished() {
            match op.peer {
                None => awaited.anyone = true,
                Some(rank) if rank == self.me || awaited.ranks.last() == Some(&rank) => {}
                Some(rank) => awaited.ranks.push(rank),
            }
        }
        awaited
    }

    /// A new wildcard starts after the failures that its context has already been told of.
    #[inline]
    pub(super) fn told_in(&self, context: Context) -> usize {
        if self.failures.is_empty() { 0 } else { self.told.get(&context).copied().unwrap_or(0) }
    }

    /// Whether `id` is a pending wildcard with a failure to report.
    #[inline]
    pub fn has_failure_for(&self, id: OpId) -> bool {
        !self.failures.is_empty() && self.untold_to(id).is_some()
    }

    /// The next failure that the pending wildcard `id` has not reported.
    #[inline]
    pub fn take_failure_for(&mut self, id: OpId) -> Option<Error> {
        if self.failures.is_empty() {
            return None;
        }
        let nth = self.untold_to(id)?;
        self.ops[id].told = nth + 1;
        Some(self.tell(self.ops[id].context, nth))
    }

    /// Ends the pending wildcard `id` with the next failure, if there is one.
    pub fn end_on_failure(&mut self, id: OpId) {
        if let Some(error) = self.take_failure_for(id)
            && self.cancel(id)
        {
            self.ops[id].error = Some(error);
        }
    }

    pub(super) fn failure_for_probe(&mut self, selector: &Selector<'_>) -> Option<Error> {
        let context = selector.pattern.source.is_none().then_some(selector.pattern.context)?;
        let nth = self.next_failure(self.told_in(context), selector.group)?;
        Some(self.tell(context, nth))
    }

    fn untold_to(&self, id: OpId) -> Option<usize> {
        let op = self
            .ops
            .get(id)
            .filter(|op| matches!(op.state, State::Posted(_)) && op.peer.is_none())?;
        self.next_failure(op.told, op.group.as_ref())
    }

    fn next_failure(&self, told: usize, group: Option<&Group>) -> Option<usize> {
        let concerns = |rank| group.is_none_or(|group| group.rank_of(rank).is_some());
        (told..self.failures.len()).find(|&nth| concerns(self.failures[nth].rank))
    }

    fn tell(&mut self, context: Context, nth: usize) -> Error {
        let told = self.told.entry(context).or_default();
        *told = (*told).max(nth + 1);
        Error::PeerFailed(self.failures[nth].clone())
    }

    /// Whether no other rank can ever finish `id`.
    pub fn is_forsaken(&self, id: OpId) -> bool {
        let unfinished = self.ops.get(id).filter(|op| op.state != State::Done);
        unfinished.is_some_and(|op| self.is_alone(op.peer, op.group.as_ref()))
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
