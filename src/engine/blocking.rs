//! The calls that wait, as both front ends offer them. Each is a post, and then a wait.
//!
//! However one that posts returns or unwinds, its operations are over and their buffers are free.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use super::{Completion, Engine, Handle, Held, Landing, Mode, OpId, SPINS, Wait};
use crate::buffer::Region;
use crate::group::{Address, Selector};
use crate::transport::Block;
use crate::{Error, Result, Status};

impl Handle {
    #[inline(always)]
    pub fn send(&mut self, to: &Address, payload: &Region, mode: Mode) -> Result<()> {
        let mode = if mode == Mode::Standard { Mode::Blocking } else { mode };
        match self.post_send(to, payload, mode)? {
            OpId::NONE => Ok(()),
            id => self.complete_send(id),
        }
    }

    #[inline(never)]
    fn complete_send(&mut self, id: OpId) -> Result<()> {
        self.complete(id, "in a send").map(drop)
    }

    #[inline(always)]
    pub fn post_send(&mut self, to: &Address, payload: &Region, mode: Mode) -> Result<OpId> {
        self.with(
            #[inline(always)]
            |engine| engine.post_send(to, payload, mode),
        )
    }

    /// Posts a receive into `buffer`.
    #[inline(always)]
    pub fn post_recv(&mut self, from: &Selector<'_>, buffer: &Region) -> Result<OpId> {
        self.with(
            #[inline(always)]
            |engine| engine.post_recv(from, Landing::buffer(*buffer)),
        )
    }

    /// Posts a receive of any kind.
    #[inline(never)]
    pub fn post(&mut self, from: &Selector<'_>, landing: Landing) -> Result<OpId> {
        self.with(|engine| engine.post_recv(from, landing))
    }

    #[inline(always)]
    pub fn recv(&mut self, from: &Selector<'_>, buffer: &Region) -> Result<Status> {
        let received = self.with(
            #[inline(always)]
            |engine| engine.recv(from, buffer),
        );
        received?.or_else(|id| self.conclude_recv(id, "in a receive"))
    }

    /// A blocking receive of any kind.
    pub fn recv_held(
        &mut self,
        from: &Selector<'_>,
        landing: Landing,
        what: &'static str,
    ) -> Result<(Held, Status)> {
        let id = self.post(from, landing)?;
        self.wait_under_hook(id, what)?;
        self.conclude(id, Wait::new(what, None))?.ok_or(Error::Cancelled)
    }

