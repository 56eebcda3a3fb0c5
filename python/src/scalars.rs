//! A scalar as the data of a collective, which then returns its result.

use nearwire::Rank;
use nearwire::raw::Operator;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyTuple, PyType};

use crate::items::located;

type Object<'py> = Bound<'py, PyAny>;

/// What a collective returns for a scalar that comes with no `out`.
#[derive(Clone, Copy, PartialEq)]
pub enum Returns {
    /// It needs an `out`.
    Nothing,
    One,
    OneAtRoot,
    OneAfterFirst,
    /// An array, with an item from each member.
    All,
    AllAtRoot,
}

impl Returns {
    /// The shape of this rank's result, if it has one.
    pub fn shape(self, group: &nearwire::Group, root: Rank) -> Option<Vec<u32>> {
        match self {
            Self::Nothing => None,
            Self::OneAtRoot | Self::AllAtRoot if group.rank() != root => None,
            Self::OneAfterFirst if group.rank() == Rank(0) => None,
            Self::One | Self::OneAtRoot | Self::OneAfterFirst => Some(vec![]),
            Self::All | Self::AllAtRoot => Some(vec![group.size()]),
        }
    }
}

pub struct Scalar<'py> {
    /// A copy of it, with no axes.
    pub array: Object<'py>,
    pub form: Form,
}

/// Whose scalar it was, so that the result is of the same sort.
#[derive(Clone, Copy)]
pub enum Form {
    Python,
    NumPy,
}

impl<'py> Scalar<'py> {
    /// Takes a number, a NumPy scalar, or for `"minloc"` and `"maxloc"` a value and its location.
    #[inline(never)]
    pub fn of(object: &Object<'py>, operator: Operator) -> PyResult<Option<Self>> {
        static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, array) = (object.py(), ARRAY.import(object.py(), "numpy", "array")?);
        let (dtype, form) = if is_numpy_scalar(object)? {
            (None, Form::NumPy)
        } else if object.is_instance_of::<PyInt>() && !object.is_instance_of::<PyBool>() {
            let is_mean = operator == Operator::Mean;
            (
                Some(if is_mean { numpy::dtype::<f64>(py) } else { numpy::dtype::<i64>(py) }),
                Form::Python,
            )
        } else if object.is_instance_of::<PyFloat>()
            || object.is_instance_of::<PyBool>()
            || object.is_instance_of::<PyComplex>()
        {
            (None, Form::Python)
        } else if let Ok(pair) = object.cast::<PyTuple>()
            && matches!(operator, Operator::MinLoc | Operator::MaxLoc)
            && pair.len() == 2
            && let Some(value) = Self::of(&pair.get_item(0)?, operator)?
        {
            pair.get_item(1)?.extract::<i64>()?;
            (Some(located(py, &value.array.getattr("dtype")?)?), Form::Python)
        } else {
            return Ok(None);
        };
        Ok(Some(Self { array: array.call1((object, dtype))?, form }))
    }

    /// An array of its dtype.
    pub fn zeros(&self, shape: Vec<u32>) -> PyResult<Object<'py>> {
        static ZEROS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.array.py();
        ZEROS
            .import(py, "numpy", "zeros")?
            .call1((shape, self.array.getattr(pyo3::intern!(py, "dtype"))?))
    }
}

fn is_numpy_scalar(object: &Object<'_>) -> PyResult<bool> {
    static GENERIC: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.get_type().is_subclass(GENERIC.import(object.py(), "numpy", "generic")?)
}

impl Form {
    /// The only item of `array`.
    pub fn item_of<'py>(self, array: &Object<'py>) -> PyResult<Object<'py>> {
        match self {
            Self::Python => array.call_method0(pyo3::intern!(array.py(), "item")),
            Self::NumPy => array.getattr(pyo3::intern!(array.py(), "flat"))?.get_item(0),
        }
    }
}

/// The output that a collective returns once it has finished: whole, or its only item in this form.
pub struct Returned(pub Py<PyAny>, pub Option<Form>);

impl Returned {
    pub fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let array = self.0.bind(py);
        self.1.map_or_else(|| Ok(array.clone()), |form| form.item_of(array))
    }
}
