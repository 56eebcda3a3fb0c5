//! Receives, claims and streams, none of which loses a message by being dropped.

use std::future::poll_fn;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures_core::Stream;

use super::AsyncEndpoint;
use super::driver::yield_in;
use crate::buffer::Region;
use crate::endpoint::probe::claim_in;
use crate::engine::{Engine, Held, OpId, Orphaned, Shared, Target};
use crate::group::Selector;
use crate::{Claim, Error, Result, Source, Status, Tags};

impl AsyncEndpoint {
    /// Receives the next message into `buffer`, which shrinks or grows to the message's length.
    /// This allocates nothing if the buffer has the capacity.
    ///
    /// From any source, it ends with an error for a peer's failure, as [`Endpoint::recv`] does.
    ///
    /// [`Endpoint::recv`]: crate::Endpoint::recv
    #[inline(always)]
    pub fn recv<'a, T: Pod + Send>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send {
        let mut receive = Receive::new(self, from.into(), tags.into(), buffer);
        poll_fn(
            #[inline(always)]
            move |cx| receive.poll_message(cx).map_ok(|status| (take(&mut receive.buffer), status)),
        )
    }

    /// As [`recv`](Self::recv), into a new vector.
    #[inline]
    pub fn recv_vec<'a, T: Pod + Send>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send {
        self.recv(from, tags, Vec::new())
    }

    /// As [`Endpoint::claim`](crate::Endpoint::claim).
    pub fn claim<'a>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Future<Output = Result<Claim>> + Send {
        let mut receive = Receive::new(self, from.into(), tags.into(), Vec::<u8>::new());
        poll_fn(move |cx| {
            receive.poll(cx, Target::CLAIM).map(|it| claim_in(Some(it?)).ok_or(Error::Cancelled))
        })
    }

    /// As [`Endpoint::try_probe`](crate::Endpoint::try_probe).
    pub fn try_probe<'a>(
        &self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        Ok(self.look(from.into(), tags.into(), Target::PROBE)?.map(|(_, status)| status))
    }

    /// As [`Endpoint::try_claim`](crate::Endpoint::try_claim).
    pub fn try_claim<'a>(
        &self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Claim>> {
        self.look(from.into(), tags.into(), Target::CLAIM).map(claim_in)
    }

    fn look(&self, from: Source<'_>, tags: Tags, target: Target) -> Result<Option<(Held, Status)>> {
        let from = from.select(tags, self.size())?;
        let look = |engine: &mut Engine| {
            let id = engine.look_for(&from).then(|| engine.post_recv(&from, target))?;
            Some(engine.protocol.collect(id, true).expect("it has an answer").outcome)
        };
        self.0.shared.with(look)?.transpose()
    }

    /// Every message that matches, each source's in order. Those that the stream has not given yet
    /// stay queued, so a slow reader slows its senders. Once a poll has found nothing, the stream is
    /// a pending receive, and gets the next message even if that poll's own future is dropped.
    ///
    /// From one rank, it ends when that has closed, and after an error if it has failed. From any
    /// source, it gives an error for each peer that fails, and goes on. It also ends after
    /// [`Error::ItemSize`].
    pub fn messages<'a, T: Pod + Send>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Stream<Item = Result<(Vec<T>, Status)>> + Send + Unpin {
        Messages::new(self, from.into(), tags.into(), |buffer, status| Ok((take(buffer), status)))
    }
}

/// One receive after another, for the same messages.
struct Receive<'a, T: Pod + Send> {
    shared: &'a Shared,
    from: Result<Selector<'a>, Box<Error>>,
    /// The receive that is under way. It may write to all of the buffer's capacity.
    id: OpId,
    buffer: Vec<T>,
}

impl<'a, T: Pod + Send> Receive<'a, T> {
    #[inline(always)]
    fn new(ep: &'a AsyncEndpoint, from: Source<'a>, tags: Tags, buffer: Vec<T>) -> Self {
        let from = from.select(tags, ep.size()).map_err(Box::new);
        Self { shared: &ep.0.shared, from, id: OpId::NONE, buffer }
    }

