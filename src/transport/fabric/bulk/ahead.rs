//! Payloads that are sent before their match, on providers that hold a long unexpected message.
//!
//! The sender posts its send and says `Ahead`, just before its RTS. A receive that takes the whole
//! payload is posted with that tag, and the adapter does the rest. Otherwise the receiver discards
//! the message, which is the only way to complete a send that no provider can cancel.
//!
//! The receiver then gives its *verdict*: `Done` if it has the payload, and else `Ready`, `Copy` or
//! `Declined`. A send is reported once it has a verdict and the provider has let go.

use std::collections::HashMap;
use std::time::Instant;

use super::{Bulk, POSTED, Stage};
use crate::transport::Placement;
use crate::transport::fabric::wire::packet::{News, Note};
use crate::{Error, Rank, Result};

/// The most payloads that are ahead at once, to one peer and to all.
const AHEAD_TO_PEER: usize = 32;
const AHEAD: usize = POSTED / 2;

struct Sent {
    peer: Rank,
    key: u64,
    tag: u64,
    /// Whether the provider has its buffer.
    posted: bool,
    /// Whether the receiver has the payload, and when it said so.
    verdict: Option<(bool, Instant)>,
}

/// A payload that a peer has sent ahead, and that no receive has been posted for.
struct Unexpected {
    len: u64,
    /// `None` if either side's port has closed since.
    tag: Option<u64>,
}

#[derive(Default)]
pub(super) struct Ahead {
    /// By token.
    sent: HashMap<u64, Sent>,
    /// By sender and key.
    unexpected: HashMap<(Rank, u64), Unexpected>,
    /// Outcomes to report.
    pub returned: Vec<(u64, Result<()>)>,
}

impl Ahead {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sent.is_empty() && self.returned.is_empty()
    }

    pub fn is_posted(&self, token: u64) -> bool {
        self.sent.get(&token).is_some_and(|sent| sent.posted)
    }

    /// Whether the provider still has a send whose verdict `is_old`.
    pub fn is_overdue(&self, is_old: impl Fn(Instant) -> bool) -> bool {
        self.sent.values().any(|sent| sent.verdict.is_some_and(|(_, since)| is_old(since)))
    }

    /// Notes that the provider has let go of `token`. Returns whether that was sent ahead.
    pub fn let_go(&mut self, token: u64) -> bool {
        let known = self.sent.get_mut(&token).map(|sent| sent.posted = false).is_some();
        self.settle(token);
        known
    }

    /// Takes a receiver's note of the payload `key` as its verdict, unless it has given one.
    pub fn judge(&mut self, peer: Rank, key: u64, delivered: bool) {
        let judged = self.sent.iter_mut().find(|(_, sent)| (sent.peer, sent.key) == (peer, key));
        if let Some((&token, sent)) = judged {
            sent.verdict.get_or_insert((delivered, Instant::now()));
            self.settle(token);
        }
    }

    fn settle(&mut self, token: u64) {
        if let Some(&Sent { peer, posted: false, verdict: Some((delivered, _)), .. }) =
            self.sent.get(&token)
        {
            self.sent.remove(&token);
            self.returned
                .push((token, delivered.then_some(()).ok_or(Error::Withdrawn { rank: peer })));
        }
    }

    /// Notes that the port of `peer` has closed, or else this rank's own.
    pub fn port_closed(&mut self, peer: Option<Rank>) {
        let lost = self.unexpected.iter_mut().filter(|(it, _)| peer.is_none_or(|by| by == it.0));
        lost.for_each(|(_, unexpected)| unexpected.tag = None);
        if peer.is_none() {
            self.tokens_to(None).into_iter().for_each(|token| _ = self.let_go(token));
        }
    }

    fn tokens_to(&self, peer: Option<Rank>) -> Vec<u64> {
        let sent = self.sent.iter().filter(|(_, sent)| peer.is_none_or(|peer| peer == sent.peer));
        sent.map(|(&token, _)| token).collect()
    }

    pub fn shrink(&mut self) {
        self.unexpected.shrink_to(AHEAD);
    }
}

