//! Finding out why a `shrink` still waits. A member that has decided or left sends nothing more, so it
//! is asked. One that has yet to come may be waiting for this rank somewhere else.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::agreement::Message;
use super::shrink::Shrink;
use crate::engine::Engine;
use crate::engine::schedule::{Fault, PATIENCE};
use crate::envelope::Context;
use crate::protocol::{Notice, Subject};
use crate::{Error, Rank};

impl Engine {
    /// Also has the failure detector watch those members.
    pub(super) fn ask_awaited_members(&mut self) {
        for shrink in &mut self.recovery.shrinks.under_way {
            shrink.idle_ticks += 1;
            for member in shrink.agreement.iter().flat_map(|it| it.awaited()) {
                let peer = shrink.group.members()[member as usize];
                self.clock.note_probe(Some(peer));
                if shrink.idle_ticks >= PATIENCE && shrink.idle_ticks.is_power_of_two() {
                    let question = shrink.notice(Subject::ShrinkQuestion { in_return: false });
                    self.protocol.send_notice(peer, question);
                }
            }
        }
    }

    /// `asker` waits for this rank in a call, or a `shrink`, that this rank has not begun. If it is a member
    /// of a group that this rank is shrinking, each may be waiting for the other. But it may as well have
    /// decided already, and gone on. So it is asked, and its answer follows its question.
    pub(in crate::engine) fn ask_in_return(&mut self, asker: Rank, question: Notice) {
        // Another thread may be about to make the call.
        if self.threads.has_company() && !self.clock.is_long_idle() {
            return;
        }
        let mut shrinks = self.recovery.shrinks.under_way.iter_mut();
        if let Some(shrink) =
            shrinks.find(|it| !it.has_decided() && it.group.rank_of(asker).is_some())
        {
            shrink.askers.insert(asker, question);
            self.protocol
                .send_notice(asker, shrink.notice(Subject::ShrinkQuestion { in_return: true }));
        }
    }

    pub(in crate::engine) fn on_shrink_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call: epoch, word, subject } = notice;
        let is_it =
            |it: &Shrink| (it.group.context(), it.epoch) == (context, epoch) && !it.has_decided();
        let Some(nth) = self.recovery.shrinks.under_way.iter().position(is_it) else {
            if let Subject::ShrinkQuestion { in_return } = subject {
                self.answer_about_shrink(from, notice, in_return);
            }
            return;
        };
        let shrink = &mut self.recovery.shrinks.under_way[nth];
        if let Subject::NotYet { is_long_idle } = subject {
            self.break_cycle(nth, from, is_long_idle);
        } else if subject == Subject::ShrinkAnswer
            && let Some((agreement, member)) =
                shrink.agreement.as_mut().zip(shrink.group.rank_of(from))
        {
            if word == Fault::Left(from).word() {
                agreement.lose(member.0);
            } else {
                agreement.hear(member.0, Message::Commit { digest: word });
            }
            shrink.idle_ticks = 0;
            self.advance_shrinks();
        }
    }

    /// `member` has yet to come to the `nth` shrink. If it waits for this rank, it never will. One that
    /// is in another shrink may have a task that is about to come, unless it `is_stalled`.
    fn break_cycle(&mut self, nth: usize, member: Rank, is_stalled: bool) {
        let shrink = &mut self.recovery.shrinks.under_way[nth];
        let (Some(question), group) = (shrink.askers.remove(&member), shrink.group.clone()) else {
            return;
        };
        if question.subject == Subject::Question {
            // Its other members may be anywhere in their calls, so only a new epoch can align them.
            let (context, call) = (question.context.plain(), question.call);
            if let Some(loss) = self.loss_in(&group)
                && self.groups.live(context).is_some_and(|it| it.calls().load(Relaxed) <= call)
            {
                self.revoke_known(context, loss, false);
                self.on_notice(member, question);
            }
        } else if is_stalled {
            let shrink = self.recovery.shrinks.under_way.remove(nth);
            let text = format!(
                "rank {member} waits for this rank in the shrink of another group: shrink groups in \
                 one order, or shrink a group that both came from"
            );
            self.end_shrink(shrink, Err(Error::invalid(text)));
            self.protocol.wake_recovery();
        }
    }

    /// For a `shrink` that this rank is not in.
    fn answer_about_shrink(&mut self, asker: Rank, question: Notice, in_return: bool) {
        let answer = match self.standing_in_shrink(asker, question.context, question.call) {
            Some(word) => Notice { word, subject: Subject::ShrinkAnswer, ..question },
            None => {
                let is_long_idle = self.clock.is_long_idle();
                Notice { subject: Subject::NotYet { is_long_idle }, ..question }
            }
        };
        self.protocol.send_notice(asker, answer);
        let is_current =
            self.groups.get(question.context).is_some_and(|it| it.epoch == question.call);
        let is_revoked = self.recovery.revocations.inherited_by(question.context).is_some();
        if answer.subject == Subject::ShrinkAnswer {
            self.leave_agreement(question.context, question.call);
        } else if is_current && !is_revoked && !in_return {
            self.ask_in_return(asker, question);
        }
    }

    /// The digest of this rank's decision, or a fault, unless it is still to come to that `shrink`.
    fn standing_in_shrink(&mut self, asker: Rank, context: Context, epoch: u64) -> Option<u32> {
        self.make_if_predefined(context);
        match self.groups.get(context) {
            Some(known) if known.epoch > epoch => {
                let decision = known.decision.filter(|it| it.0 == epoch);
                return Some(decision.map_or(Fault::Mismatch.word(), |it| it.1));
            }
            Some(known) if known.epoch == epoch => {
                self.revoke_if_shrinking(context);
                self.tell_of_revocations(context, asker);
            }
            _ => {}
        }
        let is_out = self.groups.is_dropped(context)
            || self.groups.get(context).is_some_and(|known| known.is_left_out);
        let has_left = is_out && self.recovery.revocations.inherited_by(context).is_none();
        (has_left || self.is_left_behind(context, epoch)).then(|| Fault::Left(self.rank).word())
    }

    /// Whether the members that are in `epoch` of the group of `context` have got there without this
    /// rank. Nobody decides on a proposal until all of its survivors hold it.
    pub(in crate::engine) fn is_left_behind(&self, context: Context, epoch: u64) -> bool {
        self.groups.get(context).is_some_and(|known| known.epoch < epoch)
            && !self.recovery.shrinks.hold_a_proposal()
    }
}
