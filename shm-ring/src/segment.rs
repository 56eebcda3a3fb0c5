//! Shared memory with no name in any file system: a memfd, and mappings of it.
//!
//! A segment's length is sealed, so no peer can shrink it and turn an access into SIGBUS.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Presence, Result};

const COMMIT_STEP: usize = 256 << 10;
const FIXED_LENGTH: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// Zeroed, sparse shared memory, freed when its last descriptor and mapping go.
#[derive(Clone, Debug)]
pub struct Segment {
    fd: Arc<OwnedFd>,
    len: u64,
}

impl Segment {
    /// Makes a segment of `len` bytes. The name is only a label, seen in `/proc/PID/maps`.
    pub fn create(name: &str, len: u64) -> Result<Self> {
        // Past this limit the kernel would answer with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len > limit) {
            return Err(Error::FileSizeLimit { bytes: len, limit });
        }
        let refused = Error::memory("create", len);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create(name, flags).map_err(&refused)?;
        retry_on_intr(|| fs::ftruncate(&fd, len)).map_err(&refused)?;
        fs::fcntl_add_seals(&fd, FIXED_LENGTH | SealFlags::SEAL).map_err(&refused)?;
        Ok(Self { fd: Arc::new(fd), len })
    }

    /// Adopts a descriptor that was inherited or [received](crate::descriptor::receive).
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        if !fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(FIXED_LENGTH)) {
            return Err(Error::NotSealed);
        }
        let status = fs::fstat(&fd).map_err(Error::system("read the length of the segment"))?;
        Ok(Self { fd: Arc::new(fd), len: status.st_size as u64 })
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Maps `len` bytes from `offset`, for reading and writing. No page is backed yet.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        check_range(offset, len as u64, self.len)?;
        let map = MmapOptions::new().offset(offset).len(len).map_raw(&*self.fd);
        let map = map.map_err(Error::memory("map", len as u64))?;
        Ok(Mapping(Arc::new(Mapped { map, segment: self.clone(), offset })))
    }

    /// Takes a numbered seat, by which others can tell that this process is alive.
    ///
    /// A seat has one holder, and is never inherited by a child. Needs `/proc`.
    pub fn hold(&self, seat: u32) -> Result<Presence> {
        Presence::hold(self.as_fd(), seat)
    }

    /// Asks the kernel whether any process, this one included, holds `seat`.
    pub fn is_held(&self, seat: u32) -> bool {
        Presence::is_held(self.as_fd(), seat)
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A part of a [`Segment`] in this address space, unmapped when its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Mapping(Arc<Mapped>);

#[derive(Debug)]
struct Mapped {
    map: MmapRaw,
    segment: Segment,
    offset: u64,
}

impl Mapping {
    /// The first byte. Other processes may write the memory at any time.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.map.as_mut_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.map.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Backs the pages of `range` now, so that a refusal is an error and not SIGBUS later.
    /// Their contents do not change.
    pub fn commit(&self, range: Range<usize>) -> Result<()> {
        let (start, len) = (range.start as u64, range.len() as u64);
        check_range(start, len, self.len() as u64)?;
        if len == 0 {
            return Ok(());
        }
        let Mapped { map, segment, offset } = &*self.0;
        // Before Linux 6.11 any signal undoes the whole call, so a long one might never finish.
        for done in (0..len).step_by(COMMIT_STEP) {
            let (from, step) = (offset + start + done, (len - done).min(COMMIT_STEP as u64));
            retry_on_intr(|| fs::fallocate(segment, FallocateFlags::empty(), from, step))
                .map_err(Error::memory("commit", len))?;
        }
        // Only a hint, unknown before Linux 5.14: it saves a page fault on each first touch.
        let _ = map.advise_range(Advice::PopulateWrite, range.start, range.len());
        Ok(())
    }
}

fn check_range(offset: u64, len: u64, available: u64) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= available => Ok(()),
        _ => Err(Error::OutOfRange { offset, len, available }),
    }
}
