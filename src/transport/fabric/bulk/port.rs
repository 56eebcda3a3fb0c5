//! The bulk endpoint: the only one that ever holds a user's buffer.
//!
//! It opens on first use, and closing it takes every such buffer back and disturbs nothing else.
//! Each time that it opens again, it is of a new *generation*, with a new name.

use std::collections::{HashMap, HashSet};
use std::ptr::NonNull;

use nearwire_fabric::{Address, Endpoint, Offer, Options, Profile, Result, Transfer};

use crate::Rank;
use crate::log::log;
use crate::transport::Job;
use crate::transport::fabric::packets::connection::Connection;
use crate::transport::fabric::wire::packet::Piece;

/// Keeps each length within what providers that claim no limit can count.
const MAX_PIECE: usize = 1 << 30;

/// For how many ticks a discard is waited for. The message of a sender that has gone never comes.
const DISCARD_TICKS: u32 = 10;

/// How many bits of a tag hold the rank that chose it.
const RANK_BITS: u32 = 17;

/// The latest port of a peer.
struct Remote {
    generation: u32,
    address: Address,
    connection: Connection,
}

pub(crate) struct Port {
    offer: Offer,
    pub profile: Profile,
    /// Shorter payloads must be copied.
    pub shortest: usize,
    /// Why the endpoint is not used. It is not tried again.
    pub failure: Option<String>,
    options: Options,
    rank: Rank,
    endpoint: Option<Endpoint>,
    generation: u32,
    remotes: HashMap<Rank, Remote>,
    /// The peers that rely on this generation.
    users: HashSet<Rank>,
    /// The peers to ask for a handshake.
    pub unconnected: Vec<Rank>,
    /// How many entries of the address vector name endpoints that peers have since replaced.
    pub stale: usize,
    /// How many discards the port is being polled for, and for how many more ticks.
    pub discards: usize,
    discard_ticks: u32,
    /// Starts from the job's key, so that another job's traffic matches nothing.
    last_serial: u64,
}

impl Port {
    pub fn new(offer: Offer, job: &Job) -> Self {
        let profile = offer.profile();
        let trusted = nearwire_fabric::version().is_ok_and(|it| it >= profile.tagged_since);
        Self {
            offer,
            profile,
            shortest: if trusted { profile.shortest_tagged } else { usize::MAX },
            failure: None,
            options: Options { peers: job.size as usize, job: job.id },
            rank: job.rank,
            endpoint: None,
            generation: 0,
            remotes: HashMap::new(),
            users: HashSet::new(),
            unconnected: Vec::new(),
            stale: 0,
            discards: 0,
            discard_ticks: 0,
            last_serial: (job.key ^ job.key >> 64) as u64,
        }
    }

    pub fn endpoint(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut()
    }

    /// Whether the port is open, and of this generation.
    pub fn is_generation(&self, generation: u32) -> bool {
        self.endpoint.is_some() && self.generation == generation
    }

    fn open(&mut self) -> Result<&mut Endpoint> {
        let endpoint = match self.endpoint.take() {
            Some(endpoint) => endpoint,
            None => Endpoint::open(&self.offer, self.options)
                .inspect_err(|error| self.give_up(&format!("has no second endpoint: {error}")))?,
        };
        Ok(self.endpoint.insert(endpoint))
    }

    /// Has every payload copied from now on, because of what the provider `does`.
    pub fn give_up(&mut self, does: &str) {
        let failure = format!("long messages are copied, because {:?} {does}", self.offer);
        log!(WARN, "{failure}");
        (self.shortest, self.failure) = (usize::MAX, Some(failure));
    }

    /// Returns the peers that should hear of it.
    pub fn close(&mut self) -> HashSet<Rank> {
        self.endpoint = None;
        self.generation = self.generation.wrapping_add(1);
        self.remotes.clear();
        self.unconnected.clear();
        (self.stale, self.discards) = (0, 0);
        std::mem::take(&mut self.users)
    }

    /// A tag that no other rank chooses, and this one not for half a billion more.
    fn fresh_tag(&mut self) -> u64 {
        self.last_serial = self.last_serial.wrapping_add(1);
        // Some providers keep the top bit for themselves without saying so.
        let mask = u64::MAX >> (u64::BITS - self.offer.tag_bits()).max(1);
        (self.last_serial << RANK_BITS | u64::from(self.rank.0)) & mask
    }

    fn longest_piece(&self) -> usize {
        self.offer.max_message().min(MAX_PIECE)
    }

    /// Posts a receive for the piece of `buffer` that begins at `offset`, for `peer` to send.
    ///
    /// # Safety
    /// The buffer must be valid and otherwise unused until `token` completes or the port closes.
    pub unsafe fn receive(
        &mut self,
        token: u64,
        buffer: NonNull<[u8]>,
        offset: usize,
        peer: Rank,
    ) -> Option<Piece> {
        // Pieces are of equal length, so that the last is not too short.
        let left = buffer.len() - offset;
        let (len, tag) = (left.div_ceil(left.div_ceil(self.longest_piece())), self.fresh_tag());
        let name = self.open().ok()?.name().to_vec();
        self.users.insert(peer);
        let piece =
            Piece { offset: offset as u64, len: len as u64, tag, port: self.generation, name };
        // SAFETY: as the caller promises.
        unsafe { self.receive_as(token, part(buffer, offset, len), tag) }.then_some(piece)
    }

