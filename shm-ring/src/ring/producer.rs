//! The sending end of a ring.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::time::Duration;

use bytemuck::Pod;

use super::member::Member;
use super::wait::Wait;
use super::{Payload, Ring};
use crate::kind::Grant;
use crate::protocol::roster::Side;
use crate::{Kind, Result, SendError};

/// Sends messages. Dropping it, or the death of its process, tells the consumers.
///
/// Each `try_` call returns at once. Its twin waits for up to `timeout`, or without limit for `None`.
#[derive(Debug)]
pub struct Producer<T: ?Sized, K: Kind> {
    writer: K::Writer,
    max_bytes: usize,
    member: Member<K>,
    payload: PhantomData<fn(&T)>,
}

impl<T: Payload + ?Sized, K: Kind> Producer<T, K> {
    pub(super) fn join(ring: &Ring<T, K>) -> Result<Self> {
        let member = Member::join(ring, Side::Producer)?;
        let writer = K::writer(&ring.place, member.seat());
        Ok(Self { writer, max_bytes: ring.place.shape.max_bytes, member, payload: PhantomData })
    }

    /// Sends a copy of `message`.
    ///
    /// ```
    /// # use shm_ring::{Mpmc, Ring, SendError};
    /// let mut producer = Ring::<u32, Mpmc>::new(1)?.producer()?;
    /// assert_eq!(producer.try_send(&1), Ok(()));
    /// assert_eq!(producer.try_send(&2), Err(SendError::Full));
    /// # Ok::<(), shm_ring::Error>(())
    /// ```
    #[inline]
    pub fn try_send(&mut self, message: &T) -> Result<(), SendError> {
        let bytes = message.to_bytes();
        let grant = self.claim(bytes.len())?;
        // SAFETY: the grant was just claimed for these bytes.
        unsafe { fill(grant, bytes) };
        K::publish(&mut self.writer, grant);
        self.member.wake_other_side();
        Ok(())
    }

    /// Sends a copy of `message`, waiting for room.
    #[inline]
    pub fn send(&mut self, message: &T, timeout: Option<Duration>) -> Result<(), SendError> {
        self.persist(timeout, |producer| producer.try_send(message))
    }

    /// Sends as many of `messages` as fit, from the first, and returns how many. It is an error if
    /// the first cannot be sent.
    ///
    /// ```
    /// # use shm_ring::{Mpmc, Ring};
    /// let mut producer = Ring::<u32, Mpmc>::new(2)?.producer()?;
    /// assert_eq!(producer.try_send_batch(&[1, 2, 3]), Ok(2));
    /// # Ok::<(), shm_ring::Error>(())
    /// ```
    #[inline]
    pub fn try_send_batch(&mut self, messages: &[impl Borrow<T>]) -> Result<usize, SendError> {
        let mut sent = 0;
        let mut groups = messages.chunks(K::group_of(()).as_ref().len());
        let outcome = groups.try_for_each(|group| self.put(group, &mut sent));
        if sent == 0 {
            return outcome.map(|()| 0);
        }
        self.member.wake_other_side();
        Ok(sent)
    }

    /// As [`try_send_batch`](Self::try_send_batch), but waits for room for the first message.
    pub fn send_batch(
        &mut self,
        messages: &[impl Borrow<T>],
        timeout: Option<Duration>,
    ) -> Result<usize, SendError> {
        self.persist(timeout, |producer| producer.try_send_batch(messages))
    }

    /// Asks the kernel now which members have died, and takes back their slots. A producer that
    /// finds the ring full does this by itself, every 50 ms.
    pub fn recover(&mut self) {
        self.member.patrol();
    }

    /// Publishes as much of a group as fits, and counts it in `sent`.
    #[inline]
    fn put(&mut self, group: &[impl Borrow<T>], sent: &mut usize) -> Result<(), SendError> {
        // The caller's `borrow` runs first, so that no slot is held if it panics.
        let mut parts = K::group_of((group[0].borrow(), Grant::NONE));
        let parts = &mut parts.as_mut()[..group.len()];
        parts.iter_mut().zip(group).for_each(|(part, message)| part.0 = message.borrow());
        let mut claimed = 0;
        let outcome = parts.iter_mut().try_for_each(|(message, grant)| {
            *grant = self.claim(size_of_val(*message))?;
            claimed += 1;
            Ok(())
        });
        for &(message, grant) in &parts[..claimed] {
            // SAFETY: the grant was just claimed for these bytes.
            unsafe { fill(grant, message.to_bytes()) };
        }
        parts[..claimed].iter().for_each(|&(_, grant)| K::publish(&mut self.writer, grant));
        *sent += claimed;
        outcome
    }

