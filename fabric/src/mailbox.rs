//! Tagged packets of a fixed greatest length, sent from and received into one registered pool.
//!
//! Each buffer is in one place at a time: with the provider, or in one of the mailbox's lists. The
//! caller sees one only while it has the mailbox borrowed.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};
use nearwire_libfabric_sys as sys;

use crate::completion::{BATCH, Completion};
use crate::endpoint::{Address, Endpoint, Options};
use crate::error::{Error, Result};
use crate::object::call;
use crate::offer::Offer;
use crate::queue::Readiness;

/// Keeps buffers off the start of a page. The kernel would copy them to just past the start of
/// another, behind a provider's header, and some AMD processors do that several times slower.
const SKEW: usize = 128;

/// How many bytes before a received packet are the caller's to write.
pub const HEADROOM: usize = 16;

/// How many buffers there are to send from at first. They double whenever all are in use.
const FIRST_SENDS: usize = 16;

/// The size of a mailbox's pool.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// The longest packet, in bytes. Peers must agree on it.
    pub packet_len: usize,
    /// How many buffers wait for packets from all peers.
    pub receives: usize,
}

struct Buffer {
    start: NonNull<u8>,
    descriptor: *mut c_void,
    /// The caller's token, if this is a buffer to send from.
    token: Option<u64>,
}

/// An [`Endpoint`] that owns the memory of its operations, and so is safe.
pub struct Mailbox {
    // Closes before the memory is unmapped.
    endpoint: Endpoint,
    memory: Vec<MmapRaw>,
    packet_len: usize,
    tag_mask: u64,
    /// Shorter packets are injected.
    inject_below: usize,
    holds_sends: bool,
    buffers: Vec<Buffer>,
    sends: usize,
    /// The last to be freed is the first to be taken, while it is still in the cache.
    free: Vec<u32>,
    unposted: Vec<u32>,
    sent: VecDeque<(u64, Result<()>)>,
    received: VecDeque<Completion>,
}

// SAFETY: the pointers lead to memory and registrations that the mailbox owns.
unsafe impl Send for Mailbox {}

impl Mailbox {
    /// Opens an endpoint, ready to receive packets of any tag.
    pub fn open(offer: &Offer, options: Options, pool: Pool) -> Result<Self> {
        let holds_sends = offer.profile().holds_sends;
        let mut mailbox = Self {
            endpoint: Endpoint::open(offer, options)?,
            memory: Vec::new(),
            packet_len: pool.packet_len,
            tag_mask: offer.tag_mask(),
            inject_below: if holds_sends { 0 } else { offer.max_inject().saturating_add(1) },
            holds_sends,
            buffers: Vec::new(),
            sends: 0,
            free: Vec::new(),
            unposted: Vec::new(),
            sent: VecDeque::with_capacity(BATCH),
            received: VecDeque::with_capacity(pool.receives),
        };
        mailbox.add_receives(pool.receives)?;
        mailbox.add_sends(FIRST_SENDS)?;
        mailbox.post_receives()?;
        Ok(mailbox)
    }

    /// Adds buffers to receive into.
    pub fn add_receives(&mut self, count: usize) -> Result<()> {
        let added = self.map(count, None)?;
        self.unposted.extend(added);
        Ok(())
    }

    fn add_sends(&mut self, count: usize) -> Result<()> {
        let added = self.map(count, Some(0))?;
        self.sends += count;
        self.free.reserve(self.sends);
        self.free.extend(added.rev());
        Ok(())
    }

    fn map(&mut self, count: usize, token: Option<u64>) -> Result<Range<u32>> {
        let refused = Error::Call { call: "mmap", code: libc::ENOMEM };
        // An odd number of skews apart, the starts of the buffers fall into different cache sets.
        let skews = self.packet_len.saturating_add(HEADROOM).div_ceil(SKEW) | 1;
        let stride = skews.checked_mul(SKEW).ok_or(refused)?;
        let len = stride.checked_mul(count).and_then(|len| len.checked_add(SKEW)).ok_or(refused)?;
        let first = self.buffers.len() as u32;
        let end = u32::try_from(count).ok().and_then(|n| n.checked_add(first)).ok_or(refused)?;
        let memory = MmapRaw::from(MmapMut::map_anon(len).map_err(|_| refused)?);
        let base = NonNull::new(memory.as_mut_ptr()).ok_or(refused)?;
        // SAFETY: the mapping is kept until the endpoint has closed.
        let descriptor =
            unsafe { self.endpoint.register(NonNull::slice_from_raw_parts(base, len)) }?;
        self.memory.push(memory);
        self.buffers.extend((0..count).map(|index| {
            // SAFETY: the mapping has room for the skew and `count` strides.
            let start = unsafe { base.add(SKEW + index * stride) };
            Buffer { start, descriptor, token }
        }));
        Ok(first..end)
    }

    /// The endpoint, for its name and its descriptor.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// See [`Endpoint::insert`].
    pub fn insert(&mut self, name: &[u8]) -> Result<Address> {
        self.endpoint.insert(name)
    }

    /// See [`Endpoint::next_error`].
    pub fn next_error(&mut self) -> Option<Error> {
        self.endpoint.next_error()
    }

    /// See [`Endpoint::arm`].
    pub fn arm(&mut self) -> Readiness {
        if !(self.sent.is_empty() && self.received.is_empty() && self.post_receives().is_ok()) {
            return Readiness::Busy;
        }
        self.endpoint.arm()
    }

