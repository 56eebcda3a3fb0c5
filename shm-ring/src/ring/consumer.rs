//! The receiving end of a ring.

use std::marker::PhantomData;
use std::ops::Deref;
use std::slice;
use std::time::Duration;

use super::member::Member;
use super::slip::Slip;
use super::wait::Wait;
use super::{Payload, Ring};
use crate::kind::Grant;
use crate::protocol::roster::Side;
use crate::{Kind, RecvError, Result};

/// Receives messages. Dropping it, or the death of its process, tells the producers.
///
/// Each `try_` call returns at once, or a microsecond later if it has just caught up with a stream.
/// Its twin waits for up to `timeout`, or without limit for `None`.
#[derive(Debug)]
pub struct Consumer<T: ?Sized, K: Kind> {
    reader: K::Reader,
    slip: Slip,
    member: Member<K>,
    payload: PhantomData<fn(&T)>,
}

impl<T: Payload + ?Sized, K: Kind> Consumer<T, K> {
    pub(super) fn join(ring: &Ring<T, K>) -> Result<Self> {
        let member = Member::join(ring, Side::Consumer)?;
        Ok(Self {
            reader: K::reader(&ring.place, member.seat()),
            slip: Slip::default(),
            member,
            payload: PhantomData,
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
    #[inline]
    pub fn try_recv(&mut self) -> Result<Message<'_, T, K>, RecvError> {
        Ok(Message { grant: self.take()?, consumer: self })
    }

    /// Takes the oldest message, waiting for one.
    #[inline]
    pub fn recv(&mut self, timeout: Option<Duration>) -> Result<Message<'_, T, K>, RecvError> {
        Ok(Message { grant: self.persist(timeout, Self::take)?, consumer: self })
    }

    /// Calls `read` with each of up to `most` messages, and returns how many. It is an error if
    /// there is none. An MPMC consumer takes up to 16 at a time, and if `read` panics they are lost.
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
        mut read: impl FnMut(&T),
    ) -> Result<usize, RecvError> {
        let mut count = 0;
        while count < most {
            let mut group = Group { consumer: self, grants: K::group_of(Grant::NONE), len: 0 };
            let outcome = group.gather(most - count);
            for grant in &group.grants.as_ref()[..group.len] {
                // SAFETY: the grant is ours until the group is dropped.
                read(T::view(unsafe { slice::from_raw_parts(grant.start, grant.len) }));
            }
            count += group.len;
            match outcome {
                Ok(()) => {}
                Err(RecvError::Empty | RecvError::Gone) if count > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(count)
    }

    /// As [`try_recv_batch`](Self::try_recv_batch), but waits for the first message.
    pub fn recv_batch(
        &mut self,
        most: usize,
        timeout: Option<Duration>,
        mut read: impl FnMut(&T),
    ) -> Result<usize, RecvError> {
        self.persist(timeout, |consumer| consumer.try_recv_batch(most, &mut read))
    }

    #[inline(always)]
    fn take(&mut self) -> Result<Grant, RecvError> {
        if !self.member.is_here() {
            return Err(RecvError::Forked);
        }
        let grant = match K::take(&mut self.reader)? {
            Some(grant) => grant,
            None => {
                self.slip.found_none();
                self.member.note_failure();
                if !self.member.is_deserted() {
                    return Err(RecvError::Empty);
                }
                self.take_last()?
            }
        };
        if !T::can_have(grant.len) {
            self.release(grant);
            return Err(RecvError::Corrupt);
        }
        self.slip.found_message();
        Ok(grant)
    }

    /// The last producer may have sent a message between our look and its leaving.
    #[cold]
    fn take_last(&mut self) -> Result<Grant, RecvError> {
        K::take(&mut self.reader)?.ok_or(RecvError::Gone)
    }

    #[inline]
    fn persist<R>(
        &mut self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Self) -> Result<R, RecvError>,
    ) -> Result<R, RecvError> {
        let mut wait = Wait::new(timeout);
        loop {
            match attempt(self) {
                Err(RecvError::Empty) if self.member.pause(&mut wait) => {}
                outcome => return outcome,
            }
        }
    }
}

impl<T: ?Sized, K: Kind> Consumer<T, K> {
    #[inline]
    fn release(&mut self, grant: Grant) {
        if self.member.is_here() && K::release(&mut self.reader, grant) {
            self.member.wake_other_side();
        }
    }
}

/// Messages taken together, and released together even on a panic.
struct Group<'a, T: ?Sized, K: Kind> {
    consumer: &'a mut Consumer<T, K>,
    grants: K::Group<Grant>,
    len: usize,
}

impl<T: Payload + ?Sized, K: Kind> Group<'_, T, K> {
    #[inline]
    fn gather(&mut self, most: usize) -> Result<(), RecvError> {
        for grant in self.grants.as_mut().iter_mut().take(most) {
            *grant = self.consumer.take()?;
            self.len += 1;
        }
        Ok(())
    }
}

impl<T: ?Sized, K: Kind> Drop for Group<'_, T, K> {
    #[inline]
    fn drop(&mut self) {
        self.grants.as_ref()[..self.len].iter().for_each(|&grant| self.consumer.release(grant));
    }
}

/// A message being read in shared memory. Dropping it gives its room back to the producers.
#[derive(Debug)]
pub struct Message<'a, T: ?Sized, K: Kind> {
    consumer: &'a mut Consumer<T, K>,
    grant: Grant,
}

impl<T: ?Sized, K: Kind> Drop for Message<'_, T, K> {
    #[inline]
    fn drop(&mut self) {
        self.consumer.release(self.grant);
    }
}

impl<T: Payload + ?Sized, K: Kind> Deref for Message<'_, T, K> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the grant is ours until `drop`, and the consumer keeps it mapped.
        T::view(unsafe { slice::from_raw_parts(self.grant.start, self.grant.len) })
    }
}
