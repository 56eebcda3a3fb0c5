//! The receiving end of a ring.

use std::os::fd::BorrowedFd;
use std::slice;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::time::Duration;

use bytemuck::Pod;

use super::end::{End, Waiter, conclude, persist};
use super::member::Member;
use super::slip::Slip;
use super::slots::{Grant, Slots};
use super::{Batch, Message, Payload, Ring};
use crate::protocol::Run;
use crate::protocol::broadcast::Start;
use crate::protocol::roster::Side;
use crate::raw::prefetch;
use crate::{Kind, Origin, RecvError, Result};

/// The most slots that an MPMC consumer holds while it calls a closure.
const MOST_HELD: usize = 16;

/// Receives messages. Dropping it, or the death of its process, tells the producers.
///
/// Each `try_` call returns at once, or microseconds later if it has just caught up with a stream.
/// Its twin waits for up to `timeout`, or without limit for `None`.
#[derive(Debug)]
pub struct Consumer<T: ?Sized, K: Kind> {
    pub(super) reader: K::Reader,
    slots: Slots<T>,
    /// What was being read during a panic. It counts as consumed only if this consumer goes on.
    unfinished: Option<Run>,
    /// This process, unless something is unfinished. So one test rules that out, and a fork too.
    gate: Origin,
    slip: Slip,
    member: Member,
}

impl<T: Payload + ?Sized, K: Kind> Consumer<T, K> {
    pub(super) fn join(ring: &Ring<T, K>, number: Option<usize>) -> Result<Self> {
        let member = Member::join(ring, Side::Consumer, number)?;
        let start = if number.is_some() { Start::Resume } else { Start::Next };
        let reader = K::reader(&ring.layout.place, member.seat(), start);
        member.settle();
        let slip = Slip::new::<T, K>(ring.capacity(), K::read(&reader));
        Ok(Self {
            reader,
            slots: ring.layout.slots::<T, K>(),
            unfinished: None,
            gate: Origin::here(),
            slip,
            member,
        })
    }

