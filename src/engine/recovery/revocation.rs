//! Revoking a group: its collectives end on every member, and so do those of its descendants. The
//! program's own `revoke` ends their plain sends and receives too. It lasts until the group's next epoch.
//!
//! Each member passes the news to its [`flood_neighbours`], and to others as those depart. One that
//! does not have the group sends it back, so that it goes round. A peer is also told before any
//! operation with it is withdrawn, and so never takes that for the doing of the program.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use super::overlay::flood_neighbours;
use crate::engine::Engine;
use crate::engine::groups::Known;
use crate::engine::schedule::Fault;
use crate::envelope::Context;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Group, Rank, Result};

/// For this many ticks after the last of its groups is dropped, a revocation drops their late messages.
const LINGERING_TICKS: u64 = 100;

/// A group, and the epoch in which it is revoked.
type Key = (Context, u64);

#[derive(Default)]
pub(super) struct Revocations {
    /// Some are of groups or epochs that this rank has yet to reach.
    all: BTreeMap<Key, Revocation>,
    /// For each group that is revoked now, the revocations of it and of its ancestors.
    in_force: BTreeMap<Context, Vec<Key>>,
    /// The groups that are revoked without their descendants.
    pub lone: BTreeSet<Context>,
    /// How many of the job's departures they have been passed round.
    departures: usize,
}

struct Revocation {
    cause: Fault,
    reach: Reach,
    told: BTreeSet<Rank>,
    /// The members that cannot pass it on.
    bypassed: BTreeSet<Rank>,
    unused_ticks: u64,
}

impl Revocations {
    pub fn is_empty(&self) -> bool {
        self.in_force.is_empty()
    }

    /// The revocations that apply to the group of `context`.
    fn of(&self, context: Context) -> impl Iterator<Item = (Key, &Revocation)> {
        self.in_force.get(&context.plain()).into_iter().flatten().map(|key| (*key, &self.all[key]))
    }

    /// The reach of the group's own revocation, if it has one.
    pub fn own(&self, context: Context) -> Option<Reach> {
        self.of(context).find(|(key, _)| key.0 == context).map(|(_, it)| it.reach)
    }

    fn revoked_groups(&self) -> Vec<Context> {
        self.in_force.keys().copied().collect()
    }

    /// The revocation that ends the plain messages of the group.
    fn of_messages(&self, context: Context) -> Option<&Revocation> {
        self.of(context).map(|(_, it)| it).find(|it| it.reach == Reach::Messages)
    }

    pub fn ends_messages_of(&self, context: Context) -> bool {
        self.of_messages(context).is_some()
    }

    /// Why an ancestor of the group is revoked, if one is.
    pub fn inherited_by(&self, context: Context) -> Option<Fault> {
        self.of(context).find(|(key, _)| key.0 != context).map(|(_, it)| it.cause)
    }

    /// Works out which apply to a group, from those of its parent. One that is not `known` has none,
    /// and one that has been forgotten takes its own with it.
    fn apply_to(&mut self, context: Context, known: Option<&Known>) {
        let (old, mut keys) = (self.in_force.remove(&context), Vec::new());
        let first_kept = known.map_or(if old.is_some() { u64::MAX } else { 0 }, |it| it.epoch);
        while let Some((&past, _)) = self.all.range((context, 0)..(context, first_kept)).next() {
            self.all.remove(&past);
        }
        if let Some(&Known { parent, epoch, .. }) = known {
            let is_inherited =
                |key: &&Key| self.all.get(key).is_some_and(|it| it.reach > Reach::Group);
            let above = parent.and_then(|it| self.in_force.get(&it)).into_iter().flatten();
            keys.extend(above.filter(is_inherited));
            keys.extend(Some((context, epoch)).filter(|key| self.all.contains_key(key)));
        }
        self.in_force.extend((!keys.is_empty()).then_some((context, keys)));
        self.lone.remove(&context);
        self.lone.extend((self.own(context) == Some(Reach::Group)).then_some(context));
    }
}

