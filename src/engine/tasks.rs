//! The engine as async tasks use it: no call waits, and none keeps its thread for long.
//!
//! A future first tries to finish at once. Otherwise it waits for the *driver*, a task that polls
//! the engine for all of them. The driver spins briefly, by giving its executor the thread back
//! between polls, and then sleeps on the endpoint's descriptor.

use std::mem::take;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::backoff::{Backoff, Competition, Pause};
use super::waking::Operations;
use super::{Engine, Handle, Held, Landing, OpId};
use crate::buffer::Region;
use crate::group::Selector;
use crate::protocol::Glance;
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
/// The most polls in one turn of the driver.
const POLLS_PER_TURN: u32 = 64;
/// How long an idle driver stays awake.
const AWAKE: Duration = Duration::from_micros(200);
/// How long the driver rests, unarmed, while tasks do their own polling.
const STANDBY: Duration = Duration::from_millis(1);

/// An endpoint's handle, and what keeps its tasks fair to each other.
pub(crate) struct Tasks {
    /// Absent once closed.
    handle: Option<Handle>,
    /// Messages since a task last yielded.
    spent: usize,
    /// Whether a task has started anything since the driver's last turn.
    active: bool,
    spinning: Spinning,
}

/// A receive spins only while that pays. It does for a task that has one call in flight. With many,
/// other tasks' messages come first, and the thread is better spent on those tasks.
#[derive(Default)]
struct Spinning {
    skips: u32,
    /// The skips after the next spin that is in vain.
    penalty: u32,
}

impl Spinning {
    /// Whether this receive may spin. If so, it counts as in vain unless it has [paid](Self::paid).
    #[inline(always)]
    fn begin(&mut self) -> bool {
        let may_spin = self.skips == 0;
        if may_spin {
            (self.skips, self.penalty) = (self.penalty, (2 * self.penalty + 1).min(MOST_SKIPS));
        } else {
            self.skips -= 1;
        }
        may_spin
    }

    #[inline(always)]
    fn paid(&mut self) {
        *self = Self::default();
    }
}

/// What an attempt on an operation gives: an outcome, or else the key to wait under.
pub(crate) type Attempt<R> = Result<Result<R>, usize>;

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
    /// The engine's own, between a [`Turn::Yield`] and the next.
    competition: Option<Competition>,
    armed: bool,
}

impl Pacing {
    pub fn give_way(&mut self) {
        self.competition = self.competition.map(Competition::give_way);
    }
}

impl Operations for Tasks {
    #[inline(always)]
    fn take_ready(&mut self, mut each: impl FnMut(usize)) {
        if let Some(handle) = &mut self.handle {
            let _ = handle.lock(false, |engine| engine.protocol.take_ready(|id| each(key(id))));
        }
    }
}

fn key(id: OpId) -> usize {
    id.slot() as usize
}

impl Tasks {
    pub fn new(mut handle: Handle) -> Result<Self> {
        handle.with(|engine| {
            if !(engine.callbacks.is_empty() || engine.threads.has_company()) {
                Err(Error::invalid("a driver runs no callbacks: keep a shared handle for them"))
            } else if std::mem::replace(&mut engine.threads.has_driver, true) {
                Err(Error::invalid("this endpoint is async already: clone its AsyncEndpoint"))
            } else {
                Ok(())
            }
        })??;
        Ok(Self { handle: Some(handle), spent: 0, active: false, spinning: Spinning::default() })
    }

    #[inline(always)]
    pub fn handle(&mut self) -> &mut Handle {
        self.handle.as_mut().expect("an endpoint closes only once nothing borrows it")
    }

    /// Gives up the handle, for closing.
    pub fn take_handle(&mut self) -> Option<Handle> {
        let mut handle = self.handle.take()?;
        let _ = handle.with(|engine| engine.threads.has_driver = false);
        Some(handle)
    }

