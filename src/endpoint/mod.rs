//! The public face of the engine. Each file adds one family of calls to [`Endpoint`].

mod access;
mod blocking;
mod callback;
mod collective;
mod deferred;
mod loans;
mod probe;
mod request;
mod scope;
mod subgroup;
mod wait;
mod work_queue;

use std::fmt;
use std::sync::Arc;

use shm_ring::Origin;

#[cfg(feature = "capi")]
pub(crate) use {blocking::Outgoing, blocking::allocate, wait::Wait};

pub use callback::Poster;
pub use request::{Request, Ticket};
pub use scope::Scope;
pub use work_queue::WorkQueue;

use crate::bootstrap::{self, Bootstrap};
use crate::engine::{Engine, Orphans};
use crate::envelope::Context;
use crate::protocol::OpId;
use crate::{Error, Failure, Group, Rank, Result, Settings, Snapshot, TransportKind};
use access::Handle;
use deferred::Deferred;

/// One rank's connection to its job.
///
/// Nothing moves unless some call on the endpoint is running: there is no background thread. Every
/// call that waits keeps all transports moving, and [`progress`](Self::progress) does so in between.
///
/// | to | call |
/// |---|---|
/// | send and receive, blocking | [`send`](Self::send), [`ssend`](Self::ssend), [`recv`](Self::recv), [`recv_vec`](Self::recv_vec), [`send_recv`](Self::send_recv) |
/// | overlap, with borrowed buffers | [`scope`](Self::scope) |
/// | overlap, with owned buffers | [`start_send`](Self::start_send), [`start_recv`](Self::start_recv), [`wait`](Self::wait), [`cancel`](Self::cancel) |
/// | look before receiving | [`probe`](Self::probe), [`peek`](Self::peek), [`claim`](Self::claim) |
/// | react to messages | [`on_complete`](Self::on_complete), [`subscribe`](Self::subscribe) |
/// | avoid copies | [`loan`](Self::loan), [`send_loan`](Self::send_loan), [`recv_view`](Self::recv_view) |
/// | work in groups | [`split`](Self::split), [`barrier`](Self::barrier), [`broadcast`](Self::broadcast), [`allreduce`](Self::allreduce), [`allgather`](Self::allgather) |
/// | share tasks within a node | [`work_queue`](Self::work_queue) |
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
    origin: Origin,
    rank: Rank,
    size: u32,
    world: Group,
    /// Its address also tells this engine's requests from another's.
    orphans: Arc<Orphans>,
    /// The operations of the current scope. Kept between scopes, so that they allocate nothing.
    scoped: Vec<OpId>,
    deferred: Deferred,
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
        settings.validate()?;
        let bootstrap = bootstrap::detect(&settings)?;
        Self::with_bootstrap(settings, bootstrap)
    }

    /// Joins a job whose ranks find each other through `bootstrap`, not through a launcher.
    pub fn with_bootstrap(settings: Settings, bootstrap: Box<dyn Bootstrap>) -> Result<Self> {
        let engine = Box::new(Engine::start(settings, bootstrap)?);
        let Engine { rank, size, .. } = *engine;
        Ok(Self {
            origin: Origin::here(),
            rank,
            size,
            world: Group::new(Context::WORLD, (0..size).map(Rank).collect(), rank),
            orphans: engine.orphans.clone(),
            scoped: Vec::new(),
            deferred: Deferred::default(),
            handle: Handle::Sole(engine),
        })
    }

    /// This process's rank in the job.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many ranks the job has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The group of all ranks. Its messages are those that are sent to a plain [`Rank`].
    pub fn world(&self) -> Group {
        self.world.clone()
    }

    /// Does a bounded amount of work on every transport, and runs the callbacks that are due.
    /// Returns whether anything happened. It never waits.
    #[inline(always)]
    pub fn progress(&mut self) -> Result<bool> {
        let turn = |it: &mut Engine| (it.progress(), it.callbacks.any_due(&it.protocol));
        let (moved, due) = if let Some(engine) = self.sole() {
            turn(engine)
        } else {
            let mut engine = self.observe()?;
            let (moved, due) = turn(&mut engine);
            engine.stirred(moved);
            (moved, due)
        };
        if due {
            self.run_callbacks()?;
        }
        Ok(moved || due)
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
        self.observe()?;
        Ok(Self {
            handle: self.handle.share()?,
            world: self.world(),
            orphans: self.orphans.clone(),
            scoped: Vec::new(),
            deferred: Deferred::default(),
            ..*self
        })
    }

    /// The peers known to have failed, in the order noticed. A peer that closed is not one.
    ///
    /// Remote peers are only watched while something waits for them, or while this is being asked,
    /// so a program that wants to know should ask repeatedly, and poll in between.
    pub fn failures(&mut self) -> Result<Vec<Failure>> {
        self.engine()?.ask_about(None);
        self.progress()?;
        Ok(self.observe()?.protocol.failures().iter().map(|it| Failure::clone(it)).collect())
    }

    /// What this endpoint is waiting for, what it holds, and how many messages it has moved.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        Ok(self.observe()?.snapshot())
    }

    /// The transport that reaches `peer`, or `None` for this rank itself.
    pub fn transport(&mut self, peer: Rank) -> Result<Option<TransportKind>> {
        crate::Peer::from(peer).resolve(self.size)?;
        let engine = self.observe()?;
        Ok((peer != engine.rank).then(|| engine.wire.route(peer)))
    }

    /// The libfabric provider in use, if the job needs one.
    pub fn provider(&mut self) -> Result<Option<String>> {
        Ok(self.observe()?.wire.fabric.as_ref().map(|fabric| fabric.provider().to_owned()))
    }

    /// What a user should know about how the job connected, such as a fast device going unused.
    pub fn notices(&mut self) -> Result<Vec<String>> {
        Ok(self.observe()?.wire.fabric.as_ref().map(|fabric| fabric.notices()).unwrap_or_default())
    }

    /// Leaves the job, as dropping the endpoint does, and says whether a remote peer that may have
    /// had messages still to come was lost meanwhile.
    ///
    /// Unfinished receives are cancelled and unfinished sends withdrawn. This is no barrier: it
    /// waits only until completed sends are delivered, which over the fabric takes a poll by their
    /// receivers. If other [shared](Self::share) handles are left, it only gives up this one.
    pub fn close(mut self) -> Result<()> {
        if !self.origin.is_here() {
            return Err(Error::Forked);
        }
        self.handle.take_last().map_or(Ok(()), |mut engine| engine.close())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // The rings and sockets that a child inherits are still the parent's.
        if !self.origin.is_here() {
            std::mem::forget(std::mem::take(&mut self.handle));
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
