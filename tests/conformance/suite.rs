//! What nearwire promises, the same on shared memory, on the fabric, in a mixed job, and with every
//! message forced to rendezvous.
//!
//! Each test's name ends in its layout, so `cargo test --test conformance ::fabric_only` runs one.
//! `NEARWIRE_PROVIDER` chooses the provider, and `NW_TEST_DEADLINE` the seconds that a job may take.

#[path = "../harness/mod.rs"]
#[allow(unused, reason = "each suite uses a part")]
mod harness;

mod allocation;
mod broken_collectives;
mod budget;
mod bursts;
mod callbacks;
mod cancel;
mod collectives;
mod costs;
mod cycles;
mod delivery;
mod descriptor;
mod futures;
mod giving_up;
mod groups;
mod halos;
mod heartbeats;
mod item_types;
mod layouts;
mod load;
mod loans;
mod long_messages;
mod matching;
mod misuse;
mod owned_collectives;
mod persistent;
mod probes;
mod random;
mod reductions;
mod requests;
mod revocation;
mod scopes;
mod tables;
mod threads;

use harness::prelude;
