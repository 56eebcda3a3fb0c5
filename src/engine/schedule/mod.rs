//! Schedules: lists of sends, receives and reductions, of which `collective` makes one for each call.
//!
//! A blocking call advances its own. One that was only started is advanced by every poll that
//! finishes an operation that it waits for, and is itself an operation to whoever waits for it.

mod inquiry;
#[cfg(feature = "capi")]
mod named;
mod outside;
mod plans;
mod reducer;
mod run;
mod step;
mod tag;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use inquiry::{PATIENCE, WaitFor};
pub(crate) use outside::Outside;
pub(crate) use reducer::{Combine, Itemwise, Operands};
#[cfg(feature = "capi")]
pub(crate) use run::Message;
pub(crate) use run::{Face, Offers, Port, Run};
use slab::Slab;
pub(crate) use step::{OnLoss, Reduction, Schedule, Space, Span, Step, Transfer};
pub(crate) use tag::Fault;
#[cfg(test)]
pub(crate) use tag::OFFER;
pub(crate) use tag::{NUMBERS, meaning};

use super::{Completion, Engine, Handle, Listener, Mode, OpId, Target, Wait};
use crate::buffer::Region;
use crate::envelope::{Context, Pattern};
use crate::group::Address;
use crate::log::contain;
use crate::topology::NodeMap;
use crate::{Error, Group, Rank, Result, Status};

/// A run that keeps more memory than this is freed once a tick has passed without a collective,
/// and otherwise once in this many ticks, since the collectives that go on may all be short.
const KEPT_BYTES: usize = 64 << 10;
const KEPT_TICKS: u64 = 100;
/// The most runs that are kept for later calls.
const SPARES: usize = 16;
/// Up to this many times the eager limit, a rendezvous is a noticeable part of a message's time.
const EARLY_LIMITS: usize = 4;

#[derive(Default)]
pub(crate) struct Schedules {
    /// Those that are waiting. A run is absent while it takes steps.
    table: Slab<Entry>,
    /// Their keys, by context and call.
    keys: BTreeMap<(Context, u64), usize>,
    /// How many runs are taking steps. A step may poll, and so advance another.
    depth: usize,
    #[expect(clippy::vec_box, reason = "runs move in and out at every call")]
    spares: Vec<Box<Run>>,
    pub plans: plans::Plans,
    /// Whether a call has begun since the last tick.
    used: bool,
    pub nodes: NodeMap,
    faults: inquiry::Faults,
    /// How many runs have been told since the last tick that a peer has left them.
    answers: usize,
    #[cfg(feature = "capi")]
    pub named: named::NamedGroups,
}

struct Entry {
    run: Option<Box<Run>>,
    /// The operation that stands for it, or `OpId::NONE` if a blocking call advances it.
    id: OpId,
    /// For how many ticks it has waited.
    idle_ticks: u64,
    /// How many of those had passed when it last asked its peers.
    asked_at: u64,
}

impl Entry {
    fn put_back(&mut self, run: Box<Run>) {
        (self.run, self.idle_ticks, self.asked_at) = (Some(run), 0, 0);
    }
}

impl Schedules {
    pub(super) fn new(nodes: NodeMap) -> Self {
        Self { nodes, ..Self::default() }
    }

    /// A run for the next call. Its schedule is that of an earlier one, which may serve again.
    #[inline(always)]
    pub fn spare(&mut self) -> Box<Run> {
        self.used = true;
        self.spares.pop().unwrap_or_default()
    }

    /// Has every call write its schedule afresh.
    #[cfg(feature = "capi")]
    pub fn forget_plans(&mut self) {
        self.spares.iter_mut().for_each(|run| run.schedule.key = Schedule::NO_KEY);
        self.plans = Default::default();
    }

    #[inline(never)]
    fn park(&mut self, run: Box<Run>, id: OpId) -> usize {
        self.keys.insert((run.context, run.call), self.table.vacant_key());
        self.table.insert(Entry { run: Some(run), id, idle_ticks: 0, asked_at: 0 })
    }

