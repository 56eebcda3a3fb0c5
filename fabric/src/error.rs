//! libfabric's failures, with the call that failed.

use std::ffi::CStr;

use nearwire_libfabric_sys::Library;

/// The result of a call into libfabric.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why libfabric could not do something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The library is not installed, or lacks a function.
    #[error("libfabric cannot be loaded ({0})")]
    Missing(&'static str),

    /// A call, or the operation that it started, failed.
    #[error("{call}: {}", describe(*code))]
    Call {
        /// The function's name in libfabric's manual.
        call: &'static str,
        /// A positive `fi_errno`.
        code: i32,
    },
}

/// Turns a negative return value into an error.
pub(crate) fn check(call: &'static str, returned: i32) -> Result<()> {
    if returned < 0 { Err(Error::Call { call, code: -returned }) } else { Ok(()) }
}

fn describe(code: i32) -> String {
    match Library::get() {
        Ok(library) if code > 0 => {
            // SAFETY: `fi_strerror` returns a C string for every positive code.
            unsafe { CStr::from_ptr((library.fi_strerror)(code)) }.to_string_lossy().into_owned()
        }
        _ => format!("error {code}"),
    }
}
