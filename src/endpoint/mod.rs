//! The public face of the engine. Each file adds one family of calls to [`Endpoint`].

mod blocking;
mod callback;
mod collective;
mod descriptor;
mod futures;
mod group;
mod loan;
mod persistent;
mod probe;
pub mod raw;
mod request;
mod scope;
mod sparse;
#[cfg(feature = "serde")]
mod value;

use std::fmt;

pub use callback::Poster;
pub use futures::{AsyncEndpoint, Driver};
pub use loan::{Loan, View};
pub use persistent::Persistent;
pub use request::{Request, Ticket};
pub use scope::Scope;

use crate::bootstrap::Bootstrap;
use crate::engine::{Handle, OpId};
use crate::{Failure, Group, Rank, Result, Settings, Snapshot, TransportKind};

/// One rank's connection to its job.
///
/// Nothing moves unless some call on the endpoint is running: there is no background thread. Every
/// call that waits keeps all transports moving, and [`progress`](Self::progress) does so in between.
///
/// | to | call |
/// |---|---|
/// | send and receive, blocking | [`send`](Self::send), [`ssend`](Self::ssend), [`recv`](Self::recv), [`recv_vec`](Self::recv_vec), [`send_recv`](Self::send_recv) |
/// | overlap, with borrowed buffers | [`scope`](Self::scope) |
/// | overlap, with owned buffers | [`start_send`](Self::start_send), [`start_recv`](Self::start_recv), [`start_allreduce`](Self::start_allreduce), [`wait`](Self::wait), [`flush`](Self::flush), [`cancel`](Self::cancel) |
/// | repeat an exchange | [`persistent_send`](Self::persistent_send), [`persistent_recv`](Self::persistent_recv); with the feature `ndarray`, `exchange_halo` and `apply_stencil` |
/// | look before receiving | [`probe`](Self::probe), [`peek`](Self::peek), [`claim`](Self::claim) |
/// | react to messages | [`on_complete`](Self::on_complete), [`subscribe`](Self::subscribe) |
/// | avoid copies | [`loan`](Self::loan), [`send_loan`](Self::send_loan), [`recv_view`](Self::recv_view) |
/// | work in groups | [`split`](Self::split), [`duplicate`](Self::duplicate), [`shrink`](Self::shrink), [`revoke`](Self::revoke) |
/// | combine values | [`barrier`](Self::barrier), [`reduce`](Self::reduce), [`allreduce`](Self::allreduce), [`reduce_scatter`](Self::reduce_scatter), [`scan`](Self::scan) |
/// | move blocks | [`broadcast`](Self::broadcast), [`gather`](Self::gather), [`scatter`](Self::scatter), [`allgather`](Self::allgather), [`alltoall`](Self::alltoall), [`sparse_exchange`](Self::sparse_exchange) |
/// | share tasks within a node | [`work_queue`](Self::work_queue) |
/// | use futures | [`into_async`](Self::into_async) |
/// | sleep in an event loop | [`descriptor`](Self::descriptor), [`arm`](Self::arm), [`disarm`](Self::disarm) |
/// | use several threads | [`share`](Self::share) |
///
/// ```
/// use nearwire::{Endpoint, Rank, Source, Tag};
///
/// let mut ep = Endpoint::from_env()?;
/// let next = Rank((ep.rank().0 + 1) % ep.size());
/// ep.send(next, Tag(1), &[1.5, 2.5])?;
///
/// let mut numbers = [0.0f64; 2];
/// let status = ep.recv(Source::Any, Tag(1), &mut numbers)?;
/// assert_eq!((numbers, status.count::<f64>()), ([1.5, 2.5], 2));
/// ep.close()?;
/// # Ok::<(), nearwire::Error>(())
/// ```
pub struct Endpoint {
    handle: Handle,
    world: Group,
    /// The operations of the current scope. Kept between scopes, so that they allocate nothing.
    scoped: Vec<OpId>,
    /// Names the current scope, unlike any other of any handle.
    scope: u128,
}