    fn awaited_by(&self, key: usize) -> impl Iterator<Item = OpId> + Clone + use<> {
        self.table[key].run.as_ref().expect("only its caller advances it").awaited()
    }

    #[inline(always)]
    fn give_back(&mut self, run: Box<Run>) {
        if self.spares.len() < SPARES {
            self.spares.push(run);
        }
    }
}

impl Handle {
    /// Takes a blocking call's run to its end, from where [`Engine::drive`] has left it.
    #[inline(never)]
    pub fn finish_schedule(
        &mut self,
        key: usize,
        mut outside: Option<&mut Outside<'_>>,
    ) -> Result<()> {
        loop {
            let guard = Abandon { handle: self, key };
            let awaited = guard.handle.with(|engine| engine.schedules.awaited_by(key))?;
            let combine = |it: &mut &mut Outside<'_>| guard.handle.combine_outside(key, it);
            if !outside.as_mut().map_or(Ok(false), combine)? && awaited.clone().next().is_some() {
                guard.handle.wait_any(awaited, Wait::new("in a collective", None))?;
            }
            std::mem::forget(guard);
            if let Some(ended) = self.with(|engine| engine.drive_on(key))? {
                return ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }
    }
}

/// Ends a blocking call's run if its wait fails, or a callback panics.
struct Abandon<'a> {
    handle: &'a mut Handle,
    key: usize,
}

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        let _ = self.handle.with(|engine| engine.abandon_schedule(self.key));
    }
}

impl Engine {
    #[inline]
    pub fn schedules(&mut self) -> &mut Schedules {
        &mut self.schedules
    }

    /// Leaves `run` to the polls, and returns the operation that finishes with it.
    pub fn start_schedule(&mut self, run: Box<Run>, group: &Group) -> OpId {
        let id = self.protocol.start_compound(group);
        let key = self.schedules.park(run, id);
        self.resume(key);
        id
    }

    /// Advances a blocking call's run. Unless that simply succeeds, gives the key under which it waits.
    #[inline(always)]
    pub fn drive(&mut self, mut run: Box<Run>) -> Option<usize> {
        if self.take_steps::<true>(&mut run) && run.fault().is_none() {
            run.release();
            self.schedules.give_back(run);
            return None;
        }
        Some(self.schedules.park(run, OpId::NONE))
    }

    /// Gives the outcome of a blocking call's run, if it can now end.
    fn drive_on(&mut self, key: usize) -> Option<std::thread::Result<Result<()>>> {
        let mut run = self.schedules.table[key].run.take().expect("only its caller advances it");
        if self.take_steps::<true>(&mut run) {
            self.schedules.table.remove(key);
            return Some(self.end_run(run));
        }
        self.schedules.table[key].put_back(run);
        None
    }

    #[inline(always)]
    fn take_steps<const BLOCKING: bool>(&mut self, run: &mut Run) -> bool {
        if self.recovery.is_active && self.halt_if_interrupted(run) {
            return true;
        }
        self.schedules.depth += 1;
        let has_ended = run.advance(&mut Driver::<BLOCKING>(self));
        self.schedules.depth -= 1;
        // A revocation that has come meanwhile has not found the run in the table.
        has_ended || self.recovery.is_active && self.halt_if_interrupted(run)
    }

    /// Returns whether the run is halted.
    #[cold]
    fn halt_if_interrupted(&mut self, run: &mut Run) -> bool {
        if run.is_new() {
            self.revoke_if_shrinking(run.context);
        }
        if let Some(cause) = self.why_revoked(run.context).filter(|_| !run.is_halted) {
            run.messages().for_each(|(_, peer)| self.tell_of_revocations(run.context, peer));
            run.take_operations().into_iter().for_each(|id| self.withdraw(id));
            run.halt(self.error_for(cause));
            self.flush();
        }
        run.is_halted
    }

