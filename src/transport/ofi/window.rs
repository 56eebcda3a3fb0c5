//! The packets to one peer that it has not reported as received.
//!
//! The provider is reliable, so nothing is kept to be sent again. But it holds a busy peer's packets
//! in memory that has no bound, or blocks, or keeps them until it is next polled. The window stays
//! short of all that. Every packet the other way reports, so a sender has to ask only in a stream.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::transport::Class;
use crate::transport::wire::tag::distance;

/// How many packets past the window only control frames may use.
const CONTROL_ROOM: usize = 16;

/// Once a peer has caught up, this many short packets leave with no further report from it.
const BURST: u32 = 100;

/// What a provider's header adds to a packet, at most.
const OVERHEAD: u64 = 64;

/// A number of packets, and the bytes that they take with the provider.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub packets: u32,
    pub bytes: u64,
}

struct Packet {
    /// The bytes of all packets up to this one.
    end: u64,
    /// The provider may keep it until it is next polled.
    is_held: bool,
}

#[derive(Default)]
pub(super) struct Window {
    size: Amount,
    /// After how many packets one asks for a report.
    ask_after: u32,
    unreported: VecDeque<Packet>,
    /// How many of those have left, and so need nothing more of this rank.
    left: usize,
    sent: Amount,
    reported: Amount,
    /// What has been sent since the last packet that was reported, or that asked for a report.
    unasked: Amount,
}

impl Window {
    pub fn new(size: Amount) -> Self {
        let ask_after =
            size.packets.saturating_sub(BURST).clamp(size.packets / 8, size.packets / 3);
        Self { size, ask_after, ..Self::default() }
    }

    /// The number of the next packet.
    #[inline]
    pub fn next(&self) -> u32 {
        self.sent.packets
    }

    /// How many packets the peer has reported.
    pub fn confirmed(&self) -> u32 {
        self.reported.packets
    }

    /// How many of the latest packets have not left.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        (self.unreported.len() - self.left) as u64
    }

    /// Whether the peer has every packet.
    pub fn is_empty(&self) -> bool {
        self.unreported.is_empty()
    }

    /// Whether three quarters of it are used.
    #[inline]
    pub fn is_nearly_full(&self) -> bool {
        self.unreported.len() as u32 > self.size.packets / 4 * 3
            || self.sent.bytes - self.reported.bytes > self.size.bytes / 4 * 3
    }

    /// How many more bytes would leave at once.
    #[inline]
    pub fn spare_bytes(&self) -> u64 {
        self.size.bytes.saturating_sub(self.sent.bytes - self.reported.bytes + OVERHEAD)
    }

    /// The last packet that has room may reach past the window. It then counts as in flight.
    #[inline]
    pub fn has_room(&self, class: Class) -> bool {
        let (packets, most) = (self.unreported.len(), self.size.packets as usize);
        match class {
            Class::Control => packets < most + CONTROL_ROOM,
            _ => packets < most && self.sent.bytes - self.reported.bytes < self.size.bytes,
        }
    }

    /// Whether the next packet, of `len` bytes, should ask for a report.
    #[inline]
    pub fn wants_report(&self, len: usize) -> bool {
        self.unasked.packets >= self.ask_after
            || self.unasked.bytes + len as u64 + OVERHEAD > self.size.bytes / 2
    }

    /// Notes that the provider has taken the next packet.
    #[inline(always)]
    pub fn push(&mut self, len: usize, asks: bool, is_held: bool) {
        let add = |Amount { packets, bytes }| Amount {
            packets: packets.wrapping_add(1),
            bytes: bytes + len as u64 + OVERHEAD,
        };
        self.sent = add(self.sent);
        self.unasked = if asks { Amount::default() } else { add(self.unasked) };
        self.unreported.push_back(Packet { end: self.sent.bytes, is_held });
        self.count_left();
    }

    /// Notes that the provider has completed the packet that has this `number`.
    #[inline]
    pub fn complete(&mut self, number: u32) {
        let index = number.wrapping_sub(self.reported.packets) as usize;
        if let Some(packet) = self.unreported.get_mut(index) {
            packet.is_held = false;
            self.count_left();
        }
    }

    /// Takes the low bits of the peer's count of packets. One that has been overtaken does nothing.
    #[inline]
    pub fn report(&mut self, received: u32) {
        self.confirm(self.reported.packets.wrapping_add(distance(self.reported.packets, received)));
    }

    /// Takes the peer's whole count, which may be of any age.
    #[inline]
    pub fn confirm(&mut self, packets: u32) {
        let count = packets.wrapping_sub(self.reported.packets);
        if let Some(last) = self.unreported.get((count as usize).wrapping_sub(1)) {
            self.reported = Amount { packets, bytes: last.end };
            (0..count).for_each(|_| _ = self.unreported.pop_front());
            self.left = self.left.saturating_sub(count as usize);
            self.unasked.packets = self.unasked.packets.min(self.unreported.len() as u32);
            self.unasked.bytes = self.unasked.bytes.min(self.sent.bytes - self.reported.bytes);
            self.count_left();
        }
    }

    #[inline]
    fn count_left(&mut self) {
        let edge = self.reported.bytes + self.size.bytes;
        while self.unreported.get(self.left).is_some_and(|it| !it.is_held && it.end <= edge) {
            self.left += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transport::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        /// The receiver reports only when it is asked, and some of its reports come twice.
        #[test]
        fn a_stream_never_stalls_and_what_has_left_is_within_the_window(
            lens in prop::collection::vec(prop_oneof![9 => 0..100usize, 1 => 0..9000usize], 1..300),
            first in prop_oneof![Just(0), u32::MAX - 300..],
        ) {
            const SIZE: Amount = Amount { packets: 32, bytes: 8000 };
            let mut window = Window::new(SIZE);
            (window.sent.packets, window.reported.packets) = (first, first);
            let (mut asked, mut stale) = (VecDeque::new(), first);
            for (nth, &len) in lens.iter().enumerate() {
                let asks = window.wants_report(len);
                prop_assert!(window.has_room(Class::Data));
                window.push(len, asks, false);
                asked.extend(asks.then_some(window.next()));

                let unreported = &lens[nth + 1 - window.unreported.len()..=nth];
                let left = unreported[..window.left].iter().map(|&len| len as u64 + OVERHEAD);
                prop_assert!(left.sum::<u64>() <= SIZE.bytes);
                while window.in_flight() > 0 || !window.has_room(Class::Data) {
                    let received = asked.pop_front().expect("a report has been asked for");
                    window.report(received);
                    window.report(std::mem::replace(&mut stale, received));
                    prop_assert_eq!(window.reported.packets, received);
                }
            }
        }
    }

    #[test]
    fn an_old_count_confirms_nothing_although_its_low_bits_fit() {
        let mut window = Window::new(Amount { packets: 32, bytes: 8000 });
        for number in 1..=5000 {
            window.push(8, false, false);
            window.report(number);
        }
        window.push(8, false, false);
        window.confirm(5001 - 4096);
        assert!(!window.is_empty());
        window.confirm(5001);
        assert!(window.is_empty());
    }

    #[test]
    fn a_held_packet_keeps_those_behind_it_in_flight_until_it_is_completed_or_reported() {
        let mut window = Window::new(Amount { packets: 32, bytes: 8000 });
        (0..3).for_each(|_| window.push(8, false, true));
        window.complete(1);
        assert_eq!(window.in_flight(), 3);
        window.complete(0);
        assert_eq!(window.in_flight(), 1);
        window.report(3);
        assert!(window.in_flight() == 0 && window.is_empty());
    }
}
