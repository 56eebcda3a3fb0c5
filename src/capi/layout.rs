//! Messages whose bytes are not contiguous. The operation keeps its own copy of the description.

use std::ffi::c_void;

use super::envelope::{array, nw_address, nw_match};
use super::handle::nw_endpoint;
use super::request::{Report, nw_request, start_recv, start_send};
use super::result::{nw_result, required};
use crate::buffer::{Consume, Layout, Region};
use crate::{Error, Result};

/// Some contiguous bytes.
#[repr(C)]
pub struct nw_piece {
    /// The first of them.
    pub base: *mut c_void,
    /// How many there are.
    pub len: usize,
}

/// One dimension of a strided layout.
#[repr(C)]
pub struct nw_stride {
    /// How many times the dimensions inside it are repeated.
    pub count: usize,
    /// The distance between repeats, in bytes.
    pub step: usize,
}

/// Memory that is not contiguous. The other side of a message may use any layout.
#[repr(C)]
pub struct nw_layout {
    /// The pieces of the message in turn; or with strides, the one piece that holds every block.
    pub pieces: *const nw_piece,
    /// How many pieces there are.
    pub piece_count: usize,
    /// With strides, the length in bytes of each block. The first is at the start of the piece.
    pub block: usize,
    /// How the block is repeated, the innermost dimension first.
    pub strides: *const nw_stride,
    /// From 0 to 4.
    pub stride_count: usize,
}

/// Memory that only the caller can find its way in. It is packed and unpacked in pieces, straight
/// into and out of the transport's memory, during any call on the endpoint.
#[repr(C)]
pub struct nw_packer {
    /// The length of the message, or the capacity of a receive.
    pub len: usize,
    /// Passed to `copy`.
    pub user: *mut c_void,
    /// For a send, fills `bytes` with the `len` bytes from position `at` of the message. For a
    /// receive, stores them, and leaves `bytes` unchanged. Pieces come in order, but a send may go
    /// back. It must not use the endpoint.
    pub copy:
        Option<unsafe extern "C" fn(user: *mut c_void, at: usize, bytes: *mut c_void, len: usize)>,
}

/// As `nw_start_send`, from the memory that `layout` describes. The description is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_send_layout(
    endpoint: nw_endpoint,
    to: nw_address,
    layout: Option<&nw_layout>,
    flags: u32,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let (payload, kept) = unsafe { required(layout, "layout")?.region() }?;
        start_send(handle, to, payload, flags, Report::new(user, request, Some(kept))?)
    })
}

/// As `nw_start_recv`, into the memory that `layout` describes. The description is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_recv_layout(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    layout: Option<&nw_layout>,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller leaves the bytes alone until the operation has finished.
        let (buffer, kept) = unsafe { required(layout, "layout")?.region() }?;
        start_recv(handle, from, buffer, Report::new(user, request, Some(kept))?)
    })
}

/// As `nw_start_send`, from a packer, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_send_packer(
    endpoint: nw_endpoint,
    to: nw_address,
    packer: Option<&nw_packer>,
    flags: u32,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller's function works until the operation has finished.
        let (payload, kept) = unsafe { required(packer, "packer")?.region() }?;
        start_send(handle, to, payload, flags, Report::new(user, request, Some(kept))?)
    })
}

/// As `nw_start_recv`, into a packer, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_start_recv_packer(
    endpoint: nw_endpoint,
    from: Option<&nw_match>,
    packer: Option<&nw_packer>,
    user: *mut c_void,
    request: Option<&mut nw_request>,
) -> nw_result {
    endpoint.enter(|handle| {
        // SAFETY: the caller's function works until the operation has finished.
        let (buffer, kept) = unsafe { required(packer, "packer")?.region() }?;
        start_recv(handle, from, buffer, Report::new(user, request, Some(kept))?)
    })
}

impl nw_packer {
    /// # Safety
    /// The region is used only while the function works, and the other half of the pair is kept.
    unsafe fn region(&self) -> Result<(Region, Box<dyn Send>)> {
        let mut packer = vec![Packer { user: self.user, copy: required(self.copy, "copy")? }];
        let layout = Layout::Consumer { len: self.len, consumer: packer.as_mut_ptr() };
        // SAFETY: the caller's promise.
        unsafe { keep(layout, packer) }
    }
}

struct Packer {
    user: *mut c_void,
    copy: unsafe extern "C" fn(user: *mut c_void, at: usize, bytes: *mut c_void, len: usize),
}

// SAFETY: the header says that any call on the endpoint, and so any of its threads, may come here.
unsafe impl Send for Packer {}

impl Consume for Packer {
    fn consume(&mut self, at: usize, bytes: &[u8]) {
        // SAFETY: a receive's function only reads the bytes.
        unsafe { (self.copy)(self.user, at, bytes.as_ptr().cast_mut().cast(), bytes.len()) }
    }

    fn produce(&mut self, at: usize, out: &mut [u8]) {
        // SAFETY: `out` is exclusive, and has that length.
        unsafe { (self.copy)(self.user, at, out.as_mut_ptr().cast(), out.len()) }
    }
}

impl nw_layout {
    /// # Safety
    /// The arrays have their stated lengths. The region is used only while the memory described
    /// is valid, and the other half of the pair is kept.
    unsafe fn region(&self) -> Result<(Region, Box<dyn Send>)> {
        // SAFETY: the caller's promise.
        let pieces = unsafe { &*array(self.pieces, self.piece_count, "pieces")? };
        // SAFETY: the caller's promise.
        let strides = unsafe { &*array(self.strides, self.stride_count, "strides")? };
        // SAFETY: the caller's promise.
        unsafe { keep(describe(pieces, self.block, strides)?, ()) }
    }
}

/// # Safety
/// The region is used only while the memory described is valid, and the other half of the pair
/// is kept.
unsafe fn keep(layout: Layout, also: impl Send + 'static) -> Result<(Region, Box<dyn Send>)> {
    isize::try_from(layout.len()).map_err(|_| too_long())?;
    // Unlike a box, a vector can move without disturbing pointers to its contents.
    let layout = vec![layout];
    // SAFETY: the caller's promise.
    Ok((unsafe { Region::laid_out(&layout[0], 1) }, Box::new((layout, also))))
}

fn describe(pieces: &[nw_piece], block: usize, strides: &[nw_stride]) -> Result<Layout> {
    let bytes = |piece: &nw_piece| array(piece.base.cast::<u8>(), piece.len, "base");
    match (pieces, strides) {
        (_, []) => pieces.iter().try_fold(Layout::default(), |mut layout, piece| {
            layout.len().checked_add(piece.len).ok_or_else(too_long)?;
            layout.push(bytes(piece)?);
            Ok(layout)
        }),
        ([piece], _) => {
            let repeats: Vec<_> = strides.iter().map(|it| (it.count, it.step)).collect();
            Layout::strided(bytes(piece)?, block, &repeats)
        }
        _ => Err(Error::invalid("a layout with strides has exactly one piece")),
    }
}

fn too_long() -> Error {
    Error::invalid("the layout is longer than any message can be")
}
