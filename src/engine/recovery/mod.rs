//! Going on after a failure: a [`revocation`] frees the members that wait, and an [`agreement`] gives
//! them all the same survivors. [`shrink`] joins the two to the engine.

mod adoption;
pub(crate) mod agreement;
mod circles;
mod leftovers;
pub(crate) mod overlay;
mod questions;
mod revocation;
mod shrink;

use std::collections::{BTreeSet, HashSet};

pub(super) use leftovers::Leftovers;

use super::Engine;
use super::schedule::Fault;
use crate::{Error, Group, Rank, Result};

#[derive(Default)]
pub(super) struct Recovery {
    revocations: revocation::Revocations,
    /// In the order begun.
    shrinks: Vec<shrink::Shrink>,
    latecomers: leftovers::Latecomers,
    /// The probes that this rank has sent or passed on since it stalled.
    probes: HashSet<(u32, bool)>,
    /// The ranks that some `shrink` has left out. Their loss explains no later trouble.
    left_out: BTreeSet<Rank>,
    /// Whether any group is revoked or shrinking, so that a collective must ask before it goes on.
    pub is_active: bool,
}

impl Engine {
    /// Acts on new revocations, on departures, and on the messages of agreements.
    #[cold]
    pub(super) fn recover(&mut self) {
        self.hear_revocations();
        self.advance_shrinks();
    }

    pub(super) fn tick_recovery(&mut self) {
        self.tick_revocations();
        self.revoke_overdue_groups();
        self.ask_awaited_members();
        self.drop_latecomers();
        if !self.clock.is_long_idle() {
            self.recovery.probes = HashSet::new();
        }
    }

    fn note_activity(&mut self) {
        let Recovery { revocations, shrinks, is_active, .. } = &mut self.recovery;
        *is_active = !revocations.is_empty() || !shrinks.is_empty();
    }

    fn check_group(&self, group: &Group) -> Result<()> {
        let own = self.groups.live(group.context()).filter(|own| own.is_same(group));
        own.map(drop).ok_or_else(Error::foreign_group)
    }

    /// The loss of a member that this rank has seen, or that a collective has told it of. A failure
    /// comes before a close.
    fn loss_in(&self, group: &Group) -> Option<Fault> {
        let closed = self.protocol.departed().iter().copied().map(Fault::Closed);
        let concerns = |fault: &Fault| fault.lost().is_some_and(|it| group.rank_of(it).is_some());
        self.losses().chain(closed).find(concerns)
    }

    /// The loss that may have made this rank skip a call on its way to a `shrink`.
    fn loss_behind_shrink_of(&self, group: &Group) -> Option<Fault> {
        self.loss_in(group).or_else(|| self.losses().find(|it| it.lost().is_some()))
    }

    /// The loss that is likeliest to have made this rank leave a call, if it has yet to recover from one.
    pub(super) fn recent_loss(&self) -> Option<Fault> {
        self.losses().find(|it| it.lost().is_some_and(|it| !self.recovery.left_out.contains(&it)))
    }

    fn losses(&self) -> impl Iterator<Item = Fault> {
        let seen = self.protocol.failures().iter().rev().map(|failure| Fault::Failed(failure.rank));
        let is_failure = |fault: &Fault| matches!(fault, Fault::Failed(_));
        seen.chain(self.recent_faults().filter(is_failure)).chain(self.recent_faults())
    }
}
