//! Messages that are being read in shared memory.

use std::ops::Deref;
use std::slice;

use bytemuck::Pod;

use super::slots::Grant;
use super::{Consumer, Payload};
use crate::Kind;

/// A message being read in shared memory. Dropping it consumes it, and gives its room back.
///
/// If a panic drops it, it is consumed only when its consumer next tries to receive. So a program
/// that dies of a panic leaves it to be redelivered, just as one that is killed does.
#[derive(Debug)]
pub struct Message<'a, T: ?Sized, K: Kind> {
    pub(super) consumer: &'a mut Consumer<T, K>,
    pub(super) grant: Grant,
}

impl<T: ?Sized, K: Kind> Message<'_, T, K> {
    /// Whether an earlier consumer took this message, and left or died before it had finished. It
    /// may have acted on the message, wholly or in part.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// let ring = Ring::<u32, Spsc>::new(4)?;
    /// ring.producer()?.try_send(&7)?;
    /// std::mem::forget(ring.consumer()?.try_recv()?); // as if it died while reading
    /// assert!(ring.consumer()?.try_recv()?.is_redelivered());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn is_redelivered(&self) -> bool {
        K::redelivered(&self.consumer.reader) > 0
    }

    /// How many messages of a [`Broadcast`](crate::Broadcast) ring were overwritten between the last
    /// one that was consumed and this one. It is zero for the other kinds.
    ///
    /// ```
    /// # use shm_ring::{Broadcast, Options, Ring};
    /// let ring = Ring::<u32, Broadcast>::with_options(Options::new(2).lossy(true))?;
    /// let mut consumer = ring.consumer()?;
    /// ring.producer()?.try_send_batch(&[0, 1, 2, 3, 4])?;
    /// let message = consumer.try_recv()?;
    /// assert_eq!((*message, message.missed()), (3, 3));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn missed(&self) -> u64 {
        K::missed(&self.consumer.reader)
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        // SAFETY: nobody writes to the grant until `drop`, and the consumer keeps it mapped.
        unsafe { slice::from_raw_parts(self.grant.start, self.grant.len) }
    }
}

impl<T: ?Sized, K: Kind> Drop for Message<'_, T, K> {
    #[inline(always)]
    fn drop(&mut self) {
        self.consumer.end_reading(self.grant.run);
    }
}

impl<T: Payload + ?Sized, K: Kind> Deref for Message<'_, T, K> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        T::view(self.bytes())
    }
}

/// Items being read in shared memory, as one slice. They are consumed together, as a [`Message`] is.
#[derive(Debug)]
pub struct Batch<'a, T, K: Kind>(pub(super) Message<'a, T, K>);

impl<T, K: Kind> Batch<'_, T, K> {
    /// How many items, from the first, [are redelivered](Message::is_redelivered).
    pub fn redelivered(&self) -> usize {
        K::redelivered(&self.0.consumer.reader).min(self.0.grant.run.count)
    }

    /// How many items were [missed](Message::missed) before the first.
    pub fn missed(&self) -> u64 {
        self.0.missed()
    }
}

impl<T: Pod, K: Kind> Deref for Batch<'_, T, K> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.0.bytes())
    }
}
