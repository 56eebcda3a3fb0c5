//! Reading a long message straight out of its sender's process, while that sender is away.
//!
//! The sender may finish or withdraw its send at any moment, and waits for nobody. So it keeps a
//! *guard* word, whose value names the send, and clears that before it lets go of the buffer. The
//! receiver reads the guard before the payload, which shows that the kernel allows such reads and
//! that the process is the right one, and again after it, which shows that the bytes were the
//! message's. If either check fails, the payload comes through the ring as usual.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use super::{Shm, guard};
use crate::Rank;
use crate::buffer::Region;

/// Where a payload and its guard are, in the sender's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RemoteBuffer {
    pub payload: u64,
    pub guard: u64,
}

/// The sender's promise that a payload is in place. Dropping it takes the promise back.
pub(crate) struct Exposure(Box<AtomicU64>);

impl Drop for Exposure {
    fn drop(&mut self) {
        guard::clear(&self.0);
        // Another process reads the word, so the store is needed although the box is being freed.
        std::hint::black_box(&self.0);
    }
}

impl Shm {
    /// A number for the send `key` of `sender` that is not zero, and that no send of another rank or
    /// job has.
    fn name_of(&self, sender: Rank, key: u64) -> u64 {
        let rank = (u64::from(sender.0) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (self.job.id as u64 ^ rank ^ key).max(1)
    }

    /// See [`SharedMemory::expose`](crate::transport::SharedMemory::expose).
    pub fn expose(&self, key: u64, payload: NonNull<[u8]>) -> (Exposure, RemoteBuffer) {
        let word = Box::new(AtomicU64::new(self.name_of(self.job.rank, key)));
        let (payload, guard) =
            (payload.as_ptr().expose_provenance(), word.as_ptr().expose_provenance());
        (Exposure(word), RemoteBuffer { payload: payload as u64, guard: guard as u64 })
    }

    /// See [`SharedMemory::read`](crate::transport::SharedMemory::read).
    pub fn read(
        &self,
        (peer, key): (Rank, u64),
        from: RemoteBuffer,
        range: Range<usize>,
        into: &Region,
    ) -> bool {
        let Some(sender) = self.get(peer) else { return false };
        let (pid, name) = (self.node.roster[sender.local_rank].pid, self.name_of(peer, key));
        let is_in_place = || {
            let mut word = [0; 8];
            // SAFETY: the array is ours.
            let read = unsafe { read_process(pid, from.guard, NonNull::from(&mut word[..])) };
            read && u64::from_ne_bytes(word) == name
        };
        let start = from.payload.wrapping_add(range.start as u64);
        guard::read(is_in_place, || {
            if let Some(all) = into.contiguous(range.end) {
                // SAFETY: the range is within the region, which its receive has borrowed exclusively.
                let part = unsafe { all.cast::<u8>().add(range.start) };
                // SAFETY: as above.
                return unsafe {
                    read_process(pid, start, NonNull::slice_from_raw_parts(part, range.len()))
                };
            }
            let mut bytes = vec![0; range.len()];
            // SAFETY: the vector is ours.
            let read = unsafe { read_process(pid, start, NonNull::from(&mut bytes[..])) };
            into.write(range.start, &bytes);
            read
        })
    }
}

/// # Safety
/// `into` is valid for writes, and otherwise unused.
unsafe fn read_process(pid: u32, address: u64, into: NonNull<[u8]>) -> bool {
    let local = libc::iovec { iov_base: into.as_ptr().cast(), iov_len: into.len() };
    let remote =
        libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), ..local };
    // SAFETY: the caller's promise. The kernel checks the remote range, and only reads it.
    let count = unsafe { libc::process_vm_readv(pid as _, &local, 1, &remote, 1, 0) };
    count == into.len() as isize
}
