//! Non-blocking calls on owned buffers, and waiting for them.
//!
//! A [`Request`] hides its vector until the operation has finished. Dropped before that, it leaves
//! the vector to the engine; forgotten, it leaks it. Either way the memory outlives the operation.

use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::blocking::{address, select};
use super::sparse::Mail;
use super::{Endpoint, Poster};
use crate::buffer::Region;
use crate::engine::{Handle, Held, Mode, OpId, Orphaned, Owner, Signals, Target, Wait, now};
use crate::{Error, Peer, Rank, Result, Source, Status, Tag, Tags};

/// Names an operation, to wait for it or to cancel it. The engine owns the operation itself, so a
/// ticket may be copied or ignored.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) id: OpId,
    endpoint: u64,
    /// The scope that started it, or zero.
    pub(super) scope: u128,
    /// The status of a send that finished as it started.
    pub(super) status: Status,
}

impl Ticket {
    #[inline(always)]
    pub(super) fn new(handle: &Handle, id: OpId, status: Status) -> Self {
        Self { id, endpoint: handle.number(), scope: 0, status }
    }

    /// The operation, if it is one of `handle`'s engine.
    #[inline(always)]
    pub(super) fn id_in(&self, handle: &Handle) -> Result<OpId> {
        if self.endpoint == handle.number() { Ok(self.id) } else { Err(foreign()) }
    }
}

#[cold]
fn foreign() -> Error {
    Error::invalid("this operation belongs to another endpoint")
}

impl AsRef<Ticket> for Ticket {
    fn as_ref(&self) -> &Ticket {
        self
    }
}

/// A send, a receive or a collective that owns its buffer, and so may outlive any scope.
///
/// If it is dropped before a wait or a test has given its outcome, a send or a collective goes on, and
/// a receive takes no message: one that it has matched goes to the next receive, unless it is truncated.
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
    /// It is boxed, since most requests have none and should stay small.
    kept: Option<Box<Kept<T>>>,
    progress: Progress,
}

/// What a collective uses besides its request's buffer.
pub(super) enum Kept<T> {
    Input(Vec<T>),
    Exchange(Mail<T>),
}

/// With a tag of its own, `test` tells the two apart in one comparison.
#[repr(u8)]
enum Progress {
    Pending(Arc<Signals>),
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

    /// Takes a collective's input and its [`buffer`](Self::buffer) back. If the operation has only
    /// one vector, the first is empty.
    pub fn into_buffers(mut self) -> Option<(Vec<T>, Vec<T>)> {
        self.buffer()?;
        let input = match self.kept.take().map(|kept| *kept) {
            Some(Kept::Input(input)) => input,
            _ => Vec::new(),
        };
        Some((input, std::mem::take(&mut self.buffer)))
    }

    /// Takes the messages that a [sparse exchange](Endpoint::start_sparse_exchange) has received, with
    /// their senders, once a wait or a test has seen it succeed.
    pub fn into_messages(mut self) -> Option<Vec<(Rank, Vec<T>)>> {
        matches!(self.progress, Progress::Finished(Ok(_))).then_some(())?;
        match *self.kept.take()? {
            Kept::Exchange(mail) => Some(mail.into_received()),
            Kept::Input(_) => None,
        }
    }

    /// Drops the request, and `owner` once the operation has no more use for its memory. That may
    /// be within any later call on the endpoint, on any thread. A panic in that drop goes no further.
    pub fn drop_with(mut self, owner: impl Send + 'static) {
        let cancelled = Progress::Finished(Err(Error::Cancelled));
        if let Progress::Pending(signals) = std::mem::replace(&mut self.progress, cancelled) {
            let buffer = std::mem::take(&mut self.buffer);
            signals
                .leave_orphan(self.ticket.id, Owner::of_orphan((buffer, self.kept.take(), owner)));
        }
    }

    /// A request for an operation that has been `started`, or refused.
    #[inline]
    pub(super) fn new(
        handle: &mut Handle,
        started: Result<(OpId, Status)>,
        buffer: Vec<T>,
    ) -> Self {
        let (id, status) = *started.as_ref().unwrap_or(&(OpId::NONE, Status::default()));
        let progress = match id {
            OpId::NONE => Progress::Finished(started.map(|_| status)),
            _ => Progress::Pending(handle.lend_signals()),
        };
        Self { ticket: Ticket::new(handle, id, status), buffer, kept: None, progress }
    }

    pub(super) fn keeping(mut self, kept: Kept<T>) -> Self {
        self.kept = Some(Box::new(kept));
        self
    }

    /// The outcome that the request has had, or else `outcome`, which it then keeps.
    #[inline]
    pub(super) fn settle(
        &mut self,
        handle: &mut Handle,
        outcome: Result<(Held, Status)>,
    ) -> Result<Status> {
        if let Progress::Finished(earlier) = &self.progress {
            return earlier.clone();
        }
        let outcome = outcome.map(|(held, status)| {
            if !matches!(held, Held::Nothing) {
                self.buffer = held.into_vec();
            }
            status
        });
        self.finish(handle, outcome.clone());
        outcome
    }

    #[inline(always)]
    fn finish(&mut self, handle: &mut Handle, outcome: Result<Status>) {
        if let Progress::Pending(signals) =
            std::mem::replace(&mut self.progress, Progress::Finished(outcome))
        {
            handle.take_back_signals(signals);
        }
    }
}

impl<T: Pod + Send> AsRef<Ticket> for Request<T> {
    fn as_ref(&self) -> &Ticket {
        &self.ticket
    }
}

