//! The frames that two ranks exchange, the same on every transport.
//!
//! A header is little-endian 64-bit words. The first holds the kind in its low byte and, where the
//! frame begins a message, the context above it. The payload is the rest of the frame.

use serde::{Deserialize, Serialize};

use super::deadlock::Lap;
use super::operation::OpId;
use crate::buffer::Part;
use crate::envelope::{Context, Label, Tag};
use crate::transport::{Frame, MAX_FRAME_HEADER, RemoteBuffer};

/// The header of an [`Header::Eager`] frame whose payload has up to [`PACKED`] bytes.
const SHORT: usize = 16;
/// The same for a [`Header::Sync`] frame, and that of its [`Header::Ack`].
const SHORT_SYNC: usize = 24;
/// Every other header. With a ring's own word, the payload then starts on a cache line.
const LONG: usize = MAX_FRAME_HEADER;
/// Up to this length, saving a cache line matters more than a payload's alignment.
const PACKED: usize = 1000;
/// No buffer is longer than this.
const MAX_LEN: u64 = isize::MAX as u64;

/// How a receiver wants an announced payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// In [`Header::Data`] frames.
    Stream,
    /// By a zero-copy transfer, to the receive that it has posted under this tag.
    ZeroCopy(u64),
    /// A copy in [`Header::Data`] frames, after which the message is still on offer.
    Peek,
}

/// Why one side of a transfer has ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Withdrawal {
    /// It ended before any of the payload was asked for.
    Early,
    /// Some of the payload may be on its way.
    Midway,
    /// The same, because its rank is closing.
    Closing,
}

/// What an RTS says about the payload that its sender keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub contiguous: bool,
    /// The send need not wait for its receive, so the receiver should fetch the payload as soon as
    /// its budget has room.
    pub starved: bool,
    /// Where the receiver may read the payload if the sender is away.
    pub buffer: Option<RemoteBuffer>,
}

/// Word from one engine to another about the group of `context`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub context: Context,
    /// The number of a collective, or else an epoch.
    pub call: u64,
    pub word: u32,
    pub subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    /// The sender has waited long in a collective, whose word this is.
    Question,
    /// The sender will take no more steps in it, for the fault that this word names.
    Answer,
    /// The sender has waited long in the `shrink` that ends an epoch, or asks `in_return` for a question.
    /// Then the receiver does not ask back.
    ShrinkQuestion { in_return: bool },
    /// The sender has left that, with the decision of this digest or with this fault.
    ShrinkAnswer,
    /// The sender has yet to come to that.
    NotYet,
    /// The sender is stalled in that collective or `shrink`. The word names a search for a circle of waits.
    /// With `has_way_out`, one of the waits so far may end by other means.
    Probe { has_way_out: bool },
    /// The group is revoked in an epoch, for this fault.
    Revocation(Reach),
    /// The sender does not have the group, and so cannot pass its revocation on.
    Bypass,
    /// The `shrink` that ended an epoch has left the receiver out of the group, or of its whole family.
    LeftOut { of_family: bool },
}

/// What a revocation ends. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Reach {
    /// The collectives of the group alone.
    Group,
    /// Those of its descendants.
    Family,
    /// The family's plain sends and receives.
    Messages,
}

impl Subject {
    const ALL: [Self; 14] = [
        Self::Question,
        Self::Answer,
        Self::ShrinkQuestion { in_return: false },
        Self::ShrinkQuestion { in_return: true },
        Self::ShrinkAnswer,
        Self::NotYet,
        Self::Probe { has_way_out: false },
        Self::Probe { has_way_out: true },
        Self::Revocation(Reach::Group),
        Self::Revocation(Reach::Family),
        Self::Revocation(Reach::Messages),
        Self::Bypass,
        Self::LeftOut { of_family: false },
        Self::LeftOut { of_family: true },
    ];

