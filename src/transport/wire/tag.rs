//! A packet is a frame and nothing else. All that the transport has to say of it is in its tag.

use crate::Rank;

/// Packets are numbered from one for each pair of ranks, and a tag has the low bits of a number.
pub(crate) const NUMBER_BITS: u32 = 12;
const NUMBER_MASK: u32 = (1 << NUMBER_BITS) - 1;
const KIND_BITS: u32 = 2;
const SHORTHAND_BITS: u32 = 4;
const RANK_BITS: u32 = 17;
const SOURCE_SHIFT: u32 = SHORTHAND_BITS + 2 * NUMBER_BITS + KIND_BITS;

/// A provider must match at least these bits.
pub(crate) const USED_BITS: u64 = (1 << (RANK_BITS + SOURCE_SHIFT)) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Frame,
    /// A frame whose sender wants a report, because its window is filling.
    FrameWantingReport,
    /// Only the tag. It has no number of its own, and so passes a full window.
    Report,
    /// The first packet. It says how many bytes of the TCP stream come before the frames that follow.
    Switch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    pub source: Rank,
    pub kind: Kind,
    /// How many packets the source has sent before this one.
    pub number: u32,
    /// How many it has received.
    pub received: u32,
    /// Which of the link's remembered headers the frame has, and whether that is left out.
    pub shorthand: u8,
}

impl Tag {
    /// `key` is part of the job's key, with no more bits than the provider matches. The bits that
    /// the fields leave free make a tag from outside the job unlikely to decode.
    #[inline]
    pub fn encode(self, key: u64) -> u64 {
        let numbers = (self.number & NUMBER_MASK) << NUMBER_BITS | self.received & NUMBER_MASK;
        let low = (numbers << KIND_BITS | self.kind as u32) << SHORTHAND_BITS;
        (u64::from(self.source.0) << SOURCE_SHIFT | u64::from(low | u32::from(self.shorthand)))
            ^ key
    }

    #[inline]
    pub fn decode(tag: u64, key: u64) -> Option<Self> {
        let bits = tag ^ key;
        let low = bits as u32 >> SHORTHAND_BITS;
        let kinds = [Kind::Frame, Kind::FrameWantingReport, Kind::Report, Kind::Switch];
        (bits <= USED_BITS).then(|| Self {
            source: Rank((bits >> SOURCE_SHIFT) as u32),
            kind: kinds[low as usize % kinds.len()],
            number: low >> (NUMBER_BITS + KIND_BITS) & NUMBER_MASK,
            received: low >> KIND_BITS & NUMBER_MASK,
            shorthand: bits as u8 % (1 << SHORTHAND_BITS),
        })
    }
}

/// How far the `number` in a tag is ahead of a count that this rank keeps.
#[inline]
pub(crate) fn distance(count: u32, number: u32) -> u32 {
    number.wrapping_sub(count) & NUMBER_MASK
}
