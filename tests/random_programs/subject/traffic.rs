//! Steps that have messages sent, and that let time pass.
//!
//! Only one rank at a time has messages on their way to the subject. That makes the order of arrival
//! known, also to a receive from any rank.

use std::time::Duration;

use anyhow::Result;

use super::super::api::{Rank, Tag, Tags};
use super::super::peer::{self, CONTROL, Order, Style};
use super::super::reference::{Message, Receive};
use super::super::{PEERS, SUBJECT, system};
use super::{Subject, log};

/// Messages have tags below this.
pub const TAGS: u64 = 3;
/// How many messages are sent for a receive, should older receives take them, before a step does without.
const ATTEMPTS: usize = 4;

impl Subject {
    pub(super) fn order_messages(&mut self) -> Result<()> {
        let source = self.any_sender();
        (0..self.rng.usize(1..5)).try_for_each(|_| self.order_message(source, Tags::ANY))
    }

    /// Polls until every message has arrived, or its envelope has.
    pub(super) fn await_arrivals(&mut self) -> Result<()> {
        let Some(last) = self.reference.last_in_flight() else { return Ok(()) };
        log!(self, "wait until m{} has arrived", last.number);
        self.await_peer(Rank(last.source))?;
        self.reference.note_arrival(last);
        Ok(())
    }

    pub(super) fn sleep(&mut self) -> Result<()> {
        let time = self.short_time();
        log!(self, "sleep for {time:?}");
        system::poll([], time);
        Ok(())
    }

    pub(super) fn poll(&mut self) -> Result<()> {
        let count = self.rng.usize(1..20);
        log!(self, "progress, {count} times");
        Ok((0..count).try_for_each(|_| self.ep.progress().map(drop))?)
    }

    /// The peer's messages that have not been received still can be.
    pub(super) fn close_a_peer(&mut self) -> Result<()> {
        if self.peers.len() == 1 || self.rng.bool() {
            return Ok(());
        }
        let peer = self.any_peer();
        self.await_arrivals()?;
        log!(self, "rank {peer} closes");
        self.order(peer, &Order::Close)?;
        self.peers.retain(|&other| other != peer);
        Ok(())
    }

    /// Posts a receive with a random pattern, so far only in the reference.
    pub(super) fn post(&mut self) -> Receive {
        let (source, tags) = self.any_pattern();
        self.reference.post(source, tags, false)
    }

    pub(super) fn any_pattern(&mut self) -> (Option<Rank>, Tags) {
        let [first, second] = PEERS.map(Some);
        let source = self.pick(&[None, None, first, first, first, second, Some(SUBJECT)]);
        let tag = Tag(self.rng.u64(..TAGS));
        (source, self.pick(&[tag.into(), tag.into(), Tags::masked(tag, 1), Tags::ANY]))
    }

    /// Has messages sent until `receive` has a match. Returns whether a wait for it will end.
    pub(super) fn provide_for(&mut self, receive: Receive) -> Result<bool> {
        for _ in 0..ATTEMPTS {
            if self.reference.match_of(receive).is_some() {
                break;
            } else if self.awaits_closing_peer(receive) {
                // While it has messages left, its close may be waiting for the budget to give way.
                let claimed = self.claims.iter().map(|(message, _)| message);
                let mut left = self.reference.messages().iter().chain(claimed);
                return Ok(left.all(|message| Some(Rank(message.source)) != receive.source));
            }
            let source = receive.source.unwrap_or_else(|| self.any_sender());
            self.order_message(source, receive.tags)?;
        }
        Ok(self.reference.match_of(receive).is_some())
    }

    /// As [`post`](Self::post), for a call that will wait. `None` if the wait could not end.
    pub(super) fn post_and_provide(&mut self) -> Result<Option<Receive>> {
        let receive = self.post();
        if self.provide_for(receive)? {
            return Ok(Some(receive));
        }
        self.reference.remove(receive);
        Ok(None)
    }

    fn order_message(&mut self, source: Rank, tags: Tags) -> Result<()> {
        if self.reference.last_in_flight().is_some_and(|last| last.source != source.0) {
            self.await_arrivals()?;
        }
        let tags: Vec<_> = (0..TAGS).filter(|&tag| tags.contains(Tag(tag))).collect();
        let (tag, len, is_synchronous) = (self.pick(&tags), self.any_length(), self.one_in(4));
        let message = Message { number: 0, source: source.0, tag, len, is_synchronous };
        let message = self.reference.send(message);
        log!(self, "{message:?} is sent{}", if is_synchronous { " synchronously" } else { "" });
        if source == SUBJECT {
            drop(peer::start_send(&mut self.ep, message));
            self.reference.note_arrival(message);
            return Ok(());
        }
        let style = self.pick(&[Style::Keep, Style::Lend, Style::Drop, Style::Cancel]);
        self.maybe_delay(source)?;
        self.order(source, &Order::Send(message, style))?;
        // A sender that is away leaves its long message under way.
        self.maybe_delay(source)?;
        // The next call then finds the message waiting in the transport.
        if self.one_in(4) { self.sleep() } else { Ok(()) }
    }

    pub(super) fn maybe_delay(&mut self, peer: Rank) -> Result<()> {
        let time = self.short_time();
        if self.one_in(4) { self.order(peer, &Order::Sleep(time)) } else { Ok(()) }
    }

    pub(super) fn order(&mut self, peer: Rank, order: &Order) -> Result<()> {
        Ok(self.ep.send_value(self.control.at(peer), CONTROL, order)?)
    }

    /// Waits until `peer` has carried out every order so far.
    pub(super) fn await_peer(&mut self, peer: Rank) -> Result<()> {
        self.order(peer, &Order::Answer)?;
        Ok(self.ep.recv::<[u8]>(self.control.at(peer), CONTROL, &mut []).map(drop)?)
    }

    /// Mostly the same one, since a change of sender costs a wait.
    pub(super) fn any_peer(&mut self) -> Rank {
        let nth = if self.one_in(4) { self.peers.len() - 1 } else { 0 };
        self.peers[nth]
    }

    fn any_sender(&mut self) -> Rank {
        if self.one_in(6) { SUBJECT } else { self.any_peer() }
    }

    /// A length that is inline, in one frame, in several, or over the eager limit.
    pub(super) fn any_length(&mut self) -> usize {
        let most = self.pick(&[0, 40, 40, 2000, 70_000, usize::MAX, usize::MAX]);
        self.rng.usize(..=most.min(self.longest))
    }

    /// A time within which a wait still spins, or yields, or has gone to sleep.
    pub(super) fn short_time(&mut self) -> Duration {
        Duration::from_micros(self.pick(&[1, 30, 30, 300, 300, 1000, 7000]))
    }

    pub(super) fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }
}
