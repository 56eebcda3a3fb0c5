//! The buffer that a stream is read into.
#![forbid(unsafe_code)]

use rustix::buffer::spare_capacity;

use super::socket::Socket;

/// The most that one read takes.
const READ_LEN: usize = 128 << 10;

/// Keeps the bytes off the start of a page, where an allocator puts a large buffer. The kernel
/// copies from the start of another, and some AMD processors do that several times slower.
const SKEW: usize = 112;

/// Bytes that have been read and not used.
#[derive(Default)]
pub(crate) struct Input(Vec<u8>);

impl Input {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.get(SKEW..).unwrap_or_default()
    }

    /// Appends what has arrived on `socket`, and returns how much that was.
    #[inline]
    pub fn read(&mut self, socket: &Socket) -> rustix::io::Result<usize> {
        self.0.resize(self.0.len().max(SKEW), 0);
        self.0.reserve_exact((SKEW + READ_LEN).saturating_sub(self.0.len()).max(READ_LEN / 2));
        rustix::io::read(socket, spare_capacity(&mut self.0))
    }

    /// Forgets the first `len` bytes.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        if len > 0 {
            self.0.drain(SKEW..SKEW + len);
        }
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }
}
