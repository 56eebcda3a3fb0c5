//! The sparse exchange, in each form that the other collectives have.

use bytemuck::Pod;

use super::request::Kept;
use super::{AsyncEndpoint, Endpoint, Request, Scope};
use crate::buffer::Region;
use crate::collective::{self, Call, Extra, Kind, attempt};
use crate::engine::{Engine, OpId, Target};
use crate::{Group, Rank, Result, Status, Ticket};

/// The memory of an exchange that owns its messages.
pub(super) struct Mail<T> {
    sent: Vec<(Rank, Vec<T>)>,
    /// The call holds on to the list, which is the one item of a vector so that it does not move.
    received: Vec<Vec<(Rank, Vec<T>)>>,
}

impl<T: Pod + Send> Mail<T> {
    fn new(sent: Vec<(Rank, Vec<T>)>) -> Self {
        Self { sent, received: vec![Vec::new()] }
    }

    /// # Safety
    /// It is kept alive and hidden until the operation has ended.
    unsafe fn start(&mut self, engine: &mut Engine, group: &Group) -> Result<OpId> {
        let messages = self.sent.iter().map(|(to, items)| (*to, &items[..]));
        let offers = offers(group, messages, &mut self.received[0]);
        // SAFETY: the caller's promise. Any thread may use the vectors.
        unsafe {
            collective::start(engine, group, &Call::of_items::<T>(Kind::SparseExchange), offers)
        }
    }

    pub fn into_received(mut self) -> Vec<(Rank, Vec<T>)> {
        self.received.remove(0)
    }
}

impl Endpoint {
    /// Sends each of `messages` to the member that it names, and returns those that were sent to this
    /// one. They are in the order of their senders' ranks, and then as each sender gave them.
    ///
    /// Nobody need know who will send to it. The cost is that of the messages and of about one barrier,
    /// however large the group.
    ///
    /// ```
    /// # use nearwire::Rank;
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let leavers = vec![[0.5f64, 1.0], [0.25, 3.0]];
    /// let next = Rank((ep.rank().0 + 1) % ep.size());
    /// for (_sender, particles) in ep.sparse_exchange(&ep.world(), [(next, &leavers)])? {
    ///     assert_eq!(particles, leavers);
    /// }
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn sparse_exchange<'a, T: Pod + Send, M: AsRef<[T]> + ?Sized + 'a>(
        &mut self,
        group: &Group,
        messages: impl IntoIterator<Item = (Rank, &'a M)>,
    ) -> Result<Vec<(Rank, Vec<T>)>> {
        let mut received = Vec::new();
        let offers =
            attempt(&mut self.handle, group, |_| Ok(offers(group, messages, &mut received)))?;
        let call = Call::of_items::<T>(Kind::SparseExchange);
        collective::run(&mut self.handle, group, &call, offers).map(|()| received)
    }

    /// Starts a [`sparse_exchange`](Self::sparse_exchange). [`Request::into_messages`] gives its result.
    ///
    /// ```
    /// # let mut ep = nearwire::Endpoint::from_env()?;
    /// let mut request = ep.start_sparse_exchange(&ep.world(), vec![(ep.rank(), vec![7u8])]);
    /// ep.wait(&mut request)?;
    /// assert_eq!(request.into_messages(), Some(vec![(ep.rank(), vec![7])]));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn start_sparse_exchange<T: Pod + Send>(
        &mut self,
        group: &Group,
        messages: Vec<(Rank, Vec<T>)>,
    ) -> Request<T> {
        let mut mail = Mail::new(messages);
        // SAFETY: the request keeps the mail alive and hidden until the call has ended.
        let id = self.handle.with(|engine| unsafe { mail.start(engine, group) });
        let started = id.and_then(|id| Ok((id?, Status::default())));
        Request::new(&mut self.handle, started, Vec::new()).keeping(Kept::Exchange(mail))
    }
}

impl AsyncEndpoint {
    /// As [`Endpoint::sparse_exchange`].
    pub fn sparse_exchange<T: Pod + Send>(
        &self,
        group: &Group,
        messages: Vec<(Rank, Vec<T>)>,
    ) -> impl Future<Output = Result<Vec<(Rank, Vec<T>)>>> + Send {
        // SAFETY: a started operation keeps its mail alive and hidden until it ends.
        let post = |engine: &mut Engine, mail: &mut Mail<T>| unsafe { mail.start(engine, group) };
        self.start(0, Mail::new(messages), post, |mail, _| mail.into_received())
    }
}

impl<'buffers> Scope<'_, 'buffers> {
    /// Starts an [`Endpoint::sparse_exchange`], whose messages replace what is in `received`.
    pub fn sparse_exchange<T: Pod + Send, M: AsRef<[T]> + ?Sized + 'buffers>(
        &mut self,
        group: &Group,
        messages: impl IntoIterator<Item = (Rank, &'buffers M)>,
        received: &'buffers mut Vec<(Rank, Vec<T>)>,
    ) -> Result<Ticket> {
        let offers =
            attempt(&mut self.endpoint.handle, group, |_| Ok(offers(group, messages, received)))?;
        self.start_collective(group, &Call::of_items::<T>(Kind::SparseExchange), offers)
    }
}

fn offers<'a, 'm: 'a, T: Pod + Send, M: AsRef<[T]> + ?Sized + 'm>(
    group: &Group,
    messages: impl IntoIterator<Item = (Rank, &'m M)>,
    received: &'a mut Vec<(Rank, Vec<T>)>,
) -> Extra<'a> {
    // SAFETY: the messages are borrowed for as long as the result, which the call uses up.
    let regions =
        messages.into_iter().map(|(to, items)| (to, unsafe { Region::of(items.as_ref()) }));
    collective::offers(group, regions, Target::vector::<T>(), received)
}
