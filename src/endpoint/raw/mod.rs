//! For bindings to other languages, whose buffers the compiler can neither type nor keep borrowed.
//!
//! | to | use |
//! |---|---|
//! | describe an array whose strides are known at run time | [`Memory`] |
//! | start an operation on memory that the caller keeps alive | [`Endpoint::start_raw`], [`Endpoint::start_raw_recv`], [`Request::drop_with`] |
//! | choose a collective and its operation at run time | [`Call`], [`Operation`], [`ItemType`] |
//! | reduce by a function of the other language | [`Endpoint::collective_combining`] |
//! | count a collective whose arguments the binding refuses | [`Turn`], [`Endpoint::forfeit`] |
//! | gather or spread messages of any length | [`Endpoint::collective_of_messages`] |
//! | release a lock during a wait, or interrupt it | [`Endpoint::set_wait_hook`] |
//! | spin for a request before releasing that lock | [`Endpoint::test_soon`], [`Endpoint::succeeds_soon`] |
//! | trade boxes of an array with neighbours | with the feature `ndarray`, `Faces` |
//! | wait for something that is no operation | [`Endpoint::wait_until`] |
//! | give up a receive that may have matched | [`Endpoint::put_back`] |
//! | go on referring to a loan that has been sent | [`Endpoint::pin`] |
//! | leave as a failed rank | [`Endpoint::abort`] |

mod collective;
mod condition;
#[cfg(feature = "ndarray")]
mod faces;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use collective::{Call, Collective};
#[cfg(feature = "ndarray")]
pub use faces::Faces;

use super::blocking::select;
use super::{Endpoint, Loan, Request, Scope, Ticket, View};
pub use crate::buffer::Memory;
pub use crate::collective::{ItemType, Operation, Operator, Turn};
use crate::engine::{Handle, Target};
pub use crate::transport::loans::Pin;
use crate::{Error, RecvBuffer, Result, Source, Status, Tags};

/// A handle whose wait is paused for its [hook](Endpoint::set_wait_hook).
pub struct Paused<'a> {
    handle: &'a mut Handle,
    is_over: bool,
}

impl Paused<'_> {
    /// Whether this is a blocking receive that is about to return, unless the hook ends it.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// As [`Endpoint::share`].
    ///
    /// # Safety
    /// If the wait is in a reduction, any thread may call its operation.
    pub unsafe fn share(&mut self) -> Result<Endpoint> {
        Endpoint::first(self.handle.share()?)
    }
}

