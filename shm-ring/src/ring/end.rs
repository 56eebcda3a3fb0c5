//! What producers and consumers have in common: waiting for one end, or for any of several.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::member::Member;
use super::wait::{Step, Wait};
use crate::raw::fence;
use crate::{Error, Result};

/// A [`Producer`](crate::Producer) or a [`Consumer`](crate::Consumer), for [`wait_any`].
pub trait End: Waiter {}

/// Not exported, so no other crate can implement it.
pub trait Waiter {
    fn member(&mut self) -> &mut Member;
    /// Whether a call is likely to find a message, or room, or an error other than the lack of them.
    fn is_ready(&mut self) -> bool;
}

/// The errors of an end.
pub(super) trait Refusal: Copy + PartialEq {
    /// The one that waiting may cure.
    const NOT_YET: Self;
}

impl Refusal for crate::SendError {
    const NOT_YET: Self = Self::Full;
}

impl Refusal for crate::RecvError {
    const NOT_YET: Self = Self::Empty;
}

/// Passes on the outcome of a call. If it must be tried again, the end's descriptor will say when.
#[inline(always)]
pub(super) fn conclude<R, E: Refusal>(
    end: &mut impl Waiter,
    outcome: Result<R, E>,
) -> Result<R, E> {
    if matches!(outcome, Err(error) if error == E::NOT_YET) && end.member().is_polled() {
        arm_descriptor(end);
    }
    outcome
}

#[cold]
fn arm_descriptor(end: &mut dyn Waiter) {
    end.member().arm_waker();
    fence::heavy();
    if end.is_ready() {
        end.member().wake_poller();
    }
}

/// Repeats an attempt until waiting would not help it, or the time is up.
#[inline]
pub(super) fn persist<W: Waiter, R, E: Refusal>(
    end: &mut W,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(&mut W) -> Result<R, E>,
) -> Result<R, E> {
    let mut wait = Wait::new(timeout);
    loop {
        match attempt(end) {
            Err(error) if error == E::NOT_YET && end.member().pause(&mut wait) => {}
            outcome => return conclude(end, outcome),
        }
    }
}

/// Waits until one of `ends` is ready, and returns its index, or `None` once the time is up. The
/// ends may be of any kinds and types, and those that stay ready take turns.
///
/// A consumer is ready when it has a message, a producer when it has room, and either when it has an
/// error to give, such as `Gone`. Another member of an MPMC ring may have got there first, so
/// follow this with a `try_` call.
///
/// ```
/// # use shm_ring::{Mpmc, Ring, Spsc, wait_any};
/// let (frames, commands) = (Ring::<[u8; 64], Spsc>::new(4)?, Ring::<u32, Mpmc>::new(4)?);
/// let (mut frame, mut command) = (frames.consumer()?, commands.consumer()?);
/// commands.producer()?.try_send(&7)?;
/// assert_eq!(wait_any(&mut [&mut frame, &mut command], None)?, Some(1));
/// assert_eq!(*command.try_recv()?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn wait_any(ends: &mut [&mut dyn End], timeout: Option<Duration>) -> Result<Option<usize>> {
    let (mut wait, mut armed) = (Wait::new(timeout), false);
    let first = fair_start(ends.len());
    loop {
        if let Some(index) = (first..ends.len()).chain(0..first).find(|&i| ends[i].is_ready()) {
            if armed {
                // Arming may have emptied a descriptor that the program is polling too.
                ends.iter_mut().for_each(|end| end.member().wake_poller());
            }
            return Ok(Some(index));
        }
        match wait.step() {
            Step::Retry => {}
            Step::GiveUp => return Ok(None),
            Step::Arm => {
                for member in ends.iter_mut().map(|end| end.member()) {
                    member.waker()?;
                    member.arm_waker();
                }
                fence::heavy();
                armed = true;
            }
            Step::Sleep(limit) => sleep(ends, limit)?,
        }
    }
}

/// An index that looks random, so that no pattern of calls keeps an end from being first.
fn fair_start(len: usize) -> usize {
    thread_local!(static FRACTION: Cell<u32> = const { Cell::new(0) });
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    ((u64::from(FRACTION.replace(FRACTION.get().wrapping_add(GOLDEN_RATIO))) * len as u64) >> 32)
        as usize
}

fn sleep(ends: &mut [&mut dyn End], limit: Duration) -> Result<()> {
    let wakers = ends.iter_mut().map(|end| end.member().waker());
    let fds = wakers.map(|waker| Ok(PollFd::from_borrowed_fd(waker?.as_fd(), PollFlags::IN)));
    // A wait too long for a timespec has no limit.
    match poll(&mut fds.collect::<Result<Vec<_>>>()?, limit.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(Error::system("wait for the rings")(error)),
    }
}
