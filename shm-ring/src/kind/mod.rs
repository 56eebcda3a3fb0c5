//! The kinds of ring behind one interface, which grants runs of slots to the ends. What the slots
//! hold, seats, waiting and types are built on it once, in `ring`.

mod broadcast;
mod mpmc;
mod spsc;

use std::fmt::{self, Debug};

pub use broadcast::Broadcast;
pub use mpmc::Mpmc;
pub use spsc::Spsc;

use crate::Mapping;
use crate::protocol::Run;
use crate::protocol::broadcast::Start;
use crate::protocol::roster::{self, Side};
use crate::raw::region::Region;

/// [`Spsc`], [`Mpmc`] or [`Broadcast`].
pub trait Kind: Storage {}

pub type Roster = roster::Roster<Region<{ roster::HEAD }>>;

/// What a ring's maker chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub capacity: usize,
    pub max_bytes: usize,
    pub align: usize,
    /// The most consumers at a time.
    pub consumers: usize,
    pub lossy: bool,
    /// Whether a message whose consumer did not finish with it comes again.
    pub redeliver: bool,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { capacity, max_bytes, align, consumers, lossy, redeliver } = self;
        write!(f, "({capacity} messages of {max_bytes} bytes, align {align}, ")?;
        write!(f, "consumers {consumers}, lossy {lossy}, redeliver {redeliver})")
    }
}

/// The part of a mapping that holds the words of a ring's protocol.
#[derive(Clone, Debug)]
pub struct Place {
    pub mapping: Mapping,
    pub offset: usize,
    pub shape: Shape,
}

/// What a kind of ring provides. Not exported, so no other crate can implement or name it.
///
/// A run that is claimed is that end's alone, and nobody writes to one that is taken, until the end
/// hands it back or asks for another.
pub trait Storage: Debug + 'static {
    /// Four letters, recorded in the segment.
    const NAME: [u8; 4];
    /// The most producers at a time.
    const PRODUCERS: usize;
    /// The most consumers at a time, unless the maker chooses.
    const CONSUMERS: usize;
    /// The last two, for an error message.
    const SEAT_RULE: &str;
    /// Whether each consumer gets every message.
    const BROADCASTS: bool = false;
    /// If ends own the slots that they hold, this gives back those of a seat's last member. The
    /// caller holds the seat. Otherwise a consumer owns only a position, and may release part of a run.
    const RECLAIM: Option<fn(&Place, u32)> = None;
    /// If ends seldom need to look: how many slots ahead they keep an eye on. While fewer than this
    /// are waiting, none is known.
    const HORIZON: Option<usize> = None;

    type Writer: Debug + Send;
    type Reader: Debug + Send;

    fn slots(shape: Shape) -> usize;
    /// The bytes that the protocol needs.
    fn footprint(shape: Shape) -> usize;
    /// Makes an empty ring in zeroed memory.
    fn format(_place: &Place) {}
    fn writer(place: &Place, seat: u32, roster: Roster) -> Self::Writer;
    fn reader(place: &Place, seat: u32, start: Start) -> Self::Reader;

    /// From one to `most` free slots. After `None`, there may be more to find by looking.
    fn claim(writer: &mut Self::Writer, most: usize) -> Option<Run>;
    /// How many slots, from the run just claimed, are known to be free.
    fn known_room(writer: &Self::Writer) -> usize;
    fn look_for_room(writer: &mut Self::Writer) -> bool;
    /// Sends the start of a claimed run. If that is one message, `lone` may give its bytes.
    fn publish(writer: &mut Self::Writer, run: Run, lone: Option<&[u8]>);
    fn discard(_writer: &mut Self::Writer, _run: Run) {}
    /// A count that rises by one with each message.
    fn written(writer: &Self::Writer) -> u64;

    /// From one to `most` messages. After `None`, there may be more to find by looking. If taking
    /// is slow, `expect` is first called with the slot.
    fn take(reader: &mut Self::Reader, most: usize, expect: impl Fn(usize)) -> Option<Run>;
    /// How many slots, from the run just taken, are known to hold messages.
    fn known_messages(reader: &Self::Reader) -> usize;
    /// How many messages are waiting, or `usize::MAX` if there may be some.
    fn look_for_messages(reader: &mut Self::Reader) -> usize;
    /// The address and length of a copy of the first message taken. If there is one, a run of one
    /// message must be read there.
    #[inline]
    fn copy(_reader: &Self::Reader) -> Option<(*mut u8, usize)> {
        None
    }
    /// True if this gave writers more room.
    fn release(reader: &mut Self::Reader, run: Run) -> bool;
    /// A count that rises by one with each message.
    fn read(reader: &Self::Reader) -> u64;
    /// How many messages at the start of the run just taken had been taken before, or more.
    fn redelivered(reader: &Self::Reader) -> usize;
    /// How many messages were skipped before the run just taken.
    fn missed(_reader: &Self::Reader) -> u64 {
        0
    }
}

/// The most members that a side has at a time.
pub fn seats<K: Kind>(shape: Shape, side: Side) -> usize {
    if side == Side::Producer { K::PRODUCERS } else { shape.consumers }
}
