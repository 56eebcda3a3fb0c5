//! A reliable-datagram endpoint, with a domain, an address vector and a completion queue of its own.
//!
//! It shares nothing with any other endpoint, so dropping it takes back every buffer that the
//! provider holds and disturbs no other traffic.

use std::ffi::c_void;
use std::mem;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::time::Duration;

use nearwire_libfabric_sys::{self as sys, fi_addr_t, fid_av, fid_ep, fid_eq};

use crate::completion::{Completion, Operations};
use crate::domain::{Domain, Region};
use crate::error::{Error, Result, check};
use crate::object::{Object, call};
use crate::offer::Offer;
use crate::queue::{Queue, Readiness};

/// The longest [name](Endpoint::name) of an endpoint, in bytes.
pub const MAX_NAME_LEN: usize = 255;

/// The most polls that a closing endpoint spends on messages that keep coming.
const LAST_POLLS: usize = 256;

/// What an endpoint needs to know of its job.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// About how many peers it will talk to.
    pub peers: usize,
    /// The same for all endpoints that talk to each other.
    pub job: u128,
}

/// A peer, as one endpoint knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(u32);

/// A tagged send or receive on the caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// At most [`Offer::max_message`] bytes.
    pub buffer: NonNull<[u8]>,
    /// Matched exactly. It must fit in [`Offer::tag_mask`].
    pub tag: u64,
    /// Comes back in the [`Completion`].
    pub token: u64,
}

/// An open endpoint. Nothing moves unless it is [polled](Self::poll).
pub struct Endpoint {
    // In the order of closing.
    endpoint: Object<fid_ep>,
    operations: Operations,
    regions: Vec<Region>,
    queue: Queue,
    events: Option<Object<fid_eq>>,
    vector: Object<fid_av>,
    domain: Domain,
    addresses: Vec<fi_addr_t>,
    name: Vec<u8>,
}

