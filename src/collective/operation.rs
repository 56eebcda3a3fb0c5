//! A reduction's operation as a value, and the table of those that C and Python choose by name.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;

use super::items::{ItemType, Operator};
use crate::engine::schedule::{Combine, Itemwise, Operands};
use crate::op::{self, Float, Locatable, Number, bf16, f16};

/// The operation of a reduction, with the type of its items erased.
#[derive(Clone, Copy)]
pub struct Operation {
    pub(crate) combine: Option<&'static (dyn Combine + Sync)>,
    pub(crate) items: ItemType,
    pub(crate) operator: Operator,
}

impl Operation {
    /// Stands for the function that is given to
    /// [`collective_combining`](crate::Endpoint::collective_combining). Other calls refuse it.
    pub const CALLERS: Self =
        Self { combine: None, items: ItemType::UNKNOWN, operator: Operator::Unknown };

    /// `combine` is a function, or a closure that captures nothing.
    #[inline(always)]
    pub fn new<T: Pod, F: Fn(T, T) -> T + Sync + 'static>(combine: F) -> Self {
        const { assert!(size_of::<F>() == 0, "a box of it must take no memory") };
        let (items, operator) = (ItemType::of::<T>(), Operator::of(&combine));
        Self { combine: Some(Box::leak(Box::new(Itemwise::new(combine)))), items, operator }
    }

    /// `operator` on numbers of up to 64 bits, if they have it. The items of `MinLoc` and `MaxLoc` are
    /// [`Located`](op::Located) ones.
    #[inline(always)]
    pub fn built_in(numbers: ItemType, operator: Operator) -> Option<Self> {
        macro_rules! by_type {
            ($($table:ident: $($number:ty)*;)*) => {$($(
                if numbers == ItemType::of::<$number>() {
                    return $table::<$number>(operator);
                }
            )*)*};
        }
        by_type! {
            of_floats: f64 f32 f16 bf16;
            of_integers: i64 i32 i16 i8 u64 u32 u16 u8;
        }
        None
    }
}

#[inline(always)]
fn of_numbers<T: Locatable>(operator: Operator) -> Option<Operation> {
    Some(match operator {
        Operator::Sum => Operation::new(op::sum::<T>),
        Operator::Product => Operation::new(op::product::<T>),
        Operator::Min => Operation::new(op::min::<T>),
        Operator::Max => Operation::new(op::max::<T>),
        Operator::MinLoc => Operation::new(op::minloc::<T>),
        Operator::MaxLoc => Operation::new(op::maxloc::<T>),
        _ => return None,
    })
}

#[inline(always)]
fn of_floats<T: Locatable + Float>(operator: Operator) -> Option<Operation> {
    match operator {
        Operator::Mean => {
            Some(Operation { combine: Some(mean::<T>()), items: ItemType::of::<T>(), operator })
        }
        _ => of_numbers::<T>(operator),
    }
}

#[inline(always)]
fn of_integers<T>(operator: Operator) -> Option<Operation>
where
    T: Locatable + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
{
    match operator {
        Operator::And => Some(Operation::new(op::and::<T>)),
        Operator::Or => Some(Operation::new(op::or::<T>)),
        Operator::Xor => Some(Operation::new(op::xor::<T>)),
        _ => of_numbers::<T>(operator),
    }
}

/// The operation of a call whose operator is `Mean`.
pub(crate) fn mean<T: Float>() -> &'static (dyn Combine + Sync) {
    &const { Mean::<T>(PhantomData) }
}

struct Mean<T: Number>(PhantomData<fn(T) -> T>);

impl<T: Float> Combine for Mean<T> {
    fn item(&self) -> usize {
        size_of::<T>()
    }

    unsafe fn combine(&self, operands: Operands) {
        // SAFETY: the caller's promise.
        unsafe { Itemwise::new(op::sum::<T>).combine(operands) }
    }

    fn divide(&self, sums: &mut [u8], count: u32) {
        for bytes in sums.chunks_exact_mut(size_of::<T>()) {
            let mean = bytemuck::pod_read_unaligned::<T>(bytes).over(count);
            bytes.copy_from_slice(bytemuck::bytes_of(&mean));
        }
    }
}
