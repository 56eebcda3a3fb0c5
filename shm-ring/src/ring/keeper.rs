//! Keeps a ring's name alive, and lets newcomers in.
//!
//! The name is a listening socket. Each newcomer is sent that socket along with the segment, so it
//! stays bound until the last of them has gone. Each process answers on it from a thread that
//! otherwise sleeps, so nobody waits for a member that is busy.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, ptr};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::name::{self, Meeting, RETRY};
use crate::origin::Uninherited;
use crate::{Error, Origin, Result, Segment, descriptor};

/// How long a forked child waits to be let in to the name of the ring that it inherited.
const REJOIN_WITHIN: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Keeper {
    name: String,
    origin: Origin,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub(super) fn start(name: &str, listener: Uninherited, segment: &Segment) -> Result<Arc<Self>> {
        let refused = Error::system::<io::Error>("start the thread that keeps a ring's name");
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|e| refused(e.into()))?);
        let (stopped, segment) = (stop.clone(), segment.clone());
        let builder = thread::Builder::new().name("shm-ring name".into());
        let thread =
            without_signals(|| builder.spawn(move || serve(&listener, &segment, &stopped)));
        let thread = Some(thread.map_err(refused)?);
        Ok(Arc::new(Self { name: name.into(), origin: Origin::here(), stop, thread }))
    }

    /// This keeper, or in a forked child a new one. `None` if the name has passed to another ring.
    pub(super) fn in_this_process(self: Arc<Self>, segment: &Segment) -> Result<Option<Arc<Self>>> {
        if self.origin.is_here() {
            return Ok(Some(self));
        }
        let listener = match name::meet(&self.name, Some(REJOIN_WITHIN))? {
            Meeting::First(listener) => Some(listener),
            Meeting::Admitted(fd, listener) => listener.filter(|_| is_same_file(fd, segment)),
        };
        listener.map(|listener| Self::start(&self.name, listener, segment)).transpose()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_here() {
            // Adding one to a new eventfd cannot fail.
            let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
            thread.map(JoinHandle::join);
        } else {
            // A forked child has no such thread.
            std::mem::forget(thread);
        }
    }
}

fn serve(listener: &Uninherited, segment: &Segment, stop: &OwnedFd) {
    loop {
        let mut fds =
            [listener.as_fd(), stop.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let polled = poll(&mut fds, None);
        if !fds[1].revents().is_empty() {
            return;
        }
        match polled.map_err(io::Error::from).and_then(|_| name::accept(listener.as_fd())) {
            Ok(Some(joiner)) => {
                // A joiner that gets too little asks again.
                let _ = descriptor::send(&joiner, listener.as_fd())
                    .and_then(|()| descriptor::send(&joiner, segment.as_fd()));
            }
            Ok(None) => {}
            // This process is short of descriptors or memory. Another member may not be.
            Err(_) => thread::sleep(RETRY),
        }
    }
}

fn is_same_file(one: impl AsFd, other: impl AsFd) -> bool {
    let identity = |fd| rustix::fs::fstat(fd).ok().map(|status| (status.st_dev, status.st_ino));
    identity(one.as_fd()) == identity(other.as_fd())
}

/// Runs `spawn` with every signal blocked, so that the new thread never takes one from the program.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: it initialises the set, which is writable.
    unsafe { libc::sigfillset(all.as_mut_ptr()) };
    // SAFETY: `all` is initialised and `before` is writable. With `SIG_SETMASK` it cannot fail.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) };
    let spawned = spawn();
    // SAFETY: the last call initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned
}