impl Engine {
    /// The program's `revoke`.
    pub fn revoke(&mut self, group: &Group) -> Result<()> {
        self.check_group(group)?;
        self.revoke_for_loss(group, Reach::Messages);
        self.drop_revoked_messages(self.groups.family(group.context()));
        self.flush();
        Ok(())
    }

    pub(super) fn revoke_for_loss(&mut self, group: &Group, reach: Reach) {
        let cause = self.loss_in(group).unwrap_or(Fault::Revoked(self.rank));
        self.revoke_known(group.context(), cause, reach);
    }

    pub(super) fn revoke_known(&mut self, context: Context, cause: Fault, reach: Reach) {
        if let Some(epoch) = self.groups.get(context).map(|known| known.epoch)
            && self.add_revocation((context, epoch), cause, reach)
        {
            self.enforce_revocations([context]);
        }
    }

    /// Returns whether it is news.
    pub(super) fn add_revocation(&mut self, key: Key, cause: Fault, reach: Reach) -> bool {
        let all = &mut self.recovery.revocations.all;
        let is_news = all.get(&key).is_none_or(|old| old.reach < reach);
        if is_news {
            let (told, bypassed, unused_ticks) = Default::default();
            all.insert(key, Revocation { cause, reach, told, bypassed, unused_ticks });
        }
        is_news
    }

    /// Why the collectives of `context` have been ended, if they have.
    pub(in crate::engine) fn why_revoked(&self, context: Context) -> Option<Fault> {
        self.recovery.revocations.of(context).next().map(|(_, it)| it.cause)
    }

    pub(super) fn hear_revocations(&mut self) {
        // The groups that are newly revoked, and those whose revocation must go round a new gap.
        let (mut news, mut gaps) = (Vec::new(), Vec::new());
        let (departures, revocations) =
            (self.protocol.departed().len(), &mut self.recovery.revocations);
        if std::mem::replace(&mut revocations.departures, departures) != departures {
            gaps = revocations.revoked_groups();
        }
        for (from, notice) in self.protocol.take_revocations() {
            let key @ (context, _) = (notice.context, notice.call);
            match notice.subject {
                Subject::Revocation(reach) => {
                    news.extend(self.accept_revocation(from, notice, reach).then_some(context))
                }
                Subject::LeftOut { of_family } => {
                    news.extend(self.accept_being_left_out(key, of_family).then_some(context))
                }
                _ => {
                    let revocation = self.recovery.revocations.all.get_mut(&key);
                    gaps.extend(
                        revocation.is_some_and(|it| it.bypassed.insert(from)).then_some(context),
                    );
                }
            }
        }
        let revoked = self.enforce_revocations(news);
        self.drop_revoked_messages(revoked);
        gaps.into_iter().for_each(|context| self.flood(context));
    }

    /// Returns whether it is news.
    fn accept_revocation(&mut self, from: Rank, notice: Notice, reach: Reach) -> bool {
        let key @ (context, epoch) = (notice.context, notice.call);
        self.make_if_predefined(context);
        if self.groups.get(context).is_some_and(|known| known.epoch > epoch) {
            return false;
        } else if self.groups.live(context).is_none() || self.is_left_behind(context, epoch) {
            self.protocol.send_notice(from, Notice { subject: Subject::Bypass, ..notice });
        }
        self.add_revocation(key, Fault::in_word(notice.word, self.protocol.size()), reach)
    }

    /// Ends this rank's collectives in the group, and has its `shrink` fail. Returns whether that is news.
    fn accept_being_left_out(&mut self, key @ (context, epoch): Key, of_family: bool) -> bool {
        if self.groups.get(context).is_none_or(|known| known.epoch != epoch) {
            return false;
        }
        let (left, reach) = if of_family {
            (self.groups.family(context), Reach::Family)
        } else {
            (vec![context], Reach::Group)
        };
        left.into_iter().for_each(|it| self.groups.leave(it));
        !self.groups.is_dropped(context)
            && self.add_revocation(key, Fault::Failed(self.rank), reach)
    }

