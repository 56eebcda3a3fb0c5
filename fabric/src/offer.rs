//! Discovery: which providers can give a reliable-datagram endpoint, on which devices.

use std::ffi::{CStr, CString, c_char};
use std::net::IpAddr;
use std::ptr::{self, NonNull};

use nearwire_libfabric_sys::{self as sys, Library, fi_info};

use crate::error::{Error, Result, check};
use crate::profile::{JobKey, Kind, PROFILES, Profile};

/// The requirements that this crate can meet, should a provider have them.
const MODES: u64 = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_ASYNC_IOV | sys::FI_RX_CQ_DATA;
const REGISTRATION_MODES: u32 = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_ENDPOINT;

/// The major and minor version of the libfabric that this process uses.
pub fn version() -> Result<(u32, u32)> {
    let version = (Library::get().map_err(Error::Missing)?.fi_version)();
    Ok((version >> 16, version & 0xffff))
}

/// Every way to open an endpoint with ordered tagged messages. `FI_PROVIDER` and libfabric's
/// other variables narrow the list.
pub fn discover() -> Result<Vec<Offer>> {
    let mut offers = query(&Profile::of(""))?;
    // Intel's libfabric answers a query that names no provider with only one.
    for profile in PROFILES {
        let is_its = |offer: &Offer| offer.provider() == profile.name;
        if profile.caches_registrations || profile.wants_remote_only || !offers.iter().any(is_its) {
            let named: Vec<_> = query(&profile)?.into_iter().filter(is_its).collect();
            offers.retain(|offer| named.is_empty() || !is_its(offer));
            offers.extend(named);
        }
    }
    Ok(offers)
}

