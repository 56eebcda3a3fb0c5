//! The engine as async tasks use it: no call waits, and none keeps its thread for long.
//!
//! A future leaves its waker with its operation, and the *driver* polls for all of them. That task
//! spins briefly, by giving its executor the thread back between polls, and then sleeps on the
//! endpoint's descriptor.
#![forbid(unsafe_code)]

use std::mem::take;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::backoff::{Backoff, Competition, Pause};
use super::wait::SHORT_SLEEP;
use super::{Engine, Handle, Held, OpId, Shared, system};
use crate::log::contain;
use crate::transport::Transport;
use crate::{Error, Result, Status};

/// Tasks yield to their executor after this many short messages.
const BUDGET: usize = 64;
/// This many bytes count as another message.
const BYTES_PER_MESSAGE: usize = 4 << 10;
/// How many polls a receive spins for, if that has been paying. It is a few microseconds.
const RECEIVE_SPINS: u32 = 1024;
/// The most receives that do not spin, after one has spun in vain.
const MOST_SKIPS: u32 = 255;
/// The most polls in one turn.
const POLLS_PER_TURN: u32 = 64;
/// How long an idle driver stays awake.
const AWAKE: Duration = Duration::from_micros(200);
/// How long the driver rests, unarmed, while tasks do their own polling.
const STANDBY: Duration = Duration::from_millis(1);
/// Tasks that each move a few messages and then wait need not yield as well. So the budget has
/// this many messages for each task that a turn wakes.
const MESSAGES_PER_WAKE: usize = 4;

/// What keeps an endpoint's tasks fair to each other, and how they reach its driver.
#[derive(Default)]
pub(super) struct Tasks {
    /// Names the async endpoint, or is zero if there is none.
    owner: u64,
    has_driver: bool,
    /// Present while the driver rests.
    driver: Option<Waker>,
    /// Whether a task has needed the driver since its last turn.
    summoned: bool,
    /// Whether one has sent or received anything since then, and whether one has begun to wait.
    active: bool,
    has_posted: bool,
    /// The messages that are left until a task must yield.
    budget: usize,
    /// How many receives will not spin, and how many after the next spin that is in vain.
    skips: u32,
    penalty: u32,
}

/// What the driver does until its next turn.
pub(crate) enum Turn {
    Spin,
    /// Let other processes have the CPU.
    Yield,
    Sleep(Duration),
    End,
}

/// What the driver keeps between its turns.
#[derive(Default)]
pub(crate) struct Pacing {
    backoff: Backoff,
    /// Times how long tasks have waited with no progress.
    stall: Backoff,
    /// The engine's own, between a [`Turn::Yield`] and the next.
    competition: Option<Competition>,
    armed: bool,
}

impl Pacing {
    pub fn give_way(&mut self) {
        self.competition = self.competition.map(Competition::give_way);
    }
}

impl Shared {
    /// Collects `id`, or else has `waker` woken when that is possible.
    ///
    /// A poll that only finds its task still waiting disturbs nobody. Were it to rouse the driver,
    /// the two would keep each other awake for ever when they are parts of one task.
    #[inline(never)]
    pub fn poll(&self, id: &mut OpId, waker: &Waker) -> Poll<Result<(Held, Status)>> {
        let mut spare = None;
        loop {
            let attempt =
                |engine: &mut Engine| engine.settled().poll_for_task(id, waker, &mut spare);
            if let Some(polled) = self.lock(false, attempt)? {
                spare.into_iter().for_each(|stale| contain(|| drop(stale)));
                return polled;
            }
            spare = Some(waker.clone());
        }
    }

    /// Has `end` end the operation of a future that is dropped.
    #[cold]
    pub fn give_up(&self, id: OpId, end: impl FnOnce(&mut Engine)) {
        let stale = self.lock(true, |engine| {
            let stale = engine.wakers.take(id);
            end(engine);
            engine.summon_driver();
            stale
        });
        contain(|| drop(stale));
    }
}

