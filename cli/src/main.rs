//! The `nearwire` command.

mod run;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// Run, check and measure parallel jobs that talk through nearwire.
#[derive(Parser)]
#[command(name = "nearwire", version)]
enum Command {
    Run(run::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Writes one line to stderr in one piece, since the ranks share it.
fn complain(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("nearwire: {message}\n").as_bytes());
}
