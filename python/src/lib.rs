//! The extension module `nearwire._native`. It turns Python's arguments into nearwire's, and back.

mod arrays;
mod buffer;
mod collective;
mod endpoint;
mod envelope;
mod errors;
mod event_loop;
mod gil;
mod group;
mod handles;
mod messages;
mod pickle;
mod pickled;
mod recycle;
mod reduction;
mod request;

use std::ffi::OsString;
use std::process::ExitCode;

use pyo3::prelude::*;

/// Runs the `nearwire` command, and gives its exit status.
#[pyfunction]
fn run_command(itself: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let code = nearwire_cli::main(itself, arguments);
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        endpoint::{Endpoint, leave_all},
        envelope::{Claim, Status, Tags},
        event_loop::Poller,
        group::Group,
        request::{Request, wait_all, wait_any},
        run_command,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
