//! Persistent receives.
//!
//! A subscription sets each message that it matches aside, in a context of its own. There it stays
//! charged to the budget, so a slow handler slows its senders. For each source, one receive at a
//! time takes the oldest of them to the completion queue.

use std::collections::BTreeSet;

use super::Protocol;
use super::completion::{Completion, Event};
use super::operation::{Kind, Listener, OpId, Target};
use crate::envelope::{Context, Pattern};
use crate::group::Selector;
use crate::{Error, Group, Rank, Tags};

pub(super) struct Subscription {
    word: u64,
    context: Context,
    /// How each message is received.
    target: Target,
    /// The rank that statuses show if the subscription names one, and otherwise its group.
    shown: Option<Rank>,
    group: Option<Group>,
    /// The sources that have a receive under way, or on the completion queue.
    active: BTreeSet<Rank>,
}

impl Protocol {
    /// Starts a subscription, whose messages come to the completion queue under `word`.
    pub fn subscribe(&mut self, selector: &Selector<'_>, target: Target, word: u64) -> OpId {
        let id = self.post(selector, Target { kind: Kind::Subscribe, ..target });
        let (shown, group) =
            (selector.pattern.source.map(|_| selector.shown), selector.group.cloned());
        let (context, active) = (self.private_context(), BTreeSet::new());
        self.subscriptions.insert(id, Subscription { word, context, target, shown, group, active });
        while self.seek(id, &selector.pattern) {}
        self.listen(id, Listener::Queue(word));
        id
    }

    pub(super) fn set_aside_for(&mut self, id: OpId, slot: u32) {
        let subscription = self.subscriptions.get_mut(&id).expect("it is subscribed");
        self.unexpected.move_to(slot, subscription.context);
        let message = &mut self.unexpected[slot];
        let source = message.envelope.source;
        if subscription.active.insert(source) {
            self.receive_next(id, source);
        } else if message.payload().is_some() {
            let send = std::mem::take(&mut message.send);
            self.acknowledge(source, send);
        } else {
            // The message has been matched, so its send must not wait for the handler.
            self.want_payload(slot);
        }
    }

    fn receive_next(&mut self, id: OpId, source: Rank) {
        let it = self.subscriptions.get_mut(&id).expect("it is subscribed");
        let pattern = Pattern { context: it.context, tags: Tags::ANY, source: Some(source) };
        if self.unexpected.find(&pattern).is_some() {
            let shown = it.shown.or_else(|| it.group.as_ref()?.rank_of(source)).unwrap_or(source);
            let target = it.target;
            let receive = self.post_recv(&Selector { pattern, shown, group: None }, target);
            self.listen(receive, Listener::Subscription(id));
        } else if it.active.remove(&source) && it.active.is_empty() && self.is_finished(id) {
            self.completions.push_back(Event::Report(id));
        }
    }

    /// Collects `receive`, unless an earlier message has displaced its own and is still on its way.
    pub(super) fn next_message_of(&mut self, id: OpId, receive: OpId) -> Option<Completion> {
        let (word, source) = (self.subscriptions[&id].word, self.ops[receive].peer()?);
        let outcome = self.collect(receive, true)?.outcome;
        self.receive_next(id, source);
        Some(Completion { word, outcome, pending: true })
    }

    /// After its last message, a subscription says why it has ended, and then that it is cancelled.
    pub(super) fn end_of_subscription(&mut self, id: OpId) -> Option<Completion> {
        let word = self.subscriptions.get(&id).filter(|it| it.active.is_empty())?.word;
        match self.ops.extra_mut(id).error.replace(Error::Cancelled) {
            Some(Error::Cancelled) | None => {
                self.subscriptions.remove(&id);
                self.collect(id, true)
            }
            Some(error) => Some(Completion { word, outcome: Err(error), pending: true }),
        }
    }
}
