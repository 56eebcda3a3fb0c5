//! One rank's `shrink`: it lets the collectives that it has begun end, joins the [`Agreement`], and
//! then starts a new epoch in the group and its descendants, with nothing left of the old one.
//!
//! It revokes the group only if members may be waiting in vain. So where nothing has gone wrong, a
//! member that is still in the call before is not interrupted.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use super::agreement::{Agreement, Message, Outcome, Proposal, Revoked, Terms};
use super::leftovers::{Fences, agreement_in};
use super::overlay::{Members, flood_neighbours};
use crate::buffer::Region;
use crate::engine::schedule::Fault;
use crate::engine::{Engine, Handle, Listener, Mode, OpId, Target, Wait};
use crate::envelope::{Context, Pattern};
use crate::group::Address;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Error, Group, Rank, Result};

/// After a loss, the members have this many ticks to come by themselves before the group is revoked.
const GRACE_TICKS: u64 = 2;

pub(super) struct Shrink {
    /// The operation that finishes with it, and where the new group is put.
    id: OpId,
    survivors: Arc<OnceLock<Group>>,
    pub group: Group,
    /// The epoch that it ends.
    pub epoch: u64,
    /// The groups that start a new epoch besides its family. See [`adoption`](super::adoption).
    adopted: HashSet<Context>,
    /// Present from the end of the family's collectives until the decision.
    pub agreement: Option<Agreement>,
    /// The receive for the agreement's next message, and its unfinished sends.
    listener: OpId,
    sends: Vec<OpId>,
    /// How many messages had arrived in all when each member's fence was taken.
    fences: Fences,
    /// How many of the job's departures the agreement has been told of.
    departures: usize,
    ticks: u64,
    /// The ticks since a member that it asks, or the transport, last told it of an absence.
    pub idle_ticks: u64,
    /// What some members wait for this rank in, outside the family.
    pub askers: HashMap<Rank, Notice>,
    has_decided: bool,
}

impl Shrink {
    /// It then waits only for its last sends.
    pub fn has_decided(&self) -> bool {
        self.has_decided
    }

