//! What can be sent from and received into: slices of plain data, and layouts over them.

#[cfg(feature = "ndarray")]
mod array;
mod copy;
mod growth;
mod layout;
mod memory;
mod region;

use bytemuck::Pod;

pub(crate) use copy::{LINE, LONG_COPY, copy};
pub(crate) use growth::push_prefaulted;
pub(crate) use layout::{Consume, Layout};
pub use layout::{Gather, Scatter, Strided};
pub use memory::Memory;
pub(crate) use region::{Allocate, Part, Region, adopt, allocate};

/// Memory that can be sent: a slice, array or vector of [`Pod`] items, a number, a [`Gather`] list
/// or a [`Strided`] layout.
///
/// Items that hold pointers or padding are not plain data:
///
/// ```compile_fail,E0277
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// ep.send(Rank(0), Tag(0), &[String::from("no")]);
/// ```
pub trait SendBuffer: sealed::Readable {}

/// Memory that can be received into: a slice, array or vector of [`Pod`] items, a number, a
/// [`Scatter`] list or a [`Strided`] layout over a mutable slice.
///
/// A vector is received into as the slice it currently is; it never grows.
///
/// ```compile_fail,E0277
/// # use nearwire::{Endpoint, Rank, Tag};
/// # let mut ep = Endpoint::from_env().unwrap();
/// ep.recv(Rank(0), Tag(0), &mut [true, false]); // not every byte is a `bool`
/// ```
pub trait RecvBuffer: sealed::Writable {}

impl<B: sealed::Readable + ?Sized> SendBuffer for B {}
impl<B: sealed::Writable + ?Sized> RecvBuffer for B {}

pub(crate) mod sealed {
    use super::Region;

    pub trait Readable {
        /// # Safety
        /// The region may only be read, and only while `self` stays borrowed.
        unsafe fn readable(&self) -> Region;
    }

    pub trait Writable {
        /// # Safety
        /// The region may only be used while `self` stays mutably borrowed.
        unsafe fn writable(&mut self) -> Region;
    }
}

/// Makes a buffer of a type that can be viewed as a slice.
macro_rules! contiguous {
    ([$($generics:tt)*] $buffer:ty, $shared:expr, $unique:expr) => {
        impl<$($generics)*> sealed::Readable for $buffer {
            #[inline]
            unsafe fn readable(&self) -> Region {
                // SAFETY: the caller's promise is the one that `of` asks for.
                unsafe { Region::of($shared(self)) }
            }
        }

        impl<$($generics)*> sealed::Writable for $buffer {
            #[inline]
            unsafe fn writable(&mut self) -> Region {
                // SAFETY: the caller's promise is the one that `of_mut` asks for.
                unsafe { Region::of_mut(std::ptr::from_mut::<[_]>($unique(self))) }
            }
        }
    };
    ($($number:ty)*) => {
        $(contiguous!([] $number, std::slice::from_ref, std::slice::from_mut);)*
    };
}

contiguous!([T: Pod] [T], std::convert::identity, std::convert::identity);
contiguous!([T: Pod, const N: usize] [T; N], <[T; N]>::as_slice, <[T; N]>::as_mut_slice);
contiguous!([T: Pod] Vec<T>, Vec::as_slice, Vec::as_mut_slice);
contiguous!([T: Pod] Box<[T]>, Box::as_ref, Box::as_mut);
contiguous!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

impl<B: sealed::Readable + ?Sized> sealed::Readable for &B {
    #[inline]
    unsafe fn readable(&self) -> Region {
        // SAFETY: the referent stays borrowed for as long as the reference does.
        unsafe { B::readable(self) }
    }
}
