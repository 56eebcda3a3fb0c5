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
use crate::loan::{Pools, footprint};
use crate::protocol::Protocol;

fn protocol(rank: Rank, size: u32, allowance: u64, eager_limit: usize) -> Protocol {
    let segment = Segment::create("simulation", footprint(0)).expect("a segment");
    let presence = Arc::new(segment.hold(0).expect("a seat"));
    let pools =
        Pools::new(segment, presence, [(rank, 0..footprint(0))].into_iter(), 0).expect("a pool");
    Protocol::new(rank, size, allowance, eager_limit, pools)
}
