//! The endpoint for async programs.

mod driver;
mod group;
mod receive;
mod started;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
pub use driver::Driver;
#[cfg(feature = "serde")]
pub(super) use receive::Messages;

use super::Endpoint;
use crate::buffer::Region;
use crate::engine::{Handle, Hub, Landing, Mode, Tasks};
use crate::{Failure, Group, Peer, Rank, Result, Snapshot, Source, Status, Tag, Tags};

/// An [`Endpoint`] whose calls are futures. They own their buffers, are `Send`, and work on any
/// executor, which must also run the endpoint's [`Driver`].
///
/// Clones are the same endpoint, which closes with the last of them.
///
/// | future | starts | if it is dropped |
/// |---|---|---|
/// | a send, or a collective | when it is made | it goes on, and [`flush`](Self::flush) or [`close`](Self::close) reports a send that failed |
/// | a receive, a claim, or a stream | when it is first polled | its message stays queued, in its place, even if it had matched |
/// | a probe, or a flush | when it is made | nothing is changed |
#[derive(Clone)]
pub struct AsyncEndpoint(Arc<Owner>);

/// Closes the endpoint, which the driver's share of the hub must not keep open.
struct Owner {
    hub: Arc<Hub<Tasks>>,
    world: Group,
}

impl Endpoint {
    /// Makes this endpoint async. Nothing that waits moves unless the [`Driver`] runs.
    ///
    /// Other [shared](Self::share) handles go on as before, and only they run callbacks.
    pub fn into_async(mut self) -> Result<(AsyncEndpoint, Driver)> {
        let descriptor = self.descriptor()?;
        let hub = Arc::new(Hub::new(Tasks::new(self.handle)?));
        let driver = Driver::new(hub.clone(), descriptor);
        Ok((AsyncEndpoint(Arc::new(Owner { hub, world: self.world })), driver))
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
            |handle: &mut Handle, data: &mut Vec<T>| {
                let to = to.address(tag, handle.rank(), handle.size())?;
                // SAFETY: a started operation keeps its vector alive and unchanged until it ends.
                handle.post_send(&to, &unsafe { Region::of(data) }, mode)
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
        self.start(0, (), |handle, ()| handle.post(&from?, Landing::PROBE), |(), status| status)
    }

    /// As [`Endpoint::failures`].
    pub fn failures(&self) -> Result<Vec<Failure>> {
        self.0.hub.with(|tasks| tasks.failures())
    }

    /// As [`Endpoint::snapshot`].
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.0.hub.with(|tasks| tasks.handle().with(|engine| engine.snapshot()))
    }

    /// As [`Endpoint::flush`], for the sends that were made before this call.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send {
        let flush =
            self.start_with(0, (), |tasks, ()| tasks.start_flush(&self.0.world), |(), _| ());
        async { flush.await.and_then(|()| self.0.hub.with(Tasks::take_undelivered)) }
    }

    /// A blocking handle to the same endpoint, for a thread of its own. It has the calls that are
    /// no futures, such as [`loan`](Endpoint::loan) and [`subscribe`](Endpoint::subscribe).
    pub fn share(&self) -> Result<Endpoint> {
        Ok(Endpoint::over(self.world(), self.0.hub.with(|tasks| tasks.handle().share())?))
    }

    /// Gives up this clone. With the last it is [`Endpoint::close`], and the driver ends.
    ///
    /// Like dropping the last clone, that blocks the thread while sends are still to be delivered,
    /// and ends collectives that have not finished. A [`flush`](Self::flush) waits for the sends
    /// without blocking.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.0).map_or(Ok(()), |owner| owner.close())
    }
}

impl Owner {
    fn close(&self) -> Result<()> {
        let handle = self.hub.with(Tasks::take_handle);
        self.hub.summon();
        handle.map_or(Ok(()), |mut handle| handle.close())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut it = f.debug_struct("AsyncEndpoint");
        it.field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
