//! Non-blocking calls on borrowed buffers.
//!
//! The program never owns a [`Scope`], so it cannot forget one, and the scope's drop ends every
//! operation that is left. That happens before [`Endpoint::scope`] returns, which every borrow
//! outlives.

use std::marker::PhantomData;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use super::Endpoint;
use super::blocking::{address, select};
use crate::engine::{Mode, OpId, Target, Wait};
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
    pub(super) endpoint: &'endpoint mut Endpoint,
    /// Invariant, so that it cannot shrink to fit a buffer that ends too soon.
    buffers: PhantomData<fn(&'buffers ()) -> &'buffers ()>,
}

impl Endpoint {
    /// Runs `body`, which starts sends and receives and may work meanwhile, then waits for them all.
    ///
    /// If an operation fails, the others still finish, and the first error is returned. If `body`
    /// fails, unmatched receives are cancelled, unmatched sends are withdrawn, and matched
    /// transfers finish. If it panics, or a wait hook ends the scope's own wait, sends are withdrawn
    /// at once, and receives that have not finished take no message.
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
        self.scope += 1;
        let mut scope = Scope { endpoint: self, buffers: PhantomData };
        let outcome = body(&mut scope);
        let Endpoint { handle, scoped, .. } = scope.endpoint;
        if outcome.is_err() {
            handle.with(|engine| engine.abandon(scoped, true))?;
        }
        let finished = if scoped.is_empty() {
            Ok(())
        } else {
            handle.complete_all(scoped, "at the end of a scope").and_then(|outcome| outcome)
        };
        if finished.is_ok() {
            scoped.clear();
        }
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
        self.post_send(to.into(), tag, data, Mode::Standard)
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
        let handle = &mut self.endpoint.handle;
        let id = handle.post_recv(&select(handle, from, tags)?, Target::buffer(buffer))?;
        self.add(id);
        Ok(self.ticket(id, Status::default()))
    }

    /// Waits for one operation now, and takes its outcome out of the scope's.
    ///
    /// If a receive from any source reports a failed peer, it is still pending afterwards.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Status> {
        self.wait_within(ticket, None)?.ok_or(Error::Cancelled)
    }

    /// Polls once, and takes the operation's outcome if it has one.
    pub fn test(&mut self, ticket: Ticket) -> Result<Option<Status>> {
        self.wait_within(ticket, Some(Duration::ZERO))
    }

    /// As [`Endpoint::wait_any`].
    pub fn wait_any(
        &mut self,
        tickets: &[Ticket],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        tickets.iter().try_for_each(|ticket| self.own(ticket).map(drop))?;
        self.endpoint.wait_any(tickets, timeout)
    }

    /// As [`Endpoint::cancel`]. A cancelled operation does not fail the scope.
    pub fn cancel(&mut self, ticket: Ticket) -> Result<bool> {
        let id = self.own(&ticket)?;
        self.endpoint.handle.with(|engine| {
            engine.protocol.cancel(id) && engine.protocol.collect(id, true).is_some()
        })
    }

    /// As [`Endpoint::progress`]. Call it during long work, to keep large transfers moving.
    pub fn progress(&mut self) -> Result<bool> {
        self.endpoint.progress()
    }

    #[inline(always)]
    fn post_send<B: SendBuffer + ?Sized>(
        &mut self,
        to: Peer<'_>,
        tag: Tag,
        data: &'buffers B,
        mode: Mode,
    ) -> Result<Ticket> {
        // SAFETY: `data` outlives the scope, which ends the operation.
        let payload = unsafe { data.readable() };
        let to = address(&self.endpoint.handle, to, tag)?;
        let id = self.endpoint.handle.post_send(&to, &payload, mode)?;
        Ok(self.enlist(id, to.status(payload.len())))
    }

    #[inline]
    fn wait_within(&mut self, ticket: Ticket, timeout: Option<Duration>) -> Result<Option<Status>> {
        let (id, handle) = (self.own(&ticket)?, &mut self.endpoint.handle);
        if id == OpId::NONE {
            return Ok(Some(ticket.status));
        }
        match handle.begin_wait(id, timeout)? {
            Break(status) => Ok(status),
            Continue(()) => handle
                .end_wait(id, Wait::new("for a request", timeout), false)?
                .map(|it| Ok(it.outcome?.1))
                .transpose(),
        }
    }

    #[inline]
    fn own(&self, ticket: &Ticket) -> Result<OpId> {
        match ticket.scope {
            0 => Err(Error::invalid("this operation was not started by a scope")),
            scope if scope == self.endpoint.scope => Ok(ticket.id),
            _ => Err(Error::invalid("this operation was started by another scope")),
        }
    }

    #[inline(always)]
    pub(super) fn enlist(&mut self, id: OpId, status: Status) -> Ticket {
        if id != OpId::NONE {
            self.add(id);
        }
        self.ticket(id, status)
    }

    #[inline(always)]
    fn add(&mut self, id: OpId) {
        if self.endpoint.scoped.len() == self.endpoint.scoped.capacity() {
            self.make_room();
        }
        self.endpoint.scoped.push(id);
    }

    #[inline(always)]
    fn ticket(&self, id: OpId, status: Status) -> Ticket {
        let mut ticket = Ticket::new(&self.endpoint.handle, id, status);
        ticket.scope = self.endpoint.scope;
        ticket
    }

    /// Forgets operations that have been waited for, so that a long scope does not grow.
    #[cold]
    fn make_room(&mut self) {
        let Endpoint { handle, scoped, .. } = self.endpoint;
        let _ = handle.with(|engine| scoped.retain(|&id| engine.protocol.exists(id)));
        scoped.reserve(scoped.len());
    }
}

impl Drop for Scope<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        let Endpoint { handle, scoped, .. } = self.endpoint;
        if !scoped.is_empty() {
            let _ = handle.with(|engine| engine.abandon(scoped, false));
            scoped.clear();
        }
    }
}
