//! The MPMC protocol as the storage of a [`Ring`](crate::Ring). The payloads follow its words.
#![forbid(unsafe_code)]

use super::{Grant, Kind, Place, Shape, Storage};
use crate::RecvError;
use crate::protocol::LINE;
use crate::protocol::mpmc::{HEAD, Pool, Reader, SEATS, Writer, body_size};
use crate::raw::region::Region;

/// Up to 2,048 producers and 2,048 consumers at a time, which may join, leave, stop and die.
///
/// A process that is stopped pins only the slots that it holds, and those of a dead one come back.
/// Each producer's messages are taken in order, once and whole. The only ones lost are those that
/// a consumer had taken when it died.
#[derive(Debug)]
pub enum Mpmc {}

impl Kind for Mpmc {}

/// A protocol's end, and where its slots' payloads lie.
#[derive(Debug)]
pub struct End<P> {
    protocol: P,
    payloads: Region<0>,
    stride: usize,
}

impl<P> End<P> {
    fn new(place: &Place, protocol: P) -> Self {
        let payloads = Region::new(&place.mapping, place.offset + words_size(place.shape), 8);
        Self { protocol, payloads, stride: stride(place.shape) }
    }

    #[inline]
    fn grant(&self, slot: usize, len: usize) -> Grant {
        Grant { start: self.payloads.bytes(slot * self.stride), len, slot }
    }
}

fn slots(shape: Shape) -> usize {
    shape.capacity.next_power_of_two()
}

fn stride(shape: Shape) -> usize {
    shape.max_bytes.max(1).next_multiple_of(8)
}

fn words_size(shape: Shape) -> usize {
    (HEAD + body_size(slots(shape))).next_multiple_of(LINE)
}

fn pool(place: &Place) -> Pool<Region<HEAD>> {
    Pool::new(Region::new(&place.mapping, place.offset, body_size(slots(place.shape))))
}

impl Storage for Mpmc {
    const NAME: [u8; 4] = *b"MPMC";
    const SEATS: u32 = SEATS;
    const REUSES_SEATS: bool = true;
    const SEAT_RULE: &str = "an MPMC ring has at most 2048 at a time";

    type Writer = End<Writer<Region<HEAD>>>;
    type Reader = End<Reader<Region<HEAD>>>;
    type Group<E: Copy> = [E; 16];

    #[inline]
    fn group_of<E: Copy>(filler: E) -> Self::Group<E> {
        [filler; 16]
    }

    fn footprint(shape: Shape) -> Option<usize> {
        Some(words_size(shape) + slots(shape) * stride(shape))
    }

    fn format(place: &Place) {
        pool(place).format(0);
    }

    fn reclaim(place: &Place, seat: u32) {
        pool(place).reclaim(seat);
    }

    fn writer(place: &Place, seat: u32) -> Self::Writer {
        End::new(place, Writer::new(pool(place), seat))
    }

    fn reader(place: &Place, seat: u32) -> Self::Reader {
        End::new(place, Reader::new(pool(place), seat))
    }

    #[inline]
    fn claim(writer: &mut Self::Writer, len: usize) -> Option<Grant> {
        let slot = writer.protocol.claim()?;
        Some(writer.grant(slot, len))
    }

    #[inline]
    fn publish(writer: &mut Self::Writer, grant: Grant) {
        writer.protocol.publish(grant.slot, grant.len);
    }

    #[inline]
    fn discard(writer: &mut Self::Writer, grant: Grant) {
        writer.protocol.pool().free(grant.slot);
    }

    #[inline(always)]
    fn take(reader: &mut Self::Reader) -> Result<Option<Grant>, RecvError> {
        let Some((slot, len)) = reader.protocol.take() else { return Ok(None) };
        if len > reader.stride {
            reader.protocol.pool().free(slot);
            return Err(RecvError::Corrupt);
        }
        Ok(Some(reader.grant(slot, len)))
    }

    #[inline]
    fn release(reader: &mut Self::Reader, grant: Grant) -> bool {
        reader.protocol.pool().free(grant.slot);
        true
    }
}
