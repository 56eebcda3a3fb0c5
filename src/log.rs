//! Events for `tracing`.
//!
//! A subscriber is the program's own code, and runs in the middle of the engine's work. If its
//! panic unwound from there, an operation could outlive the borrow of its buffer.

/// As `tracing::event!` at the named level. A subscriber's panic goes no further.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            tracing::event!(tracing::Level::$level, $($event)+)
        })))
    };
}

pub(crate) use log;
