//! Searches a Kronecker graph breadth first, and validates the tree, as Graph500 does.
//!
//! ```text
//! cargo build --release --bins --example bfs
//! target/release/nearwire run -n 4 -- target/release/examples/bfs
//! ```
//!
//! The vertices are dealt out to the ranks in turn. At each level, a rank tells the owners of its
//! frontier's neighbours, and does not know who will tell it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use nearwire::{Endpoint, Rank, op};

/// Search a Kronecker graph from several roots, and validate each tree
#[derive(Parser)]
struct Options {
    /// The graph has 2^SCALE vertices, and 16 edges for each
    #[arg(long, default_value_t = 18, value_parser = clap::value_parser!(u32).range(1..32))]
    scale: u32,
    /// How many searches to make
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    searches: u32,
}

type Vertex = u32;
const EDGES_A_VERTEX: u64 = 16;
/// A vertex's parent and level, until it is reached.
const UNREACHED: [u32; 2] = [u32::MAX; 2];

fn main() -> Result<()> {
    let Options { scale, searches } = Options::parse();
    let mut ep = Endpoint::from_env()?;
    let mut graph = Graph::generate(&mut ep, scale)?;

    let (mut took, mut reached) = (Duration::ZERO, 0);
    for nth in 0..searches {
        let [root, _] = edge(scale, u64::from(nth) % (EDGES_A_VERTEX << scale));
        ep.barrier(&ep.world())?;
        let start = Instant::now();
        let tree = graph.search(&mut ep, root)?;
        took += start.elapsed();
        reached += graph.validate(&mut ep, root, &tree)?;
    }
    if ep.rank() == Rank(0) {
        let (ranks, each) = (ep.size(), took.as_secs_f64() * 1e6 / f64::from(searches));
        println!("2^{scale} vertices on {ranks} ranks: {searches} searches of {each:.3} us");
        println!("valid trees, with {reached} vertices in all");
    }
    Ok(ep.close()?)
}

/// This rank's vertices. Vertex `v` is number `v / ranks` of rank `v % ranks`.
struct Graph {
    rank: u32,
    ranks: u32,
    neighbours: Vec<Vec<Vertex>>,
    /// For each rank, the vertices that it should visit, each with its parent.
    outboxes: Vec<Vec<[Vertex; 2]>>,
}

impl Graph {
    /// Each rank draws a share of the edges, and sends each to the owners of its ends.
    fn generate(ep: &mut Endpoint, scale: u32) -> Result<Self> {
        let (rank, ranks) = (ep.rank().0, ep.size());
        let mut outboxes = vec![Vec::new(); ranks as usize];
        for nth in (u64::from(rank)..EDGES_A_VERTEX << scale).step_by(ranks as usize) {
            let [u, v] = edge(scale, nth);
            outboxes[(u % ranks) as usize].push([u, v]);
            outboxes[(v % ranks) as usize].push([v, u]);
        }
        let mut neighbours = vec![Vec::new(); (1u32 << scale).div_ceil(ranks) as usize];
        for (_, edges) in ep.sparse_exchange(&ep.world(), (0..).map(Rank).zip(&outboxes))? {
            edges.into_iter().for_each(|[u, v]| neighbours[(u / ranks) as usize].push(v));
        }
        Ok(Self { rank, ranks, neighbours, outboxes })
    }

    /// Returns the parent and the level of each of this rank's vertices.
    fn search(&mut self, ep: &mut Endpoint, root: Vertex) -> Result<Vec<[u32; 2]>> {
        let (world, ranks) = (ep.world(), self.ranks);
        let mut tree = vec![UNREACHED; self.neighbours.len()];
        let (mut frontier, outboxes) = (Vec::new(), &mut self.outboxes);
        if root % ranks == self.rank {
            tree[(root / ranks) as usize] = [root, 0];
            frontier.push(root);
        }
        for level in 1.. {
            outboxes.iter_mut().for_each(Vec::clear);
            for u in frontier.drain(..) {
                for &v in &self.neighbours[(u / ranks) as usize] {
                    outboxes[(v % ranks) as usize].push([v, u]);
                }
            }
            let others = (0..)
                .map(Rank)
                .zip(&*outboxes)
                .filter(|(to, visits)| to.0 != self.rank && !visits.is_empty());
            let received = ep.sparse_exchange(&world, others)?;
            for visits in
                received.iter().map(|(_, visits)| visits).chain([&outboxes[self.rank as usize]])
            {
                for &[v, parent] in visits {
                    if tree[(v / ranks) as usize] == UNREACHED {
                        tree[(v / ranks) as usize] = [parent, level];
                        frontier.push(v);
                    }
                }
            }

            let mut found = [frontier.len()];
            ep.allreduce(&world, &mut found, op::sum)?;
            if found == [0] {
                break;
            }
        }
        Ok(tree)
    }

    /// Checks that `tree` is a breadth-first tree of the root's whole component, and returns its size.
    fn validate(&self, ep: &mut Endpoint, root: Vertex, tree: &[[u32; 2]]) -> Result<usize> {
        let whole = ep.allgather(&ep.world(), tree)?;
        let level_of = |v: Vertex| {
            whole[(v % self.ranks) as usize * tree.len() + (v / self.ranks) as usize][1]
        };
        let vertices = (self.rank..).step_by(self.ranks as usize);
        for (u, (&[parent, level], neighbours)) in vertices.zip(tree.iter().zip(&self.neighbours)) {
            if u == root {
                ensure!([parent, level] == [root, 0], "the root is not at the top");
            } else if [parent, level] != UNREACHED {
                ensure!(neighbours.contains(&parent), "vertex {u} has no edge to its parent");
                ensure!(
                    level.checked_sub(1) == Some(level_of(parent)),
                    "vertex {u} is not just below its parent"
                );
            }
            let is_near = |&v| level_of(v).abs_diff(level) <= 1;
            ensure!(
                neighbours.iter().all(is_near),
                "an edge of vertex {u} skips a level, or leaves the tree"
            );
        }
        Ok(whole.iter().filter(|&&it| it != UNREACHED).count())
    }
}

/// The ends of edge number `nth`. Each bit of the two picks a quadrant of the adjacency matrix, with
/// chances of 57, 19, 19 and 5 in 100.
fn edge(scale: u32, nth: u64) -> [Vertex; 2] {
    let mut ends = [0u32; 2];
    for bit in 0..scale {
        let draw = hash(nth << 5 | u64::from(bit)) % 100;
        ends[0] |= u32::from(draw >= 76) << bit;
        ends[1] |= u32::from((57..76).contains(&draw) || draw >= 95) << bit;
    }
    // Renumbering spreads the heavy vertices over the ranks.
    ends.map(|end| end.wrapping_mul(0x9e37_79b9).reverse_bits() >> (32 - scale))
}

/// SplitMix64, so that the graph is the same on any number of ranks.
fn hash(seed: u64) -> u64 {
    let z = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}
