//! The progress engine: the protocol joined to the transports, and driven by whoever polls.
#![forbid(unsafe_code)]

mod backoff;
mod callbacks;
mod close;
mod express;
pub(crate) mod startup;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

pub(crate) use backoff::{Backoff, Competition, Pause};
pub(crate) use callbacks::{Callbacks, Handler, Orphans, Work};

use crate::bootstrap::Bootstrap;
use crate::buffer::Region;
use crate::envelope::Context;
use crate::protocol::{Held, Label, Mode, OpId, Protocol, Selector, Snapshot, Target};
use crate::transport::{Awaited, Connections, Transport};
use crate::{Error, Rank, Result, Settings};

/// How often slow things are looked after, and so the longest nap.
pub(crate) const TICK: Duration = Duration::from_millis(100);
const POLLS_PER_CLOCK: u32 = 64;

pub(crate) struct Engine {
    pub protocol: Protocol,
    pub wire: Connections,
    pub callbacks: Callbacks,
    pub orphans: Arc<Orphans>,
    pub settings: Settings,
    pub rank: Rank,
    pub size: u32,
    /// The ranks that share this one's segment.
    pub node: Vec<Rank>,
    pub competition: Competition,
    /// Peers that no operation names, but that the program has asked about since the last tick.
    pub asked_about: Awaited,
    polls: u32,
    express_left: u32,
    coarse_time: Timespec,
    next_tick: Instant,
    last_long_send: OpId,
    contexts_founded: u64,
    closed: bool,
    /// Held until close, unless the fabric has it.
    _bootstrap: Option<Box<dyn Bootstrap>>,
}

impl Engine {
    /// One bounded round of work on every transport. Returns whether anything moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.adopt_orphans();
        let moved = self.wire.poll(&mut self.protocol) | self.protocol.flush(&mut self.wire);
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_CLOCK) { self.watch_clock() | moved } else { moved }
    }

    /// As [`poll`](Self::poll), for a caller that may have been away for any length of time.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.watch_clock() | self.poll()
    }

    /// Ticks if it is time to. The coarse clock costs a few nanoseconds, and no system call.
    #[inline]
    pub fn watch_clock(&mut self) -> bool {
        let coarse_time = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.coarse_time, coarse_time) != coarse_time && self.tick_if_due()
    }

    #[cold]
    fn tick_if_due(&mut self) -> bool {
        self.wire.hurry();
        let now = Instant::now();
        // A nap lasts a whole tick, and the next must be due when it ends.
        if now + TICK / 10 < self.next_tick {
            return false;
        }
        self.next_tick = now + TICK;
        let mut awaited = Awaited::default();
        if self.wire.fabric.is_some() {
            awaited = self.protocol.awaited();
            awaited.anyone |= std::mem::take(&mut self.asked_about.anyone);
            awaited.ranks.append(&mut self.asked_about.ranks);
            awaited.ranks.sort_unstable();
            awaited.ranks.dedup();
        }
        self.adopt_orphans();
        let before = self.protocol.epoch();
        self.wire.tick(now, &awaited, &mut self.protocol);
        self.protocol.trim();
        self.flush() | (self.protocol.epoch() != before)
    }

    /// Has the fabric watch `source` for a while, as it would for a pending receive.
    pub fn ask_about(&mut self, source: Option<Rank>) {
        match source {
            _ if self.wire.fabric.is_none() => {}
            None => self.asked_about.anyone = true,
            Some(rank) if rank == self.rank || self.asked_about.ranks.contains(&rank) => {}
            Some(rank) => self.asked_about.ranks.push(rank),
        }
    }

    #[inline]
    pub fn flush(&mut self) -> bool {
        self.protocol.flush(&mut self.wire)
    }

    /// Starts a send to a rank that exists. `shown` is the sender in its status.
    pub fn send(
        &mut self,
        (to, shown): (Rank, Rank),
        label: Label,
        mode: Mode,
        payload: (Region, Held),
    ) -> OpId {
        self.adopt_orphans();
        if self.protocol.is_short_of_credit(to, label.len) {
            self.wire.hurry();
            self.poll();
        }
        let id = self.protocol.send(&mut self.wire, (to, shown), label, mode, payload);
        self.flush();
        // The long send before this may have been pulled by now, and can move while the program works.
        if label.len > self.settings.eager_limit
            && !self.protocol.is_finished(std::mem::replace(&mut self.last_long_send, id))
        {
            self.poll();
        }
        id
    }

    #[inline(always)]
    pub fn receive(&mut self, selector: &Selector<'_>, buffer: Region, target: Target) -> OpId {
        let id = self.protocol.receive(selector, buffer, target);
        self.flush();
        id
    }

    /// Starts a persistent receive.
    pub fn subscribe(
        &mut self,
        selector: &Selector<'_>,
        items: Region,
        target: Target,
        handler: Handler,
    ) -> OpId {
        let id = self.receive(selector, items, target);
        self.callbacks.subscribe(id, handler, &mut self.protocol);
        id
    }

    /// Finishes `id` now and forgets it, so that its buffer is free.
    pub fn abandon(&mut self, id: OpId) {
        self.protocol.withdraw(&mut self.wire, id);
        self.protocol.collect(id);
        self.flush();
    }

    /// A context that no rank has made or will make.
    pub fn found_context(&mut self) -> Result<Context> {
        self.contexts_founded += 1;
        Context::founded(self.rank, self.contexts_founded)
            .ok_or_else(|| Error::system("this rank has made all the groups that it can"))
    }

    pub fn snapshot(&self) -> Snapshot {
        self.protocol.snapshot(|rank| (rank != self.rank).then(|| self.wire.route(rank)))
    }

    /// Says on stderr, in one write, what a wait that has stalled is waiting for.
    pub fn report_stall(&self, what: &str) {
        let (rank, after) = (self.rank, self.settings.stall_report);
        let snapshot = self.snapshot();
        print(&format!(
            "nearwire: rank {rank} has waited {after:?} {what} with no progress\n{snapshot}\n"
        ));
    }

    #[inline]
    pub fn adopt_orphans(&mut self) {
        if self.orphans.any() {
            self.callbacks.adopt(&self.orphans, &mut self.protocol);
        }
    }
}

/// Unlike `eprint!`, this does not panic if stderr is closed.
fn print(text: &str) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}
