//! The `nearwire` command, for a program or a package that brings it along.

pub mod bench;
mod check;
mod info;
mod run;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// Run, check and measure parallel jobs that talk through nearwire
#[derive(Parser)]
#[command(name = "nearwire", version)]
#[command(after_help = "Settings are NEARWIRE_* variables: `nearwire info` lists them.")]
enum Command {
    Run(run::Options),
    Check(check::Options),
    Bench(bench::Options),
    Info(info::Options),
}

/// Runs the command with `arguments`, in a process that has one thread. `itself` is the command line
/// that starts it again, up to those arguments. After `--help` or a mistake in them, the process exits.
pub fn main(itself: Vec<OsString>, arguments: Vec<OsString>) -> ExitCode {
    let outcome = match Command::parse_from(["nearwire".into()].iter().chain(&arguments)) {
        Command::Run(options) => run::run(&options),
        Command::Check(options) => check::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Bench(options) => bench::run(&options, [itself, arguments].concat()),
        Command::Info(options) => info::run(&options).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Writes a line to stdout in one piece. Unlike `println!`, it does not panic on a closed pipe.
fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    std::io::stdout().write_all(format!("{line}\n").as_bytes())
}

/// Writes a line to stderr in one piece, since the ranks share it.
fn complain(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("nearwire: {message}\n").as_bytes());
}
