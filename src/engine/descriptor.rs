//! Sleeping in the caller's own event loop, on one descriptor for every transport.
//!
//! The descriptor is an epoll set of the transports' descriptors and an eventfd. Once it is *armed*,
//! traffic makes it readable. So does any call on the engine, since that may undo the arming, or
//! finish what the sleeper waits for.
#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll;

use super::{Engine, Handle, OpId, system};
use crate::transport::Transport;
use crate::{Error, Result};

fn refused(error: rustix::io::Errno) -> Error {
    Error::system(format!("cannot set up the endpoint's descriptor: {error}"))
}

impl Engine {
    fn descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        if let Some(set) = &self.threads.descriptor {
            return Ok(set.clone());
        }
        let (bell, data) = (self.threads.event_loop.open()?, epoll::EventData::new_u64(0));
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(refused)?;
        epoll::add(&set, bell, data, epoll::EventFlags::IN).map_err(refused)?;
        Ok(self.threads.descriptor.insert(set.into()).clone())
    }

    /// Returns the longest sleep that misses nothing, or `None` if there is work. Completions that are
    /// queued count as work only for a caller that reads them.
    pub(super) fn arm(&mut self, reads_completions: bool) -> Result<Option<Duration>> {
        let set = self.descriptor()?;
        self.disarm();
        let moved = self.do_what_is_due(system::now()) | self.poll();
        if moved || reads_completions && self.protocol.has_completions() {
            return Ok(None);
        }
        let Some(sleep) = self.wire.prepare_sleep() else { return Ok(None) };
        let limit = sleep.at_most(self.longest_sleep()).include_in(&set).map_err(refused)?;
        self.threads.event_loop.is_armed = true;
        Ok(Some(limit))
    }

    pub(super) fn disarm(&mut self) {
        self.threads.sleeper.ring();
        self.threads.event_loop.reset();
        self.wire.end_sleep();
    }
}

impl Handle {
    pub fn descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        self.lock(false, Engine::descriptor)?
    }

    pub fn arm(&mut self) -> Result<Option<Duration>> {
        let limit = self.with(|engine| engine.arm(true))??;
        if limit.is_some() {
            // Only calls that take the lock look for a sleeper.
            self.put_under_lock()?;
        }
        Ok(limit)
    }

    /// Whether a wait for `id` would return at once. It wakes no sleeper.
    pub fn is_ready(&mut self, id: OpId) -> Result<bool> {
        self.lock(false, |engine| engine.protocol.watch(id))
    }

    /// Whether that wait would give an error.
    pub fn has_failed(&mut self, id: OpId) -> Result<bool> {
        self.lock(false, |engine| engine.protocol.has_failed(id))
    }

    /// Spins for a moment unless `id` is ready, and says whether it has finished without an error.
    #[inline]
    pub fn succeeds_soon(&mut self, id: OpId) -> Result<bool> {
        self.with(|engine| {
            engine.watch_and_spin(id);
            engine.protocol.is_finished(id) && !engine.protocol.has_failed(id)
        })
    }

    pub fn disarm(&mut self) -> Result<()> {
        self.lock(false, Engine::disarm)?;
        self.take_from_under_lock();
        Ok(())
    }
}
