//! Packets of a fixed greatest length, sent from and received into one registered pool.
//!
//! Each buffer is in one place at a time: free, with the caller as a [`Packet`], or with the
//! provider. The caller can reach only the bytes of its own packets.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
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

/// The size of a mailbox's pool.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// The longest packet, in bytes. Peers must agree on it.
    pub packet_len: usize,
    /// How many buffers wait for packets from all peers.
    pub receives: usize,
    /// How many buffers there are to send from.
    pub sends: usize,
}

/// The right to use one buffer of a [`Mailbox`].
#[derive(Debug)]
#[must_use = "the buffer is lost to the pool unless it is sent or released"]
pub struct Packet(u32);

/// A send that has ended.
#[derive(Debug)]
pub struct Sent {
    /// Its buffer, unchanged, to be [released](Mailbox::release).
    pub packet: Packet,
    /// What the send was started with.
    pub token: u64,
    /// Success means that the packet has reached the peer's endpoint, and needs nothing more of
    /// this process or its host: libfabric's `FI_TRANSMIT_COMPLETE`. But see
    /// [`Profile::completes_early`](crate::Profile::completes_early).
    pub outcome: Result<()>,
}

struct Buffer {
    start: NonNull<u8>,
    descriptor: *mut c_void,
    for_receiving: bool,
    /// Whether a [`Packet`] stands for it.
    lent: bool,
    /// The caller's, while the buffer is being sent.
    token: u64,
}

/// An [`Endpoint`] that owns the memory of its operations, and so is safe.
pub struct Mailbox {
    // Closes before the memory is unmapped.
    endpoint: Endpoint,
    memory: Vec<MmapRaw>,
    pool: Pool,
    buffers: Vec<Buffer>,
    /// The last to be freed is the first to be taken, while it is still in the cache.
    free: Vec<u32>,
    unposted: Vec<u32>,
    sent: VecDeque<Completion>,
    received: VecDeque<Completion>,
}

// SAFETY: the pointers lead to memory and registrations that the mailbox owns.
unsafe impl Send for Mailbox {}

impl Mailbox {
    /// Opens an endpoint, ready to receive.
    pub fn open(offer: &Offer, options: Options, pool: Pool) -> Result<Self> {
        let mut mailbox = Self {
            endpoint: Endpoint::open(&offer.completing_on_arrival(), options)?,
            memory: Vec::new(),
            pool: Pool { receives: 0, sends: 0, ..pool },
            buffers: Vec::new(),
            free: Vec::new(),
            unposted: Vec::new(),
            sent: VecDeque::with_capacity(BATCH),
            received: VecDeque::with_capacity(BATCH),
        };
        mailbox.add_receives(pool.receives)?;
        mailbox.add_sends(pool.sends)?;
        mailbox.post_receives()?;
        Ok(mailbox)
    }

    /// Adds buffers to receive into.
    pub fn add_receives(&mut self, receives: usize) -> Result<()> {
        let added = self.map(receives, true)?;
        self.pool.receives += receives;
        self.unposted.extend(added);
        Ok(())
    }

    /// Adds buffers to send from.
    pub fn add_sends(&mut self, sends: usize) -> Result<()> {
        let added = self.map(sends, false)?;
        self.pool.sends += sends;
        self.free.reserve(self.pool.sends);
        self.free.extend(added.rev());
        Ok(())
    }

