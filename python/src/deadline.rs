//! A call's timeout, which may have to cover several waits.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::errors;

#[derive(Clone, Copy)]
pub enum Deadline {
    /// The call polls once, and reads no clock.
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    #[inline]
    pub fn after(py: Python<'_>, seconds: Option<f64>) -> PyResult<Self> {
        match seconds {
            None => Ok(Self::Never),
            Some(..=0.0) => Ok(Self::Now),
            Some(seconds) if seconds.is_nan() => {
                Err(errors::invalid(py, "the timeout is not a number"))
            }
            Some(seconds) => {
                let timeout = Duration::try_from_secs_f64(seconds).ok();
                let end = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                Ok(end.map_or(Self::Never, Self::At))
            }
        }
    }

    pub fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// The timeout for the next wait.
    #[inline]
    pub fn left(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }
}

pub fn timed_out() -> PyErr {
    PyTimeoutError::new_err("the timeout has passed with a request still pending")
}
