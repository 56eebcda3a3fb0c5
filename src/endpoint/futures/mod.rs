//! The endpoint for async programs.

mod driver;
mod group;
#[cfg(feature = "tokio")]
mod on_tokio;
mod receive;
mod started;

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
pub use driver::Driver;
#[cfg(feature = "serde")]
pub(super) use receive::Messages;

use super::Endpoint;
use crate::buffer::Region;
use crate::engine::{Engine, Handle, Mode, OpId, Shared, Target};
use crate::{Failure, Group, Peer, Rank, Result, Snapshot, Source, Status, Tag, Tags};

/// An [`Endpoint`] whose calls are futures. They own their buffers, are `Send`, and work on any
/// executor, which must also run the endpoint's [`Driver`].
///
/// Clones are the same endpoint, which closes with the last of them.
///
/// | future | starts | if it is dropped |
/// |---|---|---|
/// | a send, or a collective | when it is made | it goes on, and [`flush`](Self::flush) or [`close`](Self::close) reports a send that failed |
/// | a receive, a claim, or a stream | when it is first polled | it takes no message, even if it had matched one |
/// | a probe, or a flush | when it is made | nothing is changed |
#[derive(Clone)]
pub struct AsyncEndpoint(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    /// Keeps the endpoint open, which the driver's share of the lock does not. Only closing uses it.
    handle: Mutex<Handle>,
    world: Group,
}

impl Endpoint {
    /// Makes this endpoint async. Nothing that waits moves unless the [`Driver`] runs.
    ///
    /// Other [shared](Self::share) handles go on as before, and only they run callbacks.
    pub fn into_async(mut self) -> Result<(AsyncEndpoint, Driver)> {
        let descriptor = self.descriptor()?;
        let owner = self.handle.with(Engine::begin_tasks)??;
        let shared = self.handle.put_under_lock()?.clone();
        let driver = Driver { shared: shared.clone(), owner, descriptor };
        let owner = Owner { shared, handle: self.handle.into(), world: self.world };
        Ok((AsyncEndpoint(Arc::new(owner)), driver))
    }
}

impl AsyncEndpoint {
    /// This process's rank in the job.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.world.rank()
    }

    /// How many ranks the job has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.world.size()
    }

    /// The group of all ranks.
    pub fn world(&self) -> Group {
        self.0.world.clone()
    }

    /// As [`Endpoint::send`], and gives the buffer back.
    #[inline(always)]
    pub fn send<'a, T: Pod + Send, P: Into<Peer<'a>>>(
        &self,
        to: P,
        tag: Tag,
        data: Vec<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<'_, T, P> {
        self.send_in_mode(to.into(), tag, data, Mode::Standard)
    }

    /// As [`Endpoint::ssend`], and gives the buffer back.
    pub fn ssend<'a, T: Pod + Send, P: Into<Peer<'a>>>(
        &self,
        to: P,
        tag: Tag,
        data: Vec<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<'_, T, P> {
        self.send_in_mode(to.into(), tag, data, Mode::Synchronous)
    }

    #[inline(always)]
    pub(super) fn send_in_mode<T: Pod + Send>(
        &self,
        to: Peer<'_>,
        tag: Tag,
        data: Vec<T>,
        mode: Mode,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<'_, T> {
        self.start(
            size_of_val(&data[..]),
            data,
            #[inline(always)]
            |engine: &mut Engine, data: &mut Vec<T>| {
                let to = to.address(tag, self.rank(), self.size())?;
                // SAFETY: a started operation keeps its vector alive and unchanged until it ends.
                Ok(engine.post_send(&to, &unsafe { Region::of(data) }, mode))
            },
            |data, _| data,
        )
    }

    /// As [`Endpoint::probe`].
    pub fn probe<'a>(
        &'a self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> impl Future<Output = Result<Status>> + Send {
        let from = from.into().select(tags.into(), self.size());
        self.start(
            0,
            (),
            |engine, ()| Ok(engine.post_recv(&from?, Target::PROBE)),
            |(), status| status,
        )
    }

    /// As [`Endpoint::failures`].
    pub fn failures(&self) -> Result<Vec<Failure>> {
        self.0.shared.with(Engine::failures)
    }

    /// As [`Endpoint::snapshot`].
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.0.shared.with(|engine| engine.snapshot())
    }

    /// As [`Endpoint::flush`], for the sends that were made before this call.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send {
        let shared = &*self.0.shared;
        let mut flush = Flush { shared, id: shared.with(Engine::start_flush).unwrap_or_default() };
        async move {
            let flush = &mut flush;
            if flush.id != OpId::NONE {
                poll_fn(|cx| shared.poll(&mut flush.id, cx.waker())).await?;
            }
            shared.with(|engine| engine.protocol.take_undelivered())?
        }
    }

    /// A blocking handle to the same endpoint, for a thread of its own. It has the calls that are
    /// no futures, such as [`loan`](Endpoint::loan) and [`subscribe`](Endpoint::subscribe).
    pub fn share(&self) -> Result<Endpoint> {
        Ok(Endpoint::over(self.world(), Handle::join(&self.0.shared)?))
    }

    /// Gives up this clone. With the last it is [`Endpoint::close`], and the driver ends.
    ///
    /// Like dropping the last clone, that blocks the thread while sends are still to be delivered,
    /// and ends collectives that have not finished. [`shutdown`](Self::shutdown) does not block.
    pub fn close(self) -> Result<()> {
        self.into_last().map_or(Ok(()), |mut owner| owner.handle().close())
    }

    /// As [`close`](Self::close), but the thread runs other tasks while the sends are delivered.
    /// If this future is dropped, or the driver is, the rest is done as `close` does it.
    pub async fn shutdown(self) -> Result<()> {
        let Some(mut owner) = self.into_last() else { return Ok(()) };
        let begin = |engine: &mut Engine| engine.has_only_tasks().then(|| engine.begin_close());
        if let Some(mut id) = owner.shared.with(begin)? {
            let _ = poll_fn(|cx| owner.shared.poll(&mut id, cx.waker())).await;
        }
        owner.handle().close()
    }

    fn into_last(self) -> Option<Owner> {
        let owner = self.0.clone();
        drop(self);
        Arc::into_inner(owner)
    }
}

impl Drop for AsyncEndpoint {
    fn drop(&mut self) {
        self.0.shared.signals.is_dropped_by_panic();
    }
}

impl Owner {
    /// Ends the driver, and gives the handle to close.
    fn handle(&mut self) -> &mut Handle {
        let handle = self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = handle.with(Engine::end_tasks);
        handle
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle();
    }
}

/// Forgets a flush whose future is dropped.
struct Flush<'a> {
    shared: &'a Shared,
    id: OpId,
}

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        if self.id != OpId::NONE {
            self.shared.give_up(self.id, |engine| engine.give_up(self.id));
        }
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut it = f.debug_struct("AsyncEndpoint");
        it.field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
