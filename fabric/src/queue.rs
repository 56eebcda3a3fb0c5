//! A completion queue, with the means to sleep until it has work.

use std::os::fd::{BorrowedFd, RawFd};

use nearwire_libfabric_sys::{self as sys, fid_cq, fid_wait};

use crate::domain::Domain;
use crate::error::Result;
use crate::object::{Object, call};
use crate::profile::Wakeup;

/// Whether a caller with nothing to do may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// There is work: poll again.
    Busy,
    /// The endpoint's descriptor becomes readable when there is work.
    Armed,
    /// The provider cannot wake a sleeper.
    Unknown,
}

pub(crate) struct Queue {
    // In the order of closing.
    pub object: Object<fid_cq>,
    wait_set: Option<Object<fid_wait>>,
    descriptor: Option<RawFd>,
}

impl Queue {
    /// Opens a queue that has a descriptor, if the provider has one that works.
    ///
    /// # Safety
    /// The domain must outlive the queue.
    pub unsafe fn open(domain: &Domain) -> Result<Self> {
        let profile = domain.offer().profile();
        // With 0, the provider chooses.
        let size = profile.queue_len.map_or(0, |len| 2 * len);
        if profile.wakeup != Wakeup::Never
            // SAFETY: as the caller promises.
            && let Ok(queue) = unsafe { Self::open_waitable(domain, profile.wakeup, size) }
        {
            return Ok(queue);
        }
        // SAFETY: as the caller promises.
        let object = unsafe { domain.queue(size, sys::FI_WAIT_NONE, None) }?;
        Ok(Self { object, wait_set: None, descriptor: None })
    }

    unsafe fn open_waitable(domain: &Domain, wakeup: Wakeup, size: usize) -> Result<Self> {
        let mut descriptor: RawFd = -1;
        let out = (&raw mut descriptor).cast();
        // SAFETY: the domain outlives both objects, and the wait set the queue. `FI_GETWAIT`
        // writes an int for `FI_WAIT_FD`.
        unsafe {
            let wait_set = (wakeup == Wakeup::WaitSet).then(|| domain.wait_set()).transpose()?;
            let kind = if wait_set.is_some() { sys::FI_WAIT_SET } else { sys::FI_WAIT_FD };
            let object = domain.queue(size, kind, wait_set.as_ref())?;
            object.control("fi_control", sys::FI_GETWAIT, out)?;
            Ok(Self { object, wait_set, descriptor: (descriptor >= 0).then_some(descriptor) })
        }
    }

    /// Leaves the queue open for good. After that it may only be dropped.
    pub fn leak(&mut self) {
        self.object.leak();
        self.wait_set.iter_mut().for_each(Object::leak);
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the queue keeps it open.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    pub fn arm(&self, domain: &Domain) -> Readiness {
        if self.descriptor.is_none() {
            return Readiness::Unknown;
        }
        if let Some(set) = &self.wait_set {
            // SAFETY: the set is open. With no time to wait, the call does not block.
            let timed_out = unsafe { call!(set.raw(), ops.wait(set.raw(), 0)) } < 0;
            return if timed_out { Readiness::Armed } else { Readiness::Busy };
        }
        match -domain.try_wait(&self.object) as u32 {
            0 => Readiness::Armed,
            sys::FI_EAGAIN => Readiness::Busy,
            _ => Readiness::Unknown,
        }
    }
}
