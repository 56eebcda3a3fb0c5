//! Ranks, tags and claims, as Python gives and gets them.

use std::ffi::c_long;

use nearwire::{Rank, Tag};
use pyo3::exceptions::PyOverflowError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::errors;
use crate::status::Status;

/// The tags that agree with `tag` in the bits that are set in `mask`.
#[pyclass(frozen, module = "nearwire")]
pub struct Tags(nearwire::Tags);

#[pymethods]
impl Tags {
    #[new]
    fn new(tag: TagArg, mask: u64) -> Self {
        Self(nearwire::Tags::masked(tag.0, mask))
    }

    fn __repr__(&self) -> String {
        format!("<nearwire.Tags: {}>", self.0)
    }
}

/// A message that is set aside for a receive that gives this as its source.
#[pyclass(frozen, module = "nearwire")]
pub struct Claim(pub nearwire::Claim);

#[pymethods]
impl Claim {
    #[getter]
    fn status(&self) -> Status {
        Status(self.0.status())
    }
}

pub struct RankArg(pub Rank);
pub struct TagArg(pub Tag);
/// A tag, a [`Tags`], or `None` for any.
pub struct TagsArg(pub nearwire::Tags);

/// A rank, a [`Claim`], or `None` for any.
pub enum SourceArg {
    Any,
    Rank(Rank),
    Claimed(Py<Claim>),
}

impl TagsArg {
    pub const ANY: Self = Self(nearwire::Tags::ANY);
}

impl SourceArg {
    #[inline]
    pub fn within<'a>(&'a self, group: &'a nearwire::Group) -> nearwire::Source<'a> {
        match self {
            Self::Any => group.any(),
            Self::Rank(rank) => group.at(*rank).into(),
            Self::Claimed(claim) => (&claim.get().0).into(),
        }
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for RankArg {
    type Error = PyErr;

    #[inline(always)]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        number(object, "rank").map(|rank| Self(Rank(rank)))
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for TagArg {
    type Error = PyErr;

    #[inline(always)]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        number(object, "tag").map(|tag| Self(Tag(tag)))
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for TagsArg {
    type Error = PyErr;

    #[inline(always)]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if object.is_none() {
            Ok(Self::ANY)
        } else if !object.is_exact_instance_of::<PyInt>()
            && let Ok(tags) = object.cast_exact::<Tags>()
        {
            Ok(Self(tags.get().0))
        } else {
            TagArg::extract(object).map(|tag| Self(tag.0.into()))
        }
    }
}

impl<'a, 'py> FromPyObject<'a, 'py> for SourceArg {
    type Error = PyErr;

    #[inline(always)]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        if object.is_none() {
            Ok(Self::Any)
        } else if !object.is_exact_instance_of::<PyInt>()
            && let Ok(claim) = object.cast_exact::<Claim>()
        {
            Ok(Self::Claimed(claim.to_owned().unbind()))
        } else {
            RankArg::extract(object).map(|rank| Self::Rank(rank.0))
        }
    }
}

/// Reads an `int` that is in range in half the instructions of PyO3's conversion, which does the rest.
#[inline(always)]
fn number<'a, 'py, T>(object: Borrowed<'a, 'py, PyAny>, what: &str) -> PyResult<T>
where
    T: TryFrom<c_long> + FromPyObject<'a, 'py, Error = PyErr>,
{
    if object.is_exact_instance_of::<PyInt>()
        // SAFETY: the object is alive. For an `int` this sets no exception, and gives -1 on overflow.
        && let value @ 0.. = unsafe { ffi::PyLong_AsLongAndOverflow(object.as_ptr(), &mut 0) }
        && let Ok(value) = T::try_from(value)
    {
        return Ok(value);
    }
    any_number(object, what)
}

#[inline(never)]
fn any_number<'a, 'py, T>(object: Borrowed<'a, 'py, PyAny>, what: &str) -> PyResult<T>
where
    T: FromPyObject<'a, 'py, Error = PyErr>,
{
    T::extract(object).map_err(|error| refuse(&object, what, error))
}

#[cold]
fn refuse(number: &Bound<'_, PyAny>, what: &str, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyOverflowError>(number.py()) {
        return error;
    }
    errors::invalid(number.py(), format!("{what} {number} is out of range: the wildcard is None"))
}