    /// Takes the oldest message, to read in place.
    ///
    /// ```
    /// # use shm_ring::{RecvError, Ring, Spsc};
    /// let ring = Ring::<u32, Spsc>::new(16)?;
    /// let mut consumer = ring.consumer()?;
    /// assert_eq!(consumer.try_recv().err(), Some(RecvError::Empty));
    /// ring.producer()?.try_send(&7)?;
    /// assert_eq!(*consumer.try_recv()?, 7);
    /// assert_eq!(consumer.try_recv().err(), Some(RecvError::Gone));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Message<'_, T, K>, RecvError> {
        let taken = self.take(1);
        Ok(Message { grant: conclude(self, taken)?, consumer: self })
    }

    /// Takes the oldest message, waiting for one.
    #[inline]
    pub fn recv(&mut self, timeout: Option<Duration>) -> Result<Message<'_, T, K>, RecvError> {
        Ok(Message { grant: persist(self, timeout, |this| this.take(1))?, consumer: self })
    }

    /// Calls `read` with each of up to `most` messages, and returns how many. It is an error if
    /// there is none. An MPMC consumer takes up to 16 at a time, and if `read` panics they are lost,
    /// unless the ring [redelivers](crate::Options::redeliver).
    ///
    /// `read` is not told of redelivered or missed messages. A [`Message`] or a [`Batch`] is.
    ///
    /// ```
    /// # use shm_ring::{Mpmc, Ring};
    /// let ring = Ring::<u32, Mpmc>::new(16)?;
    /// ring.producer()?.try_send_batch(&[1, 2, 3])?;
    /// let mut sum = 0;
    /// assert_eq!(ring.consumer()?.try_recv_batch(16, |item| sum += item)?, 3);
    /// assert_eq!(sum, 6);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_recv_batch(
        &mut self,
        most: usize,
        read: impl FnMut(&T),
    ) -> Result<usize, RecvError> {
        let outcome = self.read_each(most, read);
        conclude(self, outcome)
    }

    /// As [`try_recv_batch`](Self::try_recv_batch), but waits for the first message.
    pub fn recv_batch(
        &mut self,
        most: usize,
        timeout: Option<Duration>,
        mut read: impl FnMut(&T),
    ) -> Result<usize, RecvError> {
        persist(self, timeout, |this| this.read_each(most, &mut read))
    }

    /// With `true`, a ring whose producers have all gone is just `Empty`, so that a wait lasts until
    /// one is restarted.
    pub fn set_outlasts_peers(&mut self, outlasts: bool) {
        self.member.set_outlasts_peers(outlasts);
    }

    /// A descriptor for `poll`, `epoll` or an async runtime, used like a non-blocking socket: receive
    /// until a call gives `Empty`, then wait until it is readable. It is also readable every 50 ms, so
    /// that the next call can look for dead peers.
    ///
    /// From now on, a call that gives `Empty` makes a few system calls.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// use rustix::event::{PollFd, PollFlags, poll};
    ///
    /// let ring = Ring::<u32, Spsc>::new(16)?;
    /// let mut consumer = ring.consumer()?;
    /// // A copy, which does not borrow the consumer. Tokio's `AsyncFd` takes one, too.
    /// let descriptor = consumer.descriptor()?.try_clone_to_owned()?;
    /// assert!(consumer.try_recv().is_err());
    /// ring.producer()?.try_send(&7)?;
    /// poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None)?;
    /// assert_eq!(*consumer.try_recv()?, 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.member.descriptor()
    }

    #[inline(always)]
    fn read_each(&mut self, most: usize, mut read: impl FnMut(&T)) -> Result<usize, RecvError> {
        // An MPMC consumer cannot leave part of a run unread, so it holds few, or loses none.
        let longest = match K::RECLAIM {
            None => usize::MAX,
            Some(_) if self.member.redelivers() => 1,
            Some(_) => MOST_HELD,
        };
        let mut count = 0;
        while count < most {
            let limit = if T::IS_SLICE { 1 } else { self.slots.longest_slice(most - count) };
            let grant = match self.take(limit.min(longest)) {
                Err(RecvError::Empty | RecvError::Gone) if count > 0 => break,
                taken => taken?,
            };
            let mut held = Message { grant, consumer: self };
            let len = if T::IS_SLICE { grant.len } else { T::ITEM_SIZE };
            for i in 0..grant.run.count {
                if K::RECLAIM.is_none() {
                    // If `read` panics, the rest of the run stays in the ring.
                    held.grant.run.count = i + 1;
                }
                // SAFETY: message `i` lies within the grant, which is ours until `held` is dropped.
                read(T::view(unsafe {
                    slice::from_raw_parts(grant.start.wrapping_add(i * len), len)
                }));
            }
            count += grant.run.count;
        }
        Ok(count)
    }

    /// Takes from one to `most` messages. More than one must be able to form a slice.
    #[inline(always)]
    fn take(&mut self, most: usize) -> Result<Grant, RecvError> {
        self.begin()?;
        if let Some(few) = K::HORIZON.filter(|_| K::known_messages(&self.reader) == 0) {
            self.slip.found(few, K::read(&self.reader));
        }
        let (run, copy) = match self.take_known(most) {
            // Only a look makes a copy, and only a broadcast's reader is bound to use it.
            Some(run) if !K::BROADCASTS => (run, None),
            taken => {
                let run = taken.map_or_else(|| self.look_and_take(most), Ok)?;
                // It changes nothing, but lets the compiler see that a count is 1.
                let run = Run { count: run.count.clamp(1, most), ..run };
                (run, K::copy(&self.reader).filter(|_| run.count == 1))
            }
        };
        let Some((start, len)) = self.slots.message(run.slot, copy) else {
            self.release(run);
            return Err(RecvError::Corrupt);
        };
        let grant = Grant { run, start, len: len * run.count };
        self.slots.prefetch(grant, K::known_messages(&self.reader), prefetch::to_read);
        // A program that is killed must not have acted on a message that is not recorded as taken.
        compiler_fence(SeqCst);
        Ok(grant)
    }

    #[inline(always)]
    fn take_known(&mut self, most: usize) -> Option<Run> {
        K::take(&mut self.reader, most, |slot| prefetch::to_read(self.slots.start(slot)))
    }

    #[inline(never)]
    fn look_and_take(&mut self, most: usize) -> Result<Run, RecvError> {
        loop {
            let found = K::look_for_messages(&mut self.reader);
            self.slip.found(found, K::read(&self.reader));
            if found == 0 {
                self.explain_lack()?;
            }
            if let Some(run) = self.take_known(most) {
                return Ok(run);
            }
        }
    }

    /// Follows a look that found nothing. It succeeds if there is a message after all.
    #[inline]
    fn explain_lack(&mut self) -> Result<(), RecvError> {
        let patrolled = self.member.note_failure();
        let deserted = self.member.is_deserted();
        if deserted && self.member.inherits_messages() {
            self.member.patrol();
        }
        // A patrol may queue a message, and the last producer may have sent one before it left.
        if (patrolled || deserted) && K::look_for_messages(&mut self.reader) > 0 {
            return Ok(());
        }
        Err(if deserted { RecvError::Gone } else { RecvError::Empty })
    }
}

