//! The MPMC protocol as the storage of a [`Ring`](crate::Ring).
#![forbid(unsafe_code)]

use super::{Kind, Place, Roster, Shape, Storage};
use crate::protocol::broadcast::Start;
use crate::protocol::mpmc::{End, HEAD, Pool, SCOUT_AHEAD, SEATS};
use crate::protocol::roster::Side;
use crate::protocol::{LINE, Run};
use crate::raw::region::Region;

/// Up to 2,048 producers and 2,048 consumers at a time, which may join, leave, stop and die.
///
/// A process that is stopped pins only the slots that it holds, and those of a dead one come back.
/// Each producer's messages are taken in order, once and whole. Those that a consumer had taken when
/// it died are lost, unless the ring [redelivers](crate::Options::redeliver) them.
#[derive(Debug)]
pub enum Mpmc {}

impl Kind for Mpmc {}

fn array_size(shape: Shape) -> usize {
    (HEAD + Mpmc::slots(shape) * 8).next_multiple_of(LINE)
}

fn pool(Place { mapping, offset, shape }: &Place) -> Pool<Region<HEAD>> {
    let array = |i| Region::new(mapping, offset + i * array_size(*shape), Mpmc::slots(*shape) * 8);
    Pool::new(std::array::from_fn(array))
}

fn reclaim(place: &Place, seat: u32) {
    let was_reading = seat % 2 == Side::Consumer as u32;
    End::reader(pool(place), seat).reclaim(was_reading && place.shape.redeliver);
}

impl Storage for Mpmc {
    const NAME: [u8; 4] = *b"MPMC";
    const PRODUCERS: usize = SEATS as usize / 2;
    const CONSUMERS: usize = SEATS as usize / 2;
    const SEAT_RULE: &str = "an MPMC ring has at most 2048 at a time";
    const RECLAIM: Option<fn(&Place, u32)> = Some(reclaim);
    const HORIZON: Option<usize> = Some(SCOUT_AHEAD as usize);

    type Writer = End<Region<HEAD>>;
    type Reader = End<Region<HEAD>>;

    fn slots(shape: Shape) -> usize {
        shape.capacity.next_power_of_two()
    }

    fn footprint(shape: Shape) -> usize {
        3 * array_size(shape)
    }

    fn format(place: &Place) {
        pool(place).format(0);
    }

    fn writer(place: &Place, seat: u32, _: Roster) -> Self::Writer {
        End::writer(pool(place), seat)
    }

    fn reader(place: &Place, seat: u32, _: Start) -> Self::Reader {
        End::reader(pool(place), seat)
    }

    #[inline(always)]
    fn claim(writer: &mut Self::Writer, most: usize) -> Option<Run> {
        writer.claim(most)
    }

    #[inline]
    fn known_room(writer: &Self::Writer) -> usize {
        if writer.is_far_behind() { usize::MAX } else { 0 }
    }

    #[inline]
    fn look_for_room(writer: &mut Self::Writer) -> bool {
        writer.may_have_room()
    }

    #[inline(always)]
    fn publish(writer: &mut Self::Writer, run: Run, _: Option<&[u8]>) {
        writer.publish(run);
    }

    fn discard(writer: &mut Self::Writer, run: Run) {
        writer.free(run);
    }

    #[inline]
    fn written(writer: &Self::Writer) -> u64 {
        writer.progress()
    }

    #[inline(always)]
    fn take(reader: &mut Self::Reader, most: usize, expect: impl Fn(usize)) -> Option<Run> {
        reader.take(most, expect)
    }

    #[inline]
    fn known_messages(reader: &Self::Reader) -> usize {
        if reader.is_far_behind() { usize::MAX } else { 0 }
    }

    #[inline]
    fn look_for_messages(reader: &mut Self::Reader) -> usize {
        if reader.may_have_message() { usize::MAX } else { 0 }
    }

    #[inline(always)]
    fn release(reader: &mut Self::Reader, run: Run) -> bool {
        reader.free(run);
        true
    }

    #[inline]
    fn read(reader: &Self::Reader) -> u64 {
        reader.progress()
    }

    fn redelivered(reader: &Self::Reader) -> usize {
        if reader.took_redelivered() { usize::MAX } else { 0 }
    }
}
