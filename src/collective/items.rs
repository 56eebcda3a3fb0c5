//! Short names for a call's item type and operation, on which its members must agree.
//!
//! The numbers travel in every message, so they are the same in every language and binary. Zero is
//! for what a rank cannot name, such as a closure, and agrees with anything.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};

use crate::op::{self, Located, bf16, f16};

/// The type of a collective's items, as far as another rank can check it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ItemType(pub(super) u8);

/// What [`Located`] adds to a number's code.
const LOCATED: u8 = 16;
/// The first code of the types that a binding names.
const FOREIGN: u8 = 32;

impl ItemType {
    /// Agrees with every type.
    pub const UNKNOWN: Self = Self(0);
    /// How many [`foreign`](Self::foreign) types can be told apart.
    pub const FOREIGN_TYPES: u8 = u8::MAX - FOREIGN + 1;

    /// Numbers and [`Located`] numbers are known, and any other type is not.
    #[inline(always)]
    pub fn of<T: 'static>() -> Self {
        const WORD: u8 = usize::BITS.ilog2() as u8 - 2;
        macro_rules! codes {
            ($($number:ty = $code:expr),*) => {$(
                if TypeId::of::<T>() == TypeId::of::<$number>() {
                    return Self($code);
                } else if TypeId::of::<T>() == TypeId::of::<Located<$number>>() {
                    return Self($code).located();
                }
            )*};
        }
        codes!(i8 = 1, i16 = 2, i32 = 3, i64 = 4, isize = WORD);
        codes!(u8 = 5, u16 = 6, u32 = 7, u64 = 8, usize = 4 + WORD);
        codes!(f32 = 9, f64 = 10, f16 = 11, bf16 = 12);
        match TypeId::of::<T>() {
            it if it == TypeId::of::<i128>() => Self(13),
            it if it == TypeId::of::<u128>() => Self(14),
            _ => Self::UNKNOWN,
        }
    }

    /// The type of a [`Located`] number of this type. Of any other type, it is unknown.
    #[inline(always)]
    pub fn located(self) -> Self {
        if (1..LOCATED).contains(&self.0) { Self(self.0 + LOCATED) } else { Self::UNKNOWN }
    }

    /// A type that Rust and C do not have, by a number that a binding has chosen for it. Numbers wrap
    /// around at [`FOREIGN_TYPES`](Self::FOREIGN_TYPES).
    pub fn foreign(number: u8) -> Self {
        Self(FOREIGN + number % Self::FOREIGN_TYPES)
    }
}

/// The operations that every language has, each as in [`op`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is documented in `op`")]
pub enum Operator {
    /// Any other operation. It agrees with every one.
    Unknown,
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    /// The sum, divided by the number of members that it is from.
    Mean,
    MinLoc,
    MaxLoc,
}

impl Operator {
    /// Knows the functions of [`op`]. A closure may borrow, and so has no `TypeId`, which leaves the
    /// type's name. The comparisons are of constants, and are compiled away.
    #[inline(always)]
    pub(crate) fn of<F>(_: &F) -> Self {
        macro_rules! by_name {
            ($($function:ident => $operator:ident),*) => {$(
                let ours = std::any::type_name_of_val(&op::$function::<u8>).as_bytes();
                let path = &ours[..ours.len() - "u8>".len()];
                if type_name::<F>().as_bytes().starts_with(path) {
                    return Self::$operator;
                }
            )*};
        }
        by_name!(sum => Sum, product => Product, min => Min, max => Max);
        by_name!(and => And, or => Or, xor => Xor, minloc => MinLoc, maxloc => MaxLoc);
        Self::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_functions_of_op_and_numbers_are_known() {
        assert_eq!(Operator::of(&op::min::<f32>), Operator::Min);
        assert_eq!(Operator::of(&op::minloc::<f32>), Operator::MinLoc);
        assert_eq!(Operator::of(&|a: u8, b| op::sum(a, b)), Operator::Unknown);
        assert_eq!(Operator::of(&u8::max), Operator::Unknown);
        assert_eq!(ItemType::of::<usize>(), ItemType::of::<u64>());
        assert_eq!(ItemType::of::<isize>(), ItemType::of::<i64>());
        assert_eq!(ItemType::of::<[f64; 2]>(), ItemType::UNKNOWN);
    }
}
