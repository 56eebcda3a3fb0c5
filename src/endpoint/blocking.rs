//! Calls that return once their buffer is free again.
//!
//! Each makes a region of a borrowed buffer, and the engine ends its operation before the call
//! returns or unwinds.

use bytemuck::Pod;

use super::Endpoint;
use crate::engine::{Handle, Mode, Target};
use crate::group::{Address, Selector};
use crate::{Peer, RecvBuffer, Result, SendBuffer, Source, Status, Tag, Tags};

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
        self.handle.send(&address(&self.handle, to, tag)?, &payload, Mode::Standard)
    }

    /// Sends `data`, and returns only once a receive has matched it.
    pub fn ssend<'a, B: SendBuffer + ?Sized>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: &B,
    ) -> Result<()> {
        // SAFETY: as in `send`.
        let payload = unsafe { data.readable() };
        self.handle.send(&address(&self.handle, to, tag)?, &payload, Mode::Synchronous)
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
        self.handle.recv(&select(&self.handle, from, tags)?, &region)
    }

    /// Receives a message of any length into a new vector.
    pub fn recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<(Vec<T>, Status)> {
        let from = select(&self.handle, from, tags)?;
        let (held, status) = self.handle.recv_held(&from, Target::vector::<T>())?;
        Ok((held.into_vec(), status))
    }

    /// Sends and receives at once, so that ranks in a ring cannot block each other. Returns the
    /// receive's status. If the send fails, the receive takes no message.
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
        let (to, from) = (address(&self.handle, to, tag)?, select(&self.handle, from, tags)?);
        // SAFETY: both are borrowed until this call returns, and the operations end before that.
        let (payload, buffer) = unsafe { (data.readable(), buffer.writable()) };
        self.handle.exchange((&to, &payload), (&from, &buffer), None)
    }
}

#[inline(always)]
pub(super) fn address<'a>(handle: &Handle, to: impl Into<Peer<'a>>, tag: Tag) -> Result<Address> {
    to.into().address(tag, handle.rank(), handle.size())
}

#[inline(always)]
pub(super) fn select<'a>(
    handle: &Handle,
    from: impl Into<Source<'a>>,
    tags: impl Into<Tags>,
) -> Result<Selector<'a>> {
    from.into().select(tags.into(), handle.size())
}
