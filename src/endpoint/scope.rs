//! Non-blocking calls on borrowed buffers.
//!
//! The program never owns a [`Scope`], so it cannot forget one, and the scope's drop ends every
//! operation that is left. That happens before [`Endpoint::scope`] returns, which every borrow
//! outlives.

use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::time::Duration;

use super::Endpoint;
use super::wait::{Wait, give_up_on_failure};

use crate::protocol::{Held, Mode, OpId, Protocol};
use crate::{Error, Peer, RecvBuffer, Result, SendBuffer, Source, Status, Tag, Tags, Ticket};

/// Starts operations whose buffers stay borrowed until [`Endpoint::scope`] returns.
///
/// A buffer cannot be touched while the scope lasts:
///
/// ```compile_fail,E0506
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// let mut data = [1u8; 4];
/// ep.scope(|s| {
///     s.send(Rank(0), Tag(0), &data)?;
///     data[0] = 2;
///     Ok(())
/// });
/// ```
///
/// nor be given to two receives:
///
/// ```compile_fail,E0499
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// let mut data = [0u8; 4];
/// ep.scope(|s| {
///     s.recv(Rank(0), Tag(0), &mut data)?;
///     s.recv(Rank(0), Tag(1), &mut data)?;
///     Ok(())
/// });
/// ```
///
/// nor end before the scope does:
///
/// ```compile_fail,E0597
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// ep.scope(|s| {
///     let mut local = [0u8; 4];
///     s.recv(Rank(0), Tag(0), &mut local)?;
///     Ok(())
/// });
/// ```
pub struct Scope<'endpoint, 'buffers> {
    endpoint: &'endpoint mut Endpoint,
    /// Invariant, so that it cannot shrink to fit a buffer that ends too soon.
    buffers: PhantomData<fn(&'buffers ()) -> &'buffers ()>,
}

impl Endpoint {
    /// Runs `body`, which starts sends and receives and may work meanwhile, then waits for them all.
    ///
    /// If an operation fails, the others still finish, and the first error is returned. If `body`
    /// fails, unmatched receives are cancelled, unmatched sends are withdrawn, and matched
    /// transfers finish. If it panics, everything is withdrawn at once.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// # let neighbour = Rank(0);
    /// let (edge, mut halo, mut interior) = ([1.0; 64], [0.0; 64], [2.0f64; 1024]);
    /// ep.scope(|s| {
    ///     s.recv(neighbour, Tag(7), &mut halo)?;
    ///     s.send(neighbour, Tag(7), &edge)?;
    ///     interior.iter_mut().for_each(|cell| *cell *= 0.5);
    ///     Ok(())
    /// })?;
    /// assert_eq!(halo, edge);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn scope<'buffers, R>(
        &mut self,
        body: impl FnOnce(&mut Scope<'_, 'buffers>) -> Result<R>,
    ) -> Result<R> {
        let mut scope = Scope { endpoint: self, buffers: PhantomData };
        let outcome = body(&mut scope);
        if outcome.is_err() {
            scope.endpoint.deferred.reset();
            scope.give_up(|protocol, id| !protocol.is_matched(id));
        }
        let finished = scope.finish_all();
        outcome.and_then(|value| finished.map(|()| value))
    }
}

