//! The progress engine: the protocol joined to the transports, and driven by whoever polls.
//!
//! An [`Engine`] posts, polls and collects, and never waits. Front ends reach it through a
//! [`Handle`], which takes the lock if threads share the engine, waits, and runs callbacks.

mod backoff;
mod bell;
mod blocking;
mod callbacks;
mod clock;
mod close;
mod descriptor;
mod give_up;
mod groups;
mod handle;
mod hooks;
mod inspect;
mod poll;
pub(crate) mod recovery;
pub(crate) mod schedule;
mod shared;
pub(crate) mod startup;
#[cfg(not(test))]
mod system;
mod tasks;
mod threads;
mod wait;
mod wakers;

use std::sync::Arc;

pub(crate) use groups::epoch_of;
pub(crate) use handle::Handle;
pub(crate) use hooks::Hooks;
pub(crate) use shared::{Shared, Signals};
pub(crate) use system::now;
pub(crate) use tasks::{Pacing, Turn};
pub(crate) use wait::Wait;
pub(crate) use wakers::Owner;

use crate::bootstrap::Bootstrap;
use crate::buffer::Region;
use crate::group::{Address, Selector};
use crate::protocol::Protocol;
pub(crate) use crate::protocol::{Completion, Held, Listener, Mode, OpId, Orphaned, Target};
#[cfg(test)]
use crate::simulation::cluster::thread as system;
use crate::transport::{Block, Connections};
use crate::{Rank, Settings};

/// The longest payload whose send is inlined. It shares a cache line with its header.
const SHORTEST: usize = 32;

pub(crate) struct Engine {
    pub protocol: Protocol,
    pub wire: Connections,
    /// After the transports, which may use its memory until they are dropped.
    schedules: schedule::Schedules,
    groups: groups::Groups,
    recovery: recovery::Recovery,
    signals: Arc<Signals>,
    callbacks: callbacks::Callbacks,
    threads: threads::Threads,
    wakers: wakers::Wakers,
    tasks: tasks::Tasks,
    closing: Option<close::Closing>,
    clock: clock::Clock,
    competition: backoff::Competition,
    settings: Settings,
    pub rank: Rank,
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
        self.settled();
        if mode != Mode::Synchronous
            && let Some(id) = self.protocol.inject(&mut self.wire, &to, &payload, mode)
        {
            // Earlier sends that were in flight may have left, and their dropped buffers can be freed.
            if !self.wire.is_local(to.to) {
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
        self.protocol.keep_with(id, Box::new(block));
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
        // A program that only sends still needs its credit back.
        if self.protocol.is_short_of_credit(to.to, payload.len()) {
            self.wire.poll_network_next();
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
    pub fn post_recv(&mut self, selector: &Selector<'_>, target: Target) -> OpId {
        let id = self.protocol.post(selector, target);
        if self.protocol.is_eventful(&selector.pattern) {
            self.protocol.seek(id, &selector.pattern);
            if self.protocol.has_output() {
                self.flush_after_match();
            }
        }
        id
    }

    /// A program that drains a flood finds every message queued, and so would never poll for the
    /// payloads that it makes room for.
    #[inline(never)]
    fn flush_after_match(&mut self) {
        if self.protocol.is_flooded() {
            self.poll();
        }
        self.flush();
    }

    /// As [`post_recv`](Self::post_recv), but writes nothing to the target before the next call.
    pub fn post_recv_deferred(&mut self, selector: &Selector<'_>, target: Target) -> OpId {
        let (id, is_deferred) = self.protocol.post_deferred(selector, target);
        if is_deferred {
            self.signals.unsettle();
        } else {
            self.flush();
        }
        id
    }

    /// Starts a persistent receive, whose messages come to the completion queue under `word`.
    pub fn subscribe(&mut self, selector: &Selector<'_>, target: Target, word: u64) -> OpId {
        let id = self.protocol.subscribe(selector, target, word);
        self.flush();
        id
    }

    /// Sends what the protocol has queued. Returns whether anything moved.
    #[inline(always)]
    pub fn flush(&mut self) -> bool {
        self.protocol.flush(&mut self.wire)
    }
}
