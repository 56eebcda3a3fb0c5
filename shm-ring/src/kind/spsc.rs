//! The packed protocol, with one cursor, as the storage of a [`Ring`](crate::Ring).
#![forbid(unsafe_code)]

use super::{Kind, Place, Roster, Shape, Storage};
use crate::protocol::broadcast::Start;
use crate::protocol::packed::{COPY_ALIGN, Geometry, HEAD, OWN_COPY, Reader, Writer};
use crate::protocol::{LINE, Run};
use crate::raw::region::Region;

/// One producer and one consumer at a time. No operation is an atomic read-modify-write.
///
/// Either end can be taken again once its holder has left or died. A new consumer begins with the
/// first message that the last one had not finished with.
#[derive(Debug)]
pub enum Spsc {}

impl Kind for Spsc {}

/// The bytes from one cursor to the next.
pub(super) const CURSOR: usize = HEAD + LINE;

/// Slots return an eighth of the capacity at a time, and small ones at least 64 at a time. There
/// are extra slots for those that have been read and not yet returned.
fn geometry(Shape { capacity, max_bytes, align, .. }: Shape) -> Geometry {
    let step = capacity.div_ceil(8).max(4096 / max_bytes.max(align).max(64));
    Geometry { slots: (capacity + step - 1) as u64, step: step as u64, copies: align <= COPY_ALIGN }
}

pub(super) fn cursor(place: &Place, index: usize) -> Region<HEAD> {
    Region::new(&place.mapping, place.offset + index * CURSOR, 8)
}

fn ring(place: &Place) -> Region<HEAD> {
    Region::new(&place.mapping, place.offset + CURSOR, 8)
}

impl Storage for Spsc {
    const NAME: [u8; 4] = *b"SPSC";
    const PRODUCERS: usize = 1;
    const CONSUMERS: usize = 1;
    const SEAT_RULE: &str = "an SPSC ring has one at a time";

    /// The writer, and the reader's cursor.
    type Writer = (Writer<Region<HEAD>>, Region<HEAD>);
    type Reader = Reader<Region<HEAD>>;

    fn slots(shape: Shape) -> usize {
        geometry(shape).slots as usize
    }

    fn footprint(_: Shape) -> usize {
        CURSOR + HEAD + 8
    }

    fn writer(place: &Place, _: u32, _: Roster) -> Self::Writer {
        let cursor = cursor(place, 0);
        (Writer::new(ring(place), &cursor, geometry(place.shape)), cursor)
    }

    fn reader(place: &Place, _: u32, _: Start) -> Self::Reader {
        Reader::new(ring(place), cursor(place, 0), geometry(place.shape), 0)
    }

    #[inline]
    fn claim((writer, _): &mut Self::Writer, most: usize) -> Option<Run> {
        writer.claim(most)
    }

    #[inline]
    fn known_room((writer, _): &Self::Writer) -> usize {
        writer.known()
    }

    #[inline]
    fn look_for_room((writer, cursor): &mut Self::Writer) -> bool {
        writer.look(cursor) > 0
    }

    #[inline(always)]
    fn publish((writer, _): &mut Self::Writer, run: Run, lone: Option<&[u8]>) {
        writer.publish(run.count, lone);
    }

    #[inline]
    fn written((writer, _): &Self::Writer) -> u64 {
        writer.position()
    }

    #[inline]
    fn take(reader: &mut Self::Reader, most: usize, _: impl Fn(usize)) -> Option<Run> {
        reader.take(most)
    }

    #[inline]
    fn known_messages(reader: &Self::Reader) -> usize {
        reader.known()
    }

    #[inline]
    fn look_for_messages(reader: &mut Self::Reader) -> usize {
        reader.look()
    }

    #[inline]
    fn copy(reader: &Self::Reader) -> Option<(*mut u8, usize)> {
        reader.copied().map(|len| (reader.cursor().bytes(0).wrapping_sub(HEAD - OWN_COPY), len))
    }

    #[inline]
    fn release(reader: &mut Self::Reader, run: Run) -> bool {
        reader.release(run.count)
    }

    #[inline]
    fn read(reader: &Self::Reader) -> u64 {
        reader.position()
    }

    fn redelivered(reader: &Self::Reader) -> usize {
        reader.redelivered()
    }
}
