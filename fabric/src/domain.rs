//! A provider opened on one device: the parent of queues, endpoints and registrations.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use nearwire_libfabric_sys::{
    self as sys, fid_av, fid_cq, fid_domain, fid_ep, fid_eq, fid_fabric, fid_mr, fid_wait,
};

use crate::error::Result;
use crate::object::{Object, call};
use crate::offer::Offer;

/// Whatever is opened from a domain must be dropped before it, which is the one condition of each
/// unsafe method here that names no other.
pub(crate) struct Domain {
    // In the order of closing.
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    offer: Offer,
    next_key: u32,
}

/// Memory that the provider may use for local sends and receives.
pub(crate) struct Region(Object<fid_mr>);

impl Region {
    /// What an operation on this memory passes to the provider.
    pub fn descriptor(region: Option<&Self>) -> *mut c_void {
        // SAFETY: the registration is open.
        region.map_or(ptr::null_mut(), |region| unsafe { (*region.0.raw()).mem_desc })
    }
}

impl Domain {
    pub fn open(offer: Offer) -> Result<Self> {
        let (info, none) = (offer.raw(), ptr::null_mut());
        // SAFETY: the description came from libfabric, and the fields close in the right order.
        unsafe {
            let fabric = Object::open("fi_fabric", |out| {
                (offer.library().fi_fabric)((*info).fabric_attr, out, none)
            })?;
            sys::keep_loaded((*fabric.raw()).ops.addr());
            let domain = Object::open("fi_domain", |out| {
                call!(fabric.raw(), ops.domain(fabric.raw(), info, out, none))
            })?;
            Ok(Self { domain, fabric, offer, next_key: 0 })
        }
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Leaves the domain open for good. After that it may only be dropped.
    pub fn leak(&mut self) {
        self.domain.leak();
        self.fabric.leak();
    }

    pub unsafe fn address_vector(&self, count: usize) -> Result<Object<fid_av>> {
        // Where there is a choice it is a table, because psm connects as it inserts into a map.
        let type_ = match self.offer.domain_attributes().av_type {
            sys::FI_AV_UNSPEC => sys::FI_AV_TABLE,
            offered => offered,
        };
        let mut attributes = sys::fi_av_attr { type_, count, ..Default::default() };
        let domain = self.domain.raw();
        // SAFETY: the domain is open, and outlives the result.
        unsafe {
            Object::open("fi_av_open", |out| {
                call!(domain, ops.av_open(domain, &mut attributes, out, ptr::null_mut()))
            })
        }
    }

    pub unsafe fn event_queue(&self) -> Result<Object<fid_eq>> {
        let mut attributes = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
        let fabric = self.fabric.raw();
        // SAFETY: the fabric is open, and outlives the result.
        unsafe {
            Object::open("fi_eq_open", |out| {
                call!(fabric, ops.eq_open(fabric, &mut attributes, out, ptr::null_mut()))
            })
        }
    }

    pub unsafe fn wait_set(&self) -> Result<Object<fid_wait>> {
        let mut attributes = sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 };
        let fabric = self.fabric.raw();
        // SAFETY: the fabric is open, and outlives the result.
        unsafe {
            Object::open("fi_wait_open", |out| {
                call!(fabric, ops.wait_open(fabric, &mut attributes, out))
            })
        }
    }

    pub unsafe fn queue(
        &self,
        size: usize,
        wait_obj: sys::fi_wait_obj,
        wait_set: Option<&Object<fid_wait>>,
    ) -> Result<Object<fid_cq>> {
        let (format, wait_set) =
            (sys::FI_CQ_FORMAT_TAGGED, wait_set.map_or(ptr::null_mut(), Object::raw));
        let mut attributes =
            sys::fi_cq_attr { size, format, wait_obj, wait_set, ..Default::default() };
        let domain = self.domain.raw();
        // SAFETY: the domain is open, and outlives the result.
        unsafe {
            Object::open("fi_cq_open", |out| {
                call!(domain, ops.cq_open(domain, &mut attributes, out, ptr::null_mut()))
            })
        }
    }

    pub unsafe fn endpoint(&self) -> Result<Object<fid_ep>> {
        let domain = self.domain.raw();
        // SAFETY: the domain is open, was opened with this description, and outlives the result.
        unsafe {
            Object::open("fi_endpoint", |out| {
                call!(domain, ops.endpoint(domain, self.offer.raw(), out, ptr::null_mut()))
            })
        }
    }

    /// Registers `memory` for `endpoint`, if the provider needs that.
    ///
    /// # Safety
    /// The memory and the domain must outlive the result.
    pub unsafe fn register(
        &mut self,
        memory: NonNull<[u8]>,
        access: u32,
        endpoint: &Object<fid_ep>,
    ) -> Result<Option<Region>> {
        if !self.offer.registers_memory() {
            return Ok(None);
        }
        self.next_key = self.next_key.wrapping_add(1);
        let (start, len, none) = (memory.as_ptr().cast(), memory.len(), ptr::null_mut());
        let (domain, access, key) = (&self.domain, access.into(), self.next_key.into());
        // SAFETY: the domain and the endpoint are open, and the caller keeps the memory mapped.
        unsafe {
            let region = Object::open("fi_mr_reg", |out| {
                call!(domain.raw(), mr.reg(domain.fid(), start, len, access, 0, key, 0, out, none))
            })?;
            if self.offer.has_registration_mode(sys::FI_MR_ENDPOINT) {
                region.bind("fi_mr_bind", endpoint, 0)?;
                region.control("fi_mr_enable", sys::FI_ENABLE, none)?;
            }
            Ok(Some(Region(region)))
        }
    }

    /// `fi_trywait`, for a queue of this domain that has a wait object.
    pub fn try_wait(&self, queue: &Object<fid_cq>) -> i32 {
        let fabric = self.fabric.raw();
        // SAFETY: both are open, and the list has the one entry that it is said to have.
        unsafe { call!(fabric, ops.trywait(fabric, &mut queue.fid(), 1)) }
    }
}
