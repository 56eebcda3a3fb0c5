//! Getting at the engine: directly while an endpoint has one handle, and under a lock once shared.
//!
//! A sleeper never holds the lock. One thread, the watcher, sleeps on the transports' descriptors;
//! any others wait on a condition variable; and whoever changes something wakes them all.
#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use shm_ring::Origin;

use super::Endpoint;
use crate::engine::Engine;
use crate::protocol::OpId;
use crate::transport::sleep;
use crate::{Error, Result};

#[derive(Default)]
pub(super) enum Handle {
    Sole(Box<Engine>),
    Shared(Arc<Shared>),
    /// Only while the endpoint is being dropped.
    #[default]
    Gone,
}

pub(super) struct Shared {
    state: Mutex<State>,
    followers: Condvar,
    watcher: OwnedFd,
}

pub(crate) struct State {
    engine: Box<Engine>,
    watcher: Watcher,
    followers: usize,
}

#[derive(PartialEq)]
enum Watcher {
    Nobody,
    Asleep,
    Poked,
}

impl Handle {
    #[inline(always)]
    pub fn sole(&mut self, origin: Origin) -> Option<&mut Engine> {
        match self {
            Self::Sole(engine) if origin.is_here() => Some(engine),
            _ => None,
        }
    }

    pub fn share(&mut self) -> Result<Self> {
        if let Self::Shared(shared) = self {
            return Ok(Self::Shared(shared.clone()));
        }
        let watcher = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::system(format!("cannot open an eventfd: {error}")))?;
        let engine = self.take_last().ok_or(Error::Forked)?;
        let state = Mutex::new(State { engine, watcher: Watcher::Nobody, followers: 0 });
        *self = Self::Shared(Arc::new(Shared { state, followers: Condvar::new(), watcher }));
        self.share()
    }

    /// Gives up this handle, and returns the engine if there is no other.
    pub fn take_last(&mut self) -> Option<Box<Engine>> {
        match std::mem::take(self) {
            Self::Sole(engine) => Some(engine),
            Self::Shared(shared) => {
                let state = Arc::into_inner(shared)?.state.into_inner();
                Some(state.unwrap_or_else(PoisonError::into_inner).engine)
            }
            Self::Gone => None,
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The engine, for as long as this lives.
pub(crate) enum Access<'a> {
    Sole(&'a mut Engine),
    Shared(Locked<'a>),
}

pub(crate) struct Locked<'a> {
    shared: &'a Arc<Shared>,
    /// Absent only during a nap.
    state: Option<MutexGuard<'a, State>>,
    stirred: bool,
}

impl Endpoint {
    /// The engine, to change something that a sleeping thread may care about.
    #[inline(always)]
    pub(crate) fn engine(&mut self) -> Result<Access<'_>> {
        self.observe().map(|mut engine| {
            engine.stirred(true);
            engine
        })
    }

    /// The engine, leaving other threads asleep unless [`Access::stirred`] says otherwise.
    #[inline(always)]
    pub(crate) fn observe(&mut self) -> Result<Access<'_>> {
        match &mut self.handle {
            _ if !self.origin.is_here() => Err(Error::Forked),
            Handle::Sole(engine) => Ok(Access::Sole(engine)),
            Handle::Shared(shared) => Ok(Access::Shared(Locked::new(shared))),
            Handle::Gone => Err(Error::Forked),
        }
    }

    /// The current scope's operations, beside [`sole`](Self::sole).
    #[inline(always)]
    pub(super) fn scoped_and_sole(&mut self) -> (&[OpId], Option<&mut Engine>) {
        (&self.scoped, self.handle.sole(self.origin))
    }

    /// The engine, if no lock is needed to reach it.
    #[inline(always)]
    pub(crate) fn sole(&mut self) -> Option<&mut Engine> {
        self.handle.sole(self.origin)
    }
}

impl Access<'_> {
    #[inline(always)]
    pub fn stirred(&mut self, moved: bool) {
        if let Self::Shared(locked) = self {
            locked.stirred |= moved;
        }
    }

    /// Whether another thread may use the engine.
    #[inline]
    pub fn has_company(&self) -> bool {
        matches!(self, Self::Shared(locked) if Arc::strong_count(locked.shared) > 1)
    }

    /// Sleeps until there may be work, or for `limit`. Returns whether another thread ended it.
    pub fn nap(&mut self, limit: Duration) -> bool {
        match self {
            Self::Sole(engine) => {
                engine.wire.nap(limit);
                false
            }
            Self::Shared(locked) => locked.nap(limit),
        }
    }
}

impl<'a> Locked<'a> {
    #[inline(never)]
    fn new(shared: &'a Arc<Shared>) -> Self {
        Self { shared, state: Some(shared.lock()), stirred: false }
    }

    fn nap(&mut self, limit: Duration) -> bool {
        self.wake_sleepers();
        let Some(mut state) = self.state.take() else { return false };
        let mut poked = false;
        if state.watcher != Watcher::Nobody {
            state.followers += 1;
            let waited = self.shared.followers.wait_timeout(state, limit);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.followers -= 1;
        } else if let Some(naps) = state.engine.wire.prepare_naps() {
            state.watcher = Watcher::Asleep;
            drop(state);
            sleep(naps, Some(self.shared.watcher.as_raw_fd()), limit);
            state = self.shared.lock();
            poked = std::mem::replace(&mut state.watcher, Watcher::Nobody) == Watcher::Poked;
            if poked {
                let _ = rustix::io::read(&self.shared.watcher, &mut [0; 8]);
            }
            state.engine.wire.end_nap();
            // This thread's wait may be over, and then a follower must take its place.
            self.stirred = true;
        }
        self.state = Some(state);
        poked
    }

    #[inline(never)]
    fn wake_sleepers(&mut self) {
        let Some(state) = self.state.as_mut().filter(|_| std::mem::take(&mut self.stirred)) else {
            return;
        };
        if state.watcher == Watcher::Asleep {
            state.watcher = Watcher::Poked;
            let _ = rustix::io::write(&self.shared.watcher, &1u64.to_ne_bytes());
        }
        if state.followers > 0 {
            self.shared.followers.notify_all();
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wake_sleepers();
    }
}

impl Deref for Access<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        match self {
            Self::Sole(engine) => engine,
            Self::Shared(locked) => &locked.state.as_ref().expect("the lock is held").engine,
        }
    }
}

impl DerefMut for Access<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        match self {
            Self::Sole(engine) => engine,
            Self::Shared(locked) => &mut locked.state.as_mut().expect("the lock is held").engine,
        }
    }
}
