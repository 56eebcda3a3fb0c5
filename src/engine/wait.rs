//! The one loop in which every call waits: it spins, then yields, then sleeps.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::backoff::{Backoff, Competition, Pause};
use super::clock::PATIENCE;
use super::poll::SPINS;
use super::threads::{STANDBY, Waiter};
use super::{Engine, Handle, Hooks, OpId, system};
use crate::transport::{Sleep, TICK, Transport};
use crate::{Error, Result};

/// The longest sleep while waiting for something that is no operation, and so wakes nobody.
pub(super) const SHORT_SLEEP: Duration = Duration::from_millis(2);
/// How long a thread polls for itself before it leaves that to the poller. It outlasts the poller's
/// standby, or two ranks that once parked could go on answering each other that slowly.
const OWN_POLLING: Duration = STANDBY.saturating_mul(3);
/// The polls between two looks at such a thing, and between two sleeps.
const SHORT_SPIN: u32 = 4;
/// A hook's work wakes nobody either. With hooks, a sleep lasts this part of the wait so far.
const SLEEPS_PER_WAIT: u32 = 16;

/// What a wait is for, and for how long.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    /// Ends the sentence "rank 0 has waited 60s ..." in a stall report.
    pub what: &'static str,
    pub timeout: Option<Duration>,
}

impl Wait {
    pub const fn new(what: &'static str, timeout: Option<Duration>) -> Self {
        Self { what, timeout }
    }
}

impl Handle {
    /// Waits until one of `ops` has finished, or has a failure to report, and gives the index of
    /// the first such. `None` after the timeout.
    pub fn wait_any(
        &mut self,
        ops: impl Iterator<Item = OpId>,
        wait: Wait,
    ) -> Result<Option<usize>> {
        let mut ids = std::mem::take(&mut self.scratch);
        ids.clear();
        ids.extend(ops);
        let (mut seen, mut found) = (None, None);
        let mut ready = |engine: &mut Engine| {
            let served = engine.protocol.served();
            if seen.replace(served) != Some(served) {
                found = ids.iter().position(|&id| engine.protocol.watch(id));
            }
            found.is_some()
        };
        let hopeless = |engine: &Engine| ids.iter().all(|&id| engine.protocol.would_deadlock(id));
        let waited = self.wait(wait, &ids, &mut ready, &hopeless);
        if !self.is_concurrent() {
            self.scratch = ids;
        }
        waited.map(|()| found)
    }

    /// Waits until `ready` gives a value, which may be for a reason that the engine knows nothing
    /// of. `hopeless` says whether no other rank is left to bring that about.
    pub fn wait_until<R>(
        &mut self,
        wait: Wait,
        mut ready: impl FnMut(&mut Engine) -> Option<R>,
        hopeless: impl Fn(&Engine) -> bool,
    ) -> Result<Option<R>> {
        let mut value = None;
        let mut ready = |engine: &mut Engine| {
            value = value.take().or_else(|| ready(engine));
            value.is_some()
        };
        self.wait(wait, &[], &mut ready, &hopeless).map(|()| value)
    }

