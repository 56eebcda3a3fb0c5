//! A packet is a frame and nothing else. All that the transport has to say of it is in its tag.

use crate::Rank;

/// Packets are numbered from one for each pair of ranks, and a tag has the low bits of a number.
pub(crate) const NUMBER_BITS: u32 = 12;
const NUMBER_MASK: u32 = (1 << NUMBER_BITS) - 1;
const KIND_BITS: u32 = 2;
const RANK_BITS: u32 = 17;

/// A provider must match at least these bits.
pub(crate) const USED_BITS: u64 = (1 << (RANK_BITS + 2 * NUMBER_BITS + KIND_BITS)) - 1;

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
}

impl Tag {
    /// `key` is part of the job's key, with no more bits than the provider matches. The bits that
    /// the fields leave free make a tag from outside the job unlikely to decode.
    #[inline]
    pub fn encode(self, key: u64) -> u64 {
        let numbers = (self.number & NUMBER_MASK) << NUMBER_BITS | self.received & NUMBER_MASK;
        let low = numbers << KIND_BITS | self.kind as u32;
        (u64::from(self.source.0) << (2 * NUMBER_BITS + KIND_BITS) | u64::from(low)) ^ key
    }

    #[inline]
    pub fn decode(tag: u64, key: u64) -> Option<Self> {
        let bits = tag ^ key;
        let kinds = [Kind::Frame, Kind::FrameWantingReport, Kind::Report, Kind::Switch];
        (bits <= USED_BITS).then(|| Self {
            source: Rank((bits >> (2 * NUMBER_BITS + KIND_BITS)) as u32),
            kind: kinds[bits as usize % kinds.len()],
            number: (bits >> (NUMBER_BITS + KIND_BITS)) as u32 & NUMBER_MASK,
            received: (bits >> KIND_BITS) as u32 & NUMBER_MASK,
        })
    }
}

/// How far the `number` in a tag is ahead of a count that this rank keeps.
#[inline]
pub(crate) fn distance(count: u32, number: u32) -> u32 {
    number.wrapping_sub(count) & NUMBER_MASK
}
