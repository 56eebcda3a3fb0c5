//! What only the simulation needs of the protocol.
//!
//! It has 10,000 tables of 10,000 peers in one process, so it stores only the entries that have been
//! changed. A real rank would pay for that with a second load on each access.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use super::Protocol;
use super::completion::Counts;
use super::peer::Peer;

pub(super) struct Peers {
    size: usize,
    changed: BTreeMap<usize, Box<Peer>>,
    unchanged: Peer,
}

impl Peers {
    pub fn new() -> Self {
        Self { size: 0, changed: BTreeMap::new(), unchanged: Peer::default() }
    }

    pub fn resize_with(&mut self, size: usize, peer: impl Fn() -> Peer) {
        (self.size, self.unchanged) = (size, peer());
    }

    pub fn len(&self) -> usize {
        self.size
    }

    pub fn get(&self, index: usize) -> Option<&Peer> {
        (index < self.size).then(|| self.changed.get(&index).map_or(&self.unchanged, |it| it))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        (0..self.size).map(|index| &self[index])
    }

    /// Leaves out the entries that have never been changed.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.changed.values_mut().map(Box::as_mut)
    }

    pub fn heap_saved(&self) -> usize {
        (self.size - self.changed.len()) * size_of::<Peer>()
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    fn index(&self, index: usize) -> &Peer {
        self.get(index).expect("the rank is in the job")
    }
}

impl IndexMut<usize> for Peers {
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        assert!(index < self.size, "the rank is in the job");
        self.changed.entry(index).or_insert_with(|| Peer::new(self.unchanged.window).into())
    }
}

impl Protocol {
    /// Starts every counter that may wrap at `start`.
    pub fn wind_to(&mut self, start: u64) {
        self.ops.count = start & u64::from(u32::MAX);
        self.counts = Counts { finished: start, served: start };
        self.claims = start;
        for index in 0..self.peers.len() {
            self.peers[index].frames_sent = start;
        }
    }

    /// How much more heap the table of peers would take outside a unit test.
    pub fn heap_saved(&self) -> usize {
        self.peers.heap_saved()
    }
}
