//! One rank's `shrink`: it lets the collectives that it has begun end, joins the [`Agreement`], and
//! then starts a new epoch in the group and its descendants, with nothing left of the old one.
//!
//! It revokes the group only if members may be waiting in vain. So where nothing has gone wrong, a
//! member that is still in the call before is not interrupted.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};

use super::agreement::{Agreement, Message, Outcome, Proposal, Terms};
use super::overlay::Members;
use crate::buffer::Region;
use crate::engine::groups::Groups;
use crate::engine::schedule::Fault;
use crate::engine::{Engine, Handle, Listener, Mode, OpId, Target, Wait};
use crate::envelope::{Context, Pattern};
use crate::group::Address;
use crate::protocol::{Notice, Subject};
use crate::{Error, Group, Rank, Result, Tag};

/// After a loss, the members have this many ticks to come by themselves before the group is revoked.
/// A rank also asks those that it waits for after as many, and again whenever its wait has doubled.
const GRACE_TICKS: u64 = 2;
/// Late messages are dropped for this many of the latest agreements.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub(super) struct Shrinks {
    under_way: Vec<Shrink>,
    ended: VecDeque<Tag>,
    stragglers: Vec<Straggler>,
}

/// A rank that has been left out, but whose messages can still come.
struct Straggler {
    rank: Rank,
    leftovers: Arc<Leftovers>,
    /// How many had come when they were last dropped.
    received: u64,
}

/// The contexts whose messages from an old epoch nothing will receive.
struct Leftovers {
    contexts: HashSet<Context>,
    ends_messages: bool,
}

impl Leftovers {
    /// A descendant whose making has failed here is in no family, but its other members have used it.
    fn include(&self, context: Context, groups: &Groups) -> bool {
        self.contexts.contains(&context)
            || (self.ends_messages || context.is_collective()) && groups.is_foreign(context.plain())
    }
}

struct Shrink {
    /// The operation that finishes with it, and where the new group is put.
    id: OpId,
    survivors: Arc<OnceLock<Group>>,
    group: Group,
    /// The epoch that it ends.
    epoch: u64,
    /// The group and its descendants, until the decision.
    family: HashSet<Context>,
    /// Present from the end of the family's collectives until the decision.
    agreement: Option<Agreement>,
    /// The receive for the agreement's next message, and its unfinished sends.
    listener: OpId,
    sends: Vec<OpId>,
    /// How many messages had arrived in all when each member's fence was taken.
    fences: HashMap<Rank, u64>,
    /// How many of the job's departures the agreement has been told of.
    departures: usize,
    ticks: u64,
    /// The ticks since it last learnt of an absence.
    idle_ticks: u64,
    making: Option<Arc<()>>,
}

impl Shrinks {
    pub fn is_empty(&self) -> bool {
        self.under_way.is_empty()
    }

    /// Whether a `shrink` is about to start a new epoch in the group of `context`.
    pub fn cover(&self, context: Context) -> bool {
        self.covering(context).is_some()
    }

    fn covering(&self, context: Context) -> Option<&Shrink> {
        self.under_way.iter().find(|it| it.family.contains(&context.plain()))
    }

    /// The undecided one that ends this epoch of this group.
    fn of(&mut self, context: Context, epoch: u64) -> Option<&mut Shrink> {
        let is_it = |it: &&mut Shrink| (it.group.context(), it.epoch) == (context, epoch);
        self.under_way.iter_mut().find(is_it).filter(|it| !it.family.is_empty())
    }
}

/// The messages of the agreement that ends `epoch` in the group of `context`.
fn tag_of(context: Context, epoch: u64) -> Tag {
    Tag(context.0 ^ epoch.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn messages_with(tag: Tag) -> Pattern {
    Pattern { context: Context::AGREEMENTS, tags: tag.into(), source: None }
}

fn left_out() -> Error {
    Error::system(
        "this rank has lost touch with a member of the group, and the others go on without it",
    )
}

impl Handle {
    pub fn shrink(&mut self, group: &Group) -> Result<Group> {
        /// Leaves the agreement if the wait fails, or a callback panics.
        struct Abandon<'a>(&'a mut Handle, OpId);

        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                let _ = self.0.with(|engine| engine.abandon(&[self.1], false));
            }
        }

        let survivors = Arc::default();
        let id = self.with(|engine| engine.start_shrink(group, &survivors))??;
        let guard = Abandon(self, id);
        guard.0.wait_any([id].into_iter(), Wait::new("for the other members to shrink", None))?;
        guard
            .0
            .with(|engine| engine.protocol.collect(id, true))?
            .expect("it has finished")
            .outcome?;
        Ok(survivors.get().expect("it has succeeded").clone())
    }
}