impl<T: Pod, K: Kind> Consumer<T, K> {
    /// Takes the oldest items as one slice, to read in place: at least one, and otherwise at most
    /// `most`. It may leave some for the next call, as at the end of the ring's memory.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// let ring = Ring::<f32, Spsc>::new(1024)?;
    /// ring.producer()?.try_send_batch(&[0.5; 100])?;
    /// assert_eq!(ring.consumer()?.try_recv_many(256)?.iter().sum::<f32>(), 50.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_recv_many(&mut self, most: usize) -> Result<Batch<'_, T, K>, RecvError> {
        let taken = self.take(self.slots.longest_slice(most));
        Ok(Batch(Message { grant: conclude(self, taken)?, consumer: self }))
    }

    /// As [`try_recv_many`](Self::try_recv_many), but waits for the first item.
    #[inline]
    pub fn recv_many(
        &mut self,
        most: usize,
        timeout: Option<Duration>,
    ) -> Result<Batch<'_, T, K>, RecvError> {
        let most = self.slots.longest_slice(most);
        Ok(Batch(Message {
            grant: persist(self, timeout, |this| this.take(most))?,
            consumer: self,
        }))
    }
}

impl<T: ?Sized, K: Kind> Consumer<T, K> {
    /// Ends the reading of a run. A panic may be the death of the program, so it consumes nothing yet.
    #[inline(always)]
    pub(super) fn end_reading(&mut self, run: Run) {
        if std::thread::panicking() && self.member.redelivers() {
            (self.unfinished, self.gate) = (Some(run), Origin::NOWHERE);
        } else if self.member.is_here() {
            self.release(run);
        }
    }

    /// Comes before each attempt to receive.
    #[inline(always)]
    fn begin(&mut self) -> Result<(), RecvError> {
        if self.gate.is_here() { Ok(()) } else { self.release_unfinished() }
    }

    #[cold]
    fn release_unfinished(&mut self) -> Result<(), RecvError> {
        if !self.member.is_here() {
            return Err(RecvError::Forked);
        }
        if let Some(run) = self.unfinished.take() {
            self.release(run);
        }
        self.gate = Origin::here();
        Ok(())
    }

    #[inline(always)]
    fn release(&mut self, run: Run) {
        // What the program did with the messages is done before they are recorded as consumed.
        compiler_fence(SeqCst);
        if K::release(&mut self.reader, run) {
            self.member.wake_other_side();
        }
    }
}

impl<T: Payload + ?Sized, K: Kind> End for Consumer<T, K> {}

impl<T: Payload + ?Sized, K: Kind> Waiter for Consumer<T, K> {
    #[inline]
    fn member(&mut self) -> &mut Member {
        &mut self.member
    }

    fn is_ready(&mut self) -> bool {
        self.begin().is_err()
            || K::look_for_messages(&mut self.reader) > 0
            || self.explain_lack() != Err(RecvError::Empty)
    }
}
