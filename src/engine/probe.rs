//! Looking for a message without posting anything, which is all that most probes need.

use super::{Engine, Held};
use crate::group::Selector;
use crate::transport::Transport;
use crate::{Rank, Status};

/// The most unwanted messages that one probe which does not wait goes past.
const PROBE_DEPTH: usize = 64;

impl Engine {
    /// Kept out of line, because a probe is not worth a copy of its code.
    #[inline(never)]
    fn poll_peer(&mut self, peer: Rank) -> bool {
        self.wire.poll_peer(peer, &mut self.protocol)
    }

    /// Answers a probe or a `claim` with no operation, if the message comes within `polls` polls.
    #[inline(always)]
    pub(super) fn probe(
        &mut self,
        selector: &Selector<'_>,
        claim: bool,
        polls: u32,
    ) -> Option<(Held, Status)> {
        let peer = self.ring_for(selector.pattern.source);
        for _ in 0..polls {
            if self.protocol.has_answer_for(selector) || self.has_callbacks_due() {
                break;
            }
            self.protocol.want_one_message();
            if self.poll_peer(peer) {
                self.flush();
            } else if !self.may_stay_on(peer) {
                break;
            }
        }
        // A program may do nothing but probe for one message that is here, again and again.
        if self.clock.count_poll() {
            self.look_at_clock();
        }
        if self.has_callbacks_due() {
            None
        } else {
            self.protocol.probe_unexpected(selector, claim)
        }
    }

    /// Polls until a probe would have an answer at once, or nothing moves. Returns whether it would.
    pub(super) fn look_for(&mut self, selector: &Selector<'_>) -> bool {
        self.clock.note_probe(selector.pattern.source);
        for _ in 0..PROBE_DEPTH {
            if self.protocol.has_answer_for(selector) {
                return true;
            }
            self.protocol.want_one_message();
            if !self.progress() {
                return false;
            }
        }
        self.protocol.has_answer_for(selector)
    }

    /// Looks for a message up to `looks` times, and receives it if all of it is here and fits.
    #[cfg(feature = "capi")]
    pub fn try_recv(
        &mut self,
        selector: &Selector<'_>,
        buffer: crate::buffer::Region,
        looks: u32,
    ) -> Option<Status> {
        (0..looks).find(|_| self.look_for(selector))?;
        self.take_unexpected(selector, &buffer)
    }
}
