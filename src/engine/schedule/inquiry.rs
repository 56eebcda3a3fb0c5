//! Finding out that a member will never take the step that a collective waits for.
//!
//! Members that disagree on a call or its length may follow different algorithms, one whose scope
//! fails leaves in the middle, and a death may end a sparse exchange's barrier early. So a run that
//! has waited for a while asks its peers about the call. A peer answers only if it is in another call
//! of that number, or will never be in this one. The answer follows all that the peer has sent, so
//! what has not matched by then never will.
#![forbid(unsafe_code)]

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use super::tag::{self, Fault};
use super::{Engine, Run};
use crate::engine::groups::{epoch_of, first_call_of};
use crate::envelope::{Context, Pattern};
use crate::protocol::{Notice, OpId, Subject};
use crate::{Error, Group, Rank};

/// A run or a `shrink` asks after this many ticks, and again whenever its wait has doubled.
pub(in crate::engine) const PATIENCE: u64 = 2;
/// At most this many runs ask at one tick, and [`PER_ANSWER`] more for each that has had an answer.
/// Thousands may wait only because a peer is late, or is working through the earlier ones.
const QUESTIONS: usize = 64;
const PER_ANSWER: usize = 16;
/// Of a call that is older than this many faults, the others are only told that the ranks disagree.
const REMEMBERED: usize = 64;
/// Late messages of a failed call are dropped for this many calls, long before its tags come again.
const LATE_CALLS: u64 = 1 << 20;

/// The latest calls that have ended with a fault, the last first.
pub(super) type Faults = VecDeque<(Context, u64, Fault)>;

/// A wait for `peer` in a collective, or in the `shrink` that ends the epoch `call`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) struct WaitFor {
    pub peer: Rank,
    pub context: Context,
    pub call: u64,
    pub is_blocking: bool,
}

impl Engine {
    /// Counts a call in which this rank takes no part, so that the next is the same on all members.
    #[cold]
    pub fn skip_call_in(&mut self, group: &Group, why: Option<&Error>) {
        let (context, call) = self.next_call_in(group, 1);
        let fault = match why {
            Some(Error::Cancelled) => Fault::Left(self.rank),
            _ => why.map_or(Fault::Mismatch, Fault::of),
        };
        self.note_fault(context, call, fault);
    }

    pub(in crate::engine) fn recent_faults(&self) -> impl Iterator<Item = Fault> {
        self.schedules.faults.iter().map(|it| it.2)
    }

    pub(in crate::engine) fn has_run(&self, context: Context, call: u64) -> bool {
        self.schedules.keys.contains_key(&(context, call))
    }

    /// Those of the collectives that the program is waiting for, or has waited for or tested.
    pub(in crate::engine) fn waits_of_runs(&self) -> BTreeSet<WaitFor> {
        let mut waits = BTreeSet::new();
        for (_, entry) in &self.schedules.table {
            let is_blocking = entry.id == OpId::NONE;
            let run =
                entry.run.as_ref().filter(|_| is_blocking || self.protocol.is_awaited(entry.id));
            let Some(run @ &Run { context, call, .. }) = run.map(Box::as_ref) else { continue };
            let unfinished = run
                .messages()
                .filter(|&(id, peer)| peer != self.rank && !self.protocol.is_finished(id));
            waits.extend(unfinished.map(|(_, peer)| WaitFor { peer, context, call, is_blocking }));
        }
        waits
    }

    pub(super) fn inquire(&mut self) {
        let mut questions = QUESTIONS + PER_ANSWER * std::mem::take(&mut self.schedules.answers);
        for (_, entry) in &mut self.schedules.table {
            entry.idle_ticks += 1;
            let is_time = questions > 0 && entry.idle_ticks >= PATIENCE.max(2 * entry.asked_at);
            let Some(run) = entry.run.as_ref().filter(|_| is_time) else { continue };
            (questions, entry.asked_at) = (questions - 1, entry.idle_ticks);
            let (context, call, word) =
                (run.context, run.call, tag::healthy(run.schedule.signature));
            let mut peers: Vec<_> =
                run.messages().map(|it| it.1).filter(|&peer| peer != self.rank).collect();
            peers.sort_unstable();
            peers.dedup();
            for peer in peers {
                self.protocol
                    .send_notice(peer, Notice { context, call, word, subject: Subject::Question });
            }
        }
        self.drop_late_messages();
        // Here, the frames do not count as progress, which would put off a stall report.
        if !self.schedules.table.is_empty() {
            self.flush();
        }
    }

