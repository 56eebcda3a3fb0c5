//! Messages that are being written in shared memory.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::slice;

use bytemuck::Pod;

use super::slots::Grant;
use super::{Payload, Producer};
use crate::Kind;
use crate::protocol::Run;

/// A message being written in shared memory. Dropping it discards it, so a panic sends nothing.
#[derive(Debug)]
#[must_use = "a reservation is discarded unless it is committed"]
pub struct Reservation<'a, T: ?Sized, K: Kind> {
    pub(super) producer: &'a mut Producer<T, K>,
    pub(super) grant: Grant,
}

impl<T: Payload + ?Sized, K: Kind> Reservation<'_, T, K> {
    /// Sends the message.
    #[inline(always)]
    pub fn commit(self) {
        self.commit_first(1);
    }

    /// Sends the first `count` messages of the run, and discards the rest.
    #[inline(always)]
    pub(super) fn commit_first(self, count: usize) {
        let Self { producer, grant } = &mut *ManuallyDrop::new(self);
        if !producer.is_here() {
            return;
        }
        let Run { slot, count: claimed } = grant.run;
        let len = if T::IS_SLICE { grant.len } else { T::ITEM_SIZE };
        // SAFETY: the first message lies within the grant. Nobody writes to it before the next claim
        // or, in an MPMC ring, before `publish`, which does not read it there.
        let lone = (count == 1 && K::RECLAIM.is_none())
            .then(|| unsafe { slice::from_raw_parts(grant.start, len) });
        producer.publish(Grant { run: Run { slot, count }, len: len * count, ..*grant }, lone);
        if count < claimed {
            producer.discard(Run { slot: slot + count, count: claimed - count });
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        // SAFETY: the grant is ours until `commit` or `drop`, and the producer keeps it mapped.
        unsafe { slice::from_raw_parts(self.grant.start, self.grant.len) }
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`; no consumer looks at it before the commit.
        unsafe { slice::from_raw_parts_mut(self.grant.start, self.grant.len) }
    }
}

impl<T: ?Sized, K: Kind> Drop for Reservation<'_, T, K> {
    #[inline]
    fn drop(&mut self) {
        if self.producer.is_here() {
            self.producer.discard(self.grant.run);
        }
    }
}

impl<T: Payload + ?Sized, K: Kind> Deref for Reservation<'_, T, K> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        T::view(self.bytes())
    }
}

impl<T: Payload + ?Sized, K: Kind> DerefMut for Reservation<'_, T, K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        T::view_mut(self.bytes_mut())
    }
}

/// Items being written in shared memory, as one slice. Dropping it discards them.
#[derive(Debug)]
#[must_use = "a reservation is discarded unless it is committed"]
pub struct BatchReservation<'a, T, K: Kind>(pub(super) Reservation<'a, T, K>);

impl<T: Pod, K: Kind> BatchReservation<'_, T, K> {
    /// Sends all the items.
    #[inline]
    pub fn commit(self) {
        let count = self.len();
        self.0.commit_first(count);
    }

    /// Sends the first `count` items, and discards the rest. Panics if there are fewer.
    #[inline]
    pub fn commit_first(self, count: usize) {
        assert!(count <= self.len(), "cannot commit {count} of {} reserved items", self.len());
        self.0.commit_first(count);
    }
}

impl<T: Pod, K: Kind> Deref for BatchReservation<'_, T, K> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

impl<T: Pod, K: Kind> DerefMut for BatchReservation<'_, T, K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.0.bytes_mut())
    }
}
