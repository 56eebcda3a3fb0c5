//! A broadcast ring of frames that are lent in place. Only a frame's first word is written and read,
//! so the time is the ring's and not the memory's.

use shm_ring::{Broadcast, Consumer, Options, Producer, Ring};

use crate::queues::{Make, Queue, Receiver, Sender};

/// Room for `DEPTH` frames of `WORDS` words.
pub struct Frames<const WORDS: usize, const DEPTH: usize, const LOSSY: bool>;

impl<const WORDS: usize, const DEPTH: usize, const LOSSY: bool> Queue<1>
    for Frames<WORDS, DEPTH, LOSSY>
{
    fn open() -> (impl Make<End: Sender<1>>, impl Make<End: Receiver<1>>) {
        let options = Options::new(DEPTH).consumers(1).lossy(LOSSY);
        let ring = Ring::<[u64; WORDS], Broadcast>::with_options(options).unwrap();
        let (producer, consumer) = (ring.producer().unwrap(), ring.consumer().unwrap());
        (|| InPlace(producer), || InPlace(consumer))
    }
}

struct InPlace<End>(End);

impl<const WORDS: usize> Sender<1> for InPlace<Producer<[u64; WORDS], Broadcast>> {
    #[inline]
    fn send(&mut self, [first]: [u64; 1]) -> bool {
        let Ok(mut frame) = self.0.try_reserve() else { return false };
        frame[0] = first;
        frame.commit();
        true
    }
}

impl<const WORDS: usize> Receiver<1> for InPlace<Consumer<[u64; WORDS], Broadcast>> {
    #[inline]
    fn recv(&mut self, read: impl FnOnce(&[u64; 1])) -> bool {
        self.0.try_recv().map(|frame| read(&[frame[0]])).is_ok()
    }
}
