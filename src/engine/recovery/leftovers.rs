//! Dropping the messages of an epoch that a `shrink` has ended, and none of the next.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::Recovery;
use crate::engine::Engine;
use crate::engine::groups::Groups;
use crate::envelope::{Context, Envelope, Pattern};
use crate::{Group, Rank, Tag};

/// Late messages are dropped for this many of the latest agreements.
const REMEMBERED: usize = 64;

/// Which messages are from the old epoch of a group's family.
pub(in crate::engine) struct Leftovers {
    /// Those of the family's collectives, and of its plain messages if they were revoked.
    contexts: HashSet<Context>,
    /// Whether the plain messages of the whole family were.
    ends_messages: bool,
    fences: Fences,
}

/// For each member, the number of the last arrival that can be an old message of its.
pub(super) type Fences = HashMap<Rank, u64>;

impl Leftovers {
    fn is_before_fence(&self, envelope: &Envelope, arrival: u64) -> bool {
        self.fences.get(&envelope.source) >= Some(&arrival)
    }

    /// Whether the old messages of a descendant go, which the family did not have on this rank.
    fn take_in(&self, context: Context) -> bool {
        self.ends_messages || context.is_collective()
    }

    /// The making of a descendant may have failed here, and have succeeded on its other members.
    fn include(&self, envelope: &Envelope, arrival: u64, groups: &Groups) -> bool {
        let context = envelope.context;
        self.is_before_fence(envelope, arrival)
            && (self.contexts.contains(&context)
                || self.take_in(context) && groups.is_foreign(context.plain()))
    }
}

/// The senders whose messages may yet come in vain.
#[derive(Default)]
pub(super) struct Latecomers {
    agreements: VecDeque<Tag>,
    /// By a rank that has been left out of a group but has not departed, and by that group.
    stragglers: BTreeMap<(Rank, Context), Straggler>,
}

struct Straggler {
    leftovers: Arc<Leftovers>,
    /// How many of its messages had come when they were last dropped.
    received: u64,
}

/// The messages of the agreement that ends `epoch` in the group of `context`.
pub(super) fn agreement_in(context: Context, epoch: u64) -> Pattern {
    messages_with(Tag(context.0 ^ epoch.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn messages_with(tag: Tag) -> Pattern {
    Pattern { context: Context::AGREEMENTS, tags: tag.into(), source: None }
}

impl Engine {
    pub(super) fn drop_leftovers_of_family(
        &mut self,
        group: &Group,
        family: &HashSet<Context>,
        fences: &Fences,
        left_out: &[Rank],
    ) {
        let Recovery { revocations, latecomers, .. } = &mut self.recovery;
        latecomers.stragglers.retain(|(_, context), _| !family.contains(context));
        let plain = family.iter().copied().filter(|&it| revocations.ends_messages_of(it));
        let contexts = family.iter().map(|it| it.collective()).chain(plain).collect();
        let ends_messages = revocations.ends_messages_of(group.context());
        let leftovers = Arc::new(Leftovers { contexts, ends_messages, fences: fences.clone() });
        self.drop_leftovers(group.context(), &leftovers, left_out);
        for &context in family {
            let Some(known) = self.groups.get_mut(context) else { continue };
            known.leftovers = Some(leftovers.clone());
            self.protocol.discard_all(agreement_in(context, known.epoch));
        }
    }

    /// The same for the collectives of one group, without its descendants.
    pub(super) fn drop_leftovers_of_group(
        &mut self,
        context: Context,
        fences: &Fences,
        left_out: &[Rank],
    ) {
        let contexts = HashSet::from([context.collective()]);
        let leftovers = Leftovers { contexts, ends_messages: false, fences: fences.clone() };
        self.drop_leftovers(context, &Arc::new(leftovers), left_out);
    }

    /// Those of the `left_out` go on being dropped until a `shrink` covers the group of `context` again.
    fn drop_leftovers(&mut self, context: Context, leftovers: &Arc<Leftovers>, left_out: &[Rank]) {
        self.protocol.drop_messages(|it, arrival| leftovers.include(it, arrival, &self.groups));
        for &rank in left_out {
            let (leftovers, received) = (leftovers.clone(), self.protocol.received_from(rank));
            self.recovery
                .latecomers
                .stragglers
                .insert((rank, context), Straggler { leftovers, received });
        }
    }

    /// For a group whose making had ended, but had not been collected, when its `parent` changed epoch.
    pub fn drop_leftovers_of_late(&mut self, group: &Group, parent: &Group) {
        let Some(old) = self.groups.get(parent.context()).and_then(|it| it.leftovers.as_ref())
        else {
            return;
        };
        self.protocol.drop_messages(|it, arrival| {
            it.context.plain() == group.context()
                && old.take_in(it.context)
                && old.is_before_fence(it, arrival)
        });
    }

    /// Drops what has come for an agreement in which this rank takes no more part, and what will.
    pub(super) fn leave_agreement(&mut self, context: Context, epoch: u64) {
        let (ended, messages) =
            (&mut self.recovery.latecomers.agreements, agreement_in(context, epoch));
        if !ended.contains(&messages.example().tag) {
            ended.truncate(REMEMBERED - 1);
            ended.push_front(messages.example().tag);
        }
        self.protocol.discard_all(messages);
    }

    pub(super) fn drop_latecomers(&mut self) {
        let Latecomers { agreements, stragglers } = &mut self.recovery.latecomers;
        agreements.iter().for_each(|&tag| self.protocol.discard_all(messages_with(tag)));
        stragglers.retain(|&(rank, _), Straggler { leftovers, received }| {
            if std::mem::replace(received, self.protocol.received_from(rank)) != *received {
                self.protocol.drop_messages(|it, arrival| {
                    it.source == rank && leftovers.include(it, arrival, &self.groups)
                });
            }
            !self.protocol.has_departed(rank)
        });
    }
}