    pub(super) fn wait(
        &mut self,
        wait: Wait,
        ops: &[OpId],
        ready: &mut dyn FnMut(&mut Engine) -> bool,
        hopeless: &dyn Fn(&Engine) -> bool,
    ) -> Result<()> {
        if wait.timeout == Some(Duration::ZERO) {
            return self
                .poll_with(|engine| ready(engine) || engine.progress() && ready(engine))
                .map(drop);
        }
        let deadline = wait.timeout.and_then(|timeout| system::now().checked_add(timeout));
        let (backoff, hooks) = (Backoff::default(), self.hooks);
        let (waiter, [moved, stays_awake, slept]) = (None, [false; 3]);
        let state =
            State { wait, ops, deadline, backoff, hooks, waiter, moved, stays_awake, slept };
        let wait_hook = self.wait_hook.clone();
        let mut it = Waiting { handle: self, state };
        loop {
            if let Some(hook) = &wait_hook {
                hook(it.handle, false)?;
            }
            match it.handle.lock(false, |engine| it.state.step(engine, ready, hopeless))?? {
                Next::Return => return Ok(()),
                Next::Poll => it.handle.signals.let_contenders_in(),
                Next::Callbacks => it.state.moved = it.handle.run_callbacks()?,
                Next::Park(limit) => {
                    system::park_timeout(if wait_hook.is_some() { limit.min(TICK) } else { limit });
                    continue;
                }
                Next::Yield(competition) => {
                    let competition = competition.give_way();
                    it.handle.lock(false, |engine| {
                        engine.competition = competition;
                        engine.wire.poll_network_next();
                    })?;
                }
                Next::Sleep(sleep, alarm) => {
                    system::sleep(sleep, alarm);
                    it.state.slept = true;
                    // If another thread is busy, waking this one for each of its calls would slow it.
                    it.state.moved = it.handle.lock(false, |engine| {
                        engine.wire.end_sleep();
                        // A hook may poll too, and the wait must see what has woken it.
                        engine.threads.sleeper.reset() | (hooks.is_some() && it.state.poll(engine))
                    })?;
                }
            }
            if let Some(hooks) = hooks {
                it.run_hook(hooks)?;
            }
        }
    }
}

/// What a waiting thread does once it has let go of the engine.
enum Next {
    Return,
    Poll,
    Callbacks,
    Yield(Competition),
    Park(Duration),
    Sleep(Sleep, Option<RawFd>),
}

struct State<'a> {
    wait: Wait,
    ops: &'a [OpId],
    deadline: Option<Instant>,
    backoff: Backoff,
    hooks: Option<&'static dyn Hooks>,
    /// Present once the wait has outlasted its spinning, if there are other threads.
    waiter: Option<Waiter>,
    /// Whether something has happened since the last step.
    moved: bool,
    /// Whether the hook has work that needs polling.
    stays_awake: bool,
    /// Whether the thread has slept since its last poll.
    slept: bool,
}