impl Bulk {
    /// # Safety
    /// As for [`Transport::send_ahead`](crate::transport::Transport::send_ahead).
    pub unsafe fn send_ahead(&mut self, placement: Placement) -> bool {
        let Placement { peer, key, token, buffer, .. } = placement;
        let sent = &self.ahead.sent;
        if sent.len() >= AHEAD
            || self.posted >= POSTED
            || sent.values().filter(|sent| sent.peer == peer).count() >= AHEAD_TO_PEER
        {
            return false;
        }
        let is_taken = |tag| sent.values().any(|sent| sent.tag == tag);
        // SAFETY: as the caller promises, and a send is not reported while it is posted.
        let Some((tag, port)) = (unsafe { self.port.send_ahead(token, buffer, peer, is_taken) })
        else {
            return false;
        };
        self.ahead.sent.insert(token, Sent { peer, key, tag, posted: true, verdict: None });
        self.posted += 1;
        let news = News::Ahead { len: buffer.len() as u64, tag, port };
        self.notes.push((peer, Note { key, news }));
        true
    }

    /// Hears that `peer` has sent a payload ahead, to this rank's port of some generation.
    pub(super) fn expect(&mut self, from: (Rank, u64), len: u64, tag: u64, port: u32) {
        let tag = self.port.is_generation(port).then_some(tag);
        self.ahead.unexpected.insert(from, Unexpected { len, tag });
    }

    /// Posts a receive for a payload that was sent ahead, if that suits. Returns whether it did.
    pub(super) fn receive_ahead(&mut self, token: u64) -> bool {
        let Some(transfer) = self.transfers.get_mut(&token) else { return false };
        let Placement { peer, key, buffer, .. } = transfer.placement;
        let Some(Unexpected { len, tag: Some(tag) }) = self.ahead.unexpected.remove(&(peer, key))
        else {
            return false;
        };
        // SAFETY: a placed buffer is ours until its transfer ends, which one that is posted never
        // does.
        if len == buffer.len() as u64 && unsafe { self.port.receive_as(token, buffer, tag) } {
            (transfer.stage, transfer.ahead) = (Stage::Posted(buffer.len()), Some(tag));
            self.posted += 1;
            return true;
        }
        self.port.discard(tag);
        false
    }

    /// Discards the payload `key`, if `peer` has sent it ahead. Returns whether it had.
    pub(super) fn discard(&mut self, peer: Rank, key: u64) -> bool {
        let unexpected = self.ahead.unexpected.remove(&(peer, key));
        unexpected.map(|it| it.tag.map(|tag| self.port.discard(tag))).is_some()
    }

    /// See [`Transport::decline`](crate::transport::Transport::decline).
    pub fn decline(&mut self, peer: Rank, key: u64) {
        if self.discard(peer, key) {
            self.notes.push((peer, Note { key, news: News::Declined }));
            // This may be the rank's last call for long.
            self.collect();
        }
    }

    /// Discards all that a rank which is closing has not received, as far as one poll does that.
    pub fn discard_all(&mut self) {
        let tags = self.ahead.unexpected.drain().filter_map(|(_, unexpected)| unexpected.tag);
        tags.for_each(|tag| self.port.discard(tag));
        self.collect();
    }

    /// Asks the receiver of `token` to discard it, if it was sent ahead.
    pub fn retract(&mut self, token: u64) {
        if let Some(&Sent { peer, key, .. }) = self.ahead.sent.get(&token) {
            self.notes.push((peer, Note { key, news: News::Withdrawn }));
        }
    }

    /// Forgets `token` without a report, once the provider has let go.
    pub(super) fn withdraw_ahead(&mut self, token: u64) {
        self.cancel(&[token]);
        self.ahead.sent.remove(&token);
        self.ahead.returned.retain(|&(returned, _)| returned != token);
    }

    /// Forgets what was ahead between this rank and one that has gone. What had a verdict is reported.
    pub(super) fn abandon_ahead(&mut self, peer: Rank) {
        self.ahead.unexpected.retain(|&(from, _), _| from != peer);
        let tokens = self.ahead.tokens_to(Some(peer));
        self.cancel(&tokens);
        tokens.iter().for_each(|token| _ = self.ahead.sent.remove(token));
    }
}
