//! Which payloads go by zero-copy transfer between two ranks, and how both learn that one has
//! failed.
//!
//! A payload that fails halfway may leave some of itself in the provider's connection, ahead of all
//! later ones. So the two ranks then make no more of them, and their payloads go in frames.

use super::Ofi;
use crate::Rank;
use crate::transport::wire::note::{Lane, Note};
use crate::transport::{Events, ZeroCopy};

impl Ofi {
    /// # Safety
    /// As for [`Transport::post_zero_copy`](crate::transport::Transport::post_zero_copy).
    pub(super) unsafe fn post_zero_copy_receive(&mut self, side: ZeroCopy) -> Option<u64> {
        let link = self.links.get(side.peer).filter(|link| !link.has_stopped_zero_copy)?;
        if link.is_greeted[Lane::Payloads as usize] {
            // SAFETY: as the caller promises.
            return unsafe { self.payloads.start(side, None) };
        } else if self.payloads.suits(side.buffer.len()) {
            // A peer that is asked for a lane connects its own too.
            self.want(side.peer, Lane::Payloads);
        }
        None
    }

    /// # Safety
    /// As for [`Transport::post_zero_copy`](crate::transport::Transport::post_zero_copy).
    pub(super) unsafe fn post_zero_copy_send(&mut self, side: ZeroCopy, tag: u64) -> Option<u64> {
        let peer = side.peer;
        let link = self.links.get(peer).filter(|_| self.tcp.is_present(peer))?;
        let to = link.address(Lane::Payloads).filter(|_| !link.has_stopped_zero_copy);
        // SAFETY: as the caller promises.
        let started = to.and_then(|to| unsafe { self.payloads.start(side, Some((tag, to))) });
        if started.is_none() {
            self.tcp.say(peer, Note::Refused { tag });
        }
        started
    }

    pub(super) fn hear_refusal(&mut self, peer: Rank, tag: u64) {
        let is_it =
            |it: &super::payloads::Transfer| (it.peer, it.tag) == (peer, tag) && it.is_incoming;
        self.payloads.tokens_where(is_it).into_iter().for_each(|it| self.take_back(it, false));
    }

    /// A transfer that is under way is given a moment to end by itself, which keeps the link whole.
    pub(super) fn take_back(&mut self, token: u64, is_under_way: bool) {
        let Some(transfer) = self.payloads.get_mut(token) else { return };
        let peer = transfer.peer;
        if transfer.is_incoming && !is_under_way {
            transfer.is_unstarted = true;
            self.payloads.take_back(&[token]);
        } else if !self.payloads.await_end(&[token]) {
            self.stop_zero_copy(peer);
        }
        self.count_ended_transfers();
    }

    /// Ends every transfer with `peer`, and has that do the same.
    #[cold]
    pub(super) fn stop_zero_copy(&mut self, peer: Rank) {
        let link = self.links.get_mut(peer).filter(|_| self.tcp.is_present(peer));
        if link.is_some_and(|link| !std::mem::replace(&mut link.has_stopped_zero_copy, true)) {
            self.tcp.say(peer, Note::StopZeroCopy);
        }
        self.payloads.take_back(&self.payloads.tokens_where(|transfer| transfer.peer == peer));
    }

    /// Queues the reports of the transfers that have ended, and acts on those that failed.
    pub(super) fn count_ended_transfers(&mut self) {
        while let Some((token, transfer)) = self.payloads.ended.pop() {
            self.deferred.zero_copy_ended(token, transfer.is_whole());
            match self.links.get_mut(transfer.peer).map(|link| &mut link.flushes) {
                Some(flushes) if transfer.is_whole() => {
                    let count = match transfer.is_incoming {
                        true => &mut flushes.payloads_received,
                        false => &mut flushes.payloads_sent,
                    };
                    *count = count.wrapping_add(1);
                }
                Some(_) if !transfer.is_unstarted => self.stop_zero_copy(transfer.peer),
                _ => {}
            }
        }
    }
}
