//! Finding a `shrink` that waits for itself, by way of other ranks' shrinks and collectives.
//!
//! A rank that is stalled in a `shrink`, and is missed somewhere else, sends a *probe* to the members
//! that it waits for. A stalled rank passes that on to those that it waits for in turn. If it comes home
//! about something that its origin has yet to begin, none of the waits on its way can end.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::engine::Engine;
use crate::engine::groups::epoch_of;
use crate::engine::schedule::WaitFor;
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
            self.pass_probe_on(time as u32 * size + self.rank.0, false);
        }
    }

    /// `from` waits for this rank in the call, or the `shrink`, that `probe` names.
    pub(super) fn on_probe(&mut self, from: Rank, probe: Notice, has_way_out: bool) {
        let Notice { context, call, word, .. } = probe;
        if !self.clock.is_long_idle() {
            return;
        }
        let is_within =
            self.has_run(context, call) || self.shrink_that_ends(context, call).is_some();
        let is_absent = !is_within && self.has_yet_to_begin(context, call);
        let first = self.recovery.shrinks.iter().position(|it| !it.has_decided());
        // A collective is given up if a loss explains why this rank has skipped it.
        let skipping = first.filter(|_| is_absent && context.is_collective());
        let loss =
            skipping.and_then(|nth| self.loss_behind_shrink_of(&self.recovery.shrinks[nth].group));
        if word % self.protocol.size() != self.rank.0 {
            if is_within || is_absent {
                self.pass_probe_on(word, has_way_out || loss.is_some());
            }
        } else if is_absent && self.recovery.probes.contains(&(word, false)) {
            if let Some(loss) = loss {
                self.revoke_known(context.plain(), loss, Reach::Group);
            } else if let Some(nth) = first.filter(|_| !context.is_collective() && !has_way_out) {
                self.refuse_shrink(nth, from);
            }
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

    fn pass_probe_on(&mut self, word: u32, has_way_out: bool) {
        if !self.recovery.probes.insert((word, has_way_out)) {
            return;
        }
        let mut waits = self.waits_of_runs();
        for shrink in &self.recovery.shrinks {
            let (context, call) = (shrink.group.context(), shrink.epoch);
            waits.extend(shrink.awaited().map(|peer| WaitFor {
                peer,
                context,
                call,
                is_blocking: true,
            }));
        }
        for WaitFor { peer, context, call, is_blocking } in waits {
            // The program may have stopped waiting for a call that it has only started.
            let subject = Subject::Probe { has_way_out: has_way_out || !is_blocking };
            self.protocol.send_notice(peer, Notice { context, call, word, subject });
        }
    }

    fn refuse_shrink(&mut self, nth: usize, waiter: Rank) {
        let shrink = self.recovery.shrinks.remove(nth);
        let text = format!(
            "rank {waiter} waits for this rank in the shrink of another group: shrink groups in one \
             order, or shrink a group that they all came from"
        );
        self.end_shrink(shrink, Err(Error::invalid(text)));
        self.protocol.wake_recovery();
    }
}
