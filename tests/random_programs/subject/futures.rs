//! Steps with futures, on an executor that polls a task only once it has been woken.

use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::Result;
use futures_lite::StreamExt;

use super::super::api::{self, AsyncEndpoint, Endpoint, Error, Rank, Status, Tag};
use super::super::reference::Receive;
use super::super::system;
use super::{Subject, log, take_any};

type Received = api::Result<(Vec<u8>, Status)>;

/// The subject's async handle, and its pending futures.
pub struct Tasks {
    pub receives: Vec<(Receive, Task<Received>)>,
    ep: AsyncEndpoint,
    executor: Executor,
}

struct Executor {
    driver: Task<api::Result<()>>,
    descriptor: Arc<OwnedFd>,
    /// For how long the driver has last asked to sleep.
    limit: Rc<Cell<Duration>>,
}

pub struct Task<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    woken: Arc<Woken>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<T> Task<T> {
    fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: Box::pin(future), woken: Woken(true.into()).into() }
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Relaxed)
    }

    fn poll_once(&mut self) -> Poll<T> {
        self.woken.0.store(false, Relaxed);
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }

    /// Polls until the task waits. A receive has then been posted, even if it yielded first.
    fn run(&mut self) -> Option<T> {
        while self.is_woken() {
            if let Poll::Ready(outcome) = self.poll_once() {
                return Some(outcome);
            }
        }
        None
    }
}

impl Executor {
    fn new(driver: api::Driver) -> Self {
        let (descriptor, limit) = (driver.descriptor(), Rc::<Cell<_>>::default());
        let asked = limit.clone();
        // The sleep itself is in `block_on`, which polls the driver again when that is over.
        let sleep = move |limit| {
            asked.set(limit);
            let mut has_slept = false;
            poll_fn(move |_| match std::mem::replace(&mut has_slept, true) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            })
        };
        Self { driver: Task::new(driver.run(sleep)), descriptor, limit }
    }

    fn block_on<T>(&mut self, mut task: Task<T>) -> T {
        loop {
            if let Some(outcome) = task.run() {
                return outcome;
            }
            assert!(self.driver.poll_once().is_pending(), "the driver has ended");
            if !task.is_woken() && !self.driver.is_woken() {
                system::poll([self.descriptor.as_raw_fd()], self.limit.get());
            }
        }
    }
}

impl Tasks {
    fn new(ep: Endpoint) -> Result<Self> {
        let (ep, driver) = ep.into_async()?;
        Ok(Self { receives: Vec::new(), ep, executor: Executor::new(driver) })
    }

    /// Drops the pending futures, and closes the handle.
    pub fn close(mut self, is_awaited: bool) -> api::Result<()> {
        drop(self.receives);
        if is_awaited {
            self.executor.block_on(Task::new(self.ep.shutdown()))
        } else {
            self.ep.close()
        }
    }
}

impl Subject {
    pub(super) fn start_future(&mut self) -> Result<()> {
        let name = self.pick(&["recv", "recv_vec", "messages", "probe", "claim"]);
        if matches!(name, "probe" | "claim") {
            return self.await_probe(name);
        }
        let (receive, ep, buffer) = (self.post(), self.tasks()?.ep.clone(), self.buffer());
        let (from, tags) = (receive.from(), receive.tags);
        log!(self, "poll a future of {name} {receive:?}");
        let mut task = Task::new(async move {
            match name {
                "recv" => ep.recv(from, tags, buffer).await,
                "recv_vec" => ep.recv_vec(from, tags).await,
                // A stream just ends where a receive reports that its peer has closed.
                _ => ep.messages(from, tags).next().await.unwrap_or_else(|| {
                    let rank = receive.source.ok_or(Error::Cancelled)?;
                    Err(Error::PeerClosed { rank, host: "".into() })
                }),
            }
        });
        if let Some(received) = task.run() {
            return self.collect_vector(receive, received);
        }
        self.tasks()?.receives.push((receive, task));
        self.maybe_provide_for(receive)
    }

    fn await_probe(&mut self, name: &'static str) -> Result<()> {
        let Some(receive) = self.post_and_provide()? else { return Ok(()) };
        let (ep, from, tags) = (self.tasks()?.ep.clone(), receive.from(), receive.tags);
        log!(self, "await {name} {receive:?}");
        let found = self.tasks()?.executor.block_on(Task::new(async move {
            match name {
                "probe" => ep.probe(from, tags).await.map(|status| (status, None)),
                _ => ep.claim(from, tags).await.map(|claim| (claim.status(), Some(claim))),
            }
        }));
        match found {
            Ok((status, claim)) => self.judge_probe(receive, Ok(status), claim),
            Err(error) => self.judge_probe(receive, Err(error), None),
        }
    }

    pub(super) fn await_future(&mut self) -> Result<()> {
        let Some((receive, task)) = self.any_future() else { return Ok(()) };
        if !self.provide_for(receive)? {
            self.tasks()?.receives.push((receive, task));
            return Ok(());
        }
        log!(self, "await {receive:?}");
        let received = self.tasks()?.executor.block_on(task);
        self.collect_vector(receive, received)
    }

    /// The driver may first have a few turns, in which the future is woken but not polled.
    pub(super) fn drop_future(&mut self) -> Result<()> {
        let Some((receive, task)) = self.any_future() else { return Ok(()) };
        let turns = self.pick(&[0, 0, 1, 5]);
        log!(self, "drop the future of {receive:?}, after {turns} turns of the driver");
        for _ in 0..turns {
            assert!(self.tasks()?.executor.driver.poll_once().is_pending(), "the driver has ended");
        }
        drop(task);
        self.give_up(receive)
    }

    /// The send goes on whether it is awaited or dropped.
    pub(super) fn send_in_a_task(&mut self, peer: Rank, tag: Tag, bytes: Vec<u8>) -> Result<()> {
        let ep = self.tasks()?.ep.clone();
        if self.rng.bool() {
            drop(ep.send(peer, tag, bytes));
        } else {
            let send = Task::new(async move { ep.send(peer, tag, bytes).await });
            self.tasks()?.executor.block_on(send)?;
        }
        Ok(())
    }

    pub(super) fn collect_vector(&mut self, receive: Receive, received: Received) -> Result<()> {
        match received {
            Ok((bytes, status)) => self.collect(receive, Ok(status), &bytes),
            Err(error) => self.collect(receive, Err(error), &[]),
        }
    }

    fn any_future(&mut self) -> Option<(Receive, Task<Received>)> {
        take_any(&mut self.rng, &mut self.tasks.as_mut()?.receives)
    }

    fn tasks(&mut self) -> Result<&mut Tasks> {
        let tasks = match self.tasks.take() {
            Some(tasks) => tasks,
            None => Tasks::new(self.ep.share()?)?,
        };
        Ok(self.tasks.insert(tasks))
    }
}
