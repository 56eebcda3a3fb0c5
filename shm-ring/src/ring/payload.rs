//! What a ring can carry: one plain-data item, or a slice of them.
#![forbid(unsafe_code)]

use bytemuck::Pod;

/// The type of a message: `T` or `[T]`, where `T` is [`Pod`]. Byte messages are `[u8]`.
///
/// `T` must not be empty, nor aligned to more than 4,096 bytes; either is an error at compile time.
pub trait Payload: Bytes {}

impl<T: Pod> Payload for T {}
impl<T: Pod> Payload for [T] {}

/// Conversions to and from bytes. Not exported, so no other crate can implement it.
pub trait Bytes: 'static {
    const ITEM_SIZE: usize;
    const ITEM_ALIGN: usize;
    const IS_SLICE: bool;

    fn to_bytes(&self) -> &[u8];
    fn view(bytes: &[u8]) -> &Self;
    fn view_mut(bytes: &mut [u8]) -> &mut Self;
}

const fn item_size<T>() -> usize {
    assert!(size_of::<T>() > 0, "an item of a ring cannot be empty");
    assert!(align_of::<T>() <= 4096, "an item of a ring cannot be aligned to more than a page");
    size_of::<T>()
}

impl<T: Pod> Bytes for T {
    const ITEM_SIZE: usize = item_size::<T>();
    const ITEM_ALIGN: usize = align_of::<T>();
    const IS_SLICE: bool = false;

    #[inline]
    fn to_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    #[inline]
    fn view(bytes: &[u8]) -> &Self {
        bytemuck::from_bytes(bytes)
    }

    #[inline]
    fn view_mut(bytes: &mut [u8]) -> &mut Self {
        bytemuck::from_bytes_mut(bytes)
    }
}

impl<T: Pod> Bytes for [T] {
    const ITEM_SIZE: usize = item_size::<T>();
    const ITEM_ALIGN: usize = align_of::<T>();
    const IS_SLICE: bool = true;

    #[inline]
    fn to_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    #[inline]
    fn view(bytes: &[u8]) -> &Self {
        bytemuck::cast_slice(bytes)
    }

    #[inline]
    fn view_mut(bytes: &mut [u8]) -> &mut Self {
        bytemuck::cast_slice_mut(bytes)
    }
}
