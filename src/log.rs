//! Events for `tracing`.
//!
//! A subscriber is the program's own code, and runs in the middle of the engine's work. If its
//! panic unwound from there, an operation could outlive the borrow of its buffer.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the program's own code inside the engine. A panic's payload is leaked, since its drop is
/// such code too.
pub(crate) fn contain(code: impl FnOnce()) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(code)));
}

/// As `tracing::event!` at the named level. A subscriber's panic goes no further.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::log::contain(|| tracing::event!(tracing::Level::$level, $($event)+))
    };
}

pub(crate) use log;

/// Unlike `eprint!`, this does not panic if stderr is closed.
pub(crate) fn print(text: &str) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}