impl Endpoint {
    /// Joins the job that started this process, with the settings in the environment.
    ///
    /// That may be `nearwire run`, `mpirun` or `srun`. With no launcher, it is a job of one rank.
    /// All ranks must call this, and they succeed or fail together.
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::from_env()?)
    }

    /// As [`from_env`](Self::from_env), with these settings.
    pub fn new(settings: Settings) -> Result<Self> {
        Handle::open(settings).and_then(Self::first)
    }

    /// Joins a job whose ranks find each other through `bootstrap`, not through a launcher.
    pub fn with_bootstrap(settings: Settings, bootstrap: Box<dyn Bootstrap>) -> Result<Self> {
        Handle::with_bootstrap(settings, bootstrap).and_then(Self::first)
    }

    fn first(mut handle: Handle) -> Result<Self> {
        Ok(Self::over(handle.with(|engine| engine.world())?, handle))
    }

    fn over(world: Group, handle: Handle) -> Self {
        Self { handle, world, scoped: Vec::new(), scope: u128::from(Handle::fresh_number()) << 64 }
    }

    /// This process's rank in the job.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.handle.rank()
    }

    /// How many ranks the job has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.handle.size()
    }

    /// The group of all ranks. Its messages are those that are sent to a plain [`Rank`].
    pub fn world(&self) -> Group {
        self.world.clone()
    }

    /// Does a bounded amount of work on every transport, and runs the callbacks that are due.
    /// Returns whether anything happened. It never waits.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        self.handle.progress()
    }

    /// Another handle to this endpoint, for another thread.
    ///
    /// All handles send and receive as the same rank, and one that waits does not hold up the
    /// others. From here on every call takes a lock. The endpoint closes with its last handle.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// let mut ep = Endpoint::from_env()?;
    /// let mut other = ep.share()?;
    /// let listener = std::thread::spawn(move || other.recv_vec::<u8>(Rank(0), Tag(0)));
    /// ep.send(Rank(0), Tag(0), b"hello")?;
    /// assert_eq!(listener.join().unwrap()?.0, b"hello");
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn share(&mut self) -> Result<Self> {
        Ok(Self::over(self.world(), self.handle.share()?))
    }

    /// The peers known to have failed, in the order noticed. A peer that closed is not one.
    ///
    /// Remote peers are only watched while something waits for them, or while this is being asked,
    /// so a program that wants to know should ask repeatedly, and poll in between.
    pub fn failures(&mut self) -> Result<Vec<Failure>> {
        self.handle.failures()
    }

    /// What this endpoint is waiting for, what it holds, and how many messages it has moved.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.handle.with(|engine| engine.snapshot())
    }

    /// The transport that reaches `peer`, or `None` for this rank itself.
    pub fn transport(&mut self, peer: Rank) -> Result<Option<TransportKind>> {
        crate::Peer::from(peer).resolve(self.size())?;
        self.handle.with(|engine| engine.route(peer))
    }

    /// The libfabric provider in use, or `"none"` for plain TCP, if the job uses the fabric.
    pub fn provider(&mut self) -> Result<Option<String>> {
        self.handle.with(|engine| engine.provider())
    }

    /// The device through which this rank reaches other hosts, if the job uses the fabric.
    pub fn device(&mut self) -> Result<Option<crate::Device>> {
        self.handle.with(|engine| engine.device())
    }

    /// What a user should know about how the job connected, such as a fast device going unused.
    pub fn notices(&mut self) -> Result<Vec<String>> {
        self.handle.with(|engine| engine.notices())
    }

    /// Returns once every send that was started before it has completed.
    ///
    /// ```
    /// # use nearwire::{Endpoint, Rank, Tag};
    /// # let mut ep = Endpoint::from_env()?;
    /// drop(ep.start_send(Rank(0), Tag(0), vec![1u8; 100]));
    /// ep.flush()?;
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Undelivered`](crate::Error::Undelivered) if sends whose requests were dropped have failed
    /// since the last flush.
    pub fn flush(&mut self) -> Result<()> {
        self.handle.flush()
    }

    /// Leaves the job, as dropping the endpoint does, and says whether every send was delivered.
    ///
    /// Unfinished receives are cancelled, and unfinished sends are delivered. This is no barrier:
    /// a receiver only has to poll, and have room in its budget. If other [shared](Self::share)
    /// handles are left, it only gives up this one.
    ///
    /// # Errors
    /// [`Undelivered`](crate::Error::Undelivered) for the sends that have failed, unless a wait or
    /// a flush has said so. [`PeerFailed`](crate::Error::PeerFailed) if a remote peer that may have
    /// had messages still to come was lost meanwhile.
    pub fn close(mut self) -> Result<()> {
        self.handle.close()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
