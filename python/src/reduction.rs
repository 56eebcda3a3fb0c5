//! Chooses a reduction's operation by its name and the array's type.

use nearwire::op;
use nearwire::raw::Operation;
use numpy::{Complex32, Complex64};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::errors;

/// The operation called `name` on the items of `data`.
#[inline]
pub fn operation(py: Python<'_>, name: &str, data: &Buffer) -> PyResult<Operation> {
    macro_rules! by_name {
        ($item:ty: $($name:ident)*) => {
            match name {
                $(stringify!($name) => Some(Operation::new(op::$name::<$item>)),)*
                _ => None,
            }
        };
    }
    macro_rules! integer {
        ($item:ty) => { by_name!($item: sum product min max and or xor) };
    }
    macro_rules! complex {
        ($complex:ty, $part:ty) => {
            match name {
                "sum" => Some(Operation::new(op::sum::<$part>)),
                "product" => Some(Operation::new(|[a, b]: [$part; 2], [c, d]| {
                    let product = <$complex>::new(a, b) * <$complex>::new(c, d);
                    [product.re, product.im]
                })),
                _ => None,
            }
        };
    }
    let found = match (data.kind(py), data.memory.item()) {
        (b'f', 8) => by_name!(f64: sum product min max),
        (b'f', 4) => by_name!(f32: sum product min max),
        (b'i', 8) => integer!(i64),
        (b'i', 4) => integer!(i32),
        (b'i', 2) => integer!(i16),
        (b'i', 1) => integer!(i8),
        (b'u', 8) => integer!(u64),
        (b'u', 4) => integer!(u32),
        (b'u', 2) => integer!(u16),
        (b'u', 1) => integer!(u8),
        (b'b', 1) => by_name!(u8: min max and or xor),
        (b'c', 16) => complex!(Complex64, f64),
        (b'c', 8) => complex!(Complex32, f32),
        _ => None,
    };
    found.ok_or_else(|| refuse(py, name))
}

#[cold]
fn refuse(py: Python<'_>, name: &str) -> PyErr {
    const NAMES: [&str; 7] = ["sum", "product", "min", "max", "and", "or", "xor"];
    if !NAMES.contains(&name) {
        return errors::invalid(
            py,
            format!("there is no operation {name:?}: use one of {NAMES:?}"),
        );
    }
    PyTypeError::new_err(format!(
        "{name:?} cannot reduce this array. In native byte order, integers take every operation; \
         float32 and float64 sum, product, min and max; complex numbers sum and product; and \
         booleans min, max, and, or and xor"
    ))
}
