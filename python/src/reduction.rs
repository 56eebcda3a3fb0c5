//! A reduction's operation: chosen by its name and the array's type, or a callable.

use nearwire::raw::{ItemType, Operation, Operator};
use numpy::{Complex32, Complex64, PyArrayDescrMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp::Eq;
use pyo3::types::{PyBytes, PyString};

use crate::arrays::{self, Contents, Dtype, Message, Storage};
use crate::buffer::Access;
use crate::errors;
use crate::items::{Class, Items};
use crate::operands::Operands;
use crate::scalars::Form;

type Object<'py> = Bound<'py, PyAny>;

macro_rules! names {
    ($($name:literal => $operator:ident),*) => {
        const NAMES: &[(&str, Operator)] = &[$(($name, Operator::$operator)),*];

        #[inline(always)]
        fn operator(name: &str) -> Option<Operator> {
            match name {
                $($name => Some(Operator::$operator),)*
                _ => None,
            }
        }
    };
}

names!(
    "sum" => Sum, "product" => Product, "mean" => Mean, "min" => Min, "max" => Max,
    "minloc" => MinLoc, "maxloc" => MaxLoc, "and" => And, "or" => Or, "xor" => Xor
);

/// The argument `op`.
#[derive(Clone, Copy)]
pub enum Op<'a, 'py> {
    Named(Operator),
    Callable(Borrowed<'a, 'py, PyAny>),
}

impl<'a, 'py> FromPyObject<'a, 'py> for Op<'a, 'py> {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        match object.cast::<PyString>() {
            Ok(name) => operator(name.to_str()?).map(Self::Named).ok_or_else(|| unknown(&object)),
            Err(_) if object.is_callable() => Ok(Self::Callable(object)),
            Err(_) => Err(PyTypeError::new_err("an operation is a name or a callable")),
        }
    }
}

impl Op<'_, '_> {
    pub const SUM: Self = Self::Named(Operator::Sum);

    pub fn operator(self) -> Operator {
        if let Self::Named(operator) = self { operator } else { Operator::Unknown }
    }

    /// This operation on `items`.
    #[inline(always)]
    pub fn on(self, items: Items) -> PyResult<Operation> {
        use Operator::*;
        let Self::Named(operator) = self else { return Ok(Operation::CALLERS) };
        macro_rules! product {
            ($complex:ty, $part:ty) => {
                Operation::new(|[a, b]: [$part; 2], [c, d]| {
                    let product = <$complex>::new(a, b) * <$complex>::new(c, d);
                    [product.re, product.im]
                })
            };
        }
        let has_it = match (items.class, operator) {
            (class, MinLoc | MaxLoc) => class == Class::Located,
            (Class::Real, _) | (Class::Complex, Sum | Mean) => true,
            (Class::Bool, Min | Max | And | Or | Xor) => true,
            (Class::Complex, Product) if items.numbers == ItemType::of::<f64>() => {
                return Ok(product!(Complex64, f64));
            }
            (Class::Complex, Product) => return Ok(product!(Complex32, f32)),
            _ => false,
        };
        let found = if has_it { Operation::built_in(items.numbers, operator) } else { None };
        found.ok_or_else(|| unsuitable(operator))
    }
}

/// Gives the function that applies `callable` to parts of `operands`. With a `form`, those stand for
/// scalars.
#[cold]
pub fn applying<'py>(
    callable: &Object<'py>,
    operands: &Operands,
    form: Option<Form>,
) -> PyResult<impl Fn([&[u8]; 2]) -> PyResult<Vec<u8>> + use<'py>> {
    let (callable, data) = (callable.clone(), operands.input.as_ref().or(operands.output.as_ref()));
    let dtype = data.and_then(|it| it.buffer.dtype(callable.py())).filter(|it| it.itemsize() > 0);
    let text = "a callable can only reduce a NumPy array, or a buffer of numbers";
    let dtype = dtype.ok_or_else(|| PyTypeError::new_err(text))?;
    Ok(move |operands: [&[u8]; 2]| apply(&callable, &dtype, operands, form))
}

/// Calls `callable` with copies of two operands, which it may keep, and gives its result's bytes.
fn apply<'py>(
    callable: &Object<'py>,
    dtype: &Dtype<'py>,
    operands: [&[u8]; 2],
    form: Option<Form>,
) -> PyResult<Vec<u8>> {
    let (py, count) = (callable.py(), operands[0].len() / dtype.itemsize());
    let [left, right] = operands.map(|bytes| {
        let mut copy = bytes.to_vec();
        let first = copy.as_mut_ptr();
        let storage = Bound::new(py, Storage(Contents::Bytes(Message::new(copy))))?;
        // SAFETY: the storage owns `count` items there, which only this array uses.
        let array =
            unsafe { arrays::over(&storage, (first, Access::Write), &[count], dtype.clone()) }?;
        form.map_or(Ok(array.clone()), |form| form.item_of(&array))
    });
    let (numpy, mut result) = (py.import("numpy")?, callable.call1((left?, right?))?);
    if form.is_some() && dtype.has_fields() {
        result = numpy.call_method1("array", (result, dtype))?;
    }
    let shape: Vec<usize> = numpy.call_method1("shape", (&result,))?.extract()?;
    if shape != form.map_or(vec![count], |_| vec![]) {
        return Err(errors::invalid(
            py,
            format!(
                "the operation must give one result for each of {count} items, and gave the shape {shape:?}"
            ),
        ));
    }
    let converted = numpy.call_method1("zeros", (count, dtype))?;
    numpy.call_method1("copyto", (&converted, &result))?;
    // Floats are rounded, but `copyto` would also wrap an integer and cut a string short.
    if b"iuSU".contains(&dtype.kind())
        && !numpy.call_method1("all", (converted.rich_compare(result, Eq)?,))?.is_truthy()?
    {
        return Err(errors::invalid(py, format!("the operation's result does not fit in {dtype}")));
    }
    Ok(converted.call_method0("tobytes")?.cast::<PyBytes>()?.as_bytes().to_vec())
}

#[cold]
fn unknown(name: &Object<'_>) -> PyErr {
    let names: Vec<_> = NAMES.iter().map(|it| it.0).collect();
    errors::invalid(
        name.py(),
        format!("there is no operation \"{name}\": use one of {names:?}, or a callable"),
    )
}

#[cold]
fn unsuitable(operator: Operator) -> PyErr {
    let name = NAMES.iter().find(|it| it.1 == operator).map_or("", |it| it.0);
    PyTypeError::new_err(format!(
        "{name:?} cannot reduce this array. In native byte order, integers take sum, product, min, \
         max, and, or and xor; floats of up to 64 bits sum, product, mean, min and max; complex \
         numbers sum, product and mean; booleans min, max, and, or and xor; and the records of \
         nearwire.located minloc and maxloc"
    ))
}