// SAFETY: under `FI_THREAD_DOMAIN` any one thread at a time may use a domain, and the endpoint
// owns its domain with everything in it.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Opens and enables an endpoint.
    pub fn open(offer: &Offer, options: Options) -> Result<Self> {
        let domain = Domain::open(offer.tailored(options.job))?;
        // SAFETY: locals drop in reverse, and fields in order: either way the endpoint closes
        // first and the domain last.
        unsafe {
            let vector = domain.address_vector(options.peers)?;
            let queue = Queue::open(&domain)?;
            let events = offer.profile().needs_event_queue.then(|| domain.event_queue());
            let events = events.transpose()?;
            let endpoint = domain.endpoint()?;
            events.iter().try_for_each(|events| endpoint.bind("fi_ep_bind", events, 0))?;
            endpoint.bind("fi_ep_bind", &vector, 0)?;
            endpoint.bind("fi_ep_bind", &queue.object, (sys::FI_SEND | sys::FI_RECV).into())?;
            endpoint.control("fi_enable", sys::FI_ENABLE, ptr::null_mut())?;
            Ok(Self {
                name: name_of(&endpoint)?,
                endpoint,
                operations: Operations::default(),
                regions: Vec::new(),
                queue,
                events,
                vector,
                domain,
                addresses: Vec::new(),
            })
        }
    }

    /// What a peer [inserts](Self::insert) to reach this endpoint.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Makes the endpoint called `name` known. Nothing is sent.
    pub fn insert(&mut self, name: &[u8]) -> Result<Address> {
        let refused = Error::Call { call: "fi_av_insert", code: libc::EINVAL };
        // The provider decides how much to read, by the format, and may expect alignment.
        #[repr(align(8))]
        struct Padded([u8; MAX_NAME_LEN + 1]);
        let mut padded = Padded([0; MAX_NAME_LEN + 1]);
        padded.0[..MAX_NAME_LEN].get_mut(..name.len()).ok_or(refused)?.copy_from_slice(name);

        let (vector, name, mut address) = (self.vector.raw(), padded.0.as_ptr().cast(), 0);
        // SAFETY: the vector is open, and the name is as long as any of the provider's.
        let inserted =
            unsafe { call!(vector, ops.insert(vector, name, 1, &mut address, 0, ptr::null_mut())) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 {
            return Err(refused);
        }
        self.addresses.push(address);
        Ok(Address(self.addresses.len() as u32 - 1))
    }

    /// Starts a tagged send. Returns false if the provider cannot take it yet.
    ///
    /// # Safety
    /// The buffer must stay readable until the send completes or the endpoint is dropped.
    pub unsafe fn send_tagged(&mut self, transfer: Transfer, to: Address) -> Result<bool> {
        let (Transfer { buffer, tag, token }, to) = (transfer, self.addresses[to.0 as usize]);
        let (start, len) = (buffer.as_ptr().cast(), buffer.len());
        // SAFETY: the caller keeps the buffer for as long as the operation and its registration.
        unsafe {
            let region = self.domain.register(buffer, sys::FI_SEND, &self.endpoint)?;
            let descriptor = Region::descriptor(region.as_ref());
            self.start("fi_tsend", token, region, |ep, context| {
                call!(ep, tagged.send(ep, start, len, descriptor, to, tag, context))
            })
        }
    }

    /// Starts a tagged receive from any peer. Returns false if the provider cannot take it yet.
    ///
    /// # Safety
    /// The buffer must stay writable, and otherwise unused, until the receive completes or the
    /// endpoint is dropped.
    pub unsafe fn receive_tagged(&mut self, transfer: Transfer) -> Result<bool> {
        let (Transfer { buffer, tag, token }, from) = (transfer, sys::FI_ADDR_UNSPEC);
        let (start, len) = (buffer.as_ptr().cast(), buffer.len());
        // SAFETY: the caller keeps the buffer for as long as the operation and its registration.
        unsafe {
            let region = self.domain.register(buffer, sys::FI_RECV, &self.endpoint)?;
            let descriptor = Region::descriptor(region.as_ref());
            self.start("fi_trecv", token, region, |ep, context| {
                call!(ep, tagged.recv(ep, start, len, descriptor, from, tag, 0, context))
            })
        }
    }

    /// Asks the provider to give up the operations whose tokens are `chosen`. Only a completion says
    /// that it has.
    pub fn cancel(&mut self, chosen: impl Fn(u64) -> bool) {
        for context in self.operations.find(chosen) {
            // SAFETY: the endpoint is open, and the context is that of one of its operations.
            unsafe { call!(self.endpoint.raw(), ops.cancel(self.endpoint.fid(), context)) };
        }
    }

    /// The next failure that belongs to no operation, such as that of a handshake with a dead host.
    pub fn next_error(&mut self) -> Option<Error> {
        let (events, mut entry) = (self.events.as_ref()?.raw(), sys::fi_eq_err_entry::default());
        // SAFETY: the queue is open, and the entry is that of the version asked for.
        let read = unsafe { call!(events, ops.readerr(events, &mut entry, 0)) };
        (read > 0).then_some(Error::Call { call: "fi_eq_readerr", code: entry.err.abs() })
    }

    /// Lets the provider make progress, and passes on a bounded number of completions.
    #[inline]
    pub fn poll(&mut self, each: impl FnMut(Completion)) -> Result<()> {
        // SAFETY: every operation of this endpoint goes through `start`.
        unsafe { self.operations.collect(&self.queue.object, each) }
    }

    /// What to sleep on after [`Readiness::Armed`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queue.descriptor()
    }

    /// Prepares for a sleep on the [descriptor](Self::descriptor).
    pub fn arm(&mut self) -> Readiness {
        self.queue.arm(&self.domain)
    }

    /// Whether closing the endpoint may crash, or wait long for its peers.
    pub(crate) fn is_fragile(&self) -> bool {
        self.domain.offer().profile().close_is_fragile
    }

    /// Closes the endpoint, unless the provider refuses. Returns whether it is closed, after which
    /// it may only be dropped.
    pub(crate) fn close(&mut self) -> bool {
        // So that rxm has no unread message, as far as that is in our hands.
        for _ in 0..LAST_POLLS {
            let mut quiet = true;
            if self.poll(|_| quiet = false).is_err() || quiet {
                break;
            }
        }
        // Operations must end before their registrations do. But under `FI_MR_ENDPOINT` a provider
        // may refuse to close an endpoint that has any.
        if !self.endpoint.close() && self.domain.offer().has_registration_mode(sys::FI_MR_ENDPOINT)
        {
            self.operations.deregister();
            self.regions.clear();
        }
        self.endpoint.close()
    }

    /// Leaves the endpoint open until the process ends. After that it may only be dropped.
    pub(crate) fn leak(&mut self) {
        self.endpoint.leak();
        self.queue.leak();
        self.events.iter_mut().for_each(Object::leak);
        self.vector.leak();
        self.domain.leak();
        mem::forget((mem::take(&mut self.operations), mem::take(&mut self.regions)));
    }

    /// Registers memory until the endpoint closes, and gives its descriptor.
    ///
    /// # Safety
    /// The memory must outlive the endpoint.
    pub(crate) unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Result<*mut c_void> {
        let access = sys::FI_SEND | sys::FI_RECV;
        // SAFETY: as the caller promises, and `regions` drops before the domain.
        let region = unsafe { self.domain.register(memory, access, &self.endpoint) }?;
        let descriptor = Region::descriptor(region.as_ref());
        self.regions.extend(region);
        Ok(descriptor)
    }

    #[inline]
    pub(crate) fn resolve(&self, address: Address) -> fi_addr_t {
        self.addresses[address.0 as usize]
    }

    /// Has the provider copy and send at most [`Offer::max_inject`] bytes. No completion follows.
    /// Returns false if the provider cannot take them yet.
    #[inline]
    pub fn inject(&self, bytes: &[u8], to: Address, tag: u64) -> Result<bool> {
        let (ep, to) = (self.endpoint.raw(), self.resolve(to));
        // SAFETY: the endpoint is open, and the provider is done with the bytes when it returns.
        let returned =
            unsafe { call!(ep, tagged.inject(ep, bytes.as_ptr().cast(), bytes.len(), to, tag)) };
        was_taken("fi_tinject", returned as i32)
    }

    /// Has `post` start an operation on the endpoint, with a fresh context.
    ///
    /// # Safety
    /// `post` must return zero only if the provider took the context.
    #[inline]
    pub(crate) unsafe fn start(
        &mut self,
        call: &'static str,
        token: u64,
        region: Option<Region>,
        post: impl FnOnce(*mut fid_ep, *mut c_void) -> isize,
    ) -> Result<bool> {
        let context = self.operations.begin(token, region);
        let returned = post(self.endpoint.raw(), context) as i32;
        if returned != 0 {
            // SAFETY: the provider did not take it.
            unsafe { self.operations.end(context) };
        }
        was_taken(call, returned)
    }
}

#[inline]
fn was_taken(call: &'static str, returned: i32) -> Result<bool> {
    match returned.unsigned_abs() {
        0 => Ok(true),
        sys::FI_EAGAIN => Ok(false),
        _ => Err(Error::Call { call, code: returned.abs() }),
    }
}

fn name_of(endpoint: &Object<fid_ep>) -> Result<Vec<u8>> {
    let (mut name, mut len) = (vec![0; MAX_NAME_LEN], MAX_NAME_LEN);
    // SAFETY: the endpoint is open, and `len` says how much room there is.
    check("fi_getname", unsafe {
        call!(endpoint.raw(), cm.getname(endpoint.fid(), name.as_mut_ptr().cast(), &mut len))
    })?;
    name.truncate(len);
    Ok(name)
}

/// Returns only when the provider has none of the caller's buffers, however long it refuses to close.
impl Drop for Endpoint {
    fn drop(&mut self) {
        while !self.endpoint.raw().is_null() {
            let idle = self.operations.is_idle();
            if !(idle && self.is_fragile()) && self.close() {
                return;
            } else if idle {
                self.leak();
            } else {
                self.cancel(|_| true);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
