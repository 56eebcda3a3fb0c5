//! Contexts that the caller has finished with. Nothing will receive their messages, which would
//! otherwise hold the budget for ever.
//!
//! A message may still be on its way when its context closes, so the latest contexts are
//! remembered, and each tick drops what has come for them.
#![cfg_attr(not(feature = "capi"), allow(dead_code))]

use std::collections::HashSet;

use super::Protocol;
use super::frame::{Header, Withdrawal};
use super::operation::{Listener, OpId, Target};
use crate::Rank;
use crate::buffer::Region;
use crate::envelope::{Context, Envelope, Pattern};

/// At least this many closed contexts are remembered.
const REMEMBERED: usize = 512;
/// Up to this many unexpected messages are searched as a context closes. More wait for the tick.
const SHORT_QUEUE: usize = 64;

#[derive(Default)]
pub(super) struct Closed {
    recent: HashSet<Context>,
    older: HashSet<Context>,
}

impl Closed {
    fn contains(&self, context: Context) -> bool {
        self.recent.contains(&context) || self.older.contains(&context)
    }
}

impl Protocol {
    pub fn close_context(&mut self, context: Context) {
        self.closed.recent.insert(context);
        let is_full = self.closed.recent.len() > REMEMBERED;
        if is_full || self.unexpected.len() <= SHORT_QUEUE {
            self.drop_closed_messages();
        }
        if is_full {
            self.closed.older = std::mem::take(&mut self.closed.recent);
        }
    }

    /// Keeps the messages that come for `context` from now on.
    pub fn reopen_context(&mut self, context: Context) {
        if self.closed.contains(context) {
            self.drop_closed_messages();
            self.closed.recent.remove(&context);
            self.closed.older.remove(&context);
        }
    }

    pub fn drop_closed_messages(&mut self) {
        if self.closed.recent.is_empty() && self.closed.older.is_empty() {
            return;
        }
        // A long queue is mostly runs of one context, each of which is looked up once.
        let mut last = None;
        let closed = self.unexpected.iter().filter(|(_, message)| {
            let context = message.envelope.context;
            last.take_if(|(other, _)| *other != context);
            last.get_or_insert_with(|| (context, self.closed.contains(context))).1
        });
        for slot in closed.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.drop_message(slot);
        }
    }

    /// Drops the queued messages that are `chosen`, by their envelopes and their numbers of arrival.
    pub fn drop_messages(&mut self, chosen: impl Fn(&Envelope, u64) -> bool) {
        let chosen = self.unexpected.iter().filter(|(_, it)| chosen(&it.envelope, it.arrival));
        for slot in chosen.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.drop_message(slot);
        }
    }

    /// How many messages have come from `rank`.
    pub fn received_from(&self, rank: Rank) -> u64 {
        self.peers[rank.index()].messages_received
    }

    /// A send that is waiting for the message's receive fails.
    fn drop_message(&mut self, slot: u32) {
        let (from, send) = (self.unexpected[slot].envelope.source, self.unexpected[slot].send);
        self.discard(slot);
        if send != OpId::NONE {
            self.answer(from, Header::Abandon { id: send, why: Withdrawal::Early });
        }
    }

    /// Receives the unexpected messages that match `pattern` into nothing, so that their sends complete.
    pub fn discard_all(&mut self, pattern: Pattern) {
        while self.unexpected.find(&pattern).is_some() {
            let id = self.post_recv(&pattern.into(), Target::buffer(Region::EMPTY));
            self.listen(id, Listener::Detached);
        }
    }
}