impl Engine {
    /// Gives the operation that finishes once the new group is in `survivors`.
    pub fn start_shrink(
        &mut self,
        group: &Group,
        survivors: &Arc<OnceLock<Group>>,
    ) -> Result<OpId> {
        self.check_group(group)?;
        let context = group.context();
        // A revocation is ended only by shrinking the revoked group itself, in one call at a time.
        let obstacle = match self.recovery.shrinks.cover(context) {
            true => self.interruption(context, true),
            false => self.recovery.revocations.inherited_by(context),
        };
        if let Some(cause) = obstacle {
            return Err(self.error_for(cause));
        }
        let known = self.groups.get(context).filter(|it| !it.is_left_out).ok_or_else(left_out)?;
        let (epoch, id) = (known.epoch, self.protocol.start_compound(group));
        self.recovery.shrinks.under_way.push(Shrink {
            id,
            survivors: survivors.clone(),
            group: group.clone(),
            epoch,
            family: self.groups.family(context),
            agreement: None,
            listener: OpId::NONE,
            sends: Vec::new(),
            fences: HashMap::new(),
            departures: 0,
            ticks: 0,
            idle_ticks: 0,
            making: Some(self.begin_group()),
        });
        self.advance_shrinks();
        self.flush();
        Ok(id)
    }

    /// Why a collective of `context` must end now, if it must. One that `is_new`, or that a member waits
    /// in without this rank, can never be made in an epoch that this rank is ending.
    #[cold]
    pub(in crate::engine) fn interruption(
        &mut self,
        context: Context,
        is_new: bool,
    ) -> Option<Fault> {
        if let Some(shrink) = self.recovery.shrinks.covering(context).filter(|_| is_new) {
            self.revoke_for_loss(&shrink.group.clone(), false);
        }
        self.why_revoked(context)
    }

    /// The loss for which this rank waits for `member` in a `shrink`, if it does.
    pub(in crate::engine) fn loss_shared_with(&self, member: Rank) -> Option<Fault> {
        let groups = self.recovery.shrinks.under_way.iter().map(|it| &it.group);
        groups.filter(|it| it.rank_of(member).is_some()).find_map(|it| self.loss_in(it))
    }

    pub(super) fn advance_shrinks(&mut self) {
        let mut nth = 0;
        while nth < self.recovery.shrinks.under_way.len() {
            // A descendant's has begun before its ancestor's, and is found earlier.
            let mut shrink = self.recovery.shrinks.under_way.remove(nth);
            match self.advance_shrink(&mut shrink) {
                Ok(false) => {
                    self.recovery.shrinks.under_way.insert(nth, shrink);
                    nth += 1;
                }
                outcome => self.end_shrink(shrink, outcome.map(drop)),
            }
        }
        self.note_activity();
    }

    /// Returns whether it is over.
    fn advance_shrink(&mut self, shrink: &mut Shrink) -> Result<bool> {
        if !shrink.family.is_empty() {
            if let Some(cause) = self.recovery.revocations.inherited_by(shrink.group.context()) {
                return Err(self.error_for(cause));
            } else if shrink.agreement.is_none() && !self.join_agreement(shrink)? {
                return Ok(false);
            }
            match self.exchange(shrink) {
                Some(Outcome::Decided(decision)) => self.begin_next_epoch(shrink, &decision),
                Some(Outcome::LeftOut) => return Err(left_out()),
                None => {}
            }
        }
        shrink.sends.retain(|&id| self.protocol.collect(id, false).is_none());
        Ok(shrink.family.is_empty() && shrink.sends.is_empty())
    }

    /// Returns whether it could, which is once no collective of the family is under way.
    fn join_agreement(&mut self, shrink: &mut Shrink) -> Result<bool> {
        let group = &shrink.group;
        shrink.family = self.groups.family(group.context());
        let is_ours = |context: Context| shrink.family.contains(&context.plain());
        let inner = &self.recovery.shrinks.under_way;
        if self.has_schedules_in(is_ours) || inner.iter().any(|it| is_ours(it.group.context())) {
            return Ok(false);
        }
        let members_where = |chosen: &dyn Fn(Rank) -> bool| -> Members {
            (0..).zip(group.members()).filter(|it| chosen(*it.1)).map(|it| it.0).collect()
        };
        let revoked = |&it: &Context| Some((it.0, self.recovery.revocations.own(it)?));
        let epochs = shrink.family.iter().filter_map(|&it| self.groups.get(it)).map(|it| it.epoch);
        let terms = Terms {
            departed: members_where(&|rank| self.protocol.has_departed(rank)),
            epoch: epochs.max().unwrap_or_default() + 1,
            revoked: shrink.family.iter().filter_map(revoked).collect(),
        };
        let correspondents =
            members_where(&|it| it != self.rank && self.protocol.has_written_to(it));
        let own = Proposal { context: self.found_context()?.0, terms };
        shrink.agreement =
            Some(Agreement::new((group.rank().0, group.size()), own, correspondents));
        shrink.fences.insert(self.rank, self.protocol.arrivals());
        Ok(true)
    }

