//! Sends and receives that are set up once, and started many times.
//!
//! As a [`Request`](crate::Request) does, a [`Persistent`] hides its vector while it is under way, and
//! leaves it to the engine if it is dropped meanwhile.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::{address, select};
use crate::buffer::Region;
use crate::engine::{Mode, OpId, Orphaned, Signals, Target};
use crate::envelope::Pattern;
use crate::group::{Address, Selector};
use crate::{Error, Group, Peer, Rank, Result, Source, Status, Tag, Tags, Ticket};

/// A send or a receive that owns its buffer, and can be started again each time that it has finished.
///
/// ```
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env()?;
/// # let neighbour = Rank(0);
/// let mut exchange = [
///     ep.persistent_recv(neighbour, Tag(1), vec![0; 64])?,
///     ep.persistent_send(neighbour, Tag(1), vec![0; 64])?,
/// ];
/// for step in 0..10 {
///     exchange[1].buffer_mut().unwrap().fill(step);
///     ep.start_all(&mut exchange)?;
///     ep.finish_all(&mut exchange)?;
///     assert_eq!(exchange[0].buffer(), Some(&[step; 64][..]));
/// }
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Persistent<T: Pod + Send> {
    route: Route,
    buffer: Vec<T>,
    /// Has the operation while that is under way, and the status of the latest.
    ticket: Ticket,
    is_started: bool,
    signals: Arc<Signals>,
}

enum Route {
    To(Address),
    From { pattern: Pattern, shown: Rank, group: Option<Group> },
}

impl<T: Pod + Send> Persistent<T> {
    /// The buffer, unless this has been started and not yet finished.
    #[inline]
    pub fn buffer(&self) -> Option<&[T]> {
        (!self.is_started).then(|| &self.buffer[..])
    }

    /// As [`buffer`](Self::buffer).
    #[inline]
    pub fn buffer_mut(&mut self) -> Option<&mut [T]> {
        (!self.is_started).then(|| &mut self.buffer[..])
    }

    /// What the latest message to finish well has carried.
    pub fn status(&self) -> Status {
        self.ticket.status
    }
}

/// Names the current operation, for [`wait_any`](Endpoint::wait_any) and [`cancel`](Endpoint::cancel).
impl<T: Pod + Send> AsRef<Ticket> for Persistent<T> {
    fn as_ref(&self) -> &Ticket {
        &self.ticket
    }
}

impl<T: Pod + Send> Drop for Persistent<T> {
    fn drop(&mut self) {
        if self.ticket.id != OpId::NONE {
            let buffer = Orphaned::Vector(Box::new(std::mem::take(&mut self.buffer)));
            self.signals.leave_orphan(self.ticket.id, buffer);
        }
    }
}

impl<T: Pod + Send> fmt::Debug for Persistent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Persistent").field("is_started", &self.is_started).finish()
    }
}

impl Endpoint {
    /// Sets up a [`send`](Self::send) of all of `buffer`, without starting it.
    pub fn persistent_send<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        buffer: Vec<T>,
    ) -> Result<Persistent<T>> {
        let to = address(&self.handle, to, tag)?;
        Ok(self.persistent(Route::To(to), to.status(size_of_val(&buffer[..])), buffer))
    }

    /// Sets up a [`recv`](Self::recv) into the items of `buffer`, without starting it.
    pub fn persistent_recv<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> Result<Persistent<T>> {
        let Selector { pattern, shown, group } = select(&self.handle, from, tags)?;
        Ok(self.persistent(
            Route::From { pattern, shown, group: group.cloned() },
            Status::default(),
            buffer,
        ))
    }

    /// Starts a persistent send or receive, which must not be under way.
    #[inline(always)]
    pub fn start<T: Pod + Send>(&mut self, it: &mut Persistent<T>) -> Result<()> {
        it.ticket.id_in(&self.handle)?;
        if it.is_started {
            return Err(started_twice());
        }
        // SAFETY: the vector is hidden, and kept alive, until the operation has ended.
        let region = unsafe { Region::of_mut(it.buffer.as_mut_slice()) };
        it.ticket.id = match &it.route {
            Route::To(to) => self.handle.post_send(to, &region, Mode::Standard)?,
            &Route::From { pattern, shown, ref group } => self.handle.post_recv(
                &Selector { pattern, shown, group: group.as_ref() },
                Target::buffer(region),
            )?,
        };
        it.is_started = true;
        Ok(())
    }

    /// Starts each in turn, and stops at the first error.
    #[inline]
    pub fn start_all<T: Pod + Send>(&mut self, all: &mut [Persistent<T>]) -> Result<()> {
        all.iter_mut().try_for_each(|it| self.start(it))
    }

    /// Waits for a persistent send or receive, if it is under way. Even after an error, it has its
    /// buffer back and can be started again.
    #[inline(always)]
    pub fn finish<T: Pod + Send>(&mut self, it: &mut Persistent<T>) -> Result<Status> {
        let id = it.ticket.id_in(&self.handle)?;
        let outcome = match id {
            OpId::NONE => Ok(it.ticket.status),
            _ => self.handle.complete(id, "for a persistent request"),
        };
        (it.ticket.id, it.is_started) = (OpId::NONE, false);
        outcome.inspect(|status| it.ticket.status = *status)
    }

    /// Finishes them all, and returns the first error among them.
    #[inline]
    pub fn finish_all<T: Pod + Send>(&mut self, all: &mut [Persistent<T>]) -> Result<()> {
        let mut outcome = Ok(());
        // Messages tend to come in the order of their receives, so the wait for the last does for all.
        for it in all.iter_mut().rev() {
            if let Err(error) = self.finish(it) {
                outcome = Err(error);
            }
        }
        outcome
    }

    fn persistent<T: Pod + Send>(
        &self,
        route: Route,
        status: Status,
        buffer: Vec<T>,
    ) -> Persistent<T> {
        let (ticket, signals) =
            (Ticket::new(&self.handle, OpId::NONE, status), self.handle.signals().clone());
        Persistent { route, buffer, ticket, is_started: false, signals }
    }
}

#[cold]
fn started_twice() -> Error {
    Error::invalid("this persistent request is under way: finish it before it is started again")
}
