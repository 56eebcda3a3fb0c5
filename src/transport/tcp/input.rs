//! The buffer that a stream is read into.
#![forbid(unsafe_code)]

use std::io::IoSliceMut;

use rustix::net::{RecvAncillaryBuffer, RecvFlags, recv, recvmsg};

use super::socket::Socket;
use crate::transport::wire::record::Record;

/// The most that one read takes.
const READ_LEN: usize = 128 << 10;

/// The most that it takes of a record that is likely to be long, whose payload is better read
/// straight into its receive's buffer.
const GLIMPSE_LEN: usize = 4 << 10;

/// Copying a record of this length takes longer than a second read.
pub(crate) const LONG_RECORD: usize = 24 << 10;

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

    /// Fills `first` with what has arrived on `socket`, and appends what follows. Returns how many
    /// bytes that was in all, and whether there was room for no more.
    #[inline]
    pub fn read(
        &mut self,
        socket: &Socket,
        first: &mut [u8],
        expects_long: bool,
    ) -> rustix::io::Result<(usize, bool)> {
        // A read stops just past a long record, so that little has to be moved once that is used.
        let room = match Record::first_len(self.bytes()).filter(|_| first.is_empty()) {
            Some(len) if len > self.len => (len - self.len + GLIMPSE_LEN).min(READ_LEN),
            _ if expects_long => GLIMPSE_LEN,
            _ => READ_LEN,
        };
        let start = SKEW + self.len;
        if self.buffer.len() < start + room {
            self.buffer.resize(start + room, 0);
        }
        let (rest, flags) = (&mut self.buffer[start..][..room], RecvFlags::empty());
        let read = if first.is_empty() {
            recv(socket, rest, flags)?.0
        } else {
            let mut parts = [IoSliceMut::new(first), IoSliceMut::new(rest)];
            recvmsg(socket, &mut parts, &mut RecvAncillaryBuffer::default(), flags)?.bytes
        };
        self.len += read.saturating_sub(first.len());
        Ok((read, read == first.len() + room))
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
