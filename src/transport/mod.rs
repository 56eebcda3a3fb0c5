//! Transports move frames between ranks, in order and without loss. They know nothing of tags.

mod connections;
pub(crate) mod fabric;
mod frame;
pub(crate) mod shm;
mod sleep;

use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::buffer::Region;
use crate::{Rank, Result};
pub(crate) use connections::Connections;
pub(crate) use frame::{Frame, MAX_FRAME_HEADER};
pub(crate) use shm::loans::{self, Block, Pools};
pub(crate) use shm::{Exposure, RemoteBuffer};
pub(crate) use sleep::{include_in, sleep};

/// The version of everything that two ranks exchange: cards, handshakes, segments and frames.
pub(crate) const WIRE_VERSION: u32 = 7;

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
    /// Payloads of at least this length are worth [placing](Transport::place). `usize::MAX` if
    /// the transport cannot.
    pub place_from: usize,
}

/// Which room a frame may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Carries a message or part of one.
    Data,
    /// A short answer that the peer may be waiting for. It may use room that data leaves free.
    Control,
}

/// One side of a payload that a transport moves straight between two users' buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub peer: Rank,
    /// Names the transfer on both sides. Unique among those from one sender.
    pub key: u64,
    /// Names this side's operation to [`Events::placed`] and [`Transport::recall`].
    pub token: u64,
    /// Not empty, and of the same length on both sides.
    pub buffer: NonNull<[u8]>,
    pub incoming: bool,
}

impl Placement {
    /// Lends the first `len` bytes of a contiguous region to `wire`. The operation that holds the
    /// region must not finish until `wire` has reported or recalled them.
    pub fn start(
        wire: &mut impl Transport,
        (peer, key, token): (Rank, u64, u64),
        (region, len): (&Region, usize),
        incoming: bool,
    ) {
        let buffer = region.contiguous(len).expect("only contiguous bytes are placed");
        // SAFETY: the memory stays borrowed until its operation finishes, and a placed operation
        // finishes only on `placed`, on `departed` or after `recall`.
        unsafe { wire.place(Self { peer, key, token, buffer, incoming }) }
    }

    /// Lends all of a send's payload to `wire` before its match, if `wire` takes it. The send must
    /// then not finish until `wire` has reported or recalled it.
    pub fn send_ahead(wire: &mut impl Transport, peer: Rank, key: u64, region: &Region) -> bool {
        region.contiguous(region.len()).is_some_and(|buffer| {
            // SAFETY: the memory stays borrowed until its send finishes, and one that is ahead
            // finishes only after `placed`, on `departed` or after `recall`.
            unsafe { wire.send_ahead(Self { peer, key, token: key, buffer, incoming: false }) }
        })
    }
}

/// Why a peer will never be heard from again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    Closed,
    /// With how the loss showed.
    Failed(Arc<str>),
}

/// What a transport reports while it is polled.
pub(crate) trait Events {
    /// The next frame from `peer`.
    fn frame(&mut self, peer: Rank, frame: &[u8]);

    /// The next frame from `peer`'s ring, which may hand over a block of one of `pools`. Returns
    /// whether this poll should go on to the frames behind it, or leave them in the ring.
    fn ring_frame(&mut self, peer: Rank, frame: &[u8], _pools: &mut Pools) -> bool {
        self.frame(peer, frame);
        true
    }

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

    /// This side's buffer is free. Without an error, the whole payload has reached the receiver's.
    fn placed(&mut self, token: u64, outcome: Result<()>);

    /// Comes once, after the last frame from `peer` that can still be delivered, and after every
    /// buffer placed for it has been recalled.
    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure);
}

/// How a rank with nothing to do may sleep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nap {
    /// Becomes readable when there is work. It stays open as long as the transport does.
    pub descriptor: Option<RawFd>,
    /// The longest sleep that misses nothing which the descriptor does not show.
    pub limit: Duration,
}

/// An ordered, reliable stream of frames to each peer. No call waits for a peer.
pub(crate) trait Transport {
    /// Prepares to send to `peer`. Called before the first [`send`](Self::send) to it.
    fn connect(&mut self, peer: Rank) -> Result<Link>;

    /// The name of `peer`'s host, for error messages.
    fn host(&mut self, peer: Rank) -> Arc<str>;

