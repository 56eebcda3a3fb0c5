//! How the survivors of a group agree on who they are, however many leave meanwhile. It does no I/O.
//!
//! The lowest present member is the root of a [tree](Place). It sends a proposal down, and each member
//! answers for its subtree. An answer that names a new absence, or objects, makes the root propose
//! again. Once all have accepted one proposal, the root commits it.
//!
//! So if any member has decided, every present member holds that decision as its latest proposal. A new
//! root therefore proposes what it holds, unchanged, unless somebody objects: an objection rests on
//! what its member knew from the start, and so proves that the proposal was never committed. Even
//! members that decide and then die have decided the same.
//!
//! Before it accepts, a member *fences* each member that it has ever sent a message to. Messages keep
//! their order, so at the decision each knows which of its queued messages are from before it.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::overlay::{Members, Place};
use crate::engine::startup::digest;
use crate::protocol::Reach;

/// What a member needs of the decision. It is fixed as the member joins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// The members to leave out.
    pub departed: Members,
    /// The epoch in which the group and its descendants go on.
    pub epoch: u64,
    pub revoked: BTreeSet<Revoked>,
}

/// A revoked group that starts the new epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Revoked {
    pub context: u64,
    /// For the group of a node, its first member.
    pub node: Option<u32>,
    /// The epoch in which it is revoked.
    pub epoch: u64,
    pub reach: Reach,
}

impl Terms {
    fn covers(&self, other: &Self) -> bool {
        self.epoch >= other.epoch
            && self.departed.is_superset(&other.departed)
            && self.revoked.is_superset(&other.revoked)
    }

