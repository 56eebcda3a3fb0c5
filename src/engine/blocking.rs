//! The calls that wait, as both front ends offer them. Each is a post, and then a wait.
//!
//! However one that posts returns or unwinds, its operations are over and their buffers are free.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use super::poll::SPINS;
use super::{Completion, Engine, Handle, Held, Mode, OpId, Target, Wait};
use crate::buffer::Region;
use crate::group::{Address, Selector};
use crate::transport::Block;
use crate::{Error, Result, Status};

impl Handle {
    #[inline(always)]
    pub fn send(&mut self, to: &Address, payload: &Region, mode: Mode) -> Result<()> {
        let mode = if mode == Mode::Standard { Mode::Blocking } else { mode };
        self.post_send(to, payload, mode).and_then(
            #[inline(always)]
            |id| if id == OpId::NONE { Ok(()) } else { self.complete_send(id) },
        )
    }

    #[inline(never)]
    fn complete_send(&mut self, id: OpId) -> Result<()> {
        self.complete(id, "in a send").map(drop)
    }

    #[inline(always)]
    pub fn post_send(&mut self, to: &Address, payload: &Region, mode: Mode) -> Result<OpId> {
        self.enter(
            true,
            #[inline(always)]
            |engine| engine.post_send(to, payload, mode),
        )
    }

    #[inline(always)]
    pub fn post_recv(&mut self, from: &Selector<'_>, target: Target) -> Result<OpId> {
        self.with(
            #[inline(always)]
            |engine| engine.post_recv(from, target),
        )
    }

    #[inline(always)]
    pub fn recv(&mut self, from: &Selector<'_>, buffer: &Region) -> Result<Status> {
        let received = self.with(
            #[inline(always)]
            |engine| engine.recv(from, buffer),
        );
        received?.or_else(|id| self.conclude_plain(id, "in a receive"))
    }

    /// A blocking receive of any kind.
    pub fn recv_held(&mut self, from: &Selector<'_>, target: Target) -> Result<(Held, Status)> {
        self.recv_within(from, target, None)?.ok_or(Error::Cancelled)
    }

    /// The same, but `None` after the timeout.
    #[inline(never)]
    pub fn recv_within(
        &mut self,
        from: &Selector<'_>,
        target: Target,
        timeout: Option<Duration>,
    ) -> Result<Option<(Held, Status)>> {
        if timeout == Some(Duration::ZERO) && !self.poll_with(|engine| engine.look_for(from))?.0 {
            return Ok(None);
        }
        let posted = self.with(|engine| {
            let id = engine.post_recv(from, target);
            // A program may do nothing but probe for one message that is here, again and again.
            if engine.clock.count_poll() {
                engine.look_at_clock();
            }
            engine.spin_on(id).ok_or(id)
        })?;
        let what = if target.takes_payload() { "in a receive" } else { "in a probe" };
        match posted {
            Ok(status) => Ok(Some((Held::Nothing, status))),
            Err(id) => self.conclude(id, Wait::new(what, timeout))?.transpose(),
        }
    }

    /// Sends and receives at once, and gives the receive's outcome. If the send fails, the receive is
    /// given up. But if there is room for that error in `unsent`, a receive that has matched goes on.
    #[inline(always)]
    pub fn exchange(
        &mut self,
        (to, payload): (&Address, &Region),
        (from, buffer): (&Selector<'_>, &Region),
        unsent: Option<&mut Option<Error>>,
    ) -> Result<Status> {
        let id = self.post_recv(from, Target::buffer(*buffer))?;
        let guard = GiveUp { handle: self, id };
        if let Err(error) = guard.handle.send(to, payload, Mode::Standard) {
            let Some(unsent) = unsent else { return Err(error) };
            *unsent = Some(error);
            guard.handle.with(|engine| engine.protocol.cancel(id))?;
        }
        std::mem::forget(guard);
        self.complete(id, "in an exchange")
    }

    /// Whether a probe that does not wait is known to find nothing, and so need not be made.
    #[inline(always)]
    pub fn has_nothing_for(&mut self, from: &Selector<'_>) -> Result<bool> {
        self.is_quiet(
            #[inline(always)]
            |engine| {
                engine.clock.note_probe(from.pattern.source);
                !engine.protocol.has_answer_for(from)
            },
        )
    }

    /// Waits for an operation that nobody else will, and gives its status.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, what: &'static str) -> Result<Status> {
        self.with(|engine| engine.spin_on(id))?.map_or_else(|| self.conclude_plain(id, what), Ok)
    }

    #[inline(never)]
    fn conclude_plain(&mut self, id: OpId, what: &'static str) -> Result<Status> {
        Ok(self.conclude(id, Wait::new(what, None))?.ok_or(Error::Cancelled)??.1)
    }

    /// Waits for `id`, and collects it. A receive from any source ends with a failure that it reports.
    /// If the wait itself fails or unwinds, or gives `None` at its timeout, the operation is given up.
    #[inline(never)]
    fn conclude(&mut self, id: OpId, wait: Wait) -> Result<Option<Result<(Held, Status)>>> {
        if let Some(completion) = self.with(|engine| engine.collect_unless_callbacks(id))? {
            return Ok(Some(completion.outcome));
        }
        let (hook, guard) = (self.wait_hook.clone(), GiveUp { handle: self, id });
        while guard.handle.wait_any([id].into_iter(), wait)?.is_some() {
            // The hook has the last word, while the message can still be put back.
            if let Some(hook) = &hook
                && guard.handle.with(|engine| engine.protocol.is_receive(id))?
            {
                hook(guard.handle, true)?;
            }
            if let Some(completion) = guard.handle.with(|it| it.protocol.collect(id, true))? {
                std::mem::forget(guard);
                return Ok(Some(completion.outcome));
            }
        }
        Ok(None)
    }