    /// Tells the agreement what has happened, and sends its messages.
    fn exchange(&mut self, shrink: &mut Shrink) -> Option<Outcome> {
        let Shrink { group, agreement, listener, .. } = shrink;
        let (agreement, tag) = (agreement.as_mut()?, tag_of(group.context(), shrink.epoch));
        while let Some((from, message)) = self.next_message(listener, tag) {
            if let Message::Fence = message {
                shrink.fences.insert(from, self.protocol.arrivals());
            }
            group.rank_of(from).into_iter().for_each(|it| agreement.hear(it.0, message.clone()));
        }
        let departed = self.protocol.departed();
        for &rank in &departed[std::mem::replace(&mut shrink.departures, departed.len())..] {
            let Some(member) = group.rank_of(rank) else { continue };
            let absent = if self.protocol.must_give_way_to(rank) { group.rank() } else { member };
            agreement.lose(absent.0);
            shrink.idle_ticks = 0;
        }
        for (member, message) in agreement.poll() {
            let to = group.members()[member as usize];
            let address = Address { to, context: Context::AGREEMENTS, tag, shown: to };
            let bytes = postcard::to_stdvec(&message).expect("a vector has room");
            // SAFETY: the bytes do not move with their vector, which the operation keeps.
            let payload = unsafe { Region::of(&bytes[..]) };
            let id =
                self.protocol.start_send(&mut self.wire, &address, &payload, Mode::Standard, None);
            self.protocol.keep_with(id, Box::new(bytes));
            self.protocol.listen(id, Listener::Recovery);
            shrink.sends.push(id);
        }
        agreement.outcome().cloned()
    }

    /// The next message with `tag` that has come. If there is none, `listener` waits for it.
    fn next_message(&mut self, listener: &mut OpId, tag: Tag) -> Option<(Rank, Message)> {
        loop {
            if *listener == OpId::NONE {
                *listener =
                    self.protocol.post_recv(&messages_with(tag).into(), Target::vector::<u8>());
                self.protocol.listen(*listener, Listener::Recovery);
            }
            let completion = self.protocol.collect(*listener, false)?;
            if !completion.pending {
                *listener = OpId::NONE;
            }
            // A message that has failed is from a member that has departed, or left the agreement.
            if let Ok((held, status)) = completion.outcome
                && let Ok(message) = postcard::from_bytes(&held.into_vec())
            {
                return Some((status.source, message));
            }
        }
    }

    fn begin_next_epoch(&mut self, shrink: &mut Shrink, decision: &Proposal) {
        let (group, Terms { departed, epoch, revoked }) = (shrink.group.clone(), &decision.terms);
        let family = self.groups.family(group.context());
        // A revocation may still be on its way here, and must not miss this rank's operations.
        let cause = self.loss_in(&group).unwrap_or(Fault::Revoked(self.rank));
        revoked
            .iter()
            .for_each(|&(it, ends_messages)| self.revoke_known(Context(it), cause, ends_messages));

        let with_messages =
            family.iter().filter(|&&it| self.recovery.revocations.ends_messages_of(it));
        let ended = family.iter().map(|it| it.collective()).chain(with_messages.copied());
        let ends_messages = self.recovery.revocations.ends_messages_of(group.context());
        let leftovers = Arc::new(Leftovers { contexts: ended.collect(), ends_messages });
        let (mut survivors, mut fences) = (Vec::new(), std::mem::take(&mut shrink.fences));
        for (rank, &member) in (0..).zip(group.members()) {
            if departed.contains(&rank) {
                fences.insert(member, u64::MAX);
                self.recovery.left_out.insert(member);
                let (leftovers, received) =
                    (leftovers.clone(), self.protocol.received_from(member));
                self.recovery.shrinks.stragglers.push(Straggler {
                    rank: member,
                    leftovers,
                    received,
                });
            } else {
                survivors.push(member);
            }
        }
        // The new group's first messages come after their senders' fences.
        shrink.making = None;
        self.protocol.drop_messages(|it, arrival| {
            fences.get(&it.source) >= Some(&arrival) && leftovers.include(it.context, &self.groups)
        });

        for &context in &family {
            let old = self.groups.get(context).map_or(0, |known| known.epoch);
            self.protocol.discard_all(messages_with(tag_of(context, old)));
            self.groups.begin_epoch(context, *epoch);
        }
        if let Some(known) = self.groups.get_mut(group.context()) {
            known.decision = Some((shrink.epoch, decision.digest()));
        }
        (shrink.family, shrink.agreement) = Default::default();
        let survivors = Group::new(Context(decision.context), survivors, self.rank);
        self.remember(&survivors, Some(&group));
        shrink.survivors.get_or_init(|| survivors);
    }

