//! The protocol with no real transport under it, for property tests and fuzzing.

pub mod hostile;
#[cfg(test)]
mod programs;
#[cfg(test)]
mod reference;
pub mod startup;
mod wire;

use std::sync::Arc;

use shm_ring::Segment;

use crate::Rank;
use crate::loan::Pools;
use crate::protocol::Protocol;

fn protocol(rank: Rank, size: u32, allowance: u64, eager_limit: usize) -> Protocol {
    let segment = Segment::create("simulation", 4096).expect("a segment");
    let presence = Arc::new(segment.hold(0).expect("a seat"));
    let pools = Pools::new(segment, presence, std::iter::empty(), 0);
    Protocol::new(rank, size, allowance, eager_limit, pools)
}
