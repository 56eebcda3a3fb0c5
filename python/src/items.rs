//! What the items of a buffer are: for choosing an operation, and for checking that an input, an
//! output and the other ranks agree.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};

use nearwire::op::{bf16, f16};
use nearwire::raw::ItemType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arrays::{self, Dtype};
use crate::buffer::Buffer;
use crate::gil::Guarded;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Real,
    Bool,
    Complex,
    /// A record of [`located`].
    Located,
    /// Only a callable can reduce these.
    Other,
}

#[derive(Clone, Copy)]
pub struct Items {
    pub class: Class,
    /// The number that an item is made of. Rust and C have no booleans, complex numbers or records
    /// of their own, and pass them as such numbers.
    pub numbers: ItemType,
    /// Tells apart the dtypes that have one kind and size. Zero for a native number, or if unknown.
    layout: u64,
}

/// Each of these is a foreign type of its own, in either kind of time or for a swapped number. All
/// other dtypes share the remaining ones, by their hashes.
const UNITS: [&str; 13] = ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];
const SWAPPED: [&str; 11] = ["i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"];
const LISTED: usize = 2 * UNITS.len() + SWAPPED.len();
/// How many dtypes are remembered, since looking into one takes longer than a short collective.
const REMEMBERED: usize = 8;

impl Items {
    pub const UNKNOWN: Self = Self { class: Class::Other, numbers: ItemType::UNKNOWN, layout: 0 };

    #[inline(always)]
    pub fn of(py: Python<'_>, buffer: &Buffer) -> PyResult<Self> {
        match Self::native(buffer.kind(py), buffer.memory.item()) {
            Some(items) => Ok(items),
            None => Self::of_any(py, buffer),
        }
    }

    /// The type that the other ranks compare with theirs.
    #[inline]
    pub fn shared(self) -> ItemType {
        if self.class == Class::Located { self.numbers.located() } else { self.numbers }
    }

    /// Whether `other` has the same dtype as `buffer`, whose items these are.
    #[inline(always)]
    pub fn are_also_in(self, py: Python<'_>, buffer: &Buffer, other: &Buffer) -> PyResult<bool> {
        let item = |it: &Buffer| (it.kind(py), it.memory.item());
        Ok(item(buffer) == item(other)
            && (self.layout == 0 || [0, self.layout].contains(&Self::of_any(py, other)?.layout)))
    }

    #[inline(always)]
    fn native(kind: u8, size: usize) -> Option<Self> {
        let (class, numbers) = match (kind, size) {
            (b'f', 8) => (Class::Real, ItemType::of::<f64>()),
            (b'f', 4) => (Class::Real, ItemType::of::<f32>()),
            (b'f', 2) => (Class::Real, ItemType::of::<f16>()),
            (b'i', 8) => (Class::Real, ItemType::of::<i64>()),
            (b'i', 4) => (Class::Real, ItemType::of::<i32>()),
            (b'i', 2) => (Class::Real, ItemType::of::<i16>()),
            (b'i', 1) => (Class::Real, ItemType::of::<i8>()),
            (b'u', 8) => (Class::Real, ItemType::of::<u64>()),
            (b'u', 4) => (Class::Real, ItemType::of::<u32>()),
            (b'u', 2) => (Class::Real, ItemType::of::<u16>()),
            (b'u', 1) => (Class::Real, ItemType::of::<u8>()),
            (b'b', 1) => (Class::Bool, ItemType::of::<u8>()),
            (b'c', 16) => (Class::Complex, ItemType::of::<f64>()),
            (b'c', 8) => (Class::Complex, ItemType::of::<f32>()),
            _ => return None,
        };
        Some(Self { class, numbers, layout: 0 })
    }

    #[inline(never)]
    fn of_any(py: Python<'_>, buffer: &Buffer) -> PyResult<Self> {
        type Known = Vec<(Py<PyArrayDescr>, Items)>;
        static KNOWN: Guarded<RefCell<Known>> = Guarded::new(RefCell::new(Vec::new()));
        let Some(dtype) = buffer.dtype(py) else { return Ok(Self::UNKNOWN) };
        if let Some((_, items)) = KNOWN.get(py).borrow().iter().find(|it| dtype.is(&it.0)) {
            return Ok(*items);
        }
        let items = Self::of_dtype(&dtype)?;
        let mut known = KNOWN.get(py).take();
        known.truncate(REMEMBERED - 1);
        known.insert(0, (dtype.unbind(), items));
        KNOWN.get(py).replace(known);
        Ok(items)
    }

