//! The SPSC protocol as the storage of a [`Ring`](crate::Ring).
#![forbid(unsafe_code)]

use super::{Grant, Kind, Place, Shape, Storage};
use crate::RecvError;
use crate::protocol::spsc::{Extent, HEAD, Reader, Writer, span};
use crate::raw::region::Region;

/// One producer and one consumer, in the whole life of the ring. A message takes only the room that
/// its own length needs, and no operation is an atomic read-modify-write.
#[derive(Debug)]
pub enum Spsc {}

impl Kind for Spsc {}

/// Allows for the padding of one lap, and for the eighth that may be read but not yet returned.
fn body_size(Shape { capacity, max_bytes }: Shape) -> usize {
    ((capacity + 1) * span(max_bytes) * 8).div_ceil(7).next_power_of_two().max(4096)
}

fn region(place: &Place) -> Region<HEAD> {
    Region::new(&place.mapping, place.offset, body_size(place.shape))
}

impl Storage for Spsc {
    const NAME: [u8; 4] = *b"SPSC";
    const SEATS: u32 = 2;
    const REUSES_SEATS: bool = false;
    const SEAT_RULE: &str = "an SPSC ring has one in its whole life";

    type Writer = Writer<Region<HEAD>>;
    type Reader = Reader<Region<HEAD>>;
    type Group<E: Copy> = [E; 1];

    #[inline]
    fn group_of<E: Copy>(filler: E) -> Self::Group<E> {
        [filler; 1]
    }

    fn footprint(shape: Shape) -> Option<usize> {
        Some(body_size(shape)).filter(|&size| size <= 1 << 30).map(|size| HEAD + size)
    }

    fn format(place: &Place) {
        // For good: the ring's signal decides whether anyone is woken.
        Writer::new(region(place)).set_wants_bell(true);
    }

    fn reclaim(_: &Place, _: u32) {}

    fn writer(place: &Place, _: u32) -> Self::Writer {
        Writer::new(region(place))
    }

    fn reader(place: &Place, _: u32) -> Self::Reader {
        Reader::new(region(place))
    }

    #[inline]
    fn claim(writer: &mut Self::Writer, len: usize) -> Option<Grant> {
        let offset = writer.reserve(len, 0)?;
        Some(Grant { start: writer.memory().bytes(offset), len, slot: 0 })
    }

    #[inline]
    fn publish(writer: &mut Self::Writer, grant: Grant) {
        writer.commit(grant.len);
    }

    #[inline]
    fn discard(_: &mut Self::Writer, _: Grant) {}

    #[inline]
    fn take(reader: &mut Self::Reader) -> Result<Option<Grant>, RecvError> {
        let found = reader.peek().map_err(|_| RecvError::Corrupt)?;
        let memory = reader.memory();
        Ok(found.map(|Extent { offset, len }| Grant { start: memory.bytes(offset), len, slot: 0 }))
    }

    #[inline]
    fn release(reader: &mut Self::Reader, grant: Grant) -> bool {
        reader.release(grant.len)
    }
}
