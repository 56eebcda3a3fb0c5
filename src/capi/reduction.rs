//! How C names the items and the operation of a reduction.

use std::ffi::c_void;

use super::result::required;
use crate::collective::Extra;
use crate::engine::schedule::{Combine, Itemwise, Operands};
use crate::op::{self, Number};
use crate::{Error, Result};

/// The types of the items of a reduction.
pub const NW_INT8: u32 = 1;
pub const NW_INT16: u32 = 2;
pub const NW_INT32: u32 = 3;
pub const NW_INT64: u32 = 4;
pub const NW_UINT8: u32 = 5;
pub const NW_UINT16: u32 = 6;
pub const NW_UINT32: u32 = 7;
pub const NW_UINT64: u32 = 8;
pub const NW_FLOAT: u32 = 9;
pub const NW_DOUBLE: u32 = 10;

/// The operations of a reduction. Integers wrap around, and a NaN wins a minimum or a maximum. The
/// last three are bitwise, and only for integers.
pub const NW_SUM: u32 = 101;
pub const NW_PRODUCT: u32 = 102;
pub const NW_MIN: u32 = 103;
pub const NW_MAX: u32 = 104;
pub const NW_AND: u32 = 105;
pub const NW_OR: u32 = 106;
pub const NW_XOR: u32 = 107;

/// How to combine items: `{.type = NW_DOUBLE, .op = NW_SUM}`, or a function of your own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct nw_reduction {
    /// `NW_INT32` or another type.
    pub r#type: u32,
    /// `NW_SUM` or another operation.
    pub op: u32,
    /// If not null, it takes their place. It sets `into[n]` to `left[n]` combined with `right[n]`, for
    /// `count` items. `into` may be either operand, and the lower ranks' is the left. It should be
    /// associative, may run on any thread that polls, and must not call nearwire.
    pub combine: Option<
        unsafe extern "C" fn(
            argument: *mut c_void,
            left: *const c_void,
            right: *const c_void,
            into: *mut c_void,
            count: usize,
        ),
    >,
    /// The size in bytes of an item of `combine`, which may need an alignment of up to 16.
    pub item: usize,
    /// Passed to `combine`.
    pub argument: *mut c_void,
}

type BuiltIn = &'static dyn Combine;

/// The operation, which any thread may use, and the size of its items.
#[inline(always)]
pub(super) fn operation(reduction: Option<&nw_reduction>) -> Result<(Extra<'static>, usize)> {
    let it = required(reduction, "reduction")?;
    match (it.combine, built_in(it)) {
        (None, Some(found)) => Ok((Extra::Operation(found), found.item())),
        (Some(_), _) if it.item > 0 => {
            Ok((Extra::OwnedOperation(Box::new(Callback(*it))), it.item))
        }
        _ => Err(Error::invalid(
            "a reduction needs a type and an operation on that, or a function and its item's size",
        )),
    }
}

#[inline]
fn built_in(it: &nw_reduction) -> Option<BuiltIn> {
    match it.r#type {
        NW_INT8 => arithmetic::<i8>(it.op).or_else(|| bitwise::<u8>(it.op)),
        NW_INT16 => arithmetic::<i16>(it.op).or_else(|| bitwise::<u16>(it.op)),
        NW_INT32 => arithmetic::<i32>(it.op).or_else(|| bitwise::<u32>(it.op)),
        NW_INT64 => arithmetic::<i64>(it.op).or_else(|| bitwise::<u64>(it.op)),
        NW_UINT8 => arithmetic::<u8>(it.op).or_else(|| bitwise::<u8>(it.op)),
        NW_UINT16 => arithmetic::<u16>(it.op).or_else(|| bitwise::<u16>(it.op)),
        NW_UINT32 => arithmetic::<u32>(it.op).or_else(|| bitwise::<u32>(it.op)),
        NW_UINT64 => arithmetic::<u64>(it.op).or_else(|| bitwise::<u64>(it.op)),
        NW_FLOAT => arithmetic::<f32>(it.op),
        NW_DOUBLE => arithmetic::<f64>(it.op),
        _ => None,
    }
}

fn arithmetic<T: Number>(op: u32) -> Option<BuiltIn> {
    Some(match op {
        NW_SUM => &const { Itemwise::new(op::sum::<T>) },
        NW_PRODUCT => &const { Itemwise::new(op::product::<T>) },
        NW_MIN => &const { Itemwise::new(op::min::<T>) },
        NW_MAX => &const { Itemwise::new(op::max::<T>) },
        _ => return None,
    })
}

fn bitwise<T>(op: u32) -> Option<BuiltIn>
where
    T: Number
        + std::ops::BitAnd<Output = T>
        + std::ops::BitOr<Output = T>
        + std::ops::BitXor<Output = T>,
{
    Some(match op {
        NW_AND => &const { Itemwise::new(op::and::<T>) },
        NW_OR => &const { Itemwise::new(op::or::<T>) },
        NW_XOR => &const { Itemwise::new(op::xor::<T>) },
        _ => return None,
    })
}

struct Callback(nw_reduction);

// SAFETY: the header says that the function may run on any thread.
unsafe impl Send for Callback {}

impl Combine for Callback {
    fn item(&self) -> usize {
        self.0.item
    }

    unsafe fn combine(&self, Operands { left, right, into, len }: Operands) {
        let (nw_reduction { combine, item, argument, .. }, mut copies) =
            (self.0, [const { Vec::new() }; 2]);
        // A message may lie anywhere in its ring, but the caller's buffers and the scratch are aligned.
        let align = |operand: *const u8, copy: &mut Vec<u128>| {
            if operand.addr().is_multiple_of(1 << item.trailing_zeros().min(4)) || operand == into {
                return operand.cast::<c_void>();
            }
            copy.resize(len.div_ceil(size_of::<u128>()), 0);
            // SAFETY: both have `len` bytes.
            unsafe { operand.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), len) };
            copy.as_ptr().cast()
        };
        let (left, right) = (align(left, &mut copies[0]), align(right, &mut copies[1]));
        if let Some(combine) = combine.filter(|_| len > 0) {
            // SAFETY: the caller's promise is what the header tells the function.
            unsafe { combine(argument, left, right, into.cast(), len / item) }
        }
    }
}
