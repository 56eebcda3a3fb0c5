//! Non-blocking calls on owned buffers, and waiting for them.
//!
//! A [`Request`] hides its vector until the operation has finished. Dropped before that, it leaves
//! the vector to the engine; forgotten, it leaks it. Either way the memory outlives the operation.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::allocate;
use super::wait::Wait;
use crate::buffer::Region;
use crate::engine::Orphans;
use crate::protocol::{Held, Mode, OpId, Target};
use crate::{Error, Peer, Result, Source, Status, Tag, Tags};

/// Names an operation, to wait for it or to cancel it. The engine owns the operation itself, so a
/// ticket may be copied or ignored.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) id: OpId,
    endpoint: usize,
    pub(super) scoped: bool,
    /// The status of an operation that finished as it started.
    pub(super) status: Status,
}

impl AsRef<Ticket> for Ticket {
    fn as_ref(&self) -> &Ticket {
        self
    }
}

/// A send or a receive that owns its buffer, and so may outlive any scope.
///
/// If it is dropped unfinished, a send goes on, and a receive is cancelled or, if it has
/// matched already, discards its message.
///
/// ```
/// # use nearwire::{Endpoint, Rank, Source, Tag};
/// # let mut ep = Endpoint::from_env()?;
/// let mut receive = ep.start_recv_vec::<u16>(Source::Any, Tag(3));
/// assert_eq!(ep.test(&mut receive)?, None);
///
/// let mut send = ep.start_send(Rank(0), Tag(3), vec![1u16, 2, 3]);
/// ep.wait(&mut send)?;
/// assert_eq!(ep.wait(&mut receive)?.count::<u16>(), 3);
/// assert_eq!(receive.into_buffer(), Some(vec![1, 2, 3]));
/// # Ok::<(), nearwire::Error>(())
/// ```
///
/// ```compile_fail,E0382
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// let mut data = vec![0u8; 4];
/// let request = ep.start_send(Rank(0), Tag(0), data);
/// data[0] = 1; // the request has it now
/// ```
#[must_use = "a request reports its outcome only when it is waited for"]
pub struct Request<T: Pod + Send> {
    ticket: Ticket,
    buffer: Vec<T>,
    progress: Progress,
}

enum Progress {
    Pending(Arc<Orphans>),
    Finished(Result<Status>),
}

impl<T: Pod + Send> Request<T> {
    /// Names this request, for example in a list of several types.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// The buffer, once a wait or a test has seen the request finish, well or not.
    pub fn buffer(&self) -> Option<&[T]> {
        match self.progress {
            Progress::Pending(_) => None,
            Progress::Finished(_) => Some(&self.buffer),
        }
    }

    /// Takes the [`buffer`](Self::buffer) back.
    pub fn into_buffer(mut self) -> Option<Vec<T>> {
        self.buffer().is_some().then(|| std::mem::take(&mut self.buffer))
    }
}

impl<T: Pod + Send> AsRef<Ticket> for Request<T> {
    fn as_ref(&self) -> &Ticket {
        &self.ticket
    }
}

impl<T: Pod + Send> Drop for Request<T> {
    fn drop(&mut self) {
        if let Progress::Pending(orphans) = &self.progress {
            orphans.leave(self.ticket.id, Box::new(std::mem::take(&mut self.buffer)));
        }
    }
}

impl<T: Pod + Send> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.progress {
            Progress::Pending(_) => f.write_str("Request(pending)"),
            Progress::Finished(outcome) => write!(f, "Request({outcome:?})"),
        }
    }
}

