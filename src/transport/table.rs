//! What a transport between nodes keeps for each peer that it has had to do with.
#![forbid(unsafe_code)]

use crate::Rank;

pub(super) struct PeerTable<T> {
    by_rank: Vec<Option<Box<T>>>,
    /// The ranks that have an entry.
    known: Vec<Rank>,
}

impl<T: Default> PeerTable<T> {
    pub fn new(size: u32) -> Self {
        Self { by_rank: (0..size).map(|_| None).collect(), known: Vec::new() }
    }

    #[inline]
    pub fn get(&self, peer: Rank) -> Option<&T> {
        self.by_rank.get(peer.index())?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Rank) -> Option<&mut T> {
        self.by_rank.get_mut(peer.index())?.as_deref_mut()
    }

    /// The entry for `peer`, which is made if there is none.
    #[inline]
    pub fn open(&mut self, peer: Rank) -> &mut T {
        self.by_rank[peer.index()].get_or_insert_with(|| {
            self.known.push(peer);
            Box::default()
        })
    }

    pub fn remove(&mut self, peer: Rank) -> Option<Box<T>> {
        self.by_rank[peer.index()].take().inspect(|_| self.known.retain(|&other| other != peer))
    }

    /// The peers whose entries are `chosen`.
    pub fn peers(&self, chosen: impl Fn(&T) -> bool) -> Vec<Rank> {
        self.known.iter().copied().filter(|&peer| self.get(peer).is_some_and(&chosen)).collect()
    }
}