impl State<'_> {
    fn step(
        &mut self,
        engine: &mut Engine,
        ready: &mut dyn FnMut(&mut Engine) -> bool,
        hopeless: &dyn Fn(&Engine) -> bool,
    ) -> Result<Next> {
        let called = std::mem::take(&mut self.moved);
        if (called || !engine.has_callbacks_due()) && ready(engine) {
            return Ok(Next::Return);
        }
        let park = self.waiter.as_ref().and_then(|waiter| engine.time_to_park(waiter, self.ops));
        let moved = called | (park.is_none() && self.poll(engine));
        if let Some(waiter) = &mut self.waiter {
            waiter.polls = engine.clock.polls();
        }
        let is_due = engine.has_callbacks_due();
        if !is_due && ready(engine) {
            return Ok(Next::Return);
        }

        let now = system::now();
        let mut limit = self.deadline.map_or(Duration::MAX, |deadline| deadline - now);
        if is_due && !(limit.is_zero() && called) {
            // A callback may take any time, so another thread must become the poller.
            self.leave(engine);
            return Ok(Next::Callbacks);
        } else if limit.is_zero() {
            return Ok(Next::Return);
        } else if self.hooks.is_some() {
            limit = limit.min(SHORT_SLEEP.max(self.backoff.idle(now) / SLEEPS_PER_WAIT));
        } else if self.ops.is_empty() {
            limit = limit.min(SHORT_SLEEP);
        }
        let moved = moved | (park.is_none() && engine.do_what_is_due(now));
        Ok(
            match (
                self.backoff.after(moved, now, engine.competition, engine.settings.stall_report),
                park,
            ) {
                (Pause::Report, _) => {
                    engine.report_stall(self.wait.what, self.hooks);
                    Next::Poll
                }
                (_, Some(longest)) => Next::Park(limit.min(longest)),
                (Pause::Spin, _) => Next::Poll,
                // Nothing would wake a thread that parks with no operation.
                (Pause::Yield, _) if self.hooks.is_some() && self.ops.is_empty() => {
                    Next::Yield(engine.competition)
                }
                (Pause::Yield, _) if self.backoff.idle(now) < OWN_POLLING => {
                    Next::Yield(engine.competition)
                }
                _ if self.waiter.is_none() && engine.threads.has_company() => {
                    self.waiter = Some(engine.enlist_waiter());
                    Next::Poll
                }
                (Pause::Yield, _) => Next::Yield(engine.competition),
                (Pause::Sleep, _) => return self.prepare_to_sleep(engine, limit, hopeless),
            },
        )
    }

    fn leave(&mut self, engine: &mut Engine) {
        if let Some(waiter) = self.waiter.take() {
            engine.discharge(waiter, self.ops);
        }
    }

    fn poll(&mut self, engine: &mut Engine) -> bool {
        engine.threads.sleeper.ring();
        let tokens = engine.protocol.tokens_seen();
        let peer =
            if let [id] = *self.ops { engine.protocol.watch_peer(id).flatten() } else { None };
        let briefly = std::mem::take(&mut self.slept) || self.ops.is_empty();
        let moved = engine.spin(peer, if briefly { SHORT_SPIN } else { SPINS });
        // If a long wait's idle polls woke an event loop, each would keep the other from sleeping.
        if moved || self.waiter.is_none() {
            engine.threads.event_loop.ring();
        }
        moved && engine.protocol.tokens_seen() == tokens
    }

    fn prepare_to_sleep(
        &self,
        engine: &mut Engine,
        limit: Duration,
        hopeless: &dyn Fn(&Engine) -> bool,
    ) -> Result<Next> {
        // A tick may have found a departure, with which a `shrink` can end.
        if engine.dispatch() {
            return Ok(Next::Poll);
        }
        // No callback is due, and only another rank can make one so.
        let no_callbacks = engine.callbacks.is_empty() || engine.protocol.is_alone(None, None);
        if self.deadline.is_none()
            && no_callbacks
            && !engine.threads.has_company()
            && hopeless(engine)
        {
            let what = self.wait.what;
            return Err(Error::Deadlock(
                format!("only this rank is left to end its own wait {what}").into(),
            ));
        }
        // A wait that soon ends by itself is no part of a deadlock, unless it is repeated.
        let is_blocked = self.deadline.is_none_or(|deadline| deadline > system::now() + PATIENCE);
        engine.clock.slept = is_blocked && !engine.threads.has_company();
        if is_blocked && engine.protocol.suspects_deadlock() && engine.is_stalled(0) {
            let all = engine.threads.has_company().then(|| engine.protocol.pending());
            let anyone = if self.ops.is_empty() { &[None][..] } else { &[] };
            engine.protocol.on_stall(
                &mut engine.wire,
                all.as_deref().unwrap_or(self.ops),
                anyone,
                engine.clock.ticks,
            );
            if engine.flush() {
                return Ok(Next::Poll);
            }
        }
        if self.stays_awake {
            return Ok(Next::Yield(engine.competition));
        }
        let sleep =
            engine.wire.prepare_sleep().map(|it| it.at_most(limit.min(engine.longest_sleep())));
        Ok(sleep.map_or(Next::Poll, |sleep| Next::Sleep(sleep, engine.threads.fall_asleep())))
    }
}

/// Takes a thread off the list of waiters however its wait ends.
struct Waiting<'a> {
    handle: &'a mut Handle,
    state: State<'a>,
}

impl Waiting<'_> {
    /// The polls that the hook makes count as this thread's own.
    fn run_hook(&mut self, hooks: &dyn Hooks) -> Result<()> {
        let counts = |engine: &mut Engine| (engine.protocol.finished(), engine.clock.polls());
        let before = self.handle.lock(false, counts)?;
        self.state.stays_awake = hooks.progress(self.handle);
        let after = self.handle.lock(false, counts)?;
        self.state.moved |= after.0 != before.0;
        if let Some(waiter) = self.state.waiter.as_mut().filter(|it| it.polls == before.1) {
            waiter.polls = after.1;
        }
        Ok(())
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.state.waiter.is_some() {
            let _ = self.handle.lock(false, |engine| self.state.leave(engine));
        }
    }
}