    fn end_shrink(&mut self, shrink: Shrink, outcome: Result<()>) {
        shrink.sends.into_iter().chain([shrink.listener]).for_each(|id| self.withdraw(id));
        if shrink.agreement.is_some() {
            let known = self.groups.get_mut(shrink.group.context());
            known.into_iter().for_each(|known| known.is_left_out = true);
        }
        let (ended, tag) =
            (&mut self.recovery.shrinks.ended, tag_of(shrink.group.context(), shrink.epoch));
        if shrink.agreement.is_some() || shrink.family.is_empty() {
            ended.truncate(REMEMBERED - 1);
            ended.push_front(tag);
            self.protocol.discard_all(messages_with(tag));
        }
        match outcome {
            Ok(()) => self.protocol.finish(shrink.id),
            Err(error) => self.protocol.fail(shrink.id, error),
        }
    }

    /// Leaves the agreements whose operations are `chosen`. The other members find out by asking.
    pub(in crate::engine) fn abandon_shrinks(&mut self, chosen: impl Fn(OpId) -> bool) {
        let abandoned = self.recovery.shrinks.under_way.extract_if(.., |it| chosen(it.id));
        for shrink in abandoned.collect::<Vec<_>>() {
            self.end_shrink(shrink, Err(Error::Cancelled));
            self.protocol.wake_recovery();
        }
    }

    /// A member that has decided, or left, sends nothing more. So one that waits for long asks.
    pub(in crate::engine) fn on_shrink_notice(&mut self, from: Rank, notice: Notice) {
        let Notice { context, call: epoch, word, subject } = notice;
        if let Some(shrink) = self.recovery.shrinks.of(context, epoch) {
            let member = shrink.group.rank_of(from).filter(|_| subject == Subject::ShrinkAnswer);
            if let Some((agreement, member)) = shrink.agreement.as_mut().zip(member) {
                if word == Fault::Left(from).word() {
                    agreement.lose(member.0);
                } else {
                    agreement.hear(member.0, Message::Commit { digest: word });
                }
                shrink.idle_ticks = 0;
                self.advance_shrinks();
            }
        } else if subject == Subject::ShrinkQuestion
            && let Some(word) = self.standing_in_shrink(from, context, epoch)
        {
            self.protocol
                .send_notice(from, Notice { word, subject: Subject::ShrinkAnswer, ..notice });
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
                self.interruption(context, true);
                self.tell_of_revocations(context, asker);
            }
            _ => {}
        }
        let is_gone = self.groups.is_dropped(context)
            || self.groups.get(context).is_some_and(|known| known.is_left_out);
        (is_gone && self.recovery.revocations.inherited_by(context).is_none())
            .then(|| Fault::Left(self.rank).word())
    }

    pub(super) fn tick_shrinks(&mut self) {
        let Shrinks { under_way, ended, stragglers } = &mut self.recovery.shrinks;
        let mut overdue = Vec::new();
        for shrink in under_way.iter_mut().filter(|it| !it.family.is_empty()) {
            (shrink.ticks, shrink.idle_ticks) = (shrink.ticks + 1, shrink.idle_ticks + 1);
            overdue.extend((shrink.ticks >= GRACE_TICKS).then(|| shrink.group.clone()));
            let (context, call) = (shrink.group.context(), shrink.epoch);
            for member in shrink.agreement.iter().flat_map(Agreement::awaited) {
                let peer = shrink.group.members()[member as usize];
                self.clock.note_probe(Some(peer));
                if shrink.idle_ticks >= GRACE_TICKS && shrink.idle_ticks.is_power_of_two() {
                    let subject = Subject::ShrinkQuestion;
                    self.protocol.send_notice(peer, Notice { context, call, word: 0, subject });
                }
            }
        }
        ended.iter().for_each(|&tag| self.protocol.discard_all(messages_with(tag)));
        stragglers.retain_mut(|Straggler { rank, leftovers, received }| {
            if std::mem::replace(received, self.protocol.received_from(*rank)) != *received {
                self.protocol.drop_messages(|it, _| {
                    it.source == *rank && leftovers.include(it.context, &self.groups)
                });
            }
            !self.protocol.has_departed(*rank)
        });
        for group in overdue {
            if self.loss_in(&group).is_some() {
                self.revoke_for_loss(&group, false);
            }
        }
    }
}