    /// Each then ends as soon as its caller or a poll advances it, which the withdrawals bring about.
    pub(super) fn halt_revoked_schedules(&mut self) {
        let keys = self.schedules.keys.iter().filter(|(it, _)| self.why_revoked(it.0).is_some());
        for key in keys.map(|(_, &key)| key).collect::<Vec<_>>() {
            if let Some(mut run) = self.schedules.table[key].run.take() {
                self.halt_if_interrupted(&mut run);
                self.schedules.table[key].put_back(run);
            }
        }
    }

    /// Whether a collective is still taking steps in a context that is `chosen`.
    pub(super) fn has_schedules_in(&self, chosen: impl Fn(Context) -> bool) -> bool {
        let is_halted =
            |key: usize| self.schedules.table[key].run.as_ref().is_some_and(|it| it.is_halted);
        self.schedules.keys.iter().any(|(it, &key)| chosen(it.0) && !is_halted(key))
    }

    /// The error for a fault. For a departure that this rank has seen, that says how it showed.
    pub(super) fn error_for(&mut self, fault: Fault) -> Error {
        let seen = fault.lost().and_then(|rank| self.protocol.departure_of(rank));
        let seen = seen.filter(|error| Fault::of(error) == fault).cloned();
        seen.unwrap_or_else(|| fault.error(|rank| self.host(rank)))
    }

    fn end_run(&mut self, mut run: Box<Run>) -> std::thread::Result<Result<()>> {
        self.schedules.keys.remove(&(run.context, run.call));
        if let Some(fault) = run.fault() {
            self.note_fault(run.context, run.call, fault);
        }
        if self.recovery.is_active {
            self.protocol.wake_recovery();
        }
        let outcome = run.end();
        self.schedules.give_back(run);
        outcome
    }

    /// Whether a run may be resumed now, and whether a question about one could be answered.
    pub(super) fn may_resume_and_answer(&self) -> [bool; 2] {
        [self.schedules.depth <= 1, self.schedules.depth == 0]
    }

    /// Advances a started schedule. It does no harm if `key` is stale.
    pub(super) fn resume(&mut self, key: usize) {
        let entry = self.schedules.table.get_mut(key).filter(|entry| entry.id != OpId::NONE);
        let Some(mut run) = entry.and_then(|entry| entry.run.take()) else { return };
        if self.take_steps::<false>(&mut run) {
            let id = self.schedules.table.remove(key).id;
            let panicked = |payload| {
                contain(|| drop(payload));
                Err(run::panicked())
            };
            return match self.end_run(run).unwrap_or_else(panicked) {
                Ok(()) => self.protocol.finish(id),
                Err(error) => self.protocol.fail(id, error),
            };
        }
        run.awaited().for_each(|id| self.protocol.listen(id, Listener::Schedule(key)));
        self.schedules.table[key].put_back(run);
    }

    /// Ends the started collectives whose operations are `chosen`.
    pub(super) fn abandon_schedules(&mut self, chosen: impl Fn(OpId) -> bool) {
        self.abandon_shrinks(&chosen);
        let all = self.schedules.table.iter();
        let chosen = all.filter(|(_, entry)| entry.id != OpId::NONE && chosen(entry.id));
        for key in chosen.map(|(key, _)| key).collect::<Vec<_>>() {
            self.abandon_schedule(key);
        }
    }

    /// Has a wait for a started schedule count as a wait for its messages.
    pub(super) fn watch_awaited_schedules(&mut self) {
        for (_, Entry { run, id, .. }) in &self.schedules.table {
            if let Some(run) = run.as_ref().filter(|_| self.protocol.is_awaited(*id)) {
                run.awaited().for_each(|id| _ = self.protocol.watch(id));
            }
        }
    }