impl<'buffers> Scope<'_, 'buffers> {
    /// Starts an [`Endpoint::send`].
    #[inline(always)]
    pub fn send<'a, B: SendBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &'buffers B,
    ) -> Result<Ticket> {
        // SAFETY: `data` is borrowed for this call, and an express send is over when it returns.
        let (to, payload) = (to.into(), unsafe { data.readable() });
        let outgoing = self.endpoint.address(to, tag, payload.len())?;
        if self.endpoint.send_express(&outgoing, &payload) {
            return Ok(self.ticket(OpId::NONE, outgoing.status()));
        }
        self.post_send(to, tag, data, Mode::Standard)
    }

    /// Starts an [`Endpoint::ssend`].
    pub fn ssend<'a, B: SendBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &'buffers B,
    ) -> Result<Ticket> {
        self.post_send(to.into(), tag, data, Mode::Synchronous)
    }

    /// Starts an [`Endpoint::recv`].
    #[inline(always)]
    pub fn recv<'a, B: RecvBuffer + ?Sized>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: &'buffers mut B,
    ) -> Result<Ticket> {
        // SAFETY: `buffer` is borrowed for longer than the scope, which ends the operation.
        let buffer = unsafe { buffer.writable() };
        let selector = from.into().select(tags.into(), self.endpoint.size)?;
        if let Some(id) = self.endpoint.defer(&selector, buffer) {
            return Ok(self.ticket(id, Status::default()));
        }
        self.endpoint.post_deferred()?;
        match self.endpoint.start_receive(&selector, buffer)? {
            ControlFlow::Break(status) => Ok(self.ticket(OpId::NONE, status)),
            ControlFlow::Continue(id) => Ok(self.enlist(id)),
        }
    }

    /// Waits for one operation now, and takes its outcome out of the scope's.
    ///
    /// If a receive from any source reports a failed peer, it is still pending afterwards.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Status> {
        let ticket = self.endpoint.undefer(ticket)?;
        let outcome = self.endpoint.wait_for_ticket(&ticket, None)?;
        outcome.map(|(_, status)| status).ok_or(Error::Cancelled)
    }

    /// Polls once, and takes the operation's outcome if it has one.
    pub fn test(&mut self, ticket: Ticket) -> Result<Option<Status>> {
        let ticket = self.endpoint.undefer(ticket)?;
        let outcome = self.endpoint.wait_for_ticket(&ticket, Some(Duration::ZERO))?;
        Ok(outcome.map(|(_, status)| status))
    }

    /// As [`Endpoint::wait_any`].
    pub fn wait_any(
        &mut self,
        tickets: &[Ticket],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        let known = tickets
            .iter()
            .map(|&ticket| self.endpoint.undefer(ticket))
            .collect::<Result<Vec<_>>>()?;
        self.endpoint.wait_any(&known, timeout)
    }

    /// As [`Endpoint::cancel`]. A cancelled operation does not fail the scope.
    pub fn cancel(&mut self, ticket: Ticket) -> Result<bool> {
        let ticket = self.endpoint.undefer(ticket)?;
        let cancelled = self.endpoint.cancel(ticket)?;
        if cancelled {
            self.endpoint.engine()?.protocol.collect(ticket.id);
        }
        Ok(cancelled)
    }

    /// As [`Endpoint::progress`]. Call it during long work, to keep large transfers moving.
    pub fn progress(&mut self) -> Result<bool> {
        self.endpoint.post_deferred()?;
        self.endpoint.progress()
    }

    /// Waits for an operation, which is over afterwards whatever it reports.
    pub(super) fn conclude(&mut self, ticket: Ticket) -> Result<Status> {
        match self.endpoint.undefer(ticket)?.id {
            OpId::NONE => Ok(ticket.status),
            id => self.endpoint.finish(id, "in an exchange", Protocol::collect),
        }
    }

    #[inline(never)]
    fn post_send<B: SendBuffer + ?Sized>(
        &mut self,
        to: Peer<'_>,
        tag: Tag,
        data: &'buffers B,
        mode: Mode,
    ) -> Result<Ticket> {
        // SAFETY: `data` outlives the scope, which ends the operation.
        let payload = unsafe { data.readable() };
        let outgoing = self.endpoint.address(to, tag, payload.len())?;
        self.endpoint.post_deferred()?;
        let id = self.endpoint.post_send(outgoing, mode, (payload, Held::Nothing))?;
        Ok(self.enlist(id))
    }

    #[inline(always)]
    fn ticket(&self, id: OpId, status: Status) -> Ticket {
        let mut ticket = self.endpoint.ticket(id, status);
        ticket.scoped = true;
        ticket
    }

    #[inline(always)]
    fn enlist(&mut self, id: OpId) -> Ticket {
        let full = self.endpoint.scoped.len() == self.endpoint.scoped.capacity();
        if full {
            self.make_room();
        }
        self.endpoint.scoped.push(id);
        self.ticket(id, Status::default())
    }

    /// Forgets operations that have been waited for, so that a long scope does not grow.
    #[cold]
    fn make_room(&mut self) {
        let mut ids = std::mem::take(&mut self.endpoint.scoped);
        if let Ok(engine) = self.endpoint.observe() {
            ids.retain(|&id| engine.protocol.exists(id));
        }
        ids.reserve(ids.len());
        self.endpoint.scoped = ids;
    }

    #[cold]
    fn give_up(&mut self, chosen: impl Fn(&Protocol, OpId) -> bool) {
        let mut ids = std::mem::take(&mut self.endpoint.scoped);
        if let Ok(mut engine) = self.endpoint.engine() {
            // All at once, with no flush between them that could start a send about to be withdrawn.
            let crate::engine::Engine { protocol, wire, .. } = &mut *engine;
            for id in ids.extract_if(.., |&mut id| chosen(protocol, id)).collect::<Vec<_>>() {
                protocol.withdraw(wire, id);
                protocol.collect(id);
            }
            engine.flush();
        }
        self.endpoint.scoped = ids;
    }

    fn finish_all(&mut self) -> Result<()> {
        self.endpoint.complete_deferred()?;
        let mut first_error = None;
        let mut next = 0;
        // The list stays in the endpoint, where a drop during a callback's panic finds it.
        while let Some(&id) = self.endpoint.scoped.get(next) {
            let (ids, engine) = self.endpoint.scoped_and_sole();
            if let Some(engine) = engine {
                next += engine.protocol.collect_successes(&ids[next..]);
                if ids.get(next) != Some(&id) {
                    continue;
                }
            }
            let outcome = self.endpoint.wait_until(
                Wait::new("at the end of a scope", None),
                |engine| match engine.protocol.exists(id) {
                    false => Some(Ok(())),
                    true => (engine.protocol.collect(id).map(|outcome| outcome.map(drop)))
                        .or_else(|| give_up_on_failure(engine, id).map(Err)),
                },
                |engine| engine.protocol.is_forsaken(id),
            )?;
            first_error = first_error.or(outcome.and_then(Result::err));
            next += 1;
        }
        self.endpoint.scoped.clear();
        first_error.map_or(Ok(()), Err)
    }
}

impl Drop for Scope<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.endpoint.deferred.reset();
        if !self.endpoint.scoped.is_empty() {
            self.give_up(|_, _| true);
            self.endpoint.scoped.clear();
        }
    }
}
