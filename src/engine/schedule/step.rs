//! What a schedule is made of.
#![forbid(unsafe_code)]

use std::ops::Range;

use crate::Rank;
use crate::protocol::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// The caller's memory that may only be read.
    Input,
    Output,
    /// Memory of the schedule's own.
    Scratch,
}

/// Some bytes of a space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub space: Space,
    pub at: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { space: Space::Output, at: 0, len: 0 };

    pub fn part(self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        Self { at: self.at + range.start, len: range.len(), ..self }
    }
}

/// A receive whose message is combined with `own`, which gives `into`. Those two are the same
/// bytes, or have none in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    pub own: Span,
    pub into: Span,
    /// Whether the message is the left operand.
    pub theirs_first: bool,
}

/// The steps up to a `Wait` are a *round*, whose messages are all under way at once. So no step may
/// write what a message of its round uses, or read what one fills. Ranks are those of the job.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Step {
    Send(Rank, Span),
    Recv(Rank, Span),
    /// A round has at most one.
    Reduce(Rank, Reduction),
    Copy {
        from: Span,
        into: Span,
    },
    /// `count` copies, between which the two spans move on by their strides.
    CopyStrided {
        from: Span,
        into: Span,
        count: usize,
        strides: [isize; 2],
    },
    Combine {
        left: Span,
        right: Span,
        into: Span,
    },
    /// A `Send` of as much of the span as a message of any length has filled.
    Forward(Rank, Span),
    /// A `Copy` of as much of such a message as fits.
    Keep {
        from: Span,
        into: Span,
    },
    /// Moves bytes of buffers that need not be contiguous.
    Joined(Transfer),
    /// Turns sums of this many items each into means.
    Divide(Span, u32),
    /// Sends the messages of a sparse exchange, and from now on takes those of any other rank.
    Offer(Mode),
    /// Sends and receives the faces of a halo.
    Faces,
    /// Ends a round. So does the end of the schedule.
    Wait,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Transfer {
    Send(Rank, Span),
    Recv(Rank, Span),
    Copy { from: Span, into: Span },
}

impl Step {
    /// The same step for [joined](crate::buffer::Layout::joined) buffers.
    pub fn joined(self) -> Self {
        match self {
            Self::Send(to, span) => Self::Joined(Transfer::Send(to, span)),
            Self::Recv(from, span) => Self::Joined(Transfer::Recv(from, span)),
            Self::Copy { from, into } => Self::Joined(Transfer::Copy { from, into }),
            other => other,
        }
    }
}

/// One rank's part in a collective.
#[derive(Default)]
pub(crate) struct Schedule {
    pub steps: Vec<Step>,
    /// How many bytes of scratch space the steps use.
    pub scratch: usize,
    /// What the members must agree on. Every message carries it.
    pub signature: u64,
    pub on_loss: OnLoss,
    pub is_reduction: bool,
    /// With more rounds, a message that is sent early may find its receiver in an earlier one, and
    /// so cost a copy.
    pub is_one_round: bool,
    /// Names the call that it was written for, if it can serve another like it.
    pub key: [u64; 5],
    /// Where the ranks' blocks start in the input and in the output, if its call has counts for that.
    pub offsets: [Vec<usize>; 2],
}

impl Schedule {
    /// The key of one that serves a single call.
    pub const NO_KEY: [u64; 5] = [0; 5];
}

/// What a rank does when a message does not come, because its sender has gone.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum OnLoss {
    /// Tells the ranks that it sends to from then on, and fails.
    #[default]
    Fail,
    /// Tells them, and succeeds, since it has no result of its own.
    Relay,
}