    /// Whether the provider has yet to complete a send.
    pub fn is_sending(&self) -> bool {
        self.free.len() < self.sends
    }

    /// The buffer that the next [send](Self::send) takes its bytes from, if one is free.
    #[inline]
    pub fn stage(&mut self) -> Option<&mut [u8]> {
        if self.free.is_empty() {
            self.find_buffer();
        }
        let start = self.free.last().map(|&index| self.buffers[index as usize].start.as_ptr());
        // SAFETY: the provider does not have a free buffer, which has room for any packet.
        start.map(|start| unsafe { std::slice::from_raw_parts_mut(start, self.packet_len) })
    }

    /// Sends this `part` of what has just been [staged](Self::stage), if any. Returns false if the
    /// provider cannot take it yet, as happens until a new peer polls.
    ///
    /// [`Self::next_sent`] gives `token` back if the send fails. If the provider
    /// [holds sends](crate::Profile::holds_sends), it also does once the packet has left.
    #[inline(always)]
    pub fn send(&mut self, to: Address, tag: u64, token: u64, part: Range<usize>) -> Result<bool> {
        if self.free.is_empty() {
            self.find_buffer();
        }
        let Some(&index) = self.free.last() else { return Ok(false) };
        let Buffer { start, descriptor, .. } = self.buffers[index as usize];
        // SAFETY: as in `stage`.
        let bytes = &unsafe { std::slice::from_raw_parts(start.as_ptr(), self.packet_len) }[part];
        let len = bytes.len();
        if len < self.inject_below {
            return self.endpoint.inject(bytes, to, tag);
        }
        let (start, to) = (bytes.as_ptr().cast(), self.endpoint.resolve(to));
        // SAFETY: the bytes are registered, and nothing reaches them until the send has completed.
        let is_taken = unsafe {
            self.endpoint.start("fi_tsend", index.into(), None, |ep, context| {
                call!(ep, tagged.send(ep, start, len, descriptor, to, tag, context))
            })
        }?;
        if is_taken {
            self.free.pop();
            self.buffers[index as usize].token = Some(token);
        }
        if self.holds_sends {
            self.collect()?;
        }
        Ok(is_taken)
    }

    /// If memory is refused, sends wait for the buffers that there are. A queue that has failed shows at
    /// the next [`progress`](Self::progress).
    #[inline(never)]
    fn find_buffer(&mut self) {
        // Receives come in the same queue, but only as many as have been posted.
        while self.free.is_empty() && self.collect() == Ok(true) {}
        if self.free.is_empty() {
            let _ = self.add_sends(self.sends);
        }
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        while let Some(&index) = self.unposted.last() {
            let Buffer { start, descriptor, .. } = self.buffers[index as usize];
            let (start, len) = (start.as_ptr().cast(), self.packet_len);
            let (anyone, any_tag) = (sys::FI_ADDR_UNSPEC, self.tag_mask);
            // SAFETY: the buffer is registered, and nothing reaches it until the receive completes.
            let is_taken = unsafe {
                self.endpoint.start("fi_trecv", index.into(), None, |ep, context| {
                    call!(ep, tagged.recv(ep, start, len, descriptor, anyone, 0, any_tag, context))
                })
            };
            if !is_taken? {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// Lets the provider make progress, and gathers a bounded number of completions. Returns whether
    /// there were any.
    ///
    /// The packets that have been read are posted again only here, and so after any answer has left.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        if !self.unposted.is_empty() {
            self.post_receives()?;
        }
        self.collect()
    }

    #[inline]
    fn collect(&mut self) -> Result<bool> {
        let mut moved = false;
        self.endpoint.poll(
            #[inline(always)]
            |each| {
                moved = true;
                let Some(token) = self.buffers[each.token as usize].token else {
                    return self.received.push_back(each);
                };
                self.free.push(each.token as u32);
                if self.holds_sends || each.outcome.is_err() {
                    self.sent.push_back((token, each.outcome.map(drop)));
                }
            },
        )?;
        Ok(moved)
    }

    /// Whether [`Self::next_sent`] has anything.
    #[inline]
    pub fn has_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    /// The token and the outcome of the next send that has something to report.
    #[inline]
    pub fn next_sent(&mut self) -> Option<(u64, Result<()>)> {
        self.sent.pop_front()
    }

    /// Whether a receive has ended that [`Self::next_received`] has not taken.
    #[inline]
    pub fn has_received(&self) -> bool {
        !self.received.is_empty()
    }

    /// The tag of the next packet that has been found, and its bytes with [`HEADROOM`] before them.
    #[inline]
    pub fn next_received(&mut self) -> Option<(u64, &mut [u8])> {
        loop {
            let Completion { token, outcome, tag } = self.received.pop_front()?;
            self.unposted.push(token as u32);
            // Otherwise its sender died halfway, or is a stranger with longer packets.
            if let Some(len) = outcome.ok().filter(|&len| len <= self.packet_len) {
                let start = self.buffers[token as usize].start.as_ptr().wrapping_sub(HEADROOM);
                // SAFETY: the buffer is not posted again while the mailbox is borrowed. The room
                // before it is in the same mapping, and in no other buffer.
                return Some((tag, unsafe {
                    std::slice::from_raw_parts_mut(start, HEADROOM + len)
                }));
            }
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.endpoint.is_fragile() || !self.endpoint.close() {
            self.endpoint.leak();
            std::mem::forget(std::mem::take(&mut self.memory));
        }
    }
}
