//! Which ranks share a node. Every rank has the same picture, so all choose the same algorithm.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;

use crate::Rank;

/// The node of each rank of the job.
///
/// It travels in one start-up value, as the runs of consecutive ranks on one node and the period
/// after which those repeat. That describes block, cyclic and block-cyclic placements. In any other,
/// a node with several runs counts as several nodes, which costs only time.
#[derive(Default)]
pub(crate) struct NodeMap {
    /// For the ranks of the first period.
    nodes: Vec<u32>,
    /// Whether every rank's machine has more ranks than CPUs.
    pub is_crowded: bool,
}

impl NodeMap {
    /// Encodes `labels`, of which each rank has given one that names its node.
    pub fn encode<L: PartialEq>(labels: &[L]) -> Vec<u8> {
        let starts_run = |rank: usize| rank > 0 && labels[rank] != labels[rank - 1];
        let period = (1..labels.len())
            .find(|&rank| starts_run(rank) && labels[rank] == labels[0])
            .filter(|&period| labels[period..] == labels[..labels.len() - period])
            .unwrap_or(labels.len());
        let mut starts = vec![0; period.div_ceil(8)];
        (0..period).for_each(|rank| starts[rank / 8] |= u8::from(starts_run(rank)) << (rank % 8));
        [&(period as u32).to_le_bytes(), &starts[..]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (period, starts) = bytes.split_first_chunk()?;
        let period = u32::from_le_bytes(*period) as usize;
        let nodes = (0..period).scan(0, |node, rank| {
            *node += u32::from(starts[rank / 8] >> (rank % 8) & 1);
            Some(*node)
        });
        (period > 0 && starts.len() == period.div_ceil(8))
            .then(|| Self { nodes: nodes.collect(), is_crowded: false })
    }

    fn node_of(&self, rank: Rank) -> u32 {
        self.nodes[rank.index() % self.nodes.len()]
    }
}

/// How the members of a group lie on the nodes.
pub(crate) struct Topology {
    pub is_one_node: bool,
    /// A team for each node.
    pub nodes: Teams,
    /// A team for each run of consecutive members on one node. These keep the order of ranks.
    pub runs: Teams,
    /// Whether ranks take turns on their CPUs, so that each step in a chain costs a whole turn.
    pub is_crowded: bool,
    /// One team of all, if they are crowded on one node.
    pub crowd: Option<Teams>,
}

impl Topology {
    /// A group on one node has no levels, so each of its members is a team.
    pub fn new(members: &[Rank], map: &NodeMap) -> Self {
        let mut nodes: Vec<u32> = members.iter().map(|&member| map.node_of(member)).collect();
        let is_one_node = nodes.iter().all(|&node| node == nodes[0]);
        if is_one_node {
            nodes = (0..members.len() as u32).collect();
        }
        let mut numbers = HashMap::new();
        let by_node = nodes.iter().map(|node| {
            let next = numbers.len() as u32;
            *numbers.entry(node).or_insert(next)
        });
        let by_run = (0..).zip(nodes.chunk_by(u32::eq)).flat_map(|(nth, run)| vec![nth; run.len()]);
        Self {
            is_one_node,
            is_crowded: map.is_crowded,
            crowd: (map.is_crowded && is_one_node && members.len() > 2)
                .then(|| Teams::new(vec![0; members.len()])),
            nodes: Teams::new(by_node.collect()),
            runs: Teams::new(by_run.collect()),
        }
    }
}

/// A division of a group's ranks. The lowest rank of each team leads it.
pub(crate) struct Teams {
    team_of: Vec<u32>,
    /// Team by team, and each in order.
    ranks: Vec<u32>,
    /// Where each team starts in `ranks`, and then where the last ends.
    starts: Vec<u32>,
    leaders: Vec<u32>,
}

impl Teams {
    fn new(team_of: Vec<u32>) -> Self {
        let mut ranks: Vec<u32> = (0..team_of.len() as u32).collect();
        ranks.sort_by_key(|&rank| team_of[rank as usize]);
        let (mut starts, mut leaders) = (vec![0], Vec::new());
        for team in ranks.chunk_by(|&a, &b| team_of[a as usize] == team_of[b as usize]) {
            starts.push(starts[leaders.len()] + team.len() as u32);
            leaders.push(team[0]);
        }
        Self { team_of, ranks, starts, leaders }
    }

    pub fn team_of(&self, rank: usize) -> usize {
        self.team_of[rank] as usize
    }

    pub fn team(&self, team: usize) -> &[u32] {
        &self.ranks[self.extent(team..team + 1)]
    }

    pub fn leaders(&self) -> &[u32] {
        &self.leaders
    }

    /// The ranks of some consecutive teams, if the teams are runs.
    pub fn extent(&self, teams: Range<usize>) -> Range<usize> {
        self.starts[teams.start] as usize..self.starts[teams.end] as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn teams(labels: &[u8]) -> Vec<Vec<u32>> {
        let map = NodeMap::decode(&NodeMap::encode(labels)).unwrap();
        let members: Vec<_> = (0..labels.len() as u32).map(Rank).collect();
        let nodes = Topology::new(&members, &map).nodes;
        (0..nodes.leaders().len()).map(|team| nodes.team(team).to_vec()).collect()
    }

    #[test]
    fn regular_placements_are_exact_and_others_never_join_two_nodes() {
        assert_eq!(teams(b"aaabb"), [vec![0, 1, 2], vec![3, 4]]);
        assert_eq!(teams(b"ababa"), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(teams(b"aabbaab"), [vec![0, 1, 4, 5], vec![2, 3, 6]]);
        assert_eq!(teams(b"abaa"), [vec![0], vec![1], vec![2, 3]]);
    }

    #[test]
    fn the_largest_job_fits_a_start_up_value_and_a_malformed_one_is_refused() {
        let labels: Vec<_> = (0..crate::envelope::Context::MAX_RANKS).collect();
        let bytes = NodeMap::encode(&labels);
        assert!(bytes.len() < crate::bootstrap::MAX_VALUE);
        assert!(NodeMap::decode(&bytes[..100]).is_none() && NodeMap::decode(&[0; 4]).is_none());
    }
}
