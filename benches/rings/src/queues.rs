//! Each queue behind one interface, through its own non-blocking calls.

use std::marker::PhantomData;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use shm_ring::{Consumer, Kind, Producer, Ring};

const CAPACITY: usize = 1024;

/// A queue of items of `N` words.
pub trait Queue<const N: usize> {
    /// Makes a queue, and a maker for each end: iceoryx2's cannot move between threads.
    fn open() -> (impl Make<End: Sender<N>>, impl Make<End: Receiver<N>>);
}

pub trait Make: FnOnce() -> Self::End + Send {
    type End;
}

impl<End, F: FnOnce() -> End + Send> Make for F {
    type End = End;
}

pub trait Sender<const N: usize> {
    fn send(&mut self, item: [u64; N]) -> bool;

    #[inline]
    fn send_batch(&mut self, items: &[[u64; N]]) -> usize {
        items.iter().take_while(|&&item| self.send(item)).count()
    }
}

pub trait Receiver<const N: usize> {
    fn recv(&mut self, read: impl FnOnce(&[u64; N])) -> bool;

    #[inline]
    fn recv_batch(&mut self, most: usize, mut read: impl FnMut(&[u64; N])) {
        (0..most).all(|_| self.recv(&mut read));
    }
}

pub struct ShmRing<K>(PhantomData<K>);

impl<K: Kind, const N: usize> Queue<N> for ShmRing<K> {
    fn open() -> (impl Make<End: Sender<N>>, impl Make<End: Receiver<N>>) {
        let ring = Ring::<[u64; N], K>::new(CAPACITY).unwrap();
        let (producer, consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
        (|| producer, || consumer)
    }
}

impl<K: Kind, const N: usize> Sender<N> for Producer<[u64; N], K> {
    #[inline]
    fn send(&mut self, item: [u64; N]) -> bool {
        self.try_send(&item).is_ok()
    }

    #[inline]
    fn send_batch(&mut self, items: &[[u64; N]]) -> usize {
        self.try_send_batch(items).unwrap_or(0)
    }
}

impl<K: Kind, const N: usize> Receiver<N> for Consumer<[u64; N], K> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; N])) -> bool {
        self.try_recv().map(|item| read(&item)).is_ok()
    }

    #[inline]
    fn recv_batch(&mut self, most: usize, read: impl FnMut(&[u64; N])) {
        let _ = self.try_recv_batch(most, read);
    }
}

pub struct Rtrb;

impl<const N: usize> Queue<N> for Rtrb {
    fn open() -> (impl Make<End: Sender<N>>, impl Make<End: Receiver<N>>) {
        let (producer, consumer) = rtrb::RingBuffer::<[u64; N]>::new(CAPACITY);
        (|| producer, || consumer)
    }
}

impl<const N: usize> Sender<N> for rtrb::Producer<[u64; N]> {
    #[inline]
    fn send(&mut self, item: [u64; N]) -> bool {
        self.push(item).is_ok()
    }

    #[inline]
    fn send_batch(&mut self, items: &[[u64; N]]) -> usize {
        self.push_partial_slice(items).0.len()
    }
}

impl<const N: usize> Receiver<N> for rtrb::Consumer<[u64; N]> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; N])) -> bool {
        self.pop().map(|item| read(&item)).is_ok()
    }

    #[inline]
    fn recv_batch(&mut self, most: usize, read: impl FnMut(&[u64; N])) {
        let chunk = match self.read_chunk(most) {
            Ok(chunk) => chunk,
            Err(rtrb::chunks::ChunkError::TooFewSlots(0)) => return,
            Err(rtrb::chunks::ChunkError::TooFewSlots(count)) => self.read_chunk(count).unwrap(),
        };
        let (front, back) = chunk.as_slices();
        front.iter().chain(back).for_each(read);
        chunk.commit_all();
    }
}

/// `ArrayQueue` has no batch calls, so its batches are loops.
pub struct Crossbeam;

impl<const N: usize> Queue<N> for Crossbeam {
    fn open() -> (impl Make<End: Sender<N>>, impl Make<End: Receiver<N>>) {
        let queue = Arc::new(ArrayQueue::<[u64; N]>::new(CAPACITY));
        let other = queue.clone();
        (|| queue, || other)
    }
}

impl<const N: usize> Sender<N> for Arc<ArrayQueue<[u64; N]>> {
    #[inline]
    fn send(&mut self, item: [u64; N]) -> bool {
        self.push(item).is_ok()
    }
}

impl<const N: usize> Receiver<N> for Arc<ArrayQueue<[u64; N]>> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; N])) -> bool {
        self.pop().map(|item| read(&item)).is_some()
    }
}
