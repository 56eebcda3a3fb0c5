//! Finding out that a member will never take the step that a collective waits for.
//!
//! Members that disagree on a call or its length may follow different algorithms, one whose scope
//! fails leaves in the middle, and a death may end a sparse exchange's barrier early. So a run that
//! has waited for a while asks its peers about the call. A peer answers only if it is in another call
//! of that number, or will never be in this one. The answer follows all that the peer has sent, so
//! what has not matched by then never will.
#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::tag::{self, Fault};
use super::{Engine, Entry, OnLoss, Step};
use crate::envelope::{Context, Pattern};
use crate::protocol::Notice;
use crate::{Group, Rank};

/// A group's calls are numbered within an epoch, which is in the bits from here up. `shrink` starts
/// the next, since after a failure the members may have made different numbers of calls.
const EPOCH_SHIFT: u32 = 48;
/// A run asks after this many ticks, and again whenever its wait has doubled.
const PATIENCE: u64 = 2;
/// Of a call that is older than this many faults, the others are only told that the ranks disagree.
const REMEMBERED: usize = 64;
/// Late messages of a failed call are dropped for this many calls, long before its tags come again.
const LATE_CALLS: u64 = 1 << 20;

/// How many calls this rank has begun in each of its groups.
#[derive(Default)]
pub(super) struct Groups {
    calls: HashMap<Context, Weak<AtomicU64>>,
    /// At this size, the groups that have been dropped are forgotten.
    limit: usize,
    /// The latest calls that have ended with a fault.
    faults: VecDeque<(Context, u64, Fault)>,
    /// Has a clone for each group that is being made, and so is not in `calls` yet.
    making: Arc<()>,
}

impl Groups {
    fn fault_in(&self, context: Context, call: u64) -> Option<Fault> {
        self.faults.iter().find(|it| (it.0, it.1) == (context, call)).map(|it| it.2)
    }

    fn counter(&self, context: Context) -> Option<Arc<AtomicU64>> {
        self.calls.get(&context)?.upgrade()
    }

    /// For a group with no counter. No member has a new group before all have begun to make it,
    /// unless a C program has named it, which each member does in its own time.
    fn is_dropped(&self, context: Context) -> bool {
        let is_predefined =
            [Context::WORLD, Context::NODE].map(Context::collective).contains(&context);
        let may_be_to_come = context.is_numbered() || Arc::strong_count(&self.making) > 1;
        !is_predefined && (self.calls.contains_key(&context) || !may_be_to_come)
    }
}

impl Engine {
    /// Gives the context and the number of the next call in `group`.
    #[inline(always)]
    pub fn next_call_in(&mut self, group: &Group, starts_epoch: bool) -> (Context, u64) {
        // Relaxed: only the thread that has the engine counts.
        let (context, mut call) = (group.context().collective(), group.calls().load(Relaxed));
        if call == 0 {
            self.remember(group);
        }
        if starts_epoch {
            call = ((call >> EPOCH_SHIFT) + 1) << EPOCH_SHIFT;
        }
        group.calls().store(call + 1, Relaxed);
        (context, call)
    }

    /// Counts a call in which this rank takes no part, so that the next is the same on all members.
    #[cold]
    pub fn skip_call_in(&mut self, group: &Group) {
        let (context, call) = self.next_call_in(group, false);
        self.note_fault(context, call, Fault::Mismatch);
    }

    /// Gives a token to hold while a group is made, until that is [remembered](Self::remember).
    pub fn begin_group(&self) -> Arc<()> {
        self.schedules.groups.making.clone()
    }

    #[cold]
    pub fn remember(&mut self, group: &Group) {
        let Groups { calls, limit, .. } = &mut self.schedules.groups;
        if calls.len() >= *limit {
            calls.retain(|_, count| count.strong_count() > 0);
            *limit = 2 * calls.len() + 64;
        }
        calls.insert(group.context().collective(), Arc::downgrade(group.calls()));
    }

    pub(super) fn inquire(&mut self) {
        for (_, entry) in &mut self.schedules.table {
            entry.idle_ticks += 1;
            let is_time = entry.idle_ticks >= PATIENCE && entry.idle_ticks.is_power_of_two();
            let Some(run) = entry.run.as_ref().filter(|_| is_time) else { continue };
            let (context, call, word) =
                (run.context, run.call, tag::healthy(run.schedule.signature));
            let mut peers: Vec<_> =
                run.messages().map(|it| it.1).filter(|&peer| peer != self.rank).collect();
            peers.sort_unstable();
            peers.dedup();
            for peer in peers {
                self.protocol.send_notice(peer, Notice { context, call, word, is_answer: false });
            }
        }
        self.drop_late_messages();
        // Here, the frames do not count as progress, which would put off a stall report.
        if !self.schedules.table.is_empty() {
            self.flush();
        }
    }

