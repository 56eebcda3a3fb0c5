//! The `nearwire` command, run as a user would.

mod process;
mod run;