impl<T: Pod + Send> Drop for Request<T> {
    fn drop(&mut self) {
        if let Progress::Pending(signals) = &self.progress {
            let buffer = std::mem::take(&mut self.buffer);
            // A raw request has an empty vector, and its memory is its caller's.
            let memory = if let Some(kept) = self.kept.take() {
                Orphaned::Other(Box::new((kept, buffer)))
            } else if buffer.is_empty() {
                Orphaned::Other(Box::new(()))
            } else {
                Orphaned::Vector(Box::new(buffer))
            };
            signals.leave_orphan(self.ticket.id, memory);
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
        self.poster().start_send(to, tag, data)
    }

    /// Starts an [`ssend`](Self::ssend).
    pub fn start_ssend<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.poster().start_ssend(to, tag, data)
    }

    /// Starts a [`recv`](Self::recv) into the items of `buffer`, whose length does not change.
    pub fn start_recv<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> Request<T> {
        self.poster().start_recv(from, tags, buffer)
    }

    /// Starts a [`recv_vec`](Self::recv_vec).
    pub fn start_recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Request<T> {
        self.poster().start_recv_vec(from, tags)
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
    #[inline]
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
        requests.iter().try_for_each(|request| request.as_ref().id_in(&self.handle).map(drop))?;
        if requests.is_empty() {
            return Ok(None);
        }
        let ids = requests.iter().map(|request| request.as_ref().id);
        self.handle.wait_for_first(ids, Wait::new("for any of several requests", timeout))
    }

    /// Waits for all of `requests`, and returns the first error among them. Gives `false` after
    /// the timeout, with the unfinished ones intact. The others then hold their outcomes.
    pub fn wait_all<T: Pod + Send>(
        &mut self,
        requests: &mut [Request<T>],
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let started = timeout.map(|_| now());
        let mut outcome = Ok(true);
        for request in requests {
            let left = timeout.zip(started).map(|(timeout, at)| timeout.saturating_sub(now() - at));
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
        self.poster().cancel(request)
    }

    /// Cancels every unmatched receive, persistent ones too, that asks for nothing outside `from`
    /// and `tags`. Returns how many there were.
    pub fn cancel_receives<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<usize> {
        self.poster().cancel_receives(from, tags)
    }

    #[inline(always)]
    fn wait_for_request<T: Pod + Send>(
        &mut self,
        request: &mut Request<T>,
        timeout: Option<Duration>,
    ) -> Result<Option<Status>> {
        self.spin_and_wait(request, timeout, timeout)
    }

    /// Spins for a moment unless `spin` is zero, and then waits until `timeout`.
    #[inline(always)]
    pub(super) fn spin_and_wait<T: Pod + Send>(
        &mut self,
        request: &mut Request<T>,
        spin: Option<Duration>,
        timeout: Option<Duration>,
    ) -> Result<Option<Status>> {
        if let Progress::Finished(outcome) = &request.progress {
            return outcome.clone().map(Some);
        }
        let id = request.ticket.id_in(&self.handle)?;
        match self.handle.begin_wait(id, spin)? {
            Break(None) => Ok(None),
            Break(Some(status)) => {
                request.finish(&mut self.handle, Ok(status));
                Ok(Some(status))
            }
            Continue(()) => {
                match self.handle.end_wait(id, Wait::new("for a request", timeout), false)? {
                    None => Ok(None),
                    Some(completion) if completion.pending => completion.outcome.map(|_| None),
                    Some(completion) => {
                        request.settle(&mut self.handle, completion.outcome).map(Some)
                    }
                }
            }
        }
    }
}

#[expect(missing_docs, reason = "each is documented on `Endpoint`")]
impl Poster<'_> {
    #[inline]
    pub fn start_send<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.start_in_mode(to.into(), tag, data, Mode::Standard)
    }

    pub fn start_ssend<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.start_in_mode(to.into(), tag, data, Mode::Synchronous)
    }

    #[inline]
    pub fn start_recv<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        mut buffer: Vec<T>,
    ) -> Request<T> {
        // SAFETY: the request keeps the vector's memory alive and hidden until the operation ends.
        let region = unsafe { Region::of_mut(buffer.as_mut_slice()) };
        let id = select(self.0, from, tags)
            .and_then(|from| self.0.post_recv(&from, Target::buffer(region)));
        Request::new(self.0, id.map(|id| (id, Status::default())), buffer)
    }

    pub fn start_recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Request<T> {
        let id = select(self.0, from, tags)
            .and_then(|from| self.0.post_recv(&from, Target::vector::<T>()));
        Request::new(self.0, id.map(|id| (id, Status::default())), Vec::new())
    }

    pub fn cancel(&mut self, request: impl AsRef<Ticket>) -> Result<bool> {
        let id = request.as_ref().id_in(self.0)?;
        self.0.cancel(id)
    }

    pub fn cancel_receives<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<usize> {
        let pattern = select(self.0, from, tags)?.pattern;
        self.0.with(|engine| engine.protocol.cancel_receives(&pattern))
    }

    #[inline]
    fn start_in_mode<T: Pod + Send>(
        &mut self,
        to: Peer<'_>,
        tag: Tag,
        data: Vec<T>,
        mode: Mode,
    ) -> Request<T> {
        // SAFETY: the request keeps the vector's memory alive and unchanged until the operation ends.
        let payload = unsafe { Region::of(&data) };
        let started = address(self.0, to, tag)
            .and_then(|to| Ok((self.0.post_send(&to, &payload, mode)?, to.status(payload.len()))));
        Request::new(self.0, started, data)
    }
}
