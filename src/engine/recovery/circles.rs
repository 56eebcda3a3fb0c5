//! Finding a `shrink` that waits for itself, by way of other ranks' shrinks and collectives.
//!
//! A rank that is stalled in a `shrink`, and is missed somewhere else, sends a *probe* to the members
//! that it waits for. A stalled rank passes that on to those that it waits for in turn. If it comes home
//! about something that its origin has yet to begin, none of the waits on its way can end.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::engine::Engine;
use crate::engine::groups::epoch_of;
use crate::envelope::Context;
use crate::protocol::{Notice, Reach, Subject};
use crate::{Error, Rank};

impl Engine {
    /// For a rank that a peer has missed in a call or a `shrink`.
    pub(in crate::engine) fn look_for_circle(&mut self) {
        if self.clock.is_long_idle() && self.recovery.shrinks.iter().any(|it| !it.has_decided()) {
            // A probe is named after its origin and the time, since an earlier one may have met no circle yet.
            let size = self.protocol.size();
            let time = self.clock.ticks % u64::from(u32::MAX / size);
            self.pass_probe_on(time as u32 * size + self.rank.0);
        }
    }

    /// `from` waits for this rank in the call, or the `shrink`, that `probe` names.
    pub(super) fn on_probe(&mut self, from: Rank, probe: Notice) {
        let Notice { context, call, word, .. } = probe;
        if !self.clock.is_long_idle() {
            return;
        }
        let is_within =
            self.has_run(context, call) || self.shrink_that_ends(context, call).is_some();
        let is_absent = !is_within && self.has_yet_to_begin(context, call);
        if word % self.protocol.size() != self.rank.0 {
            if is_within || is_absent {
                self.pass_probe_on(word);
            }
        } else if is_absent && self.recovery.probes.contains(&word) {
            self.break_circle(from, context);
        }
    }

    /// `call` is the number of a collective, or else the epoch that a `shrink` ends.
    fn has_yet_to_begin(&self, context: Context, call: u64) -> bool {
        let group = context.plain();
        let is_next = self.groups.get(group).is_none_or(|known| match known.group.upgrade() {
            Some(it) if context.is_collective() => {
                known.epoch == epoch_of(call) && it.calls().load(Relaxed) <= call
            }
            _ => known.epoch == call,
        });
        // In the family of a `shrink`, the questions bring about a revocation.
        is_next
            && !(self.groups.is_dropped(group) || self.groups.has_left(group))
            && self.shrink_over(group).is_none()
            && self.recovery.revocations.inherited_by(group).is_none()
    }

    fn pass_probe_on(&mut self, word: u32) {
        if !self.recovery.probes.insert(word) {
            return;
        }
        let mut waits = self.peers_awaited_by_runs();
        for shrink in &self.recovery.shrinks {
            waits.extend(shrink.awaited().map(|peer| (peer, shrink.group.context(), shrink.epoch)));
        }
        for (peer, context, call) in waits {
            self.protocol
                .send_notice(peer, Notice { context, call, word, subject: Subject::Probe });
        }
    }

    /// A collective is given up if a loss explains why this rank has skipped it.
    fn break_circle(&mut self, from: Rank, context: Context) {
        let Some(nth) = self.recovery.shrinks.iter().position(|it| !it.has_decided()) else {
            return;
        };
        if !context.is_collective() {
            let shrink = self.recovery.shrinks.remove(nth);
            let text = format!(
                "rank {from} waits for this rank in the shrink of another group: shrink groups in one \
                 order, or shrink a group that they all came from"
            );
            self.end_shrink(shrink, Err(Error::invalid(text)));
            self.protocol.wake_recovery();
        } else if let Some(loss) = self.loss_in(&self.recovery.shrinks[nth].group) {
            self.revoke_known(context.plain(), loss, Reach::Group);
        }
    }
}
