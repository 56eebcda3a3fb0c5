//! The `nearwire` command and the examples, run as a user would.
//!
//! The ignored tests need root or heavy packages. `scripts/checks/full/clusters` runs them.

mod bench;
mod check;
mod cluster;
mod examples;
mod hosts;
mod info;
mod launchers;
mod process;
mod rpc;
mod run;
mod strangers;
mod tasks;