    /// The start of a wait, which is all that most need. It ends with a plain success, or with
    /// `None` if there is no time to wait and nothing to report.
    #[inline(always)]
    pub fn begin_wait(
        &mut self,
        id: OpId,
        timeout: Option<Duration>,
    ) -> Result<ControlFlow<Option<Status>>> {
        let test = move |engine: &mut Engine| {
            engine.protocol.watch(id) || engine.progress() && engine.protocol.watch(id)
        };
        if timeout == Some(Duration::ZERO)
            && (self.is_quiet(move |engine| engine.protocol.is_surely_pending(id))?
                || !self.poll_with(test)?.0)
        {
            return Ok(Break(None));
        }
        let status = self.with(|engine| engine.spin_on(id))?;
        Ok(status.map_or(Continue(()), |status| Break(Some(status))))
    }

    /// As [`wait_any`](Self::wait_any), but it begins as a wait for one operation does.
    #[inline]
    pub fn wait_for_first(
        &mut self,
        ops: impl Iterator<Item = OpId> + Clone,
        wait: Wait,
    ) -> Result<Option<usize>> {
        let (is_test, mut found) = (wait.timeout == Some(Duration::ZERO), None);
        let mut look = |engine: &mut Engine| {
            let first = |engine: &mut Engine| ops.clone().position(|id| engine.protocol.watch(id));
            found = first(engine).or_else(|| {
                let served = engine.protocol.served();
                let _ = if is_test { engine.progress() } else { engine.spin(None, SPINS) };
                (engine.protocol.served() != served).then(|| first(engine))?
            });
            found.is_some()
        };
        if is_test {
            return self.poll_with(look).map(|_| found);
        }
        let is_over =
            self.with(|it| !it.has_callbacks_due() && look(it) && !it.has_callbacks_due())?;
        if is_over { Ok(found) } else { self.wait_any(ops, wait) }
    }

    /// The rest of a wait. Gives the outcome of `id`, or a failure that it outlives, or `None`
    /// after the timeout. With `last`, it does not outlive the failure.
    pub fn end_wait(&mut self, id: OpId, wait: Wait, last: bool) -> Result<Option<Completion>> {
        // A receive that was ready waits again if another thread has put an earlier message back.
        while self.wait_any([id].into_iter(), wait)?.is_some() {
            if let Some(completion) = self.with(|engine| engine.protocol.collect(id, last))? {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Collects each of `ops` that has not been, and returns the first error among them. If a wait
    /// itself fails, that is the outer error, and the rest are left as they are.
    #[inline(never)]
    pub fn complete_all(&mut self, mut ops: &[OpId], what: &'static str) -> Result<Result<()>> {
        let mut outcome = Ok(());
        loop {
            let pending = self.with(|engine| {
                // Messages tend to come in the order of their receives, so one poll may do for all.
                engine.watch_and_spin(*ops.last()?);
                let mut nth = engine.protocol.collect_all_plain(ops);
                while engine.spin_on(*ops.get(nth)?).is_some() {
                    nth += 1 + engine.protocol.collect_all_plain(&ops[nth + 1..]);
                }
                Some(nth)
            })?;
            let Some(nth) = pending else { return self.run_callbacks().map(|_| outcome) };
            let completion = match self.with(|engine| engine.collect_unless_callbacks(ops[nth]))? {
                None => self.end_wait(ops[nth], Wait::new(what, None), true)?,
                ready => ready,
            };
            outcome = outcome.and(completion.map_or(Ok(()), |it| it.outcome.map(drop)));
            ops = &ops[nth + 1..];
        }
    }

    /// A block of `len` bytes from this rank's loan pool. If that is full, this may `wait`.
    #[inline]
    pub fn lend(&mut self, len: usize, wait: bool) -> Result<Block> {
        match self.with(|engine| engine.wire.pools().lend(len))?? {
            Some(block) => Ok(block),
            None => self.wait_for_block(len, wait),
        }
    }

    #[cold]
    fn wait_for_block(&mut self, needed: usize, wait: bool) -> Result<Block> {
        let lend = |engine: &mut Engine| {
            let block = engine.wire.pools().lend(needed).transpose();
            engine.protocol.set_wants_loan(wait && block.is_none());
            engine.clock.note_probe(None);
            block
        };
        let wait = Wait::new("for room in its loan pool", (!wait).then_some(Duration::ZERO));
        match self.wait_until(wait, lend, |engine| !engine.wire.has_borrowers()) {
            Ok(Some(block)) => block,
            Ok(None) | Err(Error::Deadlock(_)) => Err(Error::PoolExhausted {
                needed,
                pool: self.with(|engine| engine.wire.pools().size())?,
            }),
            Err(error) => Err(error),
        }
    }

    #[inline]
    pub fn send_loan(&mut self, to: &Address, block: Block) -> Result<()> {
        match self.with(|engine| engine.post_loan(to, block))? {
            OpId::NONE => Ok(()),
            id => self.complete_send(id),
        }
    }
}

/// Gives up an operation whose call ends early, even by a callback's panic.
struct GiveUp<'a> {
    handle: &'a mut Handle,
    id: OpId,
}

impl Drop for GiveUp<'_> {
    fn drop(&mut self) {
        let _ = self.handle.with(|engine| engine.give_up(self.id));
    }
}
