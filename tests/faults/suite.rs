//! Never hang, never lose, never litter: peers that die, stop, close or fork, hosts that refuse
//! things, crowded nodes, and a soak test.
//!
//! `scripts/checks/full/faults` runs the tests that need root or much memory.

#[path = "../harness/mod.rs"]
#[allow(unused, reason = "each suite uses a part")]
mod harness;

mod busy;
mod closing;
mod collectives;
mod crowds;
mod deaths;
mod departure_costs;
mod detection;
mod forks;
mod giving_up;
mod loans;
mod panics;
mod recovery;
mod remote;
mod reports;
mod seccomp;
mod signals;
mod soak;
mod surroundings;
mod survivors;
mod victim;
mod watching;

use harness::prelude;
