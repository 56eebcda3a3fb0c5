//! The sending end of a ring.

use std::borrow::Borrow;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{ptr, slice};

use bytemuck::Pod;

use super::end::{End, Waiter, conclude, persist};
use super::member::Member;
use super::slip::Slip;
use super::slots::{Grant, Slots};
use super::{BatchReservation, Payload, Reservation, Ring};
use crate::protocol::Run;
use crate::protocol::roster::Side;
use crate::raw::prefetch;
use crate::{Broadcast, Kind, Result, SendError, Spsc};

/// The most slots that an MPMC producer holds while it copies a batch.
const MOST_HELD: usize = 16;

/// Sends messages. Dropping it, or the death of its process, tells the consumers.
///
/// Each `try_` call returns at once, or microseconds later if a stream has just filled the ring.
/// Its twin waits for up to `timeout`, or without limit for `None`.
#[derive(Debug)]
pub struct Producer<T: ?Sized, K: Kind> {
    writer: K::Writer,
    slots: Slots<T>,
    slip: Slip,
    member: Member,
}

impl<T: Payload + ?Sized, K: Kind> Producer<T, K> {
    pub(super) fn join(ring: &Ring<T, K>) -> Result<Self> {
        let member = Member::join(ring, Side::Producer, None)?;
        let writer = K::writer(&ring.layout.place, member.seat(), ring.layout.roster());
        member.settle();
        let slip = Slip::new::<T, K>(ring.capacity(), K::written(&writer));
        Ok(Self { writer, slots: ring.layout.slots::<T, K>(), slip, member })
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
    #[inline(always)]
    pub fn try_send(&mut self, message: &T) -> Result<(), SendError> {
        let outcome = self.put(message);
        conclude(self, outcome)
    }

    /// Sends a copy of `message`, waiting for room.
    #[inline]
    pub fn send(&mut self, message: &T, timeout: Option<Duration>) -> Result<(), SendError> {
        persist(self, timeout, |this| this.put(message))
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
        let outcome = self.put_each(messages);
        conclude(self, outcome)
    }

    /// As [`try_send_batch`](Self::try_send_batch), but waits for room for the first message.
    pub fn send_batch(
        &mut self,
        messages: &[impl Borrow<T>],
        timeout: Option<Duration>,
    ) -> Result<usize, SendError> {
        persist(self, timeout, |this| this.put_each(messages))
    }

    /// Asks the kernel now which members have died, and takes back their slots. A producer that
    /// finds the ring full does this by itself, every 50 ms.
    pub fn recover(&mut self) {
        self.member.patrol();
    }

    /// The number of consumers that have joined, and are not known to have left or died. None
    /// of them begins later than the next message sent.
    pub fn consumers(&self) -> usize {
        self.member.peers()
    }

    /// With `true`, sends go on when every consumer has gone, and the messages wait in the ring for
    /// one to be restarted. A [`Broadcast`] producer starts with `true`, and the others with `false`.
    pub fn set_outlasts_peers(&mut self, outlasts: bool) {
        self.member.set_outlasts_peers(outlasts);
    }

    /// As [`Consumer::descriptor`](crate::Consumer::descriptor). After a call gives `Full`, it becomes
    /// *readable* when there may be room.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.member.descriptor()
    }

    #[inline(always)]
    fn put(&mut self, message: &T) -> Result<(), SendError> {
        let bytes = message.to_bytes();
        let grant = self.claim_bytes(bytes.len())?;
        // SAFETY: the slot was just claimed, and these bytes fit it.
        unsafe { fill(grant.start, bytes) };
        self.publish(grant, Some(bytes));
        Ok(())
    }