    /// The members that wait for this rank find out by asking.
    fn abandon_schedule(&mut self, key: usize) {
        let Entry { run, id, .. } = self.schedules.table.remove(key);
        let mut run = run.expect("no step abandons a schedule");
        run.take_operations().into_iter().for_each(|id| self.withdraw(id));
        self.flush();
        run.fail(Error::Withdrawn { rank: self.rank });
        let outcome = self.end_run(run);
        contain(|| drop(outcome));
        if id != OpId::NONE {
            self.protocol.fail(id, Error::Cancelled);
        }
    }

    pub(super) fn tick_schedules(&mut self) {
        if !std::mem::take(&mut self.schedules.used) || self.clock.ticks.is_multiple_of(KEPT_TICKS)
        {
            self.schedules.spares.retain(|run| run.footprint() <= KEPT_BYTES);
            self.schedules.plans = Default::default();
        }
        self.inquire();
    }
}

/// The engine, as a run sees it. Only a `BLOCKING` call may spin.
struct Driver<'a, const BLOCKING: bool>(&'a mut Engine);

impl<const BLOCKING: bool> Driver<'_, BLOCKING> {
    #[inline(always)]
    fn post(&mut self, from: Pattern, target: Target) -> OpId {
        let id = self.0.post_recv(&from.into(), target);
        self.0.protocol.watch(id);
        id
    }
}

impl<const BLOCKING: bool> Port for Driver<'_, BLOCKING> {
    #[inline(always)]
    fn send(&mut self, to: &Address, payload: &Region, mode: Mode) -> OpId {
        self.0.post_send(to, payload, mode)
    }

    #[inline(always)]
    fn recv(&mut self, from: Pattern, buffer: &Region, is_last: bool) -> Result<Status, OpId> {
        if BLOCKING && is_last {
            return self.0.recv(&from.into(), buffer);
        }
        let target = Target::buffer(*buffer);
        // Arguments that pass through memory would wait for the stores of the round's sends, which
        // a started call is meant to leave behind.
        Err(if BLOCKING { self.recv_offer(from, target) } else { self.post(from, target) })
    }

    #[inline(never)]
    fn recv_offer(&mut self, from: Pattern, target: Target) -> OpId {
        self.post(from, target)
    }

    #[inline]
    fn take_success(&mut self, id: OpId) -> Option<Status> {
        if BLOCKING {
            self.0.watch_and_spin(id);
        }
        self.0.protocol.collect_plain(id)
    }

    fn collect(&mut self, id: OpId) -> Option<Completion> {
        self.0.protocol.collect(id, false)
    }

    fn withdraw_unmatched(&mut self, id: OpId) -> bool {
        if !self.0.protocol.is_matched(id) {
            self.0.withdraw(id);
            self.0.flush();
        }
        !self.0.protocol.exists(id)
    }

    /// Any thread may poll a shared engine, and a blocking call's operation need not be `Send`.
    #[inline(always)]
    fn may_reduce_in_ring(&self, peer: Rank) -> bool {
        self.0.wire.is_local(peer) && !(BLOCKING && self.0.threads.has_company())
    }

    #[inline(always)]
    fn gains_by_sending_early(&mut self, peer: Rank, len: usize, is_one_round: bool) -> bool {
        let limit = self.0.settings.eager_limit;
        // An announcement that would carry the whole payload only adds the receiver's answer.
        len >= limit
            && if self.0.wire.is_local(peer) {
                is_one_round
                    && len < limit.saturating_mul(EARLY_LIMITS)
                    && !self.0.competition.crowded
            } else {
                self.0.protocol.head_len(&mut self.0.wire, peer, len) == len
            }
    }

    fn revocation(&mut self, context: Context) -> Option<Error> {
        self.0.why_revoked(context).map(|cause| self.0.error_for(cause))
    }

    fn job_size(&self) -> u32 {
        self.0.protocol.size()
    }

    fn host(&mut self, peer: Rank) -> Arc<str> {
        self.0.host(peer)
    }
}
