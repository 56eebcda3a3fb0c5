//! Calls that return once their buffer is free again.
//!
//! Each makes a region of a borrowed buffer, and [`Endpoint::finish`] ends its operation before the
//! call returns or unwinds.

use std::any::Any;
use std::ops::ControlFlow;

use bytemuck::Pod;

use super::Endpoint;
use crate::buffer::Region;
use crate::protocol::{Held, Label, Mode, OpId, Protocol, Selector, Target};
use crate::{Peer, Rank, RecvBuffer, Result, SendBuffer, Source, Status, Tag, Tags};

/// A send whose destination has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing {
    pub to: Rank,
    /// This rank, as the destination knows it.
    pub shown: Rank,
    pub label: Label,
}

impl Outgoing {
    #[inline]
    pub fn status(&self) -> Status {
        Status { source: self.shown, tag: self.label.tag, len: self.label.len }
    }
}

impl Endpoint {
    /// Sends `data`, and returns once it may be changed and needs nothing more of this rank.
    ///
    /// A short message completes without its receive. One over the eager limit, or one for which
    /// the receiver's budget has no room, waits for it.
    #[inline(always)]
    pub fn send<'a, B: SendBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &B,
    ) -> Result<()> {
        // SAFETY: `data` is borrowed until this call returns, and the operation ends before that.
        let payload = unsafe { data.readable() };
        let to = to.into();
        let outgoing = self.address(to, tag, payload.len())?;
        if self.send_express(&outgoing, &payload) {
            return Ok(());
        }
        self.send_in_mode(to, tag, data, Mode::Standard)
    }

    /// Starts again from the caller's arguments, so that the fast path need not store its own.
    #[inline(never)]
    fn send_in_mode<B: SendBuffer + ?Sized>(
        &mut self,
        to: Peer<'_>,
        tag: Tag,
        data: &B,
        mode: Mode,
    ) -> Result<()> {
        // SAFETY: as in `send`.
        let payload = unsafe { data.readable() };
        let outgoing = self.address(to, tag, payload.len())?;
        self.send_and_wait(outgoing, mode, (payload, Held::Nothing))
    }

    /// Sends `data`, and returns only once a receive has matched it.
    pub fn ssend<'a, B: SendBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &B,
    ) -> Result<()> {
        self.send_in_mode(to.into(), tag, data, Mode::Synchronous)
    }

    /// Receives the oldest message that matches into the start of `buffer`.
    ///
    /// # Errors
    /// [`Truncated`](crate::Error::Truncated) if the message is longer than the buffer, and
    /// [`ItemSize`](crate::Error::ItemSize) if it is no whole number of items. A receive from any
    /// source reports each peer's failure once, and may then be repeated.
    #[inline(always)]
    pub fn recv<'a, B: RecvBuffer + ?Sized>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: &mut B,
    ) -> Result<Status> {
        // SAFETY: `buffer` is borrowed until this call returns, and the operation ends before that.
        let region = unsafe { buffer.writable() };
        let (from, tags) = (from.into(), tags.into());
        let selector = from.select(tags, self.size)?;
        if let Some(engine) = self.sole()
            && let Some(status) = engine.receive_express(&selector, &region)
        {
            return Ok(status);
        }
        self.post_and_wait(from, tags, buffer)
    }

    /// Like [`send_in_mode`](Self::send_in_mode), it starts again from the caller's arguments.
    #[inline(never)]
    fn post_and_wait<B: RecvBuffer + ?Sized>(
        &mut self,
        from: Source<'_>,
        tags: Tags,
        buffer: &mut B,
    ) -> Result<Status> {
        // SAFETY: as in `recv`.
        self.receive_and_wait(from.select(tags, self.size)?, unsafe { buffer.writable() })
    }

    /// Receives a message of any length into a new vector.
    pub fn recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<(Vec<T>, Status)> {
        let target = Target::Fresh(allocate::<T>);
        let (held, status) = self.receive_held::<T>(from.into(), tags.into(), target)?;
        Ok((held.into_vec(), status))
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other. Returns the
    /// receive's status. If the send fails, a receive that has not matched yet is cancelled.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// let (rank, size) = (ep.rank().0, ep.size());
    /// let (right, left) = (Rank((rank + 1) % size), Rank((rank + size - 1) % size));
    /// let mut from_left = 0u32;
    /// ep.send_recv(right, Tag(0), &rank, left, Tag(0), &mut from_left)?;
    /// assert_eq!(from_left, left.0);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn send_recv<'a, S: SendBuffer + ?Sized, R: RecvBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &S,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: &mut R,
    ) -> Result<Status> {
        let to = to.into();
        to.resolve(self.size)?;
        self.scope(|scope| {
            let received = scope.recv(from, tags, buffer)?;
            let sent = scope.send(to, tag, data)?;
            match scope.conclude(sent) {
                // The awaited message may be the answer to the one that failed.
                Err(error) if scope.cancel(received)? => Err(error),
                sent => scope.conclude(received).and_then(|status| sent.map(|_| status)),
            }
        })
    }

    #[inline(always)]
    pub(crate) fn address(&self, to: Peer<'_>, tag: Tag, len: usize) -> Result<Outgoing> {
        let (context, rank) = to.resolve(self.size)?;
        Ok(Outgoing { to: rank, shown: to.sees(self.rank), label: Label { context, tag, len } })
    }

    #[inline(always)]
    pub(crate) fn send_express(&mut self, outgoing: &Outgoing, payload: &Region) -> bool {
        let Some(engine) = self.sole() else { return false };
        engine.send_express(outgoing.to, outgoing.label, payload)
    }

    #[inline(never)]
    pub(crate) fn post_send(
        &mut self,
        outgoing: Outgoing,
        mode: Mode,
        payload: (Region, Held),
    ) -> Result<OpId> {
        Ok(self.engine()?.send((outgoing.to, outgoing.shown), outgoing.label, mode, payload))
    }

    #[inline(never)]
    pub(crate) fn send_and_wait(
        &mut self,
        outgoing: Outgoing,
        mode: Mode,
        payload: (Region, Held),
    ) -> Result<()> {
        let id = self.post_send(outgoing, mode, payload)?;
        self.finish(id, "in a send", Protocol::collect).map(drop)
    }

    #[inline(never)]
    pub(crate) fn receive_and_wait(
        &mut self,
        selector: Selector<'_>,
        buffer: Region,
    ) -> Result<Status> {
        match self.start_receive(&selector, buffer)? {
            ControlFlow::Break(status) => Ok(status),
            ControlFlow::Continue(id) => self.finish(id, "in a receive", Protocol::collect),
        }
    }

    /// Receives a message that is waiting, or else starts an operation.
    #[inline(always)]
    pub(super) fn start_receive(
        &mut self,
        selector: &Selector<'_>,
        buffer: Region,
    ) -> Result<ControlFlow<Status, OpId>> {
        let mut engine = self.engine()?;
        Ok(match engine.receive_waiting(selector, &buffer) {
            Some(status) => ControlFlow::Break(status),
            None => ControlFlow::Continue(engine.receive(selector, buffer, Target::Buffer)),
        })
    }

    pub(super) fn receive_held<T>(
        &mut self,
        from: Source<'_>,
        tags: Tags,
        target: Target,
    ) -> Result<(Held, Status)> {
        let selector = from.select(tags, self.size)?;
        let id = self.engine()?.receive(&selector, Region::for_items::<T>(), target);
        self.finish(id, "in a receive", Protocol::collect_held)
    }
}

/// A vector for a message of `len` bytes, and the region that fills it.
pub(crate) fn allocate<T: Pod + Send>(len: usize) -> Option<(Box<dyn Any + Send>, Region)> {
    let count = len.checked_div(size_of::<T>()).unwrap_or(0);
    let mut vector = Box::new(bytemuck::try_zeroed_vec::<T>(count).ok()?);
    // SAFETY: the operation owns the vector, and gives it up only once it has finished.
    let region = unsafe { Region::of_mut(&mut vector) };
    Some((vector, region))
}