    #[inline(always)]
    fn put_each(&mut self, messages: &[impl Borrow<T>]) -> Result<usize, SendError> {
        let longest = if K::RECLAIM.is_some() { MOST_HELD } else { usize::MAX };
        let mut sent = 0;
        while sent < messages.len() {
            let unsent = &messages[sent..];
            let outcome = if T::IS_SLICE || unsent.len() == 1 {
                self.put(unsent[0].borrow()).map(|()| 1)
            } else {
                self.put_items(&unsent[..unsent.len().min(longest)])
            };
            match outcome {
                Err(_) if sent > 0 => break,
                outcome => sent += outcome?,
            }
        }
        Ok(sent)
    }

    /// Publishes, all at once, as many items as one run can hold.
    #[inline(always)]
    fn put_items(&mut self, items: &[impl Borrow<T>]) -> Result<usize, SendError> {
        let grant = self.claim_items(items.len())?;
        // It discards the run if the caller's `borrow` panics.
        let held = Reservation { grant, producer: self };
        let items = &items[..grant.run.count];
        if let Some(bytes) = as_one_slice(items) {
            // SAFETY: the run was just claimed, and has room for this many items.
            unsafe { fill(grant.start, bytes) };
        } else {
            for (i, item) in items.iter().enumerate() {
                let start = grant.start.wrapping_add(i * T::ITEM_SIZE);
                // SAFETY: as above.
                unsafe { fill(start, item.borrow().to_bytes()) };
            }
        }
        held.commit_first(grant.run.count);
        Ok(grant.run.count)
    }

    /// One slot, for a message of `len` bytes.
    #[inline(always)]
    fn claim_bytes(&mut self, len: usize) -> Result<Grant, SendError> {
        if !self.slots.fits(len) {
            return Err(SendError::TooLong);
        }
        let run = self.claim(1)?;
        Ok(Grant { run, start: self.slots.prepare(run.slot, len), len })
    }

    /// From one to `most` slots of a ring of items, which form a slice.
    #[inline(always)]
    fn claim_items(&mut self, most: usize) -> Result<Grant, SendError> {
        let run = self.claim(self.slots.longest_slice(most))?;
        Ok(Grant { run, start: self.slots.start(run.slot), len: run.count * T::ITEM_SIZE })
    }

    #[inline(always)]
    fn claim(&mut self, most: usize) -> Result<Run, SendError> {
        if !self.member.is_here() {
            return Err(SendError::Forked);
        }
        if let Some(few) = K::HORIZON.filter(|_| K::known_room(&self.writer) == 0) {
            self.slip.found(few, K::written(&self.writer));
        }
        loop {
            if self.member.is_deserted() {
                return Err(SendError::Gone);
            }
            if let Some(run) = K::claim(&mut self.writer, most) {
                return Ok(run);
            }
            if !self.look() {
                return Err(SendError::Full);
            }
        }
    }

    /// Whether another claim is worth trying.
    #[inline(never)]
    fn look(&mut self) -> bool {
        K::look_for_room(&mut self.writer) || {
            self.slip.found(0, K::written(&self.writer));
            self.member.note_failure()
        }
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, grant: Grant, lone: Option<&[u8]>) {
        let known = K::known_room(&self.writer);
        K::publish(&mut self.writer, grant.run, lone);
        self.member.wake_other_side();
        self.slots.prefetch(grant, known, prefetch::to_write);
    }
}

impl<T: ?Sized, K: Kind> Producer<T, K> {
    /// False in a forked child.
    #[inline]
    pub(super) fn is_here(&self) -> bool {
        self.member.is_here()
    }

    #[cold]
    pub(super) fn discard(&mut self, run: Run) {
        K::discard(&mut self.writer, run);
        self.member.wake_everyone();
    }
}

/// The bytes of `items`, if each is the very `T` that it lends. The compiler can usually tell.
#[inline(always)]
fn as_one_slice<T: Payload + ?Sized, B: Borrow<T>>(items: &[B]) -> Option<&[u8]> {
    let lends_itself = |item: &B| ptr::addr_eq(item, item.borrow());
    let are_plain = size_of::<B>() == T::ITEM_SIZE && items.iter().all(lends_itself);
    // SAFETY: each of these bytes has been lent, for as long as `items` is, as part of plain data.
    are_plain.then(|| unsafe { slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) })
}

