//! Flow control: how the budget for unexpected messages is shared among the peers.
//!
//! Each peer has a *window* of the budget, and sends eagerly only while it has credit within that.
//! A window starts as a small allowance, and grows on demand from the part of the budget that is
//! *free*. A sender with no credit announces its message as *starved*. The receiver fetches that
//! payload as soon as it has room, so the sender waits only while the budget is really full. Then
//! windows shrink back as their messages are received, and unused credit is reclaimed.

use std::collections::VecDeque;

use super::Protocol;
use super::frame::Header;
use super::inbound::Violation;
use super::message::{Body, Message, cost};
use crate::Rank;
use crate::log::log;

/// A sender with more starved messages than this is flooding. They are fetched in batches, which
/// take this much credit, since asking for each alone would cost a trip between the CPUs.
const FLOOD: usize = 1024;
const BATCH: u64 = 12 << 10;

/// The credit that each peer has from the start. A quarter of the budget is divided in this way.
pub(crate) fn allowance(budget: u64, size: u32) -> u64 {
    budget / 4 / u64::from(size - 1).max(1)
}

pub(super) struct Budget {
    total: u64,
    pub allowance: u64,
    /// What is in no peer's window. It is negative once the budget has given way to a deadlock.
    pub free: i64,
    /// The peers with starved messages, in the order in which they are served.
    pub waiting: VecDeque<Rank>,
    /// How many starved messages have stopped waiting.
    pub served: u64,
    /// The peers that have been given credit beyond their allowance.
    may_have_spare: Vec<Rank>,
}

