//! Whom a member talks to during recovery. Both graphs heal round absent members, and give each
//! member O(log p) neighbours, most of which collectives and the failure detector have connected already.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;

/// Ranks of a group.
pub(crate) type Members = BTreeSet<u32>;

/// A member's place in a binomial tree.
///
/// The ranks form aligned blocks of 1, 2, 4 and so on. The lowest present rank of a block leads it,
/// and is the parent of the leader of its other half. So an absence moves only the ranks next to it.
#[derive(Debug, PartialEq)]
pub(super) struct Place {
    pub parent: Option<u32>,
    /// The one with the largest subtree first.
    pub children: Vec<u32>,
}

impl Place {
    pub fn of(me: u32, size: u32, absent: &Members) -> Self {
        let (mut parent, mut children) = (None, Vec::new());
        for len in doublings(size) {
            let other_half = (me ^ len) & !(len - 1);
            match (other_half..size.min(other_half + len)).find(|rank| !absent.contains(rank)) {
                Some(leader) if leader < me => {
                    parent = Some(leader);
                    break;
                }
                leader => children.extend(leader),
            }
        }
        children.reverse();
        Self { parent, children }
    }
}

/// The members that `me` passes a revocation to: those at each power of two, each way round the ring.
/// The nearest present one on each side is always among them, which keeps all connected.
pub(crate) fn flood_neighbours(me: u32, size: u32, is_absent: impl Fn(u32) -> bool) -> Members {
    let mut neighbours = Members::new();
    for step in [1, size - 1] {
        let at = |distance| {
            ((u64::from(me) + u64::from(distance) * u64::from(step)) % u64::from(size)) as u32
        };
        neighbours.extend((1..size).map(at).find(|&rank| !is_absent(rank)));
        neighbours.extend(doublings(size).map(at).filter(|&rank| !is_absent(rank)));
    }
    neighbours
}

/// 1, 2, 4 and so on, below `size`.
fn doublings(size: u32) -> impl Iterator<Item = u32> {
    (0..size.next_power_of_two().ilog2()).map(|step| 1 << step)
}