impl Endpoint {
    /// Starts a [`send`](Self::send). Any error comes when the request is waited for.
    pub fn start_send<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.start_owned_send(to.into(), tag, data, Mode::Standard)
    }

    /// Starts an [`ssend`](Self::ssend).
    pub fn start_ssend<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.start_owned_send(to.into(), tag, data, Mode::Synchronous)
    }

    /// Starts a [`recv`](Self::recv) into the items of `buffer`, whose length does not change.
    pub fn start_recv<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        mut buffer: Vec<T>,
    ) -> Request<T> {
        // SAFETY: the request keeps the vector's memory alive and hidden until the operation ends.
        let region = unsafe { Region::of_mut(&mut buffer) };
        let started = self.post_receive(from.into(), tags.into(), region, Target::Buffer);
        self.request(started, buffer)
    }

    /// Starts a [`recv_vec`](Self::recv_vec).
    pub fn start_recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Request<T> {
        let (region, target) = (Region::for_items::<T>(), Target::Fresh(allocate::<T>));
        let started = self.post_receive(from.into(), tags.into(), region, target);
        self.request(started, Vec::new())
    }

    /// Waits for `request`. Once it has finished, every wait gives the same outcome.
    ///
    /// A receive from any source reports each peer's failure once, and is still pending afterwards.
    pub fn wait<T: Pod + Send>(&mut self, request: &mut Request<T>) -> Result<Status> {
        self.wait_for_request(request, None)?.ok_or(Error::Cancelled)
    }

    /// As [`wait`](Self::wait), but gives `None` after `timeout`, with the request intact.
    pub fn wait_timeout<T: Pod + Send>(
        &mut self,
        request: &mut Request<T>,
        timeout: Duration,
    ) -> Result<Option<Status>> {
        self.wait_for_request(request, Some(timeout))
    }

    /// Polls once, and gives the request's outcome if it has one.
    pub fn test<T: Pod + Send>(&mut self, request: &mut Request<T>) -> Result<Option<Status>> {
        self.wait_for_request(request, Some(Duration::ZERO))
    }

    /// Waits until a [`wait`](Self::wait) for one of `requests` would return at once, and gives
    /// the index of the first such. `None` after the timeout, or if there are no requests.
    pub fn wait_any(
        &mut self,
        requests: &[impl AsRef<Ticket>],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        let ids = self.ids(requests)?;
        if requests.is_empty() {
            return Ok(None);
        }
        let mut seen = None;
        self.wait_until(
            Wait::new("for any of several requests", timeout),
            |engine| {
                let protocol = &engine.protocol;
                let changed = seen.replace(protocol.epoch()) != Some(protocol.epoch());
                let is_ready = |id| protocol.is_finished(id) || protocol.has_failure_for(id);
                changed.then(|| ids.clone().position(is_ready))?
            },
            |engine| ids.clone().all(|id| engine.protocol.is_forsaken(id)),
        )
    }

    /// Waits for all of `requests`, and returns the first error among them. Gives `false` after
    /// the timeout, with the unfinished ones intact.
    pub fn wait_all<T: Pod + Send>(
        &mut self,
        requests: &mut [Request<T>],
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let started = timeout.map(|_| std::time::Instant::now());
        let mut outcome = Ok(true);
        for request in requests {
            let left =
                timeout.zip(started).map(|(timeout, at)| timeout.saturating_sub(at.elapsed()));
            match self.wait_for_request(request, left) {
                Ok(Some(_)) => {}
                Ok(None) => outcome = outcome.map(|_| false),
                Err(error) if request.buffer().is_none() => return Err(error),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// Cancels an operation as if it had never been started, and says whether that was possible.
    /// If so, its outcome is [`Error::Cancelled`]; if not, it finishes as usual.
    ///
    /// A receive can be cancelled until a message matches it. A send can be cancelled until any of
    /// it has left this rank.
    pub fn cancel(&mut self, request: impl AsRef<Ticket>) -> Result<bool> {
        let id = self.id(request.as_ref())?;
        Ok(self.engine()?.protocol.cancel(id))
    }

    /// Cancels every unmatched receive, persistent ones too, that asks for nothing outside `from`
    /// and `tags`. Returns how many there were.
    pub fn cancel_receives<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<usize> {
        let selector = from.into().select(tags.into(), self.size)?;
        let mut engine = self.engine()?;
        engine.adopt_orphans();
        Ok(engine.protocol.cancel_receives(&selector.pattern))
    }

    #[inline(always)]
    pub(super) fn ticket(&self, id: OpId, status: Status) -> Ticket {
        Ticket { id, endpoint: Arc::as_ptr(&self.orphans).addr(), scoped: false, status }
    }

    pub(super) fn id(&self, ticket: &Ticket) -> Result<OpId> {
        if ticket.endpoint == Arc::as_ptr(&self.orphans).addr() {
            return Ok(ticket.id);
        }
        Err(Error::invalid("this operation belongs to another endpoint"))
    }

    fn ids<'a, R: AsRef<Ticket>>(
        &self,
        requests: &'a [R],
    ) -> Result<impl Iterator<Item = OpId> + Clone + use<'a, R>> {
        requests.iter().try_for_each(|request| self.id(request.as_ref()).map(drop))?;
        Ok(requests.iter().map(|request| request.as_ref().id))
    }

    pub(super) fn post_receive(
        &mut self,
        from: Source<'_>,
        tags: Tags,
        buffer: Region,
        target: Target,
    ) -> Result<Ticket> {
        let selector = from.select(tags, self.size)?;
        let id = self.engine()?.receive(&selector, buffer, target);
        Ok(self.ticket(id, Status::default()))
    }

    fn start_owned_send<T: Pod + Send>(
        &mut self,
        to: Peer<'_>,
        tag: Tag,
        data: Vec<T>,
        mode: Mode,
    ) -> Request<T> {
        // SAFETY: the request keeps the vector's memory alive and unchanged until the operation ends.
        let payload = unsafe { Region::of(&data) };
        let started = self.address(to, tag, payload.len()).and_then(|outgoing| {
            let id = match mode {
                Mode::Standard if self.send_express(&outgoing, &payload) => OpId::NONE,
                _ => self.post_send(outgoing, mode, (payload, Held::Nothing))?,
            };
            Ok(self.ticket(id, outgoing.status()))
        });
        self.request(started, data)
    }

    fn request<T: Pod + Send>(&self, started: Result<Ticket>, buffer: Vec<T>) -> Request<T> {
        let (ticket, progress) = match started {
            Ok(ticket) if ticket.id == OpId::NONE => {
                (ticket, Progress::Finished(Ok(ticket.status)))
            }
            Ok(ticket) => (ticket, Progress::Pending(self.orphans.clone())),
            Err(error) => {
                (self.ticket(OpId::NONE, Status::default()), Progress::Finished(Err(error)))
            }
        };
        Request { ticket, buffer, progress }
    }

    fn wait_for_request<T: Pod + Send>(
        &mut self,
        request: &mut Request<T>,
        timeout: Option<Duration>,
    ) -> Result<Option<Status>> {
        if let Progress::Finished(outcome) = &request.progress {
            return outcome.clone().map(Some);
        }
        let outcome = match self.wait_for_outcome(&request.ticket, timeout)? {
            None => return Ok(None),
            Some(Ok((Held::Nothing, status))) => Ok(status),
            Some(Ok((held, status))) => {
                request.buffer = held.into_vec();
                Ok(status)
            }
            Some(Err(error)) => Err(error),
        };
        request.progress = Progress::Finished(outcome.clone());
        outcome.map(Some)
    }

    pub(super) fn wait_for_ticket(
        &mut self,
        ticket: &Ticket,
        timeout: Option<Duration>,
    ) -> Result<Option<(Held, Status)>> {
        self.wait_for_outcome(ticket, timeout)?.transpose()
    }

    /// The inner result is the operation's last word. An outer error leaves it pending.
    fn wait_for_outcome(
        &mut self,
        ticket: &Ticket,
        timeout: Option<Duration>,
    ) -> Result<Option<Result<(Held, Status)>>> {
        let id = self.id(ticket)?;
        if id == OpId::NONE {
            return Ok(Some(Ok((Held::Nothing, ticket.status))));
        }
        let waited = self.wait_until(
            Wait::new("for a request", timeout),
            |engine| {
                let protocol = &mut engine.protocol;
                protocol.collect_held(id).map(Ok).or_else(|| protocol.take_failure_for(id).map(Err))
            },
            |engine| engine.protocol.is_forsaken(id),
        );
        waited?.transpose()
    }
}
