//! The engine as async tasks use it: no call waits, and none keeps its thread for long.
//!
//! A future first tries to finish at once. Otherwise it waits for the [`driver`], a task
//! that polls the engine for all of them.

mod driver;

use bytemuck::Pod;
pub(crate) use driver::{Pacing, Turn};

use super::waking::Operations;
use super::{Engine, Handle, Held, Landing, OpId};
use crate::buffer::Region;
use crate::group::Selector;
use crate::protocol::Glance;
use crate::transport::Transport;
use crate::{Error, Failure, Group, Result, Status};

/// Tasks yield to their executor after this many short messages.
const BUDGET: usize = 64;
/// This many bytes count as another message.
const BYTES_PER_MESSAGE: usize = 4 << 10;
/// How many polls a receive spins for, if that has been paying. It is a few microseconds.
const RECEIVE_SPINS: u32 = 1024;
/// The most receives that do not spin, after one has spun in vain.
const MOST_SKIPS: u32 = 255;

/// An endpoint's handle, and what keeps its tasks fair to each other.
pub(crate) struct Tasks {
    /// Absent once closed.
    handle: Option<Handle>,
    /// The messages that are left until a task must yield.
    budget: usize,
    /// Whether a task has sent or received anything since the driver's last turn.
    active: bool,
    /// Whether one has posted a receive since then.
    has_posted: bool,
    spinning: Spinning,
    /// The operation of each flush, and the sends that it still waits for.
    flushes: Vec<(OpId, Vec<OpId>)>,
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

impl Operations for Tasks {
    #[inline(always)]
    fn take_ready(&mut self, mut each: impl FnMut(usize)) {
        if let Some(handle) = &mut self.handle {
            let _ = handle.lock(
                false,
                #[inline(always)]
                |engine| {
                    if engine.protocol.ready() > 0 {
                        engine.protocol.take_ready(|id| each(key(id)));
                    }
                },
            );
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
        let (active, has_posted, spinning, flushes) = Default::default();
        Ok(Self { handle: Some(handle), budget: BUDGET, active, has_posted, spinning, flushes })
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
        self.budget = self.budget.saturating_sub(1 + len / BYTES_PER_MESSAGE);
        self.active = true;
    }

    /// Whether the calling task must yield before it goes on.
    #[inline(always)]
    pub fn must_yield(&mut self) -> bool {
        self.budget == 0 && {
            self.budget = BUDGET;
            true
        }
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
        let flush = self.flushes.iter().position(|it| it.0 == id);
        let flush = flush.map(|nth| self.flushes.swap_remove(nth));
        let _ = self.handle().with(|engine| {
            engine.go_on_watching(id);
            engine.protocol.detach(id, buffers);
            if flush.is_some() {
                engine.protocol.finish_schedule(id, Ok(()));
            }
        });
    }

    /// Starts an operation that the driver finishes once every send so far has completed.
    pub fn start_flush(&mut self, world: &Group) -> Result<OpId> {
        let flush = self.handle().with(|engine| {
            engine.adopt_orphans();
            let sends = engine.protocol.unfinished_sends();
            (!sends.is_empty()).then(|| (engine.protocol.start_schedule(world), sends))
        })?;
        let id = flush.as_ref().map_or(OpId::NONE, |it| it.0);
        self.flushes.extend(flush);
        Ok(id)
    }

    /// Reports the sends that have failed with nobody waiting.
    pub fn take_undelivered(&mut self) -> Result<()> {
        self.handle().with(|engine| {
            engine.adopt_orphans();
            engine.protocol.take_undelivered()
        })?
    }

    /// Unlike a handle's own, this runs no callback, which might call the endpoint under its lock.
    pub fn failures(&mut self) -> Result<Vec<Failure>> {
        self.handle().with(|engine| {
            engine.clock.note_probe(None);
            engine.progress();
            engine.protocol.failures().iter().map(|it| Failure::clone(it)).collect()
        })
    }

    /// A probe or a claim that polls only once.
    pub fn look(
        &mut self,
        from: &Selector<'_>,
        landing: Landing,
    ) -> Result<Option<(Held, Status)>> {
        let look = |engine: &mut Engine| {
            let id = engine.look_for(from).then(|| engine.post_recv(from, landing))?;
            Some(engine.protocol.take_news(id, true).expect("it has an answer").outcome)
        };
        self.handle().with(look)?.transpose()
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
        let _ = handle.as_mut().filter(|_| self.budget > 0)?.with(
            #[inline(always)]
            |engine| received = engine.recv_at_once(from, buffer, spinning),
        );
        received.inspect(|status| self.spend(status.len))
    }

    /// Posts a receive that only reserves its message. It gives the key to wait under, unless
    /// there is an answer already.
    #[inline(always)]
    pub fn reserve(&mut self, id: &mut OpId, from: &Selector<'_>) -> Result<(), usize> {
        self.has_posted = true;
        let must_wait = self.handle().with(
            #[inline(always)]
            |engine| {
                *id = engine.post_recv(from, Landing::RESERVE);
                !engine.protocol.is_ready_for_task(*id)
            },
        );
        if matches!(must_wait, Ok(true)) { Err(key(*id)) } else { Ok(()) }
    }

    /// Ends the receive `id`, if all of its message is here.
    #[inline(always)]
    pub fn recv_reserved<T: Pod>(&mut self, id: &mut OpId, buffer: &mut Vec<T>) -> Option<Status> {
        let mut received = None;
        let _ = self.handle().with(
            #[inline(always)]
            |engine| {
                received = engine.protocol.take_whole_reserved(*id, buffer);
                engine.flush();
            },
        );
        received.inspect(|status| {
            *id = OpId::NONE;
            self.spend(status.len);
        })
    }

    /// Goes on with the receive `id`, whatever its message needs.
    pub fn recv<T: Pod + Send>(
        &mut self,
        id: &mut OpId,
        from: &Selector<'_>,
        buffer: &mut Vec<T>,
    ) -> Attempt<Status> {
        let attempt =
            self.attempt(id, |engine, id| engine.protocol.take_reserved(id, from, buffer));
        attempt.inspect(|outcome| self.spend(outcome.as_ref().map_or(0, |status| status.len)))
    }

    /// As [`recv`](Self::recv), for a claim.
    pub fn claim(&mut self, id: &mut OpId, from: &Selector<'_>) -> Attempt<(Held, Status)> {
        let attempt = self.attempt(id, |engine, id| engine.protocol.claim_reserved(id, from));
        attempt.inspect(|_| self.spend(0))
    }

    /// Ends a receive or a claim, and leaves its message for the next.
    pub fn give_back(&mut self, id: OpId) {
        let _ = self.handle().with(|engine| {
            engine.go_on_watching(id);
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
}

impl Engine {
    /// A task that keeps giving up on a remote peer, as with short timeouts, may have nothing
    /// pending at any tick. It must still hear of that peer's death.
    fn go_on_watching(&mut self, id: OpId) {
        if let Some(peer) = self.protocol.awaited_by(id) {
            self.clock.note_probe(peer);
        }
    }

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
}