    /// Takes a frame, or returns false if there is no room for it.
    fn send(&mut self, peer: Rank, class: Class, frame: Frame<'_>) -> bool;

    /// How much of a payload of `len` bytes is best put in one frame, so that both sides copy at
    /// once. [`Link::max_payload`] applies as well.
    fn fragment(&self, _peer: Rank, len: usize) -> usize {
        len
    }

    /// How many of `len` bytes may go with their RTS, and hold up no message even if `peer` does
    /// not poll. `None` if that is never worth the risk of sending it twice.
    fn room_to_carry(&mut self, _peer: Rank, _len: usize) -> Option<usize> {
        None
    }

    /// How many of the latest frames to `peer` still need this rank to poll before they can
    /// arrive. Always zero on an [instant](Link::instant) link.
    fn in_flight(&self, peer: Rank) -> u64;

    /// Starts one side of a transfer. The receiver calls it first, then sends the frame that
    /// makes the sender call it.
    ///
    /// # Safety
    /// The buffer must stay valid, and otherwise unused if incoming, until the transfer is
    /// reported or recalled, its peer has departed, or the transport is dropped.
    unsafe fn place(&mut self, placement: Placement);

    /// Starts the sender's side of a transfer before the frame that announces it, if the transport
    /// can. It is [reported](Events::placed) after the receiver has placed or declined it. An error
    /// then means only that the payload has yet to be sent in the way that the receiver asks.
    ///
    /// # Safety
    /// As for [`place`](Self::place), if it returns true.
    unsafe fn send_ahead(&mut self, _placement: Placement) -> bool {
        false
    }

    /// Drops the payload `key`, if `peer` has sent it ahead.
    fn decline(&mut self, _peer: Rank, _key: u64) {}

    /// Takes a placed buffer back, within a bounded time whatever the peer does. Nothing more is
    /// reported for `token`.
    fn recall(&mut self, token: u64);

    /// Gives up a block of this rank's pool, which a frame has told `peer` of. Only for a link
    /// that [shares memory](Link::shares_memory).
    fn hand_over(&mut self, _peer: Rank, _block: Block) {}

    /// Lets `peer` [read](Self::read) the payload of the send `key` without this rank's help, if
    /// the transport can, until the exposure is dropped.
    fn expose(
        &self,
        _peer: Rank,
        _key: u64,
        _payload: &Region,
    ) -> Option<(Exposure, RemoteBuffer)> {
        None
    }

    /// Copies a range of a payload that `peer` has exposed. Returns whether that worked. If not,
    /// that range of `into` may hold anything.
    fn read(
        &self,
        _peer: Rank,
        _key: u64,
        _: RemoteBuffer,
        _: Range<usize>,
        _into: &Region,
    ) -> bool {
        false
    }

    /// Takes frames from `peer` alone, for a caller that waits for it. It does nothing unless that
    /// is cheaper than a [`poll`](Self::poll). Returns whether anything moved.
    fn poll_peer(&mut self, _peer: Rank, _events: &mut impl Events) -> bool {
        false
    }

    /// Whether a poll is known to have nothing to do. If so, this cheaper call counts as that poll.
    fn is_idle(&mut self) -> bool {
        false
    }

    /// Does a bounded amount of work for each peer. Returns whether anything moved.
    fn poll(&mut self, events: &mut impl Events) -> bool;

    /// Looks after slow things, such as peers that have gone. Called about ten times a second
    /// while the rank polls, with the peers that some operation is waiting for.
    fn tick(&mut self, now: Instant, awaited: &Awaited, events: &mut impl Events);

    /// Asks to be woken by work. `None` if there is some already.
    fn prepare_nap(&mut self) -> Option<Nap>;

    /// Follows the sleep that [`prepare_nap`](Self::prepare_nap) allowed.
    fn end_nap(&mut self) {}

    /// Has `peer` count this rank as failed, if the transport can say so without a frame.
    fn disown(&mut self, _peer: Rank) {}

    /// Whether every frame sent has reached its peer, or the peer is gone. Called repeatedly,
    /// between polls and ticks, by a rank that is closing.
    fn settled(&mut self) -> bool;

    /// Tells the peers that this rank has closed. Dropped without this, it counts as failed.
    fn close(&mut self);
}

/// The peers that unfinished operations depend on.
#[derive(Debug, Default)]
pub(crate) struct Awaited {
    /// Named by an operation, without repeats.
    pub ranks: Vec<Rank>,
    /// A wildcard receive is pending, or the program has asked who has failed.
    pub anyone: bool,
}