/// Asks in the way that suits `profile`, for its provider if it names one.
fn query(profile: &Profile) -> Result<Vec<Offer>> {
    let library = Library::get().map_err(Error::Missing)?;
    let name = CString::new(profile.name).unwrap_or_default();
    // SAFETY: null asks for an empty description.
    let hints = unsafe { Offer::copy_of(library, ptr::null()) };
    // SAFETY: `fi_dupinfo` allocated the description and its attributes, and nothing shares them.
    // `fi_freeinfo` frees the name, so `strdup` makes it.
    unsafe {
        let hints = &mut *hints.raw();
        hints.caps = sys::FI_TAGGED.into();
        if profile.wants_remote_only {
            hints.caps |= sys::FI_REMOTE_COMM;
        }
        if !name.is_empty() {
            (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        }
        hints.mode = MODES;
        (*hints.ep_attr).type_ = sys::FI_EP_RDM;
        (*hints.tx_attr).msg_order = sys::FI_ORDER_SAS.into();
        (*hints.rx_attr).msg_order = sys::FI_ORDER_SAS.into();
        let domain = &mut *hints.domain_attr;
        let withheld = if profile.caches_registrations { sys::FI_MR_LOCAL } else { 0 };
        domain.mr_mode = (REGISTRATION_MODES & !withheld) as i32;
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.data_progress = sys::FI_PROGRESS_MANUAL;
    }

    let (mut list, version) = (ptr::null_mut(), sys::API_VERSION.min((library.fi_version)()));
    // SAFETY: the hints are valid, and neither a node nor a service is required.
    let returned = sys::keeping_signal_handlers(|| unsafe {
        (library.fi_getinfo)(version, ptr::null(), ptr::null(), 0, hints.raw(), &mut list)
    });
    if returned != -(sys::FI_ENODATA as i32) {
        check("fi_getinfo", returned)?;
    }

    let mut offers = Vec::new();
    while let Some(info) = NonNull::new(list) {
        // SAFETY: the list is ours, and an entry that is cut from it is freed on its own.
        list = unsafe { ptr::replace(&raw mut (*info.as_ptr()).next, ptr::null_mut()) };
        offers.push(Offer { library, info });
    }
    Ok(offers)
}

/// One provider on one device or address.
pub struct Offer {
    library: &'static Library,
    info: NonNull<fi_info>,
}

// SAFETY: a description is plain heap memory, which the offer owns.
unsafe impl Send for Offer {}
// SAFETY: shared references only read it.
unsafe impl Sync for Offer {}

impl Offer {
    /// # Safety
    /// `info` is null or a valid description.
    unsafe fn copy_of(library: &'static Library, info: *const fi_info) -> Self {
        // SAFETY: as the caller promises.
        let copy = unsafe { (library.fi_dupinfo)(info) };
        Self { library, info: NonNull::new(copy).expect("memory for an fi_info") }
    }

    /// The provider's name, with any utility layer: `verbs;ofi_rxm`.
    pub fn provider(&self) -> &str {
        // SAFETY: every description has fabric attributes, which own their strings.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    /// What the provider can do and needs, beyond what its description states.
    pub fn profile(&self) -> Profile {
        Profile::of(self.provider())
    }

    /// The device's address on the PCI bus, as sysfs spells it, if the provider tells.
    pub fn pci_address(&self) -> Option<String> {
        // SAFETY: the description owns its NIC and that its attributes, if it has them.
        let bus = unsafe { self.info().nic.as_ref()?.bus_attr.as_ref() }?;
        // SAFETY: the union has this one field.
        let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } =
            unsafe { bus.attr.pci };
        (bus.bus_type == sys::FI_BUS_PCI)
            .then(|| format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    /// The device or network interface: `mlx5_0`, `eth0`.
    pub fn domain(&self) -> &str {
        // SAFETY: the domain's attributes own their strings.
        unsafe { text(self.domain_attributes().name) }
    }

    /// The address that an endpoint would have, if the provider uses IP addresses.
    pub fn ip(&self) -> Option<IpAddr> {
        let info = self.info();
        let formats = [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6];
        if info.src_addr.is_null() || !formats.contains(&info.addr_format) {
            return None;
        }
        // SAFETY: the description owns that many bytes of address.
        let bytes: &[u8] =
            unsafe { std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen) };
        match i32::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            libc::AF_INET => Some(IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?)),
            libc::AF_INET6 => Some(IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?)),
            _ => None,
        }
    }

    /// The longest message, in bytes.
    pub fn max_message(&self) -> usize {
        self.endpoint_attributes().max_msg_size
    }

    /// The longest message that `fi_tinject` takes, in bytes.
    pub fn max_inject(&self) -> usize {
        // SAFETY: every description has these attributes.
        unsafe { (*self.info().tx_attr).inject_size }
    }

    /// The low bits of a tag that the provider matches.
    pub fn tag_mask(&self) -> u64 {
        // Some providers keep the top bit for themselves without saying so.
        match self.endpoint_attributes().mem_tag_format {
            0 => u64::MAX >> 1,
            format => u64::MAX >> format.leading_zeros().max(1),
        }
    }

    /// Whether the provider needs local buffers to be registered.
    pub fn registers_memory(&self) -> bool {
        self.has_registration_mode(sys::FI_MR_LOCAL)
    }

    pub(crate) fn has_registration_mode(&self, mode: u32) -> bool {
        self.domain_attributes().mr_mode as u32 & mode != 0
    }

    /// A copy to open an endpoint with: it has the profile's queues and completions, and the job's
    /// identifier for the providers that keep jobs apart by it.
    pub(crate) fn tailored(&self, job: u128) -> Self {
        let (copy, profile) = (self.clone(), self.profile());
        let depth = profile.queue_len.unwrap_or(usize::MAX);
        // SAFETY: nothing shares the copy. `fi_freeinfo` frees the keys, so `malloc` makes them.
        unsafe {
            let info = &mut *copy.raw();
            (*info.tx_attr).size = (*info.tx_attr).size.min(depth);
            (*info.rx_attr).size = (*info.rx_attr).size.min(depth);
            // An adapter's acknowledgement needs no poll by the receiver. A TCP provider's does.
            let is_acknowledged = profile.holds_sends && profile.kind == Kind::Adapter;
            let level =
                if is_acknowledged { sys::FI_TRANSMIT_COMPLETE } else { sys::FI_INJECT_COMPLETE };
            (*info.tx_attr).op_flags = level.into();
            if profile.job_key == JobKey::AuthKey {
                let (domain, endpoint) = (&mut *info.domain_attr, &mut *info.ep_attr);
                for (key, size) in [
                    (&mut domain.auth_key, &mut domain.auth_key_size),
                    (&mut endpoint.auth_key, &mut endpoint.auth_key_size),
                ] {
                    let uuid = libc::realloc(key.cast(), size_of::<u128>()).cast::<[u8; 16]>();
                    NonNull::new(uuid).expect("memory for a key").write(job.to_be_bytes());
                    (*key, *size) = (uuid.cast(), size_of::<u128>());
                }
            }
        }
        copy
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.library
    }

    pub(crate) fn raw(&self) -> *mut fi_info {
        self.info.as_ptr()
    }

    fn info(&self) -> &fi_info {
        // SAFETY: the offer owns the description.
        unsafe { self.info.as_ref() }
    }

    pub(crate) fn domain_attributes(&self) -> &sys::fi_domain_attr {
        // SAFETY: every description has them.
        unsafe { &*self.info().domain_attr }
    }

    fn endpoint_attributes(&self) -> &sys::fi_ep_attr {
        // SAFETY: every description has them.
        unsafe { &*self.info().ep_attr }
    }
}

/// # Safety
/// `string` is null, or a C string that lasts for `'a`.
unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: as the caller promises.
    if string.is_null() { "" } else { unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("") }
}

impl Clone for Offer {
    fn clone(&self) -> Self {
        // SAFETY: the description is valid.
        unsafe { Self::copy_of(self.library, self.raw()) }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: libfabric allocated the description, and it links to no other.
        unsafe { (self.library.fi_freeinfo)(self.raw()) }
    }
}

impl std::fmt::Debug for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.provider(), self.domain())
    }
}