    fn map(&mut self, count: usize, for_receiving: bool) -> Result<std::ops::Range<u32>> {
        let refused = Error::Call { call: "mmap", code: libc::ENOMEM };
        let stride = self.pool.packet_len.checked_next_multiple_of(2 * SKEW).ok_or(refused)?;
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
            Buffer { start, descriptor, for_receiving, lent: false, token: 0 }
        }));
        Ok(first..end)
    }

    /// The pool's present size.
    pub fn pool(&self) -> Pool {
        self.pool
    }

    /// How many more packets can be [taken](Self::take).
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// See [`Endpoint::name`].
    pub fn name(&self) -> &[u8] {
        self.endpoint.name()
    }

    /// See [`Endpoint::insert`].
    pub fn insert(&mut self, name: &[u8]) -> Result<Address> {
        self.endpoint.insert(name)
    }

    /// See [`Endpoint::descriptor`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.endpoint.descriptor()
    }

    /// See [`Endpoint::arm`].
    pub fn arm(&mut self) -> Readiness {
        if !(self.sent.is_empty() && self.received.is_empty()) {
            return Readiness::Busy;
        }
        self.endpoint.arm()
    }

    /// A buffer to fill and send, if one is free.
    #[inline]
    pub fn take(&mut self) -> Option<Packet> {
        let index = self.free.pop()?;
        self.buffers[index as usize].lent = true;
        Some(Packet(index))
    }

    #[inline]
    fn lent(&self, packet: &Packet) -> &Buffer {
        let buffer = &self.buffers[packet.0 as usize];
        assert!(buffer.lent, "the packet is another mailbox's");
        buffer
    }

    /// The whole of a packet's buffer.
    #[inline]
    pub fn bytes(&self, packet: &Packet) -> &[u8] {
        // SAFETY: the provider does not have a lent buffer, and `self` is borrowed.
        unsafe {
            std::slice::from_raw_parts(self.lent(packet).start.as_ptr(), self.pool.packet_len)
        }
    }

    /// The whole of a packet's buffer, to write to.
    #[inline]
    pub fn bytes_mut(&mut self, packet: &Packet) -> &mut [u8] {
        let start = self.lent(packet).start.as_ptr();
        // SAFETY: the provider does not have a lent buffer, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.pool.packet_len) }
    }

    /// Starts to send a packet's first `len` bytes. Gives the packet back if the provider cannot
    /// take it yet, as happens until a new peer polls. On an error the packet is released.
    #[inline]
    pub fn send(
        &mut self,
        packet: Packet,
        len: usize,
        to: Address,
        token: u64,
    ) -> Result<Option<Packet>> {
        assert!(len <= self.pool.packet_len && !self.is_for_receiving(packet.0));
        let Buffer { start, descriptor, .. } = *self.lent(&packet);
        let (start, to) = (start.as_ptr().cast(), self.endpoint.resolve(to));
        // SAFETY: the bytes are registered, and nobody can reach them once they are not lent.
        let started = unsafe {
            self.endpoint.start("fi_send", packet.0.into(), None, |ep, context| {
                call!(ep, msg.send(ep, start, len, descriptor, to, context))
            })
        };
        match started {
            Ok(true) => {
                let buffer = &mut self.buffers[packet.0 as usize];
                (buffer.lent, buffer.token) = (false, token);
                Ok(None)
            }
            Ok(false) => Ok(Some(packet)),
            Err(error) => {
                self.release(packet);
                Err(error)
            }
        }
    }

    /// Has the provider copy and send a packet's first `len` bytes, at most [`Offer::max_inject`].
    /// No completion follows. Returns false if the provider cannot take them yet.
    #[inline]
    pub fn inject(&mut self, packet: &Packet, len: usize, to: Address) -> Result<bool> {
        self.endpoint.inject(&self.bytes(packet)[..len], to)
    }

    /// Gives a buffer back: one that was received into, or one that will not be sent after all.
    #[inline]
    pub fn release(&mut self, packet: Packet) {
        self.lent(&packet);
        self.buffers[packet.0 as usize].lent = false;
        let receives = self.is_for_receiving(packet.0);
        if receives { &mut self.unposted } else { &mut self.free }.push(packet.0);
    }

    #[inline]
    fn is_for_receiving(&self, index: u32) -> bool {
        self.buffers[index as usize].for_receiving
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        while let Some(&index) = self.unposted.last() {
            let Buffer { start, descriptor, .. } = self.buffers[index as usize];
            let (start, len) = (start.as_ptr().cast(), self.pool.packet_len);
            // SAFETY: the buffer is registered, and is not lent until the receive completes.
            let started = unsafe {
                self.endpoint.start("fi_recv", index.into(), None, |ep, context| {
                    call!(ep, msg.recv(ep, start, len, descriptor, sys::FI_ADDR_UNSPEC, context))
                })
            };
            if !started? {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// Lets the provider make progress, and gathers a bounded number of completions.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        self.post_receives()?;
        self.endpoint.poll(|each| {
            let received = self.buffers[each.token as usize].for_receiving;
            if received { &mut self.received } else { &mut self.sent }.push_back(each);
        })
    }

    /// The next send that [`Self::progress`] found to have ended.
    #[inline]
    pub fn next_sent(&mut self) -> Option<Sent> {
        let Completion { token: index, outcome } = self.sent.pop_front()?;
        let buffer = &mut self.buffers[index as usize];
        buffer.lent = true;
        Some(Sent { packet: Packet(index as u32), token: buffer.token, outcome: outcome.map(drop) })
    }

    /// The next packet that [`Self::progress`] found, and its length. [Release](Self::release) it
    /// to receive another.
    #[inline]
    pub fn next_received(&mut self) -> Option<(Packet, usize)> {
        loop {
            let Completion { token, outcome } = self.received.pop_front()?;
            let index = token as u32;
            match outcome {
                Ok(len) if len <= self.pool.packet_len => {
                    self.buffers[index as usize].lent = true;
                    return Some((Packet(index), len));
                }
                // Its sender died halfway, or is a stranger with longer packets.
                _ => self.unposted.push(index),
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
