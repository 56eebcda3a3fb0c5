//! Ownership of libfabric's objects, and calls through their tables of operations.

use std::ffi::c_void;
use std::ptr;

use nearwire_libfabric_sys::fid;

use crate::error::{Result, check};

/// Calls an entry of one of an object's tables, as libfabric's inline C functions do.
///
/// Unsafe: the object must be open, and the arguments what the manual asks for.
macro_rules! call {
    ($object:expr, $table:ident.$entry:ident($($argument:expr),* $(,)?)) => {
        (*(*$object).$table).$entry.expect("providers fill their tables")($($argument),*)
    };
}
pub(crate) use call;

/// An open object, whose type begins with a [`fid`]. Dropping it closes it.
#[derive(Debug)]
pub(crate) struct Object<T>(*mut T);

impl<T> Object<T> {
    /// Takes the object that `open` writes through its argument.
    ///
    /// # Safety
    /// If `open` returns zero, it must have written a pointer to an open libfabric object. The
    /// result must be dropped before the objects that it was opened from or bound to.
    pub unsafe fn open(call: &'static str, open: impl FnOnce(*mut *mut T) -> i32) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&mut object))?;
        Ok(Self(object))
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    /// # Safety
    /// `other` must outlive this object.
    pub unsafe fn bind<U>(&self, call: &'static str, other: &Object<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        check(call, unsafe { call!(self.fid(), ops.bind(self.fid(), other.fid(), flags)) })
    }

    /// # Safety
    /// `argument` must be what `command` takes.
    pub unsafe fn control(
        &self,
        call: &'static str,
        command: u32,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the object is open, and the caller vouches for the argument.
        check(call, unsafe { call!(self.fid(), ops.control(self.fid(), command as i32, argument)) })
    }

    /// Leaves the object open for good. After that it may only be dropped.
    pub fn leak(&mut self) {
        self.0 = ptr::null_mut();
    }

    /// Closes the object now, unless the provider refuses. Returns whether it is closed, after
    /// which it may only be dropped.
    pub fn close(&mut self) -> bool {
        // SAFETY: the object is open while the pointer is not null.
        if !self.0.is_null() && unsafe { call!(self.fid(), ops.close(self.fid())) } == 0 {
            self.0 = ptr::null_mut();
        }
        self.0.is_null()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}
