//! The layout of a ring's segment: a description, two signals, the roster, then the messages.
//!
//! The description is read once, and the segment's length must be exactly what it implies.
#![forbid(unsafe_code)]

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use super::Payload;
use crate::kind::{Place, Shape};
use crate::protocol::roster::{self, Roster, Side};
use crate::protocol::signal::{self, Signal};
use crate::protocol::{LINE, Memory};
use crate::raw::region::Region;
use crate::{Error, Kind, Mapping, Result, Segment};

const MAGIC: u64 = u64::from_le_bytes(*b"shm-ring");
/// Changes with any layout or protocol of the segment.
const VERSION: u64 = 1;

const MAX_CAPACITY: usize = 1 << 24;
const MAX_BYTES: usize = 256 << 20;

const SIGNALS: usize = LINE;
const ROSTER: usize = 3 * LINE;

/// The first words of the segment. They are written before it is shared, and never again.
type Description = [u64; 7];

fn description_in(mapping: &Mapping) -> Region<0> {
    Region::new(mapping, 0, LINE)
}

fn roster_size<K: Kind>() -> usize {
    K::SEATS as usize * 8
}

fn messages_offset<K: Kind>() -> usize {
    (ROSTER + roster::HEAD + roster_size::<K>()).next_multiple_of(LINE)
}

fn segment_len<K: Kind>(shape: Shape) -> Result<usize> {
    let Shape { capacity, max_bytes } = shape;
    let in_range = (1..=MAX_CAPACITY).contains(&capacity) && max_bytes <= MAX_BYTES;
    let footprint = if in_range { K::footprint(shape) } else { None };
    Ok(messages_offset::<K>() + footprint.ok_or(Error::Capacity { capacity, max_bytes })?)
}

/// Makes a segment that holds an empty ring, with all its pages backed.
pub(super) fn create<T: Payload + ?Sized, K: Kind>(shape: Shape) -> Result<(Segment, Place)> {
    let len = segment_len::<K>(shape)?;
    let segment = Segment::create("shm-ring", len as u64)?;
    let mapping = segment.map(0, len)?;
    mapping.commit(0..len)?;
    let description: Description = [
        MAGIC,
        VERSION,
        u32::from_le_bytes(K::NAME).into(),
        T::IS_SLICE.into(),
        T::ITEM_SIZE as u64,
        shape.capacity as u64,
        shape.max_bytes as u64,
    ];
    let words = description_in(&mapping);
    (0..).zip(description).for_each(|(i, word)| words.body(i * 8).store(word, Relaxed));
    let place = Place { mapping, offset: messages_offset::<K>(), shape };
    K::format(&place);
    Ok((segment, place))
}

/// Maps a segment, if it holds a ring of this kind and payload.
pub(super) fn open<T: Payload + ?Sized, K: Kind>(segment: &Segment) -> Result<Place> {
    if segment.len() < LINE as u64 {
        return Err(mismatch("length", segment.len(), format_args!("at least {LINE}")));
    }
    let words = description_in(&segment.map(0, LINE)?);
    let [magic, version, kind, is_slice, item_size, capacity, max_bytes]: Description =
        std::array::from_fn(|i| words.body(i as u64 * 8).load(Relaxed));
    let payload = |is_slice| if is_slice { "slices" } else { "single items" };
    let letters = |name: [u8; 4]| name.escape_ascii().to_string();

    expect("magic number", format!("{magic:#x}"), format!("{MAGIC:#x}"))?;
    expect("version", version, VERSION)?;
    expect("kind", letters((kind as u32).to_le_bytes()), letters(K::NAME))?;
    expect("payload", payload(is_slice != 0), payload(T::IS_SLICE))?;
    expect("item size", item_size, T::ITEM_SIZE as u64)?;
    if !T::IS_SLICE {
        expect("item size", max_bytes, item_size)?;
    }
    let shape = Shape { capacity: capacity as usize, max_bytes: max_bytes as usize };
    let len = segment_len::<K>(shape)?;
    expect("length", segment.len(), len as u64)?;

    let mapping = segment.map(0, len)?;
    mapping.commit(0..len)?;
    Ok(Place { mapping, offset: messages_offset::<K>(), shape })
}

/// The signal on which the members of a side sleep.
pub(super) fn signal(place: &Place, side: Side) -> Signal<Region<{ signal::HEAD }>> {
    Signal(Region::new(&place.mapping, SIGNALS + side as usize * LINE, 8))
}

pub(super) fn roster<K: Kind>(place: &Place) -> Roster<Region<{ roster::HEAD }>> {
    Roster(Region::new(&place.mapping, ROSTER, roster_size::<K>()))
}

fn expect<V: PartialEq + Display>(what: &'static str, found: V, expected: V) -> Result<()> {
    if found == expected { Ok(()) } else { Err(mismatch(what, found, expected)) }
}

fn mismatch(what: &'static str, found: impl Display, expected: impl Display) -> Error {
    Error::Mismatch { what, found: found.to_string(), expected: expected.to_string() }
}
