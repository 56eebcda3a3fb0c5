//! The endpoint for long payloads: the only one that ever holds a user's buffer.
//!
//! No provider can cancel a send, or a receive that has begun, and one may keep a dead peer's for
//! ever. Closing this endpoint takes every such buffer back, and loses no packet. It stays closed, so
//! payloads go in frames from then on.
//!
//! The provider has a transfer's buffer only while that transfer is in the table.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use nearwire_fabric::{Address, Completion, Endpoint, Offer, Options, Transfer as Piece};

use crate::Rank;
use crate::log::log;
use crate::transport::ZeroCopy;

/// Keeps each length within what providers that claim no limit can count.
const LONGEST_PIECE: usize = 1 << 30;

/// A payload over the provider's limit goes in at most this many pieces, each with a tag of its own.
const MOST_PIECES: usize = 64;

/// With this many pieces under way, more payloads go in frames, so that peers which do not poll cannot
/// hold up the others.
const MOST_UNDER_WAY: usize = 192;

/// No receive has this tag.
const GREETING: u64 = 0;

/// How long the provider has to give a buffer back, and how long if closing it takes seconds.
const PATIENCE: Duration = Duration::from_millis(50);
const LONG_PATIENCE: Duration = Duration::from_millis(300);

pub(super) struct Transfer {
    pub peer: Rank,
    pub tag: u64,
    pub is_incoming: bool,
    /// How many of its pieces have not ended.
    pieces: usize,
    /// How many bytes a receiver lacks.
    missing: usize,
    has_failed: bool,
    /// Its sender never starts, so nothing is lost if it fails.
    pub is_unstarted: bool,
}

impl Transfer {
    pub fn is_whole(&self) -> bool {
        !self.has_failed && self.missing == 0
    }
}

pub(super) struct Payloads {
    endpoint: Option<Endpoint>,
    /// Why there is no endpoint, if the provider would have one.
    pub failure: Option<String>,
    name: String,
    shortest: usize,
    longest_piece: usize,
    patience: Duration,
    tag_mask: u64,
    last_tag: u64,
    /// By token.
    transfers: HashMap<u64, Transfer>,
    pieces: usize,
    /// The sends that the provider has had no room for.
    unposted: Vec<(Piece, Address)>,
    completions: Vec<Completion>,
    /// The transfers whose buffers are free again, with their tokens.
    pub ended: Vec<(u64, Transfer)>,
}

// SAFETY: whoever posts a buffer keeps it valid, on whichever thread the transport is used.
unsafe impl Send for Payloads {}

impl Payloads {
    /// Tags start from `key`, so that another job's traffic matches nothing.
    pub fn open(offer: &Offer, options: Options, key: u64) -> Self {
        let profile = offer.profile();
        let mut payloads = Self {
            endpoint: None,
            failure: None,
            name: format!("{offer:?}"),
            shortest: profile.shortest_zero_copy,
            longest_piece: offer.max_message().min(LONGEST_PIECE),
            patience: if profile.closes_slowly { LONG_PATIENCE } else { PATIENCE },
            tag_mask: offer.tag_mask(),
            last_tag: key.wrapping_mul(MOST_PIECES as u64),
            transfers: HashMap::new(),
            pieces: 0,
            unposted: Vec::new(),
            completions: Vec::new(),
            ended: Vec::new(),
        };
        if profile.endpoints > 1
            && nearwire_fabric::version().is_ok_and(|version| version >= profile.zero_copy_since)
        {
            match Endpoint::open(offer, options) {
                Ok(endpoint) => payloads.endpoint = Some(endpoint),
                Err(error) => payloads.give_up(&format!("has no second endpoint: {error}")),
            }
        }
        payloads
    }

    pub fn endpoint(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.pieces == 0
    }

    /// Whether a payload of `len` bytes is worth a zero-copy transfer, and that is safe.
    pub fn suits(&self, len: usize) -> bool {
        let pieces = len.div_ceil(self.longest_piece);
        self.endpoint.is_some() && pieces <= MOST_PIECES && len / pieces >= self.shortest
    }

    /// Makes the provider connect to `to`. Returns false if it cannot yet.
    pub fn greet(&mut self, to: Address) -> Result<bool, ()> {
        self.endpoint.as_ref().ok_or(())?.inject(&[], to, GREETING).map_err(drop)
    }

    fn fresh_tag(&mut self) -> u64 {
        loop {
            self.last_tag = self.last_tag.wrapping_add(MOST_PIECES as u64) & self.tag_mask;
            if self.last_tag != GREETING {
                return self.last_tag;
            }
        }
    }

