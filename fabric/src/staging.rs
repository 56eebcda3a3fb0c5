//! Notices the sends that a TCP provider completes while it still holds them.
//!
//! When a short packet finds its socket full, the provider copies it to a staging buffer, reports
//! it sent, and passes it on only during a later poll. The one trace of that is `EAGAIN` in `errno`.
//! Any other failure in the same call may overwrite it, so every one is a reason for doubt.

/// A packet of this length is too long to be staged, and goes out only behind all that was.
pub const FLUSHING_LEN: usize = 9000;

/// How far a packet has got when its send completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// It needs nothing more of its sender.
    Left,
    /// It may wait for the sender's next poll, unless a later packet of [`FLUSHING_LEN`] has left.
    Doubtful,
}

/// The count of refusals when a send began.
#[derive(Clone, Copy)]
pub(crate) struct Mark(u64);

pub(crate) struct Staging {
    over_tcp: bool,
    /// How many calls to the provider may have met a full socket.
    refusals: u64,
}

impl Staging {
    pub fn of(provider: &str) -> Self {
        Self { over_tcp: matches!(provider.split(';').next(), Some("net" | "tcp")), refusals: 0 }
    }

    /// A mark for a packet of `len` bytes that is about to be sent, if it can be staged.
    #[inline]
    pub fn mark(&self, len: usize) -> Option<Mark> {
        (self.over_tcp && len < FLUSHING_LEN).then_some(Mark(self.refusals))
    }

    /// Makes a call in which the provider may write to its sockets.
    #[inline]
    pub fn observe<T>(&mut self, call: impl FnOnce() -> T) -> T {
        // SAFETY: the C library gives each thread its own `errno`, which it may always write.
        unsafe { *libc::__errno_location() = 0 };
        let returned = call();
        let refused = std::io::Error::last_os_error().raw_os_error() != Some(0);
        self.refusals += u64::from(refused);
        returned
    }

    /// How far a packet has got, now that its send has completed.
    #[inline]
    pub fn passage(&self, mark: Option<Mark>) -> Passage {
        match mark {
            Some(Mark(before)) if before != self.refusals => Passage::Doubtful,
            _ => Passage::Left,
        }
    }
}