impl Engine {
    /// Makes the endpoint async, and gives the name that its driver must show.
    pub fn begin_tasks(&mut self) -> Result<u64> {
        if !(self.callbacks.is_empty() || self.threads.has_company()) {
            return Err(Error::invalid(
                "a driver runs no callbacks: keep a shared handle for them",
            ));
        } else if self.tasks.owner != 0 {
            return Err(Error::invalid("this endpoint is async already: clone its AsyncEndpoint"));
        }
        let owner = Handle::fresh_number();
        self.tasks = Tasks { owner, has_driver: true, budget: BUDGET, ..Tasks::default() };
        Ok(owner)
    }

    /// Ends the driver, because the async endpoint has gone.
    pub fn end_tasks(&mut self) {
        self.tasks.owner = 0;
        self.summon_driver();
    }

    /// Ends the wait of every task of `owner`, now and later. Gives the driver's own waker.
    pub fn lose_driver(&mut self, owner: u64) -> Option<Waker> {
        (self.tasks.owner == owner).then_some(())?;
        self.tasks.has_driver = false;
        self.wakers.make_all_due();
        self.tasks.driver.take()
    }

    /// Whether the async endpoint is the only handle, so that the rank leaves with it.
    pub fn has_only_tasks(&self) -> bool {
        !self.threads.has_company()
    }

    #[inline(always)]
    pub fn summon_driver(&mut self) {
        self.tasks.summoned = true;
        self.wakers.due.extend(self.tasks.driver.take());
    }

    /// Whether the driver should take another turn. If not, it leaves its `waker` for the old one.
    pub fn is_summoned(&mut self, owner: u64, waker: &mut Option<Waker>) -> bool {
        self.tasks.summoned || self.tasks.owner != owner || {
            std::mem::swap(&mut self.tasks.driver, waker);
            false
        }
    }

