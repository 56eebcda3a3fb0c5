//! Events that arose where the protocol could not be told, kept in order for the next poll.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::Ofi;
use crate::Rank;
use crate::transport::{Departure, Events, Pools};

enum Event {
    Frame(Rank, Vec<u8>),
    ZeroCopyEnded(u64, bool),
    Departed(Rank, Arc<str>, Departure),
}

#[derive(Default)]
pub(super) struct Deferred(VecDeque<Event>);

impl Deferred {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Ofi {
    /// Makes a `poll` whose events wait for the next [replay](Self::replay).
    #[inline(never)]
    pub(super) fn deferring(&mut self, poll: fn(&mut Self, &mut Deferred) -> bool) -> bool {
        let mut deferred = std::mem::take(&mut self.deferred);
        let moved = poll(self, &mut deferred);
        self.deferred = deferred;
        moved
    }

    #[inline(never)]
    pub(super) fn replay(&mut self, events: &mut impl Events) {
        while let Some(event) = self.deferred.0.pop_front() {
            match event {
                Event::Frame(peer, frame) => _ = events.frame(peer, &frame, None),
                Event::ZeroCopyEnded(token, is_whole) => events.zero_copy_ended(token, is_whole),
                Event::Departed(peer, host, how) => {
                    self.stop_zero_copy(peer);
                    // Half a packet from a lost host can keep a receive buffer for ever.
                    if self.links.remove(peer).is_some() && how != Departure::Closed {
                        let _ = self.mailbox.add_receives(1);
                    }
                    events.departed(peer, host, how);
                }
            }
        }
    }
}

impl Events for Deferred {
    fn frame(&mut self, peer: Rank, frame: &[u8], _: Option<&mut Pools>) -> bool {
        self.0.push_back(Event::Frame(peer, frame.to_vec()));
        true
    }

    fn zero_copy_ended(&mut self, token: u64, is_whole: bool) {
        self.0.push_back(Event::ZeroCopyEnded(token, is_whole));
    }

    fn departed(&mut self, peer: Rank, host: Arc<str>, how: Departure) {
        self.0.push_back(Event::Departed(peer, host, how));
    }
}
