//! A queue of tasks that the ranks of a node share: an MPMC ring, with waits that drive the engine.
#![forbid(unsafe_code)]

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use bytemuck::Pod;
use rustix::rand::{GetRandomFlags, getrandom};
use shm_ring::{Consumer, Mpmc, Producer, RecvError, Ring, SendError, descriptor};

use super::invalid;
use crate::{Endpoint, Error, Group, Rank, Result};

/// No wait, but unlike a `try_` call it always looks whether it is time to check for the dead.
const GLANCE: Option<Duration> = Some(Duration::ZERO);

/// One rank's handle to its node's queue of tasks, from [`Endpoint::work_queue`].
///
/// Any rank may push and any may pop. Each task is popped once, and one rank's tasks in the order
/// pushed. A rank that stops or dies holds up nobody, and takes with it only a task that it popped.
///
/// ```
/// let mut ep = nearwire::Endpoint::from_env()?;
/// let mut queue = ep.work_queue::<u32>(64)?;
/// if ep.node()?.rank().0 == 0 {
///     (0..50).try_for_each(|task| queue.push(&mut ep, &task))?;
/// }
/// queue.finish_pushing();
/// while let Some(task) = queue.pop(&mut ep)? {
///     println!("rank {} has task {task}", ep.rank());
/// }
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct WorkQueue<T> {
    producer: Option<Producer<T, Mpmc>>,
    consumer: Consumer<T, Mpmc>,
    node: Group,
}

impl Endpoint {
    /// Opens a queue with room for at least `capacity` tasks. It is a collective of the
    /// [`node`](Self::node), whose ranks must agree on the capacity and the size of `T`.
    pub fn work_queue<T: Pod>(&mut self, capacity: usize) -> Result<WorkQueue<T>> {
        let node = self.node()?;
        // Every rank takes every step, whatever has failed, and no step blocks outside the engine.
        let mut name = [0; 16];
        let host = (node.rank() == Rank(0)).then(|| Host::<T>::new(capacity, &mut name));
        let named = self.broadcast(&node, Rank(0), &mut name);
        let part = self.agree(&node, named.and(host.transpose())).and_then(|host| match host {
            Some(host) => Ok(Part::Host(host)),
            None => connect(name).map(Part::Guest).map_err(cannot_open),
        });
        let part = self.agree(&node, part).and_then(Part::serve);
        let ring = self.agree(&node, part).and_then(Part::into_ring);
        let queue = ring.and_then(|ring| WorkQueue::join(&ring, capacity, node.clone()));
        // Until all have joined, the first to finish pushing would seem to be the last.
        self.agree(&node, queue)
    }

    /// A barrier that fails on every member if `outcome` has failed on any.
    fn agree<R>(&mut self, group: &Group, outcome: Result<R>) -> Result<R> {
        const NOBODY: u32 = u32::MAX;
        let mut culprit = [if outcome.is_ok() { NOBODY } else { self.rank().0 }];
        let reduced = self.allreduce(group, &mut culprit, u32::min);
        let value = outcome?;
        reduced?;
        match culprit {
            [NOBODY] => Ok(value),
            [rank] => Err(cannot_open(format_args!("it failed on rank {rank}"))),
        }
    }
}

impl<T: Pod> WorkQueue<T> {
    fn join(ring: &Ring<T, Mpmc>, capacity: usize, node: Group) -> Result<Self> {
        if ring.capacity() != capacity {
            return Err(invalid(format_args!(
                "this rank asks for a work queue of {capacity} tasks, and its node's first for {}",
                ring.capacity()
            )));
        }
        let producer = Some(ring.producer().map_err(cannot_open)?);
        Ok(Self { producer, consumer: ring.consumer().map_err(cannot_open)?, node })
    }

    /// Adds a task, waiting for room. The endpoint keeps moving meanwhile.
    pub fn push(&mut self, ep: &mut Endpoint, task: &T) -> Result<()> {
        if !self.try_push(task)? {
            self.wait(ep, "for room in a work queue", |queue| {
                let sent =
                    queue.producer().and_then(|producer| pushed(producer.send(task, GLANCE)));
                sent.map(|sent| sent.then_some(())).transpose()
            })?;
        }
        Ok(())
    }

    /// Adds a task if there is room, and says whether there was.
    pub fn try_push(&mut self, task: &T) -> Result<bool> {
        pushed(self.producer()?.try_send(task))
    }

