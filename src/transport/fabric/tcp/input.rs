//! The buffer that a stream is read into.
#![forbid(unsafe_code)]

use super::socket::Socket;
use crate::transport::fabric::wire::packet::Record;

/// The most that one read takes.
const READ_LEN: usize = 128 << 10;

/// A read stops just past a record this long, so that little has to be moved once that is used.
const LONG_RECORD: usize = 16 << 10;

/// Keeps the bytes off the start of a page, where an allocator puts a large buffer. The kernel
/// copies from the start of another, and some AMD processors do that several times slower.
const SKEW: usize = 112;

/// Bytes that have been read and not used. They begin with a record.
#[derive(Default)]
pub(crate) struct Input {
    buffer: Vec<u8>,
    len: usize,
}

impl Input {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(SKEW..SKEW + self.len).unwrap_or_default()
    }

    /// Appends what has arrived on `socket`, and returns how much that was.
    #[inline]
    pub fn read(&mut self, socket: &Socket) -> rustix::io::Result<usize> {
        let long = Record::first_len(self.bytes()).filter(|&len| len > LONG_RECORD.max(self.len));
        let end =
            SKEW + long.map_or(usize::MAX, |len| len + Record::PREFIX).min(self.len + READ_LEN);
        if self.buffer.len() < end {
            self.buffer.resize(end, 0);
        }
        let read = rustix::io::read(socket, &mut self.buffer[SKEW + self.len..end])?;
        self.len += read;
        Ok(read)
    }

    /// Forgets the first `len` bytes.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        if len > 0 {
            self.buffer.copy_within(SKEW + len..SKEW + self.len, SKEW);
            self.len -= len;
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.get_mut(SKEW..SKEW + self.len).unwrap_or_default()
    }

    pub fn shrink_to_fit(&mut self) {
        self.buffer.truncate(SKEW + self.len);
        self.buffer.shrink_to_fit();
    }
}
