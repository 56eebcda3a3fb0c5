//! Callbacks: on one request's completion, or on every message of a persistent receive.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::Endpoint;
use super::blocking::allocate;
use crate::buffer::Region;
use crate::engine::{Engine, Handler, Work};
use crate::protocol::{OpId, Target};
use crate::{Peer, Rank, Request, Result, Source, Status, Tag, Tags, Ticket, View};

/// What a callback may do with its endpoint: send, post and cancel, but never wait.
///
/// Each method is that of [`Endpoint`].
#[derive(Debug)]
pub struct Poster<'a>(&'a mut Endpoint);

impl Endpoint {
    /// Has `callback` run with the outcome and the buffer once `request` has finished.
    ///
    /// Callbacks run from [`progress`](Self::progress) and from calls that wait, never from the call
    /// that registers them. One that is still waiting at close is dropped. A receive from any source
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
        mut request: Request<T>,
        callback: impl FnOnce(&mut Poster<'_>, Result<Status>, Vec<T>) + Send + 'static,
    ) -> Result<Ticket> {
        let ticket = request.ticket();
        let id = self.id(&ticket)?;
        let run = move |poster: &mut Poster<'_>| {
            let outcome = poster.0.wait(&mut request);
            callback(poster, outcome, request.into_buffer().unwrap_or_default());
        };
        let Engine { callbacks, protocol, .. } = &mut *self.engine()?;
        callbacks.when_finished(id, Box::new(run), protocol);
        Ok(ticket)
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
        mut handler: impl FnMut(&mut Poster<'_>, Result<View<T>>) + Send + 'static,
    ) -> Result<Ticket> {
        let selector = from.into().select(tags.into(), self.size)?;
        let handler: Handler =
            Box::new(move |poster, message| handler(poster, message.map(View::new)));
        let id = self.engine()?.subscribe(
            &selector,
            Region::for_items::<T>(),
            Target::Each(allocate::<T>),
            handler,
        );
        Ok(self.ticket(id, Status::default()))
    }

    /// Runs what is due now. What those callbacks make due waits for the next round.
    #[cold]
    pub(super) fn run_callbacks(&mut self) -> Result<()> {
        let due = {
            let Engine { callbacks, protocol, .. } = &mut *self.engine()?;
            callbacks.gather(protocol)
        };
        for _ in 0..due {
            let work = self.observe()?.callbacks.next();
            match work {
                None => {}
                Some(Work::Callback(callback)) => callback(&mut Poster(self)),
                Some(Work::Deliver(id, handler, delivery)) => {
                    let mut running = Running { endpoint: self, id, handler: Some(handler) };
                    if let Some(handler) = &mut running.handler {
                        handler(&mut Poster(running.endpoint), delivery);
                    }
                }
            }
        }
        Ok(())
    }
}

/// Gives a handler back to its subscription, even if it panics.
struct Running<'a> {
    endpoint: &'a mut Endpoint,
    id: OpId,
    handler: Option<Handler>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        // A retired handler is dropped with `self`, once the engine is released.
        if let Ok(mut engine) = self.endpoint.engine() {
            self.handler =
                self.handler.take().and_then(|it| engine.callbacks.give_back(self.id, it));
        }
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

    pub fn start_send<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.0.start_send(to, tag, data)
    }

    pub fn start_ssend<'a, T: Pod + Send>(
        &mut self,
        to: impl Into<Peer<'a>>,
        tag: Tag,
        data: Vec<T>,
    ) -> Request<T> {
        self.0.start_ssend(to, tag, data)
    }

    pub fn start_recv<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        buffer: Vec<T>,
    ) -> Request<T> {
        self.0.start_recv(from, tags, buffer)
    }

    pub fn start_recv_vec<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Request<T> {
        self.0.start_recv_vec(from, tags)
    }

    pub fn on_complete<T: Pod + Send>(
        &mut self,
        request: Request<T>,
        callback: impl FnOnce(&mut Poster<'_>, Result<Status>, Vec<T>) + Send + 'static,
    ) -> Result<Ticket> {
        self.0.on_complete(request, callback)
    }

    pub fn subscribe<'a, T: Pod + Send>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
        handler: impl FnMut(&mut Poster<'_>, Result<View<T>>) + Send + 'static,
    ) -> Result<Ticket> {
        self.0.subscribe(from, tags, handler)
    }

    pub fn cancel(&mut self, request: impl AsRef<Ticket>) -> Result<bool> {
        self.0.cancel(request)
    }

    pub fn cancel_receives<'a>(
        &mut self,
        from: impl Into<Source<'a>>,
        tags: impl Into<Tags>,
    ) -> Result<usize> {
        self.0.cancel_receives(from, tags)
    }
}