    /// Works out which of the `changed` groups and their descendants are revoked now, ends what waits
    /// in those, and gives them.
    pub(in crate::engine) fn enforce_revocations(
        &mut self,
        changed: impl IntoIterator<Item = Context>,
    ) -> Vec<Context> {
        let revocations = &mut self.recovery.revocations;
        if revocations.all.is_empty() && revocations.is_empty() {
            return Vec::new();
        }
        let mut contexts: Vec<_> =
            changed.into_iter().flat_map(|it| self.groups.family(it)).collect();
        contexts
            .iter()
            .for_each(|&context| revocations.apply_to(context, self.groups.get(context)));
        self.note_activity();
        for &context in &contexts {
            let cause = self.recovery.revocations.of_messages(context).map(|it| it.cause);
            let error = cause.map(|cause| self.error_for(cause));
            self.protocol.set_revoked(context, error);
            self.flood(context);
        }
        contexts.retain(|&context| self.why_revoked(context).is_some());
        if !contexts.is_empty() {
            self.halt_revoked_schedules();
            for (id, context, peer) in self.protocol.revoked_operations() {
                peer.into_iter().for_each(|peer| self.tell_of_revocations(context, peer));
                self.protocol.end_revoked(&mut self.wire, id);
            }
            self.protocol.wake_recovery();
        }
        contexts
    }

    /// The same for every group, also those that have just been forgotten.
    pub(in crate::engine) fn enforce_all_revocations(&mut self) {
        let mut changed = self.recovery.revocations.revoked_groups();
        changed.retain(|&context| self.groups.get(context).is_none());
        changed.extend(self.groups.roots());
        self.enforce_revocations(changed);
    }

    /// A group that is shrinking may get messages of its next epoch, so those wait for the decision.
    fn drop_revoked_messages(&mut self, revoked: Vec<Context>) {
        for context in revoked {
            if self.shrink_over(context).is_none() {
                self.protocol.drop_revoked(context.collective());
                if self.recovery.revocations.ends_messages_of(context) {
                    self.protocol.drop_revoked(context);
                }
            }
        }
    }

    /// Passes on the group's own revocation, if it has one.
    fn flood(&mut self, context: Context) {
        let own = self.recovery.revocations.of(context).find(|(key, _)| key.0 == context);
        let Some(((key, revocation), group)) = own.zip(self.groups.live(context)) else { return };
        let members = group.members();
        let is_absent = |rank: u32| {
            let member = members[rank as usize];
            self.protocol.has_departed(member) || revocation.bypassed.contains(&member)
        };
        for rank in flood_neighbours(group.rank().0, group.size(), is_absent) {
            self.tell(key, members[rank as usize]);
        }
    }

    /// Makes sure that `peer`, a member of the group of `context`, hears why that is revoked.
    pub(in crate::engine) fn tell_of_revocations(&mut self, context: Context, peer: Rank) {
        let keys: Vec<_> = self.recovery.revocations.of(context).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.tell(key, peer));
    }

    fn tell(&mut self, key @ (context, call): Key, peer: Rank) {
        let it = self.recovery.revocations.all.get_mut(&key).expect("it is in force");
        if peer != self.rank && it.told.insert(peer) {
            let subject = Subject::Revocation(it.reach);
            self.protocol
                .send_notice(peer, Notice { context, call, word: it.cause.word(), subject });
        }
    }

    pub(super) fn tick_revocations(&mut self) {
        let Revocations { all, in_force, .. } = &mut self.recovery.revocations;
        if all.is_empty() {
            return;
        }
        let in_use = in_force.iter().filter(|&(&context, _)| !self.groups.is_dropped(context));
        let in_use: BTreeSet<_> = in_use.flat_map(|(_, keys)| keys).collect();
        let mut expired = Vec::new();
        all.retain(|key, it| {
            // A group that C names may never be made, or have been forgotten. If it is made after all, its calls ask.
            let is_unknown = key.0.is_numbered() && self.groups.get(key.0).is_none();
            it.unused_ticks +=
                u64::from(is_unknown || !in_use.contains(key) && self.groups.is_dropped(key.0));
            expired.extend((it.unused_ticks == LINGERING_TICKS).then_some(key.0));
            it.unused_ticks < LINGERING_TICKS
        });
        self.enforce_revocations(expired);
        self.drop_revoked_messages(self.recovery.revocations.revoked_groups());
    }
}
