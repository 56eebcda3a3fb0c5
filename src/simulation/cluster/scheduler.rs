//! Runs real threads one at a time, in an order that a seed decides, against a virtual clock.
//!
//! A thread keeps its turn until it pauses. The turn then goes to the thread that is due first, and
//! the clock jumps to that time. Only the thread that has the turn draws random numbers, so a seed
//! always gives the same run.

use std::os::fd::RawFd;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::Rank;

/// The longest that a thread computes between two readings of the clock.
const LONGEST_STEP: Duration = Duration::from_micros(100);
/// The longest that a thread which is ready waits for a CPU.
const LONGEST_DELAY: Duration = Duration::from_millis(2);
/// A thread loses its CPU at one in this many readings of the clock.
const READINGS_PER_PREEMPTION: u32 = 16;

/// Why a thread does not run. Each reason but the last two also ends with the pause's time limit.
#[derive(Clone, Debug, PartialEq)]
pub enum Pause {
    /// It may hold its engine's lock, so the other threads of its rank do not run either.
    Preempted,
    Sleeping,
    Parked,
    /// Until one of these descriptors is readable.
    Polling(Vec<RawFd>),
    /// Until that thread has finished.
    Joining(usize),
    Finished,
}

/// How a run has ended.
pub enum End {
    /// Every thread has finished.
    Finished { elapsed: Duration, fingerprint: u64 },
    /// The clock has passed its limit. The threads never get another turn.
    Hung(String),
}

pub struct Scheduler {
    state: Mutex<State>,
    /// Signalled when the turn moves, and when the run ends.
    changed: Condvar,
    epoch: Instant,
}

struct State {
    rng: Rng,
    now: Duration,
    limit: Duration,
    threads: Vec<Thread>,
    /// How many threads have been added and have yet to ask for their first turn.
    starting: usize,
    turn: Option<usize>,
    /// A hash of every turn so far, and of its time.
    fingerprint: u64,
    end: Option<End>,
}

struct Thread {
    rank: Rank,
    id: Option<ThreadId>,
    pause: Pause,
    due: Duration,
    is_unparked: bool,
}

impl Scheduler {
    /// The first threads are one for each rank. None runs until all have [arrived](Self::arrive).
    pub fn new(seed: u64, ranks: u32, limit: Duration) -> Self {
        let state = State {
            rng: Rng::with_seed(seed),
            now: Duration::ZERO,
            limit,
            threads: (0..ranks).map(|rank| Thread::new(Rank(rank), Duration::ZERO)).collect(),
            starting: ranks as usize,
            turn: None,
            fingerprint: 0,
            end: None,
        };
        Self { state: state.into(), changed: Condvar::new(), epoch: Instant::now() }
    }

    /// Adds a thread to a run that has begun, and returns its number.
    pub fn add_thread(&self, rank: Rank) -> usize {
        let mut state = self.lock();
        let thread = Thread::new(rank, state.now);
        state.threads.push(thread);
        state.threads.len() - 1
    }

    /// Waits for the first turn of thread `me`.
    pub fn arrive(&self, me: usize) {
        let mut state = self.lock();
        state.threads[me].id = Some(std::thread::current().id());
        if state.starting > 0 {
            state.starting -= 1;
            if state.starting == 0 {
                state.pass_turn();
                self.changed.notify_all();
            }
        }
        drop(self.await_turn(state, me));
    }

    /// The time, which does not move during start-up.
    pub fn now(&self) -> Instant {
        self.epoch + self.lock().now
    }

    pub fn elapsed(&self) -> Duration {
        self.lock().now
    }

    /// Lets some time pass, as thread `me` computes. Other ranks may run meanwhile.
    pub fn compute(&self, me: usize) {
        let mut state = self.lock();
        if state.turn != Some(me) {
            return;
        }
        let step = random_time(&mut state.rng, LONGEST_STEP);
        state.now += step;
        if state.rng.u32(..READINGS_PER_PREEMPTION) == 0 {
            drop(state);
            self.pause(me, Pause::Preempted, Duration::ZERO);
        }
    }

