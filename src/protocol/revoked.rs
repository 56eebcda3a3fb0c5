//! Contexts that the program has revoked: their unmatched sends and receives end, and new ones fail.
//! Transfers that have matched run their course. The engine decides which contexts those are.

use std::collections::HashSet;

use super::Protocol;
use super::completion::Event;
use super::frame::Notice;
use super::operation::{Kind, OpId, Operation};
use crate::envelope::{Context, Pattern, Tags};
use crate::transport::Wire;
use crate::{Error, Rank};

impl Protocol {
    /// Has the engine look at its revocations and agreements.
    pub fn wake_recovery(&mut self) {
        self.completions.push_front(Event::Recover);
    }

    #[inline]
    pub fn has_revocations(&self) -> bool {
        !self.revocations.is_empty()
    }

    /// The notices about revocations that have come since the last call.
    pub fn take_revocations(&mut self) -> Vec<(Rank, Notice)> {
        std::mem::take(&mut self.revocations)
    }

    /// Revokes `context`, whose operations get `error`, or else ends its revocation.
    pub fn set_revoked(&mut self, context: Context, error: Option<Error>) {
        if self.revoked.is_empty() && error.is_some() {
            // An injected send is not checked. Each peer's next flush allows them again, once it may.
            self.peers.iter_mut().for_each(|peer| peer.inject_below = 0);
        }
        match error {
            Some(error) => self.revoked.insert(context, error),
            None => self.revoked.remove(&context),
        };
        self.obstacles = self.departed.len() + self.revoked.len();
    }

    /// Fails the new operation `id` if its context is revoked. Returns whether it is.
    #[cold]
    pub(super) fn refuse_if_revoked(&mut self, id: OpId) -> bool {
        let error = self.revoked.get(&self.ops[id].pattern.context).cloned();
        let Some(error) = error else { return false };
        self.ops.extra_mut(id).is_revoked = true;
        self.fail(id, error);
        true
    }

    /// What to report for `error` in `context`. A peer withdraws its side when it hears of a revocation.
    pub(super) fn explain(&self, context: Context, error: Error) -> Error {
        let cause = self.revoked.get(&context).filter(|_| matches!(error, Error::Withdrawn { .. }));
        cause.cloned().unwrap_or(error)
    }

    /// The operations that [`end_revoked`](Self::end_revoked) is for, with their contexts and the
    /// peers that know of them.
    pub fn revoked_operations(&self) -> Vec<(OpId, Context, Option<Rank>)> {
        if self.revoked.is_empty() {
            return Vec::new();
        }
        let revoked = self.ops.iter().filter(|op| {
            op.kind != Kind::Compound && self.revoked.contains_key(&op.pattern.context)
        });
        let peer_of = |op: &Operation| op.peer().filter(|_| op.kind == Kind::Send);
        revoked.map(|op| (op.id, op.pattern.context, peer_of(op))).collect()
    }

    /// Ends `id` with the revocation's error, unless it has matched. The withdrawal of its peer may
    /// have come in the same poll as the revocation, and have ended it already.
    pub fn end_revoked(&mut self, wire: &mut impl Wire, id: OpId) {
        let Some(context) = self.ops.get(id).map(|op| op.pattern.context) else { return };
        let mut error = self.ops.extra(id).and_then(|extra| extra.error.clone());
        self.ops.extra_mut(id).is_revoked = true;
        if !self.is_matched(id) {
            self.withdraw(wire, id);
            error = Some(Error::Withdrawn { rank: self.me });
        }
        if let Some(error) = error.filter(|_| self.exists(id)) {
            self.ops.extra_mut(id).error = Some(self.explain(context, error));
        }
    }

    /// The groups that operations belong to.
    pub fn contexts_in_use(&self) -> HashSet<Context> {
        self.ops.iter().map(|op| op.pattern.context.plain()).collect()
    }

    /// Drops the queued messages of `context`. Their sends end as their ranks hear of the revocation.
    pub fn drop_revoked(&mut self, context: Context) {
        let all = Pattern { context, tags: Tags::ANY, source: None };
        while let Some(slot) = self.unexpected.find(&all) {
            self.discard(slot);
        }
    }
}