impl Budget {
    pub fn new(total: u64, size: u32) -> Self {
        let allowance = allowance(total, size);
        let free = (total - allowance * u64::from(size - 1)) as i64;
        Self {
            total,
            allowance,
            free,
            waiting: VecDeque::new(),
            served: 0,
            may_have_spare: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn is_scarce(&self) -> bool {
        self.free < 0 || !self.waiting.is_empty()
    }
}

impl Protocol {
    /// Charges an unexpected message to its sender's window. Sends to self are outside the budget.
    #[inline(always)]
    pub(super) fn hold(&mut self, from: Rank, len: usize) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        if from != self.me {
            let held = peer.held.checked_add(cost(len)).filter(|&held| held <= peer.window);
            peer.held = held.ok_or("more than it had credit for")?;
        }
        Ok(())
    }

    /// Whether the sender that is next in line for the budget is flooding.
    pub fn is_flooded(&self) -> bool {
        self.budget.waiting.front().is_some_and(|it| self.peers[it.index()].starved.len() > FLOOD)
    }

    /// Charges a message that this rank must keep, whether or not the budget has room.
    pub(super) fn overdraw(&mut self, from: Rank, len: usize) {
        if from != self.me {
            let peer = &mut self.peers[from.index()];
            (peer.window, peer.held) = (peer.window + cost(len), peer.held + cost(len));
            self.budget.free -= cost(len) as i64;
        }
    }

    /// Undoes [`hold`](Self::hold).
    #[inline(always)]
    pub(super) fn release(&mut self, from: Rank, len: usize) {
        if from != self.me {
            let peer = &mut self.peers[from.index()];
            peer.held -= cost(len);
            peer.owe(len);
            let is_batching = peer.starved.len() > FLOOD && peer.owed < BATCH;
            if peer.is_credit_due() || self.budget.is_scarce() && !is_batching {
                self.settle(from);
            }
        }
    }

    /// Notes that a matched message no longer needs its credit.
    #[inline(always)]
    pub(super) fn owe(&mut self, from: Rank, len: usize) {
        self.peers[from.index()].owe(len);
        self.return_credit(from);
    }

    /// Settles with `from` if that is due, and returns whether it was.
    #[inline(always)]
    pub fn return_credit(&mut self, from: Rank) -> bool {
        self.peers[from.index()].is_credit_due() && {
            self.settle(from);
            true
        }
    }

    /// Spends what `rank` is owed: on its own starved messages, then on those of others as far as
    /// its window may shrink, and last on credit for it.
    #[cold]
    pub(super) fn settle(&mut self, rank: Rank) {
        if rank == self.me {
            return self.peers[rank.index()].owed = 0;
        }
        self.feed(rank, 0);
        let (peer, budget) = (&mut self.peers[rank.index()], &mut self.budget);
        // A peer that broke the protocol may have sent more than it had credit for.
        peer.owed = peer.owed.min(peer.window - peer.held);
        let least = if peer.is_ignored() { 0 } else { budget.allowance };
        if budget.is_scarce() || peer.is_ignored() {
            let surplus = peer.owed.min(peer.window.saturating_sub(least));
            (peer.owed, peer.window) = (peer.owed - surplus, peer.window - surplus);
            budget.free += surplus as i64;
        }
        if peer.is_credit_due() {
            self.send_credit(rank);
        }
        self.feed_in_turn();
    }

    /// Gives what is free to the waiting peers, one message each in turn. A message that does not
    /// fit keeps its place, so that shorter ones cannot starve it, unless it may never fit.
    fn feed_in_turn(&mut self) {
        let mut passed = 0;
        while passed < self.budget.waiting.len() {
            let next = self.budget.waiting[0];
            if self.feed(next, 1) {
                passed = 0;
            } else if self.cost_of_first_starved(next) > Some(self.budget.total / 8) {
                passed += 1;
            } else {
                break;
            }
            if self.budget.waiting.front() == Some(&next) {
                self.budget.waiting.rotate_left(1);
            }
        }
    }

    fn cost_of_first_starved(&self, rank: Rank) -> Option<u64> {
        let &(slot, _) = self.peers[rank.index()].starved.front()?;
        Some(cost(self.unexpected[slot].len))
    }

    fn send_credit(&mut self, to: Rank) {
        let peer = &mut self.peers[to.index()];
        if peer.window > self.budget.allowance && !std::mem::replace(&mut peer.may_have_spare, true)
        {
            self.budget.may_have_spare.push(to);
        }
        let owed = std::mem::take(&mut peer.owed);
        if owed > 0 && !self.is_closing() {
            self.answer(to, Header::Credit(owed));
        }
    }

    /// Moves `bytes` from the free part of the budget into what `rank` is owed.
    fn widen(&mut self, rank: Rank, bytes: u64) {
        let peer = &mut self.peers[rank.index()];
        (peer.window, peer.owed) = (peer.window + bytes, peer.owed + bytes);
        self.budget.free -= bytes as i64;
    }

    /// A message of `len` bytes was announced for want of credit. It has `slot` if it is unmatched.
    #[cold]
    pub(super) fn on_starved(&mut self, from: Rank, len: usize, slot: Option<u32>) {
        if let Some(slot) = slot {
            self.want_payload(slot);
        }
        let peer = &self.peers[from.index()];
        if !self.budget.is_scarce() {
            let wish = peer.window.max(cost(len).saturating_mul(4));
            // Half of what is free is always left for the other peers.
            self.widen(from, wish.min(self.budget.free as u64 / 2));
        }
        if self.peers[from.index()].starved.is_empty() {
            self.send_credit(from);
        }
    }

    /// Has the payload of an announced message fetched, now or when the budget has room.
    pub(super) fn want_payload(&mut self, slot: u32) {
        let &Message { envelope, send, body: Body::Announced(..), .. } = &self.unexpected[slot]
        else {
            return;
        };
        let from = envelope.source;
        let starved = &mut self.peers[from.index()].starved;
        if starved.is_empty() {
            self.budget.waiting.push_back(from);
        } else if starved.len() > 2 * self.unexpected.len() {
            starved.retain(|&(slot, send)| {
                self.unexpected.get(slot).is_some_and(|it| it.is_announced_by(from, send))
            });
        }
        starved.push_back((slot, send));
        let is_first = starved.len() == 1;
        self.settle(from);
        if !self.peers[from.index()].starved.is_empty() {
            if is_first {
                log!(
                    DEBUG,
                    rank = self.me.0,
                    peer = from.0,
                    "the budget is full, so a sender waits"
                );
            }
            self.reclaim();
        }
    }

    /// Fetches `rank`'s starved messages with what it is owed, and up to `extra` more of them with
    /// what is free. Returns whether it got that far, or has none left.
    fn feed(&mut self, rank: Rank, mut extra: usize) -> bool {
        while let Some(&(slot, send)) = self.peers[rank.index()].starved.front() {
            let len = self.is_announced(slot, rank, send).then(|| self.unexpected[slot].len);
            let lacking = len.map_or(0, cost).saturating_sub(self.peers[rank.index()].owed);
            if lacking > 0 {
                if extra == 0 || lacking > self.budget.free.max(0) as u64 {
                    return extra == 0;
                }
                extra -= 1;
                self.widen(rank, lacking);
            }
            let peer = &mut self.peers[rank.index()];
            peer.starved.pop_front();
            self.budget.served += u64::from(len.is_some());
            if peer.starved.is_empty() {
                let place = self.budget.waiting.iter().position(|&other| other == rank);
                place.and_then(|place| self.budget.waiting.remove(place));
            }
            if let Some(len) = len {
                (peer.owed, peer.held) = (peer.owed - cost(len), peer.held + cost(len));
                self.fetch_payload(slot);
            }
        }
        true
    }

    /// Lets `rank` past the budget, because nothing else would end a deadlock.
    pub(super) fn give_way_to(&mut self, rank: Rank) {
        self.feed(rank, 0);
        let Some(needed) = self.cost_of_first_starved(rank) else { return };
        let step = needed.max(self.peers[rank.index()].held / 4).max(self.budget.total / 8);
        log!(
            WARN,
            rank = self.me.0,
            peer = rank.0,
            bytes = step,
            "the budget gives way to a deadlock"
        );
        self.widen(rank, step);
        self.feed(rank, 0);
        self.send_credit(rank);
    }

    /// Copies `from`'s queued loans, whatever the budget, so that they return to its pool.
    pub(super) fn on_pool_full(&mut self, from: Rank) {
        let theirs = self.unexpected.iter().filter(|(_, it)| it.envelope.source == from);
        for slot in theirs.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let Message { len, body, .. } = &mut self.unexpected[slot];
            if let Body::Lent(block) = body
                && let Some(mut copy) = self.spares.take(*len)
                && block.read(*len, |_, bytes| copy.extend_from_slice(bytes)).is_ok()
            {
                *body = Body::Copied(copy);
                let len = *len;
                self.overdraw(from, len);
            }
        }
    }

    fn reclaim(&mut self) {
        while let Some(rank) = self.budget.may_have_spare.pop() {
            let peer = &mut self.peers[rank.index()];
            peer.may_have_spare = false;
            if peer.window - peer.held > self.budget.allowance && peer.starved.is_empty() {
                self.answer(rank, Header::Reclaim);
            }
        }
    }

    pub(super) fn on_credit(&mut self, from: Rank, bytes: u64) {
        let credit = &mut self.peers[from.index()].credit;
        *credit = credit.saturating_add(bytes);
    }

    pub(super) fn on_reclaim(&mut self, from: Rank) {
        let peer = &mut self.peers[from.index()];
        let spare = peer.credit.saturating_sub(peer.link.allowance);
        peer.credit -= spare;
        self.answer(from, Header::Return(spare));
    }

    pub(super) fn on_return(&mut self, from: Rank, bytes: u64) -> Result<(), Violation> {
        let peer = &mut self.peers[from.index()];
        let owed = peer.owed.checked_add(bytes).filter(|&owed| owed <= peer.window - peer.held);
        peer.owed = owed.ok_or("credit that it never had")?;
        self.settle(from);
        Ok(())
    }
}