    /// Counts a message of `len` bytes.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        self.tasks.budget = self.tasks.budget.saturating_sub(1 + len / BYTES_PER_MESSAGE);
        self.tasks.active = true;
    }

    /// Whether the calling task must yield before it goes on.
    #[inline(always)]
    pub fn must_yield(&mut self) -> bool {
        self.tasks.budget == 0 && {
            self.tasks.budget = BUDGET;
            true
        }
    }

    /// Collects a task's new receive, if its message is here or is the next to come.
    ///
    /// It spins only while that pays. It does for a task that has one call in flight. With many,
    /// other tasks' messages come first, and the thread is better spent on those tasks.
    #[inline(always)]
    pub fn collect_at_once(&mut self, id: OpId) -> Option<Status> {
        if self.protocol.is_finished(id) {
        } else if self.tasks.skips > 0 {
            self.tasks.skips -= 1;
        } else if let Some(peer) = self.protocol.watch_peer(id) {
            let ring = peer.unwrap_or_else(|| self.wire.likely_sender());
            let before = self.protocol.finished();
            let is_over = |_| self.wire.has_input(ring) || !self.is_idle() || self.is_interrupted();
            if (0..RECEIVE_SPINS).any(is_over) {
                self.spin(peer, 1);
            }
            let has_paid =
                self.protocol.is_finished(id) && self.protocol.finished() == before.wrapping_add(1);
            let Tasks { skips, penalty, .. } = &mut self.tasks;
            (*skips, *penalty) =
                if has_paid { (0, 0) } else { (*penalty, (2 * *penalty + 1).min(MOST_SKIPS)) };
        }
        self.protocol.collect_plain(id).inspect(|status| self.spend(status.len))
    }

    /// `None` if the task must wait, and `spare` has no clone of its waker to leave.
    #[inline(always)]
    fn poll_for_task(
        &mut self,
        id: &mut OpId,
        waker: &Waker,
        spare: &mut Option<Waker>,
    ) -> Option<Poll<Result<(Held, Status)>>> {
        if self.protocol.wake_when_ready(*id) {
            let id = take(id);
            let plain = self.protocol.collect_plain(id).map(|status| Ok((Held::Nothing, status)));
            let outcome = plain.or_else(|| Some(self.protocol.collect(id, true)?.outcome))?;
            self.spend(outcome.as_ref().map_or(0, |(_, status)| status.len));
            return Some(Poll::Ready(outcome));
        } else if !self.tasks.has_driver {
            let error = Error::Deadlock("the endpoint's driver has been dropped".into());
            return Some(Poll::Ready(Err(error)));
        } else if !self.wakers.has(*id, waker) {
            let new = spare.take()?;
            *spare = self.wakers.take(*id);
            self.wakers.add(*id, new);
            if spare.is_none() {
                self.tasks.has_posted = true;
                self.summon_driver();
            }
        }
        Some(Poll::Pending)
    }

    /// One turn of the driver of `owner`. Also gives the waker that it has left, to drop.
    pub fn drive_tasks(
        &mut self,
        owner: u64,
        pacing: &mut Pacing,
    ) -> Result<(Turn, Option<Waker>)> {
        if take(&mut pacing.armed) {
            self.disarm();
        }
        if self.tasks.owner != owner {
            return Ok((Turn::End, None));
        }
        let is_needed = take(&mut self.tasks.summoned) || self.wakers.waiting() > 0;
        let active = take(&mut self.tasks.active);
        if take(&mut self.tasks.has_posted) || active || !is_needed {
            pacing.stall = Backoff::default();
        }
        self.threads.sleeper.ring();
        let mut turn = self.take_turn(pacing, active, is_needed);
        if turn.is_none() {
            let most = if self.closing.is_some() { SHORT_SLEEP } else { Duration::MAX };
            turn = self.arm(false)?.map(|limit| Turn::Sleep(limit.min(most)));
            pacing.armed = turn.is_some();
        }
        // This follows the arming, so a send that another thread completes later wakes the driver.
        self.is_delivered();
        self.dispatch();
        self.tasks.budget = self.tasks.budget.max(MESSAGES_PER_WAKE * self.wakers.due.len());
        Ok((turn.unwrap_or(Turn::Spin), self.tasks.driver.take()))
    }

    /// Polls, and says what the driver does next. `None` if it should arm the descriptor.
    fn take_turn(&mut self, pacing: &mut Pacing, active: bool, is_needed: bool) -> Option<Turn> {
        if let Some(competition) = pacing.competition.take() {
            self.competition = competition;
            self.wire.poll_network_next();
        }
        let tokens = self.protocol.tokens_seen();
        let moved = self.poll_for_tasks() && self.protocol.tokens_seen() == tokens;
        let now = system::now();
        let busy = moved | active | self.do_what_is_due(now);
        if let Pause::Report =
            pacing.stall.after(busy, now, self.competition, self.settings.stall_report)
        {
            self.report_stall("in a task", None);
        }
        match pacing.backoff.after(busy, now, self.competition, Duration::ZERO) {
            _ if active && !(is_needed || moved || self.protocol.has_output()) => {
                Some(Turn::Sleep(STANDBY))
            }
            Pause::Spin => Some(Turn::Spin),
            Pause::Yield if pacing.backoff.idle(now) < AWAKE => {
                pacing.competition = Some(self.competition);
                Some(Turn::Yield)
            }
            _ => None,
        }
    }

    /// Spins until there is input, and then polls for as long as operations finish.
    fn poll_for_tasks(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..POLLS_PER_TURN {
            if self.is_idle() {
                if moved || self.is_interrupted() {
                    break;
                }
                continue;
            }
            let finished = self.protocol.finished();
            moved |= self.poll();
            if self.protocol.finished() == finished {
                break;
            }
        }
        moved
    }
}
