//! The frames that two ranks exchange, the same on every transport.
//!
//! A header is little-endian 64-bit words. The first holds the kind in its low byte and, where the
//! frame begins a message, the context above it. The payload is the rest of the frame.

use super::operation::OpId;
use crate::envelope::{Context, Tag};

/// The header of a [`Header::Whole`] frame that fits in one cache line with a ring's own word.
const SHORT: usize = 16;
/// Every other header. With a ring's own word, the payload starts on a cache line.
const LONG: usize = 56;
/// The longest payload of such a frame.
pub(crate) const ONE_LINE: usize = LONG - SHORT;
/// No buffer is longer than this.
const MAX_LEN: u64 = isize::MAX as u64;

const _: () = assert!(LONG <= crate::transport::MAX_FRAME_HEADER);

/// How every frame that begins a message describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub context: Context,
    pub tag: Tag,
    pub len: usize,
}

/// How a receiver wants an announced payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// In [`Header::Data`] frames.
    Stream,
    /// Placed by the transport.
    Place,
    /// A copy in [`Header::Data`] frames, after which the message is still on offer.
    Peek,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// A message with all of its payload.
    Whole(Label),
    /// A message with the start of its payload. No other message begins until it ends.
    First(Label),
    /// More of the message that `First` began.
    More,
    /// The message that `First` began is withdrawn.
    Abort,
    /// A message whose payload stays with the sender. `OpId::NONE` marks one already withdrawn.
    Announce { label: Label, send: OpId, contiguous: bool },
    /// A message whose payload is in the sender's loan pool.
    Loan { label: Label, offset: u64 },
    /// Asks for the first `len` bytes of an announced message.
    Pull { send: OpId, receive: OpId, len: usize, delivery: Delivery },
    /// The next bytes of a pulled payload.
    Data { receive: OpId },
    /// The sender has withdrawn from the transfer to `receive`.
    Refuse { receive: OpId },
    /// The receiver has withdrawn from the transfer from `send`.
    Abandon { send: OpId },
    /// Returns allowance that matched messages had taken.
    Credit(u64),
}

mod kind {
    pub const WHOLE: u64 = 1;
    pub const FIRST: u64 = 2;
    pub const MORE: u64 = 3;
    pub const ABORT: u64 = 4;
    pub const ANNOUNCE: u64 = 5;
    pub const LOAN: u64 = 6;
    pub const PULL: u64 = 7;
    pub const DATA: u64 = 8;
    pub const REFUSE: u64 = 9;
    pub const ABANDON: u64 = 10;
    pub const CREDIT: u64 = 11;
}

impl Header {
    #[inline(always)]
    pub fn len(&self) -> usize {
        if matches!(self, Self::Whole(label) if label.len <= ONE_LINE) { SHORT } else { LONG }
    }

    /// Fills a frame. The header goes last: the reader is polling its cache line, and would take
    /// that line away again while the payload is being written.
    #[inline(always)]
    pub fn write(&self, frame: &mut [u8], write_payload: impl FnOnce(&mut [u8])) {
        let (header, payload) = frame.split_at_mut(self.len());
        write_payload(payload);
        let begin = |kind: u64, label: Label, fourth: u64, fifth: u64| {
            [kind | label.context.0 << 8, label.tag.0, label.len as u64, fourth, fifth, 0, 0]
        };
        let plain = |kind: u64, word: u64| [kind, word, 0, 0, 0, 0, 0];
        let words = match *self {
            Self::Whole(label) => begin(kind::WHOLE, label, 0, 0),
            Self::First(label) => begin(kind::FIRST, label, 0, 0),
            Self::More => plain(kind::MORE, 0),
            Self::Abort => plain(kind::ABORT, 0),
            Self::Announce { label, send, contiguous } => {
                begin(kind::ANNOUNCE, label, send.0, contiguous.into())
            }
            Self::Loan { label, offset } => begin(kind::LOAN, label, offset, 0),
            Self::Pull { send, receive, len, delivery } => {
                [kind::PULL, receive.0, len as u64, send.0, delivery as u64, 0, 0]
            }
            Self::Data { receive } => plain(kind::DATA, receive.0),
            Self::Refuse { receive } => plain(kind::REFUSE, receive.0),
            Self::Abandon { send } => plain(kind::ABANDON, send.0),
            Self::Credit(bytes) => plain(kind::CREDIT, bytes),
        };
        let (short, rest) = header.split_at_mut(SHORT);
        let words = words.map(u64::to_le_bytes);
        short.copy_from_slice(words[..2].as_flattened());
        if !rest.is_empty() {
            rest.copy_from_slice(words[2..].as_flattened());
        }
    }

    /// Reads the commonest frame, and no other.
    #[inline(always)]
    pub fn read_whole(frame: &[u8]) -> Option<(Label, &[u8])> {
        let [first, tag] = words(frame.first_chunk::<SHORT>()?);
        let payload = if frame.len() <= LONG { &frame[SHORT..] } else { &frame[LONG..] };
        let label = Label { context: Context(first >> 8), tag: Tag(tag), len: payload.len() };
        (first & 0xff == kind::WHOLE).then_some((label, payload))
    }

    /// Splits a frame into header and payload, unless it is malformed.
    #[inline(always)]
    pub fn read(frame: &[u8]) -> Option<(Self, &[u8])> {
        if let Some((label, payload)) = Self::read_whole(frame) {
            return Some((Self::Whole(label), payload));
        }
        let (header, payload) = frame.split_first_chunk::<LONG>()?;
        let [first, second, len, fourth, fifth] = words(header);
        let len = (len <= MAX_LEN).then_some(len as usize)?;
        let label = Label { context: Context(first >> 8), tag: Tag(second), len };
        let header = match first & 0xff {
            kind::FIRST if payload.len() < len => return Some((Self::First(label), payload)),
            kind::MORE => return Some((Self::More, payload)),
            kind::DATA => return Some((Self::Data { receive: OpId(second) }, payload)),
            kind::ABORT => Self::Abort,
            kind::ANNOUNCE => Self::Announce { label, send: OpId(fourth), contiguous: fifth != 0 },
            kind::LOAN => Self::Loan { label, offset: fourth },
            kind::PULL => {
                let deliveries = [Delivery::Stream, Delivery::Place, Delivery::Peek];
                let delivery = deliveries.into_iter().find(|&known| known as u64 == fifth)?;
                Self::Pull { send: OpId(fourth), receive: OpId(second), len, delivery }
            }
            kind::REFUSE => Self::Refuse { receive: OpId(second) },
            kind::ABANDON => Self::Abandon { send: OpId(second) },
            kind::CREDIT => Self::Credit(second),
            _ => return None,
        };
        payload.is_empty().then_some((header, payload))
    }
}

#[inline(always)]
fn words<const N: usize>(header: &[u8]) -> [u64; N] {
    std::array::from_fn(|nth| u64::from_le_bytes(header.as_chunks().0[nth]))
}
