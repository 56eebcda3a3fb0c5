//! The groups that this rank has made: which came from which, and how far their calls have got.
//!
//! A group's calls are numbered within an *epoch*. A `shrink` starts the next one in the group and in
//! all of its descendants, since after a failure their members may have made different numbers of calls.
#![forbid(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::recovery::Leftovers;
use crate::envelope::Context;
use crate::group::WeakGroup;
use crate::{Group, Rank};

/// The epoch is in the bits of a call's number from here up.
const EPOCH_SHIFT: u32 = 40;
/// A group that has been dropped is still known while it is this near an ancestor of one in use.
const GENERATIONS: usize = 64;

pub(crate) fn epoch_of(call: u64) -> u64 {
    call >> EPOCH_SHIFT
}

pub(super) fn first_call_of(epoch: u64) -> u64 {
    epoch << EPOCH_SHIFT
}

/// Groups are known by the contexts of their plain messages.
#[derive(Default)]
pub(super) struct Groups {
    known: HashMap<Context, Known>,
    /// A parent comes before its children.
    order: Vec<Context>,
    /// At this many, groups that have been dropped are forgotten.
    limit: usize,
    /// Has a clone for each group that is being made, and so is not known yet.
    making: Arc<()>,
    /// The epochs that such groups have begun meanwhile.
    begun_early: HashMap<Context, u64>,
    /// For each group that is shrinking, the new one that its members may have decided on already.
    pub proposed: HashMap<Context, Context>,
    /// The groups that exist from the start. Each must count its calls in one place.
    world: Option<Group>,
    node: Option<Group>,
}

pub(super) struct Known {
    pub group: WeakGroup,
    pub parent: Option<Context>,
    children: Vec<Context>,
    pub epoch: u64,
    /// The latest epoch that its descendants have begun with it. A new child starts in that.
    pub family_epoch: u64,
    /// The epoch that its latest `shrink` has ended, and the digest of that decision.
    pub decision: Option<(u64, u32)>,
    /// Which messages were from before this epoch.
    pub leftovers: Option<Arc<Leftovers>>,
    /// Whether the other members go on to a later epoch without this rank.
    is_left_out: bool,
}

impl Groups {
    pub fn get(&self, context: Context) -> Option<&Known> {
        self.known.get(&context)
    }

    pub fn get_mut(&mut self, context: Context) -> Option<&mut Known> {
        self.known.get_mut(&context)
    }

    /// The group, if the program still has it.
    pub fn live(&self, context: Context) -> Option<Group> {
        self.get(context)?.group.upgrade()
    }

    /// Whether this rank will never have the group again. No member has a new group before all have
    /// begun to make it, unless a C program has named it, which each member does in its own time.
    pub fn is_dropped(&self, context: Context) -> bool {
        match self.get(context) {
            Some(known) => known.group.upgrade().is_none(),
            None => {
                !context.is_numbered()
                    && Arc::strong_count(&self.making) == 1
                    && self.proposed.values().all(|&it| it != context)
            }
        }
    }

    /// Whether it is a group that other members have made and this rank has not, or one long dropped.
    pub fn is_foreign(&self, context: Context) -> bool {
        context.is_founded() && self.get(context).is_none() && self.is_dropped(context)
    }

    /// The groups that came from no other.
    pub fn roots(&self) -> impl Iterator<Item = Context> {
        self.order.iter().copied().filter(|context| self.known[context].parent.is_none())
    }

    /// A group and its descendants, each after its parent.
    pub fn family(&self, context: Context) -> Vec<Context> {
        let (mut family, mut nth) = (vec![context], 0);
        while let Some(&next) = family.get(nth) {
            family.extend(self.get(next).into_iter().flat_map(|known| &known.children));
            nth += 1;
        }
        family
    }

    /// A group and its ancestors, the nearest first.
    pub fn lineage(&self, context: Context) -> impl Iterator<Item = Context> {
        std::iter::successors(Some(context), |&it| self.get(it)?.parent)
    }

    /// Notes that the other members of a group go on to a later epoch without this rank.
    pub fn leave(&mut self, context: Context) {
        self.known.entry(context).and_modify(|known| known.is_left_out = true);
    }

    pub fn has_left(&self, context: Context) -> bool {
        self.get(context).is_some_and(|known| known.is_left_out)
    }

    /// Has the calls of a group start afresh, which is known or is being made.
    pub fn begin_epoch(&mut self, context: Context, epoch: u64) {
        let Some(known) = self.get_mut(context) else {
            self.begun_early.insert(context, epoch);
            return;
        };
        (known.epoch, known.is_left_out) = (epoch, false);
        if let Some(group) = known.group.upgrade() {
            // Relaxed: only the thread that has the engine counts.
            group.calls().store(first_call_of(epoch), Relaxed);
        }
    }

