//! How C names the items and the operation of a reduction.

use std::ffi::c_void;

use super::result::required;
use crate::collective::{Extra, ItemType, Operation, Operator};
use crate::engine::schedule::{Combine, Operands};
use crate::op::{bf16, f16};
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
/// IEEE 754's binary16.
pub const NW_FLOAT16: u32 = 11;
/// The upper half of a `float`.
pub const NW_BFLOAT16: u32 = 12;

/// The operations of a reduction. Integers wrap around, and a NaN wins a minimum or a maximum.
/// `NW_AND`, `NW_OR` and `NW_XOR` are bitwise, and only for integers.
pub const NW_SUM: u32 = 101;
pub const NW_PRODUCT: u32 = 102;
pub const NW_MIN: u32 = 103;
pub const NW_MAX: u32 = 104;
pub const NW_AND: u32 = 105;
pub const NW_OR: u32 = 106;
pub const NW_XOR: u32 = 107;
/// The sum, divided by the number of members that it is from. Only for floating-point types.
pub const NW_MEAN: u32 = 108;
/// The least and the greatest value, each with its location, which is the lowest if there are several.
/// An item is a `struct { TYPE value; int64_t location; }`.
pub const NW_MINLOC: u32 = 109;
pub const NW_MAXLOC: u32 = 110;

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

/// The operation, which any thread may use, the size of its items, and the names of both.
#[inline(always)]
pub(super) fn operation(
    reduction: Option<&nw_reduction>,
) -> Result<(Extra<'static>, usize, (ItemType, Operator))> {
    let it = required(reduction, "reduction")?;
    match (it.combine, Operation::built_in(numbers(it.r#type), operator(it.op))) {
        (None, Some(Operation { combine: Some(found), items, operator })) => {
            Ok((Extra::Operation(found), found.item(), (items, operator)))
        }
        (Some(_), _) if it.item > 0 => {
            let unknown = (ItemType::UNKNOWN, Operator::Unknown);
            Ok((Extra::OwnedOperation(Box::new(Callback(*it))), it.item, unknown))
        }
        _ => Err(Error::invalid(
            "a reduction needs a type and an operation on that, or a function and its item's size",
        )),
    }
}

#[inline(always)]
fn numbers(r#type: u32) -> ItemType {
    match r#type {
        NW_INT8 => ItemType::of::<i8>(),
        NW_INT16 => ItemType::of::<i16>(),
        NW_INT32 => ItemType::of::<i32>(),
        NW_INT64 => ItemType::of::<i64>(),
        NW_UINT8 => ItemType::of::<u8>(),
        NW_UINT16 => ItemType::of::<u16>(),
        NW_UINT32 => ItemType::of::<u32>(),
        NW_UINT64 => ItemType::of::<u64>(),
        NW_FLOAT => ItemType::of::<f32>(),
        NW_DOUBLE => ItemType::of::<f64>(),
        NW_FLOAT16 => ItemType::of::<f16>(),
        NW_BFLOAT16 => ItemType::of::<bf16>(),
        _ => ItemType::UNKNOWN,
    }
}

#[inline(always)]
fn operator(op: u32) -> Operator {
    match op {
        NW_SUM => Operator::Sum,
        NW_PRODUCT => Operator::Product,
        NW_MIN => Operator::Min,
        NW_MAX => Operator::Max,
        NW_AND => Operator::And,
        NW_OR => Operator::Or,
        NW_XOR => Operator::Xor,
        NW_MEAN => Operator::Mean,
        NW_MINLOC => Operator::MinLoc,
        NW_MAXLOC => Operator::MaxLoc,
        _ => Operator::Unknown,
    }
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
