//! Keeps `udp;ofi_rxd` from overflowing the queue between its two layers.
//!
//! Each datagram that rxd sends or receives takes an entry there. One that arrives when the queue is
//! full overwrites the oldest, and the transfer which that belonged to never ends. The queue holds
//! at most the datagrams received, an acknowledgement of each, and those of unfinished sends. The
//! depth of the receive queue bounds the first two, and a throttle the last.
#![forbid(unsafe_code)]

use std::collections::HashMap;

use crate::endpoint::{Address, DEPTH};
use crate::offer::Offer;

/// The provider that needs a throttle.
pub(crate) const THROTTLED: &str = "udp;ofi_rxd";

/// How many datagrams may go to one peer, unless they are all one packet's.
const SHARE: usize = 64;

pub(crate) struct Throttle {
    /// Any datagram has room for this many of a packet's bytes.
    datagram_len: usize,
    /// How many more datagrams may be under way.
    room: usize,
    /// The peer and the number of datagrams of each unfinished send, by buffer.
    sends: HashMap<u32, (Address, usize)>,
    /// The datagrams of those sends, by peer.
    shares: HashMap<Address, usize>,
}

impl Throttle {
    /// For a mailbox that is opened with `offer`, if it needs one.
    pub fn of(offer: &Offer) -> Option<Self> {
        let sending = offer.send_attributes();
        (offer.provider() == THROTTLED).then(|| Self {
            datagram_len: sending.inject_size,
            room: (sending.size + DEPTH).next_power_of_two() - 2 * DEPTH - 1,
            sends: HashMap::new(),
            shares: HashMap::new(),
        })
    }

    /// Counts a send of `len` bytes from `buffer`, unless it must wait for others to end.
    #[cold]
    pub fn admit(&mut self, buffer: u32, to: Address, len: usize) -> bool {
        let datagrams = len / self.datagram_len + 1;
        let share = self.shares.entry(to).or_default();
        if datagrams > self.room || (*share > 0 && *share + datagrams > SHARE) {
            return false;
        }
        self.room -= datagrams;
        *share += datagrams;
        self.sends.insert(buffer, (to, datagrams));
        true
    }

    /// Gives back the room of a send that has ended, or that did not start after all.
    #[cold]
    pub fn release(&mut self, buffer: u32) {
        if let Some((to, datagrams)) = self.sends.remove(&buffer) {
            self.room += datagrams;
            self.shares.entry(to).and_modify(|share| *share -= datagrams);
        }
    }
}
