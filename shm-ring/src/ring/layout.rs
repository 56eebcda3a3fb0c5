//! The layout of a ring's segment: a description, two signals, the roster, the protocol's words, the
//! lengths of slices, and the slots.
//!
//! The description is read once, and the segment's length must be exactly what it implies.
#![forbid(unsafe_code)]

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use super::slots::Slots;
use super::{Payload, options};
use crate::kind::{Place, Roster, Shape};
use crate::protocol::roster::{self, Side};
use crate::protocol::signal::{self, Signal};
use crate::protocol::{LINE, Memory};
use crate::raw::region::Region;
use crate::{Error, Kind, Mapping, Result, Segment};

const MAGIC: u64 = u64::from_le_bytes(*b"shm-ring");
/// Changes with any layout or protocol of the segment.
const VERSION: u64 = 2;

/// The first words of the segment. They are written before it is shared, and never again.
type Description = [u64; 11];

/// A mapped ring, and the offset of each of its parts.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) place: Place,
    /// The bytes of an array that has a word for each seat.
    seat_words: usize,
    signals: [usize; 2],
    roster: usize,
    lengths: usize,
    slots: usize,
}

impl Layout {
    /// Makes a segment that holds an empty ring, with all its pages backed.
    pub(super) fn create<T: Payload + ?Sized, K: Kind>(shape: Shape) -> Result<(Segment, Self)> {
        let (segment, layout) = Self::map::<T, K>(shape, |len| Segment::create("shm-ring", len))?;
        let description: Description = [
            MAGIC,
            VERSION,
            u32::from_le_bytes(K::NAME).into(),
            T::IS_SLICE.into(),
            T::ITEM_SIZE as u64,
            shape.capacity as u64,
            shape.max_bytes as u64,
            shape.align as u64,
            shape.consumers as u64,
            shape.lossy.into(),
            shape.redeliver.into(),
        ];
        let words = description_in(&layout.place.mapping);
        (0..).zip(description).for_each(|(i, word)| words.body(i * 8).store(word, Relaxed));
        K::format(&layout.place);
        Ok((segment, layout))
    }

    /// Maps a segment, if it holds a ring of this kind and payload.
    pub(super) fn open<T: Payload + ?Sized, K: Kind>(segment: &Segment) -> Result<Self> {
        let shape = read_shape::<T, K>(segment)?;
        let check_length = |len| expect("length", segment.len(), len).map(|()| segment.clone());
        Ok(Self::map::<T, K>(shape, check_length)?.1)
    }

    /// Lays a ring out in the segment that `segment_of` gives for its length.
    fn map<T: Payload + ?Sized, K: Kind>(
        shape: Shape,
        segment_of: impl FnOnce(u64) -> Result<Segment>,
    ) -> Result<(Segment, Self)> {
        let mut len = LINE;
        let mut add = |bytes: usize, align: usize| {
            let offset = len.next_multiple_of(align.max(LINE));
            len = offset + bytes;
            offset
        };
        let seat_words = (2 * K::PRODUCERS.max(shape.consumers)).next_power_of_two() * 8;
        let signals = [(); 2].map(|()| add(signal::HEAD + seat_words, LINE));
        let roster = add(roster::HEAD + seat_words, LINE);
        let offset = add(K::footprint(shape), LINE);
        let [lengths_size, slots_size] = Slots::<T>::sizes(shape, K::slots(shape));
        let (lengths, slots) = (add(lengths_size, LINE), add(slots_size, shape.align));

        let segment = segment_of(len as u64)?;
        let mapping = segment.map(0, len)?;
        mapping.commit(0..len)?;
        let place = Place { mapping, offset, shape };
        Ok((segment, Self { place, seat_words, signals, roster, lengths, slots }))
    }

    /// The signal on which the members of a side sleep.
    pub(super) fn signal(&self, side: Side) -> Signal<Region<{ signal::HEAD }>> {
        Signal(Region::new(&self.place.mapping, self.signals[side as usize], self.seat_words))
    }

    pub(super) fn roster(&self) -> Roster {
        roster::Roster(Region::new(&self.place.mapping, self.roster, self.seat_words))
    }

    pub(super) fn slots<T: Payload + ?Sized, K: Kind>(&self) -> Slots<T> {
        let Place { mapping, shape, .. } = &self.place;
        Slots::new(mapping, [self.lengths, self.slots], *shape, K::slots(*shape))
    }
}

fn description_in(mapping: &Mapping) -> Region<0> {
    Region::new(mapping, 0, LINE)
}

fn read_shape<T: Payload + ?Sized, K: Kind>(segment: &Segment) -> Result<Shape> {
    if segment.len() < LINE as u64 {
        return Err(mismatch("length", segment.len(), format_args!("at least {LINE}")));
    }
    let words = description_in(&segment.map(0, LINE)?);
    let [magic, version, kind, is_slice, item_size, shape @ ..]: Description =
        std::array::from_fn(|i| words.body(i as u64 * 8).load(Relaxed));
    let [capacity, max_bytes, align, consumers, lossy, redeliver] = shape.map(|word| word as usize);
    let payload = |is_slice| if is_slice { "slices" } else { "single items" };
    let letters = |name: [u8; 4]| name.escape_ascii().to_string();

    expect("magic number", format!("{magic:#x}"), format!("{MAGIC:#x}"))?;
    expect("version", version, VERSION)?;
    expect("kind", letters((kind as u32).to_le_bytes()), letters(K::NAME))?;
    expect("payload", payload(is_slice != 0), payload(T::IS_SLICE))?;
    expect("item size", item_size, T::ITEM_SIZE as u64)?;
    if !T::IS_SLICE {
        expect("item size", max_bytes, T::ITEM_SIZE)?;
    }
    let (lossy, redeliver) = (lossy != 0, redeliver != 0);
    let shape = Shape { capacity, max_bytes, align, consumers, lossy, redeliver };
    options::check::<K>(shape)?;
    // The maker's type may have had this size and a lesser alignment.
    let aligned_to = if T::IS_SLICE { align } else { align.max(LINE) };
    if aligned_to < T::ITEM_ALIGN {
        return Err(mismatch("alignment", aligned_to, T::ITEM_ALIGN));
    }
    Ok(shape)
}

fn expect<V: PartialEq + Display>(what: &'static str, found: V, expected: V) -> Result<()> {
    if found == expected { Ok(()) } else { Err(mismatch(what, found, expected)) }
}

pub(super) fn mismatch(what: &'static str, found: impl Display, expected: impl Display) -> Error {
    Error::Mismatch { what, found: found.to_string(), expected: expected.to_string() }
}
