//! How a call ends: a code for the program, a message for a person, and never a panic.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// How a call or an operation ended. Errors are negative, and `nw_error_message` explains them.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum nw_result {
    /// Success.
    NW_OK = 0,
    /// Not yet: the timeout passed, or the call would have had to wait. It may be repeated.
    NW_AGAIN = 1,
    /// A send with `NW_MAY_FINISH` is complete already, and will report nothing.
    NW_FINISHED = 2,
    /// A null pointer, a rank out of range, or arguments that make no sense together.
    NW_ERR_INVALID = -1,
    /// A handle is null, stale, or belongs to another endpoint.
    NW_ERR_HANDLE = -2,
    /// A setting is misspelt or out of range.
    NW_ERR_SETTING = -3,
    /// The ranks could not meet, or agree on how to connect.
    NW_ERR_STARTUP = -4,
    /// The system refused memory or another resource.
    NW_ERR_SYSTEM = -5,
    /// The status's source has died or cannot be reached. Operations with other peers go on.
    NW_ERR_PEER_FAILED = -6,
    /// The status's source has closed its endpoint.
    NW_ERR_PEER_CLOSED = -7,
    /// The buffer holds the start of a longer message, whose true length is in the status.
    NW_ERR_TRUNCATED = -8,
    /// The status's source took back its side of the transfer.
    NW_ERR_WITHDRAWN = -9,
    /// The operation was cancelled before anything matched it.
    NW_ERR_CANCELLED = -10,
    /// The loan pool has no room until a loan or a view is released.
    NW_ERR_POOL_EXHAUSTED = -11,
    /// Nobody is left who could end this wait.
    NW_ERR_DEADLOCK = -12,
    /// The endpoint was inherited through fork, and belongs to the parent.
    NW_ERR_FORKED = -13,
    /// A bug in nearwire. The handle has been closed, and with the last one this rank has failed.
    NW_ERR_INTERNAL = -14,
    /// Sends whose ends have not been reported did not reach their receivers.
    NW_ERR_UNDELIVERED = -15,
    /// The status's source has revoked the group, and knew of no member that had failed or closed.
    NW_ERR_REVOKED = -16,
}

use nw_result::*;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Explains this thread's latest error. The text is never null, and lasts until its next error.
#[unsafe(no_mangle)]
pub extern "C" fn nw_error_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cold]
pub(super) fn explain(code: nw_result, message: impl Display) -> nw_result {
    let text = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
    let _ = MESSAGE.try_with(|message| message.replace(text));
    code
}

#[cold]
pub(super) fn fail(error: Error) -> nw_result {
    let code = match error {
        Error::Invalid(_)
        | Error::RankOutOfRange { .. }
        | Error::Decode { .. }
        | Error::ItemSize { .. } => NW_ERR_INVALID,
        Error::Setting(_) => NW_ERR_SETTING,
        Error::Startup(_) => NW_ERR_STARTUP,
        Error::System(_) => NW_ERR_SYSTEM,
        Error::PeerFailed(_) => NW_ERR_PEER_FAILED,
        Error::PeerClosed { .. } => NW_ERR_PEER_CLOSED,
        Error::Truncated { .. } => NW_ERR_TRUNCATED,
        Error::Withdrawn { .. } => NW_ERR_WITHDRAWN,
        Error::Revoked { .. } => NW_ERR_REVOKED,
        Error::Undelivered { .. } => NW_ERR_UNDELIVERED,
        Error::Cancelled => NW_ERR_CANCELLED,
        Error::PoolExhausted { .. } => NW_ERR_POOL_EXHAUSTED,
        Error::Deadlock(_) => NW_ERR_DEADLOCK,
        Error::Forked => NW_ERR_FORKED,
    };
    explain(code, error)
}

/// Runs the body of a call, and turns its error or its panic into a code.
#[inline(always)]
pub(super) fn guard(body: impl FnOnce() -> Result<nw_result>) -> nw_result {
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(fail))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        explain(NW_ERR_INTERNAL, format_args!("a bug in nearwire: {text}"))
    })
}

/// Refuses a null pointer where the call needs one.
#[inline(always)]
pub(super) fn required<T>(pointer: Option<T>, name: &'static str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid(format_args!("`{name}` must not be null"))
}
