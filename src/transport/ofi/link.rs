//! What the libfabric transport knows of one peer.
#![forbid(unsafe_code)]

use std::collections::HashMap;

use nearwire_fabric::Address;

use super::flush::Flushes;
use super::shorthand::Prefixes;
use super::window::Window;
use crate::transport::wire::note::Lane;
use crate::transport::wire::tag::Tag;

/// How far one of this rank's endpoints has got in connecting to the peer's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Connection {
    #[default]
    Unwanted,
    Wanted,
    Asked,
    /// The peer has named its endpoint, and the provider has not yet taken a message for it.
    Greeting(Address),
    Made(Address),
}

#[derive(Default)]
pub(super) struct Link {
    /// By lane.
    pub connections: [Connection; 2],
    /// Where frames go, once they no longer go over TCP.
    pub switched_to: Option<Address>,
    pub window: Window,
    pub prefixes_sent: Prefixes,
    pub prefixes_received: Prefixes,
    /// How many packets have been delivered, and how many the peer has been told of.
    pub received: u32,
    pub told: u32,
    pub owes_report: bool,
    /// The packets that wait for their turn, by number.
    pub early: HashMap<u32, (Tag, Vec<u8>)>,
    /// Whether it is on the list of links that each poll attends to.
    pub is_listed: bool,
    /// Whether the peer's endpoints have connected to this rank's, by lane.
    pub is_greeted: [bool; 2],
    pub has_stopped_zero_copy: bool,
    pub flushes: Flushes,
}

impl Link {
    /// The peer's endpoint, if this rank's has connected to it.
    #[inline]
    pub fn address(&self, lane: Lane) -> Option<Address> {
        match self.connections[lane as usize] {
            Connection::Made(address) => Some(address),
            _ => None,
        }
    }
}
