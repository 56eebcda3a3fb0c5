//! A number with the place that it is from, for finding where a minimum or a maximum is.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::{Number, bf16, f16, is_nan};

/// A [`Number`] of up to 64 bits.
pub trait Locatable: Number {
    /// Fills the number up to 8 bytes.
    #[doc(hidden)]
    type Padding: Pod + Send + Sync;
}

macro_rules! locatable {
    ($($number:ty)*) => {$(
        impl Locatable for $number {
            type Padding = [u8; 8 - size_of::<$number>()];
        }
    )*};
}

locatable!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f16 bf16 f32 f64);

/// An item of [`minloc`] and [`maxloc`]. It is laid out as C's `struct { T value; int64_t location; }`.
///
/// ```
/// use nearwire::op::{self, Located};
///
/// # let mut ep = nearwire::Endpoint::from_env()?;
/// let rank = ep.rank().0;
/// let mut best = [Located::new(0.5 + f64::from(rank), rank.into())];
/// ep.allreduce(&ep.world(), &mut best, op::minloc)?;
/// assert_eq!((best[0].value, best[0].location), (0.5, 0));
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Located<T: Locatable> {
    /// What is compared.
    pub value: T,
    padding: T::Padding,
    /// A rank, an index or any other number.
    pub location: i64,
}

// SAFETY: all three fields are plain data.
unsafe impl<T: Locatable> Zeroable for Located<T> {}
// SAFETY: as above, and the first two fill 8 bytes, so the compiler adds no padding. `Number` is sealed.
unsafe impl<T: Locatable> Pod for Located<T> {}

impl<T: Locatable> Located<T> {
    /// `value`, which is at `location`.
    #[inline]
    pub fn new(value: T, location: i64) -> Self {
        Self { value, padding: Zeroable::zeroed(), location }
    }
}

impl<T: Locatable> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.value, self.location) == (other.value, other.location)
    }
}

impl<T: Locatable + fmt::Debug> fmt::Debug for Located<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut it = f.debug_struct("Located");
        it.field("value", &self.value).field("location", &self.location).finish()
    }
}

/// The one with the lesser value, or of two equal ones that with the lower location. A NaN wins.
#[inline(always)]
pub fn minloc<T: Locatable>(left: Located<T>, right: Located<T>) -> Located<T> {
    pick(left, right, |one, other| one < other)
}

/// The one with the greater value, or of two equal ones that with the lower location. A NaN wins.
#[inline(always)]
pub fn maxloc<T: Locatable>(left: Located<T>, right: Located<T>) -> Located<T> {
    pick(left, right, |one, other| one > other)
}

#[inline(always)]
fn pick<T: Locatable>(
    left: Located<T>,
    right: Located<T>,
    is_better: impl Fn(T, T) -> bool,
) -> Located<T> {
    let beats = |one: T, other: T| is_better(one, other) || is_nan(one) && !is_nan(other);
    let takes_right = beats(right.value, left.value)
        || !beats(left.value, right.value) && right.location < left.location;
    if takes_right { right } else { left }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_wins_and_a_tie_goes_to_the_lower_location_on_either_side() {
        let nan = f32::NAN;
        for (low, high, least, most) in
            [(1.0, 2.0, 3, 7), (2.0, 2.0, 3, 3), (1.0, nan, 7, 7), (nan, nan, 3, 3)]
        {
            let (low, high) = (Located::new(low, 3), Located::new(high, 7));
            for (left, right) in [(low, high), (high, low)] {
                assert_eq!(minloc(left, right).location, least);
                assert_eq!(maxloc(left, right).location, most);
            }
        }
    }
}
