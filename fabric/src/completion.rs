//! Operations in the provider's hands, and the queue through which they come back.
//!
//! Each operation has a context at a fixed address, which the provider may write to until the
//! operation completes or its endpoint closes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use nearwire_libfabric_sys::{self as sys, fi_cq_tagged_entry, fid_cq};

use crate::domain::Region;
use crate::error::{Error, Result, check};
use crate::object::{Object, call};

/// The most completions that one read takes.
pub(crate) const BATCH: usize = 16;

/// The end of an operation. Its buffer is the caller's again.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// What the operation was started with.
    pub token: u64,
    /// For a receive, how many bytes arrived.
    pub outcome: Result<usize>,
    /// For a receive, the tag of its message.
    pub tag: u64,
}

#[derive(Default)]
#[repr(C)]
struct Context {
    /// The provider's, under `FI_CONTEXT` and `FI_CONTEXT2`.
    scratch: sys::fi_context2,
    /// `None` while the context is free.
    token: Option<u64>,
    /// A registration that ends with the operation.
    region: Option<Region>,
}

/// Every context that an endpoint has needed so far.
#[derive(Default)]
pub(crate) struct Operations {
    all: Vec<NonNull<Context>>,
    free: Vec<NonNull<Context>>,
    /// Whether the last read of the queue found anything.
    is_busy: bool,
}

impl Operations {
    /// A context to start an operation with.
    #[inline]
    pub fn begin(&mut self, token: u64, region: Option<Region>) -> *mut c_void {
        let context = self.free.pop().unwrap_or_else(|| self.allocate()).as_ptr();
        // SAFETY: a free context is ours alone.
        unsafe { ((*context).token, (*context).region) = (Some(token), region) };
        context.cast()
    }

    #[cold]
    fn allocate(&mut self) -> NonNull<Context> {
        let context = NonNull::from(Box::leak(Box::default()));
        self.all.push(context);
        self.free.reserve(self.all.len());
        context
    }

    /// Frees a context and gives its token. Providers report some errors with no context.
    ///
    /// # Safety
    /// `context` is null or came from [`Self::begin`], and the provider is done with it.
    #[inline]
    pub unsafe fn end(&mut self, context: *mut c_void) -> Option<u64> {
        let mut pointer = NonNull::new(context.cast::<Context>())?;
        // SAFETY: as the caller promises.
        let context = unsafe { pointer.as_mut() };
        let token = context.token.take()?;
        context.region = None;
        self.free.push(pointer);
        Some(token)
    }

    /// Whether the provider has no operation.
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.all.len()
    }

    /// The contexts of the unfinished operations whose tokens are `chosen`.
    pub fn find(&self, chosen: impl Fn(u64) -> bool) -> Vec<*mut c_void> {
        // SAFETY: the contexts are allocated, and the provider touches only their scratch space.
        let token = |context: &NonNull<Context>| unsafe { (*context.as_ptr()).token };
        let found = self.all.iter().filter(|context| token(context).is_some_and(&chosen));
        found.map(|context| context.as_ptr().cast()).collect()
    }

    /// Ends the registrations of unfinished operations, for an endpoint that is closing.
    pub fn deregister(&mut self) {
        for context in &self.all {
            // SAFETY: as in `find`.
            unsafe { (*context.as_ptr()).region = None };
        }
    }

    /// Lets the provider make progress, and passes on at most [`BATCH`] completions.
    ///
    /// # Safety
    /// Every operation that completes on `queue` must have its context from here.
    #[inline]
    pub unsafe fn collect(
        &mut self,
        queue: &Object<fid_cq>,
        mut each: impl FnMut(Completion),
    ) -> Result<()> {
        let mut entries = [MaybeUninit::<fi_cq_tagged_entry>::uninit(); BATCH];
        let (queue, room) = (queue.raw(), entries.as_mut_ptr().cast());
        // Asked for more than has come, a provider looks again before it returns the first.
        let wanted = if self.is_busy { BATCH } else { 1 };
        // SAFETY: the queue is open, and has entries of this format.
        let read = unsafe { call!(queue, ops.read(queue, room, wanted)) };
        self.is_busy = read > 0;
        let Ok(read) = usize::try_from(read) else {
            return match -read as u32 {
                sys::FI_EAGAIN | sys::FI_EINTR => Ok(()),
                sys::FI_EAVAIL => {
                    // SAFETY: as the caller promises.
                    unsafe { self.failure(queue) }.map(|failure| failure.into_iter().for_each(each))
                }
                _ => check("fi_cq_read", read as i32),
            };
        };
        for entry in &entries[..read] {
            // SAFETY: the provider wrote this entry, and is done with its context.
            let (entry, token) = unsafe {
                let entry = entry.assume_init_ref();
                (entry, self.end(entry.op_context))
            };
            if let Some(token) = token {
                each(Completion { token, outcome: Ok(entry.len), tag: entry.tag });
            }
        }
        Ok(())
    }

    #[cold]
    unsafe fn failure(&mut self, queue: *mut fid_cq) -> Result<Option<Completion>> {
        let mut entry = sys::fi_cq_err_entry::default();
        // SAFETY: the queue is open, and the entry is that of the version asked for.
        let read = unsafe { call!(queue, ops.readerr(queue, &mut entry, 0)) } as i32;
        if read == -(sys::FI_EAGAIN as i32) {
            return Ok(None);
        }
        check("fi_cq_readerr", read)?;
        let sent = entry.flags & u64::from(sys::FI_SEND) != 0;
        let call = if sent { "fi_tsend" } else { "fi_trecv" };
        let outcome = Err(Error::Call { call, code: entry.err.abs() });
        // Some providers report failures of their own operations, with contexts that are not ours.
        if !self.all.iter().any(|context| context.as_ptr().cast() == entry.op_context) {
            return Ok(None);
        }
        // SAFETY: the context is ours, and its operation has ended.
        Ok(unsafe { self.end(entry.op_context) }.map(|token| Completion { token, outcome, tag: 0 }))
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        for context in &self.all {
            // SAFETY: it came from a box, and the endpoint that used it has closed.
            drop(unsafe { Box::from_raw(context.as_ptr()) });
        }
    }
}