    /// Gives up the turn of thread `me` until `pause` is over, or for about `limit`.
    pub fn pause(&self, me: usize, pause: Pause, limit: Duration) {
        let mut state = self.lock();
        let delay = random_time(&mut state.rng, LONGEST_DELAY);
        state.threads[me].due = state.now.saturating_add(limit).saturating_add(delay);
        state.threads[me].pause = pause.clone();
        state.pass_turn();
        if state.turn != Some(me) {
            self.changed.notify_all();
        }
        if pause != Pause::Finished {
            self.await_turn(state, me).threads[me].is_unparked &= pause != Pause::Parked;
        }
    }

    pub fn unpark(&self, id: ThreadId) {
        let mut state = self.lock();
        state.threads.iter_mut().for_each(|thread| thread.is_unparked |= thread.id == Some(id));
    }

    pub fn await_end(&self) -> End {
        let state = self.changed.wait_while(self.lock(), |state| state.end.is_none());
        state.unwrap().end.take().expect("the wait is over")
    }

    fn await_turn<'a>(&self, state: MutexGuard<'a, State>, me: usize) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, |state| state.turn != Some(me)).unwrap()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn pass_turn(&mut self) {
        for nth in 0..self.threads.len() {
            if self.is_woken(&self.threads[nth]) {
                let woken = self.now + random_time(&mut self.rng, LONGEST_DELAY);
                self.threads[nth].due = self.threads[nth].due.min(woken);
            }
        }
        let ready = self.threads.iter().enumerate().filter(|(_, thread)| self.may_run(thread));
        self.turn = ready.min_by_key(|(_, thread)| thread.due).map(|(nth, _)| nth);
        let Some(next) = self.turn else {
            self.end = Some(End::Finished { elapsed: self.now, fingerprint: self.fingerprint });
            return;
        };
        self.now = self.now.max(self.threads[next].due);
        let turn = self.now.as_nanos() as u64 ^ next as u64;
        self.fingerprint = (self.fingerprint ^ turn).wrapping_mul(0x100_0000_01b3);
        if self.now > self.limit {
            (self.turn, self.end) = (None, Some(End::Hung(self.describe_hang())));
        }
    }

    fn is_woken(&self, thread: &Thread) -> bool {
        match &thread.pause {
            Pause::Parked => thread.is_unparked,
            Pause::Polling(descriptors) => descriptors.iter().copied().any(is_readable),
            Pause::Joining(other) => self.threads[*other].pause == Pause::Finished,
            Pause::Preempted | Pause::Sleeping | Pause::Finished => false,
        }
    }

    fn may_run(&self, thread: &Thread) -> bool {
        let holds_lock = |it: &Thread| it.rank == thread.rank && it.pause == Pause::Preempted;
        thread.pause != Pause::Finished
            && (holds_lock(thread) || !self.threads.iter().any(holds_lock))
    }

    fn describe_hang(&self) -> String {
        let left = self.threads.iter().filter(|thread| thread.pause != Pause::Finished);
        let left: Vec<_> = left.map(|thread| thread.rank.0).collect();
        format!("threads of ranks {left:?} still run after {:?} of virtual time", self.limit)
    }
}

impl Thread {
    fn new(rank: Rank, due: Duration) -> Self {
        Self { rank, id: None, pause: Pause::Sleeping, due, is_unparked: false }
    }
}

/// A time of up to `longest`, with each of twelve orders of binary magnitude about as likely.
pub fn random_time(rng: &mut Rng, longest: Duration) -> Duration {
    let longest = longest.as_nanos() as u64 >> rng.u32(..12);
    Duration::from_nanos(rng.u64(1..=longest.max(1)))
}

fn is_readable(fd: RawFd) -> bool {
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the one entry outlives the call.
    unsafe { libc::poll(&mut watched, 1, 0) > 0 }
}
