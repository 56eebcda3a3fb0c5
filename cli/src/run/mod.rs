//! `nearwire run`: starts the ranks of a job on this machine, serves them PMI-1 and watches them.
//!
//! The ranks share the launcher's output and process group, so a terminal works as it does for
//! any one program.

mod job;
mod lifeline;
mod placement;
mod pmi;
mod spawn;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::value_parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Start N ranks of a program on this machine
///
/// The ranks write straight to this command's output, and rank 0 reads its input. When a rank
/// fails it is named and the job ends. The exit status is the highest of the failed ranks', with
/// 128 plus its number for a signal. No process of the job outlives this command.
/// The ranks may open as many files as the hard limit allows.
///
/// Across machines, start the program with srun or mpirun instead.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nearwire run -n 4 --nodes 2 -- nearwire check")]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=65536))]
    pub ranks: u32,

    /// Split the ranks into K pretend nodes of consecutive ranks, joined by the fabric on loopback
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,

    /// Let the other ranks finish when one fails
    #[arg(long)]
    pub keep_going: bool,

    /// Which CPUs each rank may use, if there is at least one for each
    #[arg(long, value_enum, default_value_t)]
    pub pin: Pin,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// How ranks are tied to CPUs.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Pin {
    /// An equal share of the cores
    #[default]
    Share,
    /// One core, next to that of the rank before
    Core,
    /// Any CPU
    None,
}

/// Runs the job. The process must have only one thread.
pub fn run(options: &Options) -> Result<ExitCode> {
    let (ranks, nodes) = (options.ranks, options.nodes.unwrap_or(1));
    ensure!(nodes <= ranks, "--nodes {nodes} needs at least {nodes} ranks, but -n is {ranks}");
    raise_descriptor_limit();
    lifeline::supervise(|signals| job::Job::start(options)?.watch(signals))
}

/// The launcher needs a socket for each rank, and a rank one for each remote peer. The ranks
/// inherit the limit. If it cannot be raised, whoever runs out says so.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
