//! The progress engine: the protocol joined to the transports, and driven by whoever polls.
//!
//! An [`Engine`] posts, polls and collects, and never waits. Front ends reach it through a
//! [`Handle`], which takes the lock if threads share the engine, waits, and runs callbacks.

mod backoff;
mod blocking;
mod callbacks;
mod clock;
mod close;
mod descriptor;
mod handle;
mod hooks;
mod inspect;
mod probe;
pub(crate) mod schedule;
pub(crate) mod startup;
mod system;
mod tasks;
mod threads;
mod wait;
mod waking;

use std::sync::Arc;

pub(crate) use handle::Handle;
pub(crate) use hooks::Hooks;
pub(crate) use tasks::{Attempt, Pacing, Tasks, Turn};
pub(crate) use threads::Signals;
pub(crate) use wait::Wait;
pub(crate) use waking::{Hub, NoDriver};

use crate::bootstrap::Bootstrap;
use crate::buffer::Region;
use crate::envelope::Pattern;
use crate::group::{Address, Selector};
pub(crate) use crate::protocol::{Completion, Held, Landing, Listener, Mode, OpId};
use crate::protocol::{InlineReceive, Protocol};
use crate::transport::loans::Pin;
use crate::transport::{Block, Connections, Transport};
use crate::{Rank, Result, Settings, Status};

/// The longest payload whose send is inlined. It shares a cache line with its header.
const SHORTEST: usize = 32;
/// The most polls between two looks at a precise clock, while a wait spins.
const SPINS: u32 = 256;

pub(crate) struct Engine {
    protocol: Protocol,
    wire: Connections,
    /// After the transports, which may use its memory until they are dropped.
    schedules: schedule::Schedules,
    signals: Arc<Signals>,
    callbacks: callbacks::Callbacks,
    threads: threads::Threads,
    clock: clock::Clock,
    competition: backoff::Competition,
    settings: Settings,
    rank: Rank,
    /// The latest send that was not complete when it had been posted.
    last_send: OpId,
    contexts_founded: u64,
    /// Held until close, unless the fabric has it.
    _bootstrap: Option<Box<dyn Bootstrap>>,
}

impl Engine {
    /// Posts a send. Returns `OpId::NONE` if it is complete already.
    #[inline(always)]
    pub fn post_send(&mut self, to: &Address, payload: &Region, mode: Mode) -> OpId {
        // Only for the shortest messages is the code worth its size at every call.
        if payload.len() <= SHORTEST && mode != Mode::Synchronous && self.inject(to, payload) {
            return OpId::NONE;
        }
        self.post_any_send(*to, *payload, mode)
    }

    #[inline(never)]
    fn post_any_send(&mut self, to: Address, payload: Region, mode: Mode) -> OpId {
        if mode != Mode::Synchronous
            && let Some(id) = self.protocol.inject(&mut self.wire, &to, &payload, mode)
        {
            // Earlier sends that were in flight may have left, and their dropped buffers can be freed.
            if !self.wire.is_local(to.to) {
                self.adopt_orphans();
                self.flush();
            }
            return id;
        }
        self.start_send(to, payload, mode, None)
    }

    /// The first step of every send: completes a short one within the node, or else does nothing.
    #[inline(always)]
    pub fn inject(&mut self, to: &Address, payload: &Region) -> bool {
        self.protocol.inject_local(&mut self.wire, to, payload)
    }

    /// As [`post_send`](Self::post_send), for a block that the operation keeps or hands over.
    fn post_loan(&mut self, to: &Address, block: Block) -> OpId {
        // SAFETY: the block's bytes do not move with it, and it lasts as long as the operation.
        let payload = &unsafe { Region::of(block.bytes()) };
        if self.wire.pools().is_own(&block) {
            return self.start_send(*to, *payload, Mode::Buffered, Some(block));
        }
        let id = self.post_send(to, payload, Mode::Buffered);
        self.keep_with(id, Box::new(block));
        id
    }

    #[inline(never)]
    fn start_send(
        &mut self,
        to: Address,
        payload: Region,
        mode: Mode,
        loan: Option<Block>,
    ) -> OpId {
        // A program that only sends still needs its credit back, and its dropped buffers freed.
        if self.signals.has_orphans() || self.protocol.is_short_of_credit(to.to, payload.len()) {
            self.wire.hurry();
            self.poll();
        }
        let id = self.protocol.start_send(&mut self.wire, &to, &payload, mode, loan);
        self.flush();
        // The long send before this may have its CTS by now, and can move while the program works.
        if payload.len() > self.settings.eager_limit
            && !self.protocol.is_finished(std::mem::replace(&mut self.last_send, id))
        {
            self.poll();
        }
        id
    }

