//! Finding out that a member will never take the step that a collective waits for.
//!
//! Members that disagree on a call or its length may follow different algorithms, one whose scope
//! fails leaves in the middle, and a death may end a sparse exchange's barrier early. So a run that has waited for a while asks its peers about the call. A
//! peer answers only if it is in another call of that number, or is past it. The answer follows all
//! that the peer has sent, so what has not matched by then never will.
#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::tag::{self, Fault};
use super::{Engine, Run};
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

/// How many calls this rank has begun in each group that has had any.
#[derive(Default)]
pub(super) struct Groups {
    calls: HashMap<Context, Weak<AtomicU64>>,
    /// At this size, the groups that have been dropped are forgotten.
    limit: usize,
    /// The latest calls that have ended with a fault.
    faults: VecDeque<(Context, u64, Fault)>,
}

impl Groups {
    fn fault_in(&self, context: Context, call: u64) -> Option<Fault> {
        self.faults.iter().find(|it| (it.0, it.1) == (context, call)).map(|it| it.2)
    }
}

impl Engine {
    /// Gives the context and the number of the next call in `group`.
    #[inline(always)]
    pub fn next_call_in(&mut self, group: &Group, starts_epoch: bool) -> (Context, u64) {
        // Relaxed: only the thread that has the engine counts.
        let (context, mut call) = (group.context().collective(), group.calls().load(Relaxed));
        if call == 0 {
            self.remember(context, group.calls());
        }
        if starts_epoch {
            call = ((call >> EPOCH_SHIFT) + 1) << EPOCH_SHIFT;
        }
        group.calls().store(call + 1, Relaxed);
        (context, call)
    }

    #[cold]
    fn remember(&mut self, context: Context, count: &Arc<AtomicU64>) {
        let Groups { calls, limit, .. } = &mut self.schedules.groups;
        if calls.len() >= *limit {
            calls.retain(|_, count| count.strong_count() > 0);
            *limit = 2 * calls.len() + 64;
        }
        calls.insert(context, Arc::downgrade(count));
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
        // Here, the frames do not count as progress, which would put off a stall report.
        if !self.schedules.table.is_empty() {
            self.flush();
        }
    }

    pub(super) fn on_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call, word, is_answer } = notice;
        let mut runs =
            self.schedules.table.iter().filter_map(|(key, it)| Some((key, it.run.as_ref()?)));
        let under_way = runs.find(|(_, run)| (run.context, run.call) == (context, call));
        let fault = match under_way {
            Some((key, _)) if is_answer => {
                return self.give_up_on(key, from, Fault::in_word(word, self.protocol.size()));
            }
            Some((key, run)) if word != tag::healthy(run.schedule.signature) => {
                self.give_up_on(key, from, Fault::Mismatch);
                Fault::Mismatch
            }
            None if !is_answer => {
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
        let begun = self.schedules.groups.calls.get(&context)?.upgrade()?.load(Relaxed);
        let has_shrunk = begun >> EPOCH_SHIFT > call >> EPOCH_SHIFT;
        (call < begun).then(|| match self.protocol.failures().last() {
            Some(failure) if has_shrunk => Fault::Failed(failure.rank),
            None if has_shrunk => Fault::Left(self.rank),
            _ => self.schedules.groups.fault_in(context, call).unwrap_or(Fault::Mismatch),
        })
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

    /// Remembers why a run has failed, and drops what has come for it in vain.
    #[cold]
    pub(super) fn note_fault(&mut self, run: &Run, fault: Fault) {
        let faults = &mut self.schedules.groups.faults;
        faults.truncate(REMEMBERED - 1);
        faults.push_front((run.context, run.call, fault));
        let tags = tag::of_call(run.call);
        self.protocol.discard_all(Pattern { context: run.context, tags, source: None });
    }
}
