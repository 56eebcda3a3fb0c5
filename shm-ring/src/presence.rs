//! Proof of life: a lock on one byte of a segment, which the kernel drops when its process dies.
//!
//! The lock belongs to an open file description made for it alone, and all that keeps that
//! description open is one mapping, marked `MADV_DONTFORK`. So the lock goes exactly when the
//! address space does, which is when the process can write no more. It costs no descriptor, no
//! child inherits it, and, unlike a POSIX lock, it outlasts the closing of other descriptors.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::origin::without_fork;
use crate::{Error, Origin, Result};

/// A seat of a [`Segment`](crate::Segment), held until this is dropped or the process ends.
#[derive(Debug)]
pub struct Presence {
    anchor: ManuallyDrop<MmapRaw>,
    origin: Origin,
}

impl Presence {
    pub(crate) fn hold(segment: BorrowedFd<'_>, seat: u32) -> Result<Self> {
        let path = format!("/proc/self/fd/{}", segment.as_raw_fd());
        let anchor = without_fork(|| {
            let file = File::options().read(true).write(true).open(path);
            let file = file.map_err(Error::system("reopen the segment through /proc/self/fd"))?;
            let anchor = MmapOptions::new().len(1).map_raw_read_only(&file);
            let anchor = anchor.map_err(Error::system("map the anchor of a seat"))?;
            anchor.advise(Advice::DontFork).map_err(Error::system("keep a seat from children"))?;
            match lock_call(file.as_fd(), libc::F_OFD_SETLK, seat) {
                Ok(_) => Ok(anchor),
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => Err(Error::SeatTaken(seat)),
                Err(e) => Err(Error::system("lock a seat of the segment")(e)),
            }
        })?;
        Ok(Self { anchor: ManuallyDrop::new(anchor), origin: Origin::here() })
    }

    /// A query that fails proves no death, so it counts as held.
    pub(crate) fn is_held(segment: BorrowedFd<'_>, seat: u32) -> bool {
        let answer = lock_call(segment, libc::F_OFD_GETLK, seat);
        !answer.is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child has no anchor, and may have mapped something else at its address.
        if self.origin.is_here() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.anchor) }
        }
    }
}

fn lock_call(file: BorrowedFd<'_>, command: i32, seat: u32) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: seat.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, and this one outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}
