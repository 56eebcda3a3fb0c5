//! Transports move frames between ranks, in order and without loss. They know nothing of tags.
//!
//! [`shm`] serves the ranks of a node. Between nodes a job has one [`Network`]: [`tcp`], or [`ofi`]
//! over libfabric. [`Connections`] gives each peer to the one that reaches it.

mod clock;
mod connections;
mod exit;
mod frame;
mod liveness;
mod network;
mod ofi;
mod pace;
pub(crate) mod shm;
mod sleep;
mod start;
mod table;
mod tcp;
#[cfg(test)]
mod tests;
mod wire;
mod zero_copy;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::buffer::Region;
use crate::{Rank, Result};
#[cfg(not(test))]
pub(crate) use clock::coarse_now;
pub(crate) use connections::Connections;
pub(crate) use frame::{Frame, MAX_FRAME_HEADER};
pub(crate) use network::Network;
pub(crate) use shm::loans::{self, Block, Pools};
pub(crate) use shm::{Exposure, RemoteBuffer};
pub(crate) use sleep::Sleep;
pub use start::{Device, ProviderInfo, providers};
#[cfg(fuzzing)]
pub use wire::parse_all;
pub(crate) use zero_copy::ZeroCopy;

/// The version of everything that two ranks exchange: cards, handshakes, segments and frames.
pub(crate) const WIRE_VERSION: u32 = 12;

/// About how far apart [ticks](Transport::tick) are.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// What every transport knows of the job.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub rank: Rank,
    pub size: u32,
    /// Random for each job, and no secret.
    pub id: u128,
    /// Traffic that does not carry this is refused.
    pub key: u128,
    pub host: Arc<str>,
    /// The credit that each peer has with this rank from the start.
    pub allowance: u64,
}

/// What a transport learns of a peer on first use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Link {
    /// The peer's [`Job::allowance`].
    pub allowance: u64,
    /// The most payload in one frame.
    pub max_payload: usize,
    /// Whether a frame needs nothing more of its sender once [`Transport::send`] has taken it.
    pub instant: bool,
    /// Whether the peer can read this rank's loans in place.
    pub shares_memory: bool,
}

/// Which room a frame may use, and whether it may wait for others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Carries a message or part of one.
    Data,
    /// The same, from a send that its caller does not wait for yet. If the link is backed up, it may
    /// be joined to those that follow, but it must leave with no further call.
    Started,
    /// A short answer that the peer may be waiting for. It may use room that data leaves free.
    Control,
}

/// Why a peer will never be heard from again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    Closed,
    /// With how the loss showed.
    Failed(Arc<str>),
    /// The link has failed, and the peer's process is known to be there still.
    Unreachable(Arc<str>),
    /// This rank has lost its network, or the peer has expelled it.
    Isolated(Arc<str>),
}

/// What a transport reports while it is polled.
pub(crate) trait Events {
    /// The next frame from `peer`. One from a ring may hand over a block of one of `pools`. Returns
    /// whether this poll should go on to the frames behind it. A transport may do so anyway.
    fn frame(&mut self, peer: Rank, frame: &[u8], pools: Option<&mut Pools>) -> bool;

    /// The `start` of the next frame from `peer`, with all of its header, but for `missing` bytes.
    /// If it is taken, those must follow as a frame with the header that this gives.
    fn begin_frame(
        &mut self,
        _peer: Rank,
        _start: &[u8],
        _missing: usize,
    ) -> Option<[u8; MAX_FRAME_HEADER]> {
        None
    }

    /// The `header` of the next frame from `peer`, which has `len` bytes of payload. If those have a
    /// place of their own, `fill` is called to store some there and say how many. Any others must
    /// follow as a frame with the same header.
    fn fill_frame(
        &mut self,
        _peer: Rank,
        _header: &[u8; MAX_FRAME_HEADER],
        _len: usize,
        _fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) {
    }

    /// The buffer of a zero-copy transfer is free again. A receiver hears whether all of the
    /// payload has arrived.
    fn zero_copy_ended(&mut self, token: u64, is_whole: bool);

    /// Comes once, after the last frame from `peer` that can still be delivered, and after every
    /// zero-copy transfer with it has been cancelled.
    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure);
}

/// An ordered, reliable stream of frames to each peer. No call waits for a peer.
pub(crate) trait Transport {
    /// Prepares to send to `peer`. Called before the first [`send`](Self::send) to it.
    fn connect(&mut self, peer: Rank) -> Result<Link>;

    /// The name of `peer`'s host, for error messages.
    fn host(&mut self, peer: Rank) -> Arc<str>;

