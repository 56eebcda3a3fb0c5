//! Joining an endpoint to an event loop.
#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Endpoint;
use crate::Result;

impl Endpoint {
    /// The descriptor for an event loop to sleep on, between [`arm`](Self::arm) and
    /// [`disarm`](Self::disarm). It covers every transport, and is the same for all handles.
    ///
    /// Watch it for reading, by level or by edge, and never read it. One loop may use it at a time.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// use rustix::event::{PollFd, PollFlags, poll};
    ///
    /// let mut ep = Endpoint::from_env()?;
    /// let descriptor = ep.descriptor()?;
    /// let mut receive = ep.start_recv_vec::<u8>(Rank(0), Tag(0));
    /// # ep.send(Rank(0), Tag(0), b"hello")?;
    /// while ep.test(&mut receive)?.is_none() {
    ///     if let Some(limit) = ep.arm()? {
    ///         poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit.try_into()?))?;
    ///         ep.disarm()?;
    ///     }
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        self.handle.descriptor()
    }

    /// Has the [`descriptor`](Self::descriptor) become readable when there is work, and gives the
    /// longest that the caller may sleep on it: at most 100 ms, since dead peers are found by
    /// looking. `None` if there is work already, or this call has done some, so that the caller
    /// should poll and look at its requests again.
    ///
    /// Any other call before [`disarm`](Self::disarm) makes the descriptor readable too. If other
    /// threads make calls, look at the requests once more after arming, with [`is_ready`](Self::is_ready).
    ///
    /// Arming costs a few system calls here, and one in the next sender. So poll for a while first.
    pub fn arm(&mut self) -> Result<Option<Duration>> {
        self.handle.arm()
    }

    /// Ends the sleep that [`arm`](Self::arm) allowed. It does not poll.
    pub fn disarm(&mut self) -> Result<()> {
        self.handle.disarm()
    }

    /// Whether a wait for `request` would return at once. It does not poll, and leaves the
    /// [`descriptor`](Self::descriptor) armed.
    pub fn is_ready(&mut self, request: impl AsRef<super::Ticket>) -> Result<bool> {
        let id = request.as_ref().id_in(&self.handle)?;
        self.handle.is_ready(id)
    }

    /// As [`is_ready`](Self::is_ready), but only if that wait would give an error.
    pub fn has_failed(&mut self, request: impl AsRef<super::Ticket>) -> Result<bool> {
        let id = request.as_ref().id_in(&self.handle)?;
        self.handle.has_failed(id)
    }
}
