//! The safe, standalone rings: a segment that describes itself, and the ends that join it.

mod consumer;
mod end;
mod keeper;
mod layout;
mod member;
mod message;
mod name;
mod options;
mod payload;
mod producer;
mod reservation;
mod slip;
mod slots;
mod wait;
mod waker;

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
pub use consumer::Consumer;
pub use end::{End, wait_any};
use keeper::Keeper;
use layout::Layout;
pub use message::{Batch, Message};
use name::Meeting;
pub use name::Offer;
pub use options::Options;
pub use payload::Payload;
pub use producer::Producer;
pub use reservation::{BatchReservation, Reservation};

use crate::origin::Uninherited;
use crate::{Broadcast, Kind, Result, Segment};

/// A queue of `T` in shared memory, of the kind [`Spsc`](crate::Spsc), [`Mpmc`](crate::Mpmc) or
/// [`Broadcast`].
///
/// This handle only finds the ring and makes its ends, which may outlive it. It can be cloned, and
/// used in a forked child. The memory is freed when the last process lets go of it.
#[derive(Debug)]
pub struct Ring<T: ?Sized, K> {
    segment: Segment,
    layout: Layout,
    name: Option<Arc<Keeper>>,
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
        Self::with_options(Options::new(capacity))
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
        Self::with_options(Options::new(capacity).max_len(max_len))
    }

    /// The number of items in the longest message.
    pub fn max_len(&self) -> usize {
        self.layout.place.shape.max_bytes / size_of::<T>()
    }
}

impl<T: Payload + ?Sized, K: Kind> Ring<T, K> {
    /// Makes a ring with these options.
    pub fn with_options(options: Options) -> Result<Self> {
        let (segment, layout) = Layout::create::<T, K>(options.shape::<T, K>()?)?;
        Ok(Self { segment, layout, name: None, types: PhantomData })
    }

    /// Opens the ring that has this name, or makes it if there is none, so programs can start in any
    /// order. They must all give the same options. A name has up to 80 bytes, and is known to the
    /// processes of this user in this network namespace.
    ///
    /// The name lasts while any process that opened or [joined](Self::join) it has the ring or one
    /// of its ends. Each has a thread that sleeps until a newcomer calls. So this waits, for up to
    /// `timeout`, only while the ring is being made or all those processes are stopped.
    ///
    /// ```
    /// # use shm_ring::{Options, Ring, Spsc};
    /// # let name = &format!("numbers-{}", std::process::id());
    /// let mut producer = Ring::<u32, Spsc>::open(name, Options::new(16), None)?.producer()?;
    /// producer.try_send(&7)?;
    /// let mut consumer = Ring::<u32, Spsc>::open(name, Options::new(16), None)?.consumer()?;
    /// assert_eq!(*consumer.try_recv()?, 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(name: &str, options: Options, timeout: Option<Duration>) -> Result<Self> {
        let wanted = options.shape::<T, K>()?;
        let (ring, listener) = match name::meet(name, timeout)? {
            Meeting::First(listener) => (Self::with_options(options)?, Some(listener)),
            Meeting::Admitted(fd, listener) => (Self::from_fd(fd)?, listener),
        };
        let found = ring.layout.place.shape;
        if found != wanted {
            return Err(layout::mismatch("options", found, wanted));
        }
        ring.keep_name(name, listener)
    }

    fn keep_name(self, name: &str, listener: Option<Uninherited>) -> Result<Self> {
        let keeper = listener.map(|listener| Keeper::start(name, listener, &self.segment));
        Ok(Self { name: keeper.transpose()?, ..self })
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
        Ok(Self {
            layout: Layout::open::<T, K>(&segment)?,
            segment,
            name: None,
            types: PhantomData,
        })
    }

    /// Offers the ring under a name of up to 80 bytes, to processes of this user in this network
    /// namespace. Each is let in by a call of [`Offer::admit`].
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// # let name = format!("offered-{}", std::process::id());
    /// let offer = Ring::<u32, Spsc>::new(16)?.offer(&name)?;
    /// let guest = std::thread::spawn(move || Ring::<u32, Spsc>::join(&name, None));
    /// offer.admit(None)?;
    /// assert_eq!(guest.join().unwrap()?.capacity(), 16);
    /// # Ok::<(), shm_ring::Error>(())
    /// ```
    pub fn offer(&self, name: &str) -> Result<Offer> {
        Offer::new(name, self.segment.clone())
    }

    /// Opens the ring that this user offers or has [opened](Self::open) under `name`, waiting until
    /// there is one and for admission to it. `None` waits without limit.
    pub fn join(name: &str, timeout: Option<Duration>) -> Result<Self> {
        let (fd, listener) = name::request(name, timeout)?;
        Self::from_fd(fd)?.keep_name(name, listener)
    }

    /// Joins the ring as a producer.
    pub fn producer(&self) -> Result<Producer<T, K>> {
        Producer::join(self)
    }

    /// Joins the ring as a consumer. That of a [`Broadcast`] ring begins with the next message sent.
    pub fn consumer(&self) -> Result<Consumer<T, K>> {
        Consumer::join(self, None)
    }

    /// The capacity that the ring was made with.
    pub fn capacity(&self) -> usize {
        self.layout.place.shape.capacity
    }
}

impl<T: Payload + ?Sized> Ring<T, Broadcast> {
    /// Joins the ring as the consumer that has this number, which is below
    /// [`Options::consumers`]. It goes on from the first message that no consumer of that number has
    /// consumed. The ring keeps the last `capacity` messages for it, and counts any before those as
    /// [missed](Message::missed).
    ///
    /// ```
    /// # use shm_ring::{Broadcast, Ring};
    /// let ring = Ring::<u32, Broadcast>::new(16)?;
    /// ring.producer()?.try_send_batch(&[1, 2])?;
    /// assert_eq!(*ring.numbered_consumer(0)?.try_recv()?, 1);
    /// assert_eq!(*ring.numbered_consumer(0)?.try_recv()?, 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn numbered_consumer(&self, number: usize) -> Result<Consumer<T, Broadcast>> {
        Consumer::join(self, Some(number))
    }
}

impl<T: ?Sized, K> Clone for Ring<T, K> {
    fn clone(&self) -> Self {
        let (segment, layout) = (self.segment.clone(), self.layout.clone());
        Self { segment, layout, name: self.name.clone(), types: PhantomData }
    }
}

impl<T: ?Sized, K> AsFd for Ring<T, K> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.segment.as_fd()
    }
}
