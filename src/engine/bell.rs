//! An eventfd that ends the sleep of a thread or an event loop, when another call uses the engine.
#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Bell {
    pub file: Option<OwnedFd>,
    /// Whether somebody sleeps on it, and it has not rung.
    pub is_armed: bool,
    has_rung: bool,
}

impl Bell {
    pub fn open(&mut self) -> Result<&OwnedFd> {
        let open = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let refused = |error| Error::system(format!("cannot open an eventfd: {error}"));
        let file = self.file.take().map_or_else(open, Ok).map_err(refused)?;
        Ok(self.file.insert(file))
    }

    /// Makes it readable, if it is armed.
    #[inline(always)]
    pub fn ring(&mut self) {
        if self.is_armed {
            self.write();
        }
    }

    #[cold]
    fn write(&mut self) {
        (self.is_armed, self.has_rung) = (false, true);
        let _ = self.file.as_ref().map(|file| rustix::io::write(file, &1u64.to_ne_bytes()));
    }

    /// Disarms it, and returns whether it has rung.
    pub fn reset(&mut self) -> bool {
        self.is_armed = false;
        let rung = self.file.as_ref().filter(|_| self.has_rung);
        let _ = rung.map(|file| rustix::io::read(file, &mut [0; 8]));
        std::mem::take(&mut self.has_rung)
    }
}