    #[inline(always)]
    fn claim(&mut self, len: usize) -> Result<Grant, SendError> {
        if T::IS_SLICE && len > self.max_bytes {
            return Err(SendError::TooLong);
        }
        if !self.member.is_here() {
            return Err(SendError::Forked);
        }
        loop {
            if self.member.is_deserted() {
                return Err(SendError::Gone);
            }
            if let Some(grant) = K::claim(&mut self.writer, len) {
                return Ok(grant);
            }
            if !self.member.note_failure() {
                return Err(SendError::Full);
            }
        }
    }

    #[inline]
    fn persist<R>(
        &mut self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Self) -> Result<R, SendError>,
    ) -> Result<R, SendError> {
        let mut wait = Wait::new(timeout);
        loop {
            match attempt(self) {
                Err(SendError::Full) if self.member.pause(&mut wait) => {}
                outcome => return outcome,
            }
        }
    }
}

/// # Safety
/// The grant is as long as `bytes`, and is still held.
#[inline]
unsafe fn fill(grant: Grant, bytes: &[u8]) {
    // SAFETY: a held grant is writable and ours alone, so it cannot overlap `bytes`.
    unsafe { grant.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}

impl<T: Pod, K: Kind> Producer<T, K> {
    /// Room for an item, to fill in place. It holds whatever an earlier message left there.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// let ring = Ring::<[u64; 512], Spsc>::new(4)?;
    /// let mut producer = ring.producer()?;
    /// let mut page = producer.try_reserve()?;
    /// page.fill(7);
    /// page.commit();
    /// assert_eq!(ring.consumer()?.try_recv()?[511], 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_reserve(&mut self) -> Result<Reservation<'_, T, K>, SendError> {
        Ok(Reservation { grant: self.claim(size_of::<T>())?, producer: self })
    }

    /// As [`try_reserve`](Self::try_reserve), but waits for room.
    #[inline]
    pub fn reserve(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Reservation<'_, T, K>, SendError> {
        let grant = self.persist(timeout, |producer| producer.claim(size_of::<T>()))?;
        Ok(Reservation { grant, producer: self })
    }
}

impl<T: Pod, K: Kind> Producer<[T], K> {
    /// Room for `len` items, to fill in place. It holds whatever earlier messages left there.
    #[inline]
    pub fn try_reserve_slice(&mut self, len: usize) -> Result<Reservation<'_, [T], K>, SendError> {
        Ok(Reservation { grant: self.claim(len.saturating_mul(size_of::<T>()))?, producer: self })
    }

    /// As [`try_reserve_slice`](Self::try_reserve_slice), but waits for room.
    #[inline]
    pub fn reserve_slice(
        &mut self,
        len: usize,
        timeout: Option<Duration>,
    ) -> Result<Reservation<'_, [T], K>, SendError> {
        let bytes = len.saturating_mul(size_of::<T>());
        let grant = self.persist(timeout, |producer| producer.claim(bytes))?;
        Ok(Reservation { grant, producer: self })
    }
}

/// A message being written in shared memory. Dropping it discards it, so a panic sends nothing.
#[derive(Debug)]
#[must_use = "a reservation is discarded unless it is committed"]
pub struct Reservation<'a, T: ?Sized, K: Kind> {
    producer: &'a mut Producer<T, K>,
    grant: Grant,
}

impl<T: ?Sized, K: Kind> Reservation<'_, T, K> {
    /// Sends the message.
    #[inline]
    pub fn commit(self) {
        let Self { producer, grant } = &mut *ManuallyDrop::new(self);
        if producer.member.is_here() {
            K::publish(&mut producer.writer, *grant);
            producer.member.wake_other_side();
        }
    }
}

impl<T: ?Sized, K: Kind> Drop for Reservation<'_, T, K> {
    fn drop(&mut self) {
        if self.producer.member.is_here() {
            K::discard(&mut self.producer.writer, self.grant);
            self.producer.member.wake_own_side();
        }
    }
}

impl<T: Payload + ?Sized, K: Kind> Deref for Reservation<'_, T, K> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the grant is ours until `commit` or `drop`, and the producer keeps it mapped.
        T::view(unsafe { slice::from_raw_parts(self.grant.start, self.grant.len) })
    }
}

impl<T: Payload + ?Sized, K: Kind> DerefMut for Reservation<'_, T, K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`; no consumer looks at it before the commit.
        T::view_mut(unsafe { slice::from_raw_parts_mut(self.grant.start, self.grant.len) })
    }
}