    /// Posts a receive, a probe or a claim.
    #[inline(always)]
    pub fn post_recv(&mut self, selector: &Selector<'_>, landing: Landing) -> OpId {
        let id = self.protocol.post_recv(selector, landing);
        self.flush();
        id
    }

    /// Receives into `buffer` if the message comes within a moment, and otherwise gives the
    /// receive's operation.
    #[inline(never)]
    fn recv(&mut self, selector: &Selector<'_>, buffer: &Region) -> Result<Status, OpId> {
        let peer = self.ring_for(selector.pattern.source);
        if self.has_callbacks_due() {
            return self.post_and_spin(selector, buffer);
        } else if self.protocol.has_answer_for(selector) {
            let status = self.take_unexpected(selector, buffer);
            return status.map_or_else(|| self.post_and_spin(selector, buffer), Ok);
        } else if self.clock.count_poll() && !self.may_put_off_slow_work() {
            return self.post_and_spin(selector, buffer);
        }
        let mut polls = SPINS;
        while polls > 0 {
            let mut receive = InlineReceive::new(&mut self.protocol, selector, buffer);
            if self.wire.poll_peer(peer, &mut receive) {
                let outcome = receive.outcome();
                self.flush();
                match outcome {
                    Ok(status) => return Ok(status),
                    Err(OpId::NONE) => break,
                    Err(id) => return self.spin_on(id).ok_or(id),
                }
            }
            polls = if self.may_stay_on(peer) { polls - 1 } else { 0 };
        }
        self.post_and_spin(selector, buffer)
    }

    /// Whether a call may go on polling `peer`'s ring alone. Work elsewhere needs the call posted.
    #[inline(always)]
    fn may_stay_on(&mut self, peer: Rank) -> bool {
        !self.is_interrupted() && (self.is_idle() || self.wire.has_input(peer))
    }

    #[inline(always)]
    fn take_unexpected(&mut self, selector: &Selector<'_>, buffer: &Region) -> Option<Status> {
        self.protocol.take_unexpected(selector, buffer).inspect(|_| _ = self.flush())
    }

    #[inline(never)]
    fn post_and_spin(&mut self, selector: &Selector<'_>, buffer: &Region) -> Result<Status, OpId> {
        let id = self.post_recv(selector, Landing::buffer(*buffer));
        self.spin_on(id).ok_or(id)
    }

    /// Starts a persistent receive, whose messages come to the completion queue under `word`.
    pub fn subscribe(&mut self, selector: &Selector<'_>, landing: Landing, word: u64) -> OpId {
        let id = self.protocol.subscribe(selector, landing, word);
        self.flush();
        id
    }