/// # Safety
/// `start` is in a run that the caller has claimed, with room for `bytes`.
#[inline]
unsafe fn fill(start: *mut u8, bytes: &[u8]) {
    // SAFETY: a claimed run is writable and ours alone, so it cannot overlap `bytes`.
    unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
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
        let claimed = self.claim_bytes(size_of::<T>());
        Ok(Reservation { grant: conclude(self, claimed)?, producer: self })
    }

    /// As [`try_reserve`](Self::try_reserve), but waits for room.
    #[inline]
    pub fn reserve(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Reservation<'_, T, K>, SendError> {
        let grant = persist(self, timeout, |this| this.claim_bytes(size_of::<T>()))?;
        Ok(Reservation { grant, producer: self })
    }

    /// Room for items as one slice, to fill in place: at least one, and otherwise at most `most`. It
    /// may leave some room for the next call, as at the end of the ring's memory.
    ///
    /// ```
    /// # use shm_ring::{Ring, Spsc};
    /// let ring = Ring::<f32, Spsc>::new(1024)?;
    /// let mut producer = ring.producer()?;
    /// let mut samples = producer.try_reserve_many(256)?;
    /// samples.fill(0.5);
    /// samples.commit_first(100);
    /// assert_eq!(ring.consumer()?.try_recv_many(256)?.len(), 100);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_reserve_many(
        &mut self,
        most: usize,
    ) -> Result<BatchReservation<'_, T, K>, SendError> {
        let claimed = self.claim_items(most);
        Ok(BatchReservation(Reservation { grant: conclude(self, claimed)?, producer: self }))
    }

    /// As [`try_reserve_many`](Self::try_reserve_many), but waits for room for one item.
    #[inline]
    pub fn reserve_many(
        &mut self,
        most: usize,
        timeout: Option<Duration>,
    ) -> Result<BatchReservation<'_, T, K>, SendError> {
        let grant = persist(self, timeout, |this| this.claim_items(most))?;
        Ok(BatchReservation(Reservation { grant, producer: self }))
    }
}

impl<T: Pod, K: Kind> Producer<[T], K> {
    /// Room for `len` items, to fill in place. It holds whatever earlier messages left there.
    #[inline]
    pub fn try_reserve_slice(&mut self, len: usize) -> Result<Reservation<'_, [T], K>, SendError> {
        let claimed = self.claim_bytes(len.saturating_mul(size_of::<T>()));
        Ok(Reservation { grant: conclude(self, claimed)?, producer: self })
    }

    /// As [`try_reserve_slice`](Self::try_reserve_slice), but waits for room.
    #[inline]
    pub fn reserve_slice(
        &mut self,
        len: usize,
        timeout: Option<Duration>,
    ) -> Result<Reservation<'_, [T], K>, SendError> {
        let bytes = len.saturating_mul(size_of::<T>());
        let grant = persist(self, timeout, |this| this.claim_bytes(bytes))?;
        Ok(Reservation { grant, producer: self })
    }
}

impl<T: ?Sized> Producer<T, Spsc> {
    /// The number of messages that this producer and all before it have sent. It tells a restarted
    /// program exactly where it had got to.
    pub fn sent(&self) -> u64 {
        self.writer.0.position()
    }
}

impl<T: ?Sized> Producer<T, Broadcast> {
    /// The number of messages that this producer and all before it have sent.
    pub fn sent(&self) -> u64 {
        self.writer.position()
    }
}

impl<T: Payload + ?Sized, K: Kind> End for Producer<T, K> {}

impl<T: Payload + ?Sized, K: Kind> Waiter for Producer<T, K> {
    #[inline]
    fn member(&mut self) -> &mut Member {
        &mut self.member
    }

    fn is_ready(&mut self) -> bool {
        if !self.member.is_here() {
            return true;
        }
        self.member.note_failure();
        self.member.is_deserted() || K::look_for_room(&mut self.writer)
    }
}
