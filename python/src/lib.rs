//! The extension module `nearwire._native`. It turns Python's arguments into nearwire's, and back.
//!
//! It imports `nearwire._errors`, `_exit` and `_asyncio`, and hands them what they need of it, so that
//! none of them imports it in turn.

mod arrays;
mod buffer;
mod collective;
mod deadline;
mod endpoint;
mod envelope;
mod errors;
mod event_loop;
mod gil;
mod group;
mod handles;
mod items;
mod messages;
mod operands;
mod pickle;
mod pickled;
mod ready;
mod reduction;
mod request;
mod scalars;
mod status;
mod turns;
mod waits;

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
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::Endpoint,
        envelope::{Claim, Tags},
        group::Group,
        items::located,
        request::Request,
        run_command,
        status::Status,
        waits::{wait_all, wait_any},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::collective::count_refused_calls(module.py())
    }
}