    /// Once it is ready, the buffer is the message.
    #[inline(always)]
    fn poll_message(&mut self, cx: &Context<'_>) -> Poll<Result<Status>> {
        let room =
            std::ptr::slice_from_raw_parts_mut(self.buffer.as_mut_ptr(), self.buffer.capacity());
        // SAFETY: the vector is left alone until the receive has ended, and a drop gives it to the engine.
        let target = Target::buffer_or_vector::<T>(unsafe { Region::of_mut(room) });
        let (held, status) = ready!(self.poll(cx, target))?;
        if matches!(held, Held::Nothing) {
            // SAFETY: a receive that has no vector of its own has stored that many items in this one.
            unsafe { self.buffer.set_len(status.len / size_of::<T>().max(1)) };
        } else {
            self.buffer = held.into_vec();
        }
        Poll::Ready(Ok(status))
    }

    /// Posts the receive, unless it has been, and collects it if it has finished.
    #[inline(always)]
    fn poll(&mut self, cx: &Context<'_>, target: Target) -> Poll<Result<(Held, Status)>> {
        if self.id == OpId::NONE {
            let from = self.from.as_ref().map_err(|error| Error::clone(error))?;
            let posted = self.shared.with(
                #[inline(always)]
                |engine| {
                    // It is posted even if it must yield, or a later receive could overtake it.
                    let (id, must_yield) = (engine.post_recv(from, target), engine.must_yield());
                    let status = if must_yield { None } else { engine.collect_at_once(id) };
                    status.ok_or((id, must_yield))
                },
            );
            let must_yield;
            match posted? {
                Ok(status) => return Poll::Ready(Ok((Held::Nothing, status))),
                Err(waiting) => (self.id, must_yield) = waiting,
            }
            if must_yield {
                return yield_in(cx);
            }
        }
        self.shared.poll(&mut self.id, cx.waker())
    }

    #[inline(never)]
    fn give_up(&mut self) {
        let buffer = Orphaned::Vector(Box::new(take(&mut self.buffer)));
        self.shared.give_up(self.id, |engine| engine.detach(self.id, buffer));
    }
}

impl<T: Pod + Send> Drop for Receive<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.id != OpId::NONE {
            self.give_up();
        }
    }
}

/// A stream of what `read` makes of each message.
pub(in crate::endpoint) struct Messages<'a, T: Pod + Send, R> {
    /// Absent once the stream has ended.
    receive: Option<Receive<'a, T>>,
    read: fn(&mut Vec<T>, Status) -> Result<R>,
}

impl<'a, T: Pod + Send, R> Messages<'a, T, R> {
    pub fn new(
        ep: &'a AsyncEndpoint,
        from: Source<'a>,
        tags: Tags,
        read: fn(&mut Vec<T>, Status) -> Result<R>,
    ) -> Self {
        Self { receive: Some(Receive::new(ep, from, tags, Vec::new())), read }
    }
}

/// Nothing in it is pinned.
impl<T: Pod + Send, R> Unpin for Messages<'_, T, R> {}

impl<T: Pod + Send, R> Stream for Messages<'_, T, R> {
    type Item = Result<R>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        let this = self.get_mut();
        let Some(receive) = &mut this.receive else { return Poll::Ready(None) };
        let error = match ready!(receive.poll_message(cx)) {
            Ok(status) => return Poll::Ready(Some((this.read)(&mut receive.buffer, status))),
            Err(error) => error,
        };
        let is_any = receive.from.as_ref().is_ok_and(|from| from.pattern.source.is_none());
        let (goes_on, is_shown) = match error {
            Error::Withdrawn { .. } => (true, true),
            Error::PeerFailed(_) => (is_any, true),
            Error::PeerClosed { .. } => (is_any, is_any),
            _ => (false, true),
        };
        this.receive.take_if(|_| !goes_on);
        Poll::Ready(is_shown.then_some(Err(error)))
    }
}
