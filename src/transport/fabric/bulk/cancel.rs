//! Getting buffers back from the provider within a bounded time, whatever the peer does.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::{Bulk, POSTED, Stage, Transfer};
use crate::Rank;
use crate::transport::fabric::packets::sequence::{LOSS_TICKS, REMINDER_TICKS};
use crate::transport::fabric::wire::packet::{News, Note};
use crate::transport::{Events, Placement};

/// How long the provider has to honour a cancellation.
const CANCEL_PATIENCE: Duration = Duration::from_millis(20);

/// The same where closing the port takes seconds, so that a peer which polls is worth waiting for.
const LONG_CANCEL_PATIENCE: Duration = Duration::from_millis(300);

/// How long a send may stay with the provider after its receiver has said its last word.
const COMPLETION_PATIENCE: Duration = Duration::from_millis(500);

/// An idle port that holds more than this is closed, which frees them.
const MAX_STALE_ADDRESSES: usize = 64;

impl Bulk {
    /// Ends a transfer without a report.
    pub fn withdraw(&mut self, token: u64) {
        self.take_back(token);
        self.withdraw_ahead(token);
        self.end(token, None);
        self.ended.retain(|&(ended, _)| ended != token);
    }

    /// Ends every transfer with a peer that has gone. Only those that were complete are reported.
    pub fn abandon(&mut self, peer: Rank, events: &mut impl Events) {
        self.queues.remove(&peer);
        self.requests.retain(|&(from, _), _| from != peer);
        self.abandon_ahead(peer);
        self.port.forget(peer);
        self.cut_short(|transfer| transfer.placement.peer == peer, events);
    }

    /// Gives the provider a turn while no transfer needs it, and ends the sends that have arrived
    /// but whose completion waits for a receiver that no longer polls.
    pub fn tick(&mut self, now: Instant, events: &mut impl Events) {
        self.collect();
        self.chase_pieces();
        self.trim();
        self.port.tick();
        let overdue = |since| now.saturating_duration_since(since) > COMPLETION_PATIENCE;
        if self.broken || self.ahead.is_overdue(overdue) {
            self.close_port();
        }
        self.cut_short(|transfer| transfer.done_since.is_some_and(overdue), events);
    }

    /// Gives back the memory that a burst of transfers has taken.
    fn trim(&mut self) {
        if self.is_idle() {
            if self.port.stale > MAX_STALE_ADDRESSES && !self.port.profile.closes_slowly {
                self.close_port();
            }
            self.ahead.shrink();
            self.queues = Default::default();
            self.transfers.shrink_to(POSTED);
            self.tokens.shrink_to(POSTED);
            self.requests.shrink_to(POSTED);
            self.runnable.shrink_to(POSTED);
            self.ended.shrink_to(POSTED);
            self.notes.shrink_to(POSTED);
        }
    }

    /// A connection that is reset can swallow a piece without an error on either side. So a sender
    /// that hears nothing says so, and a receiver that then waits in vain asks for a copy.
    fn chase_pieces(&mut self) {
        let mut lost = false;
        for transfer in self.transfers.values_mut() {
            let Placement { peer, key, incoming, .. } = transfer.placement;
            let Some(ticks) = &mut transfer.ticks_since_sent else { continue };
            *ticks = ticks.saturating_add(1);
            match (incoming, transfer.stage, *ticks) {
                (false, Stage::Waiting, REMINDER_TICKS) => {
                    self.notes.push((peer, Note { key, news: News::Sent }))
                }
                (true, Stage::Posted(_), LOSS_TICKS) => lost = true,
                _ => {}
            }
        }
        if lost {
            self.close_port();
        }
    }

    fn cut_short(&mut self, chosen: impl Fn(&Transfer) -> bool, events: &mut impl Events) {
        let tokens = self.tokens_where(chosen);
        self.cancel(&tokens);
        for token in tokens {
            let done = self.transfers.get(&token).and_then(|transfer| transfer.done_since);
            self.end(token, done.map(|_| Ok(())));
        }
        self.report(events);
    }

    /// Gets a buffer back while the peer may still be using its side.
    pub(super) fn take_back(&mut self, token: u64) {
        let blocks = !self.port.profile.holds_unexpected;
        match self.transfers.get_mut(&token) {
            // Were the receive just cancelled, its message would block the ones behind it.
            Some(transfer)
                if blocks && transfer.placement.incoming && transfer.stage.is_with_provider() =>
            {
                transfer.stage = Stage::Cancelling;
                self.close_port();
            }
            _ => self.cancel(&[token]),
        }
    }

    /// Gets buffers back by asking, or else by closing the port.
    pub(super) fn cancel(&mut self, tokens: &[u64]) {
        for token in tokens {
            if let Some(transfer) = self.transfers.get_mut(token)
                && let (Stage::Posted(_), Some(endpoint)) = (transfer.stage, self.port.endpoint())
            {
                transfer.stage = Stage::Cancelling;
                endpoint.cancel(*token);
            }
        }
        let slow = self.port.profile.closes_slowly;
        let deadline = Instant::now() + if slow { LONG_CANCEL_PATIENCE } else { CANCEL_PATIENCE };
        let is_held = |bulk: &Self, token| {
            bulk.ahead.is_posted(token)
                || bulk.transfers.get(&token).is_some_and(|it| it.stage == Stage::Cancelling)
        };
        while tokens.iter().any(|&token| is_held(self, token)) {
            if !self.collect() && Instant::now() > deadline {
                self.close_port();
            }
            std::thread::yield_now();
        }
    }

    /// Takes every buffer back, and has what that interrupts copied. A send that has
    /// completed counts too: its bytes may have been in the endpoint still.
    pub(super) fn close_port(&mut self) {
        if self.port.profile.closes_slowly && self.port.shortest != usize::MAX {
            self.port.give_up("had to close an endpoint to give a buffer back");
        }
        let users = self.port.close().into_iter();
        self.notes.extend(users.map(|peer| (peer, Note { key: 0, news: News::PortClosed })));
        self.ahead.port_closed(None);
        (self.posted, self.broken) = (0, false);
        let interrupted = self.tokens_where(|transfer| match transfer.stage {
            Stage::Posted(_) => true,
            Stage::Waiting => !transfer.placement.incoming && transfer.offset > 0,
            Stage::Cancelling | Stage::Copying => false,
        });
        for transfer in self.transfers.values_mut().filter(|each| each.stage.is_with_provider()) {
            transfer.stage = Stage::Waiting;
        }
        interrupted.into_iter().for_each(|token| self.fall_back(token));
    }

    /// Has the payloads copied that were coming through `peer`'s port.
    pub(super) fn hear_of_closed_port(&mut self, peer: Rank) {
        self.port.forget(peer);
        self.ahead.port_closed(Some(peer));
        let interrupted = self.tokens_where(|Transfer { placement, ahead, stage, .. }| {
            placement.peer == peer && ahead.is_some() && stage.is_with_provider()
        });
        self.cancel(&interrupted);
        interrupted.into_iter().for_each(|token| self.fall_back(token));
    }

    fn tokens_where(&self, chosen: impl Fn(&Transfer) -> bool) -> Vec<u64> {
        let transfers = self.transfers.iter().filter(|(_, transfer)| chosen(transfer));
        transfers.map(|(&token, _)| token).collect()
    }
}