    /// Counts a message of `len` bytes.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        (self.spent, self.active) = (self.spent + 1 + len / BYTES_PER_MESSAGE, true);
    }

    /// Whether the calling task must yield before it goes on.
    #[inline(always)]
    pub fn must_yield(&mut self) -> bool {
        self.spent >= BUDGET && take(&mut self.spent) > 0
    }

    /// Collects `id` if it has finished. A probe for any source ends with a failure that it reports.
    pub fn collect(&mut self, id: &mut OpId) -> Attempt<Status> {
        self.attempt(id, |engine, &mut id| {
            engine.protocol.is_ready_for_task(id).then_some(())?;
            Some(engine.protocol.take_news(id, true)?.outcome.map(|(_, status)| status))
        })
    }

    /// Lets an operation that nobody will collect run its course.
    pub fn detach(&mut self, id: OpId, buffers: Box<dyn Send>) {
        let _ = self.handle().with(|engine| engine.protocol.detach(id, buffers));
    }

    /// Receives a message that is here, or comes within a moment, with no operation.
    #[inline(always)]
    pub fn recv_at_once<T: Pod>(
        &mut self,
        from: &Selector<'_>,
        buffer: &mut Vec<T>,
    ) -> Option<Status> {
        let Self { handle, spinning, .. } = self;
        let mut received = None;
        let _ = handle.as_mut().filter(|_| self.spent < BUDGET)?.with(
            #[inline(always)]
            |engine| received = engine.recv_at_once(from, buffer, spinning),
        );
        received.inspect(|status| self.spend(status.len))
    }

    /// Goes on with a receive, whose operation is `id` if it has one yet.
    pub fn recv<T: Pod + Send>(
        &mut self,
        id: &mut OpId,
        from: &Selector<'_>,
        buffer: &mut Vec<T>,
    ) -> Attempt<Status> {
        let attempt = self.attempt(id, |engine, id| {
            engine.reserve_once(id, from);
            engine.protocol.take_reserved(id, buffer)
        });
        attempt.inspect(|outcome| self.spend(outcome.as_ref().map_or(0, |status| status.len)))
    }

    /// As [`recv`](Self::recv), for a claim.
    pub fn claim(&mut self, id: &mut OpId, from: &Selector<'_>) -> Attempt<(Held, Status)> {
        let attempt = self.attempt(id, |engine, id| {
            engine.reserve_once(id, from);
            engine.protocol.claim_reserved(*id)
        });
        attempt.inspect(|_| self.spend(0))
    }

    /// Ends a receive or a claim, and leaves its message for the next.
    pub fn give_back(&mut self, id: OpId) {
        let _ = self.handle().with(|engine| {
            engine.protocol.give_back(id);
            engine.flush();
        });
    }

    /// With an outcome, `id` becomes `OpId::NONE`.
    #[inline(always)]
    fn attempt<R>(
        &mut self,
        id: &mut OpId,
        step: impl FnOnce(&mut Engine, &mut OpId) -> Option<Result<R>>,
    ) -> Attempt<R> {
        let stepped = self.handle().with(|engine| (step(engine, id), engine.flush()).0);
        let outcome = stepped.unwrap_or_else(|error| Some(Err(error))).ok_or(key(*id))?;
        *id = OpId::NONE;
        Ok(outcome)
    }

    /// One turn of the driver. `is_needed` if any task has waited since the last.
    pub fn drive(&mut self, pacing: &mut Pacing, is_needed: bool) -> Result<Turn> {
        let Some(handle) = &mut self.handle else { return Ok(Turn::End) };
        if take(&mut pacing.armed) {
            handle.disarm()?;
        }
        let active = take(&mut self.active);
        if let Some(turn) = handle.with(|engine| engine.take_turn(pacing, active, is_needed))? {
            return Ok(turn);
        }
        let limit = handle.arm_for(false)?;
        pacing.armed = limit.is_some();
        Ok(limit.map_or(Turn::Spin, Turn::Sleep))
    }
}

impl Engine {
    #[inline(always)]
    fn recv_at_once<T: Pod>(
        &mut self,
        from: &Selector<'_>,
        buffer: &mut Vec<T>,
        spinning: &mut Spinning,
    ) -> Option<Status> {
        if self.protocol.has_answer_for(from) {
            return self.take_whole(from, buffer);
        } else if !spinning.begin() {
            return None;
        }
        // SAFETY: the region is used only in this call, while the vector is borrowed.
        let region = unsafe { Region::of_mut(buffer.as_mut_slice()) };
        let peer = self.ring_for(from.pattern.source);
        for _ in 0..RECEIVE_SPINS {
            let mut glance = Glance::new(&mut self.protocol, from, &region);
            if self.wire.poll_peer(peer, &mut glance) {
                let status = glance.status();
                self.flush_and_advance();
                let Some(status) = status else {
                    // The message has been queued if it did not fit.
                    return self.take_whole(from, buffer).inspect(|_| spinning.paid());
                };
                spinning.paid();
                buffer.truncate(status.count::<T>());
                return Some(status);
            } else if !self.may_stay_on(peer) {
                break;
            }
        }
        None
    }

    #[inline(never)]
    fn take_whole<T: Pod>(&mut self, from: &Selector<'_>, buffer: &mut Vec<T>) -> Option<Status> {
        self.protocol.take_whole(from, buffer).inspect(|_| _ = self.flush())
    }

    fn reserve_once(&mut self, id: &mut OpId, from: &Selector<'_>) {
        if *id == OpId::NONE {
            *id = self.protocol.post_recv(from, Landing::RESERVE);
        }
    }

    /// Polls, and says what the driver does next. `None` if it should arm the descriptor.
    fn take_turn(&mut self, pacing: &mut Pacing, active: bool, is_needed: bool) -> Option<Turn> {
        if let Some(competition) = pacing.competition.take() {
            self.competition = competition;
            self.wire.hurry();
        }
        let moved = self.poll_for_tasks();
        let (now, busy) = (Instant::now(), moved | active);
        let busy = busy | self.do_what_is_due(now);
        let pause = pacing.backoff.after(busy, now, self.competition, Duration::ZERO);
        match pause {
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
