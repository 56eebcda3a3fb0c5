//! The buffers of a collective, which the engine needs to be contiguous.

use std::ptr;

use nearwire::raw::Memory;
use pyo3::prelude::*;

use crate::buffer::{Access, Buffer};
use crate::errors;

type Object<'py> = Bound<'py, PyAny>;

/// A buffer, with a contiguous copy if the engine cannot use it as it is.
pub struct Operand {
    pub buffer: Buffer,
    copy: Option<Vec<u8>>,
}

impl Operand {
    /// Makes it in its place, since moving it there would take as long as the rest of a short call.
    #[inline(always)]
    pub fn fill(
        place: &mut Option<Self>,
        object: Option<&Object<'_>>,
        access: Access,
    ) -> PyResult<()> {
        let Some(object) = object else { return Ok(()) };
        // The place is empty, and `insert` would spend a call on dropping that.
        let operand =
            place.get_or_insert(Self { buffer: Buffer::new(object, access)?, copy: None });
        if operand.buffer.memory.as_contiguous().is_none() { operand.make_copy() } else { Ok(()) }
    }

    #[cold]
    pub fn make_copy(&mut self) -> PyResult<()> {
        let len = self.buffer.memory.len();
        let copy = bytemuck::try_zeroed_vec(len).map_err(|()| errors::no_memory(len))?;
        memory_of(self.copy.insert(copy)).copy_from(&self.buffer.memory);
        Ok(())
    }

    #[inline]
    pub fn bytes(this: &mut Option<Self>) -> *mut [u8] {
        let bytes = this.as_mut().and_then(|it| match &mut it.copy {
            Some(copy) => Some(ptr::from_mut(&mut copy[..])),
            None => it.buffer.memory.as_contiguous(),
        });
        bytes.unwrap_or(ptr::from_mut(&mut []))
    }
}

fn memory_of(copy: &mut [u8]) -> Memory {
    // SAFETY: both callers use it for one copy, and drop it within the borrow.
    unsafe { Memory::contiguous(copy.as_mut_ptr(), copy.len(), 1) }
}

/// What a collective reads and writes.
#[derive(Default)]
pub struct Operands {
    pub input: Option<Operand>,
    pub output: Option<Operand>,
}

impl Operands {
    /// Puts the result where it belongs, if it was made in a copy.
    #[inline]
    pub fn deliver(&mut self) {
        if let Some(Operand { buffer, copy: Some(copy) }) = &mut self.output {
            buffer.memory.copy_from(&memory_of(copy));
        }
    }
}
