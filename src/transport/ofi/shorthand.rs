//! Moves a frame's envelope into its packet's tag, where it repeats a recent one.
//!
//! A provider sends its shortest messages much faster, inline, and a header would use most of that room.
//! An envelope has 120 bits, which no tag holds. So both ends of a link remember the *prefixes* of
//! recent frames in a few slots, and four bits of the tag name one.
#![forbid(unsafe_code)]

use nearwire_fabric::HEADROOM;

/// The start of a frame. If that begins a message, it has the kind, the context and the tag.
type Prefix = [u64; HEADROOM / 8];

/// Slot 0 is for the frames whose prefixes are not worth remembering.
const SLOTS: u8 = 8;

/// Added to the slot if the packet leaves the prefix out.
const OMITTED: u8 = SLOTS;

/// The prefixes in one direction. They change in the order of the packets' numbers.
#[derive(Default)]
pub(super) struct Prefixes([Prefix; SLOTS as usize]);

impl Prefixes {
    /// The shorthand for a frame that has `prefix`, and how many of its bytes to leave out.
    #[inline]
    pub fn shorten(&self, prefix: Prefix) -> (u8, usize) {
        let [kind, tag] = prefix;
        let slot = 1 + (kind.wrapping_add(tag) as u32 % u32::from(SLOTS - 1)) as u8;
        let [old_kind, old_tag] = self.0[usize::from(slot)];
        if old_kind == kind && old_tag == tag { (slot + OMITTED, HEADROOM) } else { (slot, 0) }
    }

    /// Notes that a frame has been sent with this shorthand.
    #[inline]
    pub fn remember(&mut self, shorthand: u8, prefix: Prefix) {
        self.0[usize::from(shorthand % SLOTS)] = prefix;
    }

    /// The frame that came as `packet`, which has [`HEADROOM`] before it.
    #[inline]
    pub fn restore<'a>(&mut self, shorthand: u8, packet: &'a mut [u8]) -> &'a [u8] {
        let (slot, words) = (&mut self.0[usize::from(shorthand % SLOTS)], packet.as_chunks_mut().0);
        match words {
            [first, second, ..] if shorthand >= OMITTED => {
                [*first, *second] = slot.map(u64::to_le_bytes);
                return packet;
            }
            [_, _, first, second, ..] => *slot = [*first, *second].map(u64::from_le_bytes),
            _ => {}
        }
        &packet[HEADROOM..]
    }
}
