//! Receives, claims and streams, none of which loses a message by being dropped.
#![forbid(unsafe_code)]

use std::future::poll_fn;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures_core::Stream;

use super::AsyncEndpoint;
use super::driver::{no_driver, yield_in};
use crate::endpoint::probe::claim_in;
use crate::engine::{Attempt, Held, Hub, Landing, OpId, Tasks};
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
        mut buffer: Vec<T>,
    ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send {
        let mut receive = Receive::new(self, from.into(), tags.into());
        poll_fn(
            #[inline(always)]
            move |cx| match ready!(receive.poll_whole(cx, &mut buffer)) {
                Some(status) => Poll::Ready(Ok((take(&mut buffer), status))),
                None => receive.poll_into(cx, &mut buffer).map_ok(|it| (take(&mut buffer), it)),
            },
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
        let mut receive = Receive::new(self, from.into(), tags.into());
        poll_fn(move |cx| {
            ready!(receive.begin(cx));
            receive.poll(cx, Tasks::claim).map(|it| claim_in(Some(it?)).ok_or(Error::Cancelled))
        })
    }

    /// As [`Endpoint::try_probe`](crate::Endpoint::try_probe).
    pub fn try_probe<'a>(
        &self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Status>> {
        Ok(self.look(from.into(), tags.into(), Landing::PROBE)?.map(|(_, status)| status))
    }

    /// As [`Endpoint::try_claim`](crate::Endpoint::try_claim).
    pub fn try_claim<'a>(
        &self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<Option<Claim>> {
        self.look(from.into(), tags.into(), Landing::CLAIM).map(claim_in)
    }

    fn look(
        &self,
        from: Source<'_>,
        tags: Tags,
        landing: Landing,
    ) -> Result<Option<(Held, Status)>> {
        let from = from.select(tags, self.size())?;
        self.0.hub.with(|tasks| tasks.look(&from, landing))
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
struct Receive<'a> {
    hub: &'a Hub<Tasks>,
    from: Result<Selector<'a>, Box<Error>>,
    /// The operation of the receive that is under way, if it has needed one.
    id: OpId,
    key: Option<usize>,
}

impl<'a> Receive<'a> {
    #[inline(always)]
    fn new(ep: &'a AsyncEndpoint, from: Source<'a>, tags: Tags) -> Self {
        Self {
            hub: &ep.0.hub,
            from: from.select(tags, ep.size()).map_err(Box::new),
            id: OpId::NONE,
            key: None,
        }
    }

    /// The first step of every poll, and the only one for a message that comes whole. Anything else
    /// gives `None`, and is left to [`poll_into`](Self::poll_into).
    #[inline(always)]
    fn poll_whole<T: Pod>(
        &mut self,
        cx: &Context<'_>,
        buffer: &mut Vec<T>,
    ) -> Poll<Option<Status>> {
        if self.id != OpId::NONE {
            return self.poll_reserved(cx, buffer);
        }
        let Ok(from) = &self.from else { return Poll::Ready(None) };
        match self.hub.with(
            #[inline(always)]
            |tasks| tasks.recv_at_once(from, buffer),
        ) {
            Some(status) => Poll::Ready(Some(status)),
            None => self.begin(cx).map(|()| None),
        }
    }

    #[inline(never)]
    fn poll_reserved<T: Pod>(
        &mut self,
        cx: &Context<'_>,
        buffer: &mut Vec<T>,
    ) -> Poll<Option<Status>> {
        self.hub.resume(
            &mut self.key,
            cx,
            #[inline(always)]
            |tasks| tasks.recv_reserved(&mut self.id, buffer),
        )
    }

    /// Posts the receive, unless it has been. Ready if [`poll`](Self::poll) may have an outcome.
    #[inline(never)]
    fn begin(&mut self, cx: &Context<'_>) -> Poll<()> {
        let Self { hub, from: Ok(from), id: id @ OpId::NONE, key } = self else {
            return Poll::Ready(());
        };
        let must_yield = ready!(hub.wait(
            key,
            cx,
            #[inline(always)]
            |tasks| {
                if tasks.must_yield() { Ok(true) } else { tasks.reserve(id, from).map(|()| false) }
            }
        ));
        if must_yield == Ok(true) { yield_in(cx) } else { Poll::Ready(()) }
    }

    #[inline(never)]
    fn poll_into<T: Pod + Send>(
        &mut self,
        cx: &Context<'_>,
        buffer: &mut Vec<T>,
    ) -> Poll<Result<Status>> {
        self.poll(cx, |tasks, id, from| tasks.recv(id, from, buffer))
    }

    #[inline(always)]
    fn poll<R>(
        &mut self,
        cx: &Context<'_>,
        mut attempt: impl FnMut(&mut Tasks, &mut OpId, &Selector<'_>) -> Attempt<R>,
    ) -> Poll<Result<R>> {
        let Self { hub, from, id, key } = self;
        let from = from.as_ref().map_err(|error| Error::clone(error))?;
        hub.poll(key, cx, |tasks| attempt(tasks, id, from)).map(|it| it.unwrap_or_else(no_driver))
    }
}

impl Drop for Receive<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.id != OpId::NONE {
            self.hub.give_up(&mut self.key, |tasks| tasks.give_back(self.id));
        }
    }
}

/// A stream of what `read` makes of each message.
pub(in crate::endpoint) struct Messages<'a, T, R> {
    /// Absent once the stream has ended.
    receive: Option<Receive<'a>>,
    buffer: Vec<T>,
    read: fn(&mut Vec<T>, Status) -> Result<R>,
}

impl<'a, T, R> Messages<'a, T, R> {
    pub fn new(
        ep: &'a AsyncEndpoint,
        from: Source<'a>,
        tags: Tags,
        read: fn(&mut Vec<T>, Status) -> Result<R>,
    ) -> Self {
        Self { receive: Some(Receive::new(ep, from, tags)), buffer: Vec::new(), read }
    }
}

/// Nothing in it is pinned.
impl<T, R> Unpin for Messages<'_, T, R> {}

impl<T: Pod + Send, R> Stream for Messages<'_, T, R> {
    type Item = Result<R>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        let this = self.get_mut();
        let Some(receive) = &mut this.receive else { return Poll::Ready(None) };
        if let Some(status) = ready!(receive.poll_whole(cx, &mut this.buffer)) {
            return Poll::Ready(Some((this.read)(&mut this.buffer, status)));
        }
        let error = match ready!(receive.poll_into(cx, &mut this.buffer)) {
            Ok(status) => return Poll::Ready(Some((this.read)(&mut this.buffer, status))),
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
