//! The table of peers, which is indexed by rank.

use super::peer::Peer;

/// Room for this many entries in a peer's queue is no sign of a flood.
const SHORT_QUEUE: usize = 8;

#[cfg(not(test))]
pub(super) type Peers = Vec<Peer>;
#[cfg(test)]
pub(super) use sparse::{Peers, new};

/// Each peer starts with this `window` of the budget.
#[cfg(not(test))]
pub(super) fn new(size: u32, window: u64) -> Peers {
    (0..size).map(|_| Peer::new(window)).collect()
}

/// Gives back the memory of a flood that has passed, however many peers it was spread over.
pub(super) fn trim(peers: &mut Peers) {
    let queues = peers.iter().flat_map(Peer::occupancy);
    let (len, capacity) = queues.fold((0, 0), |(len, capacity), queue| {
        (len + queue.0, capacity + queue.1.saturating_sub(SHORT_QUEUE))
    });
    if super::is_oversized(len, capacity) {
        peers.iter_mut().for_each(Peer::shrink_queues);
    }
}

/// The simulation has 10,000 tables of 10,000 peers in one process, so it stores only the entries
/// that have been changed. A real rank would pay for that with a second load on each access.
#[cfg(test)]
mod sparse {
    use std::collections::BTreeMap;
    use std::ops::{Index, IndexMut};

    use super::Peer;

    pub(in crate::protocol) struct Peers {
        size: usize,
        changed: BTreeMap<usize, Box<Peer>>,
        unchanged: Peer,
    }

    pub(in crate::protocol) fn new(size: u32, window: u64) -> Peers {
        Peers { size: size as usize, changed: BTreeMap::new(), unchanged: Peer::new(window) }
    }

    impl Peers {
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
}