    pub(in crate::engine) fn on_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call, word, subject } = notice;
        let is_answer = match subject {
            Subject::Question | Subject::Answer => subject == Subject::Answer,
            _ => return self.on_shrink_notice(from, notice),
        };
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
                let Some(fault) = self.why_absent(from, notice) else { return };
                let pattern = Pattern { context, tags: tag::of_call(call), source: Some(from) };
                self.protocol.discard_all(pattern);
                fault
            }
            _ => return,
        };
        self.protocol
            .send_notice(from, Notice { word: fault.word(), subject: Subject::Answer, ..notice });
    }

    /// What to tell a member that waits in a call, if this rank is past that or will never make it.
    fn why_absent(&mut self, asker: Rank, question: Notice) -> Option<Fault> {
        let Notice { context, call, .. } = question;
        self.make_if_predefined(context.plain());
        let noted = self.schedules.faults.iter().find(|it| (it.0, it.1) == (context, call));
        let (noted, known) = (noted.map(|it| it.2), self.groups.get(context.plain()));
        let epoch = known.map_or(0, |it| it.epoch);
        let (is_current, group) =
            (known.is_some() && epoch == epoch_of(call), self.groups.live(context.plain()));
        let is_begun = group.as_ref().is_some_and(|it| call < it.calls().load(Relaxed));
        if is_current && !is_begun {
            self.revoke_if_shrinking(context);
        } else if self.is_left_behind(context.plain(), epoch_of(call)) {
            return Some(Fault::Left(self.rank));
        }
        if is_current && let Some(cause) = self.why_revoked(context) {
            self.tell_of_revocations(context, asker);
            return Some(cause);
        }
        let has_left = self.groups.has_left(context.plain())
            || epoch > epoch_of(call)
            || self.groups.is_dropped(context.plain());
        match noted {
            Some(Fault::Left(rank)) if rank == self.rank => {}
            Some(fault) => return Some(fault),
            None if has_left => {}
            None if is_begun => return Some(Fault::Mismatch),
            None => {
                if is_current || self.is_behind(context.plain(), epoch_of(call)) {
                    self.ask_in_return(asker, question);
                }
                self.look_for_circle();
                return None;
            }
        }
        Some(self.recent_loss().unwrap_or(Fault::Left(self.rank)))
    }

    /// Has a run do without the messages of `peer` that have not matched.
    fn give_up_on(&mut self, key: usize, peer: Rank, fault: Fault) {
        let Some(run) = &mut self.schedules.table[key].run else { return };
        run.absent.push((peer, fault));
        self.schedules.answers += 1;
        for (id, other) in run.messages() {
            if other == peer && !self.protocol.is_matched(id) {
                self.protocol.withdraw(&mut self.wire, id);
            }
        }
    }

    /// Remembers why a call has failed, and drops what has come for it in vain.
    #[cold]
    pub(super) fn note_fault(&mut self, context: Context, call: u64, fault: Fault) {
        if self.schedules.faults.len() == REMEMBERED {
            let oldest = self.schedules.faults.pop_back();
            oldest.into_iter().for_each(|(context, call, _)| self.drop_messages_of(context, call));
        }
        self.schedules.faults.push_front((context, call, fault));
        self.drop_messages_of(context, call);
    }

    /// A member that only sends in a call never learns that it has failed here.
    fn drop_late_messages(&mut self) {
        for (context, call, _) in self.schedules.faults.clone() {
            self.drop_messages_of(context, call);
        }
    }

    fn drop_messages_of(&mut self, context: Context, call: u64) {
        let next = self.groups.live(context.plain()).map_or(call, |it| it.calls().load(Relaxed));
        if next.saturating_sub(call.max(first_call_of(epoch_of(next)))) < LATE_CALLS {
            self.protocol.discard_all(Pattern { context, tags: tag::of_call(call), source: None });
        }
    }
}
