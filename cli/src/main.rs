//! The `nearwire` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = env::args_os();
    let name = arguments.next().unwrap_or_default();
    nearwire_cli::main(vec![env::current_exe().map_or(name, Into::into)], arguments.collect())
}
