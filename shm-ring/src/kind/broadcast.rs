//! The broadcast protocol as the storage of a [`Ring`](crate::Ring): the cursors, then the ring.
#![forbid(unsafe_code)]

use super::spsc::{CURSOR, cursor};
use super::{Kind, Place, Roster, Shape, Spsc, Storage};
use crate::protocol::broadcast::{Reader, Start, Writer, body_size};
use crate::protocol::packed::{COPY_ALIGN, Geometry, HEAD};
use crate::protocol::{Run, roster};
use crate::raw::region::Region;

/// One producer at a time, and consumers that come and go, each reading every message in place.
///
/// A slow consumer holds the producer back, unless the ring is [lossy](crate::Options::lossy). One
/// that has left or died holds nobody back, and sending succeeds when there is no consumer.
///
/// ```
/// # use shm_ring::{Broadcast, Ring};
/// let ring = Ring::<u32, Broadcast>::new(16)?;
/// let (mut display, mut recorder) = (ring.consumer()?, ring.consumer()?);
/// ring.producer()?.try_send(&7)?;
/// assert_eq!((*display.try_recv()?, *recorder.try_recv()?), (7, 7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub enum Broadcast {}

impl Kind for Broadcast {}

/// The writer has a step of slots to itself, so the last `capacity` messages are always whole.
fn geometry(Shape { capacity, align, .. }: Shape) -> Geometry {
    let step = capacity.div_ceil(8);
    Geometry { slots: (capacity + step) as u64, step: step as u64, copies: align <= COPY_ALIGN }
}

fn table_size(shape: Shape) -> usize {
    if shape.lossy { body_size(geometry(shape)) } else { 8 }
}

fn ring(Place { mapping, offset, shape }: &Place) -> Region<HEAD> {
    Region::new(mapping, offset + shape.consumers * CURSOR, table_size(*shape))
}

impl Storage for Broadcast {
    const NAME: [u8; 4] = *b"BCST";
    const PRODUCERS: usize = 1;
    const CONSUMERS: usize = 8;
    const SEAT_RULE: &str = "a broadcast ring has one producer at a time, and `Options::consumers` \
                             seats for consumers, each with one holder at a time";
    const BROADCASTS: bool = true;

    type Writer = Writer<Region<HEAD>, Region<{ roster::HEAD }>>;
    type Reader = Reader<Region<HEAD>>;

    fn slots(shape: Shape) -> usize {
        geometry(shape).slots as usize + if shape.lossy { shape.consumers } else { 0 }
    }

    fn footprint(shape: Shape) -> usize {
        shape.consumers * CURSOR + HEAD + table_size(shape)
    }

    fn writer(place: &Place, _: u32, roster: Roster) -> Self::Writer {
        let cursors = (0..place.shape.consumers).map(|index| cursor(place, index)).collect();
        Writer::new(ring(place), cursors, roster, geometry(place.shape), place.shape.lossy)
    }

    fn reader(place: &Place, seat: u32, start: Start) -> Self::Reader {
        let cursor = cursor(place, seat as usize / 2);
        Reader::new(ring(place), cursor, geometry(place.shape), place.shape.lossy, start)
    }

    #[inline]
    fn claim(writer: &mut Self::Writer, most: usize) -> Option<Run> {
        writer.claim(most)
    }

    #[inline]
    fn known_room(writer: &Self::Writer) -> usize {
        writer.known()
    }

    #[inline]
    fn look_for_room(writer: &mut Self::Writer) -> bool {
        writer.look() > 0
    }

    #[inline(always)]
    fn publish(writer: &mut Self::Writer, run: Run, lone: Option<&[u8]>) {
        writer.publish(run.count, lone);
    }

    #[inline]
    fn written(writer: &Self::Writer) -> u64 {
        writer.position()
    }

    #[inline]
    fn take(reader: &mut Self::Reader, most: usize, _: impl Fn(usize)) -> Option<Run> {
        reader.take(most)
    }

    #[inline]
    fn known_messages(reader: &Self::Reader) -> usize {
        reader.packed().known()
    }

    #[inline]
    fn look_for_messages(reader: &mut Self::Reader) -> usize {
        reader.look()
    }

    #[inline]
    fn copy(reader: &Self::Reader) -> Option<(*mut u8, usize)> {
        Spsc::copy(reader.packed())
    }

    #[inline]
    fn release(reader: &mut Self::Reader, run: Run) -> bool {
        reader.release(run.count)
    }

    #[inline]
    fn read(reader: &Self::Reader) -> u64 {
        reader.packed().position()
    }

    fn redelivered(reader: &Self::Reader) -> usize {
        reader.packed().redelivered()
    }

    fn missed(reader: &Self::Reader) -> u64 {
        reader.packed().missed()
    }
}