    /// Takes a frame, or returns false if there is no room for it.
    fn send(&mut self, peer: Rank, class: Class, frame: &Frame<'_>) -> bool;

    /// How much of a payload of `len` bytes is best put in one frame, so that both sides copy at
    /// once. [`Link::max_payload`] applies as well.
    fn fragment(&mut self, _peer: Rank, len: usize) -> usize {
        len
    }

    /// How many of the first `len` bytes of a long payload are worth sending before its match, and
    /// would hold up no message even if `peer` does not poll.
    fn head_room(&mut self, _peer: Rank, _len: usize) -> usize {
        0
    }

    /// How many of the latest frames to `peer` still need this rank to poll before they can
    /// arrive. Always zero on an [instant](Link::instant) link.
    fn in_flight(&mut self, _peer: Rank) -> u64 {
        0
    }

    /// Starts one side of a transfer between two users' buffers, and returns its tag, unless the
    /// payload is to go in frames. The receiver starts first, and the sender gives that one's tag.
    /// If either side fails, the receiver hears of it.
    ///
    /// # Safety
    /// The buffer must stay valid, and a receiver's otherwise unused, until the transfer is
    /// [reported](Events::zero_copy_ended) or cancelled, its peer has departed, or the transport is
    /// dropped.
    unsafe fn post_zero_copy(
        &mut self,
        _side: ZeroCopy,
        _receivers_tag: Option<u64>,
    ) -> Option<u64> {
        None
    }

    /// Takes a posted buffer back, within a bounded time whatever the peer does. It may still be
    /// reported. Unless the transfer `is_under_way`, its sender will never start.
    fn cancel_zero_copy(&mut self, _token: u64, _is_under_way: bool) {}

    /// Does a bounded amount of work for each peer. Returns whether anything moved.
    fn poll(&mut self, events: &mut impl Events) -> bool
    where
        Self: Sized;

    /// Takes frames from `peer` alone, for a caller that waits for it, but only if that is cheaper than
    /// a [`poll`](Self::poll). Returns whether anything moved.
    fn poll_peer(&mut self, _peer: Rank, _events: &mut impl Events) -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Whether [`poll_peer`](Self::poll_peer) has a frame to take.
    fn has_input(&self, _peer: Rank) -> bool {
        false
    }

    /// Whether a poll is known to have nothing to do. If so, this cheaper call counts as that poll.
    fn is_idle(&mut self) -> bool {
        false
    }

    /// Looks after slow things, such as peers that have gone. Called every [`TICK`] while the rank
    /// polls, with the peers that some operation is waiting for.
    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events)
    where
        Self: Sized;

    /// Asks to be woken by work. `None` if there is some already.
    fn prepare_sleep(&mut self) -> Option<Sleep>;

    /// Follows every sleep.
    fn end_sleep(&mut self) {}

    /// Has `peer` count this rank as failed.
    fn disown(&mut self, peer: Rank);

    /// Whether every frame sent has reached its peer, or the peer is gone. Called repeatedly,
    /// between polls and ticks, by a rank that is closing.
    fn settled(&mut self) -> bool;

    /// Tells the peers that this rank has closed. Dropped without this, it counts as failed.
    fn close(&mut self);
}

/// What ranks that [share memory](Link::shares_memory) can do besides.
pub(crate) trait SharedMemory {
    /// As [`Transport::send`] with data, but false for any other peer. It is short enough to inline.
    fn send_local(&mut self, peer: Rank, frame: &Frame<'_>) -> bool;

    /// Gives up a block of this rank's pool, which a frame has told `peer` of.
    fn hand_over(&mut self, peer: Rank, block: Block);

    /// Lets `peer` [read](Self::read) the payload of the send `key` without this rank's help, if
    /// that is possible, until the exposure is dropped.
    fn expose(&self, peer: Rank, key: u64, payload: &Region) -> Option<(Exposure, RemoteBuffer)>;

    /// Copies a range of a payload that `peer` has exposed. Returns whether that worked. If not,
    /// that range of `into` may hold anything.
    fn read(
        &self,
        peer: Rank,
        key: u64,
        from: RemoteBuffer,
        range: Range<usize>,
        into: &Region,
    ) -> bool;
}

/// All that the protocol needs of the transports together.
pub(crate) trait Wire: Transport + SharedMemory {}

impl<T: Transport + SharedMemory> Wire for T {}

/// The peers that unfinished operations depend on.
#[derive(Debug, Default)]
pub(crate) struct Awaited {
    /// Named by an operation, without repeats.
    pub ranks: Vec<Rank>,
    /// A wildcard receive is pending, or the program has asked who has failed.
    pub anyone: bool,
}
