//! What is known of who has left the job, in the form in which ranks pass it on.
#![forbid(unsafe_code)]

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Rank;

/// A bit for each rank, up to the highest in the set. Copies share their memory until one changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankSet(pub Arc<Vec<u64>>);

impl RankSet {
    pub fn contains(&self, rank: Rank) -> bool {
        self.0.get(rank.index() / 64).is_some_and(|word| word >> (rank.0 % 64) & 1 == 1)
    }

    /// Returns whether `rank` is new.
    pub fn insert(&mut self, rank: Rank) -> bool {
        let new = !self.contains(rank);
        if new {
            let words = Arc::make_mut(&mut self.0);
            words.resize(words.len().max(rank.index() / 64 + 1), 0);
            words[rank.index() / 64] |= 1 << (rank.0 % 64);
        }
        new
    }

    /// The ranks in this set that are not in `other`.
    pub fn without(&self, other: &Self) -> Vec<Rank> {
        let mut ranks = Vec::new();
        if self != other {
            for (index, word) in self.0.iter().enumerate() {
                let mut bits = word & !other.0.get(index).unwrap_or(&0);
                while bits != 0 {
                    ranks.push(Rank(index as u32 * 64 + bits.trailing_zeros()));
                    bits &= bits - 1;
                }
            }
        }
        ranks
    }
}

/// The ranks that are known to have left. A rank in both sets has closed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct News {
    pub closed: RankSet,
    pub failed: RankSet,
}

/// One detector's message to another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gossip {
    /// How many times the sender has asked for an answer. It asks with all news.
    pub asked: u32,
    /// The latest `asked` that the sender has read.
    pub answered: u32,
    /// Empty if the receiver has been told all of it before.
    pub news: News,
}
