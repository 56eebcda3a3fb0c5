//! The usual operations of a reduction. Any other function or closure serves as well.
//!
//! The mean is no function of two values, and has calls of its own, such as
//! [`allreduce_mean`](crate::Endpoint::allreduce_mean).
//!
//! ```
//! use nearwire::op;
//!
//! # let mut ep = nearwire::Endpoint::from_env()?;
//! let mut longest = [0.25 * f64::from(ep.rank().0 + 1)];
//! ep.allreduce(&ep.world(), &mut longest, op::max)?;
//! assert_eq!(longest, [0.25 * f64::from(ep.size())]);
//! # Ok::<(), nearwire::Error>(())
//! ```

mod located;

use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;
pub use half::{bf16, f16};
pub use located::{Locatable, Located, maxloc, minloc};

/// A primitive integer or floating-point number, or one of the `half` crate's.
pub trait Number: Pod + PartialOrd + sealed::Arithmetic {}

/// A floating-point [`Number`].
pub trait Float: Number + sealed::Division {}

mod sealed {
    pub trait Division {
        fn over(self, count: u32) -> Self;
    }

    pub trait Arithmetic {
        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
    }
}

macro_rules! numbers {
    ($plus:path, $times:path: $($number:ty)*) => {$(
        impl Number for $number {}

        impl sealed::Arithmetic for $number {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

numbers!(Self::wrapping_add, Self::wrapping_mul: u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
numbers!(std::ops::Add::add, std::ops::Mul::mul: f16 bf16 f32 f64);

macro_rules! floats {
    ($($float:ty: $over:expr,)*) => {$(
        impl Float for $float {}

        impl sealed::Division for $float {
            #[inline(always)]
            fn over(self, count: u32) -> Self {
                $over(self, count)
            }
        }
    )*};
}

// A 16-bit number cannot hold every count, so those divide as `f32`.
floats! {
    f16: |sum, count| f16::from_f32(f32::from(sum) / count as f32),
    bf16: |sum, count| bf16::from_f32(f32::from(sum) / count as f32),
    f32: |sum, count| sum / count as f32,
    f64: |sum, count| sum / f64::from(count),
}

/// Adds. Integers wrap around.
#[inline(always)]
pub fn sum<T: Number>(left: T, right: T) -> T {
    left.plus(right)
}

/// Multiplies. Integers wrap around.
#[inline(always)]
pub fn product<T: Number>(left: T, right: T) -> T {
    left.times(right)
}

/// The lesser, or the left one of two that are equal. A NaN wins, so that it is not lost.
#[inline(always)]
pub fn min<T: Number>(left: T, right: T) -> T {
    if right < left || is_nan(right) { right } else { left }
}

/// The greater, or the left one of two that are equal. A NaN wins, so that it is not lost.
#[inline(always)]
pub fn max<T: Number>(left: T, right: T) -> T {
    if right > left || is_nan(right) { right } else { left }
}

/// Bitwise and.
#[inline(always)]
pub fn and<T: BitAnd<Output = T>>(left: T, right: T) -> T {
    left & right
}

/// Bitwise or.
#[inline(always)]
pub fn or<T: BitOr<Output = T>>(left: T, right: T) -> T {
    left | right
}

/// Bitwise exclusive or.
#[inline(always)]
pub fn xor<T: BitXor<Output = T>>(left: T, right: T) -> T {
    left ^ right
}

#[inline(always)]
fn is_nan<T: PartialOrd>(number: T) -> bool {
    number.partial_cmp(&number).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap_and_a_nan_on_either_side_is_kept() {
        assert_eq!((sum(200u8, 100), product(i32::MAX, 2), sum(0.5, 2.0)), (44, -2, 2.5));
        assert_eq!((min(-1, 2), max(-1, 2), and(6, 3), or(6, 3), xor(6, 3)), (-1, 2, 2, 7, 5));
        for pick in [min::<f64>, max] {
            assert!(pick(f64::NAN, 1.0).is_nan() && pick(1.0, f64::NAN).is_nan());
        }
    }
}