    /// Posts a receive for the message that has `tag`. Returns whether the provider took it.
    ///
    /// # Safety
    /// As for [`Self::receive`].
    pub unsafe fn receive_as(&mut self, token: u64, buffer: NonNull<[u8]>, tag: u64) -> bool {
        // SAFETY: as the caller promises.
        self.endpoint().is_some_and(|endpoint| unsafe {
            endpoint.receive_tagged(Transfer { buffer, tag, token }) == Ok(true)
        })
    }

    /// Drops the message that has `tag`. If the provider refuses, its sender closes its own port.
    pub fn discard(&mut self, tag: u64) {
        if self.endpoint().is_some_and(|endpoint| endpoint.discard_tagged(tag) == Ok(true)) {
            (self.discards, self.discard_ticks) = (self.discards + 1, DISCARD_TICKS);
        }
    }

    /// Starts to send a piece of `buffer`. `None` if it must be copied instead, and false if the
    /// provider cannot take it yet.
    ///
    /// # Safety
    /// The buffer must be valid until `token` completes or the port closes.
    pub unsafe fn send(
        &mut self,
        token: u64,
        buffer: NonNull<[u8]>,
        peer: Rank,
        piece: &Piece,
    ) -> Option<bool> {
        let end = piece.offset.checked_add(piece.len)?;
        if end > buffer.len() as u64
            || piece.len > self.longest_piece() as u64
            || self.shortest == usize::MAX
        {
            return None;
        }
        let to = self.address(peer, piece)?;
        let buffer = part(buffer, piece.offset as usize, piece.len as usize);
        // SAFETY: as the caller promises.
        unsafe { self.endpoint()?.send_tagged(Transfer { buffer, tag: piece.tag, token }, to) }.ok()
    }

    /// The address of the port that has asked for `piece`, unless that needs a handshake first.
    fn address(&mut self, peer: Rank, piece: &Piece) -> Option<Address> {
        if self.remotes.get(&peer).is_none_or(|remote| remote.generation != piece.port) {
            let address = self.open().ok()?.insert(&piece.name).ok()?;
            let connection = Connection::new(self.profile.connect_blocks);
            self.forget(peer);
            self.remotes.insert(peer, Remote { generation: piece.port, address, connection });
        }
        let Remote { address, connection, .. } = self.remotes.get_mut(&peer)?;
        if !connection.is_usable() && connection.gives_way_to_stream() && connection.take_wish() {
            self.unconnected.push(peer);
        }
        connection.is_usable().then_some(*address)
    }

    /// Starts to send all of `buffer` to the port that `peer` last had, if the provider will hold it
    /// there. Returns the tag, which is not one that `is_taken`, and that port's generation.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn send_ahead(
        &mut self,
        token: u64,
        buffer: NonNull<[u8]>,
        peer: Rank,
        is_taken: impl Fn(u64) -> bool,
    ) -> Option<(u64, u32)> {
        let fits = (self.shortest..=self.longest_piece()).contains(&buffer.len());
        let remote = self.remotes.get(&peer).filter(|_| self.profile.holds_unexpected && fits);
        let &Remote { generation, address, .. } = remote.filter(|it| it.connection.is_usable())?;
        let tag = Some(self.fresh_tag()).filter(|&tag| !is_taken(tag))?;
        self.users.insert(peer);
        // SAFETY: as the caller promises.
        let posted =
            unsafe { self.endpoint()?.send_tagged(Transfer { buffer, tag, token }, address) };
        (posted == Ok(true)).then_some((tag, generation))
    }

    /// Has the provider connect to `peer`, which has promised to poll its port meanwhile.
    pub fn connect(&mut self, peer: Rank) {
        if let (Some(endpoint), Some(remote)) = (&mut self.endpoint, self.remotes.get_mut(&peer))
            && endpoint.inject(&[], remote.address) == Ok(true)
        {
            remote.connection = Connection::Made(None);
        }
    }

    /// Sends nothing more to the port that `peer` has had.
    pub fn forget(&mut self, peer: Rank) {
        self.stale += usize::from(self.remotes.remove(&peer).is_some());
    }

    /// Lets each handshake that has failed be tried again, and stops waiting for old discards.
    pub fn tick(&mut self) {
        self.discard_ticks = self.discard_ticks.saturating_sub(1);
        if self.discard_ticks == 0 {
            self.discards = 0;
        }
        self.remotes.values_mut().for_each(|remote| remote.connection.tick());
    }
}

/// `len` bytes of `buffer`, from `offset` on.
pub(super) fn part(buffer: NonNull<[u8]>, offset: usize, len: usize) -> NonNull<[u8]> {
    assert!(offset <= buffer.len() && len <= buffer.len() - offset);
    let start = buffer.cast::<u8>().map_addr(|address| address.saturating_add(offset));
    NonNull::slice_from_raw_parts(start, len)
}
