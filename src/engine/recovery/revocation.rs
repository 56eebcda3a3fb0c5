//! Revoking a group: its collectives end on every member, and so do those of its descendants. The
//! program's own `revoke` ends their plain sends and receives too. It lasts until the group's next epoch.
//!
//! Each member passes the news to its [`flood_neighbours`], and to others as those depart. One that
//! does not have the group sends it back, so that it goes round. A peer is also told before any
//! operation with it is withdrawn, and so never takes that for the doing of the program.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::overlay::flood_neighbours;
use crate::engine::Engine;
use crate::engine::schedule::Fault;
use crate::envelope::Context;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Error, Group, Rank, Result};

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

    /// The groups that are revoked without their descendants.
    pub fn lone_groups(&self) -> impl Iterator<Item = Context> {
        self.in_force.keys().copied().filter(|&it| self.own(it) == Some(Reach::Group))
    }

    pub fn ends_messages_of(&self, context: Context) -> bool {
        self.of(context).any(|(_, it)| it.reach == Reach::Messages)
    }

    /// Why an ancestor of the group is revoked, if one is.
    pub fn inherited_by(&self, context: Context) -> Option<Fault> {
        self.of(context).find(|(key, _)| key.0 != context).map(|(_, it)| it.cause)
    }
}

impl Engine {
    /// The program's `revoke`.
    pub fn revoke(&mut self, group: &Group) -> Result<()> {
        self.check_group(group)?;
        self.revoke_for_loss(group, Reach::Messages);
        self.drop_revoked_messages();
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
            self.enforce_revocations();
        }
    }

    /// Returns whether it is news.
    fn add_revocation(&mut self, key: Key, cause: Fault, reach: Reach) -> bool {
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

    /// Whether any revocation concerns a group that is new to this rank.
    pub(in crate::engine) fn may_be_revoked(
        &self,
        context: Context,
        parent: Option<Context>,
    ) -> bool {
        let Revocations { all, in_force, .. } = &self.recovery.revocations;
        parent.iter().chain([&context]).any(|it| in_force.contains_key(it))
            || all.range((context, 0)..=(context, u64::MAX)).next().is_some()
    }

    pub(super) fn hear_revocations(&mut self) {
        let departures = self.protocol.departed().len();
        let known = std::mem::replace(&mut self.recovery.revocations.departures, departures);
        let (mut is_news, mut has_new_gap) = (false, known != departures);
        for (from, notice) in self.protocol.take_revocations() {
            let key @ (context, _) = (notice.context, notice.call);
            if notice.subject == Subject::LeftOut {
                is_news |= self.accept_being_left_out(key);
                continue;
            }
            let Subject::Revocation(reach) = notice.subject else {
                self.recovery
                    .revocations
                    .all
                    .entry(key)
                    .and_modify(|it| has_new_gap |= it.bypassed.insert(from));
                continue;
            };
            self.make_if_predefined(context);
            if self.groups.get(context).is_some_and(|known| known.epoch > key.1) {
                continue;
            } else if self.groups.live(context).is_none() || self.is_left_behind(context, key.1) {
                self.protocol.send_notice(from, Notice { subject: Subject::Bypass, ..notice });
            }
            let cause = Fault::in_word(notice.word, self.protocol.size());
            is_news |= self.add_revocation(key, cause, reach);
        }
        if is_news {
            self.enforce_revocations();
            self.drop_revoked_messages();
        } else if has_new_gap {
            self.flood();
        }
    }

    /// Ends this rank's collectives in the group, and has its `shrink` fail. Returns whether that is news.
    fn accept_being_left_out(&mut self, key @ (context, epoch): Key) -> bool {
        let is_kept = !self.groups.is_dropped(context);
        let known = self.groups.get_mut(context).filter(|it| is_kept && it.epoch == epoch);
        known.map(|known| known.is_left_out = true).is_some()
            && self.add_revocation(key, Fault::Failed(self.rank), Reach::Family)
    }

    /// Works out which groups are revoked now, and ends what waits in them.
    pub(in crate::engine) fn enforce_revocations(&mut self) {
        let Revocations { all, in_force, .. } = &mut self.recovery.revocations;
        if all.is_empty() && in_force.is_empty() {
            return;
        }
        let epoch_of = |context| self.groups.get(context).map(|known| known.epoch);
        all.retain(|&(context, epoch), _| epoch_of(context) <= Some(epoch));
        in_force.clear();
        for (context, known) in self.groups.parents_first().filter(|_| !all.is_empty()) {
            let above = known.parent.and_then(|it| in_force.get(&it)).into_iter().flatten();
            let mut keys: Vec<_> =
                above.filter(|key| all[key].reach > Reach::Group).copied().collect();
            keys.extend(Some((context, known.epoch)).filter(|key| all.contains_key(key)));
            in_force.extend((!keys.is_empty()).then_some((context, keys)));
        }
        self.note_activity();
        self.flood();
        self.halt_revoked_schedules();
        self.refuse_revoked_messages();
        for (id, context, peer) in self.protocol.revoked_operations() {
            peer.into_iter().for_each(|peer| self.tell_of_revocations(context, peer));
            self.protocol.end_revoked(&mut self.wire, id);
        }
        self.protocol.wake_recovery();
    }

    /// Tells the protocol in which contexts new sends and receives fail.
    fn refuse_revoked_messages(&mut self) {
        let revocations = &self.recovery.revocations;
        let causes = revocations.in_force.keys().filter_map(|&context| {
            let (_, it) = revocations.of(context).find(|(_, it)| it.reach == Reach::Messages)?;
            Some((context, it.cause))
        });
        let causes: Vec<_> = causes.collect();
        let errors = causes.into_iter().map(|(context, cause)| (context, self.error_for(cause)));
        let errors: HashMap<Context, Error> = errors.collect();
        self.protocol.set_revoked(errors);
    }

    /// A group that is shrinking may get messages of its next epoch, so those wait for the decision.
    fn drop_revoked_messages(&mut self) {
        let (revocations, shrinks) = (&self.recovery.revocations, &self.recovery.shrinks);
        for &context in revocations.in_force.keys().filter(|&&it| !shrinks.cover(it)) {
            self.protocol.drop_revoked(context.collective());
            if revocations.ends_messages_of(context) {
                self.protocol.drop_revoked(context);
            }
        }
    }

    fn flood(&mut self) {
        let revocations = &self.recovery.revocations;
        let keys = revocations.in_force.keys().flat_map(|&it| revocations.of(it).map(|it| it.0));
        for key in keys.collect::<BTreeSet<_>>() {
            let Some(group) = self.groups.live(key.0) else { continue };
            let (members, revocation) = (group.members(), &self.recovery.revocations.all[&key]);
            let is_absent = |rank: u32| {
                let member = members[rank as usize];
                self.protocol.has_departed(member) || revocation.bypassed.contains(&member)
            };
            for rank in flood_neighbours(group.rank().0, group.size(), is_absent) {
                self.tell(key, members[rank as usize]);
            }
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
        let before = all.len();
        all.retain(|key, it| {
            it.unused_ticks += u64::from(!in_use.contains(key) && self.groups.is_dropped(key.0));
            it.unused_ticks < LINGERING_TICKS
        });
        if all.len() < before {
            self.enforce_revocations();
        }
        self.drop_revoked_messages();
    }
}