    fn merge(&mut self, other: &Self) {
        self.epoch = self.epoch.max(other.epoch);
        self.departed.extend(&other.departed);
        self.revoked.extend(&other.revoked);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The new group's context.
    pub context: u64,
    pub terms: Terms,
}

impl Proposal {
    /// Tells it from the other proposals of its agreement. It has 28 bits, so that it is no fault's word.
    pub fn digest(&self) -> u32 {
        (digest(&postcard::to_stdvec(self).expect("a vector has room")) >> 100) as u32
    }
}

/// A root, and a count of its rounds. Roots rise as they leave, so a later round is greater.
type Round = (u32, u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Fence,
    Fenced,
    /// The round's tree leaves out the `absent`.
    Propose {
        round: Round,
        absent: Members,
        proposal: Proposal,
    },
    /// With no new absence and no objection, the whole subtree has accepted.
    Answer {
        round: Round,
        absent: Members,
        objection: Option<Terms>,
    },
    Commit {
        digest: u32,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Decided(Proposal),
    /// The others go on without this member.
    LeftOut,
}

/// This member's part in the latest round.
struct Wave {
    round: Round,
    absent: Members,
    proposal: Proposal,
    /// Whether a root has taken the proposal over from an earlier one, which may have committed it.
    is_inherited: bool,
    place: Place,
    unanswered: Members,
    objection: Option<Terms>,
    has_answered: bool,
}

pub(crate) struct Agreement {
    me: u32,
    size: u32,
    /// What this member would propose if it were alone.
    own: Proposal,
    absent: Members,
    /// The members that have yet to answer this one's fence.
    unfenced: Members,
    wave: Option<Wave>,
    outbox: Vec<(u32, Message)>,
    outcome: Option<Outcome>,
}

impl Agreement {
    /// Member `me` of `size` joins. It has sent messages to its `correspondents`.
    pub fn new((me, size): (u32, u32), own: Proposal, correspondents: Members) -> Self {
        let absent = own.terms.departed.clone();
        let unfenced = &correspondents - &absent;
        let outbox = unfenced.iter().map(|&to| (to, Message::Fence)).collect();
        Self { me, size, own, absent, unfenced, wave: None, outbox, outcome: None }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// The latest that it holds.
    pub fn proposal(&self) -> Option<&Proposal> {
        match &self.outcome {
            Some(Outcome::Decided(decision)) => Some(decision),
            _ => self.wave.as_ref().map(|wave| &wave.proposal),
        }
    }

    /// `member` has departed, or will take no more part.
    pub fn lose(&mut self, member: u32) {
        self.unfenced.remove(&member);
        self.absent.insert(member);
    }

    pub fn hear(&mut self, from: u32, message: Message) {
        match message {
            _ if self.outcome.is_some() => {}
            Message::Fence => self.outbox.push((from, Message::Fenced)),
            Message::Fenced => _ = self.unfenced.remove(&from),
            // Two live members can each take the other for dead. A proposal that this member has
            // accepted without one of them may be committed, so that one is told that it is out.
            Message::Propose { round, .. } if self.absent.contains(&round.0) => {
                let absent = Members::from([round.0]);
                self.outbox.push((from, Message::Answer { round, absent, objection: None }));
            }
            Message::Propose { round, absent, proposal } => {
                if self.wave.as_ref().is_none_or(|wave| wave.round < round) {
                    self.pass_down(round, absent, proposal, false);
                }
            }
            Message::Answer { round, absent, objection } => {
                absent.into_iter().for_each(|member| self.lose(member));
                if let Some(wave) = self.wave.as_mut().filter(|wave| wave.round == round) {
                    wave.unanswered.remove(&from);
                    if let Some(terms) = objection {
                        wave.objection.get_or_insert_default().merge(&terms);
                    }
                }
            }
            Message::Commit { digest } => self.commit(from, digest),
        }
    }

    /// Acts on all that it has learnt, and gives the messages to send.
    pub fn poll(&mut self) -> Vec<(u32, Message)> {
        while self.outcome.is_none() && self.step() {}
        std::mem::take(&mut self.outbox)
    }

    /// The members that it waits for. The caller must tell it if one departs, or has decided.
    pub fn awaited(&self) -> Members {
        let children = self.wave.iter().flat_map(|wave| &wave.unanswered - &self.absent);
        let parent = Place::of(self.me, self.size, &self.absent).parent;
        children.chain(parent).chain(self.unfenced.iter().copied()).collect()
    }

    /// Returns whether there may be more to do.
    fn step(&mut self) -> bool {
        if self.absent.contains(&self.me) {
            self.outcome = Some(Outcome::LeftOut);
            return false;
        }
        let (me, is_root) = (self.me, (0..self.me).all(|rank| self.absent.contains(&rank)));
        let wave = self.wave.as_mut().filter(|wave| !is_root || wave.round.0 == me);
        let Some(wave) = wave else { return is_root && self.propose() };
        let news = &self.absent - &wave.absent;
        let is_refused = !news.is_empty() || wave.objection.is_some();
        let is_complete =
            wave.unanswered.is_subset(&self.absent) && (is_refused || self.unfenced.is_empty());
        if wave.has_answered || !is_complete {
            return false;
        }
        match wave.place.parent {
            Some(parent) => {
                let (round, objection) = (wave.round, wave.objection.clone());
                self.outbox.push((parent, Message::Answer { round, absent: news, objection }));
                wave.has_answered = true;
            }
            None if is_refused => return self.propose(),
            None => {
                let digest = wave.proposal.digest();
                self.commit(me, digest);
            }
        }
        false
    }

    /// Starts a round as the root. There is then more to do.
    fn propose(&mut self) -> bool {
        let (mut proposal, mut is_inherited, mut count) = (self.own.clone(), false, 0);
        if let Some(last) = self.wave.take() {
            count = last.round.1 + 1;
            is_inherited =
                (last.is_inherited || last.round.0 != self.me) && last.objection.is_none();
            if is_inherited {
                proposal = last.proposal;
            } else {
                proposal.terms.merge(&last.proposal.terms);
                proposal.terms.merge(&last.objection.unwrap_or_default());
            }
        }
        if !is_inherited {
            proposal.terms.departed.extend(&self.absent);
        }
        let absent = &self.absent | &proposal.terms.departed;
        self.pass_down((self.me, count), absent, proposal, is_inherited);
        true
    }

    fn pass_down(&mut self, round: Round, absent: Members, proposal: Proposal, is_inherited: bool) {
        absent.union(&proposal.terms.departed).for_each(|&member| self.lose(member));
        let place = Place::of(self.me, self.size, &absent);
        let message =
            Message::Propose { round, absent: absent.clone(), proposal: proposal.clone() };
        self.outbox.extend(place.children.iter().map(|&child| (child, message.clone())));
        self.wave = Some(Wave {
            round,
            absent,
            is_inherited,
            unanswered: place.children.iter().copied().collect(),
            place,
            objection: (!proposal.terms.covers(&self.own.terms)).then(|| self.own.terms.clone()),
            proposal,
            has_answered: false,
        });
    }

    /// A member that does not hold the committed proposal was not asked, and so is no survivor.
    fn commit(&mut self, from: u32, digest: u32) {
        let Some(wave) = self.wave.take_if(|wave| wave.proposal.digest() == digest) else {
            return self.outcome = Some(Outcome::LeftOut);
        };
        let neighbours = wave.place.children.into_iter().chain(wave.place.parent);
        let others = neighbours.filter(|member| *member != from && !self.absent.contains(member));
        self.outbox.extend(others.map(|member| (member, Message::Commit { digest })));
        self.outcome = Some(Outcome::Decided(wave.proposal));
    }
}
