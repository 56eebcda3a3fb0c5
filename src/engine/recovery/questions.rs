//! Finding out why a `shrink` still waits. A member that has decided or left sends nothing more, so it
//! is asked. One that has yet to come may be waiting for this rank somewhere else.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::agreement::Message;
use super::shrink::Shrink;
use crate::engine::Engine;
use crate::engine::groups::epoch_of;
use crate::engine::schedule::{Fault, PATIENCE};
use crate::envelope::Context;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Group, Rank};

impl Engine {
    /// Also has the failure detector watch those members.
    pub(super) fn ask_awaited_members(&mut self) {
        for shrink in &mut self.recovery.shrinks {
            shrink.idle_ticks += 1;
            for peer in shrink.awaited() {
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
        let (context, epoch) = epoch_asked_about(question);
        let nth = if self.is_behind(context, epoch) {
            self.shrink_over(context)
        } else {
            let is_shared = |it: &Shrink| !it.has_decided() && it.group.rank_of(asker).is_some();
            self.recovery.shrinks.iter().position(is_shared)
        };
        if let Some(shrink) = nth.map(|nth| &mut self.recovery.shrinks[nth]) {
            shrink.askers.insert(asker, question);
            self.protocol
                .send_notice(asker, shrink.notice(Subject::ShrinkQuestion { in_return: true }));
        }
    }

    pub(in crate::engine) fn on_shrink_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call: epoch, word, subject } = notice;
        if let Subject::Probe { has_way_out } = subject {
            return self.on_probe(from, notice, has_way_out);
        }
        let Some(nth) = self.shrink_that_ends(context, epoch) else {
            if let Subject::ShrinkQuestion { in_return } = subject {
                self.answer_about_shrink(from, notice, in_return);
            }
            return;
        };
        let shrink = &mut self.recovery.shrinks[nth];
        if subject == Subject::NotYet {
            self.break_cycle(nth, from);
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

    /// `member` has yet to come to the `nth` shrink. If it waits for this rank, it never will.
    fn break_cycle(&mut self, nth: usize, member: Rank) {
        let shrink = &mut self.recovery.shrinks[nth];
        let (Some(question), group) = (shrink.askers.remove(&member), shrink.group.clone()) else {
            return;
        };
        let (context, epoch) = epoch_asked_about(question);
        if self.is_behind(context, epoch) {
            // It has not got ahead by this shrink, and so by one that has left this rank out.
            self.groups.leave(context);
            self.on_notice(member, question);
        } else if question.subject == Subject::Question {
            // The group's other members may be anywhere in their calls, so only a new epoch can align them.
            let is_ahead = |it: Group| it.calls().load(Relaxed) <= question.call;
            if let Some(loss) = self.loss_behind_shrink_of(&group)
                && self.groups.live(context).is_some_and(is_ahead)
            {
                self.revoke_known(context, loss, Reach::Group);
                self.on_notice(member, question);
            }
        }
    }

    /// For a `shrink` that this rank is not in.
    fn answer_about_shrink(&mut self, asker: Rank, question: Notice, in_return: bool) {
        let Notice { context, call: epoch, .. } = question;
        if let Some(word) = self.standing_in_shrink(asker, context, epoch) {
            self.protocol
                .send_notice(asker, Notice { word, subject: Subject::ShrinkAnswer, ..question });
            return self.leave_agreement(context, epoch);
        }
        self.protocol.send_notice(asker, Notice { subject: Subject::NotYet, ..question });
        if !self.is_behind(context, epoch) {
            self.look_for_circle();
        } else if !in_return {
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
        let is_out = self.groups.is_dropped(context) || self.groups.has_left(context);
        let has_left = is_out && self.recovery.revocations.inherited_by(context).is_none();
        (has_left || self.is_left_behind(context, epoch)).then(|| Fault::Left(self.rank).word())
    }

    /// Whether this rank has yet to reach `epoch` in the group of `context`.
    pub(in crate::engine) fn is_behind(&self, context: Context, epoch: u64) -> bool {
        self.groups.get(context).is_some_and(|known| known.epoch < epoch)
    }

    /// Whether it is known that it will not, since the other members have got there without it.
    pub(in crate::engine) fn is_left_behind(&self, context: Context, epoch: u64) -> bool {
        self.is_behind(context, epoch)
            && (self.groups.has_left(context) || self.shrink_over(context).is_none())
    }
}

/// The group that a question is about, and its epoch.
fn epoch_asked_about(Notice { context, call, subject, .. }: Notice) -> (Context, u64) {
    (context.plain(), if subject == Subject::Question { epoch_of(call) } else { call })
}