    /// Starts a receive, or else the send for the receive that has this tag at that address. Returns
    /// the tag, unless the provider has not been given the buffer.
    ///
    /// # Safety
    /// As for [`Transport::post_zero_copy`](crate::transport::Transport::post_zero_copy).
    pub unsafe fn start(&mut self, side: ZeroCopy, to: Option<(u64, Address)>) -> Option<u64> {
        let ZeroCopy { peer, token, buffer } = side;
        let count = buffer.len().div_ceil(self.longest_piece);
        if !self.suits(buffer.len()) || self.pieces + count > MOST_UNDER_WAY {
            return None;
        }
        let tag = to.map_or_else(|| self.fresh_tag(), |(tag, _)| tag);
        let (endpoint, mut pieces) = (self.endpoint.as_mut()?, 0);
        for (buffer, nth) in split(buffer, count).zip(0..) {
            let piece = Piece { buffer, tag: tag.wrapping_add(nth) & self.tag_mask, token };
            // SAFETY: as the caller promises, and a transfer is not reported while it has a piece.
            let posted = unsafe {
                match to {
                    Some((_, to)) => endpoint.send_tagged(piece, to),
                    None => endpoint.receive_tagged(piece),
                }
            };
            match (posted, to) {
                (Ok(true), _) => {}
                (Ok(false), Some((_, to))) => self.unposted.push((piece, to)),
                _ => break,
            }
            pieces += 1;
        }
        if pieces == 0 {
            return None;
        }
        let (is_incoming, has_failed) = (to.is_none(), pieces < count);
        let missing = if is_incoming { buffer.len() } else { 0 };
        let is_unstarted = is_incoming && has_failed;
        self.pieces += pieces;
        self.transfers.insert(
            token,
            Transfer { peer, tag, is_incoming, pieces, missing, has_failed, is_unstarted },
        );
        if is_unstarted {
            self.take_back(&[token]);
            self.ended.retain(|ended| ended.0 != token);
            return None;
        }
        Some(tag)
    }

    /// Polls the provider once. Returns whether anything completed.
    pub fn poll(&mut self) -> bool {
        let Some(endpoint) = &mut self.endpoint else { return false };
        let mut completions = std::mem::take(&mut self.completions);
        self.unposted.retain(|&(piece, to)| {
            // SAFETY: the piece is of a transfer in the table, whose buffer is valid.
            let posted = unsafe { endpoint.send_tagged(piece, to) };
            let Piece { token, tag, .. } = piece;
            completions.extend(posted.err().map(|it| Completion { token, tag, outcome: Err(it) }));
            posted == Ok(false)
        });
        let polled = endpoint.poll(|completion| completions.push(completion));
        let moved = !completions.is_empty();
        completions.drain(..).for_each(|it| self.end_piece(it.token, it.outcome.ok()));
        self.completions = completions;
        if let Err(error) = polled {
            self.give_up(&format!("has failed: {error}"));
        }
        moved
    }

    /// A piece has failed, or has ended with `len` bytes if it is a receive.
    fn end_piece(&mut self, token: u64, len: Option<usize>) {
        let Some(transfer) = self.transfers.get_mut(&token) else { return };
        transfer.has_failed |= len.is_none();
        transfer.missing = transfer.missing.saturating_sub(len.unwrap_or(0));
        (transfer.pieces, self.pieces) = (transfer.pieces - 1, self.pieces - 1);
        if transfer.pieces == 0 {
            self.ended.extend(self.transfers.remove_entry(&token));
        }
    }

    pub fn get_mut(&mut self, token: u64) -> Option<&mut Transfer> {
        self.transfers.get_mut(&token)
    }

    pub fn tokens_where(&self, chosen: impl Fn(&Transfer) -> bool) -> Vec<u64> {
        self.transfers.iter().filter(|it| chosen(it.1)).map(|it| *it.0).collect()
    }

    /// Polls until these transfers have ended, for a short time at most. Returns whether they have.
    pub fn await_end(&mut self, tokens: &[u64]) -> bool {
        let began = Instant::now();
        while tokens.iter().any(|token| self.transfers.contains_key(token)) {
            // The time is read first, so that a thread which has lost its CPU polls once more.
            let is_late = began.elapsed() > self.patience;
            if !self.poll() && is_late {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    /// Ends these transfers by asking the provider, or else by closing the endpoint.
    pub fn take_back(&mut self, tokens: &[u64]) {
        let unposted = self.unposted.extract_if(.., |it| tokens.contains(&it.0.token));
        for (piece, _) in unposted.collect::<Vec<_>>() {
            self.end_piece(piece.token, None);
        }
        if let Some(endpoint) = self.endpoint.as_mut().filter(|_| !tokens.is_empty()) {
            let is_receive = |token| self.transfers.get(&token).is_some_and(|it| it.is_incoming);
            endpoint.cancel(|token| tokens.contains(&token) && is_receive(token));
        }
        if !self.await_end(tokens) {
            self.give_up("had to close an endpoint to give a buffer back");
        }
    }

    /// Closes the endpoint, because of what the provider `does`.
    fn give_up(&mut self, does: &str) {
        let failure = format!("long messages are copied, because {} {does}", self.name);
        log!(WARN, "{failure}");
        (self.endpoint, self.failure, self.pieces) = (None, Some(failure), 0);
        self.unposted.clear();
        let failed = |(token, transfer)| (token, Transfer { has_failed: true, ..transfer });
        self.ended.extend(self.transfers.drain().map(failed));
    }
}

/// `count` pieces of nearly equal length, so that the last is not too short.
fn split(buffer: NonNull<[u8]>, count: usize) -> impl Iterator<Item = NonNull<[u8]>> {
    let edge = move |nth: usize| nth * buffer.len() / count;
    (0..count).map(move |nth| {
        let start = buffer.cast::<u8>().map_addr(|address| address.saturating_add(edge(nth)));
        NonNull::slice_from_raw_parts(start, edge(nth + 1) - edge(nth))
    })
}
