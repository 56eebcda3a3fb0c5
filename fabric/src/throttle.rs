//! Keeps `udp;ofi_rxd` from overflowing the queue between its two layers.
//!
//! Each datagram that rxd sends or receives takes an entry there. One that arrives when the queue is
//! full overwrites the oldest, and the transfer which that belonged to never ends. The queue holds
//! at most the datagrams received, an acknowledgement of each, and the unacknowledged ones sent.
//! The depth of the receive queue bounds the first two, and a throttle the last.
#![forbid(unsafe_code)]

use std::collections::HashMap;

use crate::endpoint::Address;
use crate::offer::Offer;

/// The most datagrams to one peer that rxd leaves unacknowledged, by default.
const WINDOW: usize = 128;

pub(crate) struct Throttle {
    /// How many of a message's bytes any datagram can hold.
    datagram_len: usize,
    /// How many more datagrams may be unacknowledged.
    room: usize,
    /// The peer and the number of datagrams of each unfinished send, by token.
    sends: HashMap<u64, (Address, usize)>,
    /// The datagrams of those sends, by peer. All past the window wait in rxd, and take no room.
    backlogs: HashMap<Address, usize>,
}

impl Throttle {
    pub fn is_needed(offer: &Offer) -> bool {
        offer.provider() == "udp;ofi_rxd"
    }

    /// For an endpoint that is opened with `offer`, if it needs one.
    pub fn of(offer: &Offer) -> Option<Self> {
        let (sends, receives) = offer.depths();
        Self::is_needed(offer).then(|| Self {
            datagram_len: offer.max_inject(),
            room: (sends + receives).next_power_of_two() - 2 * receives - 1,
            sends: HashMap::new(),
            backlogs: HashMap::new(),
        })
    }

    /// Counts a send of `len` bytes, unless it must wait for others to end.
    #[cold]
    pub fn admit(&mut self, token: u64, to: Address, len: usize) -> bool {
        let datagrams = len / self.datagram_len + 1;
        let backlog = self.backlogs.entry(to).or_default();
        let taken = datagrams.min(WINDOW.saturating_sub(*backlog));
        let Some(room) = self.room.checked_sub(taken) else { return false };
        (self.room, *backlog) = (room, *backlog + datagrams);
        self.sends.insert(token, (to, datagrams));
        true
    }

    /// Gives back the room of an operation that has ended, if it was a send.
    #[cold]
    pub fn release(&mut self, token: u64) {
        let Some((to, datagrams)) = self.sends.remove(&token) else { return };
        let backlog = self.backlogs.entry(to).or_default();
        *backlog -= datagrams;
        self.room += datagrams.min(WINDOW.saturating_sub(*backlog));
    }
}
