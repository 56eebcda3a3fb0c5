//! Turns nearwire's errors into the exceptions of `nearwire._errors`.

use nearwire::{Error, Failure};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::status::Status;

#[cold]
pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::PeerFailed(failure) => peer_failed(py, &failure),
        Error::PeerClosed { rank, host } => new(py, "PeerClosed", (text, rank.0, &*host)),
        Error::Withdrawn { rank } => new(py, "Withdrawn", (text, rank.0)),
        Error::Revoked { rank } => new(py, "Revoked", (text, rank.0)),
        Error::Truncated { status, .. } => new(py, "Truncated", (text, Status(status))),
        Error::ItemSize { status, .. } => new(py, "ItemSize", (text, Status(status))),
        Error::Undelivered { count, .. } => new(py, "Undelivered", (text, count)),
        Error::Setting(_) | Error::Startup(_) => new(py, "StartupFailed", (text,)),
        Error::Invalid(_) | Error::RankOutOfRange { .. } => invalid(py, text),
        Error::Cancelled => new(py, "Cancelled", (text,)),
        Error::PoolExhausted { .. } => new(py, "PoolExhausted", (text,)),
        Error::Deadlock(_) => new(py, "Deadlock", (text,)),
        Error::Forked => new(py, "Forked", (text,)),
        _ => new(py, "Error", (text,)),
    }
}

pub fn peer_failed(py: Python<'_>, failure: &Failure) -> PyErr {
    new(py, "PeerFailed", (failure.to_string(), failure.rank.0, &*failure.host))
}

#[cold]
pub fn invalid(py: Python<'_>, text: impl Into<String>) -> PyErr {
    new(py, "Invalid", (text.into(),))
}

#[cold]
pub fn no_memory(len: usize) -> PyErr {
    PyMemoryError::new_err(format!("there is no memory for a copy of {len} bytes"))
}

#[cold]
pub fn closed(py: Python<'_>) -> PyErr {
    new(py, "Closed", ("the endpoint is closed",))
}

#[cold]
pub fn undecodable(py: Python<'_>, status: nearwire::Status, cause: PyErr) -> PyErr {
    let nearwire::Status { source, tag, len } = status;
    let text = format!(
        "a message of {len} bytes from rank {source} with tag {tag} cannot be unpickled: {cause}"
    );
    let exception = new(py, "Undecodable", (text, Status(status)));
    exception.set_cause(py, Some(cause));
    exception
}

fn new<'py>(py: Python<'py>, class: &str, arguments: impl pyo3::call::PyCallArgs<'py>) -> PyErr {
    let made = py.import("nearwire._errors").and_then(|it| it.call_method1(class, arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}
