//! The shipped schedules without processes: against a sequential reference, and counted at scale.

mod costs;
mod network;
mod properties;

use crate::Rank;
use crate::topology::{NodeMap, Topology};

/// A group of all the ranks of a job, each of which has the given node.
fn job(nodes: &[u32], is_crowded: bool) -> (Vec<Rank>, Topology) {
    let members: Vec<_> = (0..nodes.len() as u32).map(Rank).collect();
    let mut map = NodeMap::decode(&NodeMap::encode(nodes)).unwrap();
    map.is_crowded = is_crowded;
    let topology = Topology::new(&members, &map);
    (members, topology)
}