    /// Whether a poll is known to have nothing to do.
    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        !self.signals.has_orphans() && !self.protocol.has_output() && self.wire.is_idle()
    }

    /// One bounded round of work on every transport. Returns whether anything moved.
    #[inline(never)]
    fn poll(&mut self) -> bool {
        self.adopt_orphans();
        self.wire.poll(&mut self.protocol) | self.flush_and_advance()
    }

    #[inline(always)]
    fn flush(&mut self) -> bool {
        self.protocol.flush(&mut self.wire)
    }

    /// As [`poll`](Self::poll), for a caller that may have been away for any length of time.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let moved = !self.is_idle() && self.poll();
        self.count_progress(moved)
    }

    /// Polls up to `polls` times, until something that a caller waits for has finished. It tries
    /// `peer`'s ring first, and goes no further if that is enough. Returns whether anything moved.
    #[inline(never)]
    fn spin(&mut self, peer: Option<Rank>, mut polls: u32) -> bool {
        let peer = self.ring_for(peer);
        let (served, mut moved) = (self.protocol.served(), false);
        loop {
            if self.clock.count_poll() {
                moved |= self.look_at_clock() | self.poll();
            } else if self.wire.poll_peer(peer, &mut self.protocol) {
                moved = true;
            }
            if self.protocol.served() != served {
                return self.flush_and_advance() | moved;
            }
            moved |= !self.is_idle() && self.poll();
            polls -= 1;
            if polls == 0
                || self.is_interrupted()
                || self.has_callbacks_due()
                || self.protocol.served() != served
            {
                return moved;
            }
        }
    }

    /// The rank whose ring a wait for `peer` looks at first. It may have none.
    ///
    /// Every call that reads one ring starts here, so that no dropped receive takes a frame from it.
    #[inline(always)]
    fn ring_for(&mut self, peer: Option<Rank>) -> Rank {
        self.adopt_orphans();
        peer.unwrap_or_else(|| self.wire.likely_sender())
    }

    /// Whether something else needs this CPU or the lock, so that a wait should not spin.
    #[inline(always)]
    fn is_interrupted(&self) -> bool {
        self.competition.contended || self.signals.is_lock_wanted()
    }

    /// Spins for a moment, and collects `id` if that has led to its plain success.
    #[inline(never)]
    fn spin_on(&mut self, id: OpId) -> Option<Status> {
        self.watch_and_spin(id);
        if self.has_callbacks_due() { None } else { self.protocol.collect_plain(id) }
    }

    /// Spins for a moment, unless `id` has something to report.
    #[inline(always)]
    fn watch_and_spin(&mut self, id: OpId) {
        if let Some(peer) = self.protocol.watch_peer(id) {
            self.spin(peer, SPINS);
        }
    }

    /// The outcome of `id`, or else a failure that it has to report and outlives.
    pub fn take_news(&mut self, id: OpId) -> Option<Completion> {
        self.protocol.take_news(id, false)
    }

    /// Has the completion queue report on `id` under `word`.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn report(&mut self, id: OpId, word: u64) {
        self.protocol.listen(id, Listener::Queue, word);
    }

    /// An operation for a send that needed none, so that it can be reported.
    pub fn finished_send(&mut self, to: &Address, payload: &Region) -> OpId {
        self.protocol.finished_send(to, payload)
    }

    /// Collects `id` if it has succeeded, and has nothing to give but its status.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn collect_plain(&mut self, id: OpId) -> Option<Status> {
        self.protocol.collect_plain(id)
    }

    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn has_completions(&self) -> bool {
        self.protocol.has_completions()
    }

    /// The word and the status of the next completion, if that is a plain success.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub fn next_plain_completion(&mut self) -> Option<(u64, Status)> {
        self.protocol.next_plain_completion()
    }

    #[inline]
    pub fn next_completion(&mut self, hooks: Option<&dyn Hooks>) -> Option<Completion> {
        let ends = |word, rank| hooks.is_some_and(|hooks| hooks.ends(word, rank));
        let completion = self.protocol.next_completion(ends);
        self.flush();
        completion
    }

    /// Keeps `memory` for as long as `id` exists.
    pub fn keep_with(&mut self, id: OpId, memory: Box<dyn Send>) {
        if self.exists(id) {
            self.protocol.keep_with(id, memory);
        }
    }

    /// Whether `id` has yet to be collected.
    #[inline]
    pub fn exists(&self, id: OpId) -> bool {
        self.protocol.exists(id)
    }

    pub fn cancel(&mut self, id: OpId) -> bool {
        self.protocol.cancel(id)
    }

    /// Ends a receive so that it takes no message, even one that it has matched, if that is possible.
    pub fn put_back(&mut self, id: OpId) -> bool {
        let is_back = self.protocol.put_back(id);
        self.flush();
        is_back
    }

    pub fn cancel_receives(&mut self, pattern: &Pattern) -> usize {
        self.adopt_orphans();
        self.protocol.cancel_receives(pattern)
    }

    /// Finishes operations now and forgets them, so that their buffers are free. With
    /// `spare_matched`, those that will finish anyway go on. A schedule is never one of those.
    #[cold]
    pub fn abandon(&mut self, ids: &[OpId], spare_matched: bool) {
        for id in self.abandon_schedules(|id| ids.contains(&id)) {
            let _ = self.protocol.collect(id);
        }
        self.withdraw_all(ids, spare_matched);
    }

    fn withdraw_all(&mut self, ids: &[OpId], spare_matched: bool) {
        // There is no flush between them, which could start a send that is about to be withdrawn.
        for &id in ids {
            if self.exists(id) && !(spare_matched && self.protocol.is_matched(id)) {
                self.protocol.withdraw(&mut self.wire, id);
                let _ = self.protocol.collect(id);
            }
        }
        self.flush();
    }

    /// A block of `len` bytes from this rank's loan pool, if there is room now.
    #[inline]
    pub fn lend(&mut self, len: usize) -> Result<Option<Block>> {
        self.wire.pools().lend(len)
    }

    /// `None` if `block` is from another pool, or has a pin already.
    pub fn pin(&mut self, block: &Block) -> Option<Pin> {
        self.wire.pools().pin(block)
    }

    /// Whether a wait for `id` would return at once. If not, `waker` is woken when it would.
    pub fn watch_with(&mut self, id: OpId, waker: &std::task::Waker) -> bool {
        self.protocol.wake_on(id, waker);
        self.protocol.watch(id)
    }

    #[inline(always)]
    fn adopt_orphans(&mut self) {
        if self.signals.has_orphans() {
            self.detach_orphans();
        }
    }

    #[cold]
    fn detach_orphans(&mut self) {
        self.signals.take_orphans(|id, buffer| self.protocol.detach(id, buffer));
    }
}
