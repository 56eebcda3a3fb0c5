//! The safe, standalone rings: a segment that describes itself, and the ends that join it.

mod consumer;
mod layout;
mod member;
mod name;
mod payload;
mod producer;
mod slip;
mod wait;

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bytemuck::Pod;
pub use consumer::{Consumer, Message};
pub use name::Offer;
pub use payload::Payload;
pub use producer::{Producer, Reservation};

use crate::kind::{Place, Shape};
use crate::{Kind, Result, Segment};

/// A queue of `T` in shared memory, of the kind [`Spsc`](crate::Spsc) or [`Mpmc`](crate::Mpmc).
///
/// This handle only finds the ring and makes its ends, which may outlive it. It can be cloned, and
/// used in a forked child. The memory is freed when the last process lets go of it.
#[derive(Debug)]
pub struct Ring<T: ?Sized, K> {
    segment: Segment,
    place: Place,
    types: PhantomData<fn(&T, K)>,
}

impl<T: Pod, K: Kind> Ring<T, K> {
    /// Makes a ring with room for at least `capacity` items.
    ///
    /// ```
    /// # use shm_ring::{Mpmc, Ring};
    /// let ring = Ring::<[f64; 3], Mpmc>::new(1024)?;
    /// assert_eq!(ring.capacity(), 1024);
    /// # Ok::<(), shm_ring::Error>(())
    /// ```
    pub fn new(capacity: usize) -> Result<Self> {
        Self::create(Shape { capacity, max_bytes: size_of::<T>() })
    }
}

impl<T: Pod, K: Kind> Ring<[T], K> {
    /// Makes a ring with room for at least `capacity` slices, each of up to `max_len` items.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// let ring = Ring::<[u8], Spsc>::with_max_len(64, 1500)?;
    /// assert_eq!(ring.max_len(), 1500);
    /// # Ok::<(), shm_ring::Error>(())
    /// ```
    pub fn with_max_len(capacity: usize, max_len: usize) -> Result<Self> {
        Self::create(Shape { capacity, max_bytes: max_len.saturating_mul(size_of::<T>()) })
    }

    /// The number of items in the longest message.
    pub fn max_len(&self) -> usize {
        self.place.shape.max_bytes / size_of::<T>()
    }
}

impl<T: Payload + ?Sized, K: Kind> Ring<T, K> {
    fn create(shape: Shape) -> Result<Self> {
        let (segment, place) = layout::create::<T, K>(shape)?;
        Ok(Self { segment, place, types: PhantomData })
    }

    /// Opens the ring behind a descriptor that was inherited or [passed](crate::descriptor).
    ///
    /// A wrong version, kind, item size or length is an [`Error::Mismatch`](crate::Error::Mismatch).
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// # use std::os::fd::AsFd;
    /// let ring = Ring::<u64, Spsc>::new(16)?;
    /// let error = Ring::<u32, Spsc>::from_fd(ring.as_fd().try_clone_to_owned()?).unwrap_err();
    /// assert_eq!(error.to_string(), "the ring has the wrong item size: found 8, expected 4");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        let segment = Segment::from_fd(fd)?;
        Ok(Self { place: layout::open::<T, K>(&segment)?, segment, types: PhantomData })
    }

    /// Offers the ring under a name of up to 80 bytes, to processes of this user in this network
    /// namespace. Each is let in by a call of [`Offer::admit`].
    pub fn offer(&self, name: &str) -> Result<Offer> {
        Offer::new(name, self.segment.clone())
    }

    /// Opens the ring that this user offers under `name`, waiting for the offer and its admission.
    /// `None` waits without limit.
    pub fn join(name: &str, timeout: Option<Duration>) -> Result<Self> {
        Self::from_fd(name::request(name, timeout)?)
    }

    /// Joins the ring as a producer.
    pub fn producer(&self) -> Result<Producer<T, K>> {
        Producer::join(self)
    }

    /// Joins the ring as a consumer.
    pub fn consumer(&self) -> Result<Consumer<T, K>> {
        Consumer::join(self)
    }

    /// The capacity that the ring was made with.
    pub fn capacity(&self) -> usize {
        self.place.shape.capacity
    }
}

impl<T: ?Sized, K> Clone for Ring<T, K> {
    fn clone(&self) -> Self {
        Self { segment: self.segment.clone(), place: self.place.clone(), types: PhantomData }
    }
}

impl<T: ?Sized, K> AsFd for Ring<T, K> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.segment.as_fd()
    }
}