    /// Promises that this rank will push no more. Dropping the queue, or dying, does the same.
    pub fn finish_pushing(&mut self) {
        self.producer = None;
    }

    /// Takes the oldest task, waiting for one. The endpoint keeps moving meanwhile.
    ///
    /// `None` once the queue is empty and every rank, this one too, has
    /// [finished pushing](Self::finish_pushing).
    pub fn pop(&mut self, ep: &mut Endpoint) -> Result<Option<T>> {
        self.wait(ep, "for a task from a work queue", |queue| match queue.consumer.recv(GLANCE) {
            Err(RecvError::Empty) => None,
            outcome => Some(popped(outcome.map(|task| *task))),
        })
    }

    /// Takes the oldest task, if there is one now.
    pub fn try_pop(&mut self) -> Result<Option<T>> {
        popped(self.consumer.try_recv().map(|task| *task))
    }

    fn producer(&mut self) -> Result<&mut Producer<T, Mpmc>> {
        self.producer.as_mut().ok_or_else(|| invalid("a push after `finish_pushing`"))
    }

    fn wait<R>(
        &mut self,
        ep: &mut Endpoint,
        what: &'static str,
        mut attempt: impl FnMut(&mut Self) -> Option<Result<R>>,
    ) -> Result<R> {
        // A rank that has finished pushing always gets an answer, once the others have gone.
        let node = self.producer.is_some().then(|| self.node.clone());
        let outcome = ep.wait_until(what, node.as_ref(), || attempt(self));
        if let Err(Error::Deadlock(_)) = outcome {
            // The last of the others may have just pushed, popped, or died with a slot.
            self.producer()?.recover();
            if let Some(late) = attempt(self) {
                return late;
            }
        }
        outcome?
    }
}

fn pushed(outcome: Result<(), SendError>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(SendError::Full) => Ok(false),
        Err(SendError::Forked) => Err(Error::Forked),
        Err(error) => Err(system(error)),
    }
}

fn popped<T>(outcome: Result<T, RecvError>) -> Result<Option<T>> {
    match outcome {
        Ok(task) => Ok(Some(task)),
        Err(RecvError::Empty | RecvError::Gone) => Ok(None),
        Err(RecvError::Forked) => Err(Error::Forked),
        Err(error) => Err(system(error)),
    }
}

/// The node's first rank makes the ring, and passes it to the others over a socket.
struct Host<T> {
    ring: Ring<T, Mpmc>,
    listener: UnixListener,
}

enum Part<T> {
    Host(Host<T>),
    Guest(UnixStream),
}

impl<T: Pod> Host<T> {
    fn new(capacity: usize, name: &mut [u8; 16]) -> Result<Self> {
        getrandom(&mut *name, GetRandomFlags::empty()).map_err(cannot_open)?;
        let listener = address(*name).and_then(|address| UnixListener::bind_addr(&address));
        let listener = listener.map_err(cannot_open)?;
        listener.set_nonblocking(true).map_err(cannot_open)?;
        Ok(Self { ring: Ring::new(capacity).map_err(cannot_open)?, listener })
    }

    /// Every guest has connected by now, so this never waits.
    fn serve(&self) -> io::Result<()> {
        loop {
            let guest = match self.listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                accepted => accepted?.0,
            };
            if descriptor::same_user(&guest)? {
                // A guest that gets nothing fails, and says so at the next step.
                let _ = descriptor::send(&guest, self.ring.as_fd());
            }
        }
    }
}

impl<T: Pod> Part<T> {
    fn serve(self) -> Result<Self> {
        if let Self::Host(host) = &self {
            host.serve().map_err(cannot_open)?;
        }
        Ok(self)
    }

    fn into_ring(self) -> Result<Ring<T, Mpmc>> {
        match self {
            Self::Host(host) => Ok(host.ring),
            Self::Guest(host) => {
                Ring::from_fd(descriptor::receive(&host).map_err(cannot_open)?).map_err(cannot_open)
            }
        }
    }
}

fn connect(name: [u8; 16]) -> io::Result<UnixStream> {
    let host = UnixStream::connect_addr(&address(name)?)?;
    if descriptor::same_user(&host)? {
        Ok(host)
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

fn address(name: [u8; 16]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("nearwire/queue/{:032x}", u128::from_le_bytes(name)))
}

fn system(what: impl Display) -> Error {
    Error::System(what.to_string().into())
}

fn cannot_open(reason: impl Display) -> Error {
    system(format_args!("cannot open a work queue: {reason}"))
}
