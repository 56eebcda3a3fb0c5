//! What a simulated thread has in place of the operating system.
//!
//! The library calls the functions here wherever it would read the clock or give up its CPU. On a
//! thread that is not simulated they do the real thing, so other tests are not affected.

use std::cell::OnceCell;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::Shared;
use super::network::{Accident, Port};
use super::scheduler::Pause;
use crate::Rank;
use crate::transport::{Job, Sleep};

/// How often the kernel's coarse clock moves, in milliseconds.
const COARSE_STEP: u64 = 4;

thread_local! {
    static CURRENT: OnceCell<Simulated> = const { OnceCell::new() };
}

#[derive(Clone)]
struct Simulated {
    cluster: Arc<Shared>,
    rank: Rank,
    /// The scheduler's number for this thread.
    number: usize,
}

impl Simulated {
    fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.get().cloned()).ok().flatten()
    }

    fn pause(&self, pause: Pause, limit: Duration) {
        self.cluster.scheduler.pause(self.number, pause, limit);
    }

    /// Starts a thread that runs `set_up` at once, and then `body` in its turns.
    fn start<S, R: Send + 'static>(
        self,
        set_up: impl FnOnce() -> S + Send + 'static,
        body: impl FnOnce(S) -> R + Send + 'static,
    ) -> JoinHandle<R> {
        let number = self.number;
        // A crash prints the thread's name, and nothing that the test has printed.
        let name = format!("seed {} rank {}", self.cluster.seed, self.rank);
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            CURRENT.with(|current| _ = current.set(self.clone()));
            let ready = catch_unwind(AssertUnwindSafe(set_up));
            self.cluster.scheduler.arrive(number);
            let outcome = ready.and_then(|ready| catch_unwind(AssertUnwindSafe(|| body(ready))));
            self.pause(Pause::Finished, Duration::MAX);
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        });
        JoinHandle { thread: thread.expect("a thread can be started"), number }
    }
}

pub struct JoinHandle<R> {
    thread: std::thread::JoinHandle<R>,
    number: usize,
}

impl<R> JoinHandle<R> {
    pub fn join(self) -> std::thread::Result<R> {
        if let Some(me) = Simulated::current() {
            me.pause(Pause::Joining(self.number), Duration::MAX);
        }
        self.thread.join()
    }
}

/// Starts the first thread of `rank`. The ranks run `set_up` side by side, while the clock stands still.
pub(super) fn start_rank<S, R: Send + 'static>(
    cluster: Arc<Shared>,
    rank: Rank,
    set_up: impl FnOnce() -> S + Send + 'static,
    body: impl FnOnce(S) -> R + Send + 'static,
) -> JoinHandle<R> {
    Simulated { cluster, rank, number: rank.index() }.start(set_up, body)
}

/// Starts another thread of the caller's rank.
pub fn spawn<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    let me = Simulated::current().expect("the caller is simulated");
    let number = me.cluster.scheduler.add_thread(me.rank);
    Simulated { number, ..me }.start(|| (), |()| body())
}

/// Sleeps until one of `descriptors` is readable, or for `limit`.
pub fn poll(descriptors: impl IntoIterator<Item = RawFd>, limit: Duration) {
    let me = Simulated::current().expect("the caller is simulated");
    me.pause(Pause::Polling(descriptors.into_iter().collect()), limit);
}

pub fn now() -> Instant {
    let Some(me) = Simulated::current() else { return Instant::now() };
    me.cluster.scheduler.compute(me.number);
    me.cluster.scheduler.now()
}

pub fn coarse_now() -> Timespec {
    let Some(me) = Simulated::current() else { return clock_gettime(ClockId::MonotonicCoarse) };
    me.cluster.scheduler.compute(me.number);
    let millis = me.cluster.scheduler.elapsed().as_millis() as u64;
    Duration::from_millis(millis - millis % COARSE_STEP).try_into().expect("a run is short")
}

pub fn yield_now() {
    match Simulated::current() {
        Some(me) => me.pause(Pause::Sleeping, Duration::ZERO),
        None => std::thread::yield_now(),
    }
}

pub fn park_timeout(limit: Duration) {
    match Simulated::current() {
        Some(me) => me.pause(Pause::Parked, limit),
        None => std::thread::park_timeout(limit),
    }
}

pub fn unpark(thread: &Thread) {
    match Simulated::current() {
        Some(me) => me.cluster.scheduler.unpark(thread.id()),
        None => thread.unpark(),
    }
}

pub fn sleep(sleep: Sleep, alarm: Option<RawFd>) {
    match Simulated::current() {
        Some(_) => poll(sleep.descriptors.into_iter().chain([alarm]).flatten(), sleep.limit),
        None => sleep.run(alarm),
    }
}

/// Has the caller's rank suffer an `accident` once it has sent this many `frames` to other nodes.
pub fn arrange(accident: Accident, frames: usize) {
    let me = Simulated::current().expect("the caller is simulated");
    me.cluster.switch.arrange(me.rank, accident, frames);
}

/// Whether the simulated machines have more ranks than CPUs, if this thread runs on one.
pub fn is_crowded() -> Option<bool> {
    Simulated::current().map(|me| me.cluster.is_crowded)
}

/// This rank's port on the simulated network, if this thread is simulated.
pub fn port(job: &Job) -> Option<Port> {
    Simulated::current().map(|me| Port::new(me.cluster, job))
}