    /// The members that it waits for, as ranks of the job.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        let members = self.agreement.iter().flat_map(Agreement::awaited);
        members.map(|member| self.group.members()[member as usize])
    }

    pub fn notice(&self, subject: Subject) -> Notice {
        Notice { context: self.group.context(), call: self.epoch, word: 0, subject }
    }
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
        let is_second = self.revoke_if_shrinking(context);
        let own = self.why_revoked(context).filter(|_| is_second);
        if let Some(cause) = own.or(self.recovery.revocations.inherited_by(context)) {
            return Err(self.error_for(cause));
        }
        if context == Context::WORLD {
            // It is of the family, and other members may have used it.
            self.node();
        }
        let is_member = !self.groups.has_left(context);
        let known = self.groups.get(context).filter(|_| is_member).ok_or_else(left_out)?;
        let (epoch, id) = (known.epoch, self.protocol.start_compound(group));
        self.recovery.shrinks.push(Shrink {
            id,
            survivors: survivors.clone(),
            group: group.clone(),
            epoch,
            adopted: HashSet::new(),
            agreement: None,
            listener: OpId::NONE,
            sends: Vec::new(),
            fences: HashMap::new(),
            departures: 0,
            ticks: 0,
            idle_ticks: 0,
            askers: HashMap::new(),
            has_decided: false,
        });
        self.advance_shrinks();
        self.flush();
        Ok(id)
    }

    /// For a call in the group of `context` that this rank has not begun. If it is ending the group's
    /// epoch, it never will, so it revokes the group that it is shrinking. Returns whether it is.
    #[cold]
    pub(in crate::engine) fn revoke_if_shrinking(&mut self, context: Context) -> bool {
        let group =
            self.shrink_over(context.plain()).map(|nth| self.recovery.shrinks[nth].group.clone());
        group.map(|group| self.revoke_for_loss(&group, Reach::Family)).is_some()
    }

    /// The index of the `shrink` that has yet to end `epoch` in the group of `context`.
    pub(super) fn shrink_that_ends(&self, context: Context, epoch: u64) -> Option<usize> {
        let is_it = |it: &Shrink| (it.group.context(), it.epoch) == (context, epoch);
        self.recovery.shrinks.iter().position(|it| is_it(it) && !it.has_decided())
    }

    /// The index of the first `shrink` that is about to start a new epoch in the group of `context`.
    pub(super) fn shrink_over(&self, context: Context) -> Option<usize> {
        self.recovery.shrinks.iter().position(|it| {
            let is_of_family =
                || self.groups.lineage(context).any(|above| above == it.group.context());
            !it.has_decided() && (it.adopted.contains(&context) || is_of_family())
        })
    }

    pub(super) fn advance_shrinks(&mut self) {
        let mut nth = 0;
        while nth < self.recovery.shrinks.len() {
            // A shrink waits for those of its descendants, which have begun earlier and so come first.
            let mut shrink = self.recovery.shrinks.remove(nth);
            match self.advance_shrink(&mut shrink) {
                Ok(false) => {
                    self.recovery.shrinks.insert(nth, shrink);
                    nth += 1;
                }
                outcome => self.end_shrink(shrink, outcome.map(drop)),
            }
        }
        self.note_activity();
    }

    /// Returns whether it is over.
    fn advance_shrink(&mut self, shrink: &mut Shrink) -> Result<bool> {
        if !shrink.has_decided() {
            if let Some(cause) = self.recovery.revocations.inherited_by(shrink.group.context()) {
                return Err(self.error_for(cause));
            } else if self.groups.has_left(shrink.group.context()) {
                return Err(left_out());
            } else if shrink.agreement.is_none() && !self.join_agreement(shrink)? {
                return Ok(false);
            }
            match self.exchange(shrink) {
                Some(Outcome::Decided(decision)) => self.begin_next_epoch(shrink, &decision),
                Some(Outcome::LeftOut) => {
                    // This rank may close next. The members that wait for it should hear of the loss, not of that.
                    self.revoke_for_loss(&shrink.group, Reach::Family);
                    return Err(left_out());
                }
                None => {}
            }
        }
        shrink.sends.retain(|&id| self.protocol.collect(id, false).is_none());
        Ok(shrink.has_decided() && shrink.sends.is_empty())
    }

    /// Returns whether it could, which is once no collective of the family is under way.
    fn join_agreement(&mut self, shrink: &mut Shrink) -> Result<bool> {
        let group = &shrink.group;
        shrink.adopted = self.adopted_by(group).collect();
        let mut covered = shrink.adopted.clone();
        covered.extend(self.groups.family(group.context()));
        let is_ours = |context: Context| covered.contains(&context.plain());
        let inner = &self.recovery.shrinks;
        if self.has_schedules_in(is_ours) || inner.iter().any(|it| is_ours(it.group.context())) {
            return Ok(false);
        }
        let members_where = |chosen: &dyn Fn(Rank) -> bool| -> Members {
            (0..).zip(group.members()).filter(|it| chosen(*it.1)).map(|it| it.0).collect()
        };
        let revoked = |&context: &Context| {
            let reach = self.recovery.revocations.own(context)?;
            let epoch = self.groups.get(context)?.epoch;
            Some(Revoked { context: context.0, node: self.node_of(context), epoch, reach })
        };
        let epochs = covered.iter().filter_map(|&it| self.groups.get(it)).map(|it| it.epoch);
        let terms = Terms {
            departed: members_where(&|rank| self.protocol.has_departed(rank)),
            epoch: epochs.max().unwrap_or_default() + 1,
            revoked: covered.iter().filter_map(revoked).collect(),
        };
        // One that an earlier shrink has left out must hear of that before it decides.
        let is_written_to =
            |it| self.protocol.has_written_to(it) || self.recovery.left_out.contains(&it);
        let correspondents = members_where(&|it| it != self.rank && is_written_to(it));
        let own = Proposal { context: self.found_context()?.0, terms };
        shrink.agreement =
            Some(Agreement::new((group.rank().0, group.size()), own, correspondents));
        shrink.fences.insert(self.rank, self.protocol.arrivals());
        Ok(true)
    }

    /// The revocations in `terms`, but for those of other nodes and of epochs that this rank is past.
    fn revoked_in(&mut self, terms: &Terms) -> Vec<Revoked> {
        let is_ours = |it: &Revoked| {
            let context = Context(it.context);
            self.make_if_predefined(context);
            let is_to_come = match self.groups.get(context) {
                Some(known) => known.epoch <= it.epoch,
                None => !self.groups.is_dropped(context),
            };
            is_to_come && it.node == self.node_of(context)
        };
        terms.revoked.iter().copied().filter(is_ours).collect()
    }

    /// Tells apart the nodes' groups, which all have one context.
    fn node_of(&self, context: Context) -> Option<u32> {
        (context == Context::NODE).then(|| self.wire.node()[0].0)
    }

    /// Tells the agreement what has happened, and sends its messages.
    fn exchange(&mut self, shrink: &mut Shrink) -> Option<Outcome> {
        let Shrink { group, agreement, listener, adopted, .. } = shrink;
        let (agreement, messages) =
            (agreement.as_mut()?, agreement_in(group.context(), shrink.epoch));
        while let Some((from, message)) = self.next_message(listener, messages) {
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
        let (outgoing, tag) = (agreement.poll(), messages.example().tag);
        if let Some(proposal) = agreement.proposal() {
            self.groups.proposed.insert(group.context(), Context(proposal.context));
        }
        // A revocation may still be on its way here. Once this rank has accepted, a member may decide, and
        // send messages that no receive of the old epoch must take.
        let revoked = agreement.proposal().map(|it| self.revoked_in(&it.terms));
        for Revoked { context, reach, .. } in revoked.unwrap_or_default() {
            let cause = self.loss_in(group).unwrap_or(Fault::Revoked(self.rank));
            self.revoke_known(Context(context), cause, reach);
            adopted.insert(Context(context));
        }
        for (member, message) in outgoing {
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

    /// The next of `messages` that has come. If there is none, `listener` waits for it.
    fn next_message(&mut self, listener: &mut OpId, messages: Pattern) -> Option<(Rank, Message)> {
        loop {
            if *listener == OpId::NONE {
                *listener = self.protocol.post_recv(&messages.into(), Target::vector::<u8>());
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
        let (group, terms) = (shrink.group.clone(), &decision.terms);
        let (mut survivors, mut left_out) = (Vec::new(), Vec::new());
        for (rank, &member) in (0..).zip(group.members()) {
            if terms.departed.contains(&rank) { &mut left_out } else { &mut survivors }
                .push(member);
        }
        self.recovery.left_out.extend(&left_out);
        // One that lives may notice nothing until the survivors have closed, and must not go on alone
        // then. Several tell it, since it has lost its link to one.
        let neighbours = flood_neighbours(group.rank().0, group.size(), |_| false);
        for (member, &rank) in terms.departed.iter().zip(&left_out) {
            if neighbours.contains(member)
                || self.protocol.has_written_to(rank)
                || survivors[0] == self.rank
            {
                self.protocol
                    .send_notice(rank, shrink.notice(Subject::LeftOut { of_family: true }));
            }
        }
        // The new group's first messages come after their senders' fences, so they need no shelter.
        self.groups.proposed.remove(&group.context());
        (shrink.has_decided, shrink.agreement) = (true, None);
        let family = HashSet::from_iter(self.groups.family(group.context()));
        let mut fences = std::mem::take(&mut shrink.fences);
        fences.extend(left_out.iter().map(|&rank| (rank, u64::MAX)));
        let mut adopted = self.revoked_in(terms);
        adopted.retain(|it| !family.contains(&Context(it.context)));
        self.drop_leftovers_of_family(&group, &family, &fences, &left_out);
        for context in family {
            self.groups.begin_epoch(context, terms.epoch);
            self.groups.get_mut(context).into_iter().for_each(|it| it.family_epoch = terms.epoch);
        }
        if let Some(known) = self.groups.get_mut(group.context()) {
            known.decision = Some((shrink.epoch, decision.digest()));
        }
        self.enforce_revocations([group.context()]);
        adopted.into_iter().for_each(|it| self.adopt(it, &fences, &left_out));
        let survivors = Group::new(Context(decision.context), survivors, self.rank);
        self.remember(&survivors, Some(&group));
        shrink.survivors.get_or_init(|| survivors);
    }

    pub(super) fn end_shrink(&mut self, shrink: Shrink, outcome: Result<()>) {
        shrink.sends.iter().chain([&shrink.listener]).for_each(|&id| self.withdraw(id));
        let (context, has_joined) = (shrink.group.context(), shrink.agreement.is_some());
        if has_joined {
            self.groups.proposed.remove(&context);
            self.groups.leave(context);
        }
        if has_joined || shrink.has_decided() {
            self.leave_agreement(context, shrink.epoch);
        }
        match outcome {
            Ok(()) => self.protocol.finish(shrink.id),
            Err(error) => self.protocol.fail(shrink.id, error),
        }
    }

    /// Leaves the agreements whose operations are `chosen`. The other members find out by asking.
    pub(in crate::engine) fn abandon_shrinks(&mut self, chosen: impl Fn(OpId) -> bool) {
        let abandoned = self.recovery.shrinks.extract_if(.., |it| chosen(it.id));
        for shrink in abandoned.collect::<Vec<_>>() {
            self.end_shrink(shrink, Err(Error::Cancelled));
            self.protocol.wake_recovery();
        }
    }

    pub(super) fn revoke_overdue_groups(&mut self) {
        let undecided = self.recovery.shrinks.iter_mut().filter(|it| !it.has_decided());
        let overdue = undecided.filter_map(|shrink| {
            shrink.ticks += 1;
            (shrink.ticks >= GRACE_TICKS).then(|| shrink.group.clone())
        });
        for group in overdue.collect::<Vec<_>>() {
            if self.loss_in(&group).is_some() {
                self.revoke_for_loss(&group, Reach::Family);
            }
        }
    }
}