    pub fn is_about_revocation(self) -> bool {
        matches!(self, Self::Revocation(_) | Self::Bypass | Self::LeftOut { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// A message with all of its payload.
    Eager(Label),
    /// The same, from a synchronous send, which wants an `Ack` once a receive has matched it.
    Sync { label: Label, send: OpId },
    /// A message with the start of its payload. No other message begins until it ends.
    First(Label),
    /// More of the message that `First` began.
    More,
    /// The message that `First` began is withdrawn.
    Abort,
    /// A message whose payload stays with the sender, but for the *head* that this frame carries.
    /// `OpId::NONE` marks one already withdrawn.
    Rts { label: Label, send: OpId, offer: Offer },
    /// A message whose payload is in the sender's loan pool.
    Loan { label: Label, offset: u64 },
    /// Asks for bytes `start..end` of an announced message. They are none if its head has them all.
    Cts { send: OpId, transfer: OpId, start: usize, end: usize, delivery: Delivery },
    /// The next bytes that a CTS has asked for.
    Data { transfer: OpId },
    /// The receiver needs nothing more of `send`, which is complete.
    Ack { send: OpId },
    /// The sender has withdrawn a message that `Sync` carried, or one that has a head.
    Retract { label: Label, send: OpId },
    /// The other side has withdrawn from the transfer with `id`.
    Abandon { id: OpId, why: Withdrawal },
    /// More credit for the rank that gets this.
    Credit(u64),
    /// Asks a sender to give back the credit that it has beyond its first allowance.
    Reclaim,
    /// The answer to `Reclaim`.
    Return(u64),
    /// The sender is closing, so all of its announced messages count as starved.
    Closing,
    /// Looks for a deadlock. The payload is the ranks to visit.
    Token(Lap),
    /// The sender is deadlocked for want of room in its loan pool, and needs its queued loans back.
    PoolFull,
    /// A question, an answer or news about a group, which the engine acts on.
    Notice(Notice),
}

mod kind {
    pub const EAGER: u64 = 1;
    pub const SYNC: u64 = 2;
    pub const FIRST: u64 = 3;
    pub const MORE: u64 = 4;
    pub const ABORT: u64 = 5;
    pub const RTS: u64 = 6;
    pub const LOAN: u64 = 7;
    pub const CTS: u64 = 8;
    pub const DATA: u64 = 9;
    pub const ACK: u64 = 10;
    pub const RETRACT: u64 = 11;
    pub const ABANDON: u64 = 12;
    pub const CREDIT: u64 = 13;
    pub const RECLAIM: u64 = 14;
    pub const RETURN: u64 = 15;
    pub const CLOSING: u64 = 16;
    pub const TOKEN: u64 = 17;
    pub const POOL_FULL: u64 = 18;
    pub const NOTICE: u64 = 19;
}

impl Header {
    /// The frame that has this header and `payload`.
    #[inline(always)]
    pub fn with(self, payload: Part<'_>) -> Frame<'_> {
        let begin = |kind: u64, label: Label, third: u64| {
            [kind | label.context.0 << 8, label.tag.0, third, label.len as u64, 0, 0, 0]
        };
        let plain = |kind: u64, second: u64, third: u64| [kind, second, third, 0, 0, 0, 0];
        let header = match self {
            Self::Eager(label) => begin(kind::EAGER, label, 0),
            Self::Sync { label, send } => begin(kind::SYNC, label, send.0),
            Self::First(label) => begin(kind::FIRST, label, 0),
            Self::More => plain(kind::MORE, 0, 0),
            Self::Abort => plain(kind::ABORT, 0, 0),
            Self::Rts { label, send, offer: Offer { contiguous, starved, buffer } } => {
                let [kind, tag, send, len, ..] = begin(kind::RTS, label, send.0);
                let (payload, guard) = buffer.map_or((0, 0), |it| (it.payload, it.guard));
                let flags = u64::from(contiguous) | u64::from(starved) << 1;
                [kind, tag, send, len, flags, payload, guard]
            }
            Self::Loan { label, offset } => begin(kind::LOAN, label, offset),
            Self::Cts { send, transfer, start, end, delivery } => {
                let (way, tag) = match delivery {
                    Delivery::Stream => (0, 0),
                    Delivery::ZeroCopy(tag) => (1, tag),
                    Delivery::Peek => (2, 0),
                };
                [kind::CTS, transfer.0, send.0, end as u64, way, start as u64, tag]
            }
            Self::Data { transfer } => plain(kind::DATA, transfer.0, 0),
            Self::Ack { send } => plain(kind::ACK, send.0, 0),
            Self::Retract { label, send } => begin(kind::RETRACT, label, send.0),
            Self::Abandon { id, why } => plain(kind::ABANDON, id.0, why as u64),
            Self::Credit(bytes) => plain(kind::CREDIT, bytes, 0),
            Self::Reclaim => plain(kind::RECLAIM, 0, 0),
            Self::Return(bytes) => plain(kind::RETURN, bytes, 0),
            Self::Closing => plain(kind::CLOSING, 0, 0),
            Self::PoolFull => plain(kind::POOL_FULL, 0, 0),
            Self::Notice(Notice { context, call, word, subject }) => {
                let subject = Subject::ALL.iter().take_while(|&&other| other != subject).count();
                [kind::NOTICE | context.0 << 8, call, word.into(), subject as u64, 0, 0, 0]
            }
            Self::Token(Lap { origin, serial, visited, activity, previous }) => {
                [kind::TOKEN, origin.0.into(), serial, visited as u64, activity, previous, 0]
            }
        };
        let header_len = match self {
            Self::Eager(_) if payload.len() <= PACKED => SHORT,
            Self::Sync { .. } if payload.len() <= PACKED => SHORT_SYNC,
            Self::Ack { .. } => SHORT_SYNC,
            _ => LONG,
        };
        Frame { header, header_len, payload }
    }

    /// The part of [`read`](Self::read) for an `Eager` frame, which is by far the commonest.
    #[inline(always)]
    pub fn read_eager(frame: &[u8]) -> Option<(Label, &[u8])> {
        let [first, tag] = words(frame.first_chunk::<SHORT>()?);
        let mut payload = &frame[SHORT..];
        if payload.len() > PACKED {
            seldom();
            payload = &frame[LONG..];
        }
        let label = Label { context: Context(first >> 8), tag: Tag(tag), len: payload.len() };
        (first & 0xff == kind::EAGER).then_some((label, payload))
    }

    /// As [`read`](Self::read), for the `start` of a frame that lacks `missing` bytes. `None` too
    /// if its header is not of full length.
    pub fn read_start(start: &[u8], missing: usize) -> Option<(Self, &[u8])> {
        let (header, payload) = start.split_first_chunk::<LONG>()?;
        let header = Self::read(header)?.0;
        let is_short = matches!(header, Self::Eager(_)) && start.len() + missing <= SHORT + PACKED;
        (!is_short && !matches!(header, Self::Sync { .. })).then_some((header, payload))
    }

    /// Splits a frame into header and payload, unless it is malformed.
    #[inline(always)]
    pub fn read(frame: &[u8]) -> Option<(Self, &[u8])> {
        if let Some((label, payload)) = Self::read_eager(frame) {
            return Some((Self::Eager(label), payload));
        }
        let [first, second, third] = words(frame.first_chunk::<SHORT_SYNC>()?);
        let label = |len| Label { context: Context(first >> 8), tag: Tag(second), len };
        let send = OpId(third);
        if first & 0xff == kind::SYNC {
            let payload =
                &frame[if frame.len() <= SHORT_SYNC + PACKED { SHORT_SYNC } else { LONG }..];
            return Some((Self::Sync { label: label(payload.len()), send }, payload));
        } else if first & 0xff == kind::ACK {
            return Some((Self::Ack { send: OpId(second) }, &[]));
        }
        let (header, payload) = frame.split_first_chunk::<LONG>()?;
        let [.., len, fifth, sixth, seventh] = words::<7>(header);
        let len = (len <= MAX_LEN).then_some(len as usize)?;
        let (label, id) = (label(len), OpId(second));
        let header = match first & 0xff {
            kind::FIRST if payload.len() < len => return Some((Self::First(label), payload)),
            kind::MORE => return Some((Self::More, payload)),
            kind::DATA => return Some((Self::Data { transfer: id }, payload)),
            kind::TOKEN => {
                let origin = crate::Rank(second.try_into().ok()?);
                let lap =
                    Lap { origin, serial: third, visited: len, activity: fifth, previous: sixth };
                return Some((Self::Token(lap), payload));
            }
            kind::ABORT => Self::Abort,
            kind::RTS => {
                let buffer =
                    (seventh != 0).then_some(RemoteBuffer { payload: sixth, guard: seventh });
                let [contiguous, starved] = [1, 2].map(|flag| fifth & flag != 0);
                let offer = Offer { contiguous, starved, buffer };
                return Some((Self::Rts { label, send, offer }, payload));
            }
            kind::LOAN => Self::Loan { label, offset: third },
            kind::CTS => {
                let ways = [Delivery::Stream, Delivery::ZeroCopy(seventh), Delivery::Peek];
                let start = (sixth <= len as u64).then_some(sixth as usize)?;
                Self::Cts {
                    send,
                    transfer: id,
                    start,
                    end: len,
                    delivery: *ways.get(fifth as usize)?,
                }
            }
            kind::RETRACT => Self::Retract { label, send },
            kind::ABANDON => {
                let reasons = [Withdrawal::Early, Withdrawal::Midway, Withdrawal::Closing];
                Self::Abandon { id, why: *reasons.get(third as usize)? }
            }
            kind::CREDIT => Self::Credit(second),
            kind::RECLAIM => Self::Reclaim,
            kind::RETURN => Self::Return(second),
            kind::CLOSING => Self::Closing,
            kind::POOL_FULL => Self::PoolFull,
            kind::NOTICE => {
                let (word, &subject) = (third.try_into().ok()?, Subject::ALL.get(len)?);
                Self::Notice(Notice { context: label.context, call: second, word, subject })
            }
            _ => return None,
        };
        payload.is_empty().then_some((header, payload))
    }
}

/// Has the compiler branch round its caller's path, and not work out both answers.
#[cold]
fn seldom() {}

#[inline(always)]
fn words<const N: usize>(header: &[u8]) -> [u64; N] {
    std::array::from_fn(|nth| u64::from_le_bytes(header.as_chunks().0[nth]))
}