impl Endpoint {
    /// Gives a request for the one operation that `start` starts, and does not wait for it.
    ///
    /// # Safety
    /// `start` starts just the operation whose ticket it returns, or fails and starts none. What that
    /// borrows stays as it is until the request has [finished](Request::buffer), or the endpoint has
    /// closed, or its owner has been given to [`Request::drop_with`].
    #[inline]
    pub unsafe fn start_raw<'buffers>(
        &mut self,
        start: impl FnOnce(&mut Scope<'_, 'buffers>) -> Result<Ticket>,
    ) -> Result<Request<u8>> {
        let Ticket { id, status, .. } =
            self.scope(|scope| start(scope).inspect(|_| scope.endpoint.scoped.clear()))?;
        Ok(Request::new(&mut self.handle, Ok((id, status)), Vec::new()))
    }

    /// Starts a receive into `memory`, which it leaves alone until the next call on the endpoint.
    ///
    /// In `request = start_recv(buffer)`, many languages drop the old request only after the new one
    /// has started. If both have one buffer, the old one's message is then still there to be put back.
    ///
    /// # Safety
    /// As for [`start_raw`](Self::start_raw), with `memory` as what the operation borrows.
    #[inline]
    pub unsafe fn start_raw_recv<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        memory: &mut (impl RecvBuffer + ?Sized),
    ) -> Result<Request<u8>> {
        let from = select(&self.handle, from, tags)?;
        // SAFETY: the caller's promise.
        let target = Target::buffer(unsafe { memory.writable() });
        let id = self.handle.with(|engine| engine.post_recv_deferred(&from, target))?;
        Ok(Request::new(&mut self.handle, Ok((id, Status::default())), Vec::new()))
    }

    /// As [`test`](Self::test), but it first spins for a moment, as a wait does before it calls the
    /// [hook](Self::set_wait_hook).
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// let mut receive = ep.start_recv(Rank(0), Tag(0), vec![0u8; 8]);
    /// assert!(!ep.succeeds_soon(&receive)? && ep.test_soon(&mut receive)?.is_none());
    /// ep.send(Rank(0), Tag(0), b"here")?;
    /// assert!(ep.succeeds_soon(&receive)? && receive.buffer().is_none());
    /// assert_eq!(ep.test_soon(&mut receive)?.map(|status| status.len), Some(4));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn test_soon(&mut self, request: &mut Request<u8>) -> Result<Option<Status>> {
        self.spin_and_wait(request, None, Some(Duration::ZERO))
    }

    /// Spins as [`test_soon`](Self::test_soon) does, and says whether `request` has finished without an
    /// error. It does not take the outcome, so a receive can still be [put back](Self::put_back).
    #[inline]
    pub fn succeeds_soon(&mut self, request: impl AsRef<Ticket>) -> Result<bool> {
        let id = request.as_ref().id_in(&self.handle)?;
        self.handle.succeeds_soon(id)
    }

    /// Whether a wait for `request` would return at once. If not, `waker` is woken when it would.
    /// It does not poll.
    pub fn wake_when_ready(&mut self, request: impl AsRef<Ticket>, waker: &Waker) -> Result<bool> {
        let id = request.as_ref().id_in(&self.handle)?;
        self.handle.wake_when_ready(id, waker)
    }

    /// Gives up a receive as dropping its request would, but frees its buffer at once, and says whether
    /// that was possible. It is, unless a wait has given the outcome, or the message is truncated.
    /// The buffer may hold some of the message. A synchronous send that it has matched still completes.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Error, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// ep.send(Rank(0), Tag(0), b"first")?;
    /// ep.send(Rank(0), Tag(0), b"second")?;
    /// let mut receive = ep.start_recv(Rank(0), Tag(0), vec![0u8; 8]);
    /// assert!(!ep.cancel(&receive)? && ep.put_back(&mut receive)?);
    /// assert_eq!(ep.wait(&mut receive), Err(Error::Cancelled));
    /// assert_eq!(ep.recv_vec::<u8>(Rank(0), Tag(0))?.0, b"first");
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn put_back(&mut self, receive: &mut Request<u8>) -> Result<bool> {
        let id = receive.ticket().id_in(&self.handle)?;
        let is_back = receive.buffer().is_none() && self.handle.put_back(id)?;
        if is_back {
            let _ = receive.settle(&mut self.handle, Err(Error::Cancelled));
        }
        Ok(is_back)
    }

    /// As [`recv_view`](Self::recv_view), for items of `item` bytes.
    pub fn recv_view_of<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        item: usize,
    ) -> Result<View<u8>> {
        let (from, target) = (select(&self.handle, from, tags)?, Target::view::<u8>());
        self.handle.recv_held(&from, target.with_item(item)).map(View::new)
    }

    /// Keeps a loan's memory mapped, and from being lent again, for as long as the pin lasts.
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let mut loan = ep.loan::<u8>(1 << 20)?;
    /// loan.fill(7);
    /// let (_pin, memory) = (ep.pin(&loan)?, loan.as_ptr());
    /// drop(loan);
    /// ep.loan::<u8>(1 << 20)?.fill(0);
    /// assert_eq!(unsafe { *memory }, 7);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn pin<T>(&mut self, loan: &Loan<T>) -> Result<Pin> {
        let pin = self.handle.with(|engine| engine.wire.pools().pin(&loan.block))?;
        pin.ok_or_else(|| Error::invalid("this loan is pinned already, or is another endpoint's"))
    }

    /// Has this handle's waits call `hook` once they have spun for a moment, and then at least
    /// every 100 ms, with no lock held. An error from it ends the call, which withdraws what it has
    /// started. A blocking receive calls it once more as it is [over](Paused::is_over), and
    /// [puts back](Self::put_back) its message. A request that was being waited for stays as it was.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Error, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// ep.set_wait_hook(|_| Err(Error::Cancelled));
    /// assert_eq!(ep.recv(Rank(0), Tag(0), &mut [0u8]), Err(Error::Cancelled));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn set_wait_hook(
        &mut self,
        hook: impl Fn(&mut Paused<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.handle.wait_hook =
            Some(Arc::new(move |handle, is_over| hook(&mut Paused { handle, is_over })));
    }

    /// As [`close`](Self::close), but as a panic would: it waits for nobody, and the other ranks
    /// count this one as failed.
    pub fn abort(mut self) -> Result<()> {
        self.handle.leave(false)
    }
}
