//! Callbacks: on one request's completion, or on every message of a persistent receive.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::{address, select};
use crate::buffer::Region;
use crate::engine::{Completion, Handle, Target};
use crate::{Rank, Request, Result, Source, Status, Tag, Tags, Ticket, View};

/// What a callback may do with its endpoint: send, post and cancel, but never wait.
///
/// Each method is that of [`Endpoint`].
pub struct Poster<'a>(pub(super) &'a mut Handle);

impl Endpoint {
    /// Has `callback` run with the outcome and the buffer once `request` has finished.
    ///
    /// Callbacks run from [`progress`](Self::progress) and from calls that wait, never from the call
    /// that registers them, and one at a time. One that is still waiting at close is dropped. A receive from any source
    /// ends with the first failure of a peer.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Source, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// let question = ep.start_recv_vec::<u32>(Source::Any, Tag(1));
    /// ep.on_complete(question, |ep, outcome, numbers| {
    ///     let sum = vec![numbers.iter().sum::<u32>()];
    ///     drop(ep.start_send(outcome.unwrap().source, Tag(2), sum));
    /// })?;
    /// ep.send(Rank(0), Tag(1), &[20u32, 22])?;
    /// assert_eq!(ep.recv_vec::<u32>(Rank(0), Tag(2))?.0, [42]);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn on_complete<T: Pod + Send>(
        &mut self,
        request: Request<T>,
        callback: impl FnOnce(&mut Poster<'_>, Result<Status>, Vec<T>) + Send + 'static,
    ) -> Result<Ticket> {
        self.poster().on_complete(request, callback)
    }

    /// Starts a persistent receive: `handler` gets every message that matches, those already
    /// waiting first, and each source's in order, until the ticket is [cancelled](Self::cancel).
    /// Messages that had matched by then are still handed over.
    ///
    /// From any source, the handler also gets an error for each peer that fails. It gets an error
    /// last of all if its one source goes, or if a message is no whole number of items.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Source, Tag, Tags, View};
    /// # let mut ep = Endpoint::from_env()?;
    /// let (log, logged) = std::sync::mpsc::channel();
    /// let ticket = ep.subscribe(Source::Any, Tags::ANY, move |_, line: nearwire::Result<View<u8>>| {
    ///     log.send(line.unwrap().to_vec()).unwrap();
    /// })?;
    /// ep.send(Rank(0), Tag(1), b"one")?;
    /// ep.send(Rank(0), Tag(2), b"two")?;
    /// ep.cancel(ticket)?;
    /// ep.progress()?;
    /// assert_eq!(logged.try_iter().collect::<Vec<_>>(), [b"one", b"two"]);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn subscribe<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        handler: impl FnMut(&mut Poster<'_>, Result<View<T>>) + Send + 'static,
    ) -> Result<Ticket> {
        self.poster().subscribe(from, tags, handler)
    }

    #[inline(always)]
    pub(super) fn poster(&mut self) -> Poster<'_> {
        Poster(&mut self.handle)
    }
}

#[expect(missing_docs, reason = "each is documented on `Endpoint`")]
impl Poster<'_> {
    pub fn rank(&self) -> Rank {
        self.0.rank()
    }

    pub fn size(&self) -> u32 {
        self.0.size()
    }

    pub fn on_complete<T: Pod + Send>(
        &mut self,
        request: Request<T>,
        callback: impl FnOnce(&mut Poster<'_>, Result<Status>, Vec<T>) + Send + 'static,
    ) -> Result<Ticket> {
        let ticket = request.ticket();
        let (id, nowhere) = (ticket.id_in(self.0)?, address(self.0, self.rank(), Tag(0))?);
        let mut once = Some((request, callback));
        let run = move |handle: &mut Handle, completion: Completion| {
            if let Some((mut request, callback)) = once.take() {
                let outcome = request.settle(handle, completion.outcome);
                callback(&mut Poster(handle), outcome, request.into_buffer().unwrap_or_default());
            }
        };
        self.0.with(|engine| {
            // A request that has finished has its outcome, and only needs a turn on the queue.
            let id = if engine.protocol.exists(id) {
                id
            } else {
                engine.protocol.finished_send(&nowhere, &Region::EMPTY)
            };
            engine.call_when_finished(id, Box::new(run));
            ticket
        })
    }

    pub fn subscribe<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        mut handler: impl FnMut(&mut Poster<'_>, Result<View<T>>) + Send + 'static,
    ) -> Result<Ticket> {
        let from = select(self.0, from, tags)?;
        let run = move |handle: &mut Handle, completion: Completion| {
            // The last completion only says that the subscription is over.
            if completion.pending {
                handler(&mut Poster(handle), completion.outcome.map(View::new));
            }
        };
        let id = self
            .0
            .with(|engine| engine.call_for_each(&from, Target::view::<T>(), Box::new(run)))?;
        Ok(Ticket::new(self.0, id, Status::default()))
    }
}

impl std::fmt::Debug for Poster<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Poster").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
