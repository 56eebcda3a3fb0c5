//! The bulk endpoint: the only one that ever holds a user's buffer.
//!
//! It opens on first use, and closing it takes every such buffer back and disturbs nothing else.

use std::collections::HashMap;
use std::ptr::NonNull;

use nearwire_fabric::{Address, Endpoint, Offer, Options, Result, Transfer};

use crate::Rank;
use crate::log::log;
use crate::transport::Job;
use crate::transport::fabric::wire::packet::Piece;

/// Keeps each length within what providers that claim no limit can count.
const MAX_PIECE: usize = 1 << 30;

pub(super) struct Port {
    offer: Offer,
    /// Shorter payloads must be copied.
    pub shortest: usize,
    /// Why the endpoint could not be opened. It is not tried again.
    pub failure: Option<String>,
    options: Options,
    endpoint: Option<Endpoint>,
    /// The latest bulk endpoint of each peer, by name.
    addresses: HashMap<Rank, (Vec<u8>, Address)>,
    /// How many entries of the address vector name endpoints that peers have since replaced.
    pub stale: usize,
    /// Starts from the job's key, so that another job's traffic matches nothing.
    last_tag: u64,
}

impl Port {
    pub fn new(offer: Offer, job: &Job) -> Self {
        let options = Options { peers: job.size as usize, job: job.id };
        let last_tag = (job.key ^ job.key >> 64) as u64;
        let profile = offer.profile();
        let trusted = nearwire_fabric::version().is_ok_and(|it| it >= profile.tagged_since);
        Self {
            shortest: if trusted { profile.shortest_tagged } else { usize::MAX },
            failure: None,
            offer,
            options,
            endpoint: None,
            addresses: HashMap::new(),
            stale: 0,
            last_tag,
        }
    }

    pub fn endpoint(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut()
    }

    fn open(&mut self) -> Result<&mut Endpoint> {
        match &mut self.endpoint {
            Some(endpoint) => Ok(endpoint),
            closed => {
                let opened = Endpoint::open(&self.offer, self.options).inspect_err(|error| {
                    let failure = format!(
                        "long messages are copied, because {:?} has no second endpoint: {error}",
                        self.offer
                    );
                    log!(WARN, "{failure}");
                    (self.shortest, self.failure) = (usize::MAX, Some(failure));
                });
                Ok(closed.insert(opened?))
            }
        }
    }

    pub fn close(&mut self) {
        self.endpoint = None;
        self.addresses.clear();
        self.stale = 0;
    }

    /// Posts a receive for the piece of `buffer` that begins at `offset`.
    ///
    /// # Safety
    /// The buffer must be valid and otherwise unused until `token` completes or the port closes.
    pub unsafe fn receive(
        &mut self,
        token: u64,
        buffer: NonNull<[u8]>,
        offset: usize,
    ) -> Result<Option<Piece>> {
        // Pieces are of equal length, so that the last is not too short.
        let left = buffer.len() - offset;
        let len = left.div_ceil(left.div_ceil(self.offer.max_message().min(MAX_PIECE)));
        self.last_tag = self.last_tag.wrapping_add(1);
        // Some providers keep the top bit for themselves without saying so.
        let tag = self.last_tag & u64::MAX >> (u64::BITS - self.offer.tag_bits()).max(1);
        let buffer = part(buffer, offset, len);
        let endpoint = self.open()?;
        // SAFETY: as the caller promises.
        let posted = unsafe { endpoint.receive_tagged(Transfer { buffer, tag, token }) }?;
        let (offset, len) = (offset as u64, len as u64);
        Ok(posted.then(|| Piece { offset, len, tag, name: endpoint.name().to_vec() }))
    }

    /// Starts to send a piece of `buffer`. Returns false if the provider cannot take it yet.
    ///
    /// # Safety
    /// The buffer must be valid until `token` completes or the port closes.
    pub unsafe fn send(
        &mut self,
        token: u64,
        buffer: NonNull<[u8]>,
        peer: Rank,
        piece: &Piece,
    ) -> Result<bool> {
        let to = match self.addresses.get(&peer) {
            Some((name, address)) if *name == piece.name => *address,
            _ => {
                let address = self.open()?.insert(&piece.name)?;
                let replaced = self.addresses.insert(peer, (piece.name.clone(), address));
                self.stale += usize::from(replaced.is_some());
                address
            }
        };
        let buffer = part(buffer, piece.offset as usize, piece.len as usize);
        // SAFETY: as the caller promises.
        unsafe { self.open()?.send_tagged(Transfer { buffer, tag: piece.tag, token }, to) }
    }

    /// Whether this side can send `piece` of a buffer of `len` bytes.
    pub fn can_send(&self, piece: &Piece, len: usize) -> bool {
        let inside = piece.offset.checked_add(piece.len).is_some_and(|end| end <= len as u64);
        inside && self.shortest != usize::MAX && piece.len <= self.offer.max_message() as u64
    }
}

/// `len` bytes of `buffer`, from `offset` on.
pub(super) fn part(buffer: NonNull<[u8]>, offset: usize, len: usize) -> NonNull<[u8]> {
    assert!(offset <= buffer.len() && len <= buffer.len() - offset);
    let start = buffer.cast::<u8>().map_addr(|address| address.saturating_add(offset));
    NonNull::slice_from_raw_parts(start, len)
}
