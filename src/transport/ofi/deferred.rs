//! Events that arose where the protocol could not be told, kept in order for the next poll.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Rank;
use crate::transport::{Departure, Events, Pools};

pub(super) enum Event {
    Frame(Rank, Vec<u8>),
    Placed(u64, bool),
    Departed(Rank, Arc<str>, Departure),
}

#[derive(Default)]
pub(super) struct Deferred(pub VecDeque<Event>);

impl Events for Deferred {
    fn frame(&mut self, peer: Rank, frame: &[u8], _: Option<&mut Pools>) -> bool {
        self.0.push_back(Event::Frame(peer, frame.to_vec()));
        true
    }

    fn placed(&mut self, token: u64, is_whole: bool) {
        self.0.push_back(Event::Placed(token, is_whole));
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.0.push_back(Event::Departed(peer, host, how));
    }
}
