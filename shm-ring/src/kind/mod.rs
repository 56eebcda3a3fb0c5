//! The two kinds of ring behind one interface, which grants spans of the mapping to one end at a
//! time. Seats, waiting and types are built on it once, in `ring`.

mod mpmc;
mod spsc;

use std::fmt::Debug;

pub use mpmc::Mpmc;
pub use spsc::Spsc;

use crate::{Mapping, RecvError};

/// [`Spsc`] or [`Mpmc`].
pub trait Kind: Storage {}

/// The size of a ring.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub capacity: usize,
    pub max_bytes: usize,
}

/// The part of a mapping that holds a ring's messages.
#[derive(Clone, Debug)]
pub struct Place {
    pub mapping: Mapping,
    pub offset: usize,
    pub shape: Shape,
}

/// Bytes of the mapping, aligned to 8, that are one end's alone until it hands them back.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub start: *mut u8,
    pub len: usize,
    slot: usize,
}

impl Grant {
    /// No bytes: a filler for arrays.
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, slot: 0 };
}

/// What a kind of ring provides. Not exported, so no other crate can implement or name it.
pub trait Storage: Debug + 'static {
    /// Four letters, recorded in the segment.
    const NAME: [u8; 4];
    /// The seats of both sides together.
    const SEATS: u32;
    /// Whether a seat can have another member after its first.
    const REUSES_SEATS: bool;
    /// The last two, for an error message.
    const SEAT_RULE: &str;

    type Writer: Debug + Send;
    type Reader: Debug + Send;
    /// An array as long as the number of grants that one end can hold. A batch is granted a group
    /// at a time, and only then copied, so that its cache misses overlap.
    type Group<E: Copy>: AsRef<[E]> + AsMut<[E]>;

    fn group_of<E: Copy>(filler: E) -> Self::Group<E>;

    /// The bytes needed for a shape within the general limits, unless this kind cannot have it.
    fn footprint(shape: Shape) -> Option<usize>;
    /// Makes an empty ring in zeroed memory.
    fn format(place: &Place);
    /// Frees what the last member in a seat still held. The caller holds the seat.
    fn reclaim(place: &Place, seat: u32);
    fn writer(place: &Place, seat: u32) -> Self::Writer;
    fn reader(place: &Place, seat: u32) -> Self::Reader;

    /// Room for `len` bytes, which is at most the shape's maximum.
    fn claim(writer: &mut Self::Writer, len: usize) -> Option<Grant>;
    fn publish(writer: &mut Self::Writer, grant: Grant);
    fn discard(writer: &mut Self::Writer, grant: Grant);
    /// The oldest message. The only error is `Corrupt`.
    fn take(reader: &mut Self::Reader) -> Result<Option<Grant>, RecvError>;
    /// True if this gave writers more room.
    fn release(reader: &mut Self::Reader, grant: Grant) -> bool;
}