    /// Sends and receives at once, and gives the receive's outcome. If the send fails, its error is
    /// left in `unsent`, and a receive that has not matched is cancelled.
    #[inline(always)]
    pub fn exchange(
        &mut self,
        (to, payload): (&Address, &Region),
        (from, buffer): (&Selector<'_>, &Region),
        unsent: &mut Option<Error>,
    ) -> Result<Status> {
        let id = self.post_recv(from, buffer)?;
        let guard = Abandon { handle: self, id };
        if let Err(error) = guard.handle.send(to, payload, Mode::Standard) {
            // The error may be the hook's, which ends the whole call.
            if guard.handle.wait_hook.is_some() {
                return guard.interrupt(error);
            }
            *unsent = Some(error);
            guard.handle.with(|engine| engine.cancel(id))?;
        }
        std::mem::forget(guard);
        self.spin_for(id)?.map_or_else(|| self.conclude_recv(id, "in an exchange"), Ok)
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

    /// A probe or a claim. `None` after the timeout.
    #[inline]
    pub fn probe(
        &mut self,
        from: &Selector<'_>,
        landing: Landing,
        timeout: Option<Duration>,
    ) -> Result<Option<(Held, Status)>> {
        if timeout == Some(Duration::ZERO) && !self.poll_with(|engine| engine.look_for(from))?.0 {
            return Ok(None);
        }
        let polls = if timeout == Some(Duration::ZERO) { 0 } else { SPINS };
        if let Some(found) = self.with(|engine| engine.probe(from, landing.is_claim(), polls))? {
            return Ok(Some(found));
        }
        let id = self.post(from, landing)?;
        if timeout.is_none() {
            self.wait_under_hook(id, "in a probe")?;
        }
        self.conclude(id, Wait::new("in a probe", timeout))
    }

    /// Waits for an operation that nobody else will, and gives its status.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId, what: &'static str) -> Result<Status> {
        match self.spin_for(id)? {
            Some(status) => Ok(status),
            None => self.conclude_plain(id, what),
        }
    }

    #[inline(never)]
    fn conclude_plain(&mut self, id: OpId, what: &'static str) -> Result<Status> {
        Ok(self.conclude(id, Wait::new(what, None))?.ok_or(Error::Cancelled)?.1)
    }

    #[inline(never)]
    fn conclude_recv(&mut self, id: OpId, what: &'static str) -> Result<Status> {
        self.wait_under_hook(id, what)?;
        self.conclude_plain(id, what)
    }

    /// If there is a wait hook, waits for the receive `id`, and gives the hook the last word. A
    /// receive that the hook ends takes no message.
    #[inline]
    fn wait_under_hook(&mut self, id: OpId, what: &'static str) -> Result<()> {
        let is_ready = |engine: &mut Engine| {
            engine.watch_and_spin(id);
            engine.protocol.watch(id)
        };
        if self.wait_hook.is_none() || self.with(is_ready)? {
            return Ok(());
        }
        let (hook, guard) = (self.wait_hook.clone(), Abandon { handle: self, id });
        let waited = guard.handle.wait_any([id].into_iter(), Wait::new(what, None));
        if let Err(error) = waited.and_then(|_| hook.map_or(Ok(()), |it| it(guard.handle, true))) {
            return guard.interrupt(error);
        }
        std::mem::forget(guard);
        Ok(())
    }

    /// As [`complete`](Self::complete), with all that the operation has to give. A receive from any
    /// source ends with a failure that it reports. `None` if it was cancelled at its timeout.
    #[inline(never)]
    fn conclude(&mut self, id: OpId, wait: Wait) -> Result<Option<(Held, Status)>> {
        let take = |engine: &mut Engine| {
            if wait.timeout.is_none() {
                engine.watch_and_spin(id);
            }
            if engine.has_callbacks_due() { None } else { engine.protocol.take_news(id, true) }
        };
        if let Some(news) = self.with(take)? {
            return news.outcome.map(Some);
        }
        let guard = Abandon { handle: self, id };
        if let Err(error) = guard.handle.wait_any([id].into_iter(), wait) {
            return guard.interrupt(error);
        }
        // Under one lock, or another thread could match the operation in between.
        let news = guard.handle.with(|engine| {
            let news = engine.protocol.take_news(id, true);
            engine.abandon(&[id], false);
            news
        });
        std::mem::forget(guard);
        news?.map(|it| it.outcome).transpose()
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
        Ok(self.spin_for(id)?.map_or(Continue(()), |status| Break(Some(status))))
    }

    #[inline(always)]
    fn spin_for(&mut self, id: OpId) -> Result<Option<Status>> {
        self.with(|engine| engine.spin_on(id))
    }

    /// The rest of a wait. Gives the outcome of `id`, or a failure that it outlives, or `None`
    /// after the timeout.
    pub fn end_wait(&mut self, id: OpId, timeout: Option<Duration>) -> Result<Option<Completion>> {
        self.wait_any([id].into_iter(), Wait::new("for a request", timeout))?;
        self.with(|engine| engine.take_news(id))
    }

    /// Completes each of `ops` that has not been collected, and returns the first error.
    #[inline(never)]
    pub fn complete_all(&mut self, mut ops: &[OpId], what: &'static str) -> Result<()> {
        let mut outcome = Ok(());
        loop {
            let pending = self.with(|engine| {
                // Messages tend to come in the order of their receives, so one poll may do for all.
                engine.watch_and_spin(*ops.last()?);
                ops.iter().position(|&id| {
                    let is_done = engine.protocol.collect_plain(id).is_some() || !engine.exists(id);
                    !is_done && {
                        engine.watch_and_spin(id);
                        engine.protocol.collect_plain(id).is_none()
                    }
                })
            })?;
            let Some(nth) = pending else { return outcome.and(self.run_callbacks().map(drop)) };
            match self.conclude(ops[nth], Wait::new(what, None)) {
                Err(error @ Error::Deadlock(_)) => return Err(error),
                concluded => outcome = outcome.and(concluded.map(drop)),
            }
            ops = &ops[nth + 1..];
        }
    }

    /// A block of `len` bytes from this rank's loan pool. If that is full, this may `wait`.
    #[inline]
    pub fn lend(&mut self, len: usize, wait: bool) -> Result<Block> {
        match self.with(|engine| engine.lend(len))?? {
            Some(block) => Ok(block),
            None => self.wait_for_block(len, wait),
        }
    }

    #[cold]
    fn wait_for_block(&mut self, needed: usize, wait: bool) -> Result<Block> {
        self.with(|engine| engine.protocol.set_wanting_loan(true))?;
        let guard = WantingLoan(self);
        let lent = guard.0.wait_until(
            Wait::new("for room in its loan pool", (!wait).then_some(Duration::ZERO)),
            |engine| engine.lend(needed).transpose(),
            |engine| !engine.wire.has_borrowers(),
        );
        drop(guard);
        match lent {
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

/// Ends an operation that is still there, even after a callback's panic.
struct Abandon<'a> {
    handle: &'a mut Handle,
    id: OpId,
}

impl Abandon<'_> {
    /// Ends the operation with `error`. A receive leaves its message for the next one, if that is possible.
    #[cold]
    fn interrupt<T>(self, error: Error) -> Result<T> {
        if self.handle.with(|engine| engine.put_back(self.id))? {
            std::mem::forget(self);
        }
        Err(error)
    }
}

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        let _ = self.handle.with(|engine| engine.abandon(&[self.id], false));
    }
}

/// Tells the protocol when a wait for a loan is over, even after a callback's panic.
struct WantingLoan<'a>(&'a mut Handle);

impl Drop for WantingLoan<'_> {
    fn drop(&mut self) {
        let _ = self.0.with(|engine| engine.protocol.set_wanting_loan(false));
    }
}