    fn insert(&mut self, group: &Group, parent: Option<Context>) {
        let context = group.context();
        // A name that C gives comes round again in the end.
        let (parent, children) = match self.known.remove(&context) {
            Some(old) => (old.parent, old.children),
            None => {
                let parent = parent.filter(|it| self.known.contains_key(it));
                self.order.push(context);
                self.add_child(parent, context);
                (parent, Vec::new())
            }
        };
        let epoch = parent.and_then(|it| self.get(it)).map_or(0, |parent| parent.family_epoch);
        let known = Known {
            group: group.downgrade(),
            parent,
            children,
            epoch,
            family_epoch: epoch,
            decision: None,
            leftovers: None,
            is_left_out: false,
        };
        self.known.insert(context, known);
        let early = self.begun_early.remove(&context).unwrap_or_default();
        self.begin_epoch(context, epoch.max(early));
    }

    fn add_child(&mut self, parent: Option<Context>, child: Context) {
        if let Some(parent) = parent.and_then(|it| self.get_mut(it)) {
            parent.children.push(child);
        }
    }

    /// Keeps the groups that have a handle or are `busy`, and their ancestors, which other members may
    /// still revoke or ask about.
    fn forget_dropped(&mut self, busy: &HashSet<Context>) {
        let is_used =
            |&&context: &&Context| busy.contains(&context) || self.live(context).is_some();
        let lineages = self.order.iter().filter(is_used).map(|&it| self.lineage(it));
        let kept: HashSet<_> = lineages.flat_map(|it| it.take(1 + GENERATIONS)).collect();
        for context in std::mem::take(&mut self.order) {
            // A parent that goes has had its turn, and so names the nearest ancestor that stays.
            let parent = self.lineage(context).skip(1).find(|it| kept.contains(it));
            self.known
                .entry(context)
                .and_modify(|it| (it.parent, it.children) = (parent, Vec::new()));
            if kept.contains(&context) {
                self.order.push(context);
                self.add_child(parent, context);
            }
        }
        if Arc::strong_count(&self.making) == 1 {
            self.begun_early = HashMap::new();
        }
        self.limit = 2 * self.order.len() + 64;
        // A new table, since the gaps in the old one would make it grow.
        let all = std::mem::replace(&mut self.known, HashMap::with_capacity(self.limit + 1));
        self.known.extend(all.into_iter().filter(|(context, _)| kept.contains(context)));
    }
}

impl Engine {
    /// The group of all ranks.
    pub fn world(&mut self) -> Group {
        self.groups.world.clone().unwrap_or_else(|| {
            let members = (0..self.protocol.size()).map(Rank).collect();
            let world = Group::new(Context::WORLD, members, self.rank);
            self.remember(&world, None);
            self.groups.world.insert(world).clone()
        })
    }

    /// The group of the ranks that share this one's segment.
    pub fn node(&mut self) -> Group {
        self.groups.node.clone().unwrap_or_else(|| {
            let (world, node) =
                (self.world(), Group::new(Context::NODE, self.wire.node(), self.rank));
            self.remember(&node, Some(&world));
            self.groups.node.insert(node).clone()
        })
    }

    /// Makes the group of `context` if it is one that exists from the start, for a peer has named it.
    pub(super) fn make_if_predefined(&mut self, context: Context) {
        match context {
            Context::WORLD => drop(self.world()),
            Context::NODE => drop(self.node()),
            _ => {}
        }
    }

    /// Gives the context and the number of the next call in `group`, which uses up so many `numbers`.
    #[inline(always)]
    pub fn next_call_in(&mut self, group: &Group, numbers: u8) -> (Context, u64) {
        // Relaxed: only the thread that has the engine counts.
        let call = group.calls().load(Relaxed);
        group.calls().store(call + u64::from(numbers), Relaxed);
        (group.context().collective(), call)
    }

    /// Gives a token to hold while a group is made, until that is [remembered](Self::remember).
    pub fn begin_group(&self) -> Arc<()> {
        self.groups.making.clone()
    }

    /// Notes a new group. It may have been revoked already.
    #[cold]
    pub fn remember(&mut self, group: &Group, parent: Option<&Group>) {
        self.groups.insert(group, parent.map(Group::context));
        if self.groups.order.len() > self.groups.limit {
            self.groups.forget_dropped(&self.protocol.contexts_in_use());
            self.enforce_all_revocations();
        } else {
            self.enforce_revocations([group.context()]);
        }
    }
}
