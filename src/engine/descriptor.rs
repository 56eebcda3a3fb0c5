//! Sleeping in the caller's own event loop, on one descriptor for every transport.
//!
//! The descriptor is an epoll set of the transports' descriptors and an eventfd. Once it is *armed*,
//! traffic makes it readable. So does any call on the engine, since that may undo the arming, or
//! finish what the sleeper waits for.
#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};

use super::{Engine, Handle, OpId, system};
use crate::transport::Transport;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Descriptor {
    /// The epoll set, and the eventfd in it. They are opened on first use.
    files: Option<(Arc<OwnedFd>, OwnedFd)>,
    armed: bool,
    /// Whether the eventfd is readable.
    signalled: bool,
}

impl Descriptor {
    fn open(&mut self) -> Result<&Arc<OwnedFd>> {
        let open = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(&set, &event, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            Ok((Arc::new(set), event))
        };
        let files = self.files.take().map_or_else(open, Ok).map_err(refused)?;
        Ok(&self.files.insert(files).0)
    }

    /// Makes the descriptor readable, if it is armed.
    #[inline(always)]
    pub fn signal(&mut self) {
        if self.armed {
            self.write_event();
        }
    }

    #[cold]
    fn write_event(&mut self) {
        (self.armed, self.signalled) = (false, true);
        let _ = self.files.as_ref().map(|(_, event)| rustix::io::write(event, &1u64.to_ne_bytes()));
    }

    fn reset(&mut self) {
        self.armed = false;
        if let Some((_, event)) = self.files.as_ref().filter(|_| self.signalled) {
            let _ = rustix::io::read(event, &mut [0; 8]);
            self.signalled = false;
        }
    }
}

fn refused(error: rustix::io::Errno) -> Error {
    Error::system(format!("cannot set up the endpoint's descriptor: {error}"))
}

impl Engine {
    /// Returns the longest sleep that misses nothing, or `None` if there is work. Completions that are
    /// queued count as work only for a caller that reads them.
    pub(super) fn arm(&mut self, reads_completions: bool) -> Result<Option<Duration>> {
        let set = self.threads.descriptor.open()?.clone();
        self.disarm();
        let moved = self.do_what_is_due(system::now()) | self.poll();
        if moved || reads_completions && self.protocol.has_completions() {
            return Ok(None);
        }
        let Some(nap) = self.wire.prepare_nap() else { return Ok(None) };
        let limit = nap.at_most(self.longest_sleep()).include_in(&set).map_err(refused)?;
        self.threads.descriptor.armed = true;
        Ok(Some(limit))
    }

    pub(super) fn disarm(&mut self) {
        self.threads.rouse_poller();
        self.threads.descriptor.reset();
        self.wire.end_nap();
    }
}

impl Handle {
    pub fn descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        self.lock(false, |engine| engine.threads.descriptor.open().cloned())?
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

    pub fn disarm(&mut self) -> Result<()> {
        self.lock(false, Engine::disarm)?;
        self.take_from_under_lock();
        Ok(())
    }
}
