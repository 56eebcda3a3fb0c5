//! Groups outside the family of a `shrink`, which have been revoked alone to free a member that waited
//! there. If all of their members take part, the `shrink` *adopts* them: they start a new epoch too.
#![forbid(unsafe_code)]

use super::agreement::Revoked;
use super::leftovers::Fences;
use crate::engine::Engine;
use crate::envelope::Context;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Group, Rank};

impl Engine {
    /// Those that this rank proposes. Unrelated groups that C has named may share a context.
    pub(super) fn adopted_by(&self, group: &Group) -> impl Iterator<Item = Context> {
        let is_covered =
            |&member: &Rank| group.rank_of(member).is_some() || self.protocol.has_departed(member);
        self.recovery.revocations.lone.iter().copied().filter(move |&context| {
            !(context.is_numbered() || self.groups.has_left(context))
                && self.groups.live(context).is_some_and(|it| it.members().iter().all(is_covered))
        })
    }

    /// Ends the epoch in which a group is `revoked`, for a decision that has `left_out` some ranks.
    pub(super) fn adopt(&mut self, revoked: Revoked, fences: &Fences, left_out: &[Rank]) {
        let (context, epoch) = (Context(revoked.context), revoked.epoch);
        if self.groups.has_left(context) {
            return;
        }
        // Another `shrink` must not take them to the same epoch later, when its calls are under way.
        let group = self.groups.live(context);
        let is_member =
            |&&rank: &&Rank| group.as_ref().is_some_and(|it| it.rank_of(rank).is_some());
        for &rank in left_out.iter().filter(is_member) {
            let subject = Subject::LeftOut { of_family: false };
            self.protocol.send_notice(rank, Notice { context, call: epoch, word: 0, subject });
        }
        self.drop_leftovers_of_group(context, fences, left_out);
        // If the program has revoked the group meanwhile, only a `shrink` of its own ends that.
        let wider = self.recovery.revocations.own(context).filter(|&it| it > Reach::Group);
        let wider = wider.zip(self.why_revoked(context));
        self.groups.begin_epoch(context, epoch + 1);
        if let Some((reach, cause)) = wider {
            self.add_revocation((context, epoch + 1), cause, reach);
        }
        self.enforce_revocations([context]);
    }
}