    fn of_dtype(dtype: &Dtype<'_>) -> PyResult<Self> {
        let is_native = dtype.is_native_byteorder() != Some(false);
        if let Some(items) = Self::native(dtype.kind(), dtype.itemsize()).filter(|_| is_native) {
            return Ok(items);
        } else if let Some(names) = dtype.names() {
            return Self::of_record(dtype, &names);
        } else if dtype.has_subarray() {
            let inner = Self::of_dtype(&dtype.base())?;
            let layout = hash((inner.identity(), dtype.itemsize()));
            return Ok(Self { class: Class::Other, numbers: inner.shared(), layout });
        }
        // The types of other packages, such as ml_dtypes, differ only in their names.
        let (code, name) = (dtype.getattr("str")?.to_string(), dtype.getattr("name")?.to_string());
        let layout = hash((&code, &name));
        let time = |(nth, unit)| {
            ["M", "m"].map(|kind| format!("{kind}8[{unit}]")).into_iter().zip(2 * nth..)
        };
        let listed = match is_native {
            true => {
                UNITS.iter().enumerate().flat_map(time).find(|it| it.0 == code[1..]).map(|it| it.1)
            }
            false => {
                SWAPPED.iter().position(|&it| it == &code[1..]).map(|nth| 2 * UNITS.len() + nth)
            }
        };
        let (class, numbers) = match name.as_str() {
            "bfloat16" if is_native => (Class::Real, ItemType::of::<bf16>()),
            _ if name == "bytes8" || name.starts_with("void") => (Class::Other, ItemType::UNKNOWN),
            _ => (Class::Other, listed.map_or(hashed(layout), |nth| ItemType::foreign(nth as u8))),
        };
        Ok(Self { class, numbers, layout })
    }

    /// The names of the fields matter only to [`located`].
    fn of_record(dtype: &Dtype<'_>, names: &[String]) -> PyResult<Self> {
        let field = |name: &String| {
            let (field, offset) = dtype.get_field(name)?;
            Ok((Self::of_dtype(&field)?, offset))
        };
        let fields = names.iter().map(field).collect::<PyResult<Vec<_>>>()?;
        let layout = hash(fields.iter().map(|(it, at)| (it.identity(), at)).collect::<Vec<_>>());
        let (class, numbers) = match fields[..] {
            [(value, 0), (location, 8)]
                if names == ["value", "location"]
                    && (value.class, location.class) == (Class::Real, Class::Real)
                    && (location.numbers, dtype.itemsize()) == (ItemType::of::<i64>(), 16) =>
            {
                (Class::Located, value.numbers)
            }
            [(first, _), ..] if fields.iter().all(|it| it.0.shared() == first.shared()) => {
                (Class::Other, first.shared())
            }
            _ => (Class::Other, hashed(layout)),
        };
        Ok(Self { class, numbers, layout })
    }

    fn identity(self) -> (u8, ItemType, u64) {
        (self.class as u8, self.numbers, self.layout)
    }
}

/// FNV-1a. Unlike the standard library's hash, it is the same in every build.
fn hash(value: impl Hash) -> u64 {
    struct Fnv(u64);

    impl Hasher for Fnv {
        fn write(&mut self, bytes: &[u8]) {
            for &byte in bytes {
                self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            }
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    value.hash(&mut hasher);
    hasher.finish()
}

fn hashed(layout: u64) -> ItemType {
    let unlisted = u64::from(ItemType::FOREIGN_TYPES) - LISTED as u64;
    ItemType::foreign((LISTED as u64 + layout % unlisted) as u8)
}

/// The dtype that `"minloc"` and `"maxloc"` reduce: a `value` of type `dtype`, and an `int64` `location`.
#[pyfunction]
pub fn located<'py>(py: Python<'py>, dtype: &Bound<'py, PyAny>) -> PyResult<Dtype<'py>> {
    arrays::load_numpy(py)?;
    let value = PyArrayDescr::new(py, dtype)?;
    if Items::of_dtype(&value)?.class != Class::Real {
        let text = format!("{value} is no integer or floating-point number of up to 64 bits");
        return Err(PyTypeError::new_err(text));
    }
    let fields = vec![("value", value), ("location", numpy::dtype::<i64>(py))];
    Ok(py.get_type::<PyArrayDescr>().call1((fields, true))?.cast_into()?)
}