    pub(in crate::engine) fn on_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call, word, is_answer } = notice;
        let key = self.schedules.keys.get(&(context, call));
        let under_way = key.and_then(|&key| Some((key, self.schedules.table[key].run.as_ref()?)));
        let fault = match under_way {
            Some((key, _)) if is_answer => {
                return self.give_up_on(key, from, Fault::in_word(word, self.protocol.size()));
            }
            Some((key, run)) if word != tag::healthy(run.schedule.signature) => {
                self.give_up_on(key, from, Fault::Mismatch);
                Fault::Mismatch
            }
            None if !is_answer => {
                self.give_up_call_for_shrink(from, context, call);
                let Some(fault) = self.why_past(context, call) else { return };
                let pattern = Pattern { context, tags: tag::of_call(call), source: Some(from) };
                self.protocol.discard_all(pattern);
                fault
            }
            _ => return,
        };
        self.protocol.send_notice(from, Notice { word: fault.word(), is_answer: true, ..notice });
    }

    /// What to tell a member that still waits in a call, if this rank is past that.
    fn why_past(&self, context: Context, call: u64) -> Option<Fault> {
        let groups = &self.schedules.groups;
        let Some(begun) = groups.counter(context).map(|it| it.load(Relaxed)) else {
            let fault = groups.fault_in(context, call).unwrap_or(Fault::Left(self.rank));
            return groups.is_dropped(context).then_some(fault);
        };
        let has_shrunk = begun >> EPOCH_SHIFT > call >> EPOCH_SHIFT;
        (call < begun).then(|| match self.protocol.failures().last() {
            Some(failure) if has_shrunk => Fault::Failed(failure.rank),
            None if has_shrunk => Fault::Left(self.rank),
            _ => groups.fault_in(context, call).unwrap_or(Fault::Mismatch),
        })
    }

    /// After a failure, this rank may wait in `shrink` for a member that waits for it in a call of
    /// another group. That call then counts as made, and failed.
    fn give_up_call_for_shrink(&mut self, member: Rank, context: Context, call: u64) {
        let shrinks_with_member = |(_, entry): (_, &Entry)| {
            entry.run.as_ref().is_some_and(|run| {
                let is_theirs = |step: &Step| matches!(*step, Step::Send(to, _) if to == member);
                run.schedule.on_loss == OnLoss::Skip && run.schedule.steps.iter().any(is_theirs)
            })
        };
        // Another thread may be about to make the call.
        if (!self.threads.has_company() || self.clock.is_long_idle())
            && let Some(lost) = self.protocol.failures().last().map(|it| it.rank)
            && self.schedules.table.iter().any(shrinks_with_member)
            && let Some(counter) = self.schedules.groups.counter(context)
            && counter.load(Relaxed) >> EPOCH_SHIFT == call >> EPOCH_SHIFT
            && counter.fetch_max(call + 1, Relaxed) <= call
        {
            self.note_fault(context, call, Fault::Failed(lost));
        }
    }

    /// Has a run do without the messages of `peer` that have not matched.
    fn give_up_on(&mut self, key: usize, peer: Rank, fault: Fault) {
        let Some(run) = &mut self.schedules.table[key].run else { return };
        run.absent.push((peer, fault));
        for (id, other) in run.messages() {
            if other == peer && !self.protocol.is_matched(id) {
                self.protocol.withdraw(&mut self.wire, id);
            }
        }
    }

    /// Remembers why a call has failed, and drops what has come for it in vain.
    #[cold]
    pub(super) fn note_fault(&mut self, context: Context, call: u64, fault: Fault) {
        if self.schedules.groups.faults.len() == REMEMBERED {
            self.drop_late_messages();
            self.schedules.groups.faults.pop_back();
        }
        self.schedules.groups.faults.push_front((context, call, fault));
        self.protocol.discard_all(Pattern { context, tags: tag::of_call(call), source: None });
    }

    /// A member that only sends in a call never learns that it has failed here.
    fn drop_late_messages(&mut self) {
        let groups = &self.schedules.groups;
        for &(context, call, _) in &groups.faults {
            if groups.counter(context).is_none_or(|it| it.load(Relaxed) - call < LATE_CALLS) {
                let tags = tag::of_call(call);
                self.protocol.discard_all(Pattern { context, tags, source: None });
            }
        }
    }
}
